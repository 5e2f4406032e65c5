"""Writing traffic to a recording that `fit` can take at any moment."""

import json
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from smallfirst.cascade.stage import Stage
from smallfirst.core.decoding_settings import kind_of
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.data.template import Template
from smallfirst.jobs.record.quality_scoring import MetricContext, qualities, score_recording
from smallfirst.metrics.judge import Judge
from smallfirst.metrics.metric import Metric
from smallfirst.metrics.metric_registry import make_metric
from smallfirst.recording.manifest import SCORING_VERSION
from smallfirst.recording.parquet_parts import examples_table, outputs_table
from smallfirst.recording.writer import RecordingWriter, new_model
from smallfirst.task.answer_types import SAME, answer_of

MAX_SETTINGS = 256  # different ones that are counted
PICK_UNTIL = 8192  # rows; until then the answers' type is learned again each time that they double


@dataclass(frozen=True)
class TrafficRow:
    """`outputs` end with the large model's. One that is not `random` was kept because it deferred."""

    request: Request
    outputs: dict[str, Output]
    time: float
    served_by: str | None = None
    random: bool = True
    answer: str | None = None  # that the client got
    cost: float | None = None  # of that
    large_cost: float | None = None
    agreement: float | None = None
    measured_by: str | None = None  # the metric of `agreement`, also where it gave no verdict
    fits: bool = True  # the task of the cascade that served it
    cached: bool = False  # the large model's output was not paid for again
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def large(self) -> Output:
        return next(reversed(self.outputs.values()))


def prepare(writer: RecordingWriter, stages: Sequence[Stage], template: Template) -> None:
    """Add the models to a new recording, or to one that holds earlier traffic under the same signatures."""
    manifest = writer.manifest
    if manifest.models and manifest.traffic is None:
        raise SmallfirstError(f"{writer.path} holds a recording that is not a gateway's. Choose another --record-to.")
    models = {model.name: model for model in manifest.models}
    if models and (list(models)[-1] != stages[-1].model or manifest.template != template):
        raise SmallfirstError(f"{writer.path} has another last model or template. Choose another --record-to.")
    for stage in stages:
        model = models.get(stage.model) or new_model(stage.model, len(models), signature=stage.signature)
        assert model.signature
        assert stage.signature
        if changes := model.signature.differences(stage.signature):
            raise SmallfirstError(
                f"The signature of {stage.model} has changed: {'; '.join(changes)}. Choose another --record-to."
            )
        models[stage.model] = model.model_copy(
            update={"signature": stage.signature, "prices": stage.prices, "verifier": stage.verifier or model.verifier}
        )
    last = models.pop(stages[-1].model)
    writer.update(models=(*models.values(), last), template=template, traffic=manifest.traffic or {})


class Recorder:
    """`audited_by` is the audits' own `metric`. A judge is shared with them, so that it is tried only once."""

    def __init__(
        self, writer: RecordingWriter, metric: str | None, means: MetricContext, audited_by: Metric | None = None
    ) -> None:
        self._judge = audited_by if isinstance(audited_by, Judge) else None
        self.writer = writer
        self.means = means
        before = writer.manifest.scoring
        self._named = metric or (None if before.picked else before.metric)
        self._metric: tuple[object, Metric] | None = None
        if self.rows and (metric or before.is_outdated):
            score_recording(writer, self._named, means)

    @property
    def rows(self) -> int:
        return self.writer.rows("examples")

    def write(self, batch: list[TrafficRow]) -> None:
        writer = self.writer
        before = self.rows
        examples = [
            Example.of(
                captured.request,
                id=captured.id,
                time=captured.time,
                served_by=captured.served_by,
                random=captured.random,
            )
            for captured in batch
        ]
        # Each draw keeps its own outputs, since a hosted model does not repeat itself.
        rows = examples_table(examples, [f"id:{example.id}" for example in examples])
        tables = {"examples": rows}
        traffic = Counter(writer.manifest.traffic)
        for kind in (json.dumps(kind_of(example.settings), sort_keys=True) for example in examples if example.random):
            if kind in traffic or (len(traffic) < MAX_SETTINGS and len(kind) < 4096):
                traffic[kind] += 1
        models = [model for model in writer.manifest.models if model.name in batch[0].outputs]
        name = self._named or writer.manifest.scoring.metric
        large = [captured.outputs[models[-1].name] for captured in batch]
        answered = [row for row, output in enumerate(large) if not output.error]
        for model in models:
            outputs = [captured.outputs[model.name] for captured in batch]
            tables[model.outputs] = outputs_table(rows["key"].to_pylist(), outputs)
            if name and answered:
                tables[model.quality] = self._qualities(name, batch, examples, rows["case"], outputs, answered)
        version = writer.manifest.scoring.version if before else SCORING_VERSION
        changes = {"metric": name, "picked": not self._named, "agreement_with": models[-1].name, "version": version}
        scoring = writer.manifest.scoring.model_copy(update=changes)
        writer.append_all(tables, traffic=dict(traffic), scoring=scoring)
        doubled = before < PICK_UNTIL and self.rows.bit_length() > before.bit_length()
        if name in (None, SAME) and answered and (doubled or not scoring.answer_type):
            score_recording(writer, self._named, self.means)

    def _qualities(
        self,
        name: str,
        batch: list[TrafficRow],
        examples: list[Example],
        cases: pa.ChunkedArray,
        outputs: list[Output],
        rows: list[int],
    ) -> pa.Table:
        """A judge is not asked again about an answer that an audit has put to it."""
        metric = self._metric_named(name)
        texts = {row: answer_of(outputs[row]) or "" for row in rows}
        audited = {
            row: batch[row].agreement
            for row in rows
            if isinstance(metric, Judge) and (batch[row].measured_by, batch[row].answer) == (name, texts[row])
        }
        left = [row for row in rows if row not in audited]
        references = [[answer_of(batch[row].large) or ""] for row in left]
        asked = [examples[row] for row in left]
        scored = qualities(
            metric, cases.take(pa.array(left, pa.int64())), asked, [texts[row] for row in left], references
        )
        known = [
            {"case": cases[row].as_py(), "quality": verdict, "value": verdict}
            for row, verdict in audited.items()
            if verdict is not None
        ]
        return pa.concat_tables([scored, pa.Table.from_pylist(known, scored.schema)])

    def _metric_named(self, name: str) -> Metric:
        if self._judge:
            return self._judge
        answer_type = self.writer.manifest.scoring.answer_type
        if not self._metric or self._metric[0] != (name, answer_type):
            metric = make_metric(
                name, self.means.labels, self.means.device, self.means.config, self.means.spending, answer_type
            )
            self._metric = (name, answer_type), metric
        return self._metric[1]
