"""The file in which each reply is written down as it comes."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import only_writer, require_own_file
from smallfirst.core.prices import CostUnit


@dataclass(frozen=True, slots=True)
class Reply:
    """Costs are NaN where they are unknown."""

    text: str
    logprob: float | None
    money: float
    seconds: float
    error: str | None = None
    flaw: str | None = None  # why the text is no answer, whatever it says
    origin: str | None = None  # see `origin_of`

    def cost(self, unit: CostUnit) -> float:
        return self.money if unit == "money" else self.seconds


class Journal:
    """A line for each call: the model's signature, the input's key, and the reply. It holds no input."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.calls: dict[tuple[str, str], list[Reply]] = {}
        whole = 0
        file.seek(0)
        for line in file:
            if not line.endswith(b"\n"):  # which a kill cut short
                break
            model, key, *reply = json.loads(line)
            self.calls.setdefault((model, key), []).append(Reply(*reply))
            whole += len(line)
        file.truncate(whole)

    def add(self, model: str, replies: Sequence[tuple[str, Reply]], durable: bool) -> None:
        self._file.writelines(json.dumps([model, key, *astuple(reply)]).encode() + b"\n" for key, reply in replies)
        self._file.flush()
        if durable:
            os.fsync(self._file.fileno())
        for key, reply in replies:
            self.calls.setdefault((model, key), []).append(reply)


@contextmanager
def journal_at(path: Path, shown: Path) -> Iterator[Journal]:
    require_own_file(path, rb'\[("[0-9a-f]{16}", |"?[0-9a-f]*"?,?\Z)')
    with only_writer(path.with_suffix(".lock"), shown), path.open("a+b") as file:
        try:
            journal = Journal(file)
        except (ValueError, TypeError):
            raise SmallfirstError(f"{path} is damaged. Mend it, or delete it and pay for its answers again.") from None
        yield journal
