"""Asking a model about a table's inputs. Each answer is written down as it comes, and never bought twice."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO

from smallfirst.batch.generating import FAILURES_IN_A_ROW
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.files import only_writer, require_own_file
from smallfirst.core.hashing import digest
from smallfirst.core.output import Output
from smallfirst.core.prices import CostUnit, output_costs
from smallfirst.core.progress import progress
from smallfirst.core.spending import Account, Spending
from smallfirst.engines import registry
from smallfirst.engines.asking import within_budget
from smallfirst.engines.base import Engine, Hardware, Needs
from smallfirst.engines.faults import FAULTS, SERVER_DOWN, TIMEOUT
from smallfirst.recording.manifest import Model
from smallfirst.task.answers import answer_of


class OutOfMoney(Exception):
    """The next call might pass `--max-spend`."""


@dataclass(frozen=True, slots=True)
class Reply:
    """Costs are NaN where they are unknown."""

    text: str
    logprob: float | None
    money: float
    seconds: float
    error: str | None = None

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


class Paid:
    """One model. `asked` holds what this command has wanted, so that a repeated command takes the same steps."""

    def __init__(
        self, model: Model, inputs: Sequence[Example], journal: Journal, spending: Spending, hardware: Hardware
    ) -> None:
        assert model.signature
        self.name = model.name
        self.asked: dict[int, Reply] = {}
        self.needs = Needs()
        self._inputs = inputs
        self._journal = journal
        self._hardware = hardware
        self._account = Account(spending, model.name, model.signature, model.prices)
        self._id = digest(model.signature.model_dump(mode="json", exclude={"server"}))[:16]

    @cached_property
    def _engine(self) -> Engine:
        return registry.load(self._account.signature, replace(self._hardware, pool=None))

    def calls(self, place: int) -> list[Reply]:
        """Those of earlier commands too."""
        return self._journal.calls.get((self._id, self._inputs[place].key), [])

    def answered(self, place: int) -> Reply | None:
        return next((reply for reply in self.calls(place) if not reply.error), None)

    def ask(self, places: Iterable[int], purpose: str, last_pass: bool = False) -> None:
        """Only a last pass goes to a cluster, since the rounds before it are too small to repay a pool's start."""
        wanted = [place for place in places if place not in self.asked]
        self.asked |= {place: reply for place in wanted if (reply := self.answered(place))}
        missing = {self._inputs[place].key: place for place in wanted if place not in self.asked}
        if not missing:
            return
        account = self._account
        in_a_row = 0
        note = (lambda: str(account.spending)) if account.prices else None
        requests = (self._inputs[place] for place in missing.values())
        engine = registry.load(account.signature, self._hardware) if last_pass and self._hardware.pool else self._engine
        with progress(f"Asking {self.name} {purpose}", len(missing), note=note) as advance:
            for batch in within_budget(engine, account, requests, self.needs):
                replies = [(example.key, self._reply(output)) for example, output in batch]
                # Waiting for the disk is worth it only now and then. A killed process loses nothing either way.
                self._journal.add(self._id, replies, durable=len(self.asked) % 64 < len(replies))
                self.asked |= {missing[key]: reply for key, reply in replies}
                for _, output in batch:
                    in_a_row = in_a_row + 1 if output.fault in (SERVER_DOWN, TIMEOUT) else 0
                    if in_a_row == FAILURES_IN_A_ROW or (output.failure and output.failure.blames_setup):
                        raise SmallfirstError(f"{output.error} Then repeat the command: nothing is paid twice.")
                advance(len(batch))
        if any(place not in self.asked for place in wanted):
            raise OutOfMoney

    def _reply(self, output: Output) -> Reply:
        prices = self._account.prices
        money, seconds = (float(output_costs([output], unit, prices)[0]) for unit in ("money", "seconds"))
        error = output.error or (f"{self.name} {FAULTS['thinking']}." if output.fault == "thinking" else None)
        logprob = math.fsum(output.logprobs) if output.logprobs else None
        return Reply((answer_of(output) or "").strip(), logprob, money, seconds, error)
