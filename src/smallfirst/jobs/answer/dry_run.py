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
            characters = sum(len(turn.text or "") for turn in turns) + len(tools)
            read = characters // CHARACTERS_PER_TOKEN + TOKENS_PER_TURN * len(turns)
            outputs.append(Output(input_tokens=read, output_tokens=SHORT_ANSWER))
        cost = float(output_costs(outputs, "money", prices).sum())
    known = None if np.isnan(cost) else cost
    calls = dict.fromkeys(names, 0)
    return AnswerSummary(table.size, calls, 0.0, known, "money", None, names[-1], calls)
