"""The file in which a person says which answers are right. What they typed is never lost."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import replacing
from smallfirst.core.hashing import digest
from smallfirst.data.data_sources import read_rows
from smallfirst.data.row import Row, as_text
from smallfirst.data.table_writers import TABLES
from smallfirst.metrics.exact_and_f1 import words

ORDINALS = ("first", "second", "third", "fourth", "fifth")
LONGEST_INPUT = 30_000  # characters, of which a cell holds 32,767
UNSURE = ("?", "unsure", "unclear")


@dataclass(frozen=True)
class Question:
    input_hash: str
    input: str
    answers: tuple[str, ...]  # in a random order

    @property
    def key(self) -> str:
        """It starts with a letter, or a spreadsheet might take it for a number."""
        return "r" + digest(self.input_hash, self.answers)[:12]


class ReviewSheet:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in TABLES:
            raise SmallfirstError(f"--review is {path}. Name a .csv, .tsv or .xlsx file.")
        self._path = path
        filled = path.exists() and path.stat().st_size
        self._rows = list(read_rows(path, [["key", "reference"]], "key")) if filled else []
        for row in self._rows:
            if row.problem or not row.has("key") or not row.has("reference"):
                problem = row.problem or "it lacks the column key or reference, so it is no review."
                raise row.error(f"{problem} Mend it, or choose another --review.")

    def verdicts(self, questions: Sequence[Question], labels: Sequence[str]) -> dict[str, set[str] | None]:
        """By key, the right answers, or None where the reviewer is unsure. Questions that it lacks are added."""
        by_key = {question.key: question for question in questions}
        verdicts: dict[str, set[str] | None] = {}
        for row in self._rows:
            question = by_key.get((row.text("key") or "").strip().casefold())
            if question and row.text("reference"):
                verdict = _verdict(row, question, labels)
                if verdicts.setdefault(question.key, verdict) != verdict:
                    raise row.error("another row has the same key and another reference. Remove one of them.")
        present = {(row.text("key") or "").strip().casefold() for row in self._rows}
        if missing := [question for key, question in by_key.items() if key not in present]:
            self._add(missing)
        return verdicts

    def _add(self, questions: Sequence[Question]) -> None:
        added = [
            {"key": question.key, "input": question.input[-LONGEST_INPUT:]}
            | {f"answer_{place}": answer[:LONGEST_INPUT] for place, answer in enumerate(question.answers, 1)}
            for question in questions
        ]
        rows = [*({name: as_text(value) for name, value in row.fields.items()} for row in self._rows), *added]
        names = dict.fromkeys([*(name for row in rows for name in row), "reference"], pa.string())
        with replacing(self._path.resolve()) as file:
            TABLES[self._path.suffix.lower()](file, names, ([row.get(name) for name in names] for row in rows))


def _verdict(row: Row, question: Question, labels: Sequence[str]) -> set[str] | None:
    """A label is read as itself before anything else. A slip of the pen must not count as "neither"."""
    typed = (row.text("reference") or "").strip()
    said = words(typed)
    if any(said == words(known) for known in (*question.answers, *labels)):
        return {answer for answer in question.answers if words(answer) == said}
    word = re.sub(r"[\s_.]", "", typed.casefold())
    are_numbers = any(known.strip().isdecimal() for known in (*question.answers, *labels))
    for place, answer in enumerate(question.answers, 1):
        if word in (f"answer{place}", *ORDINALS[place - 1 : place], *([] if are_numbers else [str(place)])):
            return {answer}
    if word in UNSURE:
        return None
    if word in ("both", "all", "neither", "none"):
        return set(question.answers) if word in ("both", "all") else set()
    raise row.error(
        f"the reference {typed!r:.60} is no answer that is known. Write the right one as the models do, or first, "
        "second, both, neither or ?."
    )
