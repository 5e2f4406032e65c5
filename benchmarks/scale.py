"""Time and memory at 100,000 and 1,000,000 rows, kills, and Ray. Run it on an idle machine."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import smallfirst as sf
from benchmarks.common import arguments, hardware, markdown, parser, timed
from benchmarks.tasks import MNLI, MODELS
from smallfirst.engines.cluster import connected
from tests.support.clusters import two_nodes
from tests.support.jobs import INSTANT, PAIR, instant_cascade, killed_runs, write_prompts

SIZES = (100_000, 1_000_000)
KILLS = 20
# A process's peak starts at its parent's, so a small parent stands between.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def measured(*command):
    """Seconds and peak megabytes."""
    seconds, peak = timed(subprocess.check_output, [sys.executable, "-c", PEAK, *INSTANT, *map(str, command)])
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


def sizes(given, folder):
    cascade, found = instant_cascade(folder), {}
    for rows in SIZES:
        prompts, here = write_prompts(folder / "prompts.jsonl", rows), folder / str(rows)
        commands = [
            ["import", write_outputs(folder / "outputs.jsonl", rows), "-o", here / "imported"],
            ["compare", here / "imported"],
            ["fit", here / "imported", "-o", here / "cascade"],
            ["export", here / "imported", "-o", here / "exported.jsonl"],
            ["run", cascade, prompts, "-o", here / "answers.jsonl"],
            ["record", prompts, *PAIR, "-o", here / "recorded"],
        ]
        for command in (one for one in commands if one[0] in (given.commands or [one[0]])):
            found.setdefault(command[0], []).append(measured(*command))
            print(rows, command[0], found[command[0]][-1], file=sys.stderr)
    table = [
        [
            f"`{name}`",
            f"{a[0]:.1f} s",
            f"{b[0]:.0f} s",
            f"{b[0] / a[0]:.1f}×",
            f"{a[1]:,.0f} MB",
            f"{b[1]:,.0f} MB",
            f"{b[1] / a[1]:.2f}×",
        ]
        for name, (a, b) in found.items()
    ]
    return markdown(["", "100,000 rows", "1,000,000", "growth", "peak memory", "at 1,000,000", "growth"], table)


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
    start = run("alone-few", few)[0]
    with two_nodes(), connected(True):
        pooled_start, (pooled, theirs) = run("ray-few", few, ray=True)[0], run("ray", rows, ray=True)
    equal = sum(
        (a["id"], a["text"], a["model"]) == (b["id"], b["text"], b["model"]) for a, b in zip(lines, theirs, strict=True)
    )
    return (
        f"{len(rows)} MNLI rows took {alone:.0f} s on one machine, of which {start:.0f} s were start-up, and "
        f"{pooled:.0f} s on two nodes of one core, of which {pooled_start:.0f} s. "
        f"After start-up Ray has {(alone - start) / (pooled - pooled_start):.2f} of "
        f"the speed. {equal} lines have the same text and model."
    )


def main():
    parts = {part.__name__: part for part in (sizes, kills, ray)}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)}")
    options.add_argument("--commands", nargs="*", help="only these, in sizes")
    given = arguments(options)
    print(hardware())
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            print("", parts[name](given, Path(folder)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
