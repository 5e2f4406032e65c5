import struct

import numpy as np
import pytest

from smallfirst.data import audio
from tests.support.sounds import saved, tone


@pytest.mark.parametrize(
    ("suffix", "rate", "layout"),
    [
        ("wav", 8000, "mono"),
        ("wav", 16000, "5.1"),
        ("flac", 96000, "stereo"),
        ("mp3", 44100, "stereo"),
        ("opus", 48000, "mono"),
        ("m4a", 22050, "stereo"),
        ("mp4", 48000, "stereo"),
        ("webm", 48000, "mono"),
    ],
)
def test_every_format_gives_the_same_sound(tmp_path, suffix, rate, layout):
    samples = audio.decode(saved(tmp_path / f"a.{suffix}", tone(2, rate), rate, layout))
    assert len(samples) / audio.RATE == pytest.approx(2, abs=0.06)
    assert np.abs(np.fft.rfft(samples)).argmax() * audio.RATE / len(samples) == pytest.approx(440, abs=1)
    assert samples.std() == pytest.approx(tone(2).std(), rel=0.08)


def test_long_audio_is_cut_in_pauses_and_nothing_is_lost():
    samples = tone(70)
    samples[24 * audio.RATE : 25 * audio.RATE] = 0
    pieces = audio.windows(samples)
    np.testing.assert_array_equal(np.concatenate(pieces), samples)
    assert 24 < len(pieces[0]) / audio.RATE < 25
    assert max(map(len, pieces)) <= 30 * audio.RATE


def test_a_folder_gives_its_videos_too_and_names_what_it_passes_over(tmp_path, caplog):
    for name in ("a.WAV", "b.webm", "c.mp4", "notes.txt", ".hidden"):
        (tmp_path / name).touch()
    assert [row.get("id") for row in audio.read_folder(tmp_path)] == ["a.WAV", "b.webm", "c.mp4"]
    assert "Passing over 1 file" in caplog.text


def test_a_title_in_another_encoding_is_ignored(tmp_path):
    path = tmp_path / "a.wav"
    clean = audio.decode(saved(path, tone(1)))
    info = b"INFOINAM" + struct.pack("<I", 6) + b"caf\xe9\0\0"
    body = path.read_bytes()[8:].replace(b"data", b"LIST" + struct.pack("<I", len(info)) + info + b"data", 1)
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    np.testing.assert_array_equal(audio.decode(str(path)), clean)


def test_one_bad_packet_costs_only_itself(tmp_path, caplog):
    path = tmp_path / "a.mp3"
    saved(path, tone(3, 48000), 48000)
    content = bytearray(path.read_bytes())
    header = content.index(b"\xff\xfb", len(content) // 2)
    content[header : header + 4] = bytes(4)
    path.write_bytes(content)
    assert len(audio.decode(str(path))) / audio.RATE == pytest.approx(3, abs=0.25)
    assert "is damaged" in caplog.text
