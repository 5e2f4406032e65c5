"""A home under steady load, with new prompts arriving and students training: its memory, open files and size."""

import asyncio
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

import smallfirst as sf
from benchmarks.common import arguments, hardware, markdown, parser
from smallfirst.gateway.home.housekeeping import size_of
from tests.support.homes import Recorded, controller_of
from tests.support.serving import serving, write_config
from tests.support.topics import tickets

LASTING = 2  # prompts that never end
NEW_EVERY = 10  # seconds
LONG_LIVED = 6  # one new prompt of this many gets enough requests to be learned
READINGS = 10


def prompt(number):
    draw = random.Random(number)
    return " ".join("".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(12))


async def soak(given, gateway, home, texts):
    began, statuses, rows = time.monotonic(), Counter(), []
    draw = random.Random(0)

    async def ask(session, number):
        newest = LASTING + int((time.monotonic() - began) / NEW_EVERY)
        task = draw.choices([draw.randrange(LASTING), newest, newest - newest % LONG_LIVED], [3, 2, 5])[0]
        messages = [{"role": "system", "content": prompt(task)}, {"role": "user", "content": draw.choice(texts)}]
        route, key = ("responses", "input") if number % 10 == 0 else ("chat/completions", "messages")
        async with session.post(f"{gateway.url}/{route}", json={"model": "large", key: messages}) as reply:
            await reply.read()
            statuses[reply.status] += 1

    async def load(session):
        async with asyncio.TaskGroup() as group:
            for number in range(round(60 * given.minutes * given.rate)):
                await asyncio.sleep(began + number / given.rate - time.monotonic())
                group.create_task(ask(session, number))

    async def scrape(session):
        while True:
            await asyncio.sleep(15)
            async with session.get(gateway.url.removesuffix("v1") + "metrics") as reply:
                await reply.read()

    async with aiohttp.ClientSession() as session:
        loading, scraping = asyncio.create_task(load(session)), asyncio.create_task(scrape(session))
        for reading in range(1, READINGS + 1):
            await asyncio.sleep(began + 60 * given.minutes * reading / READINGS - time.monotonic())
            processes = psutil.Process(gateway.process.pid), controller_of(gateway)
            rows.append(
                [
                    f"{given.minutes * reading / READINGS:g}",
                    f"{statuses.total():,}",
                    *(f"{one.memory_info().rss / 2**20:.0f}" for one in processes),
                    *(f"{one.num_fds()} / {one.num_threads()}" for one in processes),
                    f"{size_of(home) / 2**20:.0f}",
                ]
            )
            print(*rows[-1], sep=" | ", flush=True)
        await loading
        scraping.cancel()
    return statuses, rows


def main():
    options = parser(__doc__)
    options.add_argument("--minutes", type=float, default=30)
    options.add_argument("--rate", type=float, default=30, help="requests a second")
    given = arguments(options)
    answers = {row["text"]: row["topic"] for row in tickets(60_000, clarity=0.7)}
    with tempfile.TemporaryDirectory() as folder, Recorded(answers) as upstream:
        home, config = Path(folder, "home"), write_config(Path(folder, "models.toml"), upstream.url)
        flags = ["--home", home, "--auto", "--keep", 0.9, "--student", "ngrams"]
        with serving("-m", "large", "-c", config, *flags) as gateway:
            statuses, rows = asyncio.run(soak(given, gateway, home, list(answers)))
            events = Counter(line.partition(", ")[2].partition(":")[0] for line in gateway.log.splitlines())
            print(*(line for line in gateway.log.splitlines() if "fail" in line), sep="\n")
        tasks = sf.Home(home).status().tasks
    header = ["minute", "requests", "replica's MB", "controller's MB", "replica's files / threads"]
    print(hardware(), markdown([*header, "controller's", "home's MB"], rows), sep="\n\n")
    print(f"Replies: {dict(statuses)}. Events: {dict(events)}. Tasks at the end: {len(tasks)}.")


if __name__ == "__main__":
    main()
