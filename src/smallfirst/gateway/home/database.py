"""The home's database: SQLite, in a file or in memory, or PostgreSQL."""

import operator
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.lazy_imports import require_extra
from smallfirst.gateway.home.database_tables import EVENTS, LEDGER, METADATA, RECENT, TASKS
from smallfirst.gateway.home.task_state import TaskState

WAIT_SECONDS = 10
MINUTE = 60
HOUR = 3600
Entries = Mapping[tuple[str, int, str], float]  # by task, minute and figure


def minute_of(moment: float) -> int:
    return int(moment // MINUTE)


class DatabaseUnavailable(SmallfirstError):
    """Its message holds no password, and none of the rows."""


def parse_url(url: str) -> sa.URL:
    try:
        parsed = sa.make_url(url.strip())
    except (sa.exc.ArgumentError, ValueError):
        parsed = None
    if parsed is None or parsed.get_backend_name() not in ("postgres", "postgresql"):
        raise SmallfirstError("--database must be like postgresql://user@host/name. Without it, the home uses SQLite.")
    if "@" in (parsed.host or ""):  # which is then a part of the password, and would be quoted in errors
        raise SmallfirstError("--database has more than one @. In a password, write it as %40.")
    return parsed.set(drivername="postgresql")


def without_secrets(url: sa.URL) -> str:
    query = {name: value for name, value in url.query.items() if name in ("host", "port", "sslmode", "sslrootcert")}
    return sa.URL.create(url.drivername, url.username, None, url.host, url.port, url.database, query).render_as_string()


class Database:
    def __init__(self, place: Path | sa.URL | None) -> None:
        self._file = place if isinstance(place, Path) else None
        self._turn: AbstractContextManager[object] = nullcontext()
        if place is None:  # one connection is the whole database, so threads take turns
            self._turn = threading.RLock()
            shared = {"check_same_thread": False}
            self._engine = sa.create_engine(
                "sqlite://", poolclass=sa.StaticPool, connect_args=shared, hide_parameters=True
            )
            METADATA.create_all(self._engine)
            return
        if isinstance(place, Path):
            place.touch(0o600)
            url = sa.URL.create("sqlite", database=str(place))
            self._engine = sa.create_engine(url, connect_args={"timeout": WAIT_SECONDS}, hide_parameters=True)
            sa.event.listen(self._engine, "connect", _set_up_sqlite)
            sa.event.listen(self._engine, "begin", _begin_in_sqlite)
            return
        require_extra("postgres", "--database")
        limits = {"connect_timeout": 3, "tcp_user_timeout": 1000 * WAIT_SECONDS, "keepalives_idle": WAIT_SECONDS}
        url = place.set(drivername="postgresql+psycopg")
        self._engine = sa.create_engine(url, connect_args=limits, pool_pre_ping=True, hide_parameters=True)

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator["Transaction"]:
        try:
            with self._turn, self._engine.connect().execution_options(writes=writes) as connection, connection.begin():
                yield Transaction(connection)
        except sa.exc.DBAPIError as error:
            raise DatabaseUnavailable(self._worded(error.orig or error)) from None

    def _worded(self, error: BaseException) -> str:
        if not self._file:
            return f"The home's database cannot be used: {first_line(error)}."
        if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return f"{self._file} cannot be used: {first_line(error)}."
        return (
            f"{self._file} is damaged: {first_line(error)}. Stop the home's gateways, and restore it from a backup. "
            f"Or move {self._file.name}* out of the folder: the figures and the history then start afresh, and the "
            "recordings and cascades under tasks/ stay, for `gateway promote`."
        )

    def migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with self.transaction() as transaction:
            config.attributes["connection"] = transaction.connection
            try:
                command.upgrade(config, "head")
            except CommandError:
                raise SmallfirstError(
                    "The database is another program's, or a newer smallfirst's. Upgrade, or name an empty one."
                ) from None

    def erase_deleted(self) -> None:
        """SQLite's log keeps old pages until it is emptied."""
        if self._engine.name == "sqlite":
            with closing(self._engine.raw_connection()) as connection:
                connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._engine.dispose()


def _set_up_sqlite(connection: Any, _: Any) -> None:
    connection.isolation_level = None
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA secure_delete=ON")


def _begin_in_sqlite(connection: sa.Connection) -> None:
    """A transaction that began by reading could not wait for its turn to write."""
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")


class Transaction:
    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.execute = connection.execute

    def insert(self, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
        return (sqlite if self.connection.dialect.name == "sqlite" else postgresql).insert(table)  # type: ignore[no-any-return]

    def stored_states(self) -> dict[str, str]:
        return dict(self.execute(sa.select(TASKS.c.name, TASKS.c.life).order_by(TASKS.c.name)).all())

    def states(self) -> dict[str, TaskState]:
        return {name: TaskState.model_validate_json(state) for name, state in self.stored_states().items()}

    def create(self, task: str, state: TaskState) -> None:
        self.execute(self.insert(TASKS).values(name=task, life=state.model_dump_json()).on_conflict_do_nothing())

    @contextmanager
    def changing(self, task: str) -> Iterator[TaskState]:
        """Nobody else changes it until the transaction ends."""
        stored = self.execute(sa.select(TASKS.c.life).where(TASKS.c.name == task).with_for_update()).scalar_one()
        yield (state := TaskState.model_validate_json(stored))
        self.execute(TASKS.update().where(TASKS.c.name == task).values(life=state.model_dump_json()))

    def note(self, task: str, kind: str, reason: str, cascade: str | None = None) -> None:
        self.execute(EVENTS.insert().values(task=task, time=time.time(), kind=kind, reason=reason, cascade=cascade))

    def mark(self, times: Mapping[tuple[str, str], float]) -> None:
        """By task and mark. The latest time stays."""
        entries = {(task, 0, name): moment for (task, name), moment in times.items()}
        self._merge(LEDGER, entries, lambda old, new: sa.case((new > old, new), else_=old))

    def add(self, entries: Entries) -> None:
        by_hour = defaultdict[tuple[str, int, str], float](float)
        for (task, minute, figure), value in entries.items():
            by_hour[task, minute * MINUTE // HOUR, figure] += value
        self._merge(LEDGER, by_hour, operator.add)
        self._merge(RECENT, entries, operator.add)

    def _merge(self, table: sa.Table, entries: Entries, merged: Callable[[Any, Any], Any]) -> None:
        """In one order, so that two replicas never wait for each other in a circle."""
        if rows := [dict(zip(table.c.keys(), (*key, entries[key]), strict=True)) for key in sorted(entries)]:
            insert = self.insert(table)
            value = {"value": merged(table.c.value, insert.excluded.value)}
            self.execute(insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=value), rows)
