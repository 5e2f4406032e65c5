"""Agreement for each field of a structured answer, and the fields that block a saving."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from smallfirst.cascade.replay_runner import Outcome
from smallfirst.core.files import Stored
from smallfirst.core.formatting import count, table
from smallfirst.metrics.rescoring import targets
from smallfirst.recording.replay import Replay
from smallfirst.task.answer_fields import IGNORE, TOOL, are_alike, rule_of
from smallfirst.task.answer_types import AnswerType, shown_value, stored_answer, structure_of

MAX_ROWS = 5000
MIN_DRAWS = 3  # that have a field; a rarer key may be someone's name
MAX_FIELDS = 200
SHOWN = 12
EXAMPLES = 2
SHOWN_CHARACTERS = 40
BLOCKING = 0.25  # of the rows, which would agree without some fields
MAX_BLOCKING = 3


class FieldFigures(Stored):
    """`rows` have the field in either answer. `examples` are ours and the expected value, and are never saved."""

    rows: int
    agreement: float
    rule: str | None = None
    examples: tuple[tuple[str, str], ...] = Field((), exclude=True)


class BlockingFields(Stored):
    """`model` agrees on the share `agreement` of the rows, and on `without` once these fields are ignored."""

    names: tuple[str, ...]
    model: str
    agreement: float
    without: float

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(word for name in self.names for word in ("--field", f"{name}={IGNORE}"))

    @property
    def _it(self) -> str:
        return "it" if len(self.names) == 1 else "them"

    @property
    def fact(self) -> str:
        return (
            f"What blocks the saving is {' and '.join(self.names)}: {self.model} gives the same answer on "
            f"{self.agreement:.0%} of the rows, and on {self.without:.0%} without {self._it}."
        )

    def __str__(self) -> str:
        return f"{self.fact} If you can do without {self._it}, fit again with {shlex.join(self.flags)}"


@dataclass(frozen=True)
class FieldComparison:
    """The expected answers of some rows, by field."""

    replay: Replay
    answer_type: AnswerType
    expected: list[dict[str, list[Any]]]
    names: list[str]

    @classmethod
    def of(cls, replay: Replay) -> "FieldComparison | None":
        """None where the answers have no fields."""
        last = replay.outputs[-1].take(np.arange(min(len(replay), 50)))
        if not replay.path or not any(map(structure_of, _answers(last))):
            return None
        replay = replay.take(np.arange(len(replay)) < MAX_ROWS)
        answer_type = replay.manifest.scoring.answer_type or AnswerType(kind="object")
        references, _ = targets(replay, replay.whole_examples)
        expected = [answer_type.field_values(several[0]) if several else {} for several in references]
        draws = defaultdict[str, set[int]](set)
        for values, draw in zip(expected, replay.clusters.tolist(), strict=True):
            for name in values:
                draws[name].add(draw)
        common = sorted((name for name in draws if len(draws[name]) >= MIN_DRAWS), key=lambda n: -len(draws[n]))
        return cls(replay, answer_type, expected, common[:MAX_FIELDS])

    def _differing(self, given: Mapping[str, list[Any]], expected: Mapping[str, list[Any]]) -> set[str]:
        rules = self.answer_type.fields
        return {name for name in {*given, *expected} if not are_alike(given.get(name), expected.get(name), rules, name)}

    def figures(self, outcome: Outcome) -> dict[str, FieldFigures]:
        index = {model.name: place for place, model in enumerate(self.replay.models)}
        answers = [_answers(self.replay.outputs[index[model]]) for model in outcome.decisions.models]
        rows = Counter[str]()
        wrong = defaultdict[str, list[tuple[str, str]]](list)
        for row, expected in enumerate(self.expected):
            given = self.answer_type.field_values(answers[outcome.decisions.stage[row]][row])
            rows.update({*given, *expected})
            for name in self._differing(given, expected):
                wrong[name].append((_shown(given.get(name)), _shown(expected.get(name))))
        return {
            name: FieldFigures(
                rows=rows[name],
                agreement=1 - len(wrong[name]) / rows[name],
                rule=rule_of(name, self.answer_type.fields),
                examples=tuple(dict.fromkeys(wrong[name]))[:EXAMPLES],
            )
            for name in self.names
        }

    def blocking(self) -> BlockingFields | None:
        """Of the early model that would agree most without them. Those are never the most of an answer."""
        found = []
        for model, outputs in zip(self.replay.models[:-1], self.replay.outputs, strict=False):
            given = map(self.answer_type.field_values, _answers(outputs))
            differing = list(map(self._differing, given, self.expected))
            times = Counter(name for own in differing for name in own)
            ignored = {name for name in times if rule_of(name, self.answer_type.fields) == IGNORE}
            names = [
                name
                for name, _ in times.most_common()
                if name in self.names and name not in ignored and times[name] >= BLOCKING * len(differing)
            ]
            before, after = (
                float(np.mean([own <= gone for own in differing])) for gone in (ignored, {*ignored, *names})
            )
            is_a_part = 0 < len(names) <= min(MAX_BLOCKING, len(self.names) - len(ignored) - 1)
            if is_a_part and after - before >= BLOCKING and not (TOOL in names and outputs.has("tool_calls").any()):
                found.append(BlockingFields(names=tuple(names), model=model.name, agreement=before, without=after))
        return max(found, key=lambda one: one.without, default=None)


def _answers(outputs: Any) -> list[str]:
    return [answer or "" for answer in map(stored_answer, outputs.values("text"), outputs.values("tool_calls"))]


def _shown(values: Sequence[Any] | None) -> str:
    text = "(none)" if values is None else " ".join(", ".join(map(shown_value, values)).split())
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[: SHOWN_CHARACTERS - 1]}…"


def field_table(fields: Mapping[str, FieldFigures]) -> tuple[list[str], list[list[str]]]:
    """Those that differ on most rows first."""
    order = sorted(fields, key=lambda name: round((fields[name].agreement - 1) * fields[name].rows))[:SHOWN]
    rows = []
    for name in order:
        figures = fields[name]
        ours, expected = figures.examples[0] if figures.examples else ("", "")
        named = " ".join(name.split())[:SHOWN_CHARACTERS] + (f" ({figures.rule})" if figures.rule else "")
        rows.append([named, ours, expected, f"{figures.rows:,}", f"{figures.agreement:.3f}"])
    return ["field", "such as", "in place of", "rows", "agreement"], rows


def field_text(fields: Mapping[str, FieldFigures]) -> str:
    header, rows = field_table(fields)
    others = len(fields) - len(rows)
    more = f"\n--json has {count(others, 'more field')}, which differ less." if others else ""
    return table(header, rows, left=3) + more
