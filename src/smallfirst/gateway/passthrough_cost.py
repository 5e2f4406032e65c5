"""The cost of a call that passed through, from the usage in its reply."""

import json
import math
import re
import time
from contextlib import suppress
from dataclasses import replace

from smallfirst.cascade.runtime.loaded_model import LoadedModel
from smallfirst.core.messages import Json
from smallfirst.core.output import Output
from smallfirst.core.prices import Prices, output_costs
from smallfirst.models.hosted_models import prices_of
from smallfirst.models.model_config import Config
from smallfirst.protocols.anthropic.messages_api import Messages
from smallfirst.protocols.anthropic.messages_to_chat import as_chat_reply
from smallfirst.protocols.openai.chat_replies import Malformed, output_of

EDGE_BYTES = 2**16
UNBILLED = ("/moderations", f"{Messages.route}/count_tokens")
# Within a text a quote is escaped, so these are keys.
_USAGE = re.compile(r'"usage"\s*:\s*(?=\{)')
_NAMED = re.compile(r'"(service_tier)"\s*:\s*"([^"\\]{1,200})"')


class PassthroughUsage:
    """Usage stands at the start or the end of a reply or a stream, so the rest, which may be huge, is not kept.

    `model` is the one that the request named, and `last` the gateway's own at that server.
    """

    def __init__(self, route: str, model: str, last: LoadedModel, config: Config) -> None:
        self._route = route
        self._model = model
        self._last = last
        self._config = config
        self._began = time.time()
        self._head = self._tail = b""

    def add(self, piece: bytes) -> None:
        room = EDGE_BYTES - len(self._head)
        self._head += piece[:room]
        self._tail = (self._tail + piece[room:])[-EDGE_BYTES:]

    def output(self) -> Output | None:
        """With the usage, unless the reply has none."""
        try:
            return replace(self._output(), seconds=time.time() - self._began, called_at=self._began)
        except (Malformed, TypeError, AttributeError):
            return None

    def cost(self, output: Output | None) -> float:
        """NaN where the reply has no usage, or its model no prices."""
        return float(output_costs([output], self._last.unit, self._prices())[0]) if output else math.nan

    def _output(self) -> Output:
        text = (self._head + self._tail).decode(errors="replace")
        usage: Json = {}
        for found in _USAGE.finditer(text):
            with suppress(ValueError, RecursionError):
                counts = json.JSONDecoder().raw_decode(text, found.end())[0]
                usage |= {name: value for name, value in counts.items() if value is not None}
        if self._route == Messages.route:
            return output_of(as_chat_reply({"content": [], "usage": usage}), logprobs=False)
        if self._route == "/embeddings":
            usage["completion_tokens"] = 0
        return output_of({"text": "", "usage": usage, **dict(_NAMED.findall(text))}, logprobs=False)

    def _prices(self) -> Prices | None:
        signature = self._last.signature
        if self._model == signature.model:
            return self._last.stage.prices
        return prices_of(signature.model_copy(update={"model": self._model}), self._config)
