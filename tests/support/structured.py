"""The public sets of structured answers, as recordings."""

import json
from collections import defaultdict

import numpy as np

from tests.support.helpers import read_lines

COST = 0.001


def shuffled(data, name, seed):
    lines = read_lines(data / "recorded" / f"{name}.jsonl")
    return [lines[row] for row in np.random.default_rng(seed).permutation(len(lines))]


def text_of(line):
    return next(iter(line["outputs"].values()))["text"]


def snips_tools(lines):
    """Each argument is a text, and a few are sometimes a list of texts."""
    arguments = defaultdict(set)
    for call in (json.loads(text_of(line)) for line in lines):
        arguments[call["name"]].update(call["arguments"])
    value = {"type": ["string", "array"]}
    return [
        {
            "type": "function",
            "function": {
                "name": name,
                "parameters": {"type": "object", "properties": dict.fromkeys(sorted(keys), value)},
            },
        }
        for name, keys in sorted(arguments.items())
    ]


def as_tool_call(call):
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": "call_1", "type": "function", "function": function}


def snips(data, seed):
    lines = shuffled(data, "snips_calls", seed)
    tools = snips_tools(lines)
    return [
        {
            "messages": [{"role": "system", "content": "Call a tool."}, {"role": "user", "content": line["prompt"]}],
            "tools": tools,
            "outputs": {"large": {"tool_calls": [as_tool_call(json.loads(text_of(line)))], "cost": COST}},
        }
        for line in lines
    ]


def invoices(data, seed, known=True):
    """Those of the 24 layouts that are learned from, or of the six others."""
    lines = (line for line in shuffled(data, "invoices_deepseek", seed) if line["id"].startswith("test") != known)
    return [{"prompt": line["prompt"], "outputs": {"large": {"text": text_of(line), "cost": COST}}} for line in lines]


def categories(data, seed):
    def only_categories(text):
        return text and json.dumps(sorted({opinion["category"] for opinion in json.loads(text)["opinions"]}))

    return [
        {"prompt": line["prompt"], "outputs": {"large": {"text": only_categories(text_of(line)), "cost": COST}}}
        for line in shuffled(data, "absa_gemma", seed)
    ]


def offers(data, seed):
    lines = shuffled(data, "match_abt_buy", seed)
    return [{"prompt": line["prompt"], "outputs": {"large": {"text": text_of(line), "cost": COST}}} for line in lines]
