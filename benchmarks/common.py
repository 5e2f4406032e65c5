"""What the benchmarks share."""

import argparse
import logging
import os
import platform
import re
import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path

from tabulate import tabulate

from smallfirst.models.local.devices import fast_at_bfloat16

ROOT = Path(__file__).parents[1]


def parser(description):
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data", help="the public data sets")
    found.add_argument("--out", type=Path, default=ROOT / "runs", help="where recordings are kept between runs")
    return found


def arguments(options, level=logging.ERROR):
    logging.basicConfig(format="%(message)s")
    logging.getLogger("smallfirst").setLevel(level)
    return options.parse_args()


def run_parts(parts, given):
    print(hardware())
    for name in given.parts or parts:
        print("", parts[name](given), sep="\n", flush=True)


def environment(folder, packages):
    """The `bin` of a virtual environment with these packages, so that a peer's dependencies never meet ours."""
    if not (folder / "installed").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
        (folder / "installed").touch()
    return folder / "bin"


def hardware():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"


def fast_precision():
    return "bfloat16" if fast_at_bfloat16("cpu") else "float32"


def timed(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def spread(values, style=".2f"):
    return f"{statistics.median(values):{style}}× ({min(values):{style}} to {max(values):{style}})"


def markdown(header, rows):
    lines = tabulate(rows, header, tablefmt="github", disable_numparse=True).splitlines()
    return "\n".join(re.sub("-{4,}", "---", re.sub(" {2,}", " ", line)) for line in lines)
