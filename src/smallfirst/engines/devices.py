"""Where a local model runs."""

import os
import re

import numpy as np

from smallfirst.core.errors import SmallfirstError


def pick_device(asked: str | None, gpus: int) -> tuple[str, int]:
    """The kind of device and its index: the first GPU if there is one, unless another is asked for."""
    if asked in (None, "auto"):
        return ("cuda" if gpus else "cpu"), 0
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(asked).casefold())
    if not match:
        raise SmallfirstError(f"Unknown device {asked!r}. Choose cpu, cuda or cuda:N.")
    if match[0] == "cpu":
        return "cpu", 0
    if int(match[1] or 0) >= gpus:
        raise SmallfirstError(f"There is no device {asked}: {gpus} GPUs are visible. Use --device cpu.")
    return "cuda", int(match[1] or 0)


def has_only_avx2() -> bool:
    """Whether this is an x86 CPU with AVX2 and no AVX-512. NumPy's releases name the levels in two ways."""
    simd = np.show_config(mode="dicts").get("SIMD Extensions", {})
    found = {*simd.get("baseline", ()), *simd.get("found", ())}
    return bool(found & {"AVX2", "X86_V3"}) and not found & {"AVX512F", "X86_V4"}


def cores() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
