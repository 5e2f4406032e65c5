"""OpenTelemetry's GenAI attributes, and their older, numbered form."""

from typing import Any

from smallfirst.core.messages import Json
from smallfirst.data.row import Row
from smallfirst.logs.logged_call import NO_TEXT, LoggedCall, Skipped, add_usage, keyword
from smallfirst.logs.logged_reply import answer_in
from smallfirst.logs.logged_request import request_of
from smallfirst.logs.message_shapes import decoded, object_in
from smallfirst.logs.span_attributes import numbered

OPERATIONS = ("chat", "text_completion", "completion", "generate_content")
SETTING = "gen_ai.request."


def is_generation(attributes: Json) -> bool:
    """An agent's span repeats the messages of its model's, which would count twice."""
    operation = keyword(attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type"))
    return operation in OPERATIONS if operation else any(name.startswith(SETTING) for name in attributes)


def read(attributes: Json) -> LoggedCall:
    span = Row("", attributes)
    messages = decoded(attributes.get("gen_ai.input.messages")) or _older(attributes, "gen_ai.prompt", "user")
    answers = decoded(attributes.get("gen_ai.output.messages")) or _older(attributes, "gen_ai.completion", "assistant")
    if not messages:
        raise Skipped(NO_TEXT, "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=span_only")
    body = {name.removeprefix(SETTING): value for name, value in attributes.items() if name.startswith(SETTING)}
    body |= {"messages": messages, "n": body.get("choice.count"), "tools": tools_in(attributes)}
    body["system"] = decoded(attributes.get("gen_ai.system_instructions"))
    if span.first("gen_ai.output.type", "gen_ai.openai.request.response_format") in (
        "json",
        "json_object",
        "json_schema",
    ):
        body["response_format"] = {"type": "json_object"}  # a span does not hold the schema
    request = request_of(body)
    reasons = decoded(attributes.get("gen_ai.response.finish_reasons"))
    output = answer_in(answers or None, request, reasons[0] if isinstance(reasons, list) and reasons else reasons)
    add_usage(
        output,
        input_tokens=span.first("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
        output_tokens=span.first("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        cost=span.first("gen_ai.usage.cost", "gen_ai.cost.total_cost", "operation.cost"),
    )
    return LoggedCall(request, output, span.text("gen_ai.response.model", "gen_ai.request.model"))


def _older(attributes: Json, prefix: str, role: str) -> list[Json]:
    turns = numbered(attributes, prefix)
    return [{"role": role, "content": None, **turn, "tool_calls": numbered(turn, "tool_calls")} for turn in turns]


def tools_in(attributes: Json) -> Any:
    older = numbered(attributes, "llm.request.functions")
    functions = [{"type": "function", **tool, "parameters": object_in(tool.get("parameters"))} for tool in older]
    of_pydantic_ai = object_in(attributes.get("model_request_parameters"))
    functions += [tool for name in ("function_tools", "output_tools") for tool in of_pydantic_ai.get(name) or ()]
    return decoded(attributes.get("gen_ai.tool.definitions")) or functions
