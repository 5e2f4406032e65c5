"""The same chats through `check`, `run`, the library and the gateway."""

import asyncio
import json
import math

import pytest

import smallfirst as sf
from smallfirst.evaluation.check_cascade import replayed
from smallfirst.rules.rule import voted
from tests.support.helpers import read_lines
from tests.support.serving import serving


def _from_gateway(client, row):
    body = {name: value for name, value in row.items() if name != "settings"} | row.get("settings", {})
    raw = client.chat.completions.with_raw_response.create(model="any", **body)
    message = json.loads(raw.text)["choices"][0]["message"]
    ours = {name: raw.headers.get(f"x-smallfirst-{name}") for name in ("model", "deferred", "score", "cost")}
    return {
        "text": message.get("content") or message.get("refusal") or "",
        "tool_calls": message.get("tool_calls"),
        "model": ours["model"],
        "deferred": json.loads(ours["deferred"]),
        "score": ours["score"] and float(ours["score"]),
        "cost": float(ours["cost"]),
    }


def _from_check(cascade, recording):
    loaded = sf.Cascade.load(cascade)
    replay, outcome = replayed(loaded, recording, "all")
    decisions = outcome.decisions
    outputs = {model.name: list(recorded) for model, recorded in zip(replay.models, replay.outputs, strict=True)}
    models = [decisions.models[stage] for stage in decisions.stage]
    for stage in loaded.fitted.stages[:-1]:
        for row, text in voted(stage.rule, replay.outputs[list(outputs).index(stage.model)]).items():
            outputs[stage.model][row].text = text
    return [
        {
            "text": outputs[model][row].text,
            "tool_calls": outputs[model][row].tool_calls,
            "model": model,
            "deferred": bool(decisions.stage[row]),
            "score": None if math.isnan(decisions.score[row]) else decisions.score[row],
            "cost": decisions.cost[row],
        }
        for row, model in enumerate(models)
    ]


def assert_parity(cascade, rows, models, folder, tolerance=1e-9, **recording_options):
    """`folder` has the models.toml, with prices. Gives the library's answers."""
    config = folder / "models.toml"
    loaded = sf.Cascade.load(cascade, config=config)
    answers = loaded.batch(rows)
    recording = sf.record(rows, models, folder / "parity", config=config, **recording_options)
    with serving(cascade, "-c", config) as served:
        client = served.client()
        ways = {"the gateway": [_from_gateway(client, row) for row in rows]}
    ways["check"] = _from_check(cascade, recording)
    lines = read_lines(sf.run(cascade, rows, folder / "parity.jsonl", config=config).path)
    ways["run"] = [line | {"text": line["answer"]} for line in lines]
    ways["abatch"] = list(map(vars, asyncio.run(loaded.abatch(rows))))
    ways["one at a time"] = [vars(loaded(row)) for row in rows]
    for way, results in ways.items():
        for row, expected, result in zip(rows, answers, results, strict=True):
            for name in ("text", "tool_calls", "model", "deferred"):
                assert result[name] == getattr(expected, name), (way, name, row)
            for name in ("score", "cost"):
                assert result[name] == pytest.approx(getattr(expected, name), abs=tolerance), (way, name, row)
    checked = sf.check(cascade, recording, split="all")
    assert checked.cost == pytest.approx(sum(answer.cost for answer in answers) / len(rows), abs=tolerance)
    assert checked.deferred == [str(number) for number, answer in enumerate(answers, 1) if answer.deferred]
    return answers
