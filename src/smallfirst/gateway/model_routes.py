"""The routes under /v1: which requests a task answers, and which are passed on."""

import json
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from starlette.requests import Request

from smallfirst.cascade.runtime.loaded_model import LoadedModel
from smallfirst.core.messages import Json
from smallfirst.core.output import Output
from smallfirst.core.progress import log
from smallfirst.gateway.auth import Keys
from smallfirst.gateway.client_keys import client_key
from smallfirst.gateway.connection import Connection, Work, encoded
from smallfirst.gateway.loaded_tasks import LoadedTasks
from smallfirst.gateway.passthrough import (
    AllowedRoute,
    PassthroughRequest,
    pass_on,
    require_allowed,
    without_address,
)
from smallfirst.gateway.passthrough_cost import UNBILLED, PassthroughUsage
from smallfirst.gateway.replica import Replica
from smallfirst.gateway.reply_writer import ReplyWriter
from smallfirst.gateway.request_parsing import (
    MAX_JSON_BYTES,
    MAX_UPLOAD_BYTES,
    ClientCall,
    body_of,
    call_of,
    read_bytes,
    read_json,
    read_upload,
    within_limit,
)
from smallfirst.gateway.response_store import PREVIOUS, ResponseStore, as_follow_up, is_ours
from smallfirst.models.model_config import Config
from smallfirst.models.remote.forwarding import CLIENT_KEY
from smallfirst.protocols.anthropic.messages_api import Messages
from smallfirst.protocols.openai.chat_requests import CHAT, TRANSCRIPTIONS
from smallfirst.protocols.openai.responses_api import Responses
from smallfirst.protocols.protocol import Protocol
from smallfirst.protocols.protocol_registry import PROTOCOLS

COUNT_TOKENS = f"{Messages.route}/count_tokens"
BYTES_PER_TOKEN = 3  # fewer than usual, so that a client's budget errs on the safe side
MAX_NAMED_FIELDS = 20
FIELD_NAME = re.compile(r"[A-Za-z_.]{1,40}[0-9]?")

Reader = Callable[[Request, Connection], Awaitable[Work]]


class ModelRoutes:
    """Each reader reads one route's request, and gives the work that answers it.

    With `forwarding`, which are the gateway's own keys, any other key of a client's goes on to the provider.
    """

    def __init__(
        self, replica: Replica, allowed: Sequence[AllowedRoute], config: Config, forwarding: Keys | None
    ) -> None:
        self.replica = replica
        self.allowed = allowed
        self.config = config
        self.memory = ResponseStore(replica.home, replica.tasks.outbox)
        self._forwarding = forwarding
        self._unknown: set[str] = set()  # the fields that the log has named

    @property
    def readers(self) -> dict[str, Reader]:
        readers: dict[str, Reader] = dict.fromkeys(PROTOCOLS, self.text)
        return readers | {Responses.route: self.response, TRANSCRIPTIONS: self.audio, COUNT_TOKENS: self.count_tokens}

    @property
    def tasks(self) -> LoadedTasks:
        return self.replica.tasks

    async def text(self, request: Request, _: Connection) -> Work:
        body = await read_json(request)
        if self.tasks.is_for_another_model(body.get("model")):
            return self._passing(request, encoded(without_address(body)), body.get("model"))
        return self._answering(request, call_of(protocol_of(request), body, request.headers))

    async def audio(self, request: Request, connection: Connection) -> Work:
        limited = within_limit(request, MAX_UPLOAD_BYTES)
        content = await limited.body() if self.replica.home.about.models else b""
        call = await read_upload(limited, connection.files)
        if self.tasks.is_for_another_model(call.model):
            return self._passing(request, content, call.model)
        return self._answering(request, call)

    async def response(self, request: Request, connection: Connection) -> Work:
        sent = await read_json(request)
        body = await self.memory.restated(sent, connection.record.key)
        if self.tasks.is_for_another_model(body.get("model")):
            return self._passing(request, encoded(without_address(body)), body.get("model"))
        call = call_of(protocol_of(request), body, request.headers)
        return self._answering(
            request,
            as_follow_up(call) if sent.get(PREVIOUS) else call,
            partial(self.memory.keep, body, connection.record.key),
        )

    def _passing(self, request: Request, content: bytes, model: object) -> Work:
        self.tasks.meters.passed_through.inc()
        route = request.scope["path"].removeprefix("/v1")
        passed = PassthroughRequest(request.method, route, request.query_params.multi_items(), request.headers, content)
        other = self.tasks.host_of(model)
        self._take_client_key(request, other.last)
        is_billed = request.method == "POST" and route not in UNBILLED

        async def work(connection: Connection) -> None:
            record = connection.record
            record.passed = model if isinstance(model, str) and model else "/" + route.split("/")[1]
            if not is_billed or not isinstance(model, str):
                return await pass_on(passed, other.last, connection)
            usage = PassthroughUsage(route, model, other.last, self.config)
            try:
                return await pass_on(passed, other.last, connection, usage.add)
            finally:
                if connection.begun:
                    cost = usage.cost(output := usage.output())
                    other.monitor.paid("passed_cost", cost)
                    other.monitor.meters.count_tokens("(passed through)", output or Output())
                    record.cost = 0.0 if math.isnan(cost) else cost

        return work

    def _answering(self, request: Request, call: ClientCall, keep: Callable[[bool, Json], None] | None = None) -> Work:
        """`keep` is told whether the home may store the reply, and then the reply."""
        if call.bypass:
            self.tasks.meters.bypassed.inc()
        self._name_unknown_fields(call)
        task = self.tasks.of(call)
        self._take_client_key(request, task.last)
        state = self.tasks.state_of(task.name)
        keeping = keep and partial(keep, not call.bypass and not (state and state.paused))
        return lambda connection: ReplyWriter(task, call, connection, keeping).run()

    def _take_client_key(self, request: Request, last: LoadedModel) -> None:
        if self._forwarding:
            CLIENT_KEY.set(client_key(request.headers, last, self._forwarding))

    def _name_unknown_fields(self, call: ClientCall) -> None:
        """Otherwise nobody could tell why nothing is saved. Only what looks like a name is logged."""
        for name in call.request.original.unknown[:MAX_NAMED_FIELDS] if call.request.original else ():
            if name not in self._unknown and len(self._unknown) < MAX_NAMED_FIELDS and FIELD_NAME.fullmatch(name):
                self._unknown.add(name)
                log.warning(f"Requests with the field {name} go to the last model, since it may change the answer.")

    async def count_tokens(self, request: Request, connection: Connection) -> Work:
        body = await read_json(request)
        if self.tasks.is_for_another_model(body.get("model")):
            return self._passing(request, encoded(without_address(body)), body.get("model"))
        call = call_of(protocol_of(request), body, request.headers)
        last = self.tasks.of(call).last
        connection.record.passed = COUNT_TOKENS
        if last.signature.engine == "anthropic":
            self._take_client_key(request, last)
            content = encoded(without_address(body) | {"model": last.signature.model})
            return partial(pass_on, PassthroughRequest("POST", COUNT_TOKENS, (), request.headers, content), last)
        size = len(json.dumps(call.request.stored_input(), ensure_ascii=False).encode(errors="replace"))
        return _sending({"input_tokens": size // BYTES_PER_TOKEN + 1}, {"x-smallfirst-estimated": "true"})

    async def other(self, request: Request, connection: Connection) -> Work:
        route = "/" + request.path_params["route"]
        is_json = "json" in request.headers.get("content-type", "json").partition(";")[0].casefold()
        id = route.removeprefix(f"{Responses.route}/")
        if is_ours(id) and request.method in ("GET", "DELETE"):
            await read_bytes(request, MAX_JSON_BYTES)
            connection.record.passed = Responses.route
            recall = self.memory.response if request.method == "GET" else self.memory.forget
            return _sending(await recall(id, connection.record.key), {})
        require_allowed(request.method, route, self.allowed)
        content = await read_bytes(request, MAX_JSON_BYTES if is_json else MAX_UPLOAD_BYTES)
        if not content or not is_json:
            return self._passing(request, content, None)
        body = body_of(content)
        return self._passing(request, encoded(without_address(body)), body.get("model"))


def _sending(body: Json, headers: dict[str, str]) -> Work:
    async def work(connection: Connection) -> None:
        await connection.whole(encoded(body), headers)

    return work


def protocol_of(request: Request) -> Protocol:
    """Where a route has none of its own, the one whose errors the client can read."""
    route = request.scope["path"].removeprefix("/v1")
    if route in PROTOCOLS:
        return PROTOCOLS[route]
    return PROTOCOLS[Messages.route if route == COUNT_TOKENS or "anthropic-version" in request.headers else CHAT]
