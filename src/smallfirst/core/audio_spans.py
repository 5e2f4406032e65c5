"""A stretch of an audio file, written after its path as a media fragment: `talk.mp3#t=30,58.5`."""

import re
from dataclasses import dataclass
from pathlib import Path

_FRAGMENT = re.compile(r"(.+)#t=(\d{1,6}(?:\.\d+)?),(\d{1,6}(?:\.\d+)?)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Span:
    """In seconds."""

    start: float
    end: float

    def __str__(self) -> str:
        return f"#t={self.start:.3f},{self.end:.3f}"


def file_and_span(audio: str) -> tuple[Path, Span | None]:
    match = _FRAGMENT.fullmatch(audio)
    if not match or Path(audio).exists():
        return Path(audio), None
    return Path(match[1]), Span(float(match[2]), float(match[3]))
