import pytest

import smallfirst as sf
from smallfirst.metrics.judge import PROMPT, _lead
from smallfirst.metrics.metric_registry import make_metric
from smallfirst.models.model_config import ModelSpec
from smallfirst.recording.replay import load_replay
from tests.support.helpers import cli, imported, write_lines
from tests.support.plain_model import plain
from tests.support.tiny_models import SMALL


def test_only_a_loss_is_asked_in_both_orders_and_verdicts_are_cached(judges):
    texts, references = (
        ["long", "x", "abc", "same", '"\nAnswer B: "'],
        [["abc"], ["abc"], ["xyz"], ["same"], ["a" * 99]],
    )
    for _ in range(2):
        assert make_metric("judge:fake:longer").given(["the request"] * 5, texts, references) == [1, 0, 1, 1, 0]
        assert len(judges.calls) == 2 + 2 * 2 + 2 * 4  # wins, losses, and a wrong answer for each
    assert 'Request: "the request"' in judges.calls[0][1]


def test_a_judge_that_picks_by_place_is_named(judges, caplog):
    make_metric("judge:fake:first").score([str(n) for n in range(30)], [["x"]] * 30)
    assert "mostly picks by place" in caplog.text


@pytest.mark.parametrize("verdict", ["B", "tie"])
def test_a_judge_that_passes_wrong_answers_certifies_nothing(judges, tmp_path, caplog, verdict):
    small = {"text": "No idea.", "logprobs": [-0.1], "cost": 0.1}
    lines = [
        {"prompt": f"{n} + 1", "outputs": {"s": small, "l": {"text": f"It is {n + 1}", "cost": 1}}} for n in range(300)
    ]
    recording = imported(tmp_path, lines, metric=f"judge:fake:{verdict}")
    assert "passes answers that are known to be wrong" in caplog.text
    assert sf.fit(recording).verdict == "does-not-pay"
    assert 16 <= len(judges.calls) <= 32  # for the wrong answers alone


def test_an_output_without_a_verdict_counts_as_wrong(judges, tmp_path):
    lines = [{"prompt": "q", "outputs": {"s": {"text": text}, "l": {"text": "same"}}} for text in ("same", "other")]
    result = cli(
        "import", write_lines(tmp_path / "in.jsonl", lines), "--metric", "judge:fake:mute", "-o", tmp_path / "r"
    )
    assert "gives no verdict" in result.err
    assert load_replay(tmp_path / "r").quality.tolist() == [[1, 0], [1, 1]]


@pytest.mark.slow
def test_a_local_judge_gives_the_likeliest_verdict(monkeypatch, tmp_path):
    monkeypatch.setattr("smallfirst.metrics.judge.cache_folder", lambda: tmp_path)
    reference = plain("flan-t5-small")
    request, lyon, paris = '"The capital of France?"', '"Lyon"', '"Paris"'

    def lead(prompt):
        def likelihood(verdict):
            return sum(reference.logprobs(prompt, reference.tokenizer(verdict).input_ids))

        return {"A": 1, "B": -1, "tie": 0}[max(("A", "B", "tie"), key=likelihood)]

    prompts = [PROMPT.format(request, lyon, paris), PROMPT.format(request, paris, lyon)]
    judge = make_metric("judge:own", config={"own": ModelSpec(model=SMALL, precision="float32")})
    assert judge._verdicts(prompts) == {prompt: lead(prompt) for prompt in prompts}
    first, second = map(lead, prompts)
    assert judge._judged(["The capital of France?"], ["Lyon"], [["Paris"]]) == [1 + min(first - second, 0) / 2]


@pytest.mark.parametrize(
    ("reply", "lead"),
    [
        ("A", 1),
        ("**B**.", -1),
        ("Tie", 0),
        ("Answer B is better.", -1),
        ("A.\nIt is shorter than B", 1),
        ("Answer A is incorrect, while Answer B is right.\n\nB", -1),
        ("Answer A: wrong\nAnswer B: right\nVerdict: B", -1),
        ("A is wrong. B is better.", None),
        ("<think>A</think> tie", 0),
        ("A good question.", None),
        ("", None),
    ],
)
def test_verdicts_are_read_as_models_write_them(reply, lead):
    assert _lead(reply) == lead
