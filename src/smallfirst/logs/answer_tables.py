"""A table with a column of answers for each model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.output import Output
from smallfirst.core.progress import log
from smallfirst.core.timestamps import moment_of
from smallfirst.data.data_sources import Data, folder_of, read_rows
from smallfirst.data.presets import Preset
from smallfirst.data.row import Row, as_text, is_blank, plain
from smallfirst.data.row_to_example import BadRow, RowIds, to_example
from smallfirst.data.template import Template
from smallfirst.logs.import_types import Entry, Skips
from smallfirst.logs.logged_call import UNANSWERED, add_usage

TIMES = ("time", "timestamp", "created_at", "date")


def answer_columns(answer: str | Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """By model, from `[MODEL=]COLUMN`. A column alone names its model."""
    if isinstance(answer, Mapping):
        return dict(answer)
    columns: dict[str, str] = {}
    for given in [answer] if isinstance(answer, str) else answer:
        model, _, column = given.partition("=")
        if not model.strip() or given.endswith("=") or model.strip() in columns:
            raise SmallfirstError(f"Cannot use --answer {given}. Name each model once, as COLUMN or MODEL=COLUMN.")
        columns[model.strip()] = (column or model).strip()
    return columns


@dataclass
class AnswerTable:
    """With one column of answers, the columns `model`, `cost`, `input_tokens` and `output_tokens` describe them."""

    answers: dict[str, str]
    template: Template
    task: Preset
    group: str | None
    reads_costs: bool  # False where the user gave them, since a table's `cost` may be that of something else

    def _rows(self, source: Data, encoding: str | None) -> Iterator[Row]:
        read = partial(read_rows, source, encoding=encoding)
        if self.template.odd_fields:
            return read(self.template.columns, self.template.text_column())
        self.template, rows = self.template.for_data(read)
        for column in self.answers.values():
            if self._is_input(column):
                raise SmallfirstError(f"{column!r} is both an --answer and part of the input. Take it out of one.")
        return rows

    def entries(self, sources: Sequence[Data], encoding: str | None, skips: Skips) -> Iterator[Entry | BadRow]:
        ids = RowIds()
        has_costs = False
        unread_time = None
        for source in sources:
            for row in self._rows(source, encoding):
                id = ids.of(row)
                try:
                    example = to_example(row, id, self.template, self.task, self.group, folder_of(source))
                    outputs = self._outputs(row)
                except SmallfirstError as error:
                    yield BadRow(id, str(error))
                    continue
                if duplicate := ids.duplicates([row], [id])[0]:
                    yield duplicate
                    continue
                last = [*outputs.values()][-1]
                has_costs |= last.cost is not None
                if last.error:
                    skips[UNANSWERED] += 1
                    continue
                time = moment_of(row.first(*TIMES))
                if time is None and not unread_time and row.text(*TIMES):
                    unread_time = f"{row.where}: the time {row.text(*TIMES)!r:.40}"
                yield Entry(row.where, replace(example, time=time), outputs)
        if unread_time:
            log.warning(f"{unread_time} is left out, with any like it. For --since, write times as 2026-11-30 14:00.")
        if has_costs:
            log.info("The column 'cost' is taken as the cost of each answer. If it is not, give --cost MODEL=X.")

    def _is_input(self, column: str) -> bool:
        inputs = self.template.fields if self.template.text else ("prompt", "messages")
        return plain(column) in map(plain, inputs)

    def _outputs(self, row: Row) -> dict[str, Output]:
        outputs = {}
        for model, column in self.answers.items():
            cell = row.require(column, "Name the answers' column with --answer.")
            outputs[model] = Output(error=f"{model} gave no answer.") if is_blank(cell) else Output(as_text(cell))
        if len(outputs) > 1:
            return outputs
        [(model, output)] = outputs.items()
        try:
            add_usage(
                output,
                input_tokens=row.first("input_tokens", "prompt_tokens"),
                output_tokens=row.first("output_tokens", "completion_tokens"),
                cost=self._about_the_call(row, "cost") if self.reads_costs else None,
            )
        except ValueError as error:
            raise row.error(f"{error}.") from None
        logged_model = self._about_the_call(row, "model") if model == self.answers[model] else None
        return {logged_model or model: output}

    def _about_the_call(self, row: Row, column: str) -> str | None:
        is_answer = plain(column) in map(plain, self.answers.values())
        return None if is_answer or self._is_input(column) else row.text(column)
