"""Not waiting for an early stage that is down or slow."""

import time

FAILURES = 8  # in a row
REST_SECONDS = 5.0


class CircuitBreaker:
    """While it is open, one call is let through after each rest, and the first that succeeds closes it."""

    def __init__(self) -> None:
        self._failures = 0
        self._next_try = 0.0

    def allows(self) -> bool:
        if self._failures < FAILURES:
            return True
        if time.monotonic() < self._next_try:
            return False
        self._next_try = time.monotonic() + REST_SECONDS
        return True

    def note(self, failed: bool) -> None:
        self._failures = self._failures + 1 if failed else 0
        if failed:
            self._next_try = time.monotonic() + REST_SECONDS
