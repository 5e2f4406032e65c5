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
