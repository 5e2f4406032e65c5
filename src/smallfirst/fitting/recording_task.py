"""The task of a recording, and its rows that fit it. No quality is read, so test rows may inform it."""

import json
from collections import Counter

import numpy as np
import pyarrow.compute as pc

from smallfirst.cascade.task_coverage import rows_with_prompt, rows_with_settings
from smallfirst.core.decoding_settings import kind_of
from smallfirst.core.formatting import count
from smallfirst.core.messages import Json
from smallfirst.core.progress import log
from smallfirst.core.request import Request
from smallfirst.metrics.rescoring import targets
from smallfirst.recording.replay import Replay
from smallfirst.recording.replay_columns import CONVERSATION
from smallfirst.task.answer_types import AnswerType
from smallfirst.task.prompt_learning import learn_prompt
from smallfirst.task.request_form import RequestForm
from smallfirst.task.task import Draw, Task

SAMPLE = 4000  # rows
SETTING_ROWS = 30


def learn_task(replay: Replay) -> tuple[Task, Replay, int]:
    """With the rows that fit it, and the number of those whose prompt does not."""
    replay, settings = _with_common_settings(replay)
    last = replay.models[-1]
    task = Task(model=last.name, settings=settings, draw=_draw(replay))
    if not replay.path:
        return task, replay, 0
    pool = np.flatnonzero(~replay.in_split("test") | replay.in_split("test").all())
    sample = replay.take(np.isin(np.arange(len(replay)), np.random.default_rng(0).permutation(pool)[:SAMPLE]))
    examples = sample.whole_examples
    # The audio itself is not read.
    requests = [Request(audio="-", settings=one.settings) if one.audio else one.bare() for one in examples]
    system = last.signature.system if last.signature else None
    prompt = learn_prompt(requests, sample.clusters.tolist(), replay.manifest.template.given_parts, system)
    answers = [several[0] for several in targets(sample, examples)[0] if several]
    answer_type = replay.manifest.scoring.answer_type or AnswerType.of(answers, requests)
    learned = {"prompt": prompt, "answer_type": answer_type, "form": RequestForm.of(requests, prompt)}
    fits = rows_with_prompt(replay, prompt)
    return task.model_copy(update=learned), replay.take(fits), int((~fits).sum())


def _draw(replay: Replay) -> Draw:
    groups = replay.examples["group"].drop_null()
    if not len(groups):
        return "request"
    return "conversation" if pc.all(pc.starts_with(groups, CONVERSATION)).as_py() else "group"


def _with_common_settings(replay: Replay) -> tuple[Replay, tuple[Json, ...]]:
    """The settings that were seen often enough for a promise to say something of them, and the rows that have them."""
    seen = Counter(replay.manifest.traffic)
    if not seen:
        kinds, rows = replay.settings
        for kind, times in zip(kinds, np.bincount(rows, minlength=len(kinds)).tolist(), strict=True):
            seen[json.dumps(kind_of(kind or {}), sort_keys=True)] += times
    enough = min(SETTING_ROWS, max(seen.values()))
    common = tuple(json.loads(kind) for kind, times in seen.items() if times >= enough)
    covered = rows_with_settings(replay, common, replay.models[0].signature)
    if covered.any() and not covered.all():
        rare = count(int((~covered).sum()), "row")
        log.info(f"Leaving out {rare} with rare decoding settings. Such requests go to {replay.models[-1].name}.")
    return (replay.take(covered) if covered.any() else replay), common
