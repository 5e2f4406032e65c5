"""What every kind of answer must do. A new one needs a row in `CASES`."""

import pytest

from smallfirst.task.answer_types import KINDS, AnswerType, ToolCallsAnswer

# Two spellings of one answer, and an answer that is nearly the same.
CASES = {
    "tool calls": [
        ToolCallsAnswer(f'[{{"name": "pay", "arguments": {{"sum":{sum}}}}}]') for sum in ("5", " 5.0", "-5")
    ],
    "set": ['["a", "b"]', '["b","a"]', '["a"]'],
    "object": ['{"a": 1, "b": [2]}', '```json\n{"b": [2.0], "a": 1}\n```', '{"a": true, "b": [2]}'],
    "number": ["1200", "**1200.0**", "-1200"],
    "label": ["A+", " a+.", "A-"],
    "text": ["We will send it on Monday.", " We will send it on Monday.\n", "We will not send it on Monday."],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_is_found_and_tells_the_same_answer_from_a_near_one(kind):
    found = AnswerType.of([*CASES[kind], "Sorry, I can't help with that."])
    one, respelled, near = map(found.key, CASES[kind])
    assert (found.kind, one == respelled, one == near) == (kind, True, False)
    assert AnswerType.model_validate_json(found.model_dump_json()) == found


@pytest.mark.parametrize("kind", KINDS)
def test_an_odd_answer_is_the_same_as_no_real_one(kind):
    answer_type = AnswerType(kind=kind)
    odd = ["", "[", "[" * 5000, "{}", "null", "1e999999", "I cannot help with that."]
    assert set(map(answer_type.key, odd)).isdisjoint(map(answer_type.key, CASES[kind]))
    assert (answer_type.is_odd(odd[-1]), answer_type.is_odd(CASES[kind][0])) == (True, False)
