"""Agreement means the same answer, and anything else is named."""

import json
import random
import re

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.metrics.rescoring import scored, scored_replay
from smallfirst.task.answer_types import AnswerType
from tests.support.helpers import cli, imported


def with_two_models(right, wrong, rows=900):
    """The small one is right as often as it says, which is 78% of the time."""
    numbers = np.random.default_rng(0)
    lines = []
    for number, sure in enumerate(numbers.beta(2, 0.56, rows).tolist()):
        small = {
            "text": (right if numbers.random() < sure else wrong)(number),
            "logprobs": [np.log(sure)],
            "cost": 0.01,
        }
        lines.append({"prompt": str(number), "outputs": {"small": small, "large": {"text": right(number), "cost": 1}}})
    return lines


def as_json(number):
    return json.dumps({"category": ["billing", "fraud", "delivery"][number % 3], "needs_a_person": False})


def in_a_sentence(number):
    return f"The topic is {['billing', 'fraud', 'delivery'][number % 3]}."


@pytest.mark.parametrize(("right", "kind"), [(as_json, "object"), (in_a_sentence, "label")])
def test_nearly_the_same_answer_is_no_agreement_and_a_refusal_changes_nothing(tmp_path, right, kind):
    lines = with_two_models(right, lambda number: right(number + 1))
    lines[7]["outputs"]["large"]["text"] = "Sorry, I can't help with that."
    recording = imported(tmp_path, lines)
    cascade = sf.fit(recording, student="none")
    checked = sf.check(cascade, recording)
    equal = [
        str(n) in checked.deferred or len({o["text"] for o in line["outputs"].values()}) == 1
        for n, line in enumerate(lines, 1)
    ]
    assert checked.quality == pytest.approx(np.mean(equal))
    assert checked.quality >= 0.95
    assert (cascade.verdict, cascade.to_dict()["answer_type"], checked.to_dict()["answer_type"]) == (
        "cascade",
        kind,
        kind,
    )


@pytest.mark.parametrize("labels", [("<50K", ">50K"), ("A+", "A-"), ("A", "A-"), ("mW", "MW"), ("+1", "-1")])
@pytest.mark.parametrize("metric", [None, "exact", "choice"])
def test_a_constant_model_is_not_certified_on_labels_that_differ_by_a_mark(tmp_path, labels, metric):
    if metric and labels == ("mW", "MW"):
        labels = ("<=5", ">=5")  # those metrics ignore case by definition
    small = {"text": labels[0], "cost": 0.01}
    lines = [{"prompt": str(n), "outputs": {"s": small, "l": {"text": labels[n % 2], "cost": 1}}} for n in range(200)]
    assert sf.compare(imported(tmp_path, lines, metric=metric), rules=["random"]).models["s"].quality == 0.5


def test_an_export_keeps_its_sameness(tmp_path):
    lines = [{"prompt": str(n), "outputs": {"l": {"text": ["mW", "MW"][n % 2], "cost": 1}}} for n in range(60)]
    sf.export(imported(tmp_path, lines), tmp_path / "out.jsonl")
    replay = scored_replay(sf.import_(tmp_path / "out.jsonl", tmp_path / "again"))
    assert scored(replay, replay.whole_examples, ["mW"] * 60)[0].mean() == 0.5


def test_a_metric_with_partial_credit_is_named_wherever_agreement_would_stand(tmp_path):
    recording = imported(
        tmp_path, with_two_models(in_a_sentence, lambda number: in_a_sentence(number + 1), 400), metric="f1"
    )
    fitted = cli("fit", recording.path, "--keep", 0.9, "-o", tmp_path / "c", "--report", tmp_path / "r.html")
    assert "agreement" not in re.sub(r"<[^>]*>", "", (tmp_path / "r.html").read_text()).replace(str(tmp_path), "")
    assert "a mean f1 score against large of at least 90%" in " ".join(fitted.out.split())
    for words in (
        ["check", tmp_path / "c", recording.path],
        ["show", recording.path],
        ["compare", recording.path, "--rule", "chow-sum"],
    ):
        printed = cli(*words).out.replace(str(tmp_path), "")
        assert ("f1 score" in printed, "agreement" in printed) == (True, False)
    assert "agreement" not in fitted.out.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("answers", "kind", "same", "different"),
    [
        (["billing", "fraud"], "label", ("Billing.", ' **"billing"** '), ("billing", "billing?")),
        (["3", "4.5"], "number", ("3", "3.0"), ("3", "-3")),
        (['["a", "b"]', '["c"]'], "set", ('["a", "b"]', '["b","a"]'), ('["a"]', '["a", "b"]')),
        (['["a", "b"]', '["b", "c"]'], "object", ('["a", "b"]', '["a","b"]'), ('["a", "b"]', '["b", "a"]')),
        (
            ['{"a": 1}'],
            "object",
            ('{"a": 1, "b": "</think>"}', '```json\n{"b":"</think>","a":1.0}\n```'),
            ('{"a": 1}', '{"a": true}'),
        ),
        (
            [f"Reply number {n} is a long one." for n in range(9)],
            "text",
            ("So it is.", "So it is.\n"),
            ("So it is.", "So it is"),
        ),
    ],
)
def test_each_type_has_its_own_sameness(answers, kind, same, different):
    answer_type = AnswerType.of(answers * (1 if kind == "text" else 10) + ["Sorry, I cannot help with that."])
    assert answer_type.kind == kind
    assert [len(set(map(answer_type.key, pair))) for pair in (same, different)] == [1, 2]


def test_the_order_of_keys_and_spacing_never_matter_and_a_changed_value_always_does():
    numbers = random.Random(0)
    key = AnswerType(kind="object").key
    for _ in range(200):
        fields = {name: numbers.choice([0, 1, "1", True, None, [1], -1.5, "<5"]) for name in "abc"}
        shuffled = dict(numbers.sample(list(fields.items()), 3))
        other = fields | {"a": numbers.choice([0, 1, "1", True, None, [1], 1.5, ">5"])}
        assert key(json.dumps(fields)) == key(json.dumps(shuffled, indent=2))
        assert (key(json.dumps(fields)) == key(json.dumps(other))) == (json.dumps(fields) == json.dumps(other))
