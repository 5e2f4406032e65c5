"""A gateway with a home: what `--auto` saves, how it watches, what kills cost its ledger, and its speed."""

import asyncio
import itertools
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import aiohttp
import numpy as np

import smallfirst as sf
from benchmarks.common import arguments, hardware, markdown, parser, timed
from benchmarks.students import RECORDED_COST, pairs_of, recording_of
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.home.task_state import AutoConfig
from smallfirst.recording.replay import load_replay
from smallfirst.task.answer_types import label_key
from tests.support.helpers import chat, eventually, imported, simulated
from tests.support.homes import Recorded, audits_until_an_alarm, controller_of, send, simulated_life
from tests.support.postgres import Postgres
from tests.support.serving import load, serving, write_config
from tests.support.upstream import Upstream

STEP = 50  # requests
LAST = 3000


def paced(given, gateway, server, texts):
    """After each step: the requests, the large model's calls and the agreeing answers so far, and the task."""
    began = time.perf_counter()
    calls = server.calls["large"]
    agreeing = 0
    for first in range(0, len(texts), STEP):
        some = texts[first : first + STEP]
        replies = send(gateway.url, some, "Today is 2026-12-{:02}. Name the customer's intent.")
        agreeing += sum(
            label_key(reply) == label_key(server.answers[text]) for text, (_, reply) in zip(some, replies, strict=True)
        )
        time.sleep(max(began + (first + STEP) / given.rate - time.perf_counter(), 0))
        task = next(iter(gateway.get("/status")["tasks"].values()))
        yield first + len(some), server.calls["large"] - calls, agreeing, task


def auto(given, folder):
    pairs = pairs_of(given, "banking77_deepseek", given.seed)
    texts = [text for text, _ in pairs]
    with Recorded(dict(pairs)) as server:
        flags = ["-m", "large", "-c", write_config(folder / "m.toml", server.url), "--home", folder / "home", "--auto"]
        with serving(*flags) as gateway:
            seconds, steps = timed(list, paced(given, gateway, server, texts))
            for (state, cascade), same in itertools.groupby(steps, lambda step: (step[3]["state"], step[3]["cascade"])):
                print(f"From {next(same)[0]:,}: {state}, {(cascade or 'no cascade')[:10]}", file=sys.stderr)
            end = np.array(steps[-1][:3])
            last = end - min((step[:3] for step in steps), key=lambda step: abs(len(texts) - step[0] - LAST))
            rows = [[f"{n:,}", f"{calls / n:.3f}", f"{agreeing / n:.3f}"] for n, calls, agreeing in (end, last)]
            print(
                f"At {len(texts) / seconds:.0f} requests a second:",
                markdown(["requests", "calls", "agreement"], rows),
                sep="\n",
                flush=True,
            )

            # A fifth of the answers change: some labels take one another's names.
            labels = list(dict.fromkeys(answer for _, answer in pairs))
            shares = np.cumsum([sum(answer == label for _, answer in pairs) for label in labels]) / len(pairs)
            changed = labels[: np.searchsorted(shares, 0.2) + 1]
            renamed = dict(zip(changed, changed[1:] + changed[:1], strict=True))
            server.answers = {text: renamed.get(answer, answer) for text, answer in pairs}
            fell = None
            for sent, _, _, task in paced(given, gateway, server, random.Random(0).sample(texts, len(texts))):
                fell = fell or (sent if task["state"] == "fallen-back" else None)
                if fell and task["cascade"]:
                    print(f"After the change it fell back within {fell:,} requests, and served anew within {sent:,}.")
                    break
            (given.out / "home.html").write_text(gateway.get("/"))
            print(gateway.log, sf.Home(folder / "home").status(), file=sys.stderr)


def watching(given, folder):
    draw = np.random.default_rng(0)
    good = (audits_until_an_alarm(draw, 0.96, 10_000)[1] for _ in range(200))
    delays = [audits_until_an_alarm(draw, 0.85, 10_000, wealth)[0] for wealth in good]
    median, late = np.quantile(delays, [0.5, 0.95])
    print(f"A fall is caught after {median:.0f} audits (median), and {late:.0f} at the 95th percentile.")
    alarms = sum(audits_until_an_alarm(draw, 0.95, 50_000)[0] is not None for _ in range(100))
    print(f"{alarms} of 100 runs of 50,000 audits at 0.95 raised an alarm.", flush=True)
    population = load_replay(imported(folder, simulated(20_000, large=1)))
    states = [simulated_life(population, AutoConfig(auto=True), 4, seed) for seed in range(200)]
    missed = sum(min(truths, default=1) < 0.95 for truths in states)
    print(f"{missed} of {len(states)} tasks of 4 attempts ever served below 0.95, in {sum(map(len, states))} switches.")


def kills(given, folder):
    def keep_loading(gateway):
        """The replies to each 100 requests, until it dies or the time is up."""
        kinds = []
        with suppress(aiohttp.ClientError):
            while time.monotonic() < end:
                kinds.append(load(gateway.url, 100, 8, streams=0.3)[0])
        return sum(kinds[1:], kinds[0]), gateway.process.poll() is None

    def kill_the_controller(*gateways):
        eventually(lambda: any(map(controller_of, gateways)))
        next(filter(None, map(controller_of, gateways))).kill()

    with Upstream() as server, Postgres() as database, ThreadPoolExecutor(2) as pool:
        config = write_config(folder / "m.toml", server.url)
        flags = [
            "-m",
            "small",
            "-m",
            "large",
            "-c",
            config,
            "--home",
            folder / "home",
            "--database",
            database.url,
            "--auto",
        ]
        with serving(*flags) as one, serving(*flags) as two:
            end = time.monotonic() + 3600
            loads = [pool.submit(keep_loading, gateway) for gateway in (one, two)]
            eventually(lambda: any(state.training for state in _states(folder / "home", database.url)))
            for fault in (lambda: kill_the_controller(one, two), database.kill, database.start, one.process.kill):
                fault()
                time.sleep(8)
            end = time.monotonic() + 20
            for kinds, alive in (future.result() for future in loads):
                print(f"The replica that {'lived' if alive else 'was killed'} gave {dict(kinds)}.")
            assert two.stop() == 0
        status = sf.Home(folder / "home", database.url).status()
        counted = status.to_dict()["large_calls"]
        print(f"The ledger has {counted:,} calls, and the upstream {len(server.asked('large')):,}.")
        print(status, file=sys.stderr)


def _states(path, url):
    with HomeStore.open(path, url).database.transaction(writes=False) as transaction:
        return transaction.states().values()


class Slow(Recorded):
    async def handle(self, request):
        await asyncio.sleep(0.2)
        return await super().handle(request)


def edit(given, folder):
    """A harmless edit of the prompt, and then one that swaps two labels."""
    pairs = pairs_of(given, "banking77_deepseek", given.seed)
    texts = (text for text, _ in pairs)
    first, second = (label for label, _ in Counter(label_key(answer) for _, answer in pairs).most_common(2))
    prompt = "Name the customer's intent in a few words, as our list has it, and do not {} your choice."

    def until_served(verb, tasks):
        for sent in range(STEP, 3000, STEP):
            send(gateway.url, itertools.islice(texts, STEP), prompt.format(verb))
            time.sleep(1)
            while any("Training" in task["waits_for"] for task in gateway.get("/status")["tasks"].values()):
                time.sleep(2)
            if sum(bool(task["cascade"]) for task in gateway.get("/status")["tasks"].values()) == tasks:
                time.sleep(5)
                replies = send(gateway.url, later := list(itertools.islice(texts, 1000)), prompt.format(verb))
                given_and_right = [
                    (label_key(reply), label_key(server.answers[text]))
                    for text, (_, reply) in zip(later, replies, strict=True)
                ]
                agreement = np.mean([ours == right for ours, right in given_and_right])
                stale = sum({ours, right} == {first, second} for ours, right in given_and_right)
                taken = np.mean([model == "student" for model, _ in replies])
                return f"{verb}: served after {sent:,} requests, took {taken:.2f} at {agreement:.3f}, {stale} swapped."
        return f"{verb}: nothing served."

    with Recorded(dict(pairs)) as server:
        flags = ["-m", "large", "-c", write_config(folder / "m.toml", server.url), "--home", folder / "home", "--auto"]
        with serving(*flags, "--student", given.student) as gateway:
            print(until_served("explain", 1), until_served("justify", 2), sep="\n", flush=True)
            server.answers = {text: {first: second, second: first}.get(label_key(own), own) for text, own in pairs}
            print(until_served("defend", 3))
            print(gateway.log, file=sys.stderr)


def latency(given, folder):
    """Before a model as cheap as the recorded one. Run it on an idle machine."""
    pairs = pairs_of(given, "banking77_deepseek")
    sf.fit(recording_of(pairs[:2000], folder, cost=RECORDED_COST)).save(folder / "cascade")
    texts = (text for text, _ in pairs[2000:])

    async def client(session, url, turns, rate, seconds):
        for number in turns:
            await asyncio.sleep(max(start + number / rate - time.perf_counter(), 0))
            began = time.perf_counter()
            body = {"model": "large", "messages": chat(next(texts))}
            async with session.post(f"{url}/chat/completions", json=body) as reply:
                seconds[(await reply.json())["model"]].append(time.perf_counter() - began)

    async def everyone(url, requests, rate):
        seconds, turns = defaultdict(list), iter(range(requests))
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session, url, turns, rate, seconds) for _ in range(8)))
        return seconds

    rows = []
    with Slow(dict(pairs)) as server:
        flags = ["-m", "large", "-c", write_config(folder / "m.toml", server.url), "--home", folder / "home"]
        with serving(f"banking={folder / 'cascade'}", *flags) as gateway:
            for requests, rate in ((400, np.inf), (2000, 100), (2000, np.inf)):
                start = time.perf_counter()
                seconds = asyncio.run(everyone(gateway.url, requests, rate))
                reached = f"{rate:g}: {requests / (time.perf_counter() - start):.0f}"
                rows += [
                    [reached, model, f"{len(each):,}", *(f"{1000 * q:.1f} ms" for q in np.quantile(each, [0.5, 0.99]))]
                    for model, each in seconds.items()
                    if requests > 400
                ]
    print(markdown(["requests a second, asked: reached", "answered by", "requests", "p50", "p99"], rows))


def main():
    parts = {part.__name__: part for part in (auto, edit, watching, kills, latency)}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)}")
    options.add_argument("--rate", type=float, default=40, help="requests a second, at most, in `auto`")
    options.add_argument("--student", default="auto", help="in `edit`")
    options.add_argument("--seed", type=int, default=0)
    given = arguments(options)
    given.out.mkdir(exist_ok=True)
    print(hardware())
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](given, Path(folder))


if __name__ == "__main__":
    main()
