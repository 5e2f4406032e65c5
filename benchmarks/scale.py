"""Time and memory at 100,000 and 1,000,000 rows, kills, and Ray. Run it on an idle machine."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import smallfirst as sf
from benchmarks.common import arguments, hardware, markdown, parser, timed
from benchmarks.tasks import MNLI, MODELS
from smallfirst.models.ray_cluster import connected
from tests.support.clusters import two_nodes
from tests.support.jobs import INSTANT, PAIR, instant_cascade, killed_runs, write_prompts

SIZES = (100_000, 1_000_000)
STREAMING = ("import", "export", "run", "record")
KILLS = 20
# A process's peak starts at its parent's, so a small parent stands between.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def measured(*command):
    """Seconds and peak megabytes."""
    whole = [sys.executable, "-c", PEAK, *INSTANT, *map(str, command)]
    seconds, peak = timed(subprocess.check_output, whole)
    return seconds, int(peak) / 1024


def write_outputs(path, rows):
    """Simulated: 1 to 15 tokens, and right as often as the small model says."""
    numbers = np.random.default_rng(0)
    with path.open("w") as file:
        for n in range(rows):
            sure, shares = numbers.beta(2, 0.7), numbers.random(numbers.integers(1, 16))
            small = {
                "text": f"s{n % 97}",
                "logprobs": (np.log(sure) * shares / shares.sum()).round(5).tolist(),
                "cost": 0.1,
            }
            small["quality"], large = int(numbers.random() < sure), {"quality": int(numbers.random() < 0.92), "cost": 1}
            file.write(
                json.dumps({"id": f"q{n}", "prompt": f"question {n}", "outputs": {"small": small, "large": large}})
                + "\n"
            )
    return path


def commands(measure, rows, here):
    """Each command, ready to be measured. They write into `here / "out"`."""
    out = here / "out"
    out.mkdir(parents=True)
    prompts = write_prompts(here / "prompts.jsonl", rows)
    measure("record", write_prompts(here / "few.jsonl", 2000), *PAIR, "-o", here / "few")
    measure("fit", here / "few", "-o", here / "instant")
    lines = {
        "import": [write_outputs(here / "outputs.jsonl", rows), "-o", out / "imported"],
        "export": [out / "imported", "-o", out / "exported.jsonl"],
        "run": [here / "instant", prompts, "-o", out / "answers.jsonl"],
        "record": [prompts, *PAIR, "-o", out / "recorded"],
        "compare": [out / "imported"],
        "fit": [out / "imported", "-o", out / "cascade"],
    }
    return {name: partial(measure, name, *line) for name, line in lines.items()}


def sizes(given, folder):
    """A shared machine's speed drifts, so each command runs in several turns."""
    sides = {
        "small": commands(measured, SIZES[0], folder / "small"),
        "large": commands(measured, SIZES[-1], folder / "large"),
    }
    seconds, peaks = defaultdict(list), defaultdict(list)
    for _ in range(given.turns):
        for name, side in product(given.commands, sides):
            taken, peak = sides[side][name]()
            seconds[name, side].append(taken)
            peaks[name, side].append(peak)
            print(f"{name}, {side}: {taken:.1f} s, {peak:.0f} MB", file=sys.stderr, flush=True)
        for side in sides:
            shutil.rmtree(folder / side / "out")
            (folder / side / "out").mkdir()
    table = [
        [
            f"`{name}`",
            *(f"{np.median(seconds[name, side]):.1f} s" for side in ("small", "large")),
            *(f"{max(peaks[name, side]):,.0f} MB" for side in ("small", "large")),
        ]
        for name in given.commands
    ]
    return markdown(["", "100,000 rows", "1,000,000", "peak memory", "at 1,000,000"], table)


def start(given, folder):
    commands = [[sys.executable, "-m", "smallfirst", "--help"], [sys.executable, "-c", "import typer"]]
    turns = [[timed(subprocess.check_output, command)[0] for command in commands] for _ in range(15)]
    ours, bare = np.median(turns, axis=0)
    return f"`smallfirst --help` takes {ours:.2f} s, which is {ours / bare:.1f} times as long as importing Typer."


def kills(given, folder):
    cascade, data = instant_cascade(folder), write_prompts(folder / "prompts.jsonl", SIZES[0])
    landed = killed_runs(cascade, data, folder / "killed.jsonl", KILLS)
    measured("run", cascade, data, "-o", folder / "whole.jsonl")
    ours, whole = ((folder / f"{name}.jsonl").read_bytes().splitlines() for name in ("killed", "whole"))
    return (
        f"After {landed} kills, of {len(whole):,} rows {len(set(whole) - set(ours))} were lost and "
        f"{len(ours) - len(set(ours))} repeated. Equal to an unbroken run's file: {ours == whole}."
    )


def ray(given, folder):
    """Start-up is what the same command takes on two rows for each stage, and is taken off both sides."""
    cascade, rows = sf.fit(MNLI.recorded(given), keep=0.95, models=MODELS), MNLI.rows(given)[0][:600]
    cascade.save(folder / "c")

    def run(name, some, **options):
        seconds, summary = timed(sf.run, folder / "c", some, folder / f"{name}.jsonl", **options)
        return seconds, [json.loads(line) for line in summary.path.read_bytes().splitlines()]

    alone, lines = run("alone", rows)
    few = [row for row, line in zip(rows, lines, strict=True) if line["model"] == cascade.expected.stages[-1].model][:2]
    alone_start = run("alone-few", few)[0]
    with two_nodes(), connected(True):
        pooled_start, (pooled, theirs) = run("ray-few", few, ray=True)[0], run("ray", rows, ray=True)
    equal = sum(
        (a["id"], a["answer"], a["model"]) == (b["id"], b["answer"], b["model"])
        for a, b in zip(lines, theirs, strict=True)
    )
    return (
        f"{len(rows)} MNLI rows took {alone:.0f} s on one machine, of which {alone_start:.0f} s were start-up, and "
        f"{pooled:.0f} s on two nodes of one core, of which {pooled_start:.0f} s. "
        f"After start-up Ray has {(alone - alone_start) / (pooled - pooled_start):.2f} of "
        f"the speed. {equal} lines have the same text and model."
    )


def main():
    parts = {part.__name__: part for part in (sizes, start, kills, ray)}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)}")
    options.add_argument("--commands", nargs="*", default=[*STREAMING, "compare", "fit"], help="in sizes")
    options.add_argument("--turns", type=int, default=3, help="in sizes")
    given = arguments(options)
    print(hardware())
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            print("", parts[name](given, Path(folder)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
