"""One model of a cascade, and when it defers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.formatting import count
from smallfirst.core.model_signature import Signature
from smallfirst.core.prices import Prices
from smallfirst.recording.manifest import Verifier
from smallfirst.rules.consistency import Consistency
from smallfirst.rules.proxy_router import RouteOnly, Router
from smallfirst.rules.rule import Rule
from smallfirst.stats.calibration import Calibration
from smallfirst.students.student_engine import StudentModel


@dataclass(frozen=True)
class Threshold:
    """Of the outputs whose score equals it, the share `tie` defers, chosen by a hash of the input."""

    score: float
    tie: float = 0.0

    def defers(self, scores: Floats, ties: Floats) -> Mask:
        return np.asarray((scores < self.score) | ((scores == self.score) & (ties < self.tie)))


@dataclass(frozen=True)
class Skip:
    """An input that the router scores below the threshold goes on to the next stage unanswered."""

    router: Router
    threshold: Threshold


@dataclass(frozen=True)
class Stage:
    """The last stage has no rule. A model whose outputs were imported has no signature."""

    model: str
    signature: Signature | None = None
    prices: Prices | None = None
    rule: Rule | None = None
    threshold: Threshold | None = None
    skip: Skip | None = None
    student: StudentModel | None = None
    verifier: Verifier | None = None  # where the rule reads its verdicts
    calibration: Calibration | None = None

    @property
    def rule_in_words(self) -> str:
        if isinstance(self.rule, Consistency):
            return f"consistency, {count(self.rule.count or 1, 'sample')}{', majority' * self.rule.votes}"
        return f"verifier: {self.verifier.name}" if self.verifier else self.rule.name if self.rule else ""

    def to_dict(self) -> dict[str, Any]:
        """A pure router's threshold is its proxy's."""
        cut = self.skip.threshold if self.skip and isinstance(self.rule, RouteOnly) else self.threshold
        described: dict[str, Any] = {"model": self.model, "rule": self.rule and self.rule.name}
        described |= {"threshold": cut and cut.score, "tie": cut.tie if cut else 0.0}
        if skip := self.skip:
            described["skip"] = {
                "target": skip.router.target,
                "threshold": skip.threshold.score,
                "tie": skip.threshold.tie,
            }
        if isinstance(self.rule, Consistency):
            described |= {"samples": self.rule.count, "majority": self.rule.votes}
        if self.rule and self.rule.offsets and cut:
            described["thresholds"] = {label: cut.score - offset for label, offset in self.rule.offsets.items()}
        if self.verifier:
            described["verifier"] = self.verifier.name
        if self.student:
            saved = self.student.saved.student
            encoder = saved.encoder
            described["student"] = {
                "encoder": encoder and encoder.name,
                "revision": encoder and encoder.revision,
                "tuned": bool(encoder and encoder.tuned_graph),
                "ngrams": saved.kernel.ngram_share > 0,
                "kind": saved.kind,
                "answers": len(saved.labels) if saved.kind == "classifier" else None,
                "learned_rows": saved.learned_rows,
                "price_per_hour": self.prices and self.prices.per_hour,
            }
        return described
