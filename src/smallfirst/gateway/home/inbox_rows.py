"""An audit or a deferred request, as it travels through the database."""

import json
from dataclasses import fields
from typing import Any

from smallfirst.core.output import Output
from smallfirst.core.output_table import SCHEMA
from smallfirst.core.request import Request, read_input
from smallfirst.gateway.traffic_recorder import TrafficRow

_OF_AN_OUTPUT = [field.name for field in fields(Output) if field.name in (*SCHEMA.names, "version")]


def packed(captured: TrafficRow) -> str:
    request = captured.request
    outputs = {
        model: {name: value for name in _OF_AN_OUTPUT if (value := getattr(output, name)) is not None}
        for model, output in captured.outputs.items()
    }
    stored = {"request": request.stored_input() | {"settings": request.settings}, "outputs": outputs}
    return json.dumps(vars(captured) | stored, default=_plain)


def unpacked(row: str) -> TrafficRow:
    stored = json.loads(row)
    request = Request(**read_input(stored["request"]), settings=stored["request"]["settings"])
    outputs = {model: Output(**output) for model, output in stored["outputs"].items()}
    return TrafficRow(**stored | {"request": request, "outputs": outputs})


def _plain(array: Any) -> Any:
    return array.tolist()
