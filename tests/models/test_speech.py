from functools import cache

import jiwer
import numpy as np
import pytest
import torch
import transformers

import smallfirst as sf
from smallfirst.core.model_signature import Decoding
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.data import audio
from smallfirst.metrics.metric_registry import make_metric
from smallfirst.models import engine_registry
from smallfirst.models.checkpoints import fetch
from smallfirst.models.engine import Hardware, Needs, in_order
from smallfirst.models.model_config import ModelSpec
from smallfirst.proxies.state_encoders import load_encoder
from tests.support.helpers import SHARED, needs_shared_data, read_lines, write_lines
from tests.support.sounds import music, saved, silence, tone

pytestmark = pytest.mark.slow

TINY = "openai/whisper-tiny"
engines = pytest.mark.parametrize("engine", ["ct2", "transformers"])


@cache
def clips():
    rows = read_lines(SHARED / "librispeech" / "manifest.jsonl")
    short = [row for row in rows if 3 < row["duration"] < 4]
    return [{**row, "audio": str(SHARED / "librispeech" / row["audio"])} for row in short]


def load(engine, precision="float32", **decoding):
    signature = engine_registry.sign(
        ModelSpec(model=TINY, engine=engine, precision=precision), Decoding(**decoding), Hardware()
    )
    return engine_registry.load(signature, Hardware())


def test_wer_is_jiwers_after_whispers_normaliser():
    metric = make_metric("wer")
    texts, references = (
        ["Mr. Gray's colour: 21.", "the cat sat", "", "a b c"],
        ["MISTER GRAY'S COLOR TWENTY ONE", "the black cat sits", "a b", "x"],
    )
    values = metric.score(texts, [[one] for one in references])
    assert values == [0, 0.5, 1, 3]
    assert list(metric.quality(values)) == [1, 0.5, 0, 0]
    weights = metric.weights([[one] for one in references])
    assert np.average(values[1:], weights=weights[1:]) == pytest.approx(jiwer.wer(references[1:], texts[1:]))


def test_wer_reads_a_word_processors_apostrophes_as_straight_ones():
    metric = make_metric("wer")
    references = [["I don\u2019t know"], ["we will go"], ["he cannot", "he can\u02bct"]]
    assert metric.score(["I don't know", "we\u2019ll go", "he can't"], references) == [0, 0, 0]
    assert metric.weights([["I\u2019d been"]]) == metric.weights([["I had been"]]) == [3]


@needs_shared_data
@pytest.mark.parametrize(
    ("engine", "beams", "language"),
    [("ct2", 1, None), ("ct2", 1, "en"), ("transformers", 1, None), ("transformers", 2, "english")],
)
def test_log_probs_match_a_plain_forward_pass(engine, beams, language):
    processor = transformers.WhisperProcessor.from_pretrained(TINY)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(TINY)
    outputs = in_order(
        load(engine, beams=beams, language=language).generate([Request(audio=row["audio"]) for row in clips()[:2]])
    )
    prompt = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    for row, output in zip(clips(), outputs, strict=False):
        ids = [processor.tokenizer(token, add_special_tokens=False).input_ids[0] for token in output.tokens]
        features = processor(audio.decode(row["audio"]), sampling_rate=audio.RATE, return_tensors="pt").input_features
        logprobs = (
            model(features, decoder_input_ids=torch.tensor([prompt + ids])).logits[0, 3:-1].log_softmax(-1).detach()
        )
        assert beams > 1 or logprobs.argmax(-1).tolist() == ids
        assert output.tokens[-1] == "<|endoftext|>"
        np.testing.assert_allclose(output.logprobs, logprobs[range(len(ids)), ids], atol=0.005)
        np.testing.assert_allclose(output.entropies, -(logprobs.exp() * logprobs).sum(-1), atol=0.01)


@needs_shared_data
@engines
def test_speech_after_a_minute_of_silence_is_transcribed_with_its_times(tmp_path, engine):
    first, last = (audio.decode(row["audio"]) for row in clips()[:2])
    path = saved(tmp_path / "long.wav", np.r_[first, silence(60), last])
    loaded = load(engine, language="en", timestamps=True)
    [output] = in_order(loaded.generate([Request(audio=path)], Needs(embeddings=engine != "ct2")))
    assert " ".join(cue["text"] for cue in output.cues) == output.text
    assert output.cues[0]["end"] < 6 < 60 < output.cues[-1]["end"] <= 68
    assert make_metric("wer").score([output.text], [[clips()[0]["text"] + " " + clips()[1]["text"]]])[0] < 0.35
    assert output.tokens.count("<|endoftext|>") == 2
    assert len(output.logprobs) == len(output.entropies) == output.output_tokens


@needs_shared_data
@engines
def test_whisper_is_asked_again_from_where_its_timestamps_stop(tmp_path, engine):
    rows = clips()
    path = saved(tmp_path / "two.wav", np.concatenate([audio.decode(row["audio"]) for row in rows[:2]]))
    loaded = load(engine, language="en", timestamps=True)
    [window] = loaded.speech.read(Request(audio=path))
    end = len(audio.decode(rows[0]["audio"])) / audio.RATE
    cues = [{"start": 0, "end": end, "text": "First."}]
    stopped = Output("First.", tokens=[f"<|{end:.2f}|>"] * 2 + ["<|endoftext|>"], finish_reason="stop", cues=cues)
    stopped.input_tokens = stopped.output_tokens = 3
    [whole] = loaded.speech.completed([window], [stopped], loaded._transcribe)
    assert whole.cues[1]["start"] >= round(end, 3)
    assert make_metric("wer").score([whole.text], [["First. " + rows[1]["text"]]])[0] < 0.35


@engines
def test_silence_and_music_give_no_text_and_a_broken_file_is_that_rows_error(tmp_path, engine):
    saved(tmp_path / "clips" / "silence.wav", np.zeros(800, np.float32))
    saved(tmp_path / "clips" / "music.wav", music(8))
    (tmp_path / "clips" / "broken.MP3").write_bytes(b"not audio")
    (tmp_path / "clips" / "playlist.wav").write_text("ffconcat version 1.0\nfile silence.wav\n")
    (tmp_path / "clips" / "notes.txt").write_text("not audio")
    sf.export(
        sf.record(tmp_path / "clips", [f"{engine}:{TINY}"], tmp_path / "r", max_new_tokens=6), tmp_path / "out.jsonl"
    )
    found = {line["id"]: line["outputs"][f"{engine}:{TINY}"] for line in read_lines(tmp_path / "out.jsonl")}
    assert list(found) == ["broken.MP3", "music.wav", "playlist.wav", "silence.wav"]
    assert all("cannot be read as audio" in found[name]["error"] for name in ("broken.MP3", "playlist.wav"))
    assert [(found[name]["text"], found[name]["quality"]) for name in ("music.wav", "silence.wav")] == [("", 1)] * 2


def test_the_proxys_encoder_is_whispers_without_the_padding(tmp_path):
    examples = [Request(audio=saved(tmp_path / f"{seconds}.wav", tone(seconds))) for seconds in (2, 30)]
    short, full = dict(load_encoder(fetch(TINY), "float32", Hardware()).encode(examples)).values()
    features = transformers.WhisperFeatureExtractor.from_pretrained(TINY)(
        audio.decode(examples[1].audio), sampling_rate=audio.RATE, return_tensors="pt"
    )
    expected = transformers.WhisperModel.from_pretrained(TINY).encoder(features.input_features)[0][0]
    assert short.shape == (100, 384)
    np.testing.assert_allclose(full, expected.detach(), atol=1e-3)


@needs_shared_data
def test_a_whisper_cascade_and_a_proxy_from_a_manifest(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "clips").symlink_to(SHARED / "librispeech")
    rows = [{**row, "audio": "clips\\" + row["audio"].rpartition("/")[2]} for row in clips()[:26]]
    manifest = write_lines(tmp_path / "set" / "manifest.jsonl", rows)
    # The same model stands for a larger one, which would take minutes.
    (config := tmp_path / "models.toml").write_text(f'[models.large]\nmodel = "{TINY}"')
    recording = sf.record(manifest, [TINY, "large"], tmp_path / "r", reference="text", language="en", config=config)
    comparison = sf.compare(recording, rules=["chow-sum", "margin", "entropy"])
    assert (comparison.metric, comparison.left_out) == ("wer", {})
    assert comparison.models[TINY].value < 0.2

    cascade = sf.fit(recording, defer=0.3, rule="chow-sum")
    sf.run(cascade, write_lines(tmp_path / "set" / "few.jsonl", rows[:4]), tmp_path / "out.jsonl")
    deferred = sf.check(cascade, recording).deferred
    assert [line["deferred"] for line in read_lines(tmp_path / "out.jsonl")] == [
        row["id"] in deferred for row in rows[:4]
    ]

    proxy = sf.Proxy.fit(recording, [TINY], ["errors"])
    assert proxy.to_dict()["targets"]["errors"]["loss"] == "pearson"
    assert proxy(clips()[30]["audio"])["errors"] >= 0
    assert proxy.report(recording).measure == "corpus WER"
    proxy.filter(manifest, tmp_path / "kept.jsonl", keep_best=0.5, by="duration")
    kept = read_lines(tmp_path / "kept.jsonl")
    assert sum(row["duration"] for row in kept) == pytest.approx(sum(row["duration"] for row in rows) / 2, abs=2.1)
    assert all((tmp_path / row["audio"]).is_file() for row in kept)
