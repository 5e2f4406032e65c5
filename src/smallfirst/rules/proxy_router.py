"""A proxy as a score of the input, by which a stage is skipped before its model runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.output_table import Outputs
from smallfirst.core.prices import CostUnit
from smallfirst.core.progress import log
from smallfirst.core.request import Request
from smallfirst.core.saved_state import Arrays
from smallfirst.models.engine import Hardware
from smallfirst.proxies.proxy_file import TUNED, SavedProxy
from smallfirst.proxies.proxy_targets import TARGETS
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import Replay
from smallfirst.rules.rule import Rule, steady

if TYPE_CHECKING:
    from smallfirst.proxies.predictor import Predictor

FOR_ROUTING = ("gain", "quality", "errors", "wer")


class RouteOnly(Rule):
    """Leaves the choice to the proxy. Of the inputs that it lets through, only a failed output defers."""

    name = "proxy"
    needs = ()

    def score(self, outputs: Outputs) -> Floats:
        return np.zeros(len(outputs))


@dataclass(eq=False)
class Router:
    """One head of a proxy. A higher score says that the model will do well. It needs torch only to score."""

    saved: SavedProxy
    arrays: Arrays
    price: float | None = None  # money for one input
    _predictor: "Predictor | None" = field(default=None, repr=False)

    @classmethod
    def of(cls, proxy: "Predictor", price: float | None = None) -> "Router":
        target = proxy.preferred(FOR_ROUTING)
        saved = proxy.saved.model_copy(
            update={"targets": {k: v for k, v in proxy.saved.targets.items() if k == target}}
        )
        kept = (f"{target}.", TUNED, "learned_rows")
        arrays = {key: array for key, array in proxy.arrays.items() if key.startswith(kept)}
        return cls(saved, arrays, price, proxy)

    @property
    def target(self) -> str:
        return next(iter(self.saved.targets))

    @property
    def model(self) -> str:
        return next(iter(self.saved.models))

    def load(self, hardware: Hardware) -> "Predictor":
        if self._predictor is None:
            require_extra("local", "A cascade with a proxy")
            from smallfirst.proxies.predictor import Predictor

            self._predictor = Predictor(self.saved, self.arrays, hardware)
        return self._predictor

    def scores(self, examples: Sequence[Request], hardware: Hardware) -> tuple[Floats, Floats]:
        """Each input's score and seconds. One that the encoder cannot read scores minus infinity."""
        predicted = self.load(hardware).predict(examples, hardware if hardware.pool else None)
        lengths = np.nan_to_num(predicted.lengths, nan=1)
        return self._oriented(predicted.values[self.target]), predicted.seconds * lengths / lengths.sum()

    def costs(self, seconds: Floats, unit: CostUnit | None) -> Floats:
        return seconds if unit == "seconds" else np.full(len(seconds), self.price or 0.0)

    def learned(self, replay: Replay) -> Mask:
        """The rows that share an input or a group with one that the proxy learned from."""
        return np.isin(replay.groups, replay.groups[np.isin(replay.ties, self.arrays["learned_rows"])])

    def on(self, reader: RecordingReader, replay: Replay, hardware: Hardware, honest: bool = False) -> Replay:
        """The replay with this router's scores and seconds.

        If `honest`, a row that the proxy learned from gets the score of the copy of the head that left it out.
        """
        if self.model not in (model.name for model in replay.models):
            log.warning(f"The proxy imitates {self.model}, which is not among the models here.")
        scores, seconds = np.zeros(len(replay)), np.zeros(len(replay))
        known = np.isin(replay.ties, self.arrays["learned_rows"]) & honest
        places = np.searchsorted(self.arrays["learned_rows"], replay.ties[known])
        scores[known] = self._oriented(self.arrays[f"{self.target}.left_out"][places])
        known &= scores > -np.inf
        if not known.all():
            examples = reader.examples(replay.examples["id"].filter(~known))
            self.scores(examples[:4], hardware)  # the first call pays for setting up
            scores[~known], seconds[~known] = self.scores(examples, hardware)
            seconds[known] = seconds[~known].mean()
        return replay.with_routing(scores, seconds)

    def _oriented(self, values: Floats) -> Floats:
        return np.asarray(np.nan_to_num(steady(TARGETS[self.target].good * values), nan=-np.inf))
