"""A user's own classifier, or a person, as a stage."""

import math

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.models import engine_registry, python_functions
from smallfirst.models.checkpoints import fetch
from smallfirst.models.engine import Hardware, in_order
from smallfirst.models.model_config import ModelSpec
from smallfirst.recording.replay import load_replay
from tests.support.helpers import cli, read_lines, write_lines
from tests.support.topics import shouting, tickets, trained_pipeline

OPTIONS = {"template": "Which topic? {text}\nTopic:", "reference": "topic"}
SHOUTING = "python:tests.support.topics:shouting"


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(python_functions, "_given", {})
    monkeypatch.setattr(python_functions, "_by_revision", {})


@pytest.mark.slow
def test_a_pipeline_before_a_person_automates_what_it_can_from_a_frame(tmp_path):
    import pandas as pd

    pipeline = trained_pipeline()
    frame = pd.DataFrame(tickets(1500))
    (config := tmp_path / "m.toml").write_text("[models.person]\nprices.per_answer = 0.4")
    recording = sf.record(frame, [pipeline, "person"], tmp_path / "r", config=config, **OPTIONS)
    replay = load_replay(recording)
    expected = pipeline.predict_proba(frame["text"]).max(axis=1)
    np.testing.assert_allclose(np.exp(replay.outputs[0].ragged("logprobs").values), expected)
    assert (replay.unit, set(replay.cost[1]), set(replay.quality[1])) == ("money", {0.4}, {1})
    cascade = sf.fit(recording, keep=0.98, student="none")

    new = pd.DataFrame([*tickets(3000, seed=1), {"text": None}], index=range(7, 3008))
    done = cascade.batch(new)
    assert (list(done.index), list(done.columns[:4])) == (list(new.index), ["text", "topic", "answer", "model"])
    assert "is empty" in done["error"].iloc[-1]
    queue, automated = done[done["model"] == "person"], done[done["model"] == "python:Pipeline"]
    assert (queue["answer"].isna().all(), queue["probability"].isna().all(), len(queue) < 1500) == (True, True, True)
    right = automated["answer"] == automated["topic"]
    assert (~right).sum() < 0.025 * 3000
    assert automated["probability"].mean() == pytest.approx(right.mean(), abs=0.02)
    assert "left for a person" in str(sf.run(cascade, tickets(20), tmp_path / "queue.csv"))

    cascade.save(tmp_path / "c")
    python_functions._given.clear()
    python_functions._by_revision.clear()
    with pytest.raises(sf.SmallfirstError, match="runs your own python:Pipeline"):
        sf.Cascade.load(tmp_path / "c")("bila")
    with pytest.raises(sf.SmallfirstError, match="has changed"):
        sf.Cascade.load(tmp_path / "c", models=trained_pipeline(seed=5))("bila")
    assert sf.Cascade.load(tmp_path / "c", models=[pipeline])(new["text"].iloc[0]).score == done["score"].iloc[0]


def test_named_code_needs_its_labels_mapped_and_is_imported_only_when_allowed(tmp_path):
    rows = [row | {"topic": len(row["topic"])} for row in tickets(400)]
    data = write_lines(tmp_path / "in.jsonl", rows)
    flags = ["-m", SHOUTING, "-m", "person", "--template", "{text}", "--reference", "topic"]
    assert "which match no reference" in cli("record", data, *flags, "-o", tmp_path / "unmapped").err
    (config := tmp_path / "m.toml").write_text(f'[models."{SHOUTING}"]\nlabels = {{BILLING=7, DELIVERY=8, fraud=5}}')
    assert "match no" not in cli("record", data, *flags, "-c", config, "-o", tmp_path / "r").err
    assert cli("fit", tmp_path / "r", "--defer", 0.3, "--student", "none", "-o", tmp_path / "c").status == 0
    python_functions._given.clear()
    assert f"--allow {SHOUTING}" in cli("show", tmp_path / "c").out
    assert f"--allow {SHOUTING}" in cli("run", tmp_path / "c", data, "-o", tmp_path / "out.jsonl").err
    assert not python_functions._given
    assert cli("run", tmp_path / "c", data, "-o", tmp_path / "out.jsonl", "--allow", SHOUTING).status == 0
    assert {line["answer"] for line in read_lines(tmp_path / "out.jsonl")} == {"5", "7", "8", ""}
    assert "No request can wait" in cli("serve", tmp_path / "c").err


@pytest.mark.parametrize(
    ("value", "text", "probability"),
    [
        ("a", "a", None),
        (np.int64(1), "1", None),
        (("a", 0.7), "a", 0.7),
        ({"a": 0.25, "b": 0.75}, "b", 0.75),
        ([{"label": "a", "score": 0.9}], "a", 0.9),
        ({"a": 3.5}, None, None),
        (None, None, None),
    ],
)
def test_what_a_function_may_return(value, text, probability):
    signature = engine_registry.sign(
        engine_registry.find_spec(python_functions.give(lambda _: value), {}), Decoding(), Hardware()
    )
    [output] = in_order(engine_registry.load(signature, Hardware()).generate([sf.Request("x")]))
    assert (output.text, output.logprobs, bool(output.error)) == (
        text,
        probability and [math.log(probability)],
        not text,
    )


def test_a_person_is_last_and_needs_references(tmp_path):
    with pytest.raises(sf.SmallfirstError, match="Name person last"):
        sf.record(tickets(3), ["person", shouting], tmp_path / "a", **OPTIONS)
    with pytest.raises(sf.SmallfirstError, match="--reference"):
        sf.record(["x"], [shouting, "person"], tmp_path / "b")


@pytest.mark.slow
@pytest.mark.parametrize("choices", [None, ["rain", "river", "sky"]])
def test_a_hub_classifier_gives_what_transformers_pipeline_does(tmp_path, choices):
    import transformers

    from tests.support.tiny_models import tiny_model

    model, texts = tiny_model("bert-nli"), ["It rained all week.", "Is the sky blue? " * 3, "the river"]
    rows = [{"text": text} for text in [*texts, "rain " * 900]]
    recording = sf.record(
        rows, [model], tmp_path / "r", template="Topic of: {text}?", choices=choices, precision="float32"
    )
    *outputs, long = load_replay(recording).outputs[0]
    if choices:
        found = transformers.pipeline("zero-shot-classification", model)(texts, choices)
        expected = [(one["labels"][0], one["scores"][0]) for one in found]
    else:
        expected = [(one["label"], one["score"]) for one in transformers.pipeline("text-classification", model)(texts)]
    assert [(one.text, pytest.approx(math.exp(one.logprobs[0]), abs=1e-4)) for one in outputs] == expected
    assert (long.overlong, outputs[0].overlong) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta", "XLMRoberta"])
def test_each_family_on_ctranslate2_is_its_model_and_near_it_at_int8(tmp_path, family):
    import torch
    import transformers

    from smallfirst.models.local.ct2_classifier import Int8Classifier
    from tests.support.tiny_models import tiny_model

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model("bert-nli"))
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.15}
    config = getattr(transformers, f"{family}Config")(vocab_size=len(tokenizer), num_labels=3, **sizes)
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForSequenceClassification")(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    requests = [sf.Request(f"{'the river ' * number}rained.") for number in range(12)]

    def entropies(precision, batch_size=None):
        hardware = Hardware("cpu", batch_size)
        signature = engine_registry.sign(ModelSpec(model=str(tmp_path), precision=precision), Decoding(), hardware)
        assert signature.precision == (precision or "int8")
        return [one.entropies[0] for one in in_order(engine_registry.load(signature, hardware).generate(requests))]

    exact, rounded = entropies("float32"), entropies(None)
    assert np.abs(np.subtract(exact, rounded)).mean() < np.std(exact) / 3
    assert entropies(None, batch_size=1) == pytest.approx(rounded, abs=np.std(exact) / 3)

    signature = Signature(
        model=str(tmp_path), revision="", engine="classifier", precision="float32", decoding=Decoding()
    )
    pairs = {"input_ids": [[5, 6, 7, 8], [9, 8]]} | (
        {"token_type_ids": [[0, 0, 1, 1], [0, 1]]} if family == "Bert" else {}
    )
    alone = [model(**{name: torch.tensor(rows[at : at + 1]) for name, rows in pairs.items()}) for at in range(2)]
    logits = Int8Classifier(fetch(str(tmp_path)), signature, Hardware("cpu"))(pairs)
    np.testing.assert_allclose(logits, [one.logits[0].tolist() for one in alone], atol=1e-3)
