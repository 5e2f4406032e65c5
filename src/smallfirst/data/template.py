"""From a row's columns to a model's input."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice, tee
from pathlib import Path
from typing import Any, Literal

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import Stored
from smallfirst.core.messages import Json
from smallfirst.core.progress import log
from smallfirst.data.chat_rows import as_message
from smallfirst.data.row import MISSING, Row, Wanted, as_text, is_blank, listed

_FIELD = r"\w[\w .-]*"
_MAYBE_FIELD = re.compile(r"(?<!\{)\{([^{}\n\"]{1,200})\}")  # such as {Amount (£)}, or else a part of the wording
_WORDING = re.compile(r"[:|,<\\']|^\W*$")
_NAME_A_COLUMN = "Rename a column, or name yours with --template '{column}'."


def _pattern(text: str, odd_fields: Sequence[str]) -> str:
    field = rf"\{{({'|'.join([_FIELD, *map(re.escape, odd_fields)])})\}}"
    # Doubled braces are escapes only for an author who doubles them, so JSON can be pasted as it is.
    return r"\{\{|\}\}|" + field if "{{" in text else field


@lru_cache(maxsize=256)
def _pieces(text: str, odd_fields: tuple[str, ...]) -> tuple[str, list[tuple[str, str]]]:
    """The wording before the first field, and each field with the wording after it."""
    wordings = [""]
    fields = []
    end = 0
    for match in re.finditer(_pattern(text, odd_fields), text):
        wordings[-1] += text[end : match.start()] + ("" if match[1] else match[0][0])
        end = match.end()
        if match[1]:
            fields.append(match[1])
            wordings.append("")
    wordings[-1] += text[end:]
    return wordings[0], list(zip(fields, wordings[1:], strict=True))


def fields_of(text: str, odd_fields: tuple[str, ...] = ()) -> list[str]:
    return list(dict(_pieces(text, odd_fields)[1]))


def fill(text: str, row: Row, odd_fields: tuple[str, ...] = ()) -> str:
    """Braces in a row's values are never read as fields."""
    cure = "Add it, or mend the template: literal braces are written {{ and }}."
    start, fields = _pieces(text, odd_fields)
    return start + "".join([as_text(row.require(name, cure)) + wording for name, wording in fields])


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
    segment: Literal[True] | None = None  # whether audio is cut at its pauses
    odd_fields: tuple[str, ...] = ()  # columns with punctuation in their names

    @property
    def fields(self) -> list[str]:
        return fields_of(self.text or "", self.odd_fields)

    @property
    def columns(self) -> Wanted:
        if self.audio:
            return [["audio"]]
        if self.cut_last_word:
            return [[self.cut_last_word]]
        return [self.fields] if self.text else [["prompt"], ["messages"], ["audio"], ["conversations"]]

    def text_column(self) -> str:
        """The column that a bare text stands for. With several to fill, the missing one is named later."""
        return self.columns[0][0] if len(self.columns[0]) == 1 else "text"

    def for_data(self, read: Callable[[Wanted, str], Iterator[Row]]) -> tuple["Template", Iterator[Row]]:
        """The template with the odd names that the data's first row shows to be columns, and all the rows."""
        odd = [name for name in dict.fromkeys(_MAYBE_FIELD.findall(self.text or "")) if name not in self.fields]
        if self.text is not None and not self.fields and not odd:
            raise SmallfirstError(
                f"The template {self.text!r} names no column. Write one in braces: 'Q: {{question}}'."
            )
        only_odd = odd and not self.fields
        rows = read([[name] for name in odd], odd[0]) if only_odd else read(self.columns, self.text_column())
        if not odd:
            return self, rows
        rows, ahead = tee(rows)
        first = next((row for row in islice(ahead, 100) if not row.problem), Row("", {}))
        columns = [name for name in odd if first.has(name)] or odd[: bool(only_odd)]
        for name in odd:
            if name not in columns and not _WORDING.search(name):
                log.warning(f"{{{name}}} is sent as it stands, since it names no column. {listed(first.fields)}")
        return self.model_copy(update={"odd_fields": tuple(columns)}), rows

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
        row = row.as_shown()
        if self.text:
            prompt = fill(self.text, row, self.odd_fields)
            if all(is_blank(row.get(name)) for name in self.fields):
                raise row.error(f"{' and '.join(map(repr, self.fields))} is empty. Fill or remove the row.")
            return prompt
        if not is_blank(given := row.get("prompt")):
            return as_text(given)
        for column in ("messages", "conversations"):
            if not is_blank(row.get(column)):
                return checked_messages(row, [*map(as_message, structured(row, column, list))])
        if any(name.casefold() in ("prompt", "messages") for name in row.fields):
            raise row.error("the prompt is empty. Fill or remove the row.")
        raise row.error(f"there is no column 'prompt', 'messages' or 'audio'. {listed(row.fields)} {_NAME_A_COLUMN}")

    def prompts(self, rows: Sequence[Row]) -> list[str] | None:
        """What `render` gives, with the shots, where every row fills every field. It works a column at a time."""
        start, fields = _pieces(self.text or "{prompt}", self.odd_fields)
        if self.audio or not fields:
            return None
        rows = [row.as_shown() if row.cells else row for row in rows]
        prompts = [self.with_shots(start)] * len(rows)
        for name, wording in fields:
            values = [as_text(row.get(name)) for row in rows]
            if not all(map(str.strip, values)):
                return None
            prompts = [f"{before}{value}{wording}" for before, value in zip(prompts, values, strict=True)]
        return prompts

    def around(self, text: str) -> str:
        """A bare text as a prompt. One that already has the template's wording or its shots does not get them twice."""
        shots = self.with_shots("")
        text = text.removeprefix(shots)
        if self.text and not self.cut_last_word and len(self.fields) == 1:
            parts = fill(self.text, Row("", {self.text_column(): "\0"}), self.odd_fields).split("\0")
            if not (text.startswith(parts[0]) and text.endswith(parts[-1])):
                text = text.join(parts)
        return shots + text

    @property
    def wording(self) -> tuple[str, str]:
        """What every prompt has before its first column, and after its last."""
        parts = self.fixed_parts
        return parts[0], parts[-1]

    @property
    def fixed_parts(self) -> list[str]:
        """What every prompt has before, between and after its columns."""
        marked = Row("", dict.fromkeys(self.fields, "\0"))
        first, *others = fill(self.text, marked, self.odd_fields).split("\0") if self.text else ["", ""]
        return [self.with_shots(first), *others]

    @property
    def given_parts(self) -> list[str] | None:
        """The same, or None where the inputs bring their own wording, which is then learned from them."""
        return self.fixed_parts if self.text else None

    def with_shots(self, prompt: str) -> str:
        return "".join(f"{shot.prompt} {shot.answer}\n\n" for shot in self.shots) + prompt if self.shots else prompt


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
