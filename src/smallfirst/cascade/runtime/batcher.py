"""Concurrent callers' items as batches."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_BATCH = 64  # items, unless one caller brings more
GATHERING_TURNS = 8  # of the loop, which take microseconds when it is idle, and bring more callers when it is busy

# Takes the items, and a function that says whether an item's caller has left. Gives the results
# as they are made, each with its position.
Work = Callable[[Sequence[Item], Callable[[int], bool]], Iterable[Iterable[tuple[int, Result]]]]


@dataclass(eq=False)
class _Caller(Generic[Item, Result]):
    items: Sequence[Item]
    future: "asyncio.Future[list[Result]]"
    results: dict[int, Result] = field(default_factory=dict)

    @property
    def is_served(self) -> bool:
        return len(self.results) == len(self.items)

    def settle(self) -> None:
        if not self.future.done():
            self.future.set_result([self.results[index] for index in range(len(self.items))])


class Batcher(Generic[Item, Result]):
    """Whatever gathers while one batch runs is the next, so a lone caller waits for nothing.

    With no executor the work runs on the loop, and must be brief.
    """

    def __init__(self, work: Work[Item, Result], executor: Executor | None = None) -> None:
        self._work = work
        self._executor = executor
        self._waiting: dict[_Caller[Item, Result], None] = {}
        self._draining: asyncio.Task[None] | None = None

    async def __call__(self, items: Sequence[Item]) -> list[Result]:
        if not items:
            return []
        caller = _Caller[Item, Result](items, asyncio.get_running_loop().create_future())
        self._waiting[caller] = None
        if not self._draining or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            return await caller.future
        finally:
            self._waiting.pop(caller, None)

    def _next_batch(self) -> list[_Caller[Item, Result]]:
        callers: list[_Caller[Item, Result]] = []
        size = 0
        for caller in self._waiting:
            size += len(caller.items)
            if callers and size > MAX_BATCH:
                break
            callers.append(caller)
        for caller in callers:
            del self._waiting[caller]
        return callers

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(GATHERING_TURNS):
            await asyncio.sleep(0)
        while callers := self._next_batch():
            try:
                if self._executor:
                    error = await loop.run_in_executor(self._executor, self._run, callers, loop.call_soon_threadsafe)
                else:
                    error = self._run(callers, lambda settle: settle())
            except RuntimeError as shut_down:  # the process is ending, as after Ctrl-C
                error = shut_down
            for caller in callers:
                if not caller.future.done() and not caller.is_served:
                    caller.future.set_exception(error or RuntimeError("The engine gave no output for some request."))

    def _run(
        self, callers: list[_Caller[Item, Result]], on_loop: Callable[[Callable[[], None]], object]
    ) -> BaseException | None:
        items = [item for caller in callers for item in caller.items]
        owners = [caller for caller in callers for _ in caller.items]
        firsts = dict(zip(callers, accumulate((len(caller.items) for caller in callers), initial=0), strict=False))
        waiting = callers
        try:
            for finished in self._work(items, lambda position: owners[position].future.cancelled()):
                if len(callers) == 1:
                    callers[0].results.update(finished)
                else:
                    for position, result in finished:
                        owners[position].results[position - firsts[owners[position]]] = result
                for caller in waiting:
                    if caller.is_served:
                        on_loop(caller.settle)
                waiting = [caller for caller in waiting if not caller.is_served]
                if waiting and all(caller.future.done() for caller in waiting):
                    break
        except BaseException as error:  # an interrupt too belongs to the callers, and not to the loop
            return error
        return None
