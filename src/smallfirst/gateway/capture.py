"""Taking audits off the path of the requests, on their way to a recording."""

import asyncio
import queue
import threading
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from smallfirst.core.errors import first_line
from smallfirst.core.progress import log
from smallfirst.core.request import Request
from smallfirst.data.audio import as_upload
from smallfirst.gateway.meters import TaskMeters
from smallfirst.gateway.recorder import Captured, Recorder

MAX_WAITING = 4096
PAUSE = 0.5  # seconds between two writes, which keeps the parts few


class Sink(Protocol):
    async def add(self, captured: Captured) -> None: ...


class Capture:
    """A thread writes what has gathered. Whatever cannot be written is dropped and counted."""

    def __init__(self, recorder: Recorder, meters: TaskMeters) -> None:
        self.recorder = recorder
        self.writer = recorder.writer
        self.meters = meters
        self._waiting: queue.Queue[Captured] = queue.Queue(MAX_WAITING)
        self._stopping = threading.Event()
        self._warned = False
        self._thread = threading.Thread(target=self._write_on, daemon=True)
        self._thread.start()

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
            before = self.recorder.rows
            try:
                if batch:
                    self.recorder.write(batch)
            except Exception as error:
                self._drop(len(batch) - (self.recorder.rows - before), error)
            self.meters.count("recorded", times=self.recorder.rows - before)

    def _drop(self, number: int, error: Exception) -> None:
        self.meters.count("dropped", "disk" if isinstance(error, OSError) else "error", number)
        if not self._warned:
            self._warned = True
            reason = first_line(error) if isinstance(error, OSError) else type(error).__name__
            log.warning(f"Cannot write to {self.writer.path} ({reason}). Records are dropped until that is mended.")
