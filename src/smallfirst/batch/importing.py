"""From a file in the exchange format to a recording."""

import graphlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa

from smallfirst.batch.batch_api import is_batch_line, joined
from smallfirst.batch.scoring import Means, score_recording
from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.hashing import digest, file_hash
from smallfirst.core.progress import progress
from smallfirst.data.examples import Ids, group_of
from smallfirst.data.failures import FILE as ERRORS
from smallfirst.data.failures import Failures, require_own_list
from smallfirst.data.row import Row, as_text, is_blank
from smallfirst.data.task import Task
from smallfirst.data.text_files import read_json, read_json_lines
from smallfirst.engines.spec import Config
from smallfirst.recording.exchange import Exchanged, parse_line
from smallfirst.recording.manifest import Manifest, Model, Scoring
from smallfirst.recording.parts import SCHEMAS, example_row, outputs_table
from smallfirst.recording.staging import building_aside
from smallfirst.recording.writer import Writer, new_model, require_input_elsewhere

CHUNK = 4096  # lines
MAX_MODELS = 256


@dataclass(frozen=True)
class Given:
    """What the user adds to the files."""

    metric: str | None
    costs: Mapping[str, float]
    group: str | None
    config: Config


def _rows(files: Sequence[Path], encoding: str | None) -> Iterator[Row]:
    rows = (
        row
        for file in files
        for row in (read_json if file.suffix.lower() == ".json" else read_json_lines)(file, encoding)
    )
    first = list(islice(rows, 1))
    return joined(chain(first, rows)) if any(map(is_batch_line, first)) else chain(first, rows)


def import_files(files: Sequence[Path], out: Path, given: Given, encoding: str | None) -> Failures:
    source = digest(*map(file_hash, files))
    paths = digest([str(file.resolve()) for file in files])

    def check(before: Manifest) -> None:
        for file in files:
            require_input_elsewhere(file, out, before)
        require_own_list(out)
        mended = before.imported_paths == paths and (out / ERRORS).exists()
        if (before.models or before.tables) and before.imported_from != source and not mended:
            raise SmallfirstError(f"{out} already holds another recording. Import to a new folder.")
        if recorded := [model.name for model in before.models if model.signature]:
            raise SmallfirstError(f"Importing again would remove the outputs of {recorded[0]}. Choose another -o.")

    with building_aside(out, check) as writer:
        job = _Import(writer, given, files[0].parent)
        job.run(files[0], _rows(files, encoding))
        writer.update(imported_from=source, imported_paths=paths)
    job.failures.write(out)
    return job.failures


class _Import:
    def __init__(self, writer: Writer, given: Given, folder: Path) -> None:
        self.writer, self.given, self.costs, self.group, self.folder = writer, given, given.costs, given.group, folder
        self.task = Task(metric=given.metric)
        self.ids, self.failures = Ids(), Failures()
        self.models: dict[str, Model] = {}
        self.orders: dict[tuple[str, ...], None] = {}
        self.examples: list[dict[str, Any]] = []
        self.outputs: dict[str, list[tuple[dict[str, Any], Exchanged]]] = defaultdict(list)
        self.scoring: Scoring | None = None
        self.any_quality = self.any_reference = self.unscored = False
        self.unreferenced: SmallfirstError | None = None

    def run(self, file: Path, rows: Iterator[Row]) -> None:
        metric = self.given.metric
        with progress("Importing", None, quiet=True) as advance:
            for row in rows:
                id = self.ids.of(row)
                try:
                    self._add(row, id)
                    self.failures.any_good = True
                except SmallfirstError as error:
                    self.failures.add(id, str(error))
                if len(self.examples) == CHUNK:
                    advance(CHUNK)
                    self._flush()
        self._flush()
        self.failures.require_a_good_row()
        if not self.models:
            raise SmallfirstError(f"{file} is empty: it has no outputs. Add at least one line.")
        for name in self.costs:
            if name not in self.models:
                raise unknown("model in --cost:", name, self.models)
        scoring = self.scoring or Scoring()
        # What an export left unscored had no reference. Scoring it now could only mix in another measure.
        exported = bool(scoring.metric and self.any_quality)
        if exported and metric not in (None, scoring.metric):
            raise SmallfirstError(f"The qualities in {file} are by {scoring.metric}, not {metric}. Drop --metric.")
        if self.unreferenced and self.any_quality and not self.any_reference and not exported:
            raise self.unreferenced
        self.writer.update(models=tuple(self.models[name] for name in self._order()), scoring=scoring)
        for name in self.writer.manifest.tables:
            self.writer.merge(name)
        if self.unscored and (not exported or (metric and self.any_reference)):
            score_recording(self.writer, metric, Means(config=self.given.config), imported=True)

    def _add(self, row: Row, id: str) -> None:
        group = None if row.problem else group_of(row, self.group) if self.group else _text(row, "group")
        example, outputs = parse_line(row, id, group, self.folder, self.task)
        input_hash = _text(row, "input_hash")
        if input_hash and not re.fullmatch("[0-9a-f]{32}", input_hash):
            raise row.error("'input_hash' is not 32 hex digits. Remove it.")
        if len(self.models.keys() | outputs) > MAX_MODELS:
            raise row.error(f"the file names over {MAX_MODELS} models. The keys of 'outputs' are models' names.")
        for name, output in outputs.items():
            if output.quality is None and output.text is None and not output.error and not output.tool_calls:
                raise row.error(f"the output of {name} has neither a 'text' nor a 'quality'. Give one of them.")
        self.ids.claim(row, id)
        # Each line has outputs of its own, even where two have one input.
        stored = example_row(example, key=f"id:{id}", input_hash=input_hash)
        self.examples.append(stored)
        self.scoring = self.scoring or Scoring(metric=_text(row, "metric"), agreement_with=_text(row, "agreement_with"))
        self.any_reference |= bool(example.references)
        self.orders[tuple(outputs)] = None
        for name, output in outputs.items():
            self._add_output(row, stored, name, output)

    def _add_output(self, row: Row, example: dict[str, Any], name: str, output: Exchanged) -> None:
        if name not in self.models:
            spec = self.given.config.get(name)
            self.models[name] = new_model(name, len(self.models), prices=spec.prices if spec else None)
        if output.cost is None:
            output.cost = self.costs.get(name)
        if output.quality is not None:
            self.any_quality = True
        elif not output.error:
            self.unscored = True
            if not example["references"] and not self.unreferenced:
                self.unreferenced = row.error(
                    f"the output of {name} has no 'quality' though others do, and there are no 'references' to score "
                    "it against. Give one of them."
                )
        self.outputs[name].append((example, output))

    def _flush(self) -> None:
        self.writer.append("examples", pa.Table.from_pylist(self.examples, schema=SCHEMAS["examples"]))
        for name, pairs in self.outputs.items():
            model = self.models[name]
            keys, outputs = [example["key"] for example, _ in pairs], [given.output() for _, given in pairs]
            self.writer.append(model.outputs, outputs_table(keys, outputs))
            scored = [
                {
                    "case": example["case"],
                    "quality": out.quality,
                    "value": out.quality if out.value is None else out.value,
                    "weight": out.weight,
                }
                for example, out in pairs
                if out.quality is not None
            ]
            self.writer.append(model.quality, pa.Table.from_pylist(scored, schema=SCHEMAS["quality"]))
        self.examples.clear()
        self.outputs.clear()

    def _order(self) -> list[str]:
        """The order that the lines agree on, though some lack a model. Where they disagree, the first line's."""
        sorter = graphlib.TopologicalSorter[str](dict.fromkeys(self.models, ()))
        for order in self.orders:
            for cheaper, dearer in pairwise(order):
                sorter.add(dearer, cheaper)
        try:
            return list(sorter.static_order())
        except graphlib.CycleError:
            return list(self.models)


def _text(row: Row, name: str) -> str | None:
    return None if is_blank(row.fields.get(name)) else as_text(row.fields[name])
