"""OpenInference's attributes, which Arize Phoenix and others write."""

from smallfirst.core.messages import Json
from smallfirst.data.row import Row
from smallfirst.logs.logged_call import NO_TEXT, LoggedCall, Skipped, add_usage
from smallfirst.logs.logged_reply import answer_in, is_reply
from smallfirst.logs.logged_request import request_of
from smallfirst.logs.message_shapes import decoded, object_in
from smallfirst.logs.span_attributes import numbered

HIDDEN = "__REDACTED__"


def is_generation(attributes: Json) -> bool:
    kind = attributes.get("openinference.span.kind")
    return kind == "LLM" if kind else any(name.startswith("llm.input_messages") for name in attributes)


def body_in(attributes: Json) -> Json:
    sent = object_in(attributes.get("input.value"))
    turns = sent.get("messages")
    is_printed = isinstance(turns, list) and not all(isinstance(turn, dict) for turn in turns)
    if "model" in sent and sent.keys() & {"messages", "input", "prompt", "contents"} and not is_printed:
        return sent  # the request as it was sent, which has settings that the attributes lack
    body = object_in(attributes.get("llm.invocation_parameters"))
    body["messages"] = [*map(_message, numbered(attributes, "llm.input_messages"))]
    prompts = decoded(attributes.get("llm.prompts"))
    body["prompt"] = attributes.get("llm.prompts.0.prompt.text") or (
        prompts[0] if isinstance(prompts, list) and prompts else prompts
    )
    tools = [decoded(tool.get("tool.json_schema")) for tool in numbered(attributes, "llm.tools")]
    return body | ({"tools": tools} if tools else {})


def read(attributes: Json) -> LoggedCall:
    span = Row("", attributes)
    body = body_in(attributes)
    texts = [value for name, value in attributes.items() if name.endswith((".content", ".text", ".value"))]
    if HIDDEN in texts or not any(body.get(name) for name in ("messages", "input", "prompt", "contents")):
        raise Skipped(NO_TEXT, "unset the OPENINFERENCE_HIDE_ variables")
    request = request_of(body)
    received = attributes.get("output.value")
    answers = [*map(_message, numbered(attributes, "llm.output_messages"))]
    logged = received if is_reply(decoded(received)) else answers or received
    output = answer_in(logged, request, attributes.get("llm.finish_reason"))
    add_usage(
        output,
        input_tokens=attributes.get("llm.token_count.prompt"),
        output_tokens=attributes.get("llm.token_count.completion"),
        cost=attributes.get("llm.cost.total"),
    )
    return LoggedCall(request, output, span.text("llm.model_name") or Row("", body).text("model"))


def _message(turn: Json) -> Json:
    calls = [
        {
            "id": call.get("tool_call.id"),
            "name": call["tool_call.function.name"],
            "arguments": call.get("tool_call.function.arguments"),
        }
        for call in numbered(turn, "message.tool_calls")
    ]
    return {
        "role": turn.get("message.role", "assistant"),
        "content": [*map(_part, numbered(turn, "message.contents"))] or turn.get("message.content"),
        "tool_calls": calls,
        "tool_call_id": turn.get("message.tool_call_id"),
    }


def _part(part: Json) -> Json:
    if url := part.get("message_content.image.image.url"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": part.get("message_content.type", "text"), "text": part.get("message_content.text", "")}
