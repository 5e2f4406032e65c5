"""Where a local model runs."""

import ctypes
import re
import sys
from typing import TYPE_CHECKING

from smallfirst.core.errors import SmallfirstError

if TYPE_CHECKING:
    import torch

CORE_HOUR = 0.05  # about what a rented core costs, in dollars


def pick_device(asked: str | None, gpus: int) -> tuple[str, int]:
    """The kind of device and its index: the first NVIDIA GPU if there is one, unless another is asked for."""
    if asked in (None, "auto"):
        return ("cuda" if gpus else "cpu"), 0
    match = re.fullmatch(r"cpu|mps|cuda(?::(\d+))?", str(asked).casefold())
    if not match:
        raise SmallfirstError(f"Unknown device {asked!r}. Choose cpu, cuda, cuda:N or mps.")
    if match[0] in ("cpu", "mps"):
        return match[0], 0
    if int(match[1] or 0) >= gpus:
        raise SmallfirstError(f"There is no device {asked}: {gpus} GPUs are visible. Use --device cpu.")
    return "cuda", int(match[1] or 0)


def torch_device(asked: str | None) -> "torch.device":
    import torch

    kind, index = pick_device(asked, torch.cuda.device_count())
    if kind == "mps" and not torch.backends.mps.is_available():
        raise SmallfirstError("There is no device mps, which takes a Mac with Apple silicon. Use --device cpu.")
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)


def fast_at_bfloat16(device: str) -> bool:
    """Without instructions for it, it is emulated, and far slower than float32."""
    import torch

    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())  # noqa: SLF001


def has_cublas_12() -> bool:
    """CTranslate2 loads it only at its first product on a GPU, and a torch for CUDA 13 does not bring it."""
    try:
        ctypes.CDLL("cublas64_12.dll" if sys.platform == "win32" else "libcublas.so.12")
    except OSError:
        return False
    return True
