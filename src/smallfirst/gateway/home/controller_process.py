"""Where a home's controller runs: in a process of its own, or in a thread."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from smallfirst.core.cpu_cores import cores
from smallfirst.gateway.home.controller import Controller, ControllerConfig
from smallfirst.gateway.home.database import DatabaseUnavailable
from smallfirst.gateway.home.home_store import HomeStore

LOCK = ".keeper"
NICENESS = 5
BETWEEN_STARTS = 3  # seconds
STOP_SECONDS = 20


class ControllerThread:
    def __init__(self, controller: Controller) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=controller.run, args=[self._stopping], daemon=True)

    def ensure_running(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self.ensure_running()
        self._stopping.set()
        self._thread.join()


class ControllerProcess:
    def __init__(self, home: HomeStore, orders: ControllerConfig) -> None:
        self._home = home
        self._orders = orders
        self._process: subprocess.Popen[str] | None = None
        self._next_start = 0.0

    def ensure_running(self) -> None:
        """Unless another replica's is."""
        if (self._process and self._process.poll() is None) or time.monotonic() < self._next_start:
            return
        with suppress(Timeout):
            with FileLock(self._home.path / LOCK, timeout=0, mode=0o600):
                self._next_start = time.monotonic() + BETWEEN_STARTS
            # It leaves the requests a core. In a group of its own, Ctrl-C reaches only the replica, which ends it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                text=True,
                env=os.environ | {"OMP_NUM_THREADS": str(max(cores() - 1, 1)), "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
                process_group=0,
            )
            place = json.dumps([str(self._home.path.resolve()), self._home.url])
            print(place, self._orders.model_dump_json(), sep="\n", file=self._process.stdin, flush=True)

    def close(self) -> None:
        if self._process:
            with suppress(subprocess.TimeoutExpired, OSError):
                self._process.communicate(timeout=STOP_SECONDS)
            self._process.kill()


def main() -> None:
    os.umask(0o077)
    os.nice(NICENESS)
    logging.basicConfig(format="Warning: %(message)s")
    logging.getLogger("smallfirst").setLevel(logging.ERROR)  # `fit` advises someone at a terminal
    folder, url = json.loads(sys.stdin.readline())
    orders = ControllerConfig.model_validate_json(sys.stdin.readline())
    stopping = threading.Event()

    def wait_for_the_replica() -> None:
        sys.stdin.read()
        stopping.set()

    threading.Thread(target=wait_for_the_replica, daemon=True).start()
    with (
        suppress(Timeout, DatabaseUnavailable),
        FileLock(Path(folder, LOCK), timeout=1, mode=0o600),
        ExitStack() as stack,
    ):
        Controller(HomeStore.open(Path(folder), url), orders, stack, logging.warning, {}).run(stopping)
        os._exit(0)  # without waiting for an attempt, which the next controller makes again


if __name__ == "__main__":
    main()
