"""A bank's support traffic, with frequent customers, and a server whose answers are a function of the request."""

import json
import random
from typing import NamedTuple

from aiohttp import web

from tests.support.helpers import chat, imported
from tests.support.upstream import Upstream

FIRST = ["Ann", "Omar", "Mei", "Lars", "Priya", "Tom", "Ines", "Kofi", "Yuki", "Dara"]
LAST = ["Lee", "Haddad", "Novak", "Silva", "Okafor", "Berg", "Rossi", "Kaya", "Shah", "Dunn"]
QUESTIONS = {
    "We are open from 9 to 5.": ["when are you open", "what are your opening hours", "what time does the branch close"],
    "Freeze the card in the app.": ["I lost my card", "my card was stolen", "how do I block a card"],
    "Transfers take two days.": ["how long does a transfer take", "when will the payment arrive", "is a wire slow"],
}
OWN = ["what is my balance", "how much is left for me", "show me my account"]
OPENERS = ["", "Hi, ", "Hello! ", "Quick question: ", "Sorry, ", "Good morning, ", "Hey, ", "Tell me, "]
CLOSERS = ["", "?", " please", ", thanks", " today?", " again?", " if you know", " now"]


class Customer(NamedTuple):
    name: str
    id: str
    balance: str
    months: int


def _customers():
    numbers = random.Random(0)
    return [
        Customer(
            f"{a} {b}",
            f"C{numbers.randrange(10**4, 10**5)}",
            f"{numbers.uniform(9, 9000):,.2f}",
            numbers.randint(1, 24),
        )
        for a in FIRST
        for b in LAST
    ]


CUSTOMERS = _customers()


def visits(number, seed=0):
    """A customer, a question, and the common answer, which is None for the tenth that are about their own account."""
    numbers = random.Random(seed)
    for customer in numbers.choices(CUSTOMERS, [1 / (rank + 1) for rank in range(len(CUSTOMERS))], k=number):
        answer = None if numbers.random() < 0.1 else numbers.choice(list(QUESTIONS))
        question = numbers.choice(QUESTIONS[answer] if answer else OWN)
        yield customer, f"{numbers.choice(OPENERS)}{question}{numbers.choice(CLOSERS)}", answer


def asking(system, text, **more):
    return {"messages": [{"role": "system", "content": system}, *chat(text)], **more}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, **arguments):
    return [{"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}]


def logged(folder, cases, name="recording", **options):
    """From requests and their answers, each a text or tool calls."""
    lines = [
        request | {"outputs": {"large": {"text" if isinstance(answer, str) else "tool_calls": answer, "cost": 0.001}}}
        for request, answer in cases
    ]
    return imported(folder, lines, name, **options)


class Computed(Upstream):
    """`answer` takes the request's body."""

    def __init__(self, answer=lambda body: "The last model's own answer."):
        super().__init__()
        self.answer = answer

    async def handle(self, request):
        answer = self.answer(await request.json())
        message = {"role": "assistant", "content" if isinstance(answer, str) else "tool_calls": answer}
        usage = {"prompt_tokens": 20, "completion_tokens": 3}
        return web.json_response(
            {"model": "large", "choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
        )
