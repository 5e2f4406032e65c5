"""Stopping without losing a request."""

import asyncio
import signal
import socket
import time
from contextlib import suppress
from types import FrameType

import uvicorn

from smallfirst.core.progress import log

DRAIN_SECONDS = 15
PROBE_SECONDS = 120  # within which a probe shows that a load balancer is watching
SETTLE_SECONDS = 0.3  # for a connection that was just made to bring its request


class Readiness:
    """`drain` is how long the port stays open after SIGTERM. By default it does only where someone may be watching."""

    def __init__(self, drain: int | None, is_public: bool) -> None:
        self._drain = DRAIN_SECONDS if drain is None and is_public else drain
        self._probed_at: float | None = None
        self.is_draining = False

    def probe(self) -> bool:
        self._probed_at = time.monotonic()
        return not self.is_draining

    @property
    def drain_seconds(self) -> int:
        is_watched = self._probed_at is not None and time.monotonic() < self._probed_at + PROBE_SECONDS
        return DRAIN_SECONDS * is_watched if self._drain is None else self._drain


class DrainingServer(uvicorn.Server):
    """Ctrl-C and a second SIGTERM skip the drain. Only a second Ctrl-C cuts requests short."""

    def __init__(self, config: uvicorn.Config, readiness: Readiness, listener: socket.socket) -> None:
        super().__init__(config)
        self._readiness = readiness
        self._listener = listener
        self._close_at = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again, and so end the process before its last write."""
        drains = sig == signal.SIGTERM and not self.should_exit
        self._close_at = time.monotonic() + self._readiness.drain_seconds * drains
        self.force_exit |= self.should_exit and sig == signal.SIGINT
        self.should_exit = self._readiness.is_draining = True

    def serve_until_stopped(self) -> None:
        self.run([self._listener.dup()])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if (left := self._close_at - time.monotonic()) > 0:
            log.info(f"Draining: /readyz fails, and the port closes in {left:.0f} s.")
        # Each reply now closes its connection, so that none is closed just as a client uses it again.
        self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            connection.retire(within=0)
        while time.monotonic() < self._close_at:
            await asyncio.sleep(0.1)
        await self._close_the_port()
        await super().shutdown(sockets)

    async def _close_the_port(self) -> None:
        """Closing it would reset the connections that the kernel has accepted and this process has not."""
        for server in self.servers:
            server.close()
        waiting = []
        self._listener.setblocking(False)
        with self._listener, suppress(OSError):
            while True:
                waiting.append(self._listener.accept()[0])
        state = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        for connection in waiting:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self.config.http_protocol_class(**state), connection
            )
        if self.server_state.connections:
            await asyncio.sleep(SETTLE_SECONDS)
