import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from smallfirst.cascade.runtime.batcher import Batcher


def test_callers_that_gather_run_as_one_batch_off_the_loop_without_those_that_left():
    batches = []
    gate = threading.Event()

    def work(items, has_left):
        batches.append(list(items))
        gate.wait()  # on the loop, this would never be set
        return reversed([[(position, -item)] for position, item in enumerate(items)])

    async def ask():
        batcher = Batcher(work, ThreadPoolExecutor(1))
        tasks = [asyncio.ensure_future(batcher([0]))]
        while not batches:
            await asyncio.sleep(0.01)
        tasks += [asyncio.ensure_future(batcher(items)) for items in ([1], [2], [3, 4])]
        await asyncio.sleep(0)
        tasks.pop(2).cancel()
        await asyncio.sleep(0)
        gate.set()
        return await asyncio.gather(*tasks)

    assert (asyncio.run(ask()), batches) == ([[0], [-1], [-3, -4]], [[0], [1, 3, 4]])


@pytest.mark.parametrize("executor", [None, ThreadPoolExecutor(1)])
def test_a_result_that_never_comes_is_an_error_and_no_hang(executor):
    async def ask():
        batcher = Batcher(lambda items, _: [[(0, "first")]], executor)
        return await asyncio.gather(batcher(["a"]), batcher(["b"]), return_exceptions=True)

    first, second = asyncio.run(ask())
    assert (first, type(second)) == (["first"], RuntimeError)


def test_a_caller_hears_that_the_process_is_ending():
    executor = ThreadPoolExecutor(1)
    executor.shutdown()
    with pytest.raises(RuntimeError, match="shutdown"):
        asyncio.run(asyncio.wait_for(Batcher(lambda items, _: [enumerate(items)], executor)([1]), 10))
