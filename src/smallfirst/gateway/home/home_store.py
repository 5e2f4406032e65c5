"""A home: what it is for, its database, and the folder with each task's recording and cascades."""

import re
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from smallfirst.cascade import cascade_file
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import read_json, write_json
from smallfirst.core.prices import CostUnit
from smallfirst.gateway.home import sqlite_host_lock
from smallfirst.gateway.home.database import Database, parse_url, without_secrets
from smallfirst.gateway.home.home_config import HomeConfig
from smallfirst.gateway.home.task_state import ActiveCascade
from smallfirst.models.engine_registry import public_name

FILE = "home.json"
OTHER = "other"  # the task of requests that belong to none
MAX_TASKS = 64
_TASK = re.compile(r"\w[\w.-]{0,63}")


def other_task(key: str | None) -> str:
    """Each model has one for its requests that belong to no task."""
    return OTHER if key is None else f"{OTHER}:{key}"[:80]


def is_other(task: str) -> bool:
    return task.partition(":")[0] == OTHER


def key_of_other(task: str) -> str | None:
    return task.partition(":")[2] or None


def task_name(given: str) -> str | None:
    """It is a folder's too, and some file systems ignore case."""
    name = given.strip().lower()
    return name if _TASK.fullmatch(name) and name != OTHER else None


@dataclass(frozen=True)
class TaskInfo:
    model: str  # the last one
    unit: CostUnit
    recording: Path | None


class HomeStore:
    """One without a folder is temporary: it lies in memory, finds no tasks, and ends with its gateway."""

    def __init__(self, folder: Path | None, about: HomeConfig, url: str | None = None) -> None:
        self._folder = folder
        self.about = about
        self.url = url or about.database
        self.given_tasks: dict[str, TaskInfo] = {}  # of a temporary one, each with its own last model
        self._claim = None
        if folder is None:
            self.database = Database(None)
            return
        if url and not about.database:
            raise SmallfirstError(f"{folder} keeps its figures in SQLite. Drop --database, or choose another --home.")
        self.database = Database(parse_url(self.url) if self.url else folder / "home.sqlite")
        with FileLock(folder / ".migrating", mode=0o600):
            self._claim = None if self.url else sqlite_host_lock.claim(folder)
            self.database.migrate()

    @property
    def is_temporary(self) -> bool:
        return self._folder is None

    @property
    def path(self) -> Path:
        assert self._folder
        return self._folder

    def info(self, task: str, key: str | None) -> TaskInfo:
        if self.is_temporary:
            return self.given_tasks[task]
        return TaskInfo(public_name(key or self.about.models[-1].name), self.about.unit, self.recording(task))

    def close(self) -> None:
        self.database.close()
        if self._claim:
            self._claim.release()

    @classmethod
    def open(cls, path: Path, url: str | None) -> "HomeStore":
        return cls(path, _read(path), url)

    @classmethod
    def start(cls, path: Path, about: HomeConfig, url: str | None) -> "HomeStore":
        """Make the home, or take it up with these settings."""
        if path.exists() and not (path.is_dir() and ((path / FILE).exists() or _is_unused(path))):
            raise SmallfirstError(
                f"{path} exists and is not a gateway's home. Choose a new or empty folder for --home."
            )
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o700)
        with FileLock(path / ".starting", mode=0o600):
            database = without_secrets(parse_url(url)) if url else None
            if (path / FILE).exists():
                before = _read(path)
                about = about.continuing(before, path)
                database = before.database and (database or before.database)
            home = cls(path, about.model_copy(update={"database": database}), url)
            if not (path / FILE).exists():
                with home.database.transaction(writes=False) as transaction:
                    if transaction.stored_states():
                        raise SmallfirstError(
                            f"The database belongs to another folder than {path}. Replicas share one --home."
                        )
            write_json(path / FILE, home.about)
            (path / FILE).chmod(0o600)
        return home

    def folder(self, task: str) -> Path:
        return self.path / "tasks" / task

    def recording(self, task: str) -> Path:
        return self.folder(task) / "recording"

    def cascade(self, task: str, checksum: str) -> Path:
        return self.folder(task) / "cascades" / checksum[:16]

    def keep(self, task: str, fitted: FittedCascade, by_operator: bool) -> ActiveCascade:
        folder = self.cascade(task, cascade_file.identity(fitted))
        cascade_file.save(fitted, folder)
        for path in (*folder.iterdir(), folder, *folder.parents[:3]):
            path.chmod(0o700 if path.is_dir() else 0o600)
        return serving_of(fitted, by_operator)


def serving_of(fitted: FittedCascade, by_operator: bool) -> ActiveCascade:
    summary = fitted.summary
    return ActiveCascade(
        cascade=cascade_file.identity(fitted),
        floor=summary.promised_agreement,
        metric=summary.expected.metric,
        confidence=summary.target.confidence,
        by_operator=by_operator,
        relative_cost=summary.expected.relative_cost or 1.0,
    )


def _is_unused(path: Path) -> bool:
    return all(entry.name.startswith((".", "home.sqlite")) for entry in path.iterdir())


def _read(path: Path) -> HomeConfig:
    """Version 2 only added fields. Its number makes an older smallfirst say that it is too old."""
    return read_json(path / FILE, HomeConfig, "home", "`smallfirst serve --home`", [dict])
