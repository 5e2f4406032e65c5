"""Scoring live outputs and inputs, in batches that mix all callers' rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from smallfirst.cascade.output_policy import Policy
from smallfirst.cascade.runtime.batcher import Batcher
from smallfirst.cascade.runtime.loaded_model import LoadedModel
from smallfirst.core.arrays import Mask
from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.core.request import Request
from smallfirst.models.engine import Hardware
from smallfirst.models.output_faults import CUT_OFF
from smallfirst.rules.custom_rule import CustomRule
from smallfirst.rules.proxy_router import Router
from smallfirst.rules.rule import Rule, scores, voted
from smallfirst.task.schema_validation import constraint_of

Judged = tuple[float, str | None]  # a score, and the majority's answer where that replaces the model's own
Routed = tuple[float, float]  # an input's score, and the seconds that it took


@dataclass(slots=True)
class LiveOutputs:
    """One output, with what the rule's signals may read beside it."""

    request: Request
    output: Output
    earlier: Mapping[str, Output]
    next_start: Output | None


@dataclass(frozen=True)
class LiveEvidence:
    rows: Sequence[LiveOutputs]

    def requests(self) -> Sequence[Request]:
        return [row.request.bare() for row in self.rows]

    def earlier(self) -> Mapping[str, Outputs]:
        return {model: Outputs.of([row.earlier[model] for row in self.rows]) for model in self.rows[0].earlier}

    def next_start(self) -> Outputs:
        return Outputs.of([row.next_start or Output() for row in self.rows])


def scorer(rule: Rule, policy: Policy, model: LoadedModel) -> Batcher[LiveOutputs, Judged]:
    def work(rows: Sequence[LiveOutputs], _: Callable[[int], bool]) -> Iterator[Iterable[tuple[int, Judged]]]:
        requests = [row.request for row in rows]
        constraints = list(map(constraint_of, requests))
        outputs = policy.judged(Outputs.of([row.output for row in rows]), model.limits(requests), constraints)
        outputs = rule.with_signals(outputs, LiveEvidence(rows))
        row_scores = scores(rule, outputs)
        _note_signals(rule, model, rows, outputs, row_scores > -np.inf)
        majorities = map(voted(rule, outputs).get, range(len(rows)))
        yield enumerate(zip(row_scores.tolist(), majorities, strict=True))

    # The built-in rules take microseconds a row. A user's own might hold up every other request.
    return Batcher(work, ThreadPoolExecutor(1) if isinstance(rule, CustomRule) else None)


def _note_signals(rule: Rule, model: LoadedModel, rows: Sequence[LiveOutputs], outputs: Outputs, scored: Mask) -> None:
    """The model counts its troubles in a row, so of the scored rows it need only hear the last of each run."""
    unacceptable = outputs.unacceptable()
    for at in np.flatnonzero(~(scored & np.append(scored[1:], False))).tolist():
        output = rows[at].output
        if scored[at]:
            model.note_signals(output, None)
        elif not unacceptable[at]:
            lacking = (name for name in rule.needs if not outputs.take(np.array([at])).has(name)[0])
            model.note_signals(output, next(lacking, None))
        elif output.finish_reason == "length" and not output.fault:
            model.note("truncated", f"{CUT_OFF}. Such outputs defer.")


def router_scorer(router: Router, hardware: Hardware) -> Batcher[Request, Routed]:
    if not hardware.pool:
        _ = router.load(hardware).encoder  # so that a mistake shows before the first input

    def work(requests: Sequence[Request], _: Callable[[int], bool]) -> Iterator[Iterable[tuple[int, Routed]]]:
        yield enumerate(zip(*router.scores(requests, hardware), strict=True))

    return Batcher(work, ThreadPoolExecutor(1))
