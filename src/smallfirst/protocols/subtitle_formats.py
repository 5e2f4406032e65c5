"""Cues as SubRip and WebVTT. No text of a cue is read as markup or as a time."""

import html
from collections.abc import Sequence

from smallfirst.core.messages import Json

SHORTEST = 0.01  # seconds; players skip a cue that takes none


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def _times(cue: Json, point: str) -> str:
    return f"{_clock(cue['start'], point)} --> {_clock(max(cue['end'], cue['start'] + SHORTEST), point)}"


def _line(cue: Json) -> str:
    return " ".join(cue["text"].split())


def srt(cues: Sequence[Json]) -> str:
    """The format has no escapes, so a word joiner breaks up what would be a tag or an arrow."""
    inert = {ord(mark): f"{mark}\u2060" for mark in "<{"} | {ord(">"): "\u2060>"}
    return "".join(f"{n}\n{_times(cue, ',')}\n{_line(cue).translate(inert)}\n\n" for n, cue in enumerate(cues, 1))


def vtt(cues: Sequence[Json]) -> str:
    return "WEBVTT\n\n" + "".join(f"{_times(cue, '.')}\n{html.escape(_line(cue), quote=False)}\n\n" for cue in cues)


WRITERS = {".srt": srt, ".vtt": vtt}
