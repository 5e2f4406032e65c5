"""Working data in temporary files, so that a job's memory does not grow with its input."""

import json
import sqlite3
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")

CACHE_KIB = 8192
LOOKUPS = 500  # in one query
SEEN_BYTES = 2**24
WAITING = 4096


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


class Database:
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


class Scratch(Database):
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


class Seen:
    """Texts that have come before. A bit for each hash tells most new ones without a query."""

    def __init__(self) -> None:
        self._bits = bytearray(SEEN_BYTES)
        self._stored = Database("seen (text TEXT PRIMARY KEY) WITHOUT ROWID")
        self._waiting: list[str] = []

    def add(self, text: str) -> bool:
        """Whether it is new."""
        hashed = hash(text)
        byte = hashed % SEEN_BYTES
        bit = 1 << (hashed >> 32 & 7)
        doubtful = self._bits[byte] & bit
        self._bits[byte] |= bit
        if doubtful or len(self._waiting) == WAITING:
            self._stored.execute("INSERT INTO seen SELECT value FROM json_each(?)", (json.dumps(self._waiting),))
            self._waiting.clear()
        if doubtful:
            return self._stored.execute("INSERT OR IGNORE INTO seen VALUES (?)", (ascii(text),)).rowcount == 1
        self._waiting.append(ascii(text))
        return True


class Spool:
    """JSON values in order. Write them all, then read them any number of times, one pass after another."""

    def __init__(self) -> None:
        self._file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def append(self, value: Any) -> None:
        self._file.write(json.dumps(value).encode() + b"\n")
        self._size += 1

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return map(json.loads, self._file)
