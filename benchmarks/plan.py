"""A whole bill: what `plan` and `--auto` save, how many verdicts a promise takes, and how fast a log is sorted."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import aiohttp
import numpy as np
from scipy.stats import binomtest

import smallfirst as sf
from benchmarks.common import arguments, markdown, parser, run_parts
from benchmarks.mixed_bill import NOTICEABLE, MixedBill
from benchmarks.students import remembering_vectors
from smallfirst.cascade.target import Target
from smallfirst.jobs.plan.model_trials import BATCH_DRAWS, MAX_JUDGED_DRAWS, sequential_test
from smallfirst.jobs.plan.trial_recording import SCREENING_DRAWS
from smallfirst.metrics.judge import CONTROLS
from smallfirst.task.answer_types import label_key
from tests.support.helpers import read_lines, write_lines
from tests.support.hosted import CLAUDE, GPT, cost_of, environment, logged
from tests.support.serving import serving

STEP = 200


def _log(mix, path):
    return write_lines(path, (logged(at / 10, body, mix.answer_to(body)) for at, (_, body) in enumerate(mix.earlier)))


def _send(url, requests):
    async def client(session, left, replies):
        for at, (_, body) in left:
            async with session.post(f"{url}/chat/completions", json=body) as reply:
                replies[at] = (await reply.json())["choices"][0]["message"]

    async def everyone():
        left, replies = enumerate(requests), {}
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session, left, replies) for _ in range(8)))
        return [replies[at] for at in range(len(requests))]

    return asyncio.run(everyone())


def _is_kept(mix, source, body, reply):
    expected, prompt = mix.answer_to(body), body["messages"][-1]["content"]
    if reply.get("tool_calls"):
        functions = (call["function"] for call in reply["tool_calls"])
        return [{"name": one["name"], "arguments": json.loads(one["arguments"])} for one in functions] == expected
    given = reply["content"]
    if source.kind == "open text":
        return mix.quality(prompt, given) >= mix.quality(prompt, expected) - NOTICEABLE
    if source.kind == "extraction":
        return given == expected or json.loads(given) == json.loads(expected)
    return isinstance(expected, str) and label_key(given) == label_key(expected)


def _served(mix, servers, gateway):
    """The later traffic's bill at the servers, as a share of what it would have been, and each source's quality."""
    before = sum(server.bill.total() for server in servers)
    kept = defaultdict(list)
    for (source, body), reply in zip(mix.later, _send(gateway.url, mix.later), strict=True):
        kept[source.name].append(_is_kept(mix, source, body, reply))
    time.sleep(3)  # for the audits
    paid = sum(server.bill.total() for server in servers) - before
    saved = 1 - paid / sum(cost_of(body, mix.answer_to(body)) for _, body in mix.later)
    qualities = ", ".join(f"{name} {np.mean(own):.3f}" for name, own in sorted(kept.items()))
    return f"On {len(mix.later):,} later requests the servers' bill fell by {saved:.1%}. Quality: {qualities}."


def plan(given):
    mix, costs = MixedBill(given.data), Counter()
    for source, body in mix.earlier:
        costs[source.kind] += cost_of(body, mix.answer_to(body))
    print({kind: f"{cost / costs.total():.0%}" for kind, cost in costs.items()}, flush=True)
    with tempfile.TemporaryDirectory() as folder, mix.servers() as servers:
        log = _log(mix, Path(folder, "log.jsonl"))
        with (
            patch.dict(os.environ, environment(*servers)),
            patch("smallfirst.metrics.judge.cache_folder", lambda: Path(folder)),
        ):
            for budget in given.budgets:
                with remembering_vectors(given):
                    result = sf.plan(
                        log, Path(folder, "plan"), max_spend=budget or None, report=given.out / "plan.html"
                    )
                print(
                    result, f"The servers billed ${sum(one.bill.total() for one in servers):.2f}.", sep="\n", flush=True
                )
            with serving(result.path) as gateway:
                return _served(mix, servers, gateway)


def auto(given):
    """The logged traffic warms it, and waits for each training, as slower traffic would."""
    mix = MixedBill(given.data)
    with tempfile.TemporaryDirectory() as folder, mix.servers() as servers:
        flags = ["-m", f"anthropic:{CLAUDE}", "-m", f"openai:{GPT}", "--home", Path(folder, "home"), "--auto"]
        with serving(*flags, "--max-spend", given.budgets[-1], env=os.environ | environment(*servers)) as gateway:
            for first in range(0, len(mix.earlier), STEP):
                _send(gateway.url, mix.earlier[first : first + STEP])
                time.sleep(1)
                while any("Training" in task["waits_for"] for task in gateway.get("/status")["tasks"].values()):
                    time.sleep(2)
            said = _served(mix, servers, gateway)
            (given.out / "home.html").write_text(gateway.get("/"))
            status = sf.Home(Path(folder, "home")).status()
            print(gateway.log, status, sep="\n", file=sys.stderr)
    return f"{said} It spent {status.to_dict()['spent_on']}."


def verdicts(given):
    """People's verdicts stand in for the judge. The baseline judges 800 rows in both orders, and tests them once."""
    rows = []
    for name, small, large, keep in (
        ("openqa_verdicts", "bing-chat", "chatgpt-3.5", 0.9),
        ("openqa_verdicts", "gpt-4", "gpt-3.5", 0.95),
        ("openqa_verdicts", "chatgpt-3.5", "gpt-4", 0.9),
        ("wmt24_scores", "claude-3.5", "gpt-4", 0.8),
        ("wmt24_scores", "aya23", "gpt-4", 0.8),
    ):
        outputs = [line["outputs"] for line in read_lines(given.data / "recorded" / f"{name}.jsonl")]
        pairs = [(own[small], own[large]) for own in outputs if small in own and large in own]
        good = np.array([ours["quality"] >= theirs["quality"] - NOTICEABLE for ours, theirs in pairs])
        asked = np.array([ours["text"] != theirs["text"] for ours, theirs in pairs])
        for floor in (keep, good.mean() + 1e-3):
            runs = [_judged(good, asked, floor, seed) for seed in range(200)]
            passed, calls, fixed, baseline = np.mean(runs, axis=0)
            rows.append(
                [
                    f"`{name}`",
                    f"{small} for {large}",
                    f"{good.mean():.3f}",
                    f"{floor:.3f}",
                    f"{passed * 200:.0f}",
                    f"{calls:.0f}",
                    f"{fixed * 200:.0f}",
                    f"{baseline:.0f}",
                ]
            )
    return markdown(["", "", "truly", "keep", "passed of 200", "calls", "baseline: passed", "calls"], rows)


def _judged(good, asked, keep, seed):
    draws = np.random.default_rng(seed).integers(len(good), size=MAX_JUDGED_DRAWS)
    good, asked = good[draws], asked[draws]
    test = sequential_test(Target(kind="keep", value=keep, confidence=0.9), good[:SCREENING_DRAWS].mean(), 1)
    done = SCREENING_DRAWS
    while done < len(draws) and not test.passed and test.can_pass_within(len(draws) - done):
        test.add(((good[done : done + BATCH_DRAWS] - keep) / keep).tolist())
        done += BATCH_DRAWS
    fixed = binomtest(int(good.sum()), len(good), keep, alternative="greater").pvalue <= 0.1
    return test.passed, (asked * (2 - good))[:done].sum() + 2 * CONTROLS, fixed, 2 * asked.sum() + 2 * CONTROLS


SORTING = """
import resource, sys, time
from smallfirst.api.import_export import sources_of
from smallfirst.data.failed_rows import FailedRows
from smallfirst.jobs.importing.import_sources import ImportOptions, ImportSources
from smallfirst.jobs.plan.log_sorting import LogSorter
began, options = time.process_time(), ImportOptions()
LogSorter(options).sort(ImportSources(sources_of(sys.argv[1]), options).calls(FailedRows(), lambda _: None))
print(f"{time.process_time() - began:.1f} s|{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB")
"""


def sorting(given):
    mix, rows = MixedBill(given.data), []
    for size in (10_000, 100_000):
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as log:
            for at, (_, body) in enumerate(islice(cycle(mix.earlier), size)):
                print(json.dumps(logged(at, body, mix.answer_to(body))), file=log)
            log.flush()
            said = subprocess.run(
                [sys.executable, "-c", SORTING, log.name], check=True, stdout=subprocess.PIPE, text=True
            )
        rows.append([f"{size:,}", *said.stdout.strip().split("|")])
    return markdown(["calls", "processor time", "peak memory"], rows)


PARTS = {part.__name__: part for part in (plan, auto, verdicts, sorting)}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)}")
    options.add_argument("--budgets", type=float, nargs="+", default=[0, 10], help="for --max-spend; 0 is none")
    run_parts(PARTS, arguments(options))
