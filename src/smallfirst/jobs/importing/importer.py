"""From outputs that the user already has to a recording."""

import graphlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import pyarrow as pa

from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.formatting import count
from smallfirst.core.hashing import digest, file_hash
from smallfirst.core.progress import log, progress
from smallfirst.data.failed_rows import FILE as ERRORS
from smallfirst.data.failed_rows import FailedRows, require_own_list
from smallfirst.jobs.importing.import_sources import ImportOptions, ImportSources, Source
from smallfirst.jobs.record.quality_scoring import MetricContext, score_recording
from smallfirst.logs.import_types import Entry
from smallfirst.logs.logged_models import undated
from smallfirst.models.list_prices import list_prices_of
from smallfirst.recording.manifest import Manifest, RecordedModel, Scoring
from smallfirst.recording.parquet_parts import SCHEMAS, examples_table, outputs_table
from smallfirst.recording.writer import RecordingWriter, building_aside, new_model, require_input_elsewhere

CHUNK = 4096  # rows
CHUNK_CHARACTERS = 2**25  # so that long chats do not fill the memory
MAX_MODELS = 256


def import_sources(sources: Sequence[Source], out: Path, options: ImportOptions) -> FailedRows:
    files = [source for source in sources if isinstance(source, Path)]
    content = digest(*(file_hash(source) if isinstance(source, Path) else ascii(source) for source in sources))
    paths = digest([str(file.resolve()) for file in files]) if files else None

    def check(before: Manifest) -> None:
        for file in files:
            require_input_elsewhere(file, out, before)
        require_own_list(out)
        mended = paths and before.imported_paths == paths and (out / ERRORS).exists()
        if (before.models or before.tables) and before.imported_from != content and not mended:
            raise SmallfirstError(f"{out} already holds another recording. Import to a new folder.")
        if recorded := [model.name for model in before.models if model.signature]:
            raise SmallfirstError(f"Importing again would remove the outputs of {recorded[0]}. Choose another -o.")

    with building_aside(out, check) as writer:
        read = ImportSources(sources, options)
        importer = Importer(writer, read, options)
        with progress("Importing", None, quiet=True) as advance:
            importer.add(read.entries(importer.failures, advance))
        importer.finish()
        writer.update(imported_from=content, imported_paths=paths)
    importer.failures.write(out)
    return importer.failures


class Importer:
    def __init__(self, writer: RecordingWriter, sources: ImportSources, options: ImportOptions) -> None:
        self.writer = writer
        self.sources = sources
        self.options = options
        self.failures = FailedRows()
        self.models: dict[str, RecordedModel] = {}
        self.orders: dict[tuple[str, ...], None] = {}
        self.entries: list[Entry] = []
        self.characters = 0
        self.unpriced = Counter[str]()
        self.uncounted: set[str] = set()  # models with an unpriced output whose tokens are unknown
        self.any_quality = False
        self.any_reference = False
        self.any_unscored = False
        self.all_audio = True
        self.unreferenced: str | None = None

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if self._takes(entry):
                self._add(entry)
                if len(self.entries) == CHUNK or self.characters > CHUNK_CHARACTERS:
                    self._flush()
        self._flush()

    def finish(self) -> None:
        self._require_outputs()
        self._check_costs()
        self._score()

    def _takes(self, entry: Entry) -> bool:
        if len(self.models.keys() | entry.outputs) <= MAX_MODELS:
            return True
        problem = f"the file names over {MAX_MODELS} models. The keys of 'outputs' are models' names."
        self.failures.add(entry.example.id, f"{entry.where}: {problem}")
        return False

    def _require_outputs(self) -> None:
        skips = self.sources.skips
        if not self.models and skips:
            unread = f" Another could not be read: {self.failures.first}" if self.failures.first else ""
            raise SmallfirstError(f"{self.sources.name} has no call to import. It has {skips}.{unread}")
        if not self.models:
            empty = f"{self.sources.name} is empty: it has no outputs. Add at least one line, or a batch's results."
            raise SmallfirstError(self.failures.first or empty)
        if skips:
            log.warning(f"Skipped {skips}.")

    def _check_costs(self) -> None:
        # A log's other models may be priced too, for the list of tasks.
        all_priced = self.sources.is_log and set(map(undated, self.models)) <= set(map(undated, self.options.costs))
        for name in self.options.costs:
            if name not in self.models and not all_priced:
                raise unknown("model in --cost:", name, self.models)
        for name, outputs in (+self.unpriced).items() if self.sources.is_log else ():
            # A batch is billed below the list.
            if name not in self.uncounted and not self.sources.is_batch and (prices := list_prices_of(name)):
                self.models[name] = self.models[name].model_copy(update={"prices": prices})
                continue
            log.warning(
                f"{name} has no cost for {count(outputs, 'answer')}, so a saving cannot be given in money. Import "
                f"again with --cost {name}=X, or, where tokens were logged, with its prices in -c models.toml."
            )

    def _score(self) -> None:
        options = self.options
        metric = options.metric
        scoring = self.sources.scoring or Scoring()
        # What an export left unscored had no reference. Scoring it now could only mix in another measure.
        exported = bool(scoring.metric and self.any_quality)
        if exported and metric not in (None, scoring.metric):
            raise SmallfirstError(
                f"The qualities in {self.sources.name} are by {scoring.metric}, not {metric}. Drop --metric."
            )
        if self.unreferenced and self.any_quality and not self.any_reference and not exported:
            raise SmallfirstError(self.unreferenced)
        template = self.sources.template.model_copy(update={"audio": self.all_audio and bool(options.answers)})
        self.writer.update(
            models=tuple(self.models[name] for name in self._order()), scoring=scoring, template=template
        )
        for name in self.writer.manifest.tables:
            self.writer.merge(name)
        if options.fields or (self.any_unscored and (not exported or (metric and self.any_reference))):
            means = MetricContext(config=options.config, fields=options.fields)
            score_recording(self.writer, metric, means, imported=True)

    def _add(self, entry: Entry) -> None:
        example = entry.example
        self.entries.append(entry)
        self.characters += len(example.prompt or "") if example.is_bare else len(str(example.stored_input()))
        self.any_reference |= bool(example.references)
        self.all_audio &= bool(example.audio)
        self.orders[tuple(entry.outputs)] = None
        for name, output in entry.outputs.items():
            if name not in self.models:
                spec = self.options.config.get(name)
                self.models[name] = new_model(name, len(self.models), prices=spec.prices if spec else None)
            if output.cost is None:
                output.cost = self.options.costs.get(name)
            if self.sources.is_log and not output.error and self.options.cost_of(name, output) is None:
                self.unpriced[name] += 1
                self.uncounted |= {name} if None in (output.input_tokens, output.output_tokens) else set()
            self.characters += len(output.text or "")
            if name in entry.scores:
                self.any_quality = True
            elif not output.error:
                self.any_unscored = True
                if not example.references and not self.unreferenced:
                    self.unreferenced = (
                        f"{entry.where}: the output of {name} has no 'quality' though others do, and there are no "
                        "'references' to score it against. Give one of them."
                    )

    def _flush(self) -> None:
        entries = self.entries
        # Each draw has outputs of its own, even where two have one input.
        keys = [f"id:{entry.example.id}" for entry in entries]
        hashes = [entry.input_hash or entry.example.input_hash for entry in entries]
        tables = {"examples": examples_table([entry.example for entry in entries], keys, hashes)}
        cases = tables["examples"]["case"].to_pylist()
        for name, model in self.models.items():
            if rows := [row for row, entry in enumerate(entries) if name in entry.outputs]:
                outputs = [entries[row].outputs[name] for row in rows]
                tables[model.outputs] = outputs_table([keys[row] for row in rows], outputs)
            if scored := [(cases[row], *entries[row].scores[name]) for row in rows if name in entries[row].scores]:
                tables[model.quality] = pa.table([*map(list, zip(*scored, strict=True))], schema=SCHEMAS["quality"])
        self.writer.append_all(tables)
        self.entries = []
        self.characters = 0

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
