"""What a model is asked, in no provider's format."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from smallfirst.core.audio_spans import file_and_span
from smallfirst.core.hashing import digest, file_hash, prompt_digests
from smallfirst.core.messages import Json, Message, ResponseFormat, Tool

INPUT_KEYS = ("prompt", "messages", "audio", "tools", "response_format")


@dataclass(frozen=True, slots=True)
class OriginalRequest:
    """What a client sent beside the input. Only the protocols read it, to pass it on as it came."""

    protocol: str
    fields: Json  # as chat completions name them
    body: Json | None = None  # the whole, in any other protocol
    headers: Mapping[str, str] = field(default_factory=dict)  # those that say how to read the body
    pinned: str | None = None  # why only the last model may answer
    wants_usage: bool = False  # at the end of a stream
    carriable: bool = True  # whether another protocol can say the same
    unknown: tuple[str, ...] = ()  # fields that may change the answer, or name state that a provider holds

    @property
    def uncarriable_part(self) -> str:
        named = f" ({', '.join(self.unknown):.200})" if self.unknown else ""
        return f"this request's {self.pinned}{named}"


@dataclass(frozen=True)
class Request:
    """A prompt, chat messages or the path of an audio file, with its tools, response format and decoding settings."""

    prompt: str | None = None
    _: KW_ONLY
    messages: tuple[Message, ...] | None = None
    audio: str | None = None
    tools: tuple[Tool, ...] | None = None
    response_format: ResponseFormat | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # by the names in `core.settings`
    original: OriginalRequest | None = None

    def bare(self) -> "Request":
        """As a rule may see it: without a client's other fields, and without an example's references."""
        return Request(**{name: getattr(self, name) for name in (*INPUT_KEYS, "settings")})

    def stored_input(self) -> Json:
        """The input in the exchange format."""
        stored = {
            "prompt": self.prompt,
            "messages": None if self.messages is None else [message.stored() for message in self.messages],
            "audio": self.audio,
            "tools": None if self.tools is None else [tool.stored() for tool in self.tools],
            "response_format": self.response_format and self.response_format.stored(),
        }
        return {name: value for name, value in stored.items() if value is not None}

    def as_text(self) -> str:
        """The input as one text, with a line for each turn of a chat."""
        turns = (f"{message.role}: {message.stored().get('content') or ''}" for message in self.messages or ())
        return self.prompt or self.audio or "\n".join(turns)

    def chat(self, system: str | None) -> tuple[Message, ...]:
        """The input as messages, after `system` unless it brings its own."""
        messages = self.messages or (Message("user", self.prompt),)
        return messages if not system or messages[0].is_instruction else (Message("system", system), *messages)

    @property
    def lone_text(self) -> str | None:
        """The prompt, or the text of a chat that is one message from a user."""
        if not self.messages:
            return self.prompt
        text = self.messages[0].content
        return text if isinstance(text, str) and self.messages == (Message("user", text),) else self.prompt

    @property
    def wants_json(self) -> bool:
        return self.response_format is not None and self.response_format.kind != "other"

    @property
    def max_tokens(self) -> int | None:
        return self.settings.get("max_tokens")

    @property
    def stops(self) -> list[str]:
        stop = self.settings.get("stop") or []
        return [text for text in ([stop] if isinstance(stop, str) else stop) if text]

    def without_instructions(self) -> str:
        """For someone to read among many that share a system prompt."""
        turns = tuple(message for message in self.messages or () if not message.is_instruction)
        request = Request(messages=turns) if turns else self
        return request.lone_text or request.as_text()

    @property
    def has_input(self) -> bool:
        """An imported row may have only outputs."""
        return self.prompt is not None or bool(self.messages or self.audio)

    @property
    def is_bare(self) -> bool:
        """Whether the input is a prompt and no more."""
        others = (self.messages, self.audio, self.tools, self.response_format)
        return self.prompt is not None and others == (None, None, None, None)

    @cached_property
    def input_hash(self) -> str:
        """Equal for equal inputs, whatever their settings."""
        if self.is_bare:
            return prompt_digests([self.prompt or ""])[0]
        if self.audio:
            return digest({"audio": _content_hash(self.audio)})
        stored = self.stored_input()
        if self.messages and self.lone_text:
            stored["prompt"] = self.lone_text
            del stored["messages"]
        return digest(stored or self._without_input())

    def _without_input(self) -> Json:
        return {}

    @property
    def key(self) -> str:
        """Equal for requests that one output can answer."""
        return digest(self.input_hash, self.settings) if self.settings else self.input_hash


def read_input(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `Request`, from an input in the exchange format."""
    messages = stored.get("messages")
    tools = stored.get("tools")
    response_format = stored.get("response_format")
    return {
        "prompt": stored.get("prompt"),
        "messages": None if messages is None else tuple(map(Message.from_stored, messages)),
        "audio": stored.get("audio"),
        "tools": None if tools is None else tuple(map(Tool.from_stored, tools)),
        "response_format": None if response_format is None else ResponseFormat.from_stored(response_format),
    }


def _content_hash(audio: str) -> str:
    """A file may move and keep its outputs. One that cannot be read becomes that row's error later."""
    try:
        path, span = file_and_span(audio)
        if not path.is_file():
            return audio
        return f"{_hash_of(path, path.stat().st_ctime_ns)}{span}" if span else file_hash(path)
    except OSError:
        return audio


@lru_cache(maxsize=1024)
def _hash_of(path: Path, changed: int) -> str:
    """Each of a file's segments asks for it."""
    return file_hash(path)
