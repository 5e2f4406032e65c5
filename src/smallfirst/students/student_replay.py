"""A student's outputs as one more model of a replay, with their quality and cost."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.core.prices import Prices
from smallfirst.core.progress import progress
from smallfirst.core.temp_storage import chunks
from smallfirst.metrics.rescoring import scored
from smallfirst.models import generate
from smallfirst.models.engine import Needs, in_order
from smallfirst.recording.manifest import RecordedModel
from smallfirst.recording.replay import Replay
from smallfirst.students.student_engine import STUDENT, StudentEngine, StudentModel
from smallfirst.task.answer_types import answer_of, label_key

CHUNK = 1024


def student_outputs(model: StudentModel, examples: Sequence[Example]) -> list[Output]:
    """By the engine that will serve, and timed as it will be."""
    engine = StudentEngine(model)
    in_order(engine.generate(examples[:4]))  # the first call pays for setting up
    outputs = []
    with progress("Asking the student", len(examples), quiet=True) as advance:
        for some in chunks(examples, CHUNK):
            outputs += in_order(generate.generate(engine, engine.signature, some, Needs()))
            advance(len(some))
    return outputs


def with_student(
    replay: Replay, examples: Sequence[Example], outputs: Sequence[Output], model: StudentModel, prices: Prices | None
) -> Replay:
    """The student comes first, as the cheapest."""
    columns = Outputs.of(outputs)
    quality, value = scored(replay, examples, [answer_of(output) or "" for output in outputs])
    cost = columns.costs(replay.unit, prices) if replay.unit else np.full(len(replay), np.nan)
    return replace(
        replay,
        models=[RecordedModel(name=STUDENT, folder=STUDENT, signature=model.signature, prices=prices), *replay.models],
        outputs=[columns, *replay.outputs],
        quality=np.vstack([quality, replay.quality]),
        value=np.vstack([value, replay.value]),
        cost=np.vstack([cost, replay.cost]),
    )


def may_be_learned(replay: Replay) -> bool:
    """Whether a student would have something to learn from the last model's answers."""
    texts = replay.outputs[-1].take(np.arange(min(len(replay), 5000)))
    meanings = [label_key(answer) for output in texts if (answer := answer_of(output))]
    structured = sum(meaning.startswith(("json ", "calls ")) for meaning in meanings)
    return len(meanings) >= 200 and (1 < len(set(meanings)) <= len(meanings) / 10 or 2 * structured > len(meanings))
