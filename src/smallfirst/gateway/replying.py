"""A task's answer to one call, written in the client's protocol, whole or as a stream."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from urllib.parse import quote

from smallfirst.core.messages import Json
from smallfirst.core.output import Delta, Failure, Output
from smallfirst.gateway.calls import Call
from smallfirst.gateway.errors import Refusal
from smallfirst.gateway.responding import Connection, encoded
from smallfirst.gateway.serving import Attempt, Served
from smallfirst.protocols.base import Streaming, Uncarriable
from smallfirst.protocols.openai.requests import wants_logprobs


class Replying:
    """`keep` is given the whole reply before the client has its end, and so before any follow-up."""

    def __init__(self, served: Served, call: Call, connection: Connection, keep: Callable[[Json], None] | None) -> None:
        self.call = call
        self.connection = connection
        self.attempt = Attempt(served, call.request, call.bypass)
        self._keep = keep

    async def run(self) -> None:
        attempt = self.attempt
        runner = attempt.served.runner
        # A model in this process streams no log-probs, so its answer is held for a client that wants them.
        last = runner.models[runner.stages[-1].model]
        live = self.call.stream and (bool(last.signature.server) or not wants_logprobs(attempt.request))
        output = await attempt.run(self._pass_on if live else None, self.connection.files)
        if output.error:
            failure = output.failure or Failure("cannot take this input", 400, output.error)
            original = attempt.request.original
            raise Refusal.of(attempt.model, failure, bool(original and not original.carriable))
        try:
            await (self._rest if self.call.stream else self._whole)(
                output if self._goes_as_it_came else replace(output, reply=None)
            )
        except Uncarriable as error:
            raise Refusal(502, f"{attempt.model} gave {error}. Try again.", "upstream_failed") from None

    @property
    def _goes_as_it_came(self) -> bool:
        """An early stage's ids and reasoning would mean nothing to the last model, where a follow-up goes."""
        return self.connection.protocol.shares_replies or self.attempt.by_last

    async def _whole(self, output: Output) -> None:
        reply = self.connection.protocol.write_reply(self.attempt.request, output, self.attempt.model)
        if self._keep:
            self._keep(reply)
        if self.call.as_text:
            text = reply["text"].encode(errors="replace")
            await self.connection.whole(text, self._headers(live=False), "text/plain; charset=utf-8")
        else:
            await self.connection.whole(encoded(reply), self._headers(live=False))

    async def _pass_on(self, delta: Delta) -> None:
        streaming = await self._streaming(live=True)
        if events := self._events(streaming.piece(delta if self._goes_as_it_came else replace(delta, original=None))):
            await self.connection.piece(events)

    async def _rest(self, output: Output) -> None:
        streaming = await self._streaming(live=False)
        cost = self.attempt.cost
        events = self._events(streaming.rest(output, None if math.isnan(cost) else cost))
        if self._keep and streaming.whole:
            self._keep(streaming.whole)
        await self.connection.end(events + (b"" if self.connection.protocol.names_events else b"data: [DONE]\n\n"))

    def _events(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(self.connection.event, events))

    async def _streaming(self, live: bool) -> Streaming:
        connection = self.connection
        if connection.streaming is None:
            connection.streaming = connection.protocol.streaming(self.attempt.request, self.attempt.model)
            await connection.begin(
                {"content-type": "text/event-stream", "cache-control": "no-cache"} | self._headers(live)
            )
        return connection.streaming

    def _headers(self, live: bool) -> dict[str, str]:
        attempt = self.attempt
        figures = {
            "score": attempt.score,
            "probability": attempt.probability,
            "cost-so-far" if live else "cost": attempt.cost,  # a live stream's own cost is not yet known
        }
        ours = {
            "task": quote(attempt.served.name),
            "model": quote(attempt.model, safe="/:@"),
            "deferred": json.dumps(attempt.deferred),
            "cost-unit": attempt.served.runner.unit,
            **{name: str(value) for name, value in figures.items() if not math.isnan(value)},
        }
        return {f"x-smallfirst-{name}": value for name, value in ours.items()}
