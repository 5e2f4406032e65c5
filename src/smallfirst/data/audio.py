"""Audio files as 16 kHz mono samples, and long ones as segments."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.data.row import Row

RATE = 16_000
SUFFIXES = {".wav", ".flac", ".mp3", ".opus", ".ogg", ".m4a"}
# Playlists are left out, so that a file can never make the decoder open another file or an address.
FORMATS = "wav,flac,mp3,ogg,mov,mp4,m4a,aac,matroska,webm"
MAX_HOURS = 4
SEGMENT = 30 * RATE  # Whisper's window
MAX_NEW_TOKENS = 224  # in each segment: half of Whisper's positions, as CTranslate2 allows
CUT_AFTER = 20 * RATE
QUIET = RATE // 5


def read_folder(folder: Path) -> Iterator[Row]:
    """Every audio file below `folder`, with its relative path as its id."""
    for path in _walk(folder):
        yield Row(str(path), {"id": path.relative_to(folder).as_posix(), "audio": str(path.resolve())})


def _walk(folder: Path) -> Iterator[Path]:
    """In order, with one folder's names in memory at a time."""
    for path in (folder / name for name in sorted(entry.name for entry in folder.iterdir()) if name[0] != "."):
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path)
        elif path.suffix.lower() in SUFFIXES and path.is_file():
            yield path


def decode(path: str) -> Floats:
    import av

    cure = "Replace or remove it."
    too_long = SmallfirstError(f"{path} is over {MAX_HOURS} hours long. Cut it into several files.")
    pieces, size = [], 0
    try:
        with Path(path).open("rb") as file, av.open(file, "r", options={"format_whitelist": FORMATS}) as container:
            if not container.streams.audio:
                raise SmallfirstError(f"{path} has no audio track. {cure}")
            if (container.duration or 0) > MAX_HOURS * 3600 * av.time_base:
                raise too_long
            # rematrix_maxval keeps several channels at their mean, where the default would add them up.
            resampler = av.AudioResampler("flt", "mono", RATE, options={"rematrix_maxval": "1"})
            for frame in chain(container.decode(audio=0), [None]):  # None flushes the resampler
                for resampled in resampler.resample(frame):
                    pieces.append(resampled.to_ndarray()[0])
                    size += resampled.samples
                if size > MAX_HOURS * 3600 * RATE:
                    raise too_long  # which its header did not say
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise SmallfirstError(f"{path} cannot be read as audio ({reason}). {cure}") from None
    if not size:
        raise SmallfirstError(f"{path} has no samples. {cure}")
    return np.asarray(np.nan_to_num(np.concatenate(pieces), posinf=1, neginf=-1), dtype=np.float32)


def segments(samples: Floats) -> list[Floats]:
    """Pieces of at most 30 s that add up to the whole, each cut at the quietest moment of its last 10 s."""
    found = []
    while len(samples) > SEGMENT:
        energy = np.square(samples[CUT_AFTER:SEGMENT]).reshape(-1, QUIET).sum(axis=1)
        cut = CUT_AFTER + int(energy.argmin()) * QUIET + QUIET // 2
        found.append(samples[:cut])
        samples = samples[cut:]
    return [*found, samples]
