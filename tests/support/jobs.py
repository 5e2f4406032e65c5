"""Jobs over the instant engine, in processes that can be killed."""

import json
import random
import subprocess
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq

INSTANT = [sys.executable, "-m", "tests.support.instant"]
PAIR = ["-m", "instant:small", "-m", "instant:large"]


def write_prompts(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps({"id": f"q{n}", "prompt": f"{n} + 7"}) + "\n" for n in range(rows))
    return path


def write_parquet_folder(folder, prompts, files=3):
    table = pa.table({"id": [f"q{number}" for number in range(len(prompts))], "prompt": prompts})
    size = len(prompts) // files
    for day in range(files):
        (folder / f"day={day}").mkdir(parents=True)
        pq.write_table(table.slice(day * size, size), folder / f"day={day}" / "part.parquet")
    return folder


def instant_cascade(folder):
    subprocess.run(
        [*INSTANT, "record", write_prompts(folder / "few.jsonl", 2000), *PAIR, "-o", folder / "few"],
        check=True,
        capture_output=True,
    )
    subprocess.run([*INSTANT, "fit", folder / "few", "-o", folder / "instant.cascade"], check=True, capture_output=True)
    return folder / "instant.cascade"


def killed_runs(cascade, data, out, kills, seed=0):
    """Kill `run` a random moment after each time that it has written more. Gives how many kills landed."""
    command, moments, landed = [*INSTANT, "run", cascade, data, "-o", out], random.Random(seed), 0
    for _ in range(kills):
        size = out.stat().st_size if out.exists() else 0
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None and not (out.exists() and out.stat().st_size > size):
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        landed += process.wait() < 0
    subprocess.run(command, check=True, capture_output=True)
    return landed
