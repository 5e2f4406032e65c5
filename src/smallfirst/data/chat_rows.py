"""Chats as fine-tuning files hold them, where the last turn is the answer."""

import json
from typing import Any

from smallfirst.core.messages import Json, Message, parsed_arguments

ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "gpt": "assistant"}


def as_message(turn: Any) -> Any:
    """ShareGPT writes `from` and `value`. A turn's `weight` is for training, and servers refuse it."""
    if not isinstance(turn, dict):
        return turn
    if "role" not in turn and isinstance(turn.get("from"), str):
        speaker = turn["from"].strip().casefold()
        return {"role": ROLES.get(speaker, speaker), "content": turn.get("value")}
    return {name: value for name, value in turn.items() if name != "weight"}


def take_answer(messages: list[Json]) -> tuple[list[Json], str | None]:
    """The chat without a last turn of the assistant's, and that turn as a reference."""
    *asked, last = messages
    if not asked or last["role"].casefold() != "assistant" or last.get("prefix") is True:
        return messages, None
    answer = Message.from_stored(last)
    calls = [{"name": call.name, "arguments": parsed_arguments(call.arguments)} for call in answer.tool_calls]
    return asked, json.dumps(calls, ensure_ascii=False) if calls else answer.text
