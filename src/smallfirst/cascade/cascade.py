"""A fitted cascade, ready to run."""

import copy
import math
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from smallfirst.cascade import storage
from smallfirst.cascade.decision import decide
from smallfirst.cascade.live import Live, Models
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.summary import Measured, Summary
from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError, require_positive
from smallfirst.core.example import Example
from smallfirst.core.files import StrPath, only_writer, read_json, require_own_folder, write_json
from smallfirst.core.hashing import digest
from smallfirst.core.signature import Server
from smallfirst.core.state import Arrays, read_arrays, remove_other_arrays, write_arrays
from smallfirst.data.examples import to_example
from smallfirst.data.source import Item, item_row
from smallfirst.data.template import Template
from smallfirst.engines.base import Hardware
from smallfirst.engines.spec import Config, Pool, read_config

WINDOW = 1024  # inputs that pass through the stages together


@dataclass(frozen=True)
class Answer:
    """`score` is the last rule's, and None where no rule had a signal. `cost` counts every stage that ran."""

    text: str
    model: str
    deferred: bool
    score: float | None
    cost: float
    error: str | None = None


class Cascade:
    """Made by `fit` or `Cascade.load`. Call it on an input; print it for the summary. Models load on first use."""

    def __init__(self, stages: Sequence[Stage], template: Template, summary: Summary, fitted: Arrays) -> None:
        self._stages = tuple(stages)
        self._template = template
        self._summary = summary
        self._fitted_rows: Floats = fitted["fitted_rows"]  # a sample of the inputs' hashes
        self._fitted_scores: Floats = fitted["fitted_scores"]  # and a sorted one of the first scores that they got
        self._config: Config = {}
        self._hardware = Hardware()
        self._models: Models | None = None
        self._lock = threading.Lock()

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        config: StrPath | None = None,
        device: str | None = None,
        batch_size: int | None = None,
        rules: Collection[str] = (),
    ) -> "Cascade":
        """A user's own rule is imported only if `rules` names it."""
        folder = Path(path)
        saved = read_json(folder / storage.FILE, storage.Saved, "cascade", "`smallfirst fit`")
        arrays = read_arrays(folder / saved.arrays)
        allowed = [rules] if isinstance(rules, str) else rules
        stages = [storage.restored_stage(stage, arrays, allowed, folder) for stage in saved.stages]
        cascade = cls(stages, saved.template, saved.fit, arrays)
        cascade._place(config, device, batch_size)
        return cascade

    def save(self, path: StrPath) -> None:
        folder = Path(path)
        arrays: Arrays = {"fitted_rows": self._fitted_rows, "fitted_scores": self._fitted_scores}
        stages = storage.saved_stages(self._stages, arrays)
        require_own_folder(folder, storage.FILE, "cascade")
        with only_writer(folder / ".lock", folder):
            name = write_arrays(folder, arrays)
            saved = storage.Saved(
                stages=stages,
                template=self._template,
                fit=self._summary,
                arrays=name,
                checksum=storage.checksum(stages),
            )
            write_json(folder / storage.FILE, saved)
            remove_other_arrays(folder, name)

    def __call__(self, input: Item) -> Answer:
        """Answer a text, a dict of the template's columns, or chat messages."""
        [answer] = self.batch([input])
        if answer.error:
            raise SmallfirstError(answer.error)
        return answer

    def batch(self, inputs: Iterable[Item]) -> list[Answer]:
        """Answer many inputs in order, which is much faster than one by one. One that a model refuses has `error`."""
        column = self._template.text_column()
        rows = (item_row(f"input {number}", item, column) for number, item in enumerate(inputs, 1))
        examples = (to_example(row, row.where, self._template) for row in rows)
        answers = []
        while window := list(islice(examples, WINDOW)):
            answers += self._answer(window)
        return answers

    @property
    def verdict(self) -> str:
        return self._summary.verdict

    @property
    def expected(self) -> Measured:
        """`quality`, `cost` and `deferral_rate` on the rows that tested the cascade."""
        return self._summary.expected

    def to_dict(self) -> dict[str, Any]:
        """What `smallfirst fit --json` prints."""
        return {
            "stages": [stage.to_dict() for stage in self._stages],
            **self._summary.model_dump(
                mode="json", exclude={"large_signature", "large_prices", "spared_cost", "labels"}
            ),
        }

    def __str__(self) -> str:
        return self._summary.text(self._stages)

    def __repr__(self) -> str:
        return f"Cascade({' > '.join(stage.model for stage in self._stages)}, verdict={self.verdict!r})"

    def _place(self, config: StrPath | None, device: str | None, batch_size: int | None) -> None:
        require_positive(batch_size=batch_size)
        if config or device or batch_size:
            self._config, self._models = read_config(config) if config else self._config, None
            self._hardware = Hardware(device or self._hardware.device, batch_size or self._hardware.batch_size)

    def _on_cluster(self) -> "Cascade":
        found = copy.copy(self)
        found._hardware, found._models = replace(self._hardware, pool=Pool()), None
        return found

    def _loaded(self) -> Models:
        if self._models is None:
            self._models = Models(self._stages, self.expected.cost_unit, self._config, self._hardware)
        return self._models

    def _fingerprint(self) -> str:
        """Equal for cascades that give the same answers."""
        arrays: Arrays = {}
        stages = storage.checksum(storage.saved_stages(self._stages, arrays))
        located = [
            self._config[s.model].model_dump(exclude={*Server.model_fields, "ray"})
            for s in self._stages
            if not s.signature and s.model in self._config
        ]
        return digest(stages, self._template.model_dump(), {k: v.tolist() for k, v in arrays.items()}, located)

    def _answer(self, examples: Sequence[Example]) -> list[Answer]:
        """Equal inputs are answered once, and the first of them bears the cost."""
        distinct = {example.input_hash: example for example in examples}
        found = dict(zip(distinct, self._decided(list(distinct.values())), strict=True))
        answers = []
        for key in (example.input_hash for example in examples):
            answers.append(found[key])
            found[key] = replace(found[key], cost=0.0) if len(distinct) < len(examples) else found[key]
        return answers

    def _decided(self, examples: Sequence[Example]) -> list[Answer]:
        with self._lock:
            live = Live(self._loaded(), examples)
            decisions = decide(self._stages, live)
        found = zip(decisions.stage.tolist(), decisions.score.tolist(), decisions.cost.tolist(), strict=True)
        return [
            Answer(
                text=live.latest[row].text or "",
                model=self._stages[stage].model,
                deferred=stage > 0,
                score=None if math.isnan(score) else score,
                cost=cost,
                error=live.latest[row].error,
            )
            for row, (stage, score, cost) in enumerate(found)
        ]
