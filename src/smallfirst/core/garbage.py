"""Python's collector, held back during a job."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

ALLOCATIONS = 200_000  # between collections, which is more than a window of rows makes


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """By default it walks each window's rows several times, which takes a fifth of a job's time and frees nothing."""
    before = gc.get_threshold()
    if not 0 < before[0] < ALLOCATIONS:  # the program's own choice, or that of a job in another thread
        yield
        return
    gc.set_threshold(ALLOCATIONS, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
