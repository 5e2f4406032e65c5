"""From a client's request to an example, and the fields that pass through."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from smallfirst.core.example import Example
from smallfirst.core.hashing import digest
from smallfirst.data.row import MAX_NESTING
from smallfirst.data.template import Template
from smallfirst.data.text_files import json_row
from smallfirst.engines.remote.client import LIMITS, Route
from smallfirst.engines.remote.replies import Json
from smallfirst.gateway.errors import Refusal

# The fields that change what a model writes or how sure it is, with the values that change nothing.
SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("temperature", "frequency_penalty", "presence_penalty", "min_p"), 0),
    **dict.fromkeys(("top_p", "n", "best_of", "repetition_penalty", "repeat_penalty"), 1),
    **dict.fromkeys(("top_k", "logit_bias", "stop", "reasoning_effort", "verbosity", "echo", "suffix", "audio"), None),
    **dict.fromkeys(("grammar", "structured_outputs", "chat_template_kwargs", "functions", "prompt", "language"), None),
    "tool_choice": "auto",
    "response_format": "json",  # of a transcription
}
FREE_TEXT = ("prompt", "suffix")
MAX_STORED = 60  # characters
ADDRESSING = ("model", "api_base", "base_url", "api_key")  # a proxy upstream would follow these


@dataclass(frozen=True)
class Call:
    route: Route
    example: Example
    fields: Json
    stream: bool = False
    wants_usage: bool = False
    as_text: bool = False  # a transcription's reply

    @cached_property
    def settings(self) -> Json:
        given = ((name, self.fields.get(name)) for name in SETTINGS)
        return {name: value for name, value in given if value and value != SETTINGS[name]}

    @property
    def stored_settings(self) -> Json:
        """Without the client's texts."""
        return {
            name: True if name in FREE_TEXT else value if len(json.dumps(value)) <= MAX_STORED else digest(value)
            for name, value in self.settings.items()
        }

    @property
    def limit(self) -> int | None:
        return next((self.fields[name] for name in LIMITS if name in self.fields), None)

    @property
    def stops(self) -> list[str]:
        stop = self.fields.get("stop") or []
        return [one for one in ([stop] if isinstance(stop, str) else stop) if one]


def parse(route: Route, content: bytes, template: Template) -> Call:
    try:
        text = content.decode("utf-8-sig")
        row = json_row("", json.loads(text, parse_constant=int), text)
    except RecursionError:
        raise Refusal(400, f"The body is nested more than {MAX_NESTING} levels deep.") from None
    except ValueError:
        raise Refusal(400, "The body is not valid JSON in UTF-8.") from None
    if row.problem:
        raise Refusal(400, f"The body cannot be read: {row.problem.partition('. ')[0].rstrip('.')}.")
    fields = {name: value for name, value in row.fields.items() if value is not None and name not in ADDRESSING}
    for name in (*LIMITS, "n", "top_logprobs"):
        least = int(name != "top_logprobs")
        _require(fields, name, type(fields.get(name, 1)) is int and fields.get(name, 1) >= least, "a whole number")
    _require(fields, "stream", isinstance(fields.get("stream", False), bool), "true or false")
    stop = fields.get("stop", "")
    _require(fields, "stop", isinstance(stop, str) or _all(stop, str), "a text or a list of texts")
    _require(fields, "stream_options", isinstance(fields.get("stream_options", {}), dict), "an object")
    stream, usage = fields.pop("stream", False), fields.pop("stream_options", {}).get("include_usage")
    example = _chat(fields) if route == "/chat/completions" else _completion(fields)
    return Call(route, _rendered(example, template), fields, stream, bool(usage))


def _all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _require(fields: Json, name: str, valid: bool, what: str) -> None:
    if not valid:
        problem = f"must be {what}" if name in fields else "is missing"
        raise Refusal(400, f"'{name}' {problem}.", param=name)


def _chat(fields: Json) -> Example:
    messages = fields.get("messages")
    valid = bool(messages) and _all(messages, dict) and all(isinstance(one.get("role"), str) for one in messages or ())
    _require(fields, "messages", valid, "a list of one or more messages, each with a role")
    _require(fields, "tools", _all(fields.get("tools", []), dict), "a list of objects")
    _require(fields, "response_format", isinstance(fields.get("response_format", {}), dict), "an object")
    _require(fields, "logprobs", isinstance(fields.get("logprobs", False), bool), "true or false")
    parts: Json = {name: fields.pop(name, None) or None for name in ("messages", "tools", "response_format")}
    return Example("", **parts)


def _completion(fields: Json) -> Example:
    given = fields.get("prompt")
    prompt = given[0] if isinstance(given, list) and len(given) == 1 else given
    _require(fields, "prompt", isinstance(prompt, str) and prompt != "", "one text. Send a request for each")
    _require(fields, "logprobs", isinstance(fields.get("logprobs", 0), int), "a whole number")
    del fields["prompt"]
    return Example("", prompt=prompt)


def _rendered(example: Example, template: Template) -> Example:
    """The rule was fitted on prompts from the cascade's template, so a lone text goes through it."""
    if (text := example.lone_text) is None or (prompt := template.around(text)) == text:
        return example
    return replace(
        example, **{"prompt": prompt} if example.prompt else {"messages": [{"role": "user", "content": prompt}]}
    )


def transcription(path: str, form: Json) -> Call:
    fields = {name: value for name, value in form.items() if name not in ADDRESSING and value != ""}
    stream, as_text = fields.pop("stream", "") == "true", fields.get("response_format") == "text"
    if as_text:
        del fields["response_format"]
    try:
        fields |= {"temperature": float(fields["temperature"])} if "temperature" in fields else {}
    except (ValueError, TypeError):
        raise Refusal(400, "'temperature' must be a number.", param="temperature") from None
    return Call("/audio/transcriptions", Example("", audio=path), fields, stream, as_text=as_text)
