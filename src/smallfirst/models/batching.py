"""Which examples run together, and what each is charged for it."""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from smallfirst.core.output import Output

T = TypeVar("T")


def by_tokens(lengths: Mapping[int, int], max_tokens: int, max_rows: int) -> list[list[int]]:
    """Batches of similar length, within `max_tokens` once padded. The longest go first, so that cores end together."""
    batches: list[list[int]] = []
    for position in sorted(lengths, key=lambda position: -lengths[position]):
        last = batches[-1] if batches else []
        if last and len(last) < max_rows and (len(last) + 1) * lengths[last[0]] <= max_tokens:
            last.append(position)
        else:
            batches.append([position])
    return batches


def evenly(lengths: Mapping[int, int], max_tokens: int, max_rows: int, replicas: int) -> list[list[int]]:
    """The same, in whole rounds of a batch for each replica and with no runt, so that no core idles at the end."""
    rows = min(max_rows, -(-len(lengths) // replicas))
    most = -(-len(by_tokens(lengths, max_tokens, rows)) // replicas) * replicas
    least = bisect_left(range(max_tokens), True, key=lambda tokens: len(by_tokens(lengths, tokens, rows)) <= most)
    return by_tokens(lengths, least, rows)


def share_seconds(outputs: Sequence[Output], seconds: float) -> None:
    """Add a batch's time to its outputs, in proportion to the tokens that each read and wrote."""
    weights = [max((output.input_tokens or 0) + (output.output_tokens or 0), 1) for output in outputs]
    total = sum(weights)
    for output, weight in zip(outputs, weights, strict=True):
        output.seconds = (output.seconds or 0.0) + seconds * weight / total


@dataclass
class Elapsed:
    seconds: float = 0.0


class SharedClock:
    """Splits wall time among the batches that run side by side, so that their seconds add up to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._share = 0.0  # what a batch that had always been running would have been charged
        self._last = time.perf_counter()

    def _change(self, by: int) -> float:
        with self._lock:
            now = time.perf_counter()
            self._share += (now - self._last) / max(self._running, 1)
            self._last = now
            self._running += by
            return self._share

    @contextmanager
    def timing(self) -> Iterator[Elapsed]:
        elapsed = Elapsed()
        began = self._change(+1)
        try:
            yield elapsed
        finally:
            elapsed.seconds = self._change(-1) - began


def side_by_side(run: Callable[[list[int]], T], batches: Sequence[list[int]], threads: int) -> Iterator[T]:
    """Each batch's result as it finishes. Leaving early cancels the batches that have not begun."""
    pool = ThreadPoolExecutor(threads)
    try:
        for future in as_completed([pool.submit(run, batch) for batch in batches]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
