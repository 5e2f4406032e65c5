"""One event loop in a thread of its own, for callers that have no loop, or have another.

It keeps connections open between calls, and lets threads share their batches.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from smallfirst.core.errors import SmallfirstError

T = TypeVar("T")

_STARTING = threading.Lock()


@cache
def _loop_of(process: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """A forked process has none of its parent's threads."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(KeyboardInterrupt, SystemExit):  # its task has handed it to the caller
                loop.run_forever()

    thread = threading.Thread(target=run, name="smallfirst", daemon=True)
    thread.start()
    return loop, thread


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    with _STARTING:
        loop, thread = _loop_of(os.getpid())
    if thread is threading.current_thread():
        work.close()
        raise SmallfirstError("An AsyncEngine cannot call smallfirst from `ask`. Do that in a thread, or use Engine.")
    return asyncio.run_coroutine_threadsafe(work, loop)


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    future = submit(work)
    try:
        return future.result()
    finally:
        future.cancel()  # after an interrupt


async def awaited(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(submit(work))
