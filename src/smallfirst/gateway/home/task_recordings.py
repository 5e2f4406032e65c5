"""Each task's recording: adding the inbox's rows to it, and deleting old ones."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.cascade.stage import Stage
from smallfirst.core.output import Output
from smallfirst.core.prices import Prices
from smallfirst.core.spending import Spending
from smallfirst.data.template import Template
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.prometheus import TaskCounters
from smallfirst.gateway.traffic_recorder import Recorder, TrafficRow, prepare
from smallfirst.jobs.record.quality_scoring import MetricContext
from smallfirst.recording.writer import writing
from smallfirst.task.answer_types import SAME

REMEMBERED = 10_000  # ids, which is more than one step writes
UNASKED = Output(error="It was not asked.", seconds=0.0, cost=0.0)


@dataclass(frozen=True)
class GivenRecording:
    """One that the operator named. Its rows are counted once they are on disk."""

    recorder: Recorder
    meters: TaskCounters


class TaskRecordings:
    """`on_verdict` is told each call of a judge, with its task. A temporary home has only the `given` ones."""

    def __init__(
        self,
        home: HomeStore,
        means: MetricContext,
        stack: ExitStack,
        on_verdict: Callable[[str, Output, Prices | None], None],
        given: Mapping[str, GivenRecording],
    ) -> None:
        self._on_verdict = on_verdict
        self.home = home
        self.means = means
        self._open: dict[str, ExitStack] = {}
        stack.callback(self.close_all_but, ())
        self._given = given
        self._recorders = {task: recording.recorder for task, recording in given.items()}
        self._latest_ids: dict[str, list[str]] = {task: [] for task in given}

    def close_all_but(self, tasks: Collection[str]) -> list[str]:
        """Gives the others."""
        gone = [task for task in self._open if task not in tasks]
        for task in gone:
            del self._recorders[task], self._latest_ids[task]
            with suppress(OSError):
                self._open.pop(task).close()
        return gone

    def _recorder(self, task: str, key: str | None) -> Recorder:
        if task not in self._recorders:
            about = self.home.about
            stages = [Stage(model.name, model.signature, model.prices) for model in about.models_of(key)]
            metric = about.settings(task).metric
            with ExitStack() as opened:
                writer = opened.enter_context(writing(self.home.recording(task)))
                prepare(writer, stages, Template())
                means = replace(self.means, spending=Spending(on_verdict=partial(self._on_verdict, task)))
                self._recorders[task] = Recorder(writer, SAME if about.is_budgeted(metric) else metric, means)
                self._open[task] = opened.pop_all()
            self._latest_ids[task] = writer.table("examples", ["id"])["id"][-REMEMBERED:].to_pylist()
        return self._recorders[task]

    def add(self, task: str, rows: Sequence[TrafficRow], key: str | None = None) -> None:
        """Rows that are `whole`. After a failure the same rows come again, and are not written twice."""
        if self.home.is_temporary and task not in self._given:
            return
        recorder = self._recorder(task, key)
        written = set(self._latest_ids[task])
        if not (new := [row for row in rows if row.id not in written]):
            return
        before = recorder.rows
        given = self._given.get(task)
        try:
            recorder.write(new)
        except Exception as error:
            if given and recorder.rows == before:
                given.meters.count("dropped", "disk" if isinstance(error, OSError) else "error", len(new))
            raise
        finally:
            if recorder.rows > before:
                self._latest_ids[task] = [*self._latest_ids[task], *(row.id for row in new)][-REMEMBERED:]
                if given:
                    given.meters.count("recorded", times=len(new))

    def whole(self, row: TrafficRow, key: str | None = None) -> TrafficRow:
        """A row on which a cheaper model did not run says nothing about that one, so it only teaches."""
        if self.home.is_temporary:  # whose audits run every model
            return row
        names = [model.name for model in self.home.about.models_of(key)]
        outputs = {name: row.outputs.get(name, UNASKED) for name in names}
        return replace(row, outputs=outputs, random=row.random and row.outputs.keys() >= set(names))

    def delete_before(self, task: str, time: float, key: str | None = None) -> int:
        """Gives how many are left. The examples go last, since they tell the next try which rows are old."""
        writer = self._recorder(task, key).writer
        limit = pa.scalar(datetime.fromtimestamp(time, UTC), pa.timestamp("us", "UTC"))
        listed = writer.table("examples", ["key", "case", "time"])
        old = listed.filter(pc.less(listed["time"], limit))
        if not len(old):
            return len(listed)
        for name in sorted(writer.manifest.tables, key=lambda name: name == "examples"):
            column = "case" if name.startswith("quality/") else "key"
            gone = old[column].combine_chunks()
            writer.replace(name, (part.filter(pc.invert(pc.is_in(part[column], gone))) for part in writer.chunks(name)))
        return len(listed) - len(old)
