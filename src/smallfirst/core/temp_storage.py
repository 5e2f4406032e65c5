"""Working data in temporary files, so that a job's memory does not grow with its input."""

import json
import pickle
import sqlite3
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any, Generic, TypeVar

T = TypeVar("T")

CACHE_KIB = 8192
LOOKUPS = 500  # in one query


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


class TempDatabase:
    """An SQLite database that vanishes with this object, or with the process."""

    def __init__(self, table: str) -> None:
        self._connection = sqlite3.connect("", check_same_thread=False)
        self._connection.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{CACHE_KIB}; CREATE TABLE {table}"
        )
        weakref.finalize(self, self._connection.close)

    def execute(self, query: str, values: Any = (), many: bool = False) -> sqlite3.Cursor:
        try:
            return (self._connection.executemany if many else self._connection.execute)(query, values)
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot write to the temporary folder, which TMPDIR names: {error}") from None


class DiskDict(TempDatabase):
    """JSON values by key. A later value replaces an earlier one."""

    def __init__(self, pairs: Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__("pairs (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID")
        self.update(pairs)

    def update(self, pairs: Iterable[tuple[str, Any]]) -> None:
        self.execute("REPLACE INTO pairs VALUES (?, ?)", ((key, json.dumps(value)) for key, value in pairs), many=True)

    def get(self, keys: Sequence[str]) -> list[Any]:
        """None where a key is absent."""
        stored: dict[str, str] = {}
        for some in chunks(keys, LOOKUPS):
            stored.update(
                self.execute(f"SELECT key, value FROM pairs WHERE key IN ({','.join('?' * len(some))})", some)
            )
        return list(json.loads(f"[{','.join(stored.get(key, 'null') for key in keys)}]"))


class DiskSet(TempDatabase):
    """Texts that have come before."""

    def __init__(self) -> None:
        super().__init__("seen (text TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, text: str) -> bool:
        """Whether it is new."""
        return self.execute("INSERT OR IGNORE INTO seen VALUES (?)", (ascii(text),)).rowcount == 1

    def add_all(self, texts: Sequence[str]) -> list[bool]:
        """`add` for each in turn."""
        keys = list(map(ascii, texts))
        query = "INSERT OR IGNORE INTO seen SELECT value FROM json_each(?) RETURNING text"
        new = {key: True for [key] in self.execute(query, (json.dumps(keys),))}
        return [new.pop(key, False) for key in keys]

    def __contains__(self, text: str) -> bool:
        return self.execute("SELECT 1 FROM seen WHERE text = ?", (ascii(text),)).fetchone() is not None


class Spool(Generic[T]):
    """Values in order. Write them all, then read them any number of times, one pass after another."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)
        self._size = 0
        self._pickles = 0  # the file has no name, so none but these can be in it

    def append(self, value: T) -> None:
        self.extend([value])

    def extend(self, values: Sequence[T]) -> None:
        """They come back into memory together."""
        pickle.dump(values, self._file, pickle.HIGHEST_PROTOCOL)
        self._size += len(values)
        self._pickles += 1

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return chain.from_iterable(map(pickle.load, repeat(self._file, self._pickles)))
