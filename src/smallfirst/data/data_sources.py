"""From whatever a user gives as DATA to rows."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from smallfirst.core.dataframes import items_of
from smallfirst.core.errors import SmallfirstError, first_line, require_positive
from smallfirst.core.files import StrPath
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.progress import log
from smallfirst.data import audio, json_files, text_files
from smallfirst.data.csv_files import read_delimited
from smallfirst.data.row import Row, Wanted
from smallfirst.data.xlsx_files import read_xlsx

PIPE = "-"
MAX_STREAMED_ROWS = 100_000  # of each split of a hub data set, for a sample

Item = StrPath | Mapping[str, Any] | list[dict[str, Any]]  # a prompt or an audio file, a row, or a chat
Data = StrPath | Iterable[Item]


def describe(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "The data"


def is_piped(data: Data) -> bool:
    return isinstance(data, str | os.PathLike) and os.fspath(data) in (PIPE, "/dev/stdin")


def places_in(data: Data) -> tuple[str, ...]:
    """How the error of one of its rows starts."""
    return (
        (os.fspath(data), str(Path(data)), str(Path(data).resolve()))
        if isinstance(data, str | os.PathLike)
        else ("item ",)
    )


def folder_of(data: Data) -> Path:
    """Where the relative paths of audio files start."""
    return Path(data).parent if isinstance(data, str | os.PathLike) else Path()


def read_rows(
    data: Data,
    wanted: Wanted,
    text_column: str,
    encoding: str | None = None,
    limit: int | None = None,
    *,
    header: int | None = None,
    fillers: bool = False,
) -> Iterator[Row]:
    """Stream the rows of a file, a hub data set or Python values. A bare text goes into `text_column`.

    `limit` says that only a sample of that size is wanted. `header` is the number of a table's header line. With
    `fillers`, its empty rows come too.
    """
    require_positive(header=header)
    if header and Path(describe(data)).suffix.lower() not in (".csv", ".tsv", ".xlsx"):
        raise SmallfirstError("--header is for a .csv, .tsv or .xlsx file. Drop it.")
    if not isinstance(data, str | os.PathLike):
        items = items_of(data)
        return (item_row(f"item {number}", item, text_column) for number, item in enumerate(items, 1))
    if isinstance(data, str) and data.startswith("hf:"):
        return _read_hub(data, limit)
    if is_piped(data):
        return json_files.read_json_lines(Path("/dev/stdin"), encoding)
    if Path(data).is_dir():
        if files := parquet_files(data):
            return (row for file in files for row in _read_parquet(file))
        return audio.read_folder(Path(data))
    path = require_file(data)
    if path.suffix.lower() in audio.SUFFIXES:
        return iter([Row(str(path), {"id": path.name, "audio": str(path.resolve())})])
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return json_files.read_json_lines(path, encoding)
        case ".json":
            return json_files.read_json(path, encoding)
        case ".txt":
            return text_files.read_lines(path, encoding, text_column)
        case ".csv" | ".tsv":
            return (row for row in read_delimited(path, encoding, wanted, header) if fillers or not row.is_filler)
        case ".xlsx":
            return (row for row in read_xlsx(path, wanted, header) if fillers or not row.is_filler)
        case ".parquet":
            return _read_parquet(path)
    raise SmallfirstError(
        f"Cannot tell the format of {path} from its name. "
        "Save it as .jsonl, .json, .csv, .tsv, .parquet, .xlsx or .txt."
    )


def parquet_files(data: Data) -> list[Path]:
    """Those below a folder, in order. A folder that holds any audio is one of audio files, and gives none."""
    if not isinstance(data, str | os.PathLike) or not Path(data).is_dir():
        return []
    files = []
    for path in audio.walk(Path(data)):
        if path.suffix.lower() in audio.SUFFIXES:
            return []
        # Spark keeps its unfinished work under names that start with an underscore.
        if path.suffix.lower() == ".parquet" and not any(part[0] == "_" for part in path.relative_to(data).parts):
            files.append(path)
    return files


def require_file(name: StrPath) -> Path:
    path = Path(name)
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise SmallfirstError(f"{path} {problem}. Give the path of a file of examples.")
    return path


def item_row(where: str, item: Item, text_column: str) -> Row:
    if isinstance(item, str | os.PathLike):
        return Row(where, {text_column: os.fspath(item)})
    if isinstance(item, list):
        return Row(where, {"messages": item})
    if isinstance(item, Mapping):
        return Row(where, {str(name): value for name, value in item.items()})
    return Row(where, {}, f"{type(item).__name__} is no input. Give a text, a dict of columns or a list of messages.")


def _read_parquet(path: Path) -> Iterator[Row]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            records = (record for batch in file.iter_batches(batch_size=1024) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield Row(f"{path}, row {number}", record)
    except (pa.ArrowException, OSError) as error:
        raise SmallfirstError(f"{path} is not a whole Parquet file ({first_line(error)}). Save it again.") from None


def _read_hub(name: str, limit: int | None) -> Iterator[Row]:
    """`hf:NAME[:CONFIG][@SPLIT]`. With no split named, `train` learns and the held-out split tests."""
    require_extra("hub", "Reading hf: data")
    import datasets

    parts = re.fullmatch(r"hf:([^:@]+)(?::([^@]+))?(?:@(.+))?", name)
    if not parts:
        raise SmallfirstError(f"Cannot read {name!r}. Write it as hf:NAME, hf:NAME:CONFIG or hf:NAME:CONFIG@SPLIT.")
    try:
        loaded = datasets.load_dataset(parts[1], parts[2], split=parts[3], streaming=bool(limit))
    except Exception as error:
        raise SmallfirstError(f"Cannot load {name}: {first_line(error)}. Check hf:NAME[:CONFIG][@SPLIT].") from error
    if parts[3] or len(loaded) == 1:
        splits = {None: loaded if parts[3] else next(iter(loaded.values()))}
    else:
        # Validation comes first because many test splits are published without answers.
        held_out = [split for start in ("validation", "dev", "test") for split in loaded if split.startswith(start)]
        if "train" not in loaded or not held_out:
            raise SmallfirstError(f"{name} has the splits {', '.join(loaded)}. Name one, as in {name}@SPLIT.")
        splits = {"train": loaded["train"], "test": loaded[held_out[0]]}  # type: ignore[dict-item]
    most = max(limit, MAX_STREAMED_ROWS) if limit else math.inf
    for split, records in splits.items():
        for number, record in enumerate(_downloaded(name, records), 1):
            if number > most:
                log.warning(
                    f"--limit samples only the first {most:,} rows of {name}, which is no fair sample if they are "
                    "sorted. To sample them all, download the data to a file."
                )
                break
            yield Row(f"{name}, {split or 'data'} row {number}", {**record, "split": split} if split else record)


def _downloaded(name: str, records: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from records
    except Exception as error:
        raise SmallfirstError(f"Cannot read on in {name}: {first_line(error)}. Repeat the command.") from error
