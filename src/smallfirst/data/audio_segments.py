"""Long audio as segments, which a cascade answers one by one."""

from dataclasses import replace
from typing import TypeVar

from smallfirst.core.audio_spans import Span, file_and_span
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.request import Request
from smallfirst.data.audio import decode
from smallfirst.data.voice_activity import spoken_spans

R = TypeVar("R", bound=Request)


def segments_of(request: R) -> list[tuple[Span, R]]:
    """A request for each stretch of speech, with its place in the audio. Silence and music have none."""
    require_extra("local", "Cutting audio into segments")
    if not request.audio:
        raise SmallfirstError("--segment cuts audio, and this input is text. Drop it.")
    path, within = file_and_span(request.audio)
    offset = within.start if within else 0.0
    return [
        (span, replace(request, audio=f"{path}{Span(offset + span.start, offset + span.end)}"))
        for span in spoken_spans(decode(request.audio))
    ]
