"""Scoring live outputs and inputs, in batches that mix all callers' rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from smallfirst.cascade.batcher import Batcher
from smallfirst.cascade.model import Model
from smallfirst.cascade.policy import Policy
from smallfirst.core.output import Output
from smallfirst.core.outputs import Outputs
from smallfirst.core.request import Request
from smallfirst.engines.base import Hardware
from smallfirst.engines.faults import CUT_OFF
from smallfirst.rules.base import Rule, scores, voted
from smallfirst.rules.custom import Custom
from smallfirst.rules.router import Router

Judged = tuple[float, str | None]  # a score, and the majority's answer where that replaces the model's own


@dataclass(slots=True)
class Observed:
    """One output, with what the rule's signals may read beside it."""

    request: Request
    output: Output
    earlier: Mapping[str, Output]
    next_start: Output | None


@dataclass(frozen=True)
class LiveEvidence:
    rows: Sequence[Observed]

    def requests(self) -> Sequence[Request]:
        return [row.request.bare() for row in self.rows]

    def earlier(self) -> Mapping[str, Outputs]:
        return {model: Outputs.of([row.earlier[model] for row in self.rows]) for model in self.rows[0].earlier}

    def next_start(self) -> Outputs:
        return Outputs.of([row.next_start or Output() for row in self.rows])


def scorer(rule: Rule, policy: Policy, model: Model) -> Batcher[Observed, Judged]:
    def work(rows: Sequence[Observed], _: Callable[[int], bool]) -> Iterator[tuple[int, Judged]]:
        limits = np.array([model.limit(row.request) for row in rows])
        wants_json = np.array([row.request.wants_json for row in rows])
        outputs = policy.judged(Outputs.of([row.output for row in rows]), limits, wants_json)
        outputs = rule.with_signals(outputs, LiveEvidence(rows))
        row_scores = scores(rule, outputs).tolist()
        for at, (row, score) in enumerate(zip(rows, row_scores, strict=True)):
            if score > -math.inf:
                model.note_signals(row.output, None)
            elif not outputs.unacceptable()[at]:
                lacking = (name for name in rule.needs if not outputs.take(np.array([at])).has(name)[0])
                model.note_signals(row.output, next(lacking, None))
            elif row.output.finish_reason == "length" and not row.output.fault:
                model.note("truncated", f"{CUT_OFF}. Such outputs defer.")
        majorities = voted(rule, outputs)
        return enumerate((score, majorities.get(at)) for at, score in enumerate(row_scores))

    # The built-in rules take microseconds a row. A user's own might hold up every other request.
    return Batcher(work, ThreadPoolExecutor(1) if isinstance(rule, Custom) else None)


def router_scorer(router: Router, hardware: Hardware) -> Batcher[Request, tuple[float, float]]:
    """Gives each input's score and seconds."""
    if not hardware.pool:
        _ = router.load(hardware).encoder  # so that a mistake shows before the first input

    def work(requests: Sequence[Request], _: Callable[[int], bool]) -> Iterator[tuple[int, tuple[float, float]]]:
        return enumerate(zip(*router.scores(requests, hardware), strict=True))

    return Batcher(work, ThreadPoolExecutor(1))
