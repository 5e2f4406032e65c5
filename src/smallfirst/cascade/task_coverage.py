"""Which rows of a recording fit a task. `Runner.misfit` asks the same of a live request."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.arrays import Mask
from smallfirst.core.messages import Json
from smallfirst.core.model_signature import Signature
from smallfirst.core.request import INPUT_KEYS
from smallfirst.recording.parquet_parts import examples_of
from smallfirst.recording.reader import RecordingReader, read_latest
from smallfirst.recording.replay import Replay
from smallfirst.task.prompt import Prompt
from smallfirst.task.task import Task, is_among


def covered_rows(replay: Replay, task: Task, first: Signature | None) -> Mask:
    """`first` is the signature of the first stage."""
    if task.caution:
        return np.zeros(len(replay), dtype=bool)
    return rows_with_settings(replay, task.settings, first) & rows_with_prompt(replay, task.prompt)


def rows_with_settings(replay: Replay, fitted: Sequence[Json], first: Signature | None) -> Mask:
    """A row whose settings were not recorded counts as covered."""
    kinds, rows = replay.settings
    return np.array([kind is None or is_among(kind, fitted, first) for kind in kinds])[rows]


def rows_with_prompt(replay: Replay, prompt: Prompt) -> Mask:
    """So does a row whose input was not recorded."""

    def misfits(reader: RecordingReader) -> list[str]:
        ids: list[str] = []
        for table in reader.chunks("examples"):
            filled = {name for name in INPUT_KEYS if table[name].null_count < len(table)}
            if filled - ({"prompt"} if prompt.takes_any_text else set()):
                ids += (example.id for example in examples_of(table) if example.has_input and not prompt.fits(example))
        return ids

    unfit = read_latest(replay.path, misfits) if replay.path and prompt.variants else []
    return ~np.asarray(pc.is_in(replay.examples["id"], pa.array(unfit, pa.string())).to_numpy())
