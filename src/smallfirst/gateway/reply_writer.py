"""A task's answer to one call, written in the client's protocol, whole or as a stream."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote

from starlette.requests import ClientDisconnect

from smallfirst.cascade.answer_cache import CACHE
from smallfirst.core.messages import Json
from smallfirst.core.output import Delta, Failure, Output
from smallfirst.gateway.client_errors import ClientError, request_id_headers
from smallfirst.gateway.connection import Connection, encoded
from smallfirst.gateway.request_parsing import ClientCall
from smallfirst.gateway.task_serving import ServedRequest, ServedTask
from smallfirst.gateway.traffic_accounts import OPTED_OUT
from smallfirst.protocols.openai.chat_requests import wants_logprobs
from smallfirst.protocols.protocol import StreamWriter, Untranslatable

PING_SECONDS = 15  # of silence; proxies commonly give up after 60
LEAST_PING_SECONDS = 0.5  # between pings that stand for a server's own events


class ReplyWriter:
    """`keep` is given the whole reply before the client has its end, and so before any follow-up."""

    def __init__(
        self, served: ServedTask, call: ClientCall, connection: Connection, keep: Callable[[Json], None] | None
    ) -> None:
        self.call = call
        self.connection = connection
        self.attempt = ServedRequest(served, call.request, call.bypass, call.caller)
        self._keep = keep
        self._request_id: str | None = None
        self._last_sent = time.monotonic()

    async def run(self) -> None:
        record = self.connection.record
        if self.call.bypass:
            record.passed = OPTED_OUT
        else:
            record.task = self.attempt.served.name
        try:
            await self._reply()
        except ClientDisconnect:
            raise
        except Exception:
            self.attempt.failed()
            raise
        finally:
            record.cost = self.attempt.paid
            self.attempt.release()

    async def _reply(self) -> None:
        attempt = self.attempt
        runner = attempt.served.runner
        # A model in this process streams no log-probs, so its answer is held for a client that wants them.
        last = runner.models[runner.stages[-1].model]
        live = self.call.stream and (bool(last.signature.server) or not wants_logprobs(attempt.request))
        pinging = asyncio.create_task(self._keep_open()) if self.call.stream and not attempt.request.audio else None
        try:
            output = await attempt.run(self._pass_on if live else None, self.connection.files)
        finally:
            if pinging:
                pinging.cancel()
        self._request_id = output.request_id
        if output.error:
            failure = output.failure or Failure("cannot take this input", 400, output.error)
            original = attempt.request.original
            raise ClientError.of(attempt.model, failure, bool(original and not original.carriable))
        try:
            await (self._rest if self.call.stream else self._whole)(
                output if self._goes_as_it_came else replace(output, reply=None)
            )
        except Untranslatable as error:
            raise ClientError(502, f"{attempt.model} gave {error}. Try again.", "upstream_failed") from None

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
        self._request_id = delta.request_id
        streaming = await self._streaming(live=True)
        if events := self._events(streaming.piece(delta if self._goes_as_it_came else replace(delta, original=None))):
            await self._send(events)
        elif time.monotonic() - self._last_sent >= LEAST_PING_SECONDS:
            await self._send(self.connection.protocol.ping)

    async def _keep_open(self) -> None:
        """The headers name the model that answers, so the pings wait until no other can."""
        runner = self.attempt.served.runner
        final = runner.models[runner.stages[-1].model].name
        with suppress(ClientDisconnect):
            while True:
                await asyncio.sleep(PING_SECONDS / 10)
                if time.monotonic() - self._last_sent >= PING_SECONDS and (
                    self.attempt.by_last or self.attempt.model == final
                ):
                    await self._streaming(live=True)
                    await self._send(self.connection.protocol.ping)

    async def _send(self, events: bytes) -> None:
        self._last_sent = time.monotonic()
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

    async def _streaming(self, live: bool) -> StreamWriter:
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
        model = self.connection.record.model = CACHE if attempt.is_cached else attempt.model
        ours = {
            "task": quote(attempt.served.name),
            "model": quote(model, safe="/:@"),
            "deferred": json.dumps(attempt.deferred),
            "cost-unit": attempt.served.runner.unit,
            **{name: str(value) for name, value in figures.items() if not math.isnan(value)},
        }
        return {f"x-smallfirst-{name}": value for name, value in ours.items()} | request_id_headers(self._request_id)
