"""The `cache` stage: which requests it may answer, and which rows of a recording it would have.

It stands right before the last model, and holds only that model's answers. So it changes the cost, and no promise.
"""

import numpy as np

from smallfirst.core.arrays import Mask
from smallfirst.core.messages import Json
from smallfirst.core.model_signature import Signature
from smallfirst.recording.replay import Replay
from smallfirst.task.task import Task

CACHE = "cache"
KEPT_SECONDS = 86_400
MIN_SAVING = 0.01  # of the last model's cost, for `fit` to add it
REPEATED = "repeats"  # a column of a replay's examples


def wants_variety(settings: Json, last: Signature | None, task: Task | None) -> bool:
    """Without a temperature, a server samples. That is taken as wanted, unless the answers are known to be no prose."""
    settings = (last.extra if last else {}) | settings
    if settings.get("n", 1) != 1 or settings.get("temperature"):
        return True
    is_greedy = "temperature" in settings or bool(last and last.decoding.temperature == 0)
    return not is_greedy and (task is None or task.answer_type.kind == "text")


def with_repeats(replay: Replay, task: Task) -> Replay:
    """Marks the rows that were paid for although the same request had been, within the time that an answer is kept."""
    kinds, kind_of_row = replay.settings
    last = replay.outputs[-1]
    cacheable = ~np.array([wants_variety(kind or {}, replay.models[-1].signature, task) for kind in kinds])[kind_of_row]
    cacheable &= ~last.has("error") & ~last.equals("finish_reason", "content_filter")
    repeats = np.zeros(len(replay), dtype=bool)
    if len(np.unique(replay.ties)) < len(replay) and len(replay.examples["key"].unique()) == len(replay):
        times = np.nan_to_num(replay.times)
        stored_at: dict[tuple[float, int], float] = {}
        for row in (row for row in np.argsort(times, kind="stable").tolist() if cacheable[row]):
            request = float(replay.ties[row]), int(kind_of_row[row])
            repeats[row] = times[row] - stored_at.get(request, -np.inf) < KEPT_SECONDS
            if not repeats[row]:
                stored_at[request] = times[row]
    return replay.with_column(REPEATED, repeats)


def repeats_of(replay: Replay) -> Mask:
    has_column = REPEATED in replay.examples.column_names
    return np.asarray(replay.examples[REPEATED].to_numpy()) if has_column else np.zeros(len(replay), dtype=bool)
