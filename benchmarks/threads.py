"""Threads and tasks that share one remote cascade, against a server with 100 ms of latency."""

import asyncio
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import smallfirst as sf
from benchmarks.common import hardware, markdown, timed
from tests.support.serving import sums_cascade

CALLS_EACH = 40


def texts(callers):
    return [f"{n} + 5 small:hosted large:hosted" for n in range(callers * CALLS_EACH)]


def with_threads(cascade, callers):
    with ThreadPoolExecutor(callers) as pool:
        return list(pool.map(cascade, texts(callers)))


def with_tasks(cascade, callers):
    waiting = iter(texts(callers))

    async def caller():
        return [await cascade.acall(text) for text in waiting]

    async def everyone():
        return [answer for answers in await asyncio.gather(*(caller() for _ in range(callers))) for answer in answers]

    return asyncio.run(everyone())


def rate(call, cascade, callers):
    """Requests to the server a second, so that a different share of deferrals does not blur the ratio."""
    seconds, answers = timed(call, cascade, callers)
    return sum(1 + answer.deferred for answer in answers) / seconds


def main():
    command = [sys.executable, "-m", "tests.support.upstream", "0"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            cascade = sf.Cascade.load(sums_cascade(Path(folder), server.stdout.readline().strip()))
            cascade("1 + 1")
            alone = rate(with_threads, cascade, 1)
            rates = {"32 threads": rate(with_threads, cascade, 32), "32 tasks": rate(with_tasks, cascade, 32)}
        finally:
            server.kill()
    rows = [[name, f"{value:.0f}", f"{value / alone:.1f}×"] for name, value in {"1 thread": alone, **rates}.items()]
    print(hardware(), markdown(["callers", "requests a second", "of one thread"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
