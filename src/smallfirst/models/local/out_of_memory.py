"""Smaller batches after a device has run out of memory."""

import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log

T = TypeVar("T")


def _ran_out(error: Exception) -> bool:
    """torch and CTranslate2 each have their own words for it."""
    return isinstance(error, MemoryError) or any(word in str(error) for word in ("out of memory", "ALLOC_FAILED"))


class BatchLimit:
    """Cuts each batch into as many pieces as the batches before it have needed."""

    def __init__(self) -> None:
        self.pieces = 1

    def run(self, work: Callable[[list[int]], T], batch: list[int]) -> Iterator[T]:
        done = 0
        while piece := batch[done : done + -(-len(batch) // self.pieces)]:
            try:
                result = work(piece)
            except (RuntimeError, MemoryError) as error:
                if not _ran_out(error):
                    raise
                if len(piece) == 1:
                    raise SmallfirstError(
                        "The device ran out of memory on a single input. Lower --precision, or use --device cpu."
                    ) from None
            else:
                done += len(piece)
                yield result
                continue
            # Only here has the error let go of the failed batch's tensors.
            gc.collect()
            self.pieces *= 2
            log.warning("The device ran out of memory, so batches are halved from here on.")
