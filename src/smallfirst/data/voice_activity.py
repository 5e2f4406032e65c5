"""Where in some audio there is speech, by Silero's detector, and how to cut it at its pauses."""

from collections.abc import Iterator
from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.audio_spans import Span
from smallfirst.data.audio import RATE, SEGMENT

FRAME = 512  # samples
CONTEXT = 64  # of the frame before
BLOCK = 512  # frames in one call
SPEECH = 0.5
STILL_SPEECH = 0.35  # once it has begun
SHORTEST = 3  # frames of speech; less is a click
MARGIN = 10  # frames that are kept on each side, where a word fades
LONG_PAUSE = 3 * RATE // FRAME  # a segment never holds one, since that is where Whisper invents text
LONGEST = SEGMENT // FRAME - 1
MAX_GAIN = 100


@cache
def _detector() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # Importing the package would set torch's threads to 1 for the whole program.
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    return onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])


def _blocks(samples: Floats) -> Iterator[Floats]:
    """Each frame's probability of speech. Quiet audio is turned up first."""
    gain = np.float32(np.clip(0.5 / max(float(samples.max()), -float(samples.min()), 1e-9), 1, MAX_GAIN))
    state = {name: np.zeros((1, 1, 128), np.float32) for name in "hc"}
    for first in range(0, len(samples), BLOCK * FRAME):
        block = samples[max(first - CONTEXT, 0) : first + BLOCK * FRAME]
        block = np.pad(block, (0 if first else CONTEXT, 0))
        block = np.pad(block, (0, -(len(block) - CONTEXT) % FRAME))
        frames = np.lib.stride_tricks.sliding_window_view(block, CONTEXT + FRAME)[::FRAME] * gain
        chances, state["h"], state["c"] = _detector().run(["speech_probs", "hn", "cn"], {"input": frames, **state})
        yield chances.ravel()


def chance_of_speech(samples: Floats) -> float:
    """The highest that lasts longer than a click. It stops looking once it has found speech."""
    highest = 0.0
    for chances in _blocks(samples):
        lasting = np.lib.stride_tricks.sliding_window_view(chances, min(SHORTEST, len(chances))).min(axis=1)
        if (highest := max(highest, float(lasting.max()))) >= SPEECH:
            break
    return highest


def spoken_spans(samples: Floats) -> list[Span]:
    """All the speech, in as few spans of up to 30 s as its pauses allow, since Whisper's cost is by the span."""
    chances = np.concatenate([*_blocks(samples)])
    spans: list[list[int]] = []
    for start, end in _utterances(chances):
        if spans and start - spans[-1][1] < LONG_PAUSE and end - spans[-1][0] <= LONGEST:
            spans[-1][1] = end
            continue
        start = max(start, spans[-1][1]) if spans else start
        while end - start > LONGEST:
            cut = start + LONGEST // 2 + int(chances[start + LONGEST // 2 : start + LONGEST].argmin())
            spans.append([start, cut])
            start = cut
        spans.append([start, end])
    return [Span(start * FRAME / RATE, min(end * FRAME, len(samples)) / RATE) for start, end in spans]


def _utterances(chances: Floats) -> Iterator[tuple[int, int]]:
    """Runs of speech, in frames, with margins that reach at most halfway to the next."""
    edges = np.flatnonzero(np.diff(np.r_[False, chances >= STILL_SPEECH, False])).reshape(-1, 2).tolist()
    runs = [(start, end) for start, end in edges if (chances[start:end] >= SPEECH).sum() >= SHORTEST]
    for index, (start, end) in enumerate(runs):
        low = (runs[index - 1][1] + start) // 2 if index else 0
        high = (end + runs[index + 1][0]) // 2 if index + 1 < len(runs) else len(chances)
        yield max(start - MARGIN, low), min(end + MARGIN, high)
