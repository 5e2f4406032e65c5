"""Fine-tuning files: chats whose last turn is the answer, and preference pairs. They have no model, cost or time."""

from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.timestamps import moment_of
from smallfirst.data.chat_rows import as_message
from smallfirst.data.row import Row
from smallfirst.logs.logged_call import UNANSWERED, LoggedCall, Skipped, session_in
from smallfirst.logs.logged_reply import answer_in
from smallfirst.logs.logged_request import request_of
from smallfirst.logs.message_shapes import chat_messages, decoded, object_in

ASKED = ("tools", "response_format")


def matches(row: Row) -> bool:
    return any(map(row.has, ("messages", "conversations", "preferred_output", "completion")))


def read(row: Row) -> LoggedCall:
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
    output = answer_in(answer, request, wrapped=False)
    return LoggedCall(
        request, output, row.text("model"), row.text("id"), moment_of(row.first("time")), session_in(row.fields)
    )


def _turns(row: Row) -> list[Json]:
    return [*map(as_message, decoded(row.first("messages", "conversations")))]
