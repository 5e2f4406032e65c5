"""Concurrent requests as batches, off the event loop."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_BATCH = 64


@dataclass
class Waiting(Generic[Item, Result]):
    item: Item
    future: "asyncio.Future[Result]"

    @property
    def abandoned(self) -> bool:
        return self.future.cancelled()


class Batcher(Generic[Item, Result]):
    """Whatever gathers while one batch runs is the next, so a lone request waits for nothing.

    `work` gives each result with its item's position. With no executor it runs on the loop, and must be brief.
    """

    def __init__(
        self,
        work: Callable[[Sequence[Waiting[Item, Result]]], Iterable[tuple[int, Result]]],
        executor: Executor | None = None,
    ) -> None:
        self._work, self._executor = work, executor
        self._waiting: dict[int, Waiting[Item, Result]] = {}
        self._runner: asyncio.Task[None] | None = None

    async def __call__(self, item: Item) -> Result:
        waiting = Waiting[Item, Result](item, asyncio.get_running_loop().create_future())
        self._waiting[id(waiting)] = waiting
        if not self._runner or self._runner.done():
            self._runner = asyncio.create_task(self._drain())
        try:
            return await waiting.future
        finally:
            self._waiting.pop(id(waiting), None)

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()

        def run(batch: list[Waiting[Item, Result]]) -> None:
            for position, result in self._work(batch):
                loop.call_soon_threadsafe(_settle, batch[position].future, result)

        while self._waiting:
            batch = [self._waiting.pop(key) for key in list(self._waiting)[:MAX_BATCH]]
            try:
                if self._executor:
                    await loop.run_in_executor(self._executor, run, batch)
                else:
                    run(batch)
            except Exception as error:
                for future in (one.future for one in batch if not one.future.done()):
                    future.set_exception(error)


def _settle(future: "asyncio.Future[Result]", result: Result) -> None:
    if not future.done():
        future.set_result(result)
