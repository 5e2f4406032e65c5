"""The Responses that the gateway wrote itself. No provider knows them, and a client may still refer to them."""

import json
import re
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from smallfirst.core.messages import Json
from smallfirst.gateway.client_errors import ClientError
from smallfirst.gateway.request_parsing import ClientCall
from smallfirst.protocols.openai.responses_api import items_of
from smallfirst.protocols.protocol import OURS

MAX_BYTES = 256 * 2**20
MAX_CONVERSATION_BYTES = 32 * 2**20
PREVIOUS = "previous_response_id"
_OUR_ID = re.compile(rf"[a-z]+({OURS}[0-9a-f]{{32}})(_\d+)?")  # a response and its items share the middle part


def is_ours(id: Any) -> bool:
    return isinstance(id, str) and bool(_OUR_ID.fullmatch(id))


class ResponseStore:
    """It is in this process alone, and forgets what was least recently used."""

    def __init__(self) -> None:
        self._kept: LRUCache[str, str] = LRUCache(MAX_BYTES, getsizeof=len)

    def keep(self, body: Json, response: Json) -> None:
        if is_ours(response.get("id")) and body.get("store") is not False:
            kept = json.dumps([items_of(body), response])
            if len(kept) <= MAX_CONVERSATION_BYTES:
                self._kept[_key(response["id"])] = kept

    def response(self, id: str) -> Json:
        return self._recalled(id, 404, None)[1]

    def forget(self, id: str) -> Json:
        self.response(id)
        del self._kept[_key(id)]
        return {"id": id, "object": "response", "deleted": True}

    def restated(self, body: Json) -> Json:
        """The body with what it refers to spelled out, and without ids that a provider would look for."""
        items = items_of(body)
        if not isinstance(items, list):
            return body
        if any(isinstance(item, dict) and is_ours(item.get("id")) for item in items):
            items = self._spelled_out(items)
            body = body | {"input": items}
        if not is_ours(body.get(PREVIOUS)):
            return body
        earlier, response = self._recalled(body[PREVIOUS], 400, PREVIOUS)
        conversation = [*earlier, *map(_without_id, response["output"]), *items]
        return {name: value for name, value in body.items() if name != PREVIOUS} | {"input": conversation}

    def _spelled_out(self, items: list[Any]) -> list[Any]:
        outputs: dict[str, Json] = {}
        spelled = []
        size = 0
        for item in items:
            ours = isinstance(item, dict) and is_ours(item.get("id"))
            if ours and not item.keys() - {"id", "type"}:
                if item["id"] not in outputs:
                    outputs |= {one["id"]: one for one in self._recalled(item["id"], 400, "input")[1]["output"]}
                if item["id"] not in outputs:
                    raise ClientError(400, f"There is no item {item['id']}.", param="input")
                if (size := size + len(json.dumps(outputs[item["id"]]))) > MAX_CONVERSATION_BYTES:
                    raise ClientError(413, f"The items referred to are over {MAX_CONVERSATION_BYTES // 2**20} MiB.")
                spelled.append(_without_id(outputs[item["id"]]))
            else:
                spelled.append(_without_id(item) if ours else item)
        return spelled

    def _recalled(self, id: str, status: int, param: str | None) -> tuple[list[Json], Json]:
        if (kept := self._kept.get(_key(id))) is None:
            message = f"The gateway no longer has {id}, or was told not to store it. Send the whole conversation."
            raise ClientError(
                status, message, "previous_response_not_found" if param == PREVIOUS else "not_found", param
            )
        items, response = json.loads(kept)
        return items, response


def as_follow_up(call: ClientCall) -> ClientCall:
    """It goes to the last model like any other follow-up, since no recording holds those."""
    original = call.request.original
    assert original
    return replace(call, request=replace(call.request, original=replace(original, pinned=original.pinned or PREVIOUS)))


def _key(id: str) -> str:
    return _OUR_ID.sub(r"\1", id)


def _without_id(item: Json) -> Json:
    return {name: value for name, value in item.items() if name != "id"}
