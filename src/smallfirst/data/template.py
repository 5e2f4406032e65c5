"""From a row's columns to a model's input."""

import json
import re
from pathlib import Path
from typing import Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import Stored
from smallfirst.core.messages import Json
from smallfirst.data.row import MISSING, Row, Wanted, as_text, is_blank, listed

_FIELD = r"\{(\w[\w .-]*)\}"
_NAME_A_COLUMN = "Rename a column, or name yours with --template '{column}'."


def _pattern(text: str) -> str:
    # Doubled braces are escapes only for an author who doubles them, so JSON can be pasted as it is.
    return r"\{\{|\}\}|" + _FIELD if "{{" in text else _FIELD


def fields_of(text: str) -> list[str]:
    return list(dict.fromkeys(match[1] for match in re.finditer(_pattern(text), text) if match[1]))


def fill(text: str, row: Row) -> str:
    """One pass over `text`, so braces in a row's values are never read as fields."""

    def value(match: re.Match[str]) -> str:
        cure = "Add it, or mend the template: literal braces are written {{ and }}."
        return as_text(row.require(match[1], cure)) if match[1] else match[0][0]

    return re.sub(_pattern(text), value, text)


class Shot(Stored):
    """A solved example that is shown before each input."""

    prompt: str
    answer: str


class Template(Stored):
    """Without a text, the input is the column `prompt`, `messages` or `audio` as it stands."""

    text: str | None = None
    cut_last_word: str | None = None  # a column that is offered as {start} and {last_word}
    shots: tuple[Shot, ...] = ()
    audio: bool = False

    @property
    def columns(self) -> Wanted:
        if self.audio:
            return [["audio"]]
        if self.cut_last_word:
            return [[self.cut_last_word]]
        return [fields_of(self.text)] if self.text else [["prompt"], ["messages"], ["audio"]]

    def text_column(self) -> str:
        """The column that a bare text stands for. With several to fill, the missing one is named later."""
        return self.columns[0][0] if len(self.columns[0]) == 1 else "text"

    def check(self) -> "Template":
        if self.text is not None and not fields_of(self.text):
            raise SmallfirstError(
                f"The template {self.text!r} names no column. Write one in braces: 'Q: {{question}}'."
            )
        return self

    def extend(self, row: Row) -> Row:
        """The row with the columns that this template derives."""
        if not self.cut_last_word:
            return row
        start, _, last = as_text(row.require(self.cut_last_word, "Add it.")).strip().rpartition(" ")
        return Row(row.where, {**row.fields, "start": start, "last_word": last})

    def audio_path(self, row: Row, folder: Path) -> str | None:
        """The row's audio file, where that is its input."""
        if not self.audio and (self.text or row.get("audio") is MISSING or not is_blank(row.get("prompt"))):
            return None
        value = row.require("audio", "Add it, with the path of each file.")
        value = value.get("path") if isinstance(value, dict) else value
        if is_blank(value) or "\0" in as_text(value):
            raise row.error("'audio' is empty. Give the path of a file, or remove the row.")
        # A manifest written on Windows names the same files.
        return str((folder / as_text(value).replace("\\", "/")).resolve())

    def render(self, row: Row) -> str | list[Json]:
        """A prompt or chat messages, without the shots."""
        if self.text:
            prompt = fill(self.text, row)
            if all(is_blank(row.get(name)) for name in fields_of(self.text)):
                raise row.error(f"{' and '.join(map(repr, fields_of(self.text)))} is empty. Fill or remove the row.")
            return prompt
        if not is_blank(row.get("prompt")):
            return as_text(row.get("prompt"))
        if not is_blank(row.get("messages")):
            return checked_messages(row, structured(row, "messages", list))
        if any(name.casefold() in ("prompt", "messages") for name in row.fields):
            raise row.error("the prompt is empty. Fill or remove the row.")
        raise row.error(f"there is no column 'prompt', 'messages' or 'audio'. {listed(row.fields)} {_NAME_A_COLUMN}")

    def around(self, text: str) -> str:
        """A bare text as a prompt. One that already has the template's wording or its shots does not get them twice."""
        shots = self.with_shots("")
        text = text.removeprefix(shots)
        if self.text and not self.cut_last_word and len(fields_of(self.text)) == 1:
            parts = fill(self.text, Row("", {self.text_column(): "\0"})).split("\0")
            if not (text.startswith(parts[0]) and text.endswith(parts[-1])):
                text = text.join(parts)
        return shots + text

    def with_shots(self, prompt: str) -> str:
        return "".join(f"{shot.prompt} {shot.answer}\n\n" for shot in self.shots) + prompt


def structured(row: Row, name: str, kind: type) -> Any:
    """A column that holds a list or an object, which a table stores as JSON text."""
    value = row.get(name)
    if is_blank(value):
        return None
    try:
        value = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise row.error(f"{name!r} is not a JSON {'list' if kind is list else 'object'}. Mend or remove it.")
    return value


def checked_messages(row: Row, messages: list[Any]) -> list[Json]:
    if not messages or not all(isinstance(item, dict) and isinstance(item.get("role"), str) for item in messages):
        raise row.error('\'messages\' is not a chat. Write it as [{"role": "user", "content": "..."}].')
    return messages
