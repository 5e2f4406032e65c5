"""Cascades that read only answers: their form, and whether models agree."""

import zlib

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.cascade.target import Target
from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.core.request import Request
from smallfirst.recording.replay import load_replay
from smallfirst.rules.agreement import Agreement
from smallfirst.rules.answer_similarity import Likeness
from smallfirst.rules.input_words import fit_words
from tests.support.helpers import chat, imported, read_lines, write_lines
from tests.support.resampling import resampled, too_many
from tests.support.serving import serving

COSTS = {"tiny": 0.02, "small": 0.05, "large": 1.0}
ERRORS = {"tiny": 0.35, "small": 0.2, "large": 0.0}


def reply(model, prompt, logprobs=False):
    """The right answer is the prompt's number. A wrong one looks the same, and no two models err alike."""
    random = np.random.default_rng(zlib.crc32(f"{model} {prompt}".encode()))
    wrong = random.random() < ERRORS[model]
    number = int(prompt) + wrong * (1 + list(COSTS).index(model))
    output = {"text": f"${number:,}" if model == "tiny" else str(number)}
    return output | ({"logprobs": [-random.random() - 0.2 * wrong]} if logprobs else {})


def lines(rows, start=1000, logprobs=False):
    return [
        {
            "id": prompt,
            "prompt": prompt,
            "references": [prompt],
            "outputs": {model: reply(model, prompt, logprobs) | {"cost": cost} for model, cost in COSTS.items()},
        }
        for prompt in map(str, range(start, start + rows))
    ]


def test_agreement_is_the_mean_over_earlier_stages_under_the_metric():
    def outputs(*texts):
        return Outputs.of([Output(text) if text is not None else Output(error="failed") for text in texts])

    earlier = {"a": outputs("$1,200", "7", "", None), "b": outputs("1200.0", "8", "", "5")}
    seen = outputs("1200", "7", "", "5").with_context(earlier=earlier)
    assert Agreement(Likeness("number")).score(seen).tolist() == [1, 0.5, 0, 0.5]


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "logprobs"), [("agreement", False), ("auto", False), ("auto", True)])
def test_a_second_opinion_decides_live_as_in_check(tmp_path, fake, monkeypatch, rule, logprobs):
    recording = imported(tmp_path, lines(600, logprobs=logprobs), metric="number")
    sf.fit(recording, rule=rule, keep=0.97).save(tmp_path / "c")
    cascade = sf.Cascade.load(tmp_path / "c")
    assert [stage["model"] for stage in cascade.to_dict()["stages"]] == list(COSTS)
    assert cascade.to_dict()["stages"][1]["rule"] == rule
    assert cascade.expected.relative_cost < 0.55
    if rule == "agreement":
        assert (cascade.to_dict()["stages"][0]["rule"], cascade.expected.stages[0].answers) == ("second-opinion", 0)

    def answer(engine, request):
        return Output(**reply(engine.model, request.prompt, logprobs), seconds=0.0, input_tokens=1)

    monkeypatch.setattr(fake, "_output", answer)
    config = tmp_path / "models.toml"
    entry = '[models.{0}]\nmodel = "fake:{0}"\nprices.per_million_input_tokens = {1}\n'
    config.write_text("".join(entry.format(model, cost * 1e6) for model, cost in COSTS.items()))
    new = lines(100, start=5000, logprobs=logprobs)
    checked = sf.check(cascade, imported(tmp_path, new, "new", metric="number"))
    summary = sf.run(tmp_path / "c", write_lines(tmp_path / "in.jsonl", new), tmp_path / "out.jsonl", config=config)
    answers = read_lines(tmp_path / "out.jsonl")
    shares = [np.mean([line["model"] == model for line in answers]) for model in COSTS]
    assert shares == pytest.approx([stage["answers"] for stage in checked.to_dict()["stages"]])
    assert summary.cost / 100 == pytest.approx(checked.cost)


@pytest.mark.slow
@pytest.mark.simulation
def test_the_promise_holds_with_second_opinions(tmp_path):
    population = load_replay(imported(tmp_path, lines(3000), metric="number"))
    broke, cost = resampled(population, 300, 40, Target(kind="keep", value=0.95, confidence=0.8))
    assert not too_many(broke, 0.8)
    assert cost.mean() < 0.6


@pytest.mark.slow
def test_auto_reads_the_form_of_an_answer(tmp_path):
    """No answer comes twice. A real order number has five digits, and the small model's mistakes seldom do."""
    random = np.random.default_rng(0)
    rows = []
    for number in range(700):
        wrong = random.random() < 0.4
        text = f"No. {number}" if wrong else str(10_000 + number)
        outputs = {"small": {"text": text, "quality": int(not wrong), "cost": 0.1}, "large": {"quality": 1, "cost": 1}}
        rows.append({"id": str(number), "outputs": outputs})
    cascade = sf.fit(imported(tmp_path, rows))
    assert cascade.to_dict()["stages"][0]["rule"] == "auto"
    assert cascade.expected.relative_cost < 0.52  # to defer at random would cost 0.97


def tickets(rows, seed):
    """The small model's mistakes look like its other answers, and come with refunds."""
    random = np.random.default_rng(seed)
    for number in range(rows):
        words = [f"w{word}" for word in random.zipf(1.3, 15) % 500]
        hard = random.random() < 0.3
        prompt = f"Route this ticket: {' '.join(words)}{' refund' * hard}"
        right = not (hard and random.random() < 0.7)
        outputs = {
            "small": {"text": "a", "quality": int(right), "cost": 0.1},
            "large": {"text": "a" if right else "b", "quality": 1, "cost": 1},
        }
        yield {"id": str(number), "prompt": prompt, "outputs": outputs}


@pytest.mark.slow
def test_auto_reads_the_words_of_the_input_and_decides_live_as_in_check(tmp_path, fake, monkeypatch):
    sf.fit(imported(tmp_path, list(tickets(900, 0))), student="none").save(tmp_path / "c")
    assert "refund" not in (tmp_path / "c" / "cascade.json").read_text()
    new = list(tickets(300, 1))
    checked = sf.check(tmp_path / "c", imported(tmp_path, new, "new"))
    assert checked.deferral_rate < 0.4  # to defer at random would take 0.76
    assert checked.quality > 0.925  # two standard errors under the promise, where the small model has 0.79

    monkeypatch.setattr(fake, "_output", lambda *_: Output("a", seconds=0.0, input_tokens=1))
    config = tmp_path / "models.toml"
    entry = '[models.{0}]\nmodel = "fake:{0}"\nprices.per_million_input_tokens = 1\n'
    config.write_text(entry.format("small") + entry.format("large"))
    answers = sf.Cascade.load(tmp_path / "c", config=config).batch([line["prompt"] for line in new])
    assert [line["id"] for line, answer in zip(new, answers, strict=True) if answer.deferred] == checked.deferred


@pytest.mark.slow
def test_words_that_predict_nothing_are_seldom_read():
    requests = [Request(line["prompt"]) for line in tickets(300, 0)]
    noise = np.random.default_rng(0).choice([-1.0, 0, 0, 0, 1], (100, 300))
    assert sum(fit_words(requests, gain) is not None for gain in noise) <= 5
    assert fit_words([Request()] * 300, noise[0]) is None


@pytest.mark.slow
def test_the_gateway_asks_a_second_opinion_beside_the_next_stage(tmp_path, upstream):
    sf.fit(imported(tmp_path, lines(600), metric="number"), rule="agreement", keep=0.97).save(tmp_path / "c")
    config = tmp_path / "models.toml"
    entry = '[models.{0}]\nmodel = "openai:{0}@{1}"\nprices.per_million_input_tokens = 1e6\n'
    config.write_text("".join(entry.format(model, upstream.url) for model in COSTS))
    upstream.gather = 2
    with serving(tmp_path / "c", "-c", config) as served:
        for text in ("1 + 1 tiny:gather small:gather", "1 + 1 tiny:slow", "1 + 1 small:slow"):
            upstream.requests.clear()
            reply = served.client().chat.completions.with_raw_response.create(model="any", messages=chat(text))
            assert float(reply.headers["x-smallfirst-cost"]) == pytest.approx(len(text) * len(upstream.requests))
            assert (len(upstream.asked("tiny")), len(upstream.asked("small")), upstream.most_active) == (1, 1, 2)
