"""Every setting that changes log-probs, and where a remote model is."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue

from smallfirst.core.files import Stored
from smallfirst.core.messages import Message
from smallfirst.core.request import Request

THINKING_TOKENS = 16_384
OPENAI_HOST = "api.openai.com"
AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")


class Decoding(Stored):
    """Greedy decoding, unless there are beams or a fixed set of answers."""

    max_new_tokens: int = 128  # 0 leaves it to a gateway's clients
    beams: int = 1
    choices: tuple[str, ...] | None = None
    language: str | None = None  # of speech, where None detects it in each segment; or the one to translate into
    temperature: Literal[0] | None = 0  # None leaves it to a gateway's clients and the server
    thinking_tokens: int | None = None  # added to every limit, for a model that reasons
    timestamps: Literal[True] | None = None  # of the phrases in speech


class Generation(Stored):
    """What a checkpoint needs in order to write sense. Its taste in sampling, penalties and beams is not followed."""

    first_token: int | None = None  # forced, and no part of the output
    no_repeat_ngram: int = 0
    min_new_tokens: int = 0
    forced_end: bool = False  # the last place within the limit is kept for the end token
    suppressed: tuple[int, ...] = ()
    stops_loops: bool = False  # an output that only repeats itself is cut off there
    turn_end: int | None = None  # the token that ends a chat's turn, where it is not the tokenizer's end token


def _address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it is no address. Write one such as http://localhost:8080/v1")
    if "@" in parts.netloc or parts.fragment or not re.fullmatch(r"(api-version=[\w.-]{1,40})?", parts.query):
        raise ValueError(
            "it is stored, so it may hold no password or query but api-version. Name the key's variable as api_key_env"
        )
    # Azure's portal shows a whole route, or a bare host.
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    if path in ("", "/openai") and parts.hostname.endswith(AZURE_HOSTS):
        path = "/openai/v1"
    return parts._replace(path=path).geturl()


class Server(Stored):
    """Without an address, the SDK's own is used."""

    base_url: Annotated[str, AfterValidator(_address)] | None = None
    # Capitals only, so that a key pasted here by mistake is refused and not stored.
    api_key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$", max_length=100)] | None = None
    concurrency: Annotated[int, Field(ge=1, le=10_000)] | None = None
    timeout: Annotated[float, Field(gt=0, le=86_400)] | None = None

    @property
    def is_azure(self) -> bool:
        parts = urlsplit(self.base_url or "")
        return bool(parts.query) or "/openai/deployments/" in parts.path or (parts.hostname or "").endswith(AZURE_HOSTS)


class Signature(Stored):
    """A rule fitted under one signature says nothing about another."""

    model: str
    revision: str
    engine: str
    precision: str
    decoding: Decoding
    system: str | None = None
    end_token: Literal["included", "excluded", "the server's"] = "included"
    extra: dict[str, JsonValue] = {}  # further fields of each request
    completions: bool = False  # whether a prompt goes to /completions, and not into a chat
    server: Server | None = None
    api: Literal["chat", "responses"] | None = None  # of OpenAI's two, where one is named
    generation: Generation | None = None
    wording: tuple[str, ...] = ()  # a template's opening and close, which a classifier skips

    def chat_of(self, request: Request) -> tuple[Message, ...]:
        """What a server is sent. It cannot score the choices, so it is told them."""
        messages = request.chat(self.system)
        if not self.decoding.choices:
            return messages
        told = f"Answer with exactly one of these, and nothing else: {', '.join(self.decoding.choices)}"
        if messages[0].is_instruction and messages[0].text:
            return (Message(messages[0].role, f"{messages[0].text}\n\n{told}"), *messages[1:])
        return (Message("system", told), *messages)

    def with_room_to_think(self) -> "Signature":
        """A server counts thinking against the limit that was meant for the answer."""
        decoding = self.decoding.model_copy(update={"thinking_tokens": THINKING_TOKENS})
        return self.model_copy(update={"decoding": decoding})

    def keeping(self, pinned: "Signature | None") -> "Signature":
        """With what was settled when the model was recorded, and what no setting can change."""
        return self.model_copy(update={"generation": pinned.generation, "wording": pinned.wording}) if pinned else self

    @property
    def takes_key(self) -> bool:
        """A server that takes none is taken to be one's own, and may go without prices."""
        return bool(self.server and (self.server.api_key_env or not self.server.base_url or self.server.is_azure))

    def differences(self, new: Stored) -> list[str]:
        """A server may move."""
        assert isinstance(new, Signature)
        return Stored.differences(self.with_loops(), new.with_loops().model_copy(update={"server": self.server}))

    def with_loops(self) -> "Signature":
        """Without their stop, which changes no log-prob, and so is no reason to run a model again."""
        generation = self.generation and self.generation.model_copy(update={"stops_loops": False})
        return self.model_copy(update={"generation": None if generation == Generation() else generation})
