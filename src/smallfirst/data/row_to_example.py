"""From rows to examples: ids, splits, shots and samples."""

import heapq
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

from smallfirst.core import decoding_settings
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.hashing import digest, digests
from smallfirst.core.messages import Json
from smallfirst.core.request import read_input
from smallfirst.core.temp_storage import DiskSet, chunks
from smallfirst.data.chat_rows import take_answer
from smallfirst.data.data_sources import Data, describe, folder_of, is_piped, read_rows
from smallfirst.data.presets import Preset
from smallfirst.data.row import Row, as_text, is_blank, names_in
from smallfirst.data.template import Shot, Template, structured

TOGETHER = 512  # rows that are read a column at a time


@dataclass(frozen=True)
class BadRow:
    """A row that cannot become an example."""

    id: str
    error: str


class RowIds:
    """Gives each row its `id` column or else its number, and refuses one that was seen before."""

    def __init__(self) -> None:
        self._seen = DiskSet()
        self.rows = 0

    def of(self, row: Row) -> str:
        self.rows += 1
        return as_text(row.get("id")).strip() or str(self.rows)

    def duplicates(self, rows: Sequence[Row], ids: Sequence[str]) -> list[BadRow | None]:
        cure = "Give each row an id of its own, or remove the id column."
        return [
            None if is_new else BadRow(id, f"{row.where}: duplicate id {id!r}. {cure}")
            for row, id, is_new in zip(rows, ids, self._seen.add_all(ids), strict=True)
        ]


def split_of(value: object) -> str | None:
    """A test row that was typed as "Test." must not learn."""
    return unicodedata.normalize("NFKC", as_text(value)).strip(" \t\n.'\"").casefold() or None


def group_of(row: Row, column: str | None) -> str | None:
    value = row.require(column, "Name another with --group.") if column else None
    return None if is_blank(value) else as_text(value)


def hashed_columns(rows: Sequence[Row]) -> list[dict[str, str]]:
    """Enough to tell which rows share a value, without keeping data that the user did not name."""
    kept: list[dict[str, str]] = [{} for _ in rows]
    cells = [
        (hashes, name, text)
        for hashes, row in zip(kept, rows, strict=True)
        for name, value in row.fields.items()
        if not isinstance(value, (list, dict)) and (text := as_text(value)).strip() and name not in row.repeated
    ]
    for (hashes, name, _), hashed in zip(cells, digests([text for _, _, text in cells]), strict=True):
        hashes[name] = hashed[:16]
    return kept


def settings_of(row: Row) -> Json:
    """The decoding settings in a column `settings`. One that holds anything else is the user's own."""
    try:
        given: Json = structured(row, "settings", dict) or {}
    except SmallfirstError:
        return {}
    if not given.keys() <= decoding_settings.NAMES:
        return {}
    given = {name: value for name, value in given.items() if value is not None}
    if problem := decoding_settings.problem_with(given):
        raise row.error(f"in 'settings', {problem[0]!r} must be {problem[1]}. Mend or remove it.")
    return given


def to_example(
    row: Row,
    id: str,
    template: Template,
    task: Preset | None = None,
    group: str | None = None,
    folder: Path = Path(),
    *,
    as_given: bool = False,
) -> Example:
    return to_examples([row], [id], template, task, group, folder, as_given)[0]


def to_examples(
    rows: Sequence[Row],
    ids: Sequence[str],
    template: Template,
    task: Preset | None,
    group: str | None,
    folder: Path,
    as_given: bool = False,
) -> list[Example]:
    """Raises the error of a row that has one.

    Without a task, references are not read. An answer that ends a chat is not sent, unless `as_given`.
    """
    for row in rows:
        if row.problem:
            raise row.error(row.problem)
    rows = list(map(template.extend, rows)) if template.cut_last_word else rows
    inputs: list[Json]
    if prompts := template.prompts(rows):
        inputs = [{"id": id, "prompt": prompt} for id, prompt in zip(ids, prompts, strict=True)]
    else:
        inputs = [
            {"id": id, **_input(row, template, folder, as_given, answered=task is not None)}
            for id, row in zip(ids, rows, strict=True)
        ]
    if task:
        for known, row, columns in zip(inputs, rows, hashed_columns(rows), strict=True):
            known["references"] = task.references(row) or known.get("references", ())
            known["columns"] = columns
    if "split" in names_in(rows):
        for known, row in zip(inputs, rows, strict=True):
            known["split"] = split_of(row.get("split"))
    for known, row in zip(inputs, rows, strict=True) if group else ():
        known["group"] = group_of(row, group)
    return [Example(**known) for known in inputs]


def _input(row: Row, template: Template, folder: Path, as_given: bool, answered: bool) -> Json:
    """With `answered`, an answer that ends a chat is its reference."""
    if (template.audio or "audio" in row.names) and (audio := template.audio_path(row, folder)):
        return {"audio": audio}
    rendered = template.render(row)
    if isinstance(rendered, str):
        return {"prompt": template.with_shots(rendered)}
    messages, answer = (rendered, None) if as_given else take_answer(rendered)
    tools = structured(row, "tools", list)
    response_format = structured(row, "response_format", dict)
    known = read_input({"messages": messages, "tools": tools, "response_format": response_format})
    return known | {"settings": settings_of(row), "references": (answer,) if answer and answered else ()}


def stream_rows(
    data: Data,
    template: Template,
    task: Preset | None = None,
    group: str | None = None,
    encoding: str | None = None,
    header: int | None = None,
) -> Iterator[tuple[Row, Example | BadRow]]:
    rows = read_rows(data, template.columns, template.text_column(), encoding, header=header)
    return with_examples(rows, data, template, task, group)


def with_examples(
    rows: Iterable[Row], data: Data, template: Template, task: Preset | None, group: str | None
) -> Iterator[tuple[Row, Example | BadRow]]:
    ids = RowIds()
    read = partial(to_examples, template=template, task=task, group=group, folder=folder_of(data))
    wanted = filter(task.includes, rows) if task and task.id_prefix else rows
    for some in chunks(wanted, 1 if is_piped(data) else TOGETHER):
        yield from zip(some, _claimed(some, list(map(ids.of, some)), read, ids), strict=True)
    if not ids.rows:
        raise SmallfirstError(f"{describe(data)} is empty: it has no examples. Add at least one row.")


def _claimed(
    rows: list[Row], names: list[str], read: Callable[[list[Row], list[str]], list[Example]], ids: RowIds
) -> Sequence[Example | BadRow]:
    """All at once, or one by one where some are bad."""
    try:
        examples = read(rows, names)
    except SmallfirstError as error:
        if len(rows) == 1:
            return [BadRow(names[0], str(error))]
        return [_claimed([row], [id], read, ids)[0] for row, id in zip(rows, names, strict=True)]
    return [bad or example for bad, example in zip(ids.duplicates(rows, names), examples, strict=True)]


def example_or_error(row: Row, number: int, template: Template, folder: Path = Path()) -> Example | BadRow:
    """For a table that gets its answers beside it, whose own ids need not be unique."""
    try:
        return to_example(row, str(number), template, folder=folder)
    except SmallfirstError as error:
        return BadRow(str(number), str(error))


def read_examples(
    data: Data, template: Template, task: Preset, group: str | None = None, encoding: str | None = None
) -> list[Example]:
    """Every example, or the first bad row's error."""
    examples = []
    for _, example in stream_rows(data, template, task, group, encoding):
        if isinstance(example, BadRow):
            raise SmallfirstError(example.error)
        examples.append(example)
    return examples


def sample(examples: Iterable[Example], limit: int, seed: int | str) -> list[Example]:
    """A seeded sample in the file's order. A larger limit keeps all that a smaller one took."""
    chosen = heapq.nsmallest(limit, enumerate(examples), key=lambda pair: digest(seed, pair[1].id))
    return [example for _, example in sorted(chosen, key=lambda pair: pair[0])]


def pick_shots(examples: Iterable[Example], number: int, seed: int) -> tuple[Shot, ...]:
    rows = count()
    solved = (
        example
        for example, _ in zip(examples, rows, strict=False)
        if example.prompt and example.references and example.split != "test"
    )
    shots, total = sample(solved, number, f"s{seed}"), next(rows)
    if len(shots) < number or total <= number:
        raise SmallfirstError(
            f"{number} shots need as many prompts that have a reference and are not test rows, and more rows to "
            f"record. The data has {len(shots)} such prompts in {total} rows. Add rows, or lower --shots."
        )
    return tuple(Shot(prompt=item.prompt or "", answer=item.references[0]) for item in shots)


def add_shots(examples: Iterable[Example], template: Template) -> Iterator[Example]:
    """Put the shots before each prompt. A row whose answer a shot gives away is left out."""
    shown = {shot.prompt for shot in template.shots}
    for example in examples:
        if not shown:
            yield example
        elif example.prompt is None:
            raise SmallfirstError(f"Example {example.id!r} is a chat or audio, and --shots needs prompts. Drop it.")
        elif example.prompt not in shown:
            yield replace(example, prompt=template.with_shots(example.prompt))
