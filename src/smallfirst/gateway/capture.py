"""Writing traffic to a recording that `fit` can take at any moment."""

import asyncio
import queue
import shutil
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
from smallfirst.data.template import Template
from smallfirst.gateway.meters import Meters
from smallfirst.metrics.base import Metric
from smallfirst.metrics.registry import make_metric
from smallfirst.metrics.structured import answer_of
from smallfirst.recording.manifest import Scoring
from smallfirst.recording.parts import SCHEMAS, example_row, outputs_table
from smallfirst.recording.writer import Writer, new_model

MAX_WAITING = 4096
MAX_SETTINGS = 256  # different ones that are counted
PAUSE = 0.5  # seconds between two writes, which keeps the parts few
PICK_UNTIL = 512  # rows; until then the metric is picked again each time that they double


@dataclass(frozen=True)
class Captured:
    example: Example
    outputs: dict[str, Output]
    settings: str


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
        models[stage.model] = model.model_copy(update={"signature": stage.signature, "prices": stage.prices})
    last = models.pop(stages[-1].model)
    writer.update(models=(*models.values(), last), template=template, traffic=manifest.traffic or {})


class Capture:
    """A thread writes what has gathered. Whatever cannot be written is dropped and counted."""

    def __init__(self, writer: Writer, metric: str | None, means: Means, meters: Meters) -> None:
        self.writer, self.means, self.meters = writer, means, meters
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
            if captured.example.audio:
                captured = replace(captured, example=await asyncio.to_thread(self._keep_audio, captured.example))
            self._waiting.put_nowait(captured)
        except queue.Full:
            self.meters.dropped.labels("backlog").inc()
        except OSError as error:
            self._drop(1, error)

    def _keep_audio(self, example: Example) -> Example:
        source = Path(example.audio or "")
        target = self.writer.path.resolve() / "audio" / f"{example.input_hash}{source.suffix}"
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)
        return replace(example, audio=str(target))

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
            self.meters.recorded.inc(self._rows - before)

    def _drop(self, number: int, error: Exception) -> None:
        self.meters.dropped.labels("disk" if isinstance(error, OSError) else "error").inc(number)
        if not self._warned:
            self._warned = True
            reason = first_line(error) if isinstance(error, OSError) else type(error).__name__
            log.warning(f"Cannot write to {self.writer.path} ({reason}). Records are dropped until that is mended.")

    def _write(self, batch: list[Captured]) -> None:
        writer, before = self.writer, self._rows
        examples = [replace(one.example, id=uuid.uuid4().hex) for one in batch]
        rows = pa.Table.from_pylist([example_row(one, key=f"id:{one.id}") for one in examples], SCHEMAS["examples"])
        tables, traffic = {"examples": rows}, Counter(writer.manifest.traffic)
        for one in batch:
            if one.settings in traffic or (len(traffic) < MAX_SETTINGS and len(one.settings) < 4096):
                traffic[one.settings] += 1
        models = [model for model in writer.manifest.models if model.name in batch[0].outputs]
        name = self._named or writer.manifest.scoring.metric
        references = [[answer_of(one.outputs[models[-1].name]) or ""] for one in batch]
        for model in models:
            outputs = [one.outputs[model.name] for one in batch]
            tables[model.outputs] = outputs_table(rows["key"].to_pylist(), outputs)
            if name:
                texts = [answer_of(output) or "" for output in outputs]
                tables[model.quality] = qualities(self._made(name), rows["case"], examples, texts, references)
        scoring = Scoring(metric=name, picked=not self._named, agreement_with=models[-1].name)
        writer.append_all(tables, traffic=dict(traffic), scoring=scoring)
        if not self._named and before < PICK_UNTIL and self._rows.bit_length() > before.bit_length():
            score_recording(writer, None, self.means)

    def _made(self, name: str) -> Metric:
        if not self._metric or self._metric[0] != name:
            self._metric = name, make_metric(name, self.means.labels, self.means.device, self.means.config)
        return self._metric[1]
