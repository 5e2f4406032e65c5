"""Made-up traffic as applications send it. Each kind gives some requests with the last model's answers."""

import random
from unittest.mock import patch

import smallfirst as sf
from smallfirst.cascade.target import Target
from smallfirst.fitting import fit_cascade as fitting
from smallfirst.fitting.student_stage import StudentOptions
from smallfirst.gateway.home.auto_training import search_for
from smallfirst.gateway.home.task_state import AutoConfig, TaskState
from smallfirst.recording.replay import load_replay
from tests.support.bank import asking
from tests.support.helpers import chat, imported
from tests.support.topics import tickets

SYSTEM = "Name the topic of each ticket."
NGRAMS = StudentOptions("ngrams")


def ordinary(rows, seed):
    return [(asking(SYSTEM, row["text"]), row["topic"]) for row in tickets(rows, seed)]


def repeats(rows, seed):
    """Half come from 40 inputs, of which the nth is 1/n as frequent as the first."""
    numbers = random.Random(seed)
    frequent = numbers.choices(ordinary(40, 10**7), [1 / rank for rank in range(1, 41)], k=rows)
    return [numbers.choice(pair) for pair in zip(frequent, ordinary(rows, seed), strict=True)]


def conversations(rows, seed):
    """Of three turns, which all get the first one's answer."""
    cases = []
    for request, topic in ordinary(rows // 3, seed):
        for words in ("Are you sure?", "Thanks, and then?", ""):
            cases.append((request, topic))
            request = {"messages": [*request["messages"], {"role": "assistant", "content": "Noted."}, *chat(words)]}
    return cases


def refusals(rows, seed):
    numbers = random.Random(seed)
    return [
        (request, "Sorry, I can't help." if numbers.random() < 0.02 else topic)
        for request, topic in ordinary(rows, seed)
    ]


def burst(rows, seed):
    return [(asking(SYSTEM, f"bila bilb bilc nightly job {seed}{number}"), "billing") for number in range(rows)]


def bursts(rows, seed):
    """A third are a batch job's, in one run."""
    cases = ordinary(rows - rows // 3, seed)
    start = random.Random(seed).randrange(len(cases))
    cases[start:start] = burst(rows // 3, seed)
    return [(request | {"time": 2e9 + number}, answer) for number, (request, answer) in enumerate(cases)]


TRAFFIC = {kind.__name__: kind for kind in (repeats, conversations, refusals, bursts)}


def with_times(cases):
    return [
        request | {"time": 2e9 + number, "outputs": {"large": {"text": answer, "cost": 0.001}}}
        for number, (request, answer) in enumerate(cases)
    ]


def certified(replay, attempt, goal, student):
    options = fitting.FitOptions(Target(kind="keep", value=goal.keep, confidence=goal.confidence), student=student)
    return search_for(replay, attempt, options).result.cascade.fitted


def at_home(folder, lines, student=NGRAMS):
    """The cascade of a home's first attempt, once it has seen these lines."""
    folder.mkdir(exist_ok=True)
    state, goal = TaskState(), AutoConfig(auto=True)
    for line in lines:
        state.recorded(line["time"], random=True)
    with patch.object(fitting, "OTHER_KEEPS", ()):
        return sf.Cascade(certified(load_replay(imported(folder, lines)), state.begin_attempt(goal), goal, student))
