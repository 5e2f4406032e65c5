"""Reading a recording."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.errors import unknown
from smallfirst.core.example import Example
from smallfirst.core.files import StrPath
from smallfirst.core.output_table import Outputs
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.data.failed_rows import FailedRows
from smallfirst.recording.manifest import Manifest, RecordedModel, read_manifest
from smallfirst.recording.parquet_parts import MissingPart, aligned, examples_of, read_chunks, read_parts

CHUNK = 4096  # rows
T = TypeVar("T")


class Recording(Tabular):
    """A folder of examples, outputs and qualities. `Recording(path)` opens one.

    From `record` or `import_`, `errors` counts the rows that the call went on without.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.errors = 0
        self.first_error: str | None = None
        read_manifest(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __len__(self) -> int:
        return RecordingReader(self.path).rows("examples")

    def _caption(self) -> str:
        return repr(self)

    def _tables(self) -> Tables:
        return {"rows": RecordingReader(self.path).flat_rows}

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r}, examples={len(self)}, models={self.models})"

    @property
    def models(self) -> list[str]:
        """The models' names, cheapest first."""
        return [model.name for model in read_manifest(self.path).models]


def finished_recording(path: StrPath, failures: FailedRows) -> Recording:
    """What a job gives back, with the rows that it went on without."""
    recording = Recording(path)
    recording.errors = len(failures)
    recording.first_error = failures.first
    failures.warn(recording.path)
    return recording


class RecordingReader:
    """A recording's tables as one manifest lists them."""

    def __init__(self, path: StrPath, manifest: Manifest | None = None) -> None:
        self.path = Path(path)
        self.manifest = manifest or read_manifest(self.path)

    def model(self, name: str) -> RecordedModel:
        for model in self.manifest.models:
            if model.name == name:
                return model
        raise unknown(f"model in {self.path}:", name, (model.name for model in self.manifest.models))

    def table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        return read_parts(self.path, name, self.manifest.tables.get(name, ()), columns)

    def chunks(self, name: str, columns: Sequence[str] | None = None, rows: int = CHUNK) -> Iterator[pa.Table]:
        return read_chunks(self.path, name, self.manifest.tables.get(name, ()), columns, rows)

    def rows(self, name: str) -> int:
        return sum(part.rows for part in self.manifest.tables.get(name, ()))

    def examples(self, ids: pa.ChunkedArray) -> list[Example]:
        wanted = ids.combine_chunks()
        matching = [table.filter(pc.is_in(table["id"], wanted)) for table in self.chunks("examples", rows=16 * CHUNK)]
        return list(examples_of(aligned(pa.concat_tables(matching), "id", ids)))

    def outputs(self, model: RecordedModel, examples: pa.Table) -> Outputs:
        """In the order of `examples`. The `key` column is empty where nothing is recorded."""
        return Outputs(aligned(self.table(model.outputs), "key", examples["key"]))

    def qualities(self, model: RecordedModel, examples: pa.Table) -> pa.Table:
        return aligned(self.table(model.quality), "case", examples["case"])

    def flat_rows(self) -> Iterator[dict[str, Any]]:
        """Each example, with every model's text and quality."""
        examples = self.table("examples")
        columns = {}
        for model in self.manifest.models:
            texts = aligned(self.table(model.outputs, ["key", "text"]), "key", examples["key"])["text"]
            columns[model.name] = texts.to_pylist()
            columns[f"{model.name} quality"] = self.qualities(model, examples)["quality"].to_pylist()
        for row, example in enumerate(examples_of(examples)):
            known = {"id": example.id, "input": example.as_text(), "reference": next(iter(example.references), None)}
            yield known | {name: values[row] for name, values in columns.items()}


def read_latest(path: StrPath, read: Callable[[RecordingReader], T]) -> T:
    """A gateway that is still writing may merge a part into another meanwhile. Then it is read again."""
    while True:
        reader = RecordingReader(path)
        try:
            return read(reader)
        except MissingPart:
            if RecordingReader(path).manifest == reader.manifest:
                raise
