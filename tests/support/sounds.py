"""Tones, saved as audio files."""

import av
import numpy as np

from smallfirst.data import audio

CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "opus": "libopus", "m4a": "aac"}
CODECS |= {"webm": "libopus", "mp4": "aac"}


def tone(seconds, rate=audio.RATE, pitch=440):
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def saved(path, samples, rate=audio.RATE, layout="mono"):
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(CODECS[path.suffix[1:]], rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (av.AudioLayout(layout).nb_channels, 1)), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return str(path)


def music(seconds):
    """Plucked chords."""
    time = np.arange(audio.RATE // 2) / audio.RATE
    roots = 220 * 2 ** (np.random.default_rng(0).integers(0, 12, 2 * seconds) / 12)
    chords = (sum(np.sin(2 * np.pi * root * ratio * time) for ratio in (1, 1.25, 1.5, 2, 3)) for root in roots)
    return np.concatenate([0.1 * chord * np.exp(-4 * time) for chord in chords]).astype(np.float32)


def silence(seconds):
    return np.zeros(round(seconds * audio.RATE), np.float32)
