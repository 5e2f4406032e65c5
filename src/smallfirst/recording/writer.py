"""Writing a recording so that a kill at any moment leaves a whole one.

A part counts only once the manifest lists it, and the manifest is replaced in one step.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from smallfirst.core.files import StrPath, only_writer, replacing, require_own_folder, write_json
from smallfirst.recording.manifest import MANIFEST, Manifest, Model, Part, read_manifest
from smallfirst.recording.parts import SCHEMAS, read_chunks, schema_of
from smallfirst.recording.recording import Reader

ROW_GROUP = 4096
TIERS = (4096, 131_072)  # rows; parts are joined in steps, so that they stay few and no row is copied often
MERGE_AT = 32  # small parts


class Writer(Reader):
    def update(self, **fields: Any) -> None:
        """Change the manifest, then remove the parts that it no longer lists."""
        before, after = self.manifest, self.manifest.model_copy(update=fields)
        write_json(self.path / MANIFEST, after)
        self.manifest = after
        for path in _files(self.path, before) - _files(self.path, after):
            path.unlink(missing_ok=True)

    def append(self, name: str, table: pa.Table) -> None:
        self.append_all({name: table})

    def append_all(self, tables: Mapping[str, pa.Table], **fields: Any) -> None:
        """Add to several tables, and change the manifest's `fields`, in one step."""
        if added := {name: table for name, table in tables.items() if table.num_rows}:
            self._put({name: (self.manifest.tables.get(name, ()), [table]) for name, table in added.items()}, **fields)
            for name in added:
                self.merge(name, MERGE_AT, TIERS[0])
                if self.manifest.tables[name][-1].rows >= TIERS[0]:
                    self.merge(name, MERGE_AT, TIERS[1])

    def replace(self, name: str, tables: Iterable[pa.Table]) -> None:
        self._put({name: ((), tables)})

    def merge(self, name: str, at_least: int = 2, small: int = TIERS[0]) -> None:
        """Join the parts at a table's end that have under `small` rows."""
        parts = self.manifest.tables.get(name, ())
        keep = next((index for index in range(len(parts), 0, -1) if parts[index - 1].rows >= small), 0)
        if len(parts) - keep >= at_least:
            self._put({name: (parts[:keep], read_chunks(self.path, name, parts[keep:], None, ROW_GROUP))})

    def without_qualities(self) -> dict[str, tuple[Part, ...]]:
        return {name: parts for name, parts in self.manifest.tables.items() if not name.startswith("quality/")}

    def _put(self, changes: Mapping[str, tuple[tuple[Part, ...], Iterable[pa.Table]]], **fields: Any) -> None:
        """For each table: the parts that it keeps, and the rows of a new one."""
        number, tables = self.manifest.parts_written, dict(self.manifest.tables)
        for name, (kept, added) in changes.items():
            file = f"part-{number:06d}.parquet"
            tables[name] = (*kept, Part(file=file, rows=_write_part(self.path / name / file, name, added)))
        self.update(tables=tables, parts_written=number + 1, **fields)


def _write_part(path: Path, name: str, tables: Iterable[pa.Table]) -> int:
    rows, held = 0, [schema_of(name).empty_table()]
    with (
        replacing(path) as file,
        pq.ParquetWriter(file, schema_of(name), compression="zstd", write_page_checksum=True) as writer,
    ):
        for table in tables:
            rows += len(table)
            held.append(table)
            if sum(map(len, held)) >= ROW_GROUP:
                writer.write_table(pa.concat_tables(held))
                del held[1:]
        if len(held) > 1:
            writer.write_table(pa.concat_tables(held))
    return rows


def _files(folder: Path, manifest: Manifest) -> set[Path]:
    return {folder / name / part.file for name, parts in manifest.tables.items() for part in parts}


def new_model(name: str, number: int, **fields: Any) -> Model:
    return Model(name=name, folder=f"{number}-{re.sub(r'[^A-Za-z0-9.]+', '-', name)[-60:].strip('-.')}", **fields)


def existing_manifest(path: StrPath) -> Manifest | None:
    """The manifest at `path`, or None where a new recording may go."""
    require_own_folder(Path(path), MANIFEST, "recording")
    return read_manifest(Path(path)) if (Path(path) / MANIFEST).exists() else None


@contextmanager
def writing(path: StrPath) -> Iterator[Writer]:
    """Open or start a recording as its only writer."""
    folder = Path(path)
    existing_manifest(folder)
    with only_writer(folder / ".lock", folder):
        writer = Writer(folder, existing_manifest(folder) or Manifest())
        writer.update()
        # What a killed writer left behind would show as extra rows to pandas or DuckDB.
        listed = _files(folder, writer.manifest)
        for stray in (file for table in SCHEMAS for file in (folder / table).rglob("*part-*.parquet*")):
            if stray not in listed:
                stray.unlink()
        yield writer
