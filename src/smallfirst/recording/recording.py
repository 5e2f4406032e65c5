"""Reading a recording."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from smallfirst.core.errors import unknown
from smallfirst.core.example import Example
from smallfirst.core.files import StrPath
from smallfirst.core.outputs import Outputs
from smallfirst.recording.manifest import Manifest, Model, read_manifest
from smallfirst.recording.tables import aligned, examples_of, read_parts


class Recording:
    """A folder of examples, outputs and qualities. `Recording(path)` opens one."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        read_manifest(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __len__(self) -> int:
        return sum(part.rows for part in read_manifest(self.path).tables.get("examples", ()))

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r}, examples={len(self)}, models={self.models})"

    @property
    def models(self) -> list[str]:
        """The models' names, cheapest first."""
        return [model.name for model in read_manifest(self.path).models]


class Reader:
    """A recording's tables as one manifest lists them."""

    def __init__(self, path: StrPath, manifest: Manifest | None = None) -> None:
        self.path = Path(path)
        self.manifest = manifest or read_manifest(self.path)

    def model(self, name: str) -> Model:
        for model in self.manifest.models:
            if model.name == name:
                return model
        raise unknown(f"model in {self.path}:", name, (model.name for model in self.manifest.models))

    def table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        return read_parts(self.path, name, self.manifest.tables.get(name, ()), columns)

    def examples(self, ids: pa.ChunkedArray) -> list[Example]:
        return list(examples_of(aligned(self.table("examples"), "id", ids)))

    def outputs(self, model: Model, examples: pa.Table) -> Outputs:
        """In the order of `examples`. The `key` column is empty where nothing is recorded."""
        return Outputs(aligned(self.table(model.outputs), "key", examples["key"]))

    def qualities(self, model: Model, examples: pa.Table) -> pa.Table:
        return aligned(self.table(model.quality), "case", examples["case"])
