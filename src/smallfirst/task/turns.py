"""A request as the texts that a model is shown, each with its role."""

import json
from typing import NamedTuple

from smallfirst.core.messages import Message, Tool
from smallfirst.core.request import Request

SYSTEM = "system"
USER = "user"
TOOLS = "tools"  # with the response format
AUDIO = "audio"
EARLIER = "earlier"  # the middle of a long chat
ATTACHED = " with attachments"
KEPT_AT_EACH_END = 4


class Turn(NamedTuple):
    role: str
    text: str


def turns_of(request: Request, implied_system: str | None = None) -> list[Turn]:
    """Their roles are the conversation's shape. Long chats share one. `implied_system` is sent where there is none."""
    if request.audio:
        return [Turn(AUDIO, "")]
    turns = [Turn(USER, request.prompt)] if request.prompt is not None else list(map(_turn, request.messages or ()))
    if turns[:1] == [(SYSTEM, implied_system)]:
        del turns[0]
    if len(turns) > 2 * KEPT_AT_EACH_END + 1:
        middle = slice(KEPT_AT_EACH_END, -KEPT_AT_EACH_END)
        attached = ATTACHED * any(turn.role.endswith(ATTACHED) for turn in turns[middle])
        turns[middle] = [Turn(EARLIER + attached, "\n".join(f"{role}: {text}" for role, text in turns[middle]))]
    if request.tools or request.response_format:
        turns += [Turn(TOOLS, text)] if (text := _tools_and_format(request)) else []
    return turns


def _turn(message: Message) -> Turn:
    """Ids of tool calls are left out, since they tell a model nothing."""
    role = SYSTEM if message.is_instruction else message.role
    text = message.text
    if text is None:
        role += ATTACHED
        text = "\n".join(part.text or "" for part in message.content) if isinstance(message.content, tuple) else ""
    if message.tool_calls:
        role += " calls"
        text += "".join(f"\n{call.name} {call.arguments}" for call in message.tool_calls)
    name = message.other.get("name")
    return Turn(role, f"{name}: {text}" if name and message.role != "tool" else text)


def _tools_and_format(request: Request) -> str:
    """In one spelling, whichever protocol they came by."""
    given = request.response_format
    wanted = None
    if given and given.stored() != {"type": "text"}:
        named = given.other.get("json_schema")
        description = named.get("description") if isinstance(named, dict) else None
        wanted = [given.kind, given.schema, description] if request.wants_json else [given.stored()]
    tools = [_tool(tool) for tool in sorted(request.tools or (), key=lambda tool: tool.name or "")]
    return json.dumps([tools, wanted], sort_keys=True, ensure_ascii=False) if tools or wanted else ""


def _tool(tool: Tool) -> object:
    if tool.name is None:
        return tool.other
    takes_nothing = not tool.parameters or tool.parameters in ({"type": "object"}, {"type": "object", "properties": {}})
    return [tool.name, tool.description or "", None if takes_nothing else tool.parameters]


def asking_turn(roles: list[str]) -> int | None:
    """The place of the user's last message."""
    return next((place for place in reversed(range(len(roles))) if roles[place].startswith(USER)), None)
