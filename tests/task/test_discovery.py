import random

import pytest

from smallfirst.core.messages import Message, ResponseFormat, Tool
from smallfirst.core.request import Request
from smallfirst.task import task_clustering
from smallfirst.task.task_clustering import TaskRecogniser
from tests.support.logs import GUIDANCE


def chat(system, **fields):
    return Request(messages=(Message("system", system), Message("user", "Hello")), **fields)


def tasks(requests):
    recogniser = TaskRecogniser()
    wordings = [recogniser.observe(request) for request in requests]
    return [recogniser.task_of(wording).name for wording in wordings]


def passage(seed, words=40):
    letters = random.Random(seed)
    return " ".join("".join(letters.choices("abcdefgh", k=5)) for _ in range(words))


@pytest.mark.parametrize(
    ("wording", "values"),
    [
        (
            "Today is {}. Name the team.",
            ["2026-11-01", "Monday, 2 November 2026", "Nov 3rd, 2026 at 9:15 pm", "3/11/26"],
        ),
        (
            "You are helping {} today. Name the team.",
            ["Ann", "María José de la Cruz", "Dr. O'Neil", "April Li", "Łukasz"],
        ),
        ("{} is the customer. Name the team.", ["Ann", "Bo Chen"]),
        ("Name the team.\nCustomer: {}\nPlan: gold", ["Ann", "Bo Chen", "ann@example.com", "u_81723"]),
        ("Hello {}, today is 1 May. Name the team.", ["Ann", "Bo Chen"]),
        ("Name the team for {}'s ticket.", ["Ann", "Bo Chen"]),
    ],
)
def test_dates_and_names_do_not_make_another_task(wording, values):
    assert len(set(tasks(chat(wording.format(value)) for value in values))) == 1


@pytest.mark.parametrize("shared", ["", GUIDANCE])
@pytest.mark.parametrize(
    "pair",
    [
        ("Is this message spam?", "Is this message toxic?"),
        ("Summarise the text.", "Translate the text."),
        ("Translate it into French.", "Translate it into German."),
        ("Answer with Billing, Shipping or Account.", "Answer with Happy, Sad or Angry."),
        ("Labels:\n- Spam\n- Ham", "Labels:\n- Urgent\n- Routine"),
    ],
)
def test_a_word_that_matters_makes_another_task(shared, pair):
    assert len(set(tasks(chat(shared + system) for system in pair))) == 2


def test_tools_and_the_response_format_belong_to_the_task():
    requests = [chat("Go."), chat("Go.", tools=(Tool("a"),)), chat("Go.", response_format=ResponseFormat("json"))]
    requests += [chat("Go.", tools=(Tool("a", "On 1 May"),))]
    names = tasks(requests)
    assert (len(set(names)), names[1]) == (3, names[3])


def test_a_passage_that_changes_with_each_call_is_one_task_beside_a_frequent_other():
    opening = "Answer the question from this context alone: "
    requests = [chat(opening + passage(seed)) for seed in range(200)] + [chat(opening + "none, so refuse.")] * 40
    names = tasks(requests)
    assert (len(set(names[:200])), len(set(names))) == (1, 2)


def test_templates_in_prompts_are_tasks_but_greetings_and_frequent_inputs_are_not():
    templated = [
        Request(f"{verb} this ticket: {passage(seed)}") for verb in ("Classify", "Shorten") for seed in range(9)
    ]
    assert len(set(tasks(templated))) == 2
    bare = [Request(passage(seed, 5 + seed % 20)) for seed in range(50)]
    bare += [Request(f"{opening}: {passage(seed)}") for opening in ("Hello", "Help") for seed in range(20)]
    assert len(set(tasks(bare + [Request(passage(0))] * 30))) == 1


def test_names_do_not_depend_on_the_order_and_memory_is_bounded(monkeypatch):
    requests = [chat(passage(seed)) for seed in range(9)]
    assert tasks(requests) == tasks(requests[::-1])[::-1]
    monkeypatch.setattr(task_clustering, "MAX_FAMILIES", 4)
    assert tasks(requests)[4:] == ["other"] * 5
