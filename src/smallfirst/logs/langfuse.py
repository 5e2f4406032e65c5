"""Langfuse's observations, from its API, its interface or a blob export."""

import re
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.timestamps import moment_of
from smallfirst.data.row import Row, as_number, as_text
from smallfirst.logs import gemini, openinference, otel_genai
from smallfirst.logs.logged_call import (
    FAILED,
    NO_TEXT,
    NOT_GENERATION,
    UNKNOWN_INPUT,
    WRAPPER,
    LoggedCall,
    Skipped,
    add_usage,
    amount,
    keyword,
    seconds_between,
    session_in,
)
from smallfirst.logs.logged_reply import answer_in
from smallfirst.logs.logged_request import request_of
from smallfirst.logs.message_shapes import decoded, object_in, role_of
from smallfirst.logs.span_attributes import flattened

# Its OpenAI integration logs these where the caller set nothing.
UNSET = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
# Vercel's AI SDK logs these around the calls to the model, which end in .doGenerate or .doStream.
_AROUND_CALLS = re.compile(r"(.*[ :])?ai\.(generate|stream)(Text|Object)")
_SPEAKER = re.compile(r"^(system|developer|user|assistant|tool): ", re.MULTILINE)


def matches(row: Row) -> bool:
    return row.has("type") and any(map(row.has, ("traceId", "trace_id", "startTime", "start_time")))


def read(row: Row) -> LoggedCall:
    if keyword(row.first("type")) != "generation":
        raise Skipped(NOT_GENERATION)
    if keyword(row.first("level")) == "error":
        raise Skipped(FAILED)
    if row.first("input") is None:
        raise Skipped(NO_TEXT, "ask Langfuse's API for the fields io")
    metadata = object_in(row.first("metadata"))
    attributes = flattened(object_in(metadata.get("attributes")))
    if _AROUND_CALLS.fullmatch(as_text(attributes.get("ai.operationId") or row.first("name"))):
        raise Skipped(WRAPPER)
    parameters = _parameters(row)
    is_openlit = "is_stream" in parameters
    body = parameters | _input(row.first("input"), attributes, is_openlit)
    if response_format := object_in(metadata.get("response_format")):
        body["response_format"] = response_format
    tools = (
        attributes.get("ai.prompt.tools")
        or otel_genai.tools_in(attributes)
        or openinference.body_in(attributes).get("tools")
    )
    body["tools"] = body.get("tools") or tools
    body["system"] = body.get("system") or decoded(attributes.get("gen_ai.system_instructions"))
    request = request_of(body)
    output = answer_in(row.first("output"), request, parameters.get("finish_reason"))
    usage = _map(row.first("usageDetails", "usage_details", "usage"))
    costs = _map(row.first("costDetails", "cost_details"))
    add_usage(
        output,
        input_tokens=_tokens(usage, "input", "prompt_tokens") or row.first("inputUsage", "promptTokens"),
        output_tokens=_tokens(usage, "output", "completion_tokens") or row.first("outputUsage", "completionTokens"),
        cost=amount(row.first("totalCost", "total_cost", "calculatedTotalCost")) or costs.get("total"),
    )
    if is_openlit and output.text == "None" and (output.output_tokens or 0) > 2:
        raise Skipped(NO_TEXT)  # a call of a tool
    start = moment_of(row.first("startTime", "start_time"))
    output.seconds = seconds_between(start, moment_of(row.first("endTime", "end_time")))
    model = row.text("model", "provided_model_name", "providedModelName")
    session = session_in(row.fields, attributes, metadata)
    return LoggedCall(
        request, output, model, row.text("id"), start, session, row.text("parentObservationId", "parent_observation_id")
    )


def _parameters(row: Row) -> Json:
    logged = gemini.snake_keys(row.first("modelParameters", "model_parameters"))
    parameters = {name: decoded(as_number(value)) for name, value in logged.items()}
    if re.fullmatch(r"[\w.-]*", as_text(parameters.get("system"))):  # the provider's name, as Vercel's SDK logs it
        parameters.pop("system", None)
    return {name: value for name, value in parameters.items() if name not in UNSET or value != UNSET[name]}


def _input(logged: Any, attributes: Json, is_openlit: bool) -> Json:
    value = decoded(logged)
    if not isinstance(value, dict | list):
        text = as_text(logged)
        return {"messages": _transcript(text) if is_openlit else [{"role": "user", "content": text}]}
    if isinstance(value, dict) and not role_of(value):
        turns = value.get("messages")
        is_chat = isinstance(turns, list) and any(map(role_of, turns))
        if is_chat or value.get("contents") or ("input" in value and value.keys() & {"tools", "model", "instructions"}):
            return value
        if isinstance(value.get("prompt"), str) and value.keys() <= {"prompt", "system", "model"}:
            return value | {"messages": [{"role": "user", "content": value["prompt"]}]}
    items = value if isinstance(value, list) else [value]
    if not any(map(role_of, items)):
        # These may be the arguments of a function around the call. Some integrations keep the call itself beside them.
        body = openinference.body_in(attributes)
        if not body.get("messages") and not isinstance(body.get("prompt"), str):
            raise Skipped(UNKNOWN_INPUT)
        return body | {"messages": body.get("messages") or [{"role": "user", "content": body["prompt"]}]}
    # LangChain's integration lists the tools as messages.
    tools = [item["content"] for item in items if _is_tool(item)]
    return {"messages": [item for item in items if not _is_tool(item)]} | ({"tools": tools} if tools else {})


def _transcript(text: str) -> list[Json]:
    """OpenLIT writes a chat as one text, with each role at the start of a line. It leaves out the calls of tools."""
    before, *pieces = _SPEAKER.split(text)
    if before or "tool" in pieces[::2]:
        raise Skipped(UNKNOWN_INPUT)
    texts = [*(piece.removesuffix("\n") for piece in pieces[1:-1:2]), pieces[-1]]
    return [{"role": role, "content": said} for role, said in zip(pieces[::2], texts, strict=True)]


def _is_tool(item: Json) -> bool:
    is_result = item.keys() & {"tool_call_id", "id"}
    return item.get("role") == "tool" and isinstance(item.get("content"), dict) and not is_result


def _map(value: Any) -> Json:
    """Parquet gives a map as a list of pairs."""
    return dict(value) if isinstance(value, list) else object_in(value)


def _tokens(usage: Json, side: str, provider_name: str) -> float | None:
    """Cached and reasoning tokens have keys of their own, which add to `input` and `output`."""
    if side not in usage:
        return amount(usage.get(f"{side}_tokens", usage.get(provider_name)))
    return sum(amount(value) or 0 for name, value in usage.items() if side in name.split("_") and "cost" not in name)
