"""From a client's body to a request, and from a request to a server's body."""

from dataclasses import replace
from typing import Any, Literal

from smallfirst.core import decoding_settings
from smallfirst.core.messages import Json
from smallfirst.core.model_signature import Signature
from smallfirst.core.request import OriginalRequest, Request, read_input
from smallfirst.protocols.known_fields import OF_CHAT, UNKNOWN, unknown_in

Route = Literal["/chat/completions", "/completions", "/audio/transcriptions"]

CHAT: Route = "/chat/completions"
COMPLETIONS: Route = "/completions"
TRANSCRIPTIONS: Route = "/audio/transcriptions"
LIMITS = ("max_tokens", "max_completion_tokens")
ADDRESSING = ("model", "api_base", "base_url", "api_key")  # a proxy upstream would follow these
STREAMING = ("stream", "stream_options")
DISPENSABLE = {"temperature", "top_p", "stop", "reasoning_effort", "verbosity"}  # where a model has no such setting
TOP_LOGPROBS = 2
CARRIED = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "max_tokens", "temperature"),
    *("top_p", "stop", "reasoning_effort", "verbosity", "logprobs", "top_logprobs", "service_tier"),
}


class BadField(ValueError):
    """A field of a request that is missing, or not what it must be."""

    def __init__(self, name: str, must_be: str | None) -> None:
        super().__init__(f"'{name}' {f'must be {must_be}' if must_be else 'is missing'}.")
        self.name = name


def read_request(route: Route, body: Json) -> Request:
    """The request in a body of chat completions or completions."""
    fields = {name: value for name, value in body.items() if value is not None and name not in ADDRESSING}
    for name, least in ((LIMITS[0], 1), (LIMITS[1], 1), ("top_logprobs", 0)):
        _require(fields, name, type(fields.get(name, 1)) is int and fields.get(name, 1) >= least, "a whole number")
    _require(fields, "stream", isinstance(fields.get("stream", False), bool), "true or false")
    _require(fields, "stream_options", isinstance(fields.get("stream_options", {}), dict), "an object")
    if problem := decoding_settings.problem_with(fields):
        raise BadField(*problem)
    stored = _take_chat(fields) if route == CHAT else _take_prompt(fields)
    return _request(route, stored, fields)


def read_transcription(path: str, form: Json) -> Request:
    fields = {name: value for name, value in form.items() if name not in ADDRESSING and value != ""}
    if fields.get("response_format") == "text":
        del fields["response_format"]  # only JSON has log-probs, and the text is taken from that
    try:
        fields |= {"temperature": float(fields["temperature"])} if "temperature" in fields else {}
    except (ValueError, TypeError):
        raise BadField("temperature", "a number") from None
    return _request(TRANSCRIPTIONS, {"audio": path}, fields)


def _request(route: Route, stored: Json, fields: Json) -> Request:
    decoding = {name: value for name, value in fields.items() if name in decoding_settings.NEUTRAL}
    limits = [fields[name] for name in LIMITS if name in fields and route != TRANSCRIPTIONS]
    decoding |= {"max_tokens": min(limits)} if limits else {}
    passed_on = {name: value for name, value in fields.items() if name not in STREAMING}
    wants_usage = route != TRANSCRIPTIONS and bool(fields.get("stream_options", {}).get("include_usage"))
    unknown = () if route == TRANSCRIPTIONS else unknown_in(fields, OF_CHAT)
    pinned = "built-in tools" if "web_search_options" in fields else UNKNOWN if unknown else None
    original = OriginalRequest(route, passed_on, pinned=pinned, wants_usage=wants_usage, unknown=unknown)
    return Request(**read_input(stored), settings=decoding, original=original)


def carried(
    route: str, body: Json, chat: Json, lacking: str | None, unknown: tuple[str, ...], pinned: str | None = None
) -> Request:
    """The request in another protocol's `body`, which `chat` restates. A server gets only what any of them knows.

    `lacking` is what a chat cannot say. `pinned` is what it may leave out, though no early stage may answer.
    """
    unknown = () if lacking else unknown
    lacking = UNKNOWN if unknown else lacking
    pinned = lacking or pinned or ("context_management" if body.get("context_management") else None)
    carriable = not lacking
    _require(body, "stream", isinstance(body.get("stream") or False, bool), "true or false")
    shared = {name: value for name, value in chat.items() if name in CARRIED}
    # What only its own protocol can say need not make sense as a chat.
    request = read_request(
        CHAT, shared | ({} if chat.get("messages") or carriable else {"messages": [{"role": "user"}]})
    )
    assert request.original
    own = {name: value for name, value in body.items() if name not in (*ADDRESSING, "stream")}
    original = OriginalRequest(route, request.original.fields, own, pinned=pinned, carriable=carriable, unknown=unknown)
    return replace(request, original=original)


def _all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _require(fields: Json, name: str, valid: bool, must_be: str) -> None:
    if not valid:
        raise BadField(name, must_be if name in fields else None)


def _take_chat(fields: Json) -> Json:
    messages = fields.get("messages") or []
    valid = bool(messages) and _all(messages, dict) and all(isinstance(turn.get("role"), str) for turn in messages)
    _require(fields, "messages", valid, "a list of one or more messages, each with a role")
    _require(fields, "tools", _all(fields.get("tools", []), dict), "a list of objects")
    _require(fields, "response_format", isinstance(fields.get("response_format", {}), dict), "an object")
    _require(fields, "logprobs", isinstance(fields.get("logprobs", False), bool), "true or false")
    return {name: fields.pop(name, None) or None for name in ("messages", "tools", "response_format")}


def _take_prompt(fields: Json) -> Json:
    given = fields.get("prompt")
    prompt = given[0] if isinstance(given, list) and len(given) == 1 else given
    _require(fields, "prompt", isinstance(prompt, str) and prompt != "", "one text. Send a request for each")
    _require(fields, "logprobs", isinstance(fields.get("logprobs", 0), int), "a whole number")
    del fields["prompt"]
    return {"prompt": prompt}


def wants_logprobs(request: Request) -> bool:
    """Whether the client itself asked for them."""
    fields = request.original.fields if request.original else {}
    asked = fields.get("logprobs")
    listed = fields.get("include")
    return (isinstance(listed, list | str) and "logprobs" in listed) or (asked is not None and asked is not False)


def route_of(request: Request, signature: Signature) -> Route:
    if request.audio:
        return TRANSCRIPTIONS
    return COMPLETIONS if signature.completions and request.prompt else CHAT


def write_request(
    request: Request,
    signature: Signature,
    *,
    logprobs: bool,
    limited: bool,
    stream: bool,
    refused: set[str],
    translated: bool = False,
) -> Json:
    """`limited` says whether the signature's limit on tokens holds. What the server has `refused` is not added.

    A request is `translated` where the server gets it in another protocol than the client's.
    """
    route = route_of(request, signature)
    decoding = signature.decoding
    defaults = {"temperature": decoding.temperature, "language": decoding.language if request.audio else None}
    body: Json = {name: value for name, value in defaults.items() if value is not None and name not in refused}
    asked = _fields(request, route)
    if decoding.timestamps and request.audio and "response_format" not in asked:
        asked = asked | {"response_format": "verbose_json"}
        logprobs = False  # no format has both
    adapts = limited or translated or not request.original  # otherwise a client's request goes on as it came
    if adapts:
        asked = {name: value for name, value in asked.items() if name not in refused & DISPENSABLE}
    limits: list[Any] = [fields[name] for fields in (asked, signature.extra) for name in LIMITS if name in fields]
    body |= asked | signature.extra | _input(request, signature, route) | {"model": signature.model}
    limits += [decoding.max_new_tokens] * limited
    if any(limits) and not request.audio and adapts:
        renamed = route == CHAT and LIMITS[0] in refused
        body = {name: value for name, value in body.items() if name not in LIMITS}
        room = (decoding.thinking_tokens or 0) if limited or not request.original else 0
        body[LIMITS[1] if renamed else LIMITS[0]] = min(filter(None, limits)) + room
    if logprobs and "logprobs" not in refused:
        body |= _asking_for_logprobs(body, route)
    if stream:
        body["stream"] = True
        if "stream_options" not in refused and not request.audio:
            body["stream_options"] = {"include_usage": True}
    return body


def _fields(request: Request, route: Route) -> Json:
    if not request.original:
        return dict(request.settings)
    if request.original.protocol == route or request.original.body is not None:
        return request.original.fields
    # A prompt that is sent as a chat, where the field has another type.
    return {name: value for name, value in request.original.fields.items() if name != "logprobs"}


def _input(request: Request, signature: Signature, route: Route) -> Json:
    if route != CHAT:
        return {} if request.audio else {"prompt": request.prompt}
    stored: Json = {"messages": [message.stored() for message in signature.chat_of(request)]}
    if request.tools:
        stored["tools"] = [tool.stored() for tool in request.tools]
    if request.response_format and (response_format := request.response_format.stored()):
        stored["response_format"] = response_format
    return stored


def _asking_for_logprobs(body: Json, route: Route) -> Json:
    if route == TRANSCRIPTIONS:
        return {"include": ["logprobs"], "response_format": "json"}
    if route == COMPLETIONS:
        return {"logprobs": max(TOP_LOGPROBS, body.get("logprobs") or 0)}
    return {"logprobs": True, "top_logprobs": max(TOP_LOGPROBS, body.get("top_logprobs") or 0)}
