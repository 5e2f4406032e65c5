"""The last model's recent answers, in this process's memory."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import replace

from cachetools import TTLCache

from smallfirst.cascade.answer_cache import KEPT_SECONDS, wants_variety
from smallfirst.core.hashing import digest
from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.protocols.openai.chat_requests import wants_logprobs
from smallfirst.task.task import Task

MAX_BYTES = 64 * 2**20
MAX_ANSWER_BYTES = 2**20
ENTRY_BYTES = 1000  # beside its text
OF_DELIVERY = (
    "model",
    "stream",
    "stream_options",
    "metadata",
    "store",
    "user",
    "safety_identifier",
    "prompt_cache_key",
)


def _size(output: Output) -> int:
    return ENTRY_BYTES + 2 * len(output.text or "") + (len(json.dumps(output.tool_calls)) if output.tool_calls else 0)


def cache_key(request: Request, model: Signature, task: Task | None, caller: str) -> str | None:
    """None for a request that must reach the model."""
    original = request.original
    if wants_variety(dict(request.settings), model, task) or request.audio or wants_logprobs(request):
        return None
    if original and original.pinned:
        return None
    sent = (original.body or original.fields) if original else {}
    return digest(request.key, caller, {name: value for name, value in sent.items() if name not in OF_DELIVERY})


class AnswerCache:
    """Tasks may share one. It belongs to one event loop."""

    def __init__(self, seconds: float | None = None) -> None:
        self._answers: TTLCache[Hashable, Output] = TTLCache(
            MAX_BYTES, min(seconds or KEPT_SECONDS, KEPT_SECONDS), getsizeof=_size
        )
        self._under_way: dict[Hashable, asyncio.Event] = {}
        self._versions: dict[str, str] = {}

    def clear(self) -> None:
        self._answers = TTLCache(MAX_BYTES, self._answers.ttl, getsizeof=_size)

    async def answers(
        self, model: str, keys: Sequence[str | None], ask: Callable[[list[int]], Awaitable[list[Output]]]
    ) -> list[Output]:
        """`ask` gets the places of those that it does not hold. A lone request waits for its twin that is under way."""
        if len(keys) == 1 and (twin := self._under_way.get((model, keys[0]))):
            await twin.wait()
        outputs = {at: held for at, key in enumerate(keys) if key and (held := self._held(model, key))}
        missing = [at for at in range(len(keys)) if at not in outputs]
        mine = {(model, keys[at]) for at in missing if keys[at]} - self._under_way.keys()
        done = asyncio.Event()
        self._under_way |= dict.fromkeys(mine, done)
        try:
            for at, output in zip(missing, await ask(missing) if missing else (), strict=True):
                outputs[at] = output
                self.keep(model, keys[at], output)
        finally:
            done.set()
            for key in mine:
                del self._under_way[key]
        return [outputs[at] for at in range(len(keys))]

    def _held(self, model: str, key: str) -> Output | None:
        output = self._answers.get((model, key))
        is_current = output is not None and output.version in (None, self._versions.get(model))
        return replace(output) if output and is_current else None

    def keep(self, model: str, key: str | None, output: Output) -> None:
        """Every answer of the model's comes here, since any may show that it has a new version."""
        if output.version:
            self._versions[model] = output.version
        # A call that follows reasoning is valid only with the signature of that, which belongs to one reply.
        is_whole = output.finish_reason in (None, "stop", "length", "tool_calls") and not (
            output.thought and output.tool_calls
        )
        if (
            key
            and is_whole
            and not output.error
            and output.fault in (None, "missing")
            and _size(output) <= MAX_ANSWER_BYTES
        ):
            blank = dict.fromkeys(("reply", "request_id", "logprobs", "tokens", "runner_up_logprobs", "entropies"))
            self._answers[model, key] = replace(output, **blank, from_cache=True)  # type: ignore[arg-type]
