"""Fine-tuning files: chats whose last turn is the answer, and preference pairs. They have no model, cost or time."""

from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.when import moment_of
from smallfirst.data.chats import as_message
from smallfirst.data.row import Row
from smallfirst.logs.call import UNANSWERED, Call, Skipped
from smallfirst.logs.shapes import answer_in, chat_messages, decoded, object_in, request_of

ASKED = ("tools", "response_format")


def matches(row: Row) -> bool:
    return any(map(row.has, ("messages", "conversations", "preferred_output", "completion")))


def read(row: Row) -> Call:
    body = {name: decoded(row.first(name)) for name in ASKED}
    answer: Any
    if row.has("preferred_output"):
        body |= object_in(row.first("input"))
        answer = row.first("preferred_output")
    elif row.has("completion"):
        prompt = decoded(row.first("prompt"))
        body |= {"messages": prompt} if isinstance(prompt, list) else {"prompt": row.text("prompt")}
        answer = row.first("completion")
    else:
        *body["messages"], answer = [message for turn in _turns(row) for message in chat_messages(turn)]
        if answer["role"] != "assistant" or not body["messages"]:
            raise Skipped(UNANSWERED, "the last turn of a chat is the assistant's")
    request = request_of(body)
    return Call(request, answer_in(answer, request), row.text("model"), row.text("id"), moment_of(row.first("time")))


def _turns(row: Row) -> list[Json]:
    return [*map(as_message, decoded(row.first("messages", "conversations")))]
