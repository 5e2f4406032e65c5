"""What `answer` did or would cost, with an estimate of each label's recall."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from smallfirst.cascade.label_metrics import SHOWN
from smallfirst.cascade.target import Target
from smallfirst.core.dataframes import free_name
from smallfirst.core.formatting import count, percent, table
from smallfirst.core.messages import Json
from smallfirst.core.money_formatting import format_money
from smallfirst.core.prices import CostUnit
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.data.row_to_example import BadRow
from smallfirst.data.table_writers import guarded_note
from smallfirst.jobs.answer.active_learning import ActiveLearner, CheapAnswer
from smallfirst.jobs.answer.answer_schema import field_columns
from smallfirst.jobs.answer.input_table import InputTable
from smallfirst.metrics.label_answers import MAX_LABELS, ROWS_PER_LABEL
from smallfirst.task.answer_fields import rules_in_words

COLUMNS = ("answer", "model", "probability", "error")
UNASKED = "Not answered: the command stopped at --max-spend. Repeat it to go on."


def label_figures(
    answers: Sequence[str | None], chances: Sequence[float | None], procedure: ActiveLearner
) -> dict[str, Json]:
    """The commonest first, and none for open text. A guess has a chance, and the large model's own answer has none.

    The guesses' expected errors are shared among the other labels as the known errors of such guesses were.
    """
    spellings = Counter(filter(None, answers))
    keys = {answer: procedure.answer_type.key(answer) for answer in spellings}
    names: dict[str, str] = {}
    rows = Counter[str]()
    for answer, times in spellings.most_common():
        names.setdefault(keys[answer], answer)
        rows[keys[answer]] += times
    if len(rows) > min(MAX_LABELS, rows.total() / ROWS_PER_LABEL):
        return {}
    wrong = defaultdict[str, float](float)
    for given, chance in zip(answers, chances, strict=True):
        if given and chance is not None:
            wrong[keys[given]] += min(procedure.surprise * (1 - chance), 1)
    confused = Counter(procedure.trials)
    missed = defaultdict[str, float](float)
    for guess, errors in wrong.items():
        weights = {key: confused[guess, key] + times / rows.total() for key, times in rows.items() if key != guess}
        total = sum(weights.values())
        for key, weight in weights.items():
            missed[key] += errors * weight / total
    found = {key: times - wrong[key] for key, times in rows.items()}
    return {
        names[key]: {"rows": times, "recall": round(found[key] / (found[key] + missed[key] or 1), 3)}
        for key, times in rows.most_common()
    }


@dataclass(frozen=True, repr=False)
class AnswerSummary(Tabular):
    """`calls` and `cost` count every call, of earlier runs too, and `new_calls` and `new_cost` this run's.

    `large_cost` is an estimate. `promise` is what holds, which is less than was asked for where rows failed.
    """

    rows: int
    calls: dict[str, int]
    cost: float | None
    large_cost: float | None
    cost_unit: CostUnit
    promise: Target | None  # None after a dry run, or a stop at `max_spend`
    large_model: str
    new_calls: dict[str, int] = field(default_factory=dict)
    new_cost: float | None = 0.0
    answered_by: dict[str, int] = field(default_factory=dict)
    labels: dict[str, Json] = field(default_factory=dict)  # each one's `rows`, and its estimated `recall`
    student_seconds: float = 0.0
    errors: int = 0
    unreadable: int = 0  # the errors that are the rows' own, since they gave no input
    guarded_cells: int = 0
    first_error: str | None = None
    path: Path | None = None
    prompt: str | None = None  # the first row's, after a dry run
    field_rules: Mapping[str, str] = field(default_factory=dict)
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def to_dict(self) -> Json:
        """What `smallfirst answer --json` prints."""
        target = self.promise
        recalls = {floor.label: floor.value for floor in target.floors} if target else {}
        promise = target and {"keep": target.value, "confidence": target.confidence, "min_recall": recalls}
        plain = {name: value for name, value in vars(self).items() if name not in ("path", "columns", "first_error")}
        return plain | {"promise": promise}

    def _amount(self, cost: float | None) -> str:
        return "unknown" if cost is None else f"{cost:,.1f} s" if self.cost_unit == "seconds" else format_money(cost)

    def _caption(self) -> str:
        large = self.large_model
        if not self.columns:
            if self.large_cost is None:
                return f"{large} has no prices, so the cost of {count(self.rows, 'row')} is unknown. See models.toml."
            return (
                f"{large} alone would cost about {self._amount(self.large_cost)} for {count(self.rows, 'row')}, at "
                "four characters a token and short answers. Nothing was called."
            )
        if not self.promise:
            return f"Stopped at --max-spend, so only the answers of {large} are filled in. {self._costs()}"
        failed = f"No answer was found for {count(self.errors, 'row')}: see the errors. " if self.errors else ""
        if self.answered_by.keys() <= {large}:
            share = f"the other {count(self.answered_by.get(large, 0), 'row')}" if self.errors else "every row"
            return f"{failed}Nothing cheaper could be shown to work, so {large} answered {share}. {self._costs()}"
        learning = f" Training and asking the student took {self.student_seconds:,.0f} s."
        floors = "".join(f", with {floor}" for floor in self.promise.floors)
        rows = f"{self.rows - self.unreadable:,} rows with an input" if self.unreadable else "rows"
        ruled = f" Here {words}." if (words := rules_in_words(self.field_rules)) else ""
        short = (
            " The failed rows lower that figure, and void any --min-recall." if self.errors > self.unreadable else ""
        )
        return (
            f"{failed}With {percent(self.promise.confidence or 0)} confidence, at least {percent(self.promise.value)} "
            f"of the {rows} have the answer of {large}{floors}.{ruled}{short} {self._costs()}"
            f"{learning if self.student_seconds >= 1 else ''}"
        )

    def _costs(self) -> str:
        costs = f"The calls cost {self._amount(self.cost)}"
        if self.calls != self.new_calls:
            own = f"This run made {count(sum(self.new_calls.values()), 'call')}, for {self._amount(self.new_cost)}."
            costs = f"{own} With those of earlier runs, the calls cost {self._amount(self.cost)}"
        if self.cost is not None and self.large_cost:
            costs += f", or {self.cost / self.large_cost:.0%} of about {self._amount(self.large_cost)} for it alone"
        return f"{costs}."

    def _tables(self) -> Tables:
        columns = self.columns
        return {"rows": lambda: (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))}

    def __repr__(self) -> str:
        text = textwrap.fill(self._caption(), 100, break_on_hyphens=False)
        if not self.columns:
            return f"The first row is asked like this:\n\n{textwrap.indent(self.prompt or '', '    ')}\n\n{text}"
        names = dict.fromkeys([*self.answered_by, *self.calls])
        figures = {"rows": self.answered_by, "calls": self.new_calls}
        figures |= {"with earlier runs": self.calls} if self.calls != self.new_calls else {}
        rows = [[name, *(f"{figure.get(name, 0):,}" for figure in figures.values())] for name in names]
        where = f"{self.path} has {count(self.rows, 'row')}.{guarded_note(self.guarded_cells)}\n" if self.path else ""
        return f"{where}{text}\n\n{table(['model', *figures], rows)}{self._label_table()}"

    def _label_table(self) -> str:
        """Those with the lowest recall first."""
        lowest = sorted(self.labels.items(), key=lambda item: item[1]["recall"])[:SHOWN]
        rows = [[" ".join(name.split())[:40], f"{own['rows']:,}", f"{own['recall']:.2f}"] for name, own in lowest]
        others = len(self.labels) - len(rows)
        more = f"\n--json has {count(others, 'more label')}, which lose less." if others else ""
        return f"\n\n{table(['label', 'rows', 'estimated recall'], rows)}{more}" if rows else ""


def added_columns(
    table: InputTable, procedure: ActiveLearner, passed: Mapping[int, CheapAnswer]
) -> dict[str, list[Any]]:
    """Where an earlier attempt paid for the large model's answer, that stands in place of a guess."""
    large = procedure.large

    def cells(place: int | BadRow | None) -> tuple[Any, ...]:
        if place is None:
            return None, None, None, None
        if isinstance(place, BadRow):
            return None, None, None, place.error
        if reply := large.answered(place):
            return reply.text, large.name, None, None
        if guess := passed.get(place):
            return guess.answer, guess.source, guess.chance, None
        return None, None, None, large.asked[place].error if place in large.asked else UNASKED

    added: dict[str, list[Any]] = dict(
        zip(COLUMNS, map(list, zip(*map(cells, table.places), strict=True)), strict=True)
    )
    fields = field_columns(large.schema, added["answer"]) if large.schema else {}
    return {free_name(name, set(COLUMNS)): values for name, values in fields.items()} | added


def _promise(table: InputTable, target: Target, added: Mapping[str, Sequence[Any]]) -> Target:
    """A row on which the large model failed lacks its answer, as a wrong guess does, and may have had any label."""
    rows = int(table.copies.sum())
    failed = rows - sum(model is not None for model in added["model"])
    if not failed:
        return target
    guessed = sum(chance is not None for chance in added["probability"])
    wrong = min(guessed, math.floor((1 - target.value) * rows + 1e-9))
    kept = (rows - failed - wrong) * 1000 // rows / 1000
    return target.model_copy(update={"value": min(target.value, kept), "floors": ()})


def summed_up(
    table: InputTable, procedure: ActiveLearner, added: dict[str, list[Any]], finished: bool
) -> AnswerSummary:
    unit = procedure.unit
    large = procedure.large
    places = range(len(table.inputs))
    models = (*procedure.cheaper, large)
    calls = {model.name: [call for at in places for call in model.calls(at)] for model in models}
    new_cost = math.fsum(call.cost(unit) for model in models for call in model.new_calls)
    cost = sum(call.cost(unit) for made in calls.values() for call in made)
    known = {place: reply.cost(unit) for place in places if (reply := large.answered(place))}
    typical = [known[place] for place in procedure.first if place in known]
    alone = sum(known.values()) + (len(places) - len(known)) * (float(np.mean(typical)) if typical else np.nan)
    errors = [
        error if isinstance(place, BadRow) else f"row {row}: {error}"
        for row, (place, error) in enumerate(zip(table.places, added["error"], strict=True), 1)
        if error
    ]
    return AnswerSummary(
        rows=table.size,
        calls={name: len(made) for name, made in calls.items()},
        cost=None if np.isnan(cost) else cost,
        large_cost=None if np.isnan(alone) else alone,
        cost_unit=unit,
        promise=_promise(table, procedure.target, added) if finished else None,
        large_model=large.name,
        new_calls={model.name: len(model.new_calls) for model in models},
        new_cost=None if np.isnan(new_cost) else new_cost,
        answered_by=dict(Counter(filter(None, added["model"]))),
        labels=label_figures(added["answer"], added["probability"], procedure) if finished else {},
        field_rules=procedure.learner.field_rules,
        student_seconds=procedure.learner.seconds,
        errors=len(errors),
        unreadable=sum(isinstance(place, BadRow) for place in table.places),
        first_error=next(iter(errors), None),
        columns=table.columns(typed=True) | table.renamed(added),
    )
