"""What a replica has yet to write. Requests only add to it, and so never wait for the database."""

import asyncio
import threading
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import sqlalchemy as sa

from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.data.audio import as_upload
from smallfirst.gateway.home.database import Database, minute_of
from smallfirst.gateway.home.database_tables import INBOX, REPLICAS, RESPONSES
from smallfirst.gateway.home.inbox_rows import packed
from smallfirst.gateway.ledger import Figures
from smallfirst.gateway.prometheus import TaskCounters
from smallfirst.gateway.redaction import Redaction
from smallfirst.gateway.traffic_recorder import TrafficRow

MAX_BYTES = 64 * 2**20  # of rows; as much again may be on its way

Audit = tuple[str, str | None, float]  # its task, the cascade that answered, and the agreement


@dataclass
class _Batch:
    number: int
    entries: defaultdict[tuple[str, int, str], float] = field(default_factory=lambda: defaultdict(float))
    rows: list[dict[str, object]] = field(default_factory=list)
    size: int = 0
    marks: dict[tuple[str, str], float] = field(default_factory=dict)
    responses: dict[str, str | None] = field(default_factory=dict)  # by id; None is to delete one
    response_size: int = 0


class Outbox:
    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self._started = time.time()
        self._lock = threading.Lock()
        self._open = _Batch(1)
        self._sending: _Batch | None = None
        self._audits: list[Audit] = []
        self.is_backed_up = False  # rows wait in memory that the controller has yet to take

    def add_figures(self, task: str, figures: Figures) -> None:
        minute = minute_of(time.time())
        with self._lock:
            for name, value in figures.items():
                self._open.entries[task, minute, name] += value

    def mark(self, task: str, name: str) -> None:
        with self._lock:
            self._open.marks[task, name] = time.time()

    def add_audit(self, audit: Audit) -> None:
        with self._lock:
            self._audits.append(audit)

    def take_audits(self) -> list[Audit]:
        """Those since the last call, whether or not their rows had room."""
        with self._lock:
            audits, self._audits = self._audits, []
        return audits

    def add_response(self, id: str, content: str | None) -> bool:
        """Whether there was room."""
        with self._lock:
            if content and self._open.response_size >= MAX_BYTES:
                return False
            self._open.responses[id] = content
            self._open.response_size += len(content or "")
        return True

    def holds_response(self, id: str) -> bool:
        """Or its deletion."""
        with self._lock:
            return any(batch and id in batch.responses for batch in (self._open, self._sending))

    def add_row(self, task: str, captured: TrafficRow) -> bool:
        """Whether there was room. That does not depend on the row's size, or the audits would lean to short inputs."""
        if self._open.size >= MAX_BYTES or self.is_backed_up:
            return False
        row = packed(captured)
        with self._lock:
            self._open.rows.append({"task": task, "time": captured.time, "row": row})
            self._open.size += len(row)
        return True

    @property
    def unwritten(self) -> dict[str, int]:
        with self._lock:
            batches = [self._open, *filter(None, [self._sending])]
            requests = sum(value for batch in batches for key, value in batch.entries.items() if key[2] == "requests")
            return {"requests": round(requests), "rows": sum(len(batch.rows) for batch in batches)}

    def send(self, database: Database) -> None:
        if self._sending:
            self._write(self._sending, database)
        with self._lock:
            self._sending = batch = self._open
            self._open = _Batch(batch.number + 1)
        self._write(batch, database)
        self._sending = None

    def _write(self, batch: _Batch, database: Database) -> None:
        """A commit whose answer was lost may have succeeded, so each batch has a number and counts once."""
        with database.transaction() as transaction:
            ours = REPLICAS.c.id == self.id
            written = transaction.execute(sa.select(REPLICAS.c.batch).where(ours).with_for_update()).scalar()
            if written is None:
                transaction.execute(REPLICAS.insert().values(id=self.id, started=self._started, seen=0, batch=0))
            elif written >= batch.number:
                return
            transaction.execute(REPLICAS.update().where(ours).values(seen=time.time(), batch=batch.number))
            transaction.add(batch.entries)
            transaction.mark(batch.marks)
            kept = [
                {"id": id, "time": time.time(), "size": len(content), "content": content}
                for id, content in batch.responses.items()
                if content
            ]
            if kept:
                transaction.execute(transaction.insert(RESPONSES).on_conflict_do_nothing(), kept)
            if gone := [id for id, content in batch.responses.items() if not content]:
                transaction.execute(RESPONSES.delete().where(RESPONSES.c.id.in_(gone)))
            if batch.rows:
                transaction.execute(INBOX.insert(), batch.rows)


@dataclass(frozen=True)
class TaskSink:
    """Takes one task's rows. `models` are the home's, of which the last stands for the cascade's own large model.

    A recording that the operator named, `record_to`, keeps audio too.
    """

    outbox: Outbox
    meters: TaskCounters
    models: tuple[str, ...]
    redaction: Redaction | None
    record_to: Path | None
    counts_rows: bool

    async def add(self, captured: TrafficRow) -> None:
        if captured.measured_by:  # no verdict is a loss
            self.outbox.add_audit((self.meters.task, captured.served_by, captured.agreement or 0.0))
        outputs = {name: captured.outputs[name] for name in self.models[:-1] if name in captured.outputs}
        captured = replace(captured, outputs=outputs | {self.models[-1]: captured.large})
        if captured.request.audio and self.record_to:
            try:
                kept = await asyncio.to_thread(_with_audio_in, self.record_to, captured.request)
            except OSError:
                self.meters.count("dropped", "disk")
                return
            captured = replace(captured, request=kept)
        elif captured.request.audio:  # whose agreement is still watched
            captured = replace(captured, request=Request(), outputs={self.models[-1]: Output()}, answer=None)
        if redaction := self.redaction:
            try:
                outputs = {name: redaction.of_output(output) for name, output in captured.outputs.items()}
                captured = replace(
                    captured, outputs=outputs, answer=captured.answer and redaction.of_text(captured.answer)
                )
            except Exception:
                self.meters.count("dropped", "redaction")
                return
        if self.outbox.add_row(self.meters.task, captured):
            self.meters.count("recorded", times=self.counts_rows)
        else:
            self.meters.count("dropped", "backlog" if self.outbox.is_backed_up else "database")
            self.meters.add(unrecorded=1)


def _with_audio_in(recording: Path, request: Request) -> Request:
    name, content = as_upload(request.audio or "")
    target = recording.resolve() / "audio" / f"{request.input_hash}{Path(name).suffix}"
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(content)
    return replace(request, audio=str(target))
