"""Reading all of `record`'s data before any model runs, without holding it in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.hashing import digest
from smallfirst.core.progress import log
from smallfirst.core.temp_storage import Spool, chunks
from smallfirst.data.audio_segments import segments_of
from smallfirst.data.data_sources import Data, describe, read_rows
from smallfirst.data.failed_rows import FailedRows
from smallfirst.data.presets import Preset
from smallfirst.data.row_to_example import TOGETHER, BadRow, add_shots, pick_shots, sample, with_examples
from smallfirst.data.template import Template


class RecordInputs:
    """The examples to record, with the template that rendered them."""

    def __init__(
        self,
        data: Data,
        task: Preset,
        group: str | None,
        encoding: str | None,
        limit: int | None,
        failures: FailedRows,
        segment: bool = False,
    ) -> None:
        template = Template(text=task.template, cut_last_word=task.cut_last_word)
        self.template, rows = template.for_data(partial(read_rows, data, encoding=encoding, limit=limit))
        self._spool = Spool[Example]()
        self._sample: list[Example] = []
        self.has_references = False
        audio = True
        chat = None
        examples = map(itemgetter(1), with_examples(rows, data, self.template, task, group))
        for some in chunks(_readable(_segments(examples) if segment else examples, failures), TOGETHER):
            self._spool.extend(some)
            self.has_references = self.has_references or any(example.references for example in some)
            audio = audio and all(example.audio for example in some)
            chat = chat or next((example for example in some if not example.prompt), None)
        failures.require_a_good_row()
        if not len(self._spool):
            raise SmallfirstError(f"There is no speech in {describe(data)}, so there is nothing to record.")
        self.template = self.template.model_copy(update={"audio": audio, "segment": segment or None})
        self._not_prompts = [chat] if chat else []

    def choose(self, shots: int, recorded: Template, limit: int | None, seed: int) -> None:
        if shots:
            # The shots already recorded are kept, so that the data may grow.
            chosen = recorded.shots if len(recorded.shots) == shots else pick_shots(self._spool, shots, seed)
            self.template = self.template.model_copy(update={"shots": chosen})
            list(add_shots(self._not_prompts, self.template))
        if limit and limit < len(self._spool):
            self._sample = sample(self, limit, seed)

    def __iter__(self) -> Iterator[Example]:
        return iter(self._sample or add_shots(self._spool, self.template))


def _readable(rows: Iterable[Example | BadRow], failures: FailedRows) -> Iterator[Example]:
    for row in rows:
        if isinstance(row, BadRow):
            failures.add(row.id, row.error)
        else:
            failures.any_good = True
            yield row


def _segments(files: Iterable[Example | BadRow]) -> Iterator[Example | BadRow]:
    """One file's segments are alike, so they stay on one side of every cut."""
    warned = False
    for file in files:
        if isinstance(file, BadRow):
            yield file
            continue
        if file.references and not warned:
            warned = True
            log.warning("A file's reference cannot be shared out among its segments, so references are left out.")
        try:
            segments = segments_of(file)
        except SmallfirstError as error:
            yield BadRow(file.id, str(error))
            continue
        for span, example in segments:
            id = f"{file.id}{span}"
            columns = {**(file.columns or {}), "segment": digest(id)[:16]}
            yield replace(example, id=id, group=file.group or file.id, references=(), columns=columns)
