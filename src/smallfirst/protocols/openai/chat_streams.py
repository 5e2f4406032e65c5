"""From a server's stream to its whole reply."""

from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.output import Delta
from smallfirst.protocols.openai.chat_replies import Malformed
from smallfirst.protocols.openai.dialects import straightened
from smallfirst.protocols.protocol import StreamReader


class ChatStreamReader(StreamReader):
    """The first choice of a server's stream, put together for the recording and the cost."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._texts: dict[str, list[str]] = {"content": [], "refusal": []}
        self._calls: list[Json] = []
        self._places: dict[Any, int] = {}  # of the latest call under each of the server's indexes
        self._usage: Json | None = None
        self._head: Json = {}

    def add(self, event: Json, as_it_came: bool) -> Delta | None:
        chunk = straightened(event)
        text = ""
        try:
            self._head |= {name: chunk[name] for name in ("model", "service_tier") if chunk.get(name)}
            self._usage = {**(chunk.get("usage") or {})} or self._usage
            for choice in (choice for choice in chunk.get("choices") or () if not choice.get("index")):
                change = choice.get("delta") or {}
                text += change.get("content") or change.get("refusal") or choice.get("text") or ""
                self._texts["refusal" if change.get("refusal") else "content"].append(text)
                self.finish_reason = choice.get("finish_reason") or self.finish_reason
                for part in change.get("tool_calls") or ():
                    part["index"] = self._add_to_call(part)  # clients join the parts by it too
        except (AttributeError, TypeError):
            raise Malformed from None
        original = {key: value for key, value in chunk.items() if key != "usage"} if as_it_came else None
        return Delta(text, self.finish_reason, original) if chunk.get("choices") else None

    def _add_to_call(self, part: Json) -> int:
        index = part.get("index")
        if index not in self._places or _begins_another(part, self._calls[self._places[index]]):
            known = [place for place, call in enumerate(self._calls) if part.get("id") and call.get("id") == part["id"]]
            resumes = known and index is None and not (part.get("function") or {}).get("name")
            self._places[index] = known[0] if resumes else len(self._calls)
            self._calls += [] if resumes else [{"type": "function", "function": {"name": "", "arguments": ""}}]
        call = self._calls[self._places[index]]
        call |= {name: part[name] for name in ("id", "extra_content") if part.get(name)}
        for key in call["function"]:
            call["function"][key] += (part.get("function") or {}).get(key) or ""
        return self._places[index]

    def reply(self) -> Json | None:
        if self.finish_reason is None:
            return None
        message = {key: "".join(texts) for key, texts in self._texts.items()} | {"tool_calls": self._calls}
        choices = [{"message": message, "finish_reason": self.finish_reason}]
        return dict(straightened(self._head | {"choices": choices, "usage": self._usage}))


def _begins_another(part: Json, call: Json) -> bool:
    """Some servers give no index, or 0 for every call."""
    names_one = bool((part.get("function") or {}).get("name"))
    if part.get("id") and call.get("id"):
        return bool(part["id"] != call["id"]) and (names_one or part.get("index") is None)
    return names_one and bool(call["function"]["name"]) and (part.get("index") is None or call["function"]["arguments"])
