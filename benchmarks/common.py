"""What the benchmarks share."""

import argparse
import os
import platform
import re
import time
from pathlib import Path

from tabulate import tabulate

ROOT = Path(__file__).parents[1]


def parser(description):
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data", help="the public data sets")
    return found


def hardware():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"


def timed(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def markdown(header, rows):
    lines = tabulate(rows, header, tablefmt="github", disable_numparse=True).splitlines()
    return "\n".join(re.sub("-{4,}", "---", re.sub(" {2,}", " ", line)) for line in lines)
