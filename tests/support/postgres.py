"""A real PostgreSQL on loopback, which can be killed and started again."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.helpers import eventually

FOLDERS = os.pathsep.join([os.environ["PATH"], *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))])
PASSWORD = "a-password-for-no-file"


class Postgres:
    def __enter__(self):
        if not (initdb := shutil.which("initdb", path=FOLDERS)):
            pytest.skip("PostgreSQL is not installed. .ci/run installs it")
        self.programs = Path(initdb).resolve().parent
        self.folder = Path(tempfile.mkdtemp())
        (self.folder / "password").write_text(PASSWORD)
        self.options = {"cwd": self.folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # which it refuses to run as
            self.options["user"] = "nobody"
            shutil.chown(self.folder, "nobody")
        flags = "-D data -U tester -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        subprocess.run([initdb, *flags.split()], check=True, **self.options)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.start()
        return self

    def start(self):
        flags = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync=off"
        self.process = subprocess.Popen([self.programs / "postgres", *flags.split()], **self.options)
        ready = [self.programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        eventually(lambda: self.process.poll() is not None or not subprocess.run(ready).returncode)
        assert self.process.poll() is None

    def kill(self):
        """As a crash would, with every connection."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            for child in psutil.Process(self.process.pid).children():
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.kill()
            self.process.wait()

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)
