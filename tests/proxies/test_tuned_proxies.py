"""`proxy fit --tune` and `--layers`."""

import json

import numpy as np
import pytest
import torch
import transformers

import smallfirst as sf
from smallfirst.core.request import Request
from smallfirst.encoders.training_loop import Schedule
from smallfirst.models.checkpoints import fetch
from smallfirst.models.engine import Hardware
from smallfirst.proxies import layer_tuning, proxy_training
from smallfirst.proxies.state_cache import state_cache
from smallfirst.proxies.state_encoders import load_encoder
from smallfirst.recording.replay import load_replay
from smallfirst.rules.proxy_router import Router
from tests.support.helpers import cli, imported
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow
SIZES = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_heads": 4, "num_layers": 3, "vocab_size": 320}


def lines(rows, seed=0):
    """The model does well where "river" comes early. Every prompt has the same words, so their mean blurs that."""
    random = np.random.default_rng(seed)
    made = []
    for number in range(rows):
        words = list(random.permutation(["river", "bridge", "sky", "blue", "week", "rose", "old", "rained"]))
        output = {"quality": 1 - words.index("river") / 7, "logprobs": [-random.random()], "seconds": 0.1}
        split = "test" if number % 5 == 0 else "train"
        made.append({"prompt": " ".join(["the", *words]), "split": split, "outputs": {"small": output}})
    return made


def fit(recording, **options):
    return sf.Proxy.fit(recording, ["small"], ["quality"], encoder=tiny_model("bert-regressor"), **options)


@pytest.fixture(scope="module", autouse=True)
def _quick_schedule():
    """A random encoder has far more to learn than a published one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layer_tuning, "SCHEDULE", Schedule(epochs=20, batch_rows=16))
        patch.setattr(layer_tuning, "RELATIVE_RATE", 0.1)
        patch.setattr("smallfirst.proxies.head_training.LOOKS", 4)
        yield


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("tuning"), lines(300)).path


@pytest.fixture(scope="module")
def frozen(recording):
    return fit(recording)


@pytest.fixture(scope="module")
def tuned(recording):
    folder = recording.parent / "tuned"
    flags = ["-m", "small", "--target", "quality", "--encoder", tiny_model("bert-regressor"), "--tune"]
    assert "1 tuned layer" in cli("proxy", "fit", recording, *flags, "-o", folder).out
    return folder


def saved_model(model, folder):
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny_model("bert-regressor")).save_pretrained(folder)
    return fetch(str(folder))


def test_tuning_beats_the_frozen_encoder_and_the_saved_proxy_gives_its_figures(recording, frozen, tuned):
    proxy = sf.Proxy.load(tuned)
    figures = proxy.to_dict()["targets"]["quality"]
    assert figures["spearman"] > frozen.to_dict()["targets"]["quality"]["spearman"] + 0.03
    assert proxy.report(recording).targets["quality"]["pearson"] == pytest.approx(figures["pearson"], abs=1e-4)
    assert {key.split(".")[3] for key in proxy.predictor.arrays if key.startswith("encoder.")} == {"2"}


def test_left_out_predictions_never_come_from_layers_that_learned_their_rows(frozen, tuned):
    left_out = sf.Proxy.load(tuned).predictor.arrays["quality.left_out"]
    assert np.isfinite(left_out).all()
    np.testing.assert_allclose(left_out, frozen.predictor.arrays["quality.left_out"], atol=1e-3)


def test_held_out_rows_change_no_weight(tuned, tmp_path):
    rows = lines(300)
    for line in rows[::5]:
        line["outputs"]["small"] |= {"quality": 0.5, "logprobs": [-9.0]}
    arrays = fit(imported(tmp_path, rows).path, tune=True).predictor.arrays
    np.testing.assert_equal(arrays, sf.Proxy.load(tuned).predictor.arrays)


def test_tuning_that_does_harm_is_dropped(recording, frozen, monkeypatch, caplog):
    def forget(parts, *_):
        for matrix, _ in parts:
            matrix.bias.data += 1e9 * torch.arange(len(matrix.bias))

    monkeypatch.setattr(layer_tuning, "fine_tune", forget)
    proxy = fit(recording, tune=True)
    assert "stays frozen" in caplog.text
    assert proxy.to_dict()["tuned_layers"] == 0
    assert proxy("the river sky") == pytest.approx(frozen("the river sky"), abs=1e-3)


def test_predictions_shrink_to_the_slope_of_the_validation_rows():
    left_out = np.tile([1.0, 3.0], 10)
    validation = np.arange(20) < 10
    wanted = np.where(validation, 1 + left_out / 2, left_out)
    shrunk = proxy_training._rescaled(
        proxy_training.TrainedHead(None, np.ones(1), 0.0, left_out, None), wanted, validation
    )
    assert (shrunk.slopes[0], shrunk.offset) == pytest.approx((0.5, 1))


def assert_tuner_matches_the_loaded_encoder(checkpoint, requests, layers):
    """The last layers, run alone on stored states, against the whole encoder with their weights put in."""
    encoder = load_encoder(checkpoint, "float32", Hardware(), trainable=True)
    rows = np.arange(len(requests))
    with state_cache(len(rows), True) as before, state_cache(len(rows), False) as entering:
        tuner = layer_tuning.Tuner(encoder, layers, entering)
        for row, windows in encoder.windows(requests):
            before.put(row, tuner.keep(row, windows))
        weights = tuner.tune(before, rows, [rows % 2.0, np.full(len(rows), np.nan)], seed=0)
        with state_cache(len(rows), False) as after:
            tuner.encode_into(after)
            for row, states in load_encoder(checkpoint, "float32", Hardware(), tuned=weights).encode(requests):
                torch.testing.assert_close(after.get(row), states, atol=2e-3, rtol=1e-3)
                assert not torch.allclose(before.get(row)[0], states.mean(0), atol=2e-3)


@pytest.mark.parametrize(("kind", "layers"), [("bert", 1), ("t5", 1), ("t5", 3)])
def test_the_layers_that_are_tuned_are_those_that_later_run(kind, layers, tmp_path, monkeypatch):
    monkeypatch.setattr(layer_tuning, "SCHEDULE", Schedule(epochs=1))
    torch.manual_seed(0)
    t5 = transformers.T5Model(transformers.T5Config(**SIZES))
    checkpoint = saved_model(t5, tmp_path) if kind == "t5" else fetch(tiny_model("bert-regressor"))
    texts = ["the river", "the old bridge rose", "sky blue " * 300 + "river"]
    assert_tuner_matches_the_loaded_encoder(checkpoint, [Request(text) for text in texts], layers)


def test_whispers_layers_that_are_tuned_are_those_that_later_run(tmp_path, monkeypatch):
    from scipy.io import wavfile

    monkeypatch.setattr(layer_tuning, "SCHEDULE", Schedule(epochs=1))
    requests = []
    for seconds in (1, 2, 31):
        wavfile.write(tmp_path / f"{seconds}.wav", 16000, np.sin(np.arange(16000 * seconds) / seconds, dtype="f4"))
        requests.append(Request(audio=str(tmp_path / f"{seconds}.wav")))
    assert_tuner_matches_the_loaded_encoder(fetch("openai/whisper-tiny"), requests, 1)


def test_layers_keeps_the_first_ones(recording, tmp_path):
    fit(recording, layers=2).save(tmp_path / "p")
    encoder = sf.Proxy.load(tmp_path / "p").predictor.encoder
    whole = transformers.AutoModel.from_pretrained(tiny_model("bert-regressor"))
    expected = whole(torch.tensor([encoder.tokenizer("the river").input_ids]), output_hidden_states=True)
    torch.testing.assert_close(dict(encoder.encode([Request("the river")]))[0], expected.hidden_states[2][0])


def test_mistakes_are_refused(recording, tmp_path):
    for options, message in [
        ({"layers": 4}, "--layers is 4, and the encoder has 3"),
        ({"layers": 2, "tune_layers": 3}, "--tune-layers is 3, and the encoder has 2"),
        ({"tune": True, "tune_layers": 0}, "at least 1"),
    ]:
        with pytest.raises(sf.SmallfirstError, match=message):
            fit(recording, **options)
    with pytest.raises(sf.SmallfirstError, match="or leave out --tune"):
        fit(imported(tmp_path, lines(100)).path, tune=True)
    with pytest.raises(sf.SmallfirstError, match="nothing to tune"):
        sf.Proxy.fit(recording, ["small"], ["novelty"], tune=True)
    sizes = {"vocab_size": 320, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    albert = saved_model(transformers.AlbertModel(transformers.AlbertConfig(**sizes)), tmp_path / "albert")
    with pytest.raises(sf.SmallfirstError, match="not a plain stack"):
        load_encoder(albert, "float32", Hardware(), layers=1)


def test_tuned_heads_never_run_on_the_published_encoder(tuned, tmp_path):
    sf.Proxy.load(tuned).save(tmp_path / "p")
    file = tmp_path / "p" / "proxy.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tuned_layers": 0}))
    with pytest.raises(sf.SmallfirstError, match="tuned weights do not match"):
        sf.Proxy.load(tmp_path / "p")


def test_a_router_carries_the_tuned_weights(recording, tuned):
    predictor = sf.Proxy.load(tuned).predictor
    router = Router.of(predictor)
    requests = load_replay(recording).requests[:8]
    scores, _ = Router(router.saved, router.arrays).scores(requests, Hardware())
    assert scores == pytest.approx(predictor.predict(requests).values["quality"], abs=1e-4)


def test_a_load_that_meets_a_save_gives_the_new_proxy(frozen, tuned, tmp_path, monkeypatch):
    from smallfirst.proxies.predictor import read_arrays

    waiting = [sf.Proxy.load(tuned)]
    frozen.save(tmp_path / "p")

    def read_after_a_save(path):
        if waiting:
            waiting.pop().save(tmp_path / "p")
        return read_arrays(path)

    monkeypatch.setattr("smallfirst.proxies.predictor.read_arrays", read_after_a_save)
    assert sf.Proxy.load(tmp_path / "p").to_dict()["tuned_layers"] == 1
