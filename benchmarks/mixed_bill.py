"""One application's traffic, made from the recorded sets, and the two providers that answer it on loopback."""

import json
import random
from contextlib import contextmanager
from dataclasses import dataclass

from smallfirst.metrics.judge import WRONG_ANSWERS
from tests.support import structured as sets
from tests.support.hosted import CLAUDE, GPT, HAIKU, MINI, Hosted, request_for
from tests.support.logs import GUIDANCE

NO_ANSWER = "I am not sure."  # of a cheaper model, where none was recorded
NOTICEABLE = 0.1  # of people's scores for a translation


@dataclass(frozen=True)
class Source:
    name: str
    kind: str
    model: str
    recorded: str | None  # whose answers stand for the model's
    cheaper: str | None  # and for the cheaper model's at its server
    logged: int
    system: str


SOURCES = [
    Source(
        "banking77_deepseek", "labels", GPT, None, None, 3000, "Name the customer's intent, as one of these:\n{labels}"
    ),
    Source(
        "headlines", "labels", CLAUDE, "gpt-4o", "gpt-4o-mini", 2400, f"Say how gold's price moves. {GUIDANCE[:400]}"
    ),
    Source("invoices_deepseek", "extraction", CLAUDE, None, None, 1600, "Extract the invoice's fields as JSON."),
    Source("snips_calls", "tool calls", GPT, None, None, 1400, "Serve the user by calling one tool."),
    Source(
        "bfcl_models",
        "tool calls",
        GPT,
        "gpt-4o-2024-08-06",
        "gpt-4o-mini-2024-07-18",
        880,
        "Act with the functions given.",
    ),
    Source(
        "openqa_verdicts", "open text", GPT, "gpt-4", "chatgpt-3.5", 2400, f"Answer the question briefly. {GUIDANCE}"
    ),
    Source("wmt24_scores", "open text", CLAUDE, "gpt-4", "claude-3.5", 1200, "Translate faithfully, and add nothing."),
]


class MixedBill:
    """`earlier` is the logged traffic, and `later` half as much more. Each request comes with its source."""

    def __init__(self, data, seed=0):
        self.answers, self.qualities, self.earlier, self.later = {}, {}, [], []
        for source in SOURCES:
            lines = sets.shuffled(data, source.name, seed)
            lines = [line for line in lines if not line["id"].startswith("test") or source.kind != "extraction"]
            lines = list({line["prompt"]: line for line in lines if self._answer(source, line)}.values())
            labels = sorted({line["references"][0] for line in lines}) if "{labels}" in source.system else ()
            system = source.system.replace("{labels}", "\n".join(labels))
            tools = sets.snips_tools(lines) if source.name == "snips_calls" else None
            for at, line in enumerate(lines[: source.logged * 3 // 2]):
                own = {"tools": tools or line["tools"]} if source.kind == "tool calls" else {}
                body = request_for(source.model, system, line["prompt"], **own)
                (self.earlier if at < source.logged else self.later).append((source, body))
                self._remember(source, line)
        for requests in (self.earlier, self.later):
            random.Random(seed).shuffle(requests)

    @staticmethod
    def _answer(source, line, model=None):
        output = line["outputs"].get(model or source.recorded or next(iter(line["outputs"])), {})
        text = output.get("text")
        if text and source.kind == "tool calls" and text[0] in "[{":
            calls = json.loads(text)
            return [calls] if isinstance(calls, dict) else calls
        return text

    def _remember(self, source, line):
        prompt = line["prompt"]
        self.answers[source.model, prompt] = self._answer(source, line)
        if source.cheaper:
            self.answers[MINI if source.model == GPT else HAIKU, prompt] = self._answer(source, line, source.cheaper)
        for output in line["outputs"].values() if source.kind == "open text" else ():
            self.qualities.setdefault(output["text"].strip(), {})[prompt.strip()] = output["quality"]

    def answer(self, model, prompt):
        return self.answers.get((model, prompt)) or NO_ANSWER

    def answer_to(self, body):
        return self.answer(body["model"], body["messages"][-1]["content"])

    def quality(self, request, answer):
        """People's verdict stands in for the judge's."""
        known = {} if answer in WRONG_ANSWERS else self.qualities.get(answer.strip(), {})
        return next((value for prompt, value in known.items() if prompt in request), -1)

    @contextmanager
    def servers(self):
        with (
            Hosted(self.answer, self.quality, (GPT, MINI), NOTICEABLE) as openai,
            Hosted(self.answer, self.quality, (CLAUDE, HAIKU), NOTICEABLE) as anthropic,
        ):
            yield openai, anthropic
