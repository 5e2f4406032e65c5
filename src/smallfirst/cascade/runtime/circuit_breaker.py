"""Not waiting for an early stage that is down or slow."""

import math
import time

FAILURES = 8  # in a row
REST_SECONDS = 5.0


class CircuitBreaker:
    """While it is open, one call is let through after each rest, and the first that succeeds closes it."""

    def __init__(self) -> None:
        self._failures = 0
        self._next_try = 0.0
        self._worked_at = -math.inf  # when the latest call that succeeded began

    def allows(self) -> bool:
        if self._failures < FAILURES:
            return True
        if time.monotonic() < self._next_try:
            return False
        self._next_try = time.monotonic() + REST_SECONDS
        return True

    def note(self, failed: bool, began: float) -> None:
        """Stalled calls time out together, long after they began, and say nothing once a later one has succeeded."""
        if not failed:
            self._failures, self._worked_at = 0, max(self._worked_at, began)
        elif began >= self._worked_at:
            self._failures += 1
            self._next_try = time.monotonic() + REST_SECONDS
