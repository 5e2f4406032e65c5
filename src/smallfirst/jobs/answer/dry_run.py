"""`--dry-run`: what the large model alone would cost. It needs no key, and loads no model."""

import json
from collections.abc import Sequence

import numpy as np

from smallfirst.core.model_signature import Decoding, Server, Signature
from smallfirst.core.output import Output
from smallfirst.core.prices import output_costs
from smallfirst.jobs.answer.answer_summary import AnswerSummary
from smallfirst.jobs.answer.input_table import InputTable
from smallfirst.models import engine_registry
from smallfirst.models.list_prices import list_prices
from smallfirst.models.model_config import Config

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_TURN = 4
SHORT_ANSWER = 8  # tokens
TOKENS_PER_FIELD = 10


def estimate(table: InputTable, names: Sequence[str], decoding: Decoding, config: Config) -> AnswerSummary:
    spec = engine_registry.find_spec(names[-1], config)
    server = Server(base_url=spec.base_url) if spec.engine in engine_registry.SERVERS else None
    signature = Signature(
        model=spec.model, revision="", engine="", precision="", decoding=decoding, system=spec.system, server=server
    )
    prices = spec.prices or list_prices(signature)
    cost = np.nan
    if prices:
        outputs = []
        for example in table.inputs:
            turns = signature.chat_of(example)
            tools = json.dumps([tool.stored() for tool in example.tools]) if example.tools else ""
            schema = (example.response_format and example.response_format.schema) or {}
            fields = len(schema.get("properties", ()))
            characters = sum(len(turn.text or "") for turn in turns) + len(tools) + len(json.dumps(schema)) - 2
            read = characters // CHARACTERS_PER_TOKEN + TOKENS_PER_TURN * len(turns)
            outputs.append(Output(input_tokens=read, output_tokens=SHORT_ANSWER + TOKENS_PER_FIELD * fields))
        cost = float(output_costs(outputs, "money", prices).sum())
    known = None if np.isnan(cost) else cost
    calls = dict.fromkeys(names, 0)
    first = table.inputs[0]
    prompt = first.audio or "\n".join(f"{turn.role}: {turn.text or ''}" for turn in signature.chat_of(first))
    return AnswerSummary(table.size, calls, 0.0, known, "money", None, names[-1], calls, prompt=prompt)
