"""Finding the answer in an output, whatever stands around it and whatever its script."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import smallfirst as sf
from smallfirst.metrics.metric_registry import make_metric, pick_metric
from smallfirst.metrics.structured import measure
from smallfirst.recording.replay import load_replay
from tests.support.helpers import SHARED, cli, imported, needs_shared_data, read_lines

CHEAP = ["exact", "f1", "choice", "number", "json", "chrf"]


def quality(name, text, reference, labels="ABCD"):
    metric = make_metric(name, list(labels))
    return float(metric.quality(measure(metric, None, [text], [[reference]]))[0])


@pytest.mark.parametrize("name", CHEAP)
@pytest.mark.parametrize(
    "written",
    ["<think>Not 7, or B.</think>\n{}", "Not 7, or B.\n</think>\n\n{}", "[THINK]B 7[/THINK]{}<think>or 7", "{}"],
)
def test_thinking_is_no_part_of_the_answer(name, written):
    assert quality(name, written.format("C 12"), "C 12") == 1
    assert quality(name, "<think>It may be C 12", "C 12") == 0


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(CHEAP), st.lists(st.sampled_from([*'{}[]"\\^ 0/2é²½北\n', r"\boxed{", r"\frac", "answer is"])))
def test_an_output_that_equals_its_reference_scores_1(name, pieces):
    text = "".join(pieces)
    assert quality(name, text, f"{text}\n") == 1
    assert 0 <= quality(name, text, "12") <= 1


@pytest.mark.parametrize("name", CHEAP)
def test_equal_json_scores_1(name):
    assert quality(name, '```json\n{"b":[1,2],"a":"x"}\n```', '{"a": "x", "b": [1, 2]}') == 1


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"Hence \boxed{\dfrac{5}{8}} of the 16 cakes.", "0.625", "8"),
        (r"$\boxed{-\frac12}$", "-0.5", "12"),
        (r"It takes $2\frac{1}{4}$ hours", "2.25", "4"),
        ("It takes 2½ hours", "2.5", "2"),
        (r"\boxed{\$12\,500}", "12500", "500"),
        (r"\boxed{x = 9 \text{ cm}^2}", "9", "2"),
        (r"First \boxed{3}, but really \boxed{45^\circ}, by rule 2", "45", "3"),
        (r"\boxed{3\sqrt{2}}", r"3\sqrt{2}", "3"),
        (r"about $4.5 \times 10^{3}$", "4500", "3"),
        ("That makes 10³.", "1000", "103"),
        ("It holds 60 cm3", "60", "3"),
        ("It falls at 9.8 m/s^2.", "9.8", "2"),
        ("They emit 14 kg of CO₂.", "14", "2"),
        ("It costs Rs500", "500", "5"),
        ("#### 31\n\nQuestion: And 2 more?\n#### 33", "31", "33"),
        ("#### 1. Add them\n20 + 11 is 31", "31", "1"),
        ("The answer is 6. No, the final answer is **$8** for the 2 tickets.", "8", "6"),
        ("Final answer: she has 8 left.\nThis took 2 steps.", "8", "2"),
        ("Answer: 20 + 11 = 31\nThis took 2 steps.", "31", "20"),
        ("Answer: She buys 3 bags.\nThat is 3 * 4 = 12 pears.", "12", "3"),
        ("Answer: 3 bags of 4 make 3 * 4 = 12.", "12", "3"),
        ("<answer>17</answer> (checked 2 ways)", "17", "2"),
        ("答案是 42,共 3 步", "42", "3"),
    ],
)
def test_the_final_number(text, right, wrong):
    assert (quality("number", text, right), quality("number", text, wrong)) == (1, 0)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("The answer is C. Wait, that overflows. The answer is (A).", "A"),
        ("B overflows and C is slow, so D is the correct one.", "D"),
        ("The answer is B. The wrong answer is C, since it leaks.", "B"),
        ("The answer is B. A common mistake makes the answer is not C", "B"),
        ("B leaks. C is slow.\n\n**Answer:** Option D", "D"),
        ("B leaks, and C is slow.\n\n**D**", "D"),
        (r"Not B. \boxed{\text{(C)}}", "C"),
        ("Answer: B\n\nQuestion: Which is blue?\nAnswer: C", "B"),
        ("选项A不对,答案是C。", "C"),
    ],
)
def test_the_final_choice(text, label):
    assert [quality("choice", text, other) for other in "ABCD"] == [other == label for other in "ABCD"]


def test_scripts_without_spaces_are_compared_by_character():
    assert quality("f1", "他住在上海", "上海") == pytest.approx(4 / 7)
    assert quality("f1", "カタカナ abc", "カタ abc") == pytest.approx(3 / 4)
    assert quality("exact", "第 3 章。", "第3章") == 1
    assert quality("exact", "दिल", "दाल") == 0
    assert pick_metric([[f"他们在{n}年前从北方搬到了这座靠近海边的小城市"] for n in range(9)])[0] == "chrf"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wer", "wer:xx"])
@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [("明天 会下雪。", "明天会下雨", 0.8), ("पानी ठंडी है", "पानी ठंडा है।", 2 / 3), ("كَتَبَ الولد", "كتب الولد", 1)],
)
def test_word_errors_in_other_scripts(name, text, reference, expected):
    assert quality(name, text, reference) == pytest.approx(expected)


def labelled(small, large):
    """Rows whose references are 0 and 1. Each model's answer is a function of the reference."""
    return [
        {"prompt": str(row), "references": [row % 2]}
        | {"outputs": {"small": {"text": small(row % 2), "cost": 1}, "large": {"text": large(row % 2), "cost": 9}}}
        for row in range(300)
    ]


def test_class_numbers_are_labels(tmp_path):
    recording = imported(tmp_path, labelled(lambda _: "1", lambda label: f"{label} (0 is bad, and 1 is good)"))
    assert load_replay(recording).quality.mean(axis=1).tolist() == [0.5, 1]
    assert sf.fit(recording, student="none").verdict == "does-not-pay"


def test_a_last_model_that_never_matches_the_references_gives_no_promise(tmp_path, caplog):
    recording = imported(tmp_path, labelled(lambda _: "good", lambda label: ["bad", "good"][label]))
    assert "100% of the outputs of large match no label" in caplog.text
    with pytest.raises(sf.SmallfirstError, match=r"large scores 0 on 100% of the rows.*such as 'bad'"):
        sf.fit(recording)


def test_an_old_recording_is_scored_again_in_memory_and_on_request(tmp_path):
    old = Path(__file__).parents[1] / "formats" / "1"
    recording = shutil.copytree(old / "recording", tmp_path / "r")
    before = cli("check", old / "cascade", recording, "--json")
    assert f"smallfirst record {recording}" in " ".join(cli("show", recording).out.split())
    assert "Scoring every output again" in cli("record", recording).err
    after = cli("check", old / "cascade", recording, "--json")
    assert ("corrected" in after.err, after.json) == (False, before.json)


def test_a_recording_is_scored_by_another_metric_without_its_data(tmp_path):
    recording = imported(tmp_path, labelled(str, lambda label: f"It is {label}"), metric="exact")
    assert load_replay(recording).quality.mean(axis=1).tolist() == [1, 0]
    assert load_replay(sf.record(recording.path, metric="number")).quality.mean(axis=1).tolist() == [1, 1]


@pytest.mark.slow
@needs_shared_data
@pytest.mark.parametrize("name", ["metrics", "same-answer"])
def test_the_reported_cases(name):
    for case in read_lines(SHARED.parent / "faults" / f"{name}.jsonl"):
        low, high = case["right"] if isinstance(case["right"], list) else [case["right"]] * 2
        assert low <= quality(case["metric"], case["text"], case["reference"]) <= high, case
