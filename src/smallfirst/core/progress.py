"""Progress and warnings, both on standard error."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("smallfirst")

SECONDS_BETWEEN_LINES = 30
_SILENT = ContextVar("silent", default=False)


@contextmanager
def progress(
    label: str, total: int | None, quiet: bool = False, note: Callable[[], str] | None = None
) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished work: a bar in a terminal, and now and then a line in a log.

    Quiet work leaves no trace if it is quick. `note` gives more to show after the label.
    """

    def labelled() -> str:
        return f"{label} ({note()})" if note else label

    console = Console(stderr=True)
    if _SILENT.get() or (not console.is_interactive and not console.is_jupyter):
        yield _Lines(labelled, total, quiet)
        return
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()]
    left = TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, left, console=console, transient=quiet, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, advance=done, description=labelled())


class _Lines:
    def __init__(self, label: Callable[[], str], total: int | None, quiet: bool) -> None:
        self.label, self.total, self.quiet, self.done = label, total, quiet, 0
        self.began = self.shown = time.monotonic()

    def __call__(self, done: int) -> None:
        self.done += done
        now = time.monotonic()
        if not done or (now - self.shown < SECONDS_BETWEEN_LINES and (self.quiet or self.done != self.total)):
            return
        self.shown = now
        if self.total is None:
            log.info(f"{self.label()}: {self.done:,} done")
        else:
            left = timedelta(seconds=round((now - self.began) * (self.total - self.done) / self.done))
            log.info(f"{self.label()}: {self.done:,}/{self.total:,}, {left} left")


@contextmanager
def silenced(warnings: bool = True) -> Iterator[None]:
    """For work whose progress and messages would only repeat others. Other threads are still heard."""
    token = _SILENT.set(True)

    def is_heard(record: logging.LogRecord) -> bool:
        return not _SILENT.get() or (not warnings and record.levelno >= logging.WARNING)

    log.addFilter(is_heard)
    try:
        yield
    finally:
        log.removeFilter(is_heard)
        _SILENT.reset(token)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Those that this thread gives meanwhile. They are still logged."""
    warnings: list[str] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and threading.get_ident() == thread and not _SILENT.get():
            warnings.append(record.getMessage())
        return True

    log.addFilter(collect)
    try:
        yield warnings
    finally:
        log.removeFilter(collect)
