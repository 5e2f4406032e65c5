"""A random sample of a task's rows, on which cheaper models are asked. It grows, and nothing in it is paid twice."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.cascade.answer_cache import REPEATED, repeats_of
from smallfirst.core.arrays import Ints, Mask
from smallfirst.core.hashing import digests, unit_interval
from smallfirst.core.progress import silenced
from smallfirst.jobs.record.add_models import plan_additions
from smallfirst.jobs.record.quality_scoring import MetricContext, score_recording
from smallfirst.jobs.record.record_options import RecordOptions, check_prices, store_models
from smallfirst.jobs.record.record_outputs import run_models
from smallfirst.metrics.metric import Metric
from smallfirst.metrics.rescoring import scored_replay
from smallfirst.recording.parquet_parts import aligned
from smallfirst.recording.reader import RecordingReader, read_latest
from smallfirst.recording.replay import Replay
from smallfirst.recording.writer import RecordingWriter

SCREENING_DRAWS = 60  # which choose the models, and so never test them


class TrialRecording:
    """`rows` are random draws with the last model's answers. They are taken in the order of a hash."""

    def __init__(self, writer: RecordingWriter, rows: Replay, job: RecordOptions, metric: str | None) -> None:
        assert rows.path
        self.rows = rows
        self._writer = writer
        self._source = rows.path
        self._job = job
        self._metric = metric
        self._metrics: dict[str, Metric] = {}
        _, first = np.unique(rows.clusters, return_index=True)
        by_hash = np.argsort(unit_interval(digests(rows.examples["id"].take(first).to_pylist(), [0] * len(first))))
        self.places: Ints = np.argsort(by_hash)[rows.clusters]  # of each row's draw in that order
        self.draws = len(first)
        if not writer.manifest.models:
            writer.update(models=(rows.models[-1],), imported_from="a sample")

    def among_first(self, draws: int) -> Mask:
        return self.places < draws

    def ask(self, names: Sequence[str], draws: int) -> bool:
        """Whether the models have now answered, and been scored on, so many draws. The budget may not reach."""
        writer, job = self._writer, self._job
        self._hold(draws)
        planned = plan_additions(writer.manifest, names, job, {})
        if job.spending.limit is not None:
            check_prices([model for model in planned if model.name in names])
        store_models(writer, writer.manifest.template, planned)
        job.spending.unaffordable = 0.0
        wanted = self.rows.examples["key"].filter(self.among_first(draws))
        unasked = [
            name
            for name in names
            if aligned(writer.table(writer.model(name).outputs, ["key"]), "key", wanted)["key"].null_count
        ]
        with silenced():
            run_models(writer, unasked, job)
            means = MetricContext(
                (),
                job.hardware.device,
                job.config,
                job.spending,
                job.fields,
                checks_fields=False,
                metrics=self._metrics,
            )
            score_recording(writer, self._metric, means)
        return not job.spending.stopped

    def _hold(self, draws: int) -> None:
        writer = self._writer
        held = writer.table("examples", ["id"])["id"].combine_chunks()
        new = self.among_first(draws) & ~pc.is_in(self.rows.examples["id"], held).to_numpy()
        if not new.any():
            return
        ids = self.rows.examples["id"].filter(new)

        def wanted(reader: RecordingReader) -> list[pa.Table]:
            return [part.filter(pc.is_in(part["id"], ids.combine_chunks())) for part in reader.chunks("examples")]

        examples = aligned(pa.concat_tables(read_latest(self._source, wanted)), "id", ids)
        may_test = pa.array(self.places[new] >= SCREENING_DRAWS)
        examples = examples.set_column(examples.column_names.index("random"), "random", may_test)
        writer.append_all(
            {"examples": examples, writer.manifest.models[-1].outputs: self.rows.outputs[-1].take(new).table}
        )

    def replay(self, names: Sequence[str], draws: int) -> Replay:
        """With each row's draw and repeats as the whole task has them."""
        with silenced():
            replay = scored_replay(self._writer.path, [*names, self.rows.models[-1].name], "money")
        own = pc.index_in(replay.examples["id"], self.rows.examples["id"].combine_chunks()).fill_null(-1).to_numpy()
        wanted = (own >= 0) & self.among_first(draws)[own]
        replay, own = replay.take(wanted), own[wanted]
        groups = self.rows.examples["group"].take(own)
        examples = replay.examples.set_column(replay.examples.column_names.index("group"), "group", groups)
        return replace(replay, examples=examples).with_column(REPEATED, repeats_of(self.rows)[own])

    def places_of(self, replay: Replay) -> Ints:
        return np.asarray(
            self.places[pc.index_in(replay.examples["id"], self.rows.examples["id"].combine_chunks()).to_numpy()]
        )
