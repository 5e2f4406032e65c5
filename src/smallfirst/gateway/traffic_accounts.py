"""Every request counts under its key, and one that belongs to no task also under what it asked for."""

import re
from dataclasses import dataclass

from smallfirst.gateway.home.home_store import OTHER
from smallfirst.gateway.ledger import BY_KEY, UNTASKED
from smallfirst.gateway.prometheus import Ledger

LEFT = 499  # nginx's status for a client that did
OPTED_OUT = "(opted out)"
REFUSED = "(refused by the gateway)"
FURTHER = "(further models)"
MAX_NAMES = 64
_NAME = re.compile(r"[\w./:@+-]{1,70}")


@dataclass(slots=True)
class CallRecord:
    """What became of one request. It has a `task`, or was `passed` on, or else was refused."""

    key: str | None = None
    task: str | None = None
    passed: str | None = None  # the model or the route that it named
    model: str | None = None  # that answered
    cost: float = 0.0
    status: int = LEFT

    @property
    def failed(self) -> bool:
        """Where the gateway refuses a wrong key or a malformed body, it works as it should."""
        if self.task or self.passed:
            return self.status >= 400 and self.status != LEFT
        return self.status >= 500 or self.status == 429


class TrafficAccounts:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._names = {OPTED_OUT, REFUSED}

    def add(self, record: CallRecord) -> None:
        figures = {"account_requests": 1, "account_errors": record.failed, "account_cost": record.cost}
        if record.failed:
            self._ledger.mark(OTHER, "failed")
        if record.key:
            self._ledger.add_figures(BY_KEY + record.key, figures)
        if not record.task:
            self._ledger.add_figures(UNTASKED + self._bounded(record.passed or REFUSED), figures)

    def _bounded(self, name: str) -> str:
        """Clients choose these."""
        if len(self._names) < MAX_NAMES and _NAME.fullmatch(name):
            self._names.add(name)
        return name if name in self._names else FURTHER
