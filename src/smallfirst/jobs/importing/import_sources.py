"""What kind of files `import` was given, and the entries in them."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.output import Output
from smallfirst.core.prices import output_costs
from smallfirst.core.temp_storage import chunks
from smallfirst.data.data_sources import item_row
from smallfirst.data.failed_rows import FailedRows
from smallfirst.data.presets import Preset
from smallfirst.data.row import Row, as_text, is_blank, listed
from smallfirst.data.row_to_example import BadRow, RowIds, group_of
from smallfirst.data.template import Template
from smallfirst.jobs.importing.openai_batch import is_batch_line, joined
from smallfirst.logs.answer_tables import AnswerTable
from smallfirst.logs.call_selection import CallSelector, since
from smallfirst.logs.calls_to_entries import log_entries
from smallfirst.logs.import_types import CallFilter, Entry, Scores, Skips
from smallfirst.logs.log_files import read_records
from smallfirst.logs.log_registry import is_log
from smallfirst.logs.logged_models import common_name
from smallfirst.models.model_config import Config
from smallfirst.recording.exchange_reader import parse_line
from smallfirst.recording.manifest import SCORING_VERSION, Scoring
from smallfirst.task.answer_fields import FieldRules

Source = Path | list[Mapping[str, Any]]  # a file, or rows from Python
Read = Entry | BadRow

SNIFFED = 100  # records of each file
TOGETHER = 64  # rows whose ids are looked up at once
SHOWN_EVERY = 1024
UNNAMED = "assistant"  # the model of a log that names none


@dataclass(frozen=True)
class ImportOptions:
    """What the user adds to the files."""

    metric: str | None = None
    fields: FieldRules = field(default_factory=dict)
    costs: Mapping[str, float] = field(default_factory=dict)
    config: Config = field(default_factory=dict)
    group: str | None = None
    encoding: str | None = None
    answers: dict[str, str] = field(default_factory=dict)
    template: Template = field(default_factory=Template)
    reference: str | None = None
    choice: CallFilter = field(default_factory=CallFilter)

    @property
    def known_models(self) -> list[str]:
        return [*self.config, *self.costs]

    def cost_of(self, logged_name: str, output: Output) -> float | None:
        if output.cost is not None:
            return output.cost
        name = common_name([logged_name], self.known_models)
        if name in self.costs:
            return self.costs[name]
        prices = self.config[name].prices if name in self.config else None
        cost = float(output_costs([output], "money", prices)[0]) if prices else math.nan
        return None if math.isnan(cost) else cost


class ImportSources:
    """The attributes are known once `entries` has been read."""

    def __init__(self, sources: Sequence[Source], options: ImportOptions) -> None:
        self._sources = sources
        self._options = options
        self._task = Preset(metric=options.metric, reference=options.reference)
        self.name = str(sources[0]) if isinstance(sources[0], Path) else "The data"
        self._folder = sources[0].parent if isinstance(sources[0], Path) else Path()
        self.skips = Skips()
        self.scoring: Scoring | None = None
        self.is_log = bool(options.answers)
        self.is_batch = False
        self._table: AnswerTable | None = None

    @property
    def template(self) -> Template:
        return (self._table or self._options).template

    def entries(self, failures: FailedRows, advance: Callable[[int], None]) -> Iterable[Entry]:
        """Rows that cannot be read go to `failures`."""
        options = self._options
        entries, by_task, one_model = self._read()
        if options.choice.model and not one_model:
            raise SmallfirstError("-m picks among the models of a log, and these rows hold each one's answer. Drop it.")
        readable = _readable(entries, failures, advance)
        if not by_task and not one_model and options.choice == CallFilter():
            return readable
        recent = since(readable, options.choice.since, self.skips)
        if not by_task and not one_model and not options.choice.tasks:
            return recent
        return CallSelector(options.choice, options.cost_of, options.known_models, by_task).of(recent, one_model)

    def calls(self, failures: FailedRows, advance: Callable[[int], None]) -> Iterable[Entry]:
        """Those of every task and model."""
        return since(_readable(self._read()[0], failures, advance), self._options.choice.since, self.skips)

    def _read(self) -> tuple[Iterator[Read], bool, bool]:
        """The entries, whether to tell their tasks apart, and whether each has one output, of whichever model."""
        options = self._options
        if options.answers:
            self._table = AnswerTable(options.answers, options.template, self._task, options.group, not options.costs)
            entries = self._table.entries(self._sources, options.encoding, self.skips)
            return entries, not options.template.text, len(options.answers) == 1
        if options.template.text:
            raise SmallfirstError("--template is for a table. Name its column of answers with --answer.")
        first = self._first_records()
        if any(map(is_batch_line, first)):
            self.is_log = self.is_batch = True
            return self._parsed(joined(self._records(), options.known_models)), bool(options.choice.tasks), False
        if any(row.has("outputs") for row in first) or not first:
            return self._parsed(self._records()), bool(options.choice.tasks), False
        if not any(map(is_log, first)):
            raise first[0].error(
                f"there is no column 'outputs', and this is no known log. {listed(first[0].fields)} "
                "For a table, name the answers' column with --answer."
            )
        self.is_log = True
        priced = [*options.costs] or [*options.config]
        unnamed = options.choice.model or (priced[0] if len(priced) == 1 else UNNAMED)
        entries = log_entries(self._records(), self._task, options.group, unnamed, self.skips)
        return entries, True, True

    def _records_of(self, source: Source) -> Iterator[Row]:
        if isinstance(source, Path):
            return read_records(source, self._options.encoding)
        return (item_row(f"item {number}", item, "prompt") for number, item in enumerate(source, 1))

    def _records(self) -> Iterator[Row]:
        return (row for source in self._sources for row in self._records_of(source))

    def _first_records(self) -> list[Row]:
        first: list[Row] = []
        for source in self._sources[:SNIFFED]:
            with closing(row for row in self._records_of(source)) as rows:
                first += islice((row for row in islice(rows, SNIFFED) if not row.problem), SNIFFED // 10)
        return first

    def _parsed(self, rows: Iterable[Row]) -> Iterator[Read]:
        ids = RowIds()
        for some in chunks(rows, TOGETHER):
            read = [self._entry_or_error(row, ids.of(row)) for row in some]
            sound = [(row, one.example.id) for row, one in zip(some, read, strict=True) if isinstance(one, Entry)]
            duplicates = iter(ids.duplicates([row for row, _ in sound], [id for _, id in sound]))
            yield from (one if isinstance(one, BadRow) else next(duplicates) or one for one in read)

    def _entry_or_error(self, row: Row, id: str) -> Read:
        try:
            entry = self._entry(row, id)
        except SmallfirstError as error:
            return BadRow(id, str(error))
        self.scoring = self.scoring or Scoring(
            metric=_text(row, "metric"), agreement_with=_text(row, "agreement_with"), version=SCORING_VERSION
        )
        return entry

    def _entry(self, row: Row, id: str) -> Entry:
        column = self._options.group
        group = None if row.problem else group_of(row, column) if column else _text(row, "group")
        example, exchanged = parse_line(row, id, group, self._folder, self._task)
        input_hash = _text(row, "input_hash")
        if input_hash and not re.fullmatch("[0-9a-f]{32}", input_hash):
            raise row.error("'input_hash' is not 32 hex digits. Remove it.")
        scores = {}
        outputs = {}
        for name, given in exchanged.items():
            output = outputs[name] = given.output()
            if given.quality is not None:
                scores[name] = Scores(
                    given.quality, given.quality if given.value is None else given.value, given.weight
                )
            elif output.text is None and not output.error and not output.tool_calls:
                raise row.error(f"the output of {name} has neither a 'text' nor a 'quality'. Give one of them.")
        return Entry(row.where, example, outputs, scores, input_hash)


def _readable(entries: Iterable[Read], failures: FailedRows, advance: Callable[[int], None]) -> Iterator[Entry]:
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, BadRow):
            failures.add(entry.id, entry.error)
        else:
            failures.any_good = True
            yield entry
        if number % SHOWN_EVERY == 0:
            advance(SHOWN_EVERY)


def _text(row: Row, name: str) -> str | None:
    return None if name not in row.fields or is_blank(row.fields[name]) else as_text(row.fields[name])
