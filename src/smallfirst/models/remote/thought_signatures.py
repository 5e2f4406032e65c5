"""Gemini refuses a replayed tool call without the signature of its reasoning, which most clients have no place for."""

from cachetools import LRUCache

from smallfirst.core.hashing import digest
from smallfirst.core.messages import Json

FIELD = "extra_content"
OF_ANOTHER_MODEL = "skip_thought_signature_validator"  # Google's own stand-in
MAX_BYTES = 64 * 2**20


class ThoughtSignatures:
    """Those that one server gave lately. Each returns only to the conversation that it came from."""

    def __init__(self) -> None:
        self._kept: LRUCache[str, str] = LRUCache(MAX_BYTES, getsizeof=lambda signature: len(signature) + 200)

    def __bool__(self) -> bool:
        return bool(self._kept)

    def keep(self, messages: list[Json], calls: list[Json]) -> None:
        for call in calls:
            match call.get(FIELD):
                case {"google": {"thought_signature": str(signature)}} if len(signature) < MAX_BYTES // 16:
                    asked = [turn.get("content") for turn in messages if turn["role"] == "user"]
                    self._kept[digest(asked[-1:], call.get("id"))] = signature

    def restored(self, messages: list[Json]) -> list[Json]:
        """Of calls that were made together, only the first is signed."""
        turns = []
        asked: list[object] = []
        for turn in messages:
            asked = [turn.get("content")] if turn["role"] == "user" else asked
            match turn.get("tool_calls"):
                case [dict(first), *others] if not first.get(FIELD):
                    signature = self._kept.get(digest(asked, first.get("id")), OF_ANOTHER_MODEL)
                    turn = turn | {
                        "tool_calls": [first | {FIELD: {"google": {"thought_signature": signature}}}, *others]
                    }
            turns.append(turn)
        return turns
