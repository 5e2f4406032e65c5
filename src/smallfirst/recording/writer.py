"""Writing a recording so that a kill at any moment leaves a whole one.

A part counts only once the manifest lists it, and the manifest is replaced in one step.
"""

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import PARTIAL, StrPath, only_writer, replacing, require_own_folder, write_json
from smallfirst.data.failed_rows import FILE as ERRORS
from smallfirst.recording.manifest import MANIFEST, VERSION, Manifest, ParquetPart, RecordedModel, read_manifest
from smallfirst.recording.parquet_parts import read_chunks, schema_of
from smallfirst.recording.reader import RecordingReader

LOCK = ".lock"
ROW_GROUP = 4096
TIERS = (4096, 16_000)  # rows; parts are joined in steps, so that they stay few and no row is copied often
MERGE_AT = 32  # small parts
STAGING = ".smallfirst-staging"


class RecordingWriter(RecordingReader):
    def update(self, **fields: Any) -> None:
        """Change the manifest, then remove the parts that it no longer lists."""
        before, after = self.manifest, self.manifest.model_copy(update=fields | {"format_version": VERSION})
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

    def without_qualities(self) -> dict[str, tuple[ParquetPart, ...]]:
        return {name: parts for name, parts in self.manifest.tables.items() if not name.startswith("quality/")}

    def _put(self, changes: Mapping[str, tuple[tuple[ParquetPart, ...], Iterable[pa.Table]]], **fields: Any) -> None:
        """For each table: the parts that it keeps, and the rows of a new one."""
        number = self._free_number(changes)
        file = _part_name(number)
        tables = dict(self.manifest.tables)
        for name, (kept, added) in changes.items():
            tables[name] = (*kept, ParquetPart(file=file, rows=_write_part(self.path / name / file, name, added)))
        self.update(tables=tables, parts_written=number + 1, **fields)

    def _free_number(self, tables: Collection[str]) -> int:
        """The next number under which none of these tables has someone else's file."""
        number = self.manifest.parts_written
        while any(_is_foreign(self.path / name / _part_name(number), name) for name in tables):
            number += 1
        return number

    def adopt(self, source: RecordingReader) -> None:
        """Move another recording's parts here, and become that recording in one step. Other files stay."""
        tables = {}
        for name, parts in source.manifest.tables.items():
            (self.path / name).mkdir(parents=True, exist_ok=True)
            moved = []
            for part in parts:
                number = self._free_number([name])
                self.update(parts_written=number + 1)  # first, so that a part which a kill leaves is known as ours
                (source.path / name / part.file).replace(self.path / name / _part_name(number))
                moved.append(ParquetPart(file=_part_name(number), rows=part.rows))
            tables[name] = tuple(moved)
        self.update(**dict(source.manifest) | {"tables": tables, "parts_written": self.manifest.parts_written})
        self.remove_strays()

    def remove_strays(self) -> None:
        """What a killed writer left behind would show as extra rows to pandas or DuckDB."""
        manifest = self.manifest
        listed = _files(self.path, manifest)
        of_models = [name for model in manifest.models for name in (model.outputs, model.quality, model.uncertainty)]
        for name in ("examples", *of_models):
            for partial in (self.path / name).glob(f".part-*{PARTIAL}"):
                partial.unlink()
            for path in set((self.path / name).glob("part-*.parquet")) - listed:
                numbered = re.fullmatch(r"part-(\d{6,})\.parquet", path.name)
                if numbered and int(numbered[1]) <= manifest.parts_written and not _is_foreign(path, name):
                    path.unlink()


def _part_name(number: int) -> str:
    return f"part-{number:06d}.parquet"


def _is_foreign(path: Path, table: str) -> bool:
    """A part of ours is whole, since it is put in place in one step, and it has its table's columns."""
    if path.is_symlink() or not path.exists():
        return path.is_symlink()
    try:
        columns = pq.read_schema(path).names
    except (pa.ArrowException, OSError):
        return True
    expected = schema_of(table).names
    return columns[:2] != expected[:2] or not set(columns) <= set(expected)


def _write_part(path: Path, name: str, tables: Iterable[pa.Table]) -> int:
    rows, held = 0, [schema_of(name).empty_table()]
    with (
        replacing(path) as file,
        # Dictionaries take longer to build than all the rest, and zstd finds the same repeats.
        pq.ParquetWriter(
            file, schema_of(name), compression="zstd", use_dictionary=False, write_page_checksum=True
        ) as writer,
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


def new_model(name: str, number: int, **fields: Any) -> RecordedModel:
    return RecordedModel(
        name=name, folder=f"{number}-{re.sub(r'[^A-Za-z0-9.]+', '-', name)[-60:].strip('-.')}", **fields
    )


def existing_manifest(path: StrPath) -> Manifest | None:
    """The manifest at `path`, or None where a new recording may go."""
    require_own_folder(Path(path), MANIFEST, "recording")
    return read_manifest(Path(path)) if (Path(path) / MANIFEST).exists() else None


@contextmanager
def writing(path: StrPath) -> Iterator[RecordingWriter]:
    """Open or start a recording as its only writer."""
    folder = Path(path)
    existing_manifest(folder)
    with only_writer(folder / LOCK, folder):
        writer = RecordingWriter(folder, existing_manifest(folder) or Manifest())
        writer.update()
        writer.remove_strays()
        yield writer


def require_input_elsewhere(data: object, folder: Path, manifest: Manifest) -> None:
    """A command replaces the recording's own files as it goes, so none of them can be its input."""
    if not isinstance(data, str | os.PathLike) or not Path(data).is_file():
        return
    for path in (folder / MANIFEST, folder / ERRORS, *_files(folder, manifest)):
        if path.is_file() and path.samefile(data):
            raise SmallfirstError(f"{data} is one of the files of {folder}, and would be lost. Choose another -o.")


@contextmanager
def building_aside(folder: Path, check: Callable[[Manifest], None]) -> Iterator[RecordingWriter]:
    """What is written takes the place of the recording in `folder`, unless `check` refuses that one.

    Only parts move. The folder itself stays, with whatever else it holds, such as .git.
    """
    check(existing_manifest(folder) or Manifest())
    created = [path for path in (folder / LOCK, folder) if not path.exists()]
    staging = folder / STAGING
    with only_writer(folder / LOCK, folder):
        try:
            before = existing_manifest(folder) or Manifest()
            check(before)  # another writer may have come and gone
            shutil.rmtree(staging, ignore_errors=True)
            with writing(staging) as staged:
                yield staged
            writer = RecordingWriter(folder, before)
            writer.update()
            writer.adopt(staged)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            for path in () if (folder / MANIFEST).exists() else created:
                with suppress(OSError):
                    path.rmdir() if path == folder else path.unlink()
