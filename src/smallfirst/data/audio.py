"""Audio and video files as 16 kHz mono samples, and long ones in Whisper's windows."""

import io
import wave
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.audio_spans import file_and_span
from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.formatting import count
from smallfirst.core.progress import log
from smallfirst.data.row import Row

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

RATE = 16_000
SUFFIXES = {
    *(".wav", ".flac", ".mp3", ".mp2", ".mpga", ".opus", ".ogg", ".oga", ".m4a", ".m4b", ".aac", ".weba", ".mka"),
    *(".aif", ".aiff", ".aifc", ".caf", ".au", ".wma", ".amr"),
    *(".mp4", ".m4v", ".mov", ".3gp", ".webm", ".mkv", ".ogv", ".avi", ".wmv", ".flv", ".mpg", ".mpeg"),
}
# Playlists are left out, so that a file can never make the decoder open another file or an address.
FORMATS = "wav,flac,mp3,ogg,mov,mp4,m4a,aac,matroska,webm,aiff,caf,au,asf,amr,avi,flv,mpeg"
MAX_HOURS = 4
MAX_DAMAGED = 0.5  # of a file's packets
GAP = RATE // 10  # less is within the rounding of a container's clock
RUN_UP = 1.0  # seconds that are decoded before a span, since a codec's frames lean on those before them
SEGMENT = 30 * RATE  # Whisper's window
MAX_NEW_TOKENS = 224  # in each segment: half of Whisper's positions, as CTranslate2 allows
CUT_AFTER = 20 * RATE
QUIET = RATE // 5


def read_folder(folder: Path) -> Iterator[Row]:
    """Every audio file below `folder`, with its relative path as its id."""
    others = 0
    first_other = None
    for path in walk(folder):
        name = path.relative_to(folder).as_posix()
        if path.suffix.lower() in SUFFIXES and not path.is_dir():
            yield Row(str(path), {"id": name, "audio": str(path.resolve())})
        else:
            others += 1
            first_other = first_other or name
    if others:
        log.warning(f"Passing over {count(others, 'file')} in {folder} of no known audio type, such as {first_other}.")


def walk(folder: Path) -> Iterator[Path]:
    """In order, with one folder's names in memory at a time."""
    for path in (folder / name for name in sorted(entry.name for entry in folder.iterdir()) if name[0] != "."):
        if path.is_dir() and not path.is_symlink():
            yield from walk(path)
        elif path.is_file() or path.is_dir():
            yield path


@dataclass
class _Packets:
    read: int = 0
    damaged: int = 0


def decode(audio: str) -> Floats:
    """The first audio track, or its span, on the file's own clock: what is missing from it becomes silence."""
    import av

    path, span = file_and_span(audio)
    wanted = round((span.end - span.start) * RATE) if span else None
    cure = "Replace or remove it."
    too_long = SmallfirstError(f"{path} is over {MAX_HOURS} hours long. Cut it into several files.")
    packets = _Packets()
    pieces = []
    size = 0
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"format_whitelist": FORMATS}, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise SmallfirstError(f"{path} has no audio track. {cure}")
            if (container.duration or 0) > MAX_HOURS * 3600 * av.time_base:
                raise too_long
            origin = (container.start_time or 0) / av.time_base + (span.start if span else 0)
            if span and span.start > RUN_UP:
                container.seek(round((origin - RUN_UP) * av.time_base))
            for seconds, samples in _resampled(_frames(container, packets)):
                gap = round((seconds - origin) * RATE) - size
                samples = samples[-gap:] if span and not size and gap < 0 else samples
                gap = gap if gap > GAP else 0
                size += gap + len(samples)
                if size > MAX_HOURS * 3600 * RATE:
                    raise too_long  # which its header did not say
                pieces.append(np.pad(samples, (gap, 0)) if gap else samples)
                if wanted is not None and size >= wanted:
                    break
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise SmallfirstError(f"{path} cannot be read as audio ({reason}). {cure}") from None
    damage = f"{packets.damaged:,} of its {count(packets.read, 'packet')}"
    if packets.damaged > MAX_DAMAGED * packets.read:
        raise SmallfirstError(f"{path} cannot be read as audio ({damage} are damaged). {cure}")
    if not size or (wanted is not None and wanted <= 0):
        raise SmallfirstError(f"{audio} has no samples. {cure}")
    if packets.damaged:
        _warn_once(f"{path} is damaged. Going on without {damage}.")
    return np.asarray(np.nan_to_num(np.concatenate(pieces)[:wanted], copy=False, posinf=1, neginf=-1), dtype=np.float32)


@lru_cache(maxsize=4096)
def _warn_once(message: str) -> None:
    """Each model decodes the file anew."""
    log.warning(message)


def _frames(container: "InputContainer", packets: _Packets) -> Iterator["AudioFrame"]:
    import av

    try:
        for packet in container.demux(container.streams.audio[0]):
            packets.read += bool(packet.size)
            try:
                yield from packet.decode()
            except av.FFmpegError:
                packets.damaged += 1
    except av.InvalidDataError:  # the container itself breaks off
        packets.read += 1
        packets.damaged += 1


def _resampled(frames: Iterator["AudioFrame"]) -> Iterator[tuple[float, Floats]]:
    """Samples with their time. Files that were joined may change their rate or channels midway."""
    import av

    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        # rematrix_maxval keeps several channels at their mean, where the default would add them up.
        resampler = av.AudioResampler("flt", "mono", RATE, options={"rematrix_maxval": "1"})
        for frame in chain(alike, [None]):  # None flushes the resampler
            for resampled in resampler.resample(frame):
                yield resampled.time or 0.0, resampled.to_ndarray()[0]


def as_upload(audio: str) -> tuple[str, bytes]:
    """A name and the bytes for a server. A span goes as a WAV file."""
    path, span = file_and_span(audio)
    if not span:
        return path.name, path.read_bytes()
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((decode(audio).clip(-1, 1) * 32767).astype("<i2").tobytes())
    return "segment.wav", content.getvalue()


def windows(samples: Floats) -> list[Floats]:
    """Pieces of at most 30 s that add up to the whole, each cut at the quietest moment of its last 10 s."""
    pieces = []
    while len(samples) > SEGMENT:
        energy = np.square(samples[CUT_AFTER:SEGMENT]).reshape(-1, QUIET).sum(axis=1)
        cut = CUT_AFTER + int(energy.argmin()) * QUIET + QUIET // 2
        pieces.append(samples[:cut])
        samples = samples[cut:]
    return [*pieces, samples]
