"""Traffic for a gateway with a home, and simulated lives of a task."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import httpx2
import numpy as np
import psutil
import pyarrow as pa
from aiohttp import web

from smallfirst.fitting import fit_cascade as fitting
from smallfirst.gateway.home.task_state import ActiveCascade, FitOutcome, TaskState
from smallfirst.stats import change_detection
from tests.support.helpers import chat
from tests.support.resampling import drawn, on_population
from tests.support.untidy import certified
from tests.support.upstream import Upstream


class Recorded(Upstream):
    """Gives each text its entry in `answers`, and counts the calls."""

    def __init__(self, answers):
        super().__init__()
        self.answers = answers
        self.calls = Counter()
        self.version = "1"

    async def handle(self, request):
        body = await request.json()
        self.calls[body["model"]] += 1
        message = {"role": "assistant", "content": self.answers[body["messages"][-1]["content"]]}
        usage = {"prompt_tokens": 20, "completion_tokens": 3}
        choices = [{"message": message, "finish_reason": "stop"}]
        return web.json_response({"model": f"{body['model']}-{self.version}", "choices": choices, "usage": usage})


def send(url, texts, system="Today is 2026-12-{:02}. Name the topic.", clients=8, **headers):
    """Each text's reply, as its model and its answer."""

    def ask(numbered):
        number, text = numbered
        messages = [{"role": "system", "content": system.format(number % 28 + 1)}, *chat(text)]
        reply = client.post(f"{url}/chat/completions", json={"model": "large", "messages": messages})
        assert reply.status_code == 200, reply.text
        return reply.json()["model"], reply.json()["choices"][0]["message"]["content"]

    with httpx2.Client(headers=headers, timeout=60) as client, ThreadPoolExecutor(clients) as pool:
        return list(pool.map(ask, enumerate(texts)))


def controller_of(gateway):
    children = psutil.Process(gateway.process.pid).children()
    return next((child for child in children if child.status() != psutil.STATUS_ZOMBIE), None)


def without_addresses(text):
    return re.sub(r"[\w.]+@[\w.]+", "[address]", text) if "unreadable" not in text else None


def audits_until_an_alarm(random, agreement, limit, wealth=change_detection.START):
    """How many, and the wealth then. The floor is 0.95."""
    for count, agrees in enumerate((random.random(limit) < agreement).tolist(), 1):
        wealth = change_detection.after(wealth, agrees, 0.95)
        if change_detection.evidence(wealth) >= 1:
            return count, wealth
    return None, wealth


def simulated_life(population, goal, attempts, seed):
    """The true agreement of each cascade that is switched on, where every row is an audit."""
    rows = drawn(population, goal.first_rows * 2 ** (attempts - 1), seed)
    times = pa.array((np.arange(len(rows)) + 1) * 10**6, pa.timestamp("us", "UTC"))
    rows = replace(rows, examples=rows.examples.set_column(rows.examples.column_names.index("time"), "time", times))
    state = TaskState()
    truths = []
    for row in range(len(rows)):
        state.recorded(row + 1.0, random=True)
        if state.is_due(goal):
            attempt = state.begin_attempt(goal)
            with patch.object(fitting, "OTHER_KEEPS", ()):
                fitted = certified(rows, attempt, goal, None)
            serving = ActiveCascade(cascade=str(row), floor=goal.keep, metric=None)
            found = FitOutcome(serving=serving, relative_cost=fitted.summary.expected.relative_cost)
            if state.end_attempt(attempt, found, goal, row) == "switched":
                agreement, cost = on_population(SimpleNamespace(fitted=fitted), population)
                state.audited(1.0, cost, population.cost[-1].mean())
                truths.append(agreement)
    return truths
