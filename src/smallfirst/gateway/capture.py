"""Writing traffic to a recording that `fit` can take at any moment."""

import asyncio
import json
import queue
import threading
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from smallfirst.batch.scoring import Means, qualities, score_recording
from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.progress import log
from smallfirst.core.request import Request
from smallfirst.core.settings import kind_of
from smallfirst.data.audio import as_upload
from smallfirst.data.template import Template
from smallfirst.gateway.meters import TaskMeters
from smallfirst.metrics.base import Metric
from smallfirst.metrics.registry import make_metric
from smallfirst.metrics.structured import answer_of
from smallfirst.recording.manifest import SCORING_VERSION, Scoring
from smallfirst.recording.parts import SCHEMAS, example_row, outputs_table
from smallfirst.recording.writer import Writer, new_model

MAX_WAITING = 4096
MAX_SETTINGS = 256  # different ones that are counted
PAUSE = 0.5  # seconds between two writes, which keeps the parts few
PICK_UNTIL = 512  # rows; until then the metric is picked again each time that they double


@dataclass(frozen=True)
class Captured:
    request: Request
    outputs: dict[str, Output]
    time: float


def prepare(writer: Writer, stages: Sequence[Stage], template: Template) -> None:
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


class Capture:
    """A thread writes what has gathered. Whatever cannot be written is dropped and counted."""

    def __init__(
        self, writer: Writer, metric: str | None, means: Means, meters: TaskMeters, served_by: str | None
    ) -> None:
        self.writer = writer
        self.means = means
        self.meters = meters
        self.served_by = served_by
        before = writer.manifest.scoring
        self._named = metric or (None if before.picked else before.metric)
        self._metric: tuple[str, Metric] | None = None
        self._waiting: queue.Queue[Captured] = queue.Queue(MAX_WAITING)
        self._stopping = threading.Event()
        self._warned = False
        if self._rows and metric:
            score_recording(writer, metric, means)
        self._thread = threading.Thread(target=self._write_on, daemon=True)
        self._thread.start()

    @property
    def _rows(self) -> int:
        return self.writer.rows("examples")

    async def add(self, captured: Captured) -> None:
        try:
            if captured.request.audio:
                captured = replace(captured, request=await asyncio.to_thread(self._keep_audio, captured.request))
            self._waiting.put_nowait(captured)
        except queue.Full:
            self.meters.count("dropped", "backlog")
        except OSError as error:
            self._drop(1, error)

    def _keep_audio(self, request: Request) -> Request:
        name, content = as_upload(request.audio or "")
        target = self.writer.path.resolve() / "audio" / f"{request.input_hash}{Path(name).suffix}"
        target.parent.mkdir(exist_ok=True)
        target.write_bytes(content)
        return replace(request, audio=str(target))

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _write_on(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(PAUSE)
            batch = [self._waiting.get() for _ in range(self._waiting.qsize())]
            before = self._rows
            try:
                if batch:
                    self._write(batch)
            except Exception as error:
                self._drop(len(batch) - (self._rows - before), error)
            self.meters.count("recorded", times=self._rows - before)

    def _drop(self, number: int, error: Exception) -> None:
        self.meters.count("dropped", "disk" if isinstance(error, OSError) else "error", number)
        if not self._warned:
            self._warned = True
            reason = first_line(error) if isinstance(error, OSError) else type(error).__name__
            log.warning(f"Cannot write to {self.writer.path} ({reason}). Records are dropped until that is mended.")

    def _write(self, batch: list[Captured]) -> None:
        writer = self.writer
        before = self._rows
        examples = [
            Example.of(captured.request, id=uuid.uuid4().hex, time=captured.time, served_by=self.served_by, random=True)
            for captured in batch
        ]
        # Each draw keeps its own outputs, since a hosted model does not repeat itself.
        rows = pa.Table.from_pylist([example_row(row, key=f"id:{row.id}") for row in examples], SCHEMAS["examples"])
        tables = {"examples": rows}
        traffic = Counter(writer.manifest.traffic)
        for kind in (json.dumps(kind_of(example.settings), sort_keys=True) for example in examples):
            if kind in traffic or (len(traffic) < MAX_SETTINGS and len(kind) < 4096):
                traffic[kind] += 1
        models = [model for model in writer.manifest.models if model.name in batch[0].outputs]
        name = self._named or writer.manifest.scoring.metric
        large = [captured.outputs[models[-1].name] for captured in batch]
        answered = [row for row, output in enumerate(large) if not output.error]
        references = [[answer_of(large[row]) or ""] for row in answered]
        for model in models:
            outputs = [captured.outputs[model.name] for captured in batch]
            tables[model.outputs] = outputs_table(rows["key"].to_pylist(), outputs)
            if name and answered:
                texts = [answer_of(outputs[row]) or "" for row in answered]
                asked = [examples[row] for row in answered]
                cases = rows["case"].take(answered)
                tables[model.quality] = qualities(self._metric_named(name), cases, asked, texts, references)
        version = writer.manifest.scoring.version if before else SCORING_VERSION
        scoring = Scoring(metric=name, picked=not self._named, agreement_with=models[-1].name, version=version)
        writer.append_all(tables, traffic=dict(traffic), scoring=scoring)
        doubled = before < PICK_UNTIL and self._rows.bit_length() > before.bit_length()
        if not self._named and answered and (doubled or not name):
            score_recording(writer, None, self.means)

    def _metric_named(self, name: str) -> Metric:
        if not self._metric or self._metric[0] != name:
            self._metric = name, make_metric(name, self.means.labels, self.means.device, self.means.config)
        return self._metric[1]
