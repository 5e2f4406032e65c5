"""Langfuse's observations, from its API, its interface or a blob export."""

from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.when import moment_of
from smallfirst.data.row import Row, as_number, as_text
from smallfirst.logs.call import (
    FAILED,
    NO_TEXT,
    NOT_GENERATION,
    Call,
    Skipped,
    add_usage,
    amount,
    keyword,
    seconds_between,
)
from smallfirst.logs.shapes import answer_in, decoded, is_message, object_in, request_of

# Its OpenAI integration logs these where the caller set nothing.
UNSET = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}


def matches(row: Row) -> bool:
    return row.has("type") and any(map(row.has, ("traceId", "trace_id", "startTime", "start_time")))


def read(row: Row) -> Call:
    if keyword(row.first("type")) != "generation":
        raise Skipped(NOT_GENERATION)
    if keyword(row.first("level")) == "error":
        raise Skipped(FAILED)
    if row.first("input") is None:
        raise Skipped(NO_TEXT, "ask Langfuse's API for the fields io")
    parameters = object_in(row.first("modelParameters", "model_parameters"))
    parameters = {name: decoded(as_number(value)) for name, value in parameters.items()}
    body = {name: value for name, value in parameters.items() if name not in UNSET or value != UNSET[name]}
    if response_format := object_in(object_in(row.first("metadata")).get("response_format")):
        body["response_format"] = response_format
    request = request_of(body | _input(row.first("input")))
    output = answer_in(row.first("output"), request)
    usage = _map(row.first("usageDetails", "usage_details", "usage"))
    costs = _map(row.first("costDetails", "cost_details"))
    add_usage(
        output,
        input_tokens=_tokens(usage, "input", "prompt_tokens") or row.first("inputUsage", "promptTokens"),
        output_tokens=_tokens(usage, "output", "completion_tokens") or row.first("outputUsage", "completionTokens"),
        cost=amount(row.first("totalCost", "total_cost", "calculatedTotalCost")) or costs.get("total"),
    )
    start = moment_of(row.first("startTime", "start_time"))
    output.seconds = seconds_between(start, moment_of(row.first("endTime", "end_time")))
    return Call(request, output, row.text("model", "provided_model_name", "providedModelName"), row.text("id"), start)


def _input(logged: Any) -> Json:
    value = decoded(logged)
    if isinstance(value, dict) and (isinstance(value.get("messages"), list) or {"input", "tools"} <= value.keys()):
        return value
    items = value if isinstance(value, list) else [value]
    if not any(map(is_message, items)):
        return {"messages": [{"role": "user", "content": as_text(logged)}]}
    # LangChain's integration lists the tools as messages.
    tools = [item["content"] for item in items if _is_tool(item)]
    return {"messages": [item for item in items if not _is_tool(item)]} | ({"tools": tools} if tools else {})


def _is_tool(item: Json) -> bool:
    return item.get("role") == "tool" and isinstance(item.get("content"), dict) and "tool_call_id" not in item


def _map(value: Any) -> Json:
    """Parquet gives a map as a list of pairs."""
    return dict(value) if isinstance(value, list) else object_in(value)


def _tokens(usage: Json, side: str, provider_name: str) -> float | None:
    """Cached and reasoning tokens have keys of their own, which add to `input` and `output`."""
    if side not in usage:
        return amount(usage.get(f"{side}_tokens", usage.get(provider_name)))
    return sum(amount(value) or 0 for name, value in usage.items() if side in name.split("_") and "cost" not in name)
