"""The Responses that the gateway wrote itself. No provider knows them, and a client may still refer to them."""

import asyncio
import json
import re
import time
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from cachetools import TTLCache

from smallfirst.core.messages import Json
from smallfirst.gateway.client_errors import ClientError
from smallfirst.gateway.home.database import DatabaseUnavailable
from smallfirst.gateway.home.database_tables import RESPONSES
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.home.housekeeping import MAX_RESPONSE_BYTES, response_seconds
from smallfirst.gateway.home.outbox import Outbox
from smallfirst.gateway.request_parsing import ClientCall
from smallfirst.protocols.openai.responses_api import items_of
from smallfirst.protocols.protocol import OURS

WAIT_SECONDS = 2  # for another replica to write one
PAUSE = 0.1
MAX_CONVERSATION_BYTES = 32 * 2**20
PREVIOUS = "previous_response_id"
_OUR_ID = re.compile(rf"[a-z]+({OURS}[0-9a-f]{{32}})(_\d+)?")  # a response and its items share the middle part


def is_ours(id: Any) -> bool:
    return isinstance(id, str) and bool(_OUR_ID.fullmatch(id))


@dataclass(frozen=True, slots=True)
class _Kept:
    content: str
    is_shared: bool


class ResponseStore:
    """A lasting home's database has them for all replicas. Memory has those that it lacks, or cannot give.

    A Response can be read only with a key of its `owner`'s name.
    """

    def __init__(self, home: HomeStore, outbox: Outbox) -> None:
        self._home = home
        self._outbox = outbox
        self._shares = not home.is_temporary and not home.about.redacts
        self._kept: TTLCache[str, _Kept] = TTLCache(
            MAX_RESPONSE_BYTES, response_seconds(home), getsizeof=lambda kept: len(kept.content)
        )

    def keep(self, body: Json, owner: str | None, may_store: bool, response: Json) -> None:
        if is_ours(response.get("id")) and body.get("store") is not False:
            content = json.dumps([owner, items_of(body), response])
            if len(content) <= MAX_CONVERSATION_BYTES:
                key = _key(response["id"])
                self._kept[key] = _Kept(content, self._shares and may_store and self._outbox.add_response(key, content))

    async def response(self, id: str, owner: str | None) -> Json:
        return (await self._recalled(id, owner, 404, None))[1]

    async def forget(self, id: str, owner: str | None) -> Json:
        await self.response(id, owner)
        self._kept.pop(_key(id), None)
        if self._shares:
            self._outbox.add_response(_key(id), None)
        return {"id": id, "object": "response", "deleted": True}

    async def restated(self, body: Json, owner: str | None) -> Json:
        """The body with what it refers to spelled out, and without ids that a provider would look for."""
        items = items_of(body)
        if not isinstance(items, list):
            return body
        if any(isinstance(item, dict) and is_ours(item.get("id")) for item in items):
            items = await self._spelled_out(items, owner)
            body = body | {"input": items}
        if not is_ours(body.get(PREVIOUS)):
            return body
        earlier, response = await self._recalled(body[PREVIOUS], owner, 400, PREVIOUS)
        conversation = [*earlier, *map(_without_id, response["output"]), *items]
        return {name: value for name, value in body.items() if name != PREVIOUS} | {"input": conversation}

    async def _spelled_out(self, items: list[Any], owner: str | None) -> list[Any]:
        outputs: dict[str, Json] = {}
        spelled = []
        size = 0
        for item in items:
            ours = isinstance(item, dict) and is_ours(item.get("id"))
            if ours and not item.keys() - {"id", "type"}:
                if item["id"] not in outputs:
                    _, response = await self._recalled(item["id"], owner, 400, "input")
                    outputs |= {one["id"]: one for one in response["output"]}
                if item["id"] not in outputs:
                    raise ClientError(400, f"There is no item {item['id']}.", param="input")
                if (size := size + len(json.dumps(outputs[item["id"]]))) > MAX_CONVERSATION_BYTES:
                    raise ClientError(413, f"The items referred to are over {MAX_CONVERSATION_BYTES // 2**20} MiB.")
                spelled.append(_without_id(outputs[item["id"]]))
            else:
                spelled.append(_without_id(item) if ours else item)
        return spelled

    async def _recalled(self, id: str, owner: str | None, status: int, param: str | None) -> tuple[list[Json], Json]:
        content = await self._content(_key(id))
        if content and (kept := json.loads(content))[0] == owner:
            return kept[1], kept[2]
        message = f"The gateway no longer has {id}, or was told not to store it. Send the whole conversation."
        raise ClientError(status, message, "previous_response_not_found" if param == PREVIOUS else "not_found", param)

    async def _content(self, key: str) -> str | None:
        """The database is asked even about this replica's own, since another may have been told to delete it."""
        own = self._kept.get(key)
        if not self._shares or self._outbox.holds_response(key) or (own and not own.is_shared):
            return own.content if own else None
        deadline = time.monotonic() + WAIT_SECONDS * (own is None)
        try:
            async with asyncio.timeout(2 * WAIT_SECONDS):
                while not (content := await asyncio.to_thread(self._stored, key)) and time.monotonic() < deadline:
                    await asyncio.sleep(PAUSE)
        except (DatabaseUnavailable, TimeoutError):
            if not own:
                message = "The gateway's database cannot be reached. Try again, or send the whole conversation."
                raise ClientError(503, message, "database_unavailable", wait="5") from None
            return own.content
        return content

    def _stored(self, key: str) -> str | None:
        with self._home.database.transaction(writes=False) as transaction:
            return transaction.execute(sa.select(RESPONSES.c.content).where(RESPONSES.c.id == key)).scalar()


def as_follow_up(call: ClientCall) -> ClientCall:
    """It goes to the last model like any other follow-up, since no recording holds those."""
    original = call.request.original
    assert original
    return replace(call, request=replace(call.request, original=replace(original, pinned=original.pinned or PREVIOUS)))


def _key(id: str) -> str:
    return _OUR_ID.sub(r"\1", id)


def _without_id(item: Json) -> Json:
    return {name: value for name, value in item.items() if name != "id"}
