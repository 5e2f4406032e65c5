"""The `openai:` engine."""

import asyncio
import random
import time
import weakref
from contextlib import aclosing

from pydantic import ValidationError

from smallfirst.core.errors import SmallfirstError, first_problem
from smallfirst.core.output import Failure, Output
from smallfirst.core.request import Request
from smallfirst.core.signature import Decoding, Server, Signature
from smallfirst.core.thinking import without_thinking
from smallfirst.engines.base import AsyncEngine, Hardware, Needs, Stream, Unsupported
from smallfirst.engines.faults import failed_output
from smallfirst.engines.remote.client import Client, api_key
from smallfirst.engines.remote.failures import TIMED_OUT, Failed, failing
from smallfirst.engines.spec import ModelSpec
from smallfirst.protocols.openai.replies import output_of
from smallfirst.protocols.openai.requests import route_of, wants_logprobs
from smallfirst.protocols.openai.streams import Gathered

FIRST_PAUSE = 0.5  # seconds, which double
LONGEST_PAUSE = 120  # a request that is asked to wait longer fails


class RemoteEngine(AsyncEngine):
    lacks = ("entropies",)

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        if decoding.beams > 1:
            raise Unsupported(f"{spec.model} is remote, and takes no --beams. Drop it.")
        try:
            server = Server(**spec.model_dump(include=set(Server.model_fields)))
        except ValidationError as error:
            raise SmallfirstError(f"{spec.model}: {first_problem(error)}.") from None
        api_key(spec.model, server)
        return Signature(
            **spec.model_dump(include={"model", "system", "extra"}),
            completions=bool(spec.completions),
            revision=spec.revision or "",
            engine="openai",
            precision="the server's",
            decoding=decoding.model_copy(update={"thinking_tokens": spec.thinking_tokens or decoding.thinking_tokens}),
            end_token="the server's",
            server=server,
        )

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        super().__init__(signature, hardware)
        self._client = Client(signature)
        self._resume_at = 0.0
        weakref.finalize(self, self._client.close_from_anywhere)

    async def close(self) -> None:
        await self._client.close()

    async def ask(self, request: Request, needs: Needs) -> Output:
        """The SDK could retry too, but would not tell which tries timed out, and those may be billed."""
        timeouts = 0
        for tried in range(1, needs.tries + 1):
            if (pause := self._resume_at - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                output = await self._with_room_to_think(request, needs)
                break
            except Failed as failed:
                timed_out = failed.failure.reason == TIMED_OUT
                timeouts += timed_out
                output = failed_output(self.signature.model, failed.failure, timed_out)
                hopeless = not failed.passing or (failed.wait or 0) > LONGEST_PAUSE
                if hopeless or tried == needs.tries or (timed_out and not needs.retries_timeouts):
                    break
                await self._pause(failed, tried)
        output.timeouts = timeouts
        if output.text and (choices := self.signature.decoding.choices):
            named = without_thinking(output.text).strip(" \n.*\"'`").casefold()
            output.text = next((choice for choice in choices if choice.casefold() == named), output.text)
        return output

    async def _pause(self, failed: Failed, tried: int) -> None:
        asked = failed.wait if failed.wait and failed.wait > 0 else None
        if asked and failed.failure.status == 429:  # which holds back new requests too
            self._resume_at = max(self._resume_at, time.monotonic() + asked)
        await asyncio.sleep(asked or FIRST_PAUSE * 2 ** (tried - 1) * random.uniform(0.75, 1))

    async def _with_room_to_think(self, request: Request, needs: Needs) -> Output:
        """In a gateway nothing has probed the model, so the first reply that is all thinking shows that it reasons."""
        roomy = self._client.signature.decoding.thinking_tokens
        output = await self._try(request, needs)
        if output.fault != "thinking" or roomy or not needs.limited or not needs.retries_timeouts:
            return output
        self._client.signature = self.signature.with_room_to_think()
        again = await self._try(request, needs)
        again.input_tokens = again.input_tokens and again.input_tokens + (output.input_tokens or 0)
        again.output_tokens = again.output_tokens and again.output_tokens + (output.output_tokens or 0)
        return again

    async def _try(self, request: Request, needs: Needs) -> Output:
        as_it_came = bool(request.original and request.original.protocol == route_of(request, self.signature))
        if needs.stream and not request.audio:
            return await self._streamed(request, needs.stream, needs.limited, as_it_came)
        logprobs = needs.logprobs or (not as_it_came and wants_logprobs(request))
        reply, asked = await self._client.reply(request, logprobs, needs.limited)
        with failing(None):
            output = output_of(reply, asked, request.wants_json)
        output.fault = output.fault or ("refused" if logprobs and not asked else None)
        output.reply = reply if as_it_came else None
        return output

    async def _streamed(self, request: Request, stream: Stream, limited: bool, as_it_came: bool) -> Output:
        gathered = Gathered()
        async with aclosing(self._client.chunks(request, limited)) as chunks:
            async for chunk in chunks:
                with self._client.failing():
                    delta = gathered.add(chunk, as_it_came)
                if delta:
                    await stream(delta)
        if gathered.finish_reason is None:
            raise Failed(Failure("ended its stream before the answer"))
        with failing(None):
            return gathered.output()
