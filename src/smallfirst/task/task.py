"""The task that a cascade was fitted for. A request fits it, or goes to the last model."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import JsonValue

from smallfirst.core.decoding_settings import kind_of
from smallfirst.core.files import Stored
from smallfirst.core.messages import Json
from smallfirst.core.model_signature import Signature
from smallfirst.task.answer_types import AnswerType
from smallfirst.task.prompt import Prompt
from smallfirst.task.request_form import RequestForm

Draw = Literal["request", "conversation", "group"]


class Task(Stored):
    model: str  # the last
    settings: tuple[dict[str, JsonValue], ...] = ({},)  # the kinds of decoding that were recorded often enough
    prompt: Prompt = Prompt()
    answer_type: AnswerType = AnswerType()
    draw: Draw = "request"
    form: RequestForm = RequestForm()
    caution: str | None = None  # why no request fits, and the cure

    def takes_settings(self, settings: Mapping[str, Any], first: Signature | None) -> bool:
        """`first` is the signature of the first stage."""
        return (not settings and {} in self.settings) or is_among(settings, self.settings, first)

    def unknown_setting(self, settings: Mapping[str, Any]) -> str:
        """One by which a request that it does not take differs from the recorded ones: NAME, or NAME=RECORDED."""
        kind = kind_of(settings)
        differing = (
            [
                f"{name}={json.dumps(known[name])}" if name in known else name
                for name in sorted({*kind, *known})
                if kind.get(name) != known.get(name)
            ]
            for known in self.settings
        )
        nearest: list[str] = min(differing, key=len, default=[])
        return nearest[0] if nearest else "response_format"


def is_among(settings: Mapping[str, Any], kinds: Sequence[Json], signature: Signature | None) -> bool:
    """A setting that only repeats the signature is no change."""
    signed = {"language": signature.decoding.language, **signature.extra} if signature else {}

    def departures(kind: Json) -> Json:
        return {name: value for name, value in kind.items() if signed.get(name) != value}

    kind = kind_of(settings)
    # Log-probs come only with a transcription in plain JSON.
    return "response_format" not in kind and departures(kind) in map(departures, kinds)
