"""Concurrent callers' items as batches."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_BATCH = 64  # items, unless one caller brings more

# Takes the items, and a function that says whether an item's caller has left. Gives each result with its position.
Work = Callable[[Sequence[Item], Callable[[int], bool]], Iterable[tuple[int, Result]]]


@dataclass(eq=False)
class _Caller(Generic[Item, Result]):
    items: Sequence[Item]
    future: "asyncio.Future[list[Result]]"
    results: dict[int, Result] = field(default_factory=dict)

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
        while callers := self._next_batch():
            try:
                if self._executor:
                    error = await loop.run_in_executor(self._executor, self._run, callers, loop.call_soon_threadsafe)
                else:
                    error = self._run(callers, lambda settle: settle())
            except RuntimeError as shut_down:  # the process is ending, as after Ctrl-C
                error = shut_down
            for caller in callers:
                if not caller.future.done() and len(caller.results) < len(caller.items):
                    caller.future.set_exception(error or RuntimeError("The engine gave no output for some request."))

    def _run(
        self, callers: list[_Caller[Item, Result]], on_loop: Callable[[Callable[[], None]], object]
    ) -> BaseException | None:
        places = [(caller, index) for caller in callers for index in range(len(caller.items))]
        items = [item for caller in callers for item in caller.items]
        try:
            for position, result in self._work(items, lambda position: places[position][0].future.cancelled()):
                caller, index = places[position]
                caller.results[index] = result
                if len(caller.results) == len(caller.items):
                    on_loop(caller.settle)
                if caller.future.cancelled() and all(other.future.done() for other in callers):
                    break
        except BaseException as error:  # an interrupt too belongs to the callers, and not to the loop
            return error
        return None
