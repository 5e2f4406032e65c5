"""Keeping a home's SQLite file to one host. Its write-ahead log relies on shared memory, which two hosts lack."""

import socket
import uuid
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.hashing import digest

PREFIX = ".opened"
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def this_host() -> str:
    """Containers on one kernel have names of their own, and do share memory."""
    return digest(BOOT_ID.read_text() if BOOT_ID.exists() else socket.gethostname())[:12]


def claim(home: Path) -> BaseFileLock:
    """A lock that names this host for as long as it is held. One process at a time may call this."""
    host = this_host()
    for path in home.glob(f"{PREFIX}-*"):
        try:
            with FileLock(path, timeout=0, mode=0o600):
                path.unlink(missing_ok=True)  # its process has ended
        except Timeout:
            if not path.name.startswith(f"{PREFIX}-{host}-"):
                raise SmallfirstError(
                    f"Another host is using {home / 'home.sqlite'}, and SQLite cannot be shared between hosts. "
                    "Run this there, or start a new --home with --database postgresql://user@host/name."
                ) from None
    lock = FileLock(home / f"{PREFIX}-{host}-{uuid.uuid4().hex}", mode=0o600, thread_local=False)
    lock.acquire()
    return lock
