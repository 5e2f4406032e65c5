"""What a caller gets for one input."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from smallfirst.core.audio_spans import Span
from smallfirst.core.messages import Json
from smallfirst.core.tabular import Tables, Tabular

COLUMNS = ("answer", "model", "probability", "deferred", "score", "cost", "error")


@dataclass(frozen=True)
class Answer:
    """A cascade's answer to one input.

    Attributes:
        text: The answer.
        model: The one that gave it.
        deferred: Whether the first stage passed the input on.
        score: The last rule's, and None where no rule had a signal.
        cost: Of every stage that ran.
        error: In a batch, why there is no answer.
        tool_calls: Those that the model made.
        probability: The calibrated chance that it is right, or agrees, and None where nothing is known of that.
        cues: For speech with times, each phrase's `start` and `end` in seconds, `text` and `model`.
    """

    text: str
    model: str
    deferred: bool
    score: float | None
    cost: float
    error: str | None = None
    tool_calls: list[Any] | None = None
    probability: float | None = None
    cues: list[Json] | None = None

    def cells(self) -> tuple[Any, ...]:
        """As a frame has it, under `COLUMNS`. Tool calls are JSON."""
        text = json.dumps(self.tool_calls) if self.tool_calls else self.text or None
        return text, self.model or None, self.probability, self.deferred, self.score, self.cost, self.error


class Answers(list[Answer], Tabular):
    """A list, in the order of the inputs."""

    def _tables(self) -> Tables:
        return {"answers": lambda: (dict(zip(COLUMNS, answer.cells(), strict=True)) for answer in self)}


def joined(spans: Sequence[Span], parts: Sequence[Answer], models: Sequence[str], cutting_cost: float) -> Answer:
    """One file's answer from its segments'. It names the latest of `models` that wrote any of it."""
    cues = [
        cue | {name: round(min(span.start + cue[name], span.end), 3) for name in ("start", "end")}
        for span, part in zip(spans, parts, strict=True)
        for cue in part.cues or [{"start": 0, "end": span.end - span.start, "text": part.text, "model": part.model}]
        if cue["text"]
    ]
    return Answer(
        " ".join(part.text for part in parts if part.text),
        max((part.model for part in parts), key=models.index, default=models[0]),
        any(part.deferred for part in parts),
        min((part.score for part in parts if part.score is not None), default=None),
        cutting_cost + sum(part.cost for part in parts),
        next((part.error for part in parts if part.error), None),
        cues=cues,
    )
