"""Asking a server, with retries. This is the `openai:` engine, and the base of `anthropic:`."""

import asyncio
import random
import time
import weakref
from contextlib import aclosing
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import ValidationError

from smallfirst.core.errors import SmallfirstError, first_problem
from smallfirst.core.messages import Json
from smallfirst.core.model_signature import Decoding, Server, Signature
from smallfirst.core.output import Failure, Output
from smallfirst.core.request import Request
from smallfirst.core.thinking import without_thinking
from smallfirst.models.engine import AsyncEngine, Hardware, Needs, Stream, Unsupported
from smallfirst.models.generate import before_stops
from smallfirst.models.model_config import ModelSpec
from smallfirst.models.output_faults import failed_output
from smallfirst.models.remote.http_client import Client, SentRequest
from smallfirst.models.remote.http_errors import TIMED_OUT, RequestFailed, request_id_of
from smallfirst.protocols.openai.chat_replies import output_of

FIRST_PAUSE = 0.5  # seconds, which double
LONGEST_PAUSE = 120  # a request that is asked to wait longer fails
BILLED = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "cache_write_1h_tokens")


class RemoteEngine(AsyncEngine):
    lacks: ClassVar[tuple[str, ...]] = ("entropies",)
    name = "openai"
    client_class = Client

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        if decoding.beams > 1:
            raise Unsupported(f"{spec.model} is remote, and takes no --beams. Drop it.")
        try:
            server = Server(**spec.model_dump(include=set(Server.model_fields)))
        except ValidationError as error:
            raise SmallfirstError(f"{spec.model}: {first_problem(error)}.") from None
        cls.client_class.api_key(spec.model, server)
        return Signature(
            **spec.model_dump(include={"model", "system", "extra", "api"}),
            completions=bool(spec.completions),
            revision=spec.revision or "",
            engine=cls.name,
            precision="the server's",
            decoding=decoding.model_copy(update={"thinking_tokens": spec.thinking_tokens or decoding.thinking_tokens}),
            end_token="the server's",
            server=server,
        )

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        super().__init__(signature, hardware)
        self.client = self.client_class(signature)
        self._resume_at = 0.0
        weakref.finalize(self, self.client.close_from_anywhere)

    async def close(self) -> None:
        await self.client.close()

    async def ask(self, request: Request, needs: Needs) -> Output:
        """The SDK could retry too, but would not tell which tries timed out, and those may be billed."""
        timeouts = 0
        began = time.perf_counter()
        for tried in range(1, needs.tries + 1):
            if (pause := self._resume_at - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            earlier = time.perf_counter() - began
            try:
                output = await self._with_room_to_think(request, needs)
                break
            except RequestFailed as failed:
                timed_out = failed.failure.reason == TIMED_OUT
                timeouts += timed_out
                output = failed_output(self.signature.model, failed.failure, timed_out)
                hopeless = not failed.passing or (failed.wait or 0) > LONGEST_PAUSE
                if hopeless or tried == needs.tries or (timed_out and not needs.retries_timeouts):
                    break
                await self._pause(failed, tried)
        output.timeouts = timeouts
        output.waited_seconds = earlier
        if output.text and (choices := self.signature.decoding.choices):
            named = without_thinking(output.text).strip(" \n.*\"'`")
            spelled = [choice for choice in choices if choice.casefold() == named.casefold()]
            output.text = named if named in choices else spelled[0] if len(spelled) == 1 else output.text
        return output

    async def _pause(self, failed: RequestFailed, tried: int) -> None:
        asked = failed.wait if failed.wait and failed.wait > 0 else None
        if asked and failed.failure.status == 429:  # which holds back new requests too
            self._resume_at = max(self._resume_at, time.monotonic() + asked)
        await asyncio.sleep(asked or FIRST_PAUSE * 2 ** (tried - 1) * random.uniform(0.75, 1))

    async def _with_room_to_think(self, request: Request, needs: Needs) -> Output:
        """In a gateway nothing has probed the model, so the first reply that is all thinking shows that it reasons."""
        roomy = self.client.signature.decoding.thinking_tokens
        output = await self._try(request, needs)
        if output.fault != "thinking" or roomy or not needs.limited or not needs.retries_timeouts:
            return output
        self.client.signature = self.signature.with_room_to_think()
        again = await self._try(request, needs)
        for name in BILLED if again.error or again.input_tokens is not None else ():
            if first := getattr(output, name):
                setattr(again, name, first + (getattr(again, name) or 0))
        return again

    async def _try(self, request: Request, needs: Needs) -> Output:
        stream = None if request.audio else needs.stream
        logprobs = needs.logprobs and not stream and self.client.gives_logprobs
        sent = await self.client.send(request, logprobs, needs.limited, bool(stream))
        protocol = sent.protocol
        # Stops that the server does not take are applied here, which needs the whole answer.
        stops = [] if "stop" in sent.chat else request.stops
        as_it_came = bool(request.original and request.original.protocol == protocol.route) and not stops
        reply = await self._streamed(sent, None if stops else stream, as_it_came) if stream else self._whole(sent)
        asked = not stream and ("logprobs" in sent.chat or "include" in sent.chat)
        with self.client.failing():
            chat = protocol.as_chat_reply(reply)
            output = output_of(chat, asked, request.wants_json)
        if output.text and (kept := before_stops(output.text, stops)) != output.text:
            output.text, output.finish_reason = kept, "stop"
        if output.tool_calls:
            self.client.thought_signatures.keep(sent.chat.get("messages", []), output.tool_calls)
        output.fault = output.fault or ("refused" if logprobs and not asked else None)
        output.reply = (chat if protocol.shares_replies else reply) if as_it_came else None
        output.request_id = request_id_of(sent.response)
        return output

    def _whole(self, sent: SentRequest) -> Any:
        with self.client.failing():
            is_text = sent.chat.get("response_format") in ("text", "srt", "vtt")
            return {"text": sent.response.text} if is_text else sent.response.json()

    async def _streamed(self, sent: SentRequest, stream: Stream | None, as_it_came: bool) -> Json:
        gathering = sent.protocol.gathering()
        request_id = request_id_of(sent.response)
        async with aclosing(sent.response), aclosing(self.client.events(sent.response)) as events:
            async for event in events:
                with self.client.failing():
                    delta = gathering.add(event, as_it_came)
                if delta and stream:
                    await stream(replace(delta, request_id=request_id))
        with self.client.failing():
            reply = gathering.reply()
        if reply is None:
            raise RequestFailed(Failure("ended its stream before the answer"))
        return reply
