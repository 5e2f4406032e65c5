"""Long audio, cut at its pauses, and subtitle_formats."""

import av
import numpy as np
import pytest

import smallfirst as sf
from smallfirst.data import audio, voice_activity
from smallfirst.protocols import subtitle_formats
from smallfirst.recording.replay import load_replay
from tests.support.helpers import SHARED, cli, needs_shared_data, read_lines, write_lines
from tests.support.serving import serving
from tests.support.sounds import music, saved, silence

pytestmark = [pytest.mark.slow, needs_shared_data]


class Listener(sf.Engine):
    """Says how long each segment is. `small` doubts the long ones."""

    def generate(self, requests, needs):
        lengths = [len(audio.decode(request.audio)) / audio.RATE for request in requests]
        model = self.signature.model
        cost = 1 if model == "small" else 10
        yield [(at, sf.Output(f"{model} {n:.0f}", [-n], seconds=cost)) for at, n in enumerate(lengths)]


def speech(count, skip=0):
    rows = [row for row in read_lines(SHARED / "librispeech" / "manifest.jsonl") if 3 < row["duration"] < 6]
    clips = (audio.decode(str(SHARED / "librispeech" / row["audio"])) for row in rows[skip : skip + count])
    return np.concatenate([part for clip in clips for part in (clip, silence(0.7))])


def cues_in(path):
    with av.open(str(path)) as file:
        return [
            (float(packet.pts * packet.time_base), bytes(packet).decode()) for packet in file.demux() if packet.size
        ]


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "opus", "m4a"])
def test_a_span_is_that_part_of_the_whole_file(tmp_path, suffix):
    path = saved(tmp_path / f"a.{suffix}", speech(3))
    whole = audio.decode(path)
    for start in (0, 0.5, 7.25):
        part = audio.decode(f"{path}#t={start},{start + 2}")
        expected = whole[round(start * audio.RATE) :][: 2 * audio.RATE]
        assert np.corrcoef(part, expected)[0, 1] > 0.98


@pytest.mark.parametrize("loudness", [1, 0.01])
def test_spans_hold_all_the_speech_and_no_long_pause(loudness):
    first, second = speech(9), speech(1, 9)
    samples = loudness * np.r_[first, silence(20), music(10), second]
    spans = voice_activity.spoken_spans(samples)
    gap = (len(first) / audio.RATE, len(first) / audio.RATE + 30)
    assert all(span.end - span.start <= 30 and (span.end < gap[0] + 0.5 or span.start > gap[1] - 1) for span in spans)
    assert len(spans) == 3
    heard = sum(
        np.square(samples[round(span.start * audio.RATE) : round(span.end * audio.RATE)]).sum() for span in spans
    )
    assert heard > 0.999 * loudness**2 * (np.square(first).sum() + np.square(second).sum())


def test_each_segment_defers_alone_and_the_file_is_joined_again(tmp_path):
    sf.register_engine("listener", Listener)
    for number in range(3):
        saved(tmp_path / "talks" / f"{number}.wav", np.r_[speech(1, number), silence(9), speech(3, 3 + number)])
    saved(tmp_path / "talks" / "quiet.wav", silence(3))
    models = ["listener:small", "listener:large"]
    recording = sf.record(tmp_path / "talks", models, tmp_path / "r", segment=True, metric="exact")
    assert load_replay(recording).examples["group"].to_pylist() == [f"{n}.wav" for n in (0, 0, 1, 1, 2, 2)]
    assert len(set(load_replay(recording, group="segment").clusters)) == 6
    cascade = sf.fit(recording, defer=0.5, rule="chow-sum")

    *talks, quiet = read_lines(sf.run(cascade, tmp_path / "talks", tmp_path / "out.jsonl").path)
    assert (quiet["answer"], quiet["deferred"], quiet["cues"]) == ("", False, [])
    for line in talks:
        assert [cue["model"] for cue in line["cues"]] == models
        assert line["answer"] == " ".join(cue["text"] for cue in line["cues"])
        assert (line["model"], line["deferred"], int(line["cost"])) == (models[1], True, 12)
        assert line["cues"][1]["start"] - line["cues"][0]["end"] > 8
    assert cascade(tmp_path / "talks" / "0.wav").text == talks[0]["answer"]

    cascade.save(tmp_path / "c")
    expected = [(pytest.approx(cue["start"], abs=0.002), cue["text"]) for cue in talks[0]["cues"]]
    assert cli("run", tmp_path / "c", tmp_path / "talks", "-o", tmp_path / "subs.srt").status == 0
    assert sorted(path.name for path in (tmp_path / "subs").glob("[!.]*")) == ["0.srt", "1.srt", "2.srt", "quiet.srt"]
    assert cli("run", tmp_path / "c", tmp_path / "talks" / "0.wav", "-o", tmp_path / "one.vtt").status == 0
    assert cues_in(tmp_path / "subs" / "0.srt") == cues_in(tmp_path / "one.vtt") == expected
    (tmp_path / "subs" / "0.srt").write_text("my corrections")
    assert "has been edited" in cli("run", tmp_path / "c", tmp_path / "talks", "-o", tmp_path / "subs.srt").err

    rows = [{"id": id, "audio": "talks/0.wav"} for id in ("../../up", "a.wav", "A.mp3")]
    sf.run(cascade, write_lines(tmp_path / "ids.jsonl", rows), tmp_path / "named.vtt")
    assert sorted(path.name[:2] for path in (tmp_path / "named").glob("[!.]*")) == ["A-", "a-", "up"]

    program = ("-c", f"import smallfirst as sf, {__name__} as t; sf.register_engine('listener', t.Listener); t.main()")
    with serving(tmp_path / "c", "--audit", 1, "--record-to", tmp_path / "traffic", program=program) as served:
        transcribe = served.client().audio.transcriptions.create
        assert transcribe(model="m", file=tmp_path / "talks" / "0.wav").text == talks[0]["answer"]
        assert served.stop() == 0
    assert len(sf.Recording(tmp_path / "traffic")) == 2


def main():
    from smallfirst.cli.main import main

    main()


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
def test_a_cues_text_stays_text(tmp_path, suffix):
    cues = [{"start": 3661.5, "end": 3661.5, "text": "a <i>\n\n2\n00:00:01,000 --> 00:00:02,000\n{\\an8}b"}]
    (path := tmp_path / f"a{suffix}").write_text(subtitle_formats.WRITERS[suffix](cues))
    [(start, text)] = cues_in(path)
    assert (start, "<i>" in text, "-->" in text) == (3661.5, False, False)
