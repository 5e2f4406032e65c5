"""What the controller pays for trials and judges, and how much of --max-spend is left."""

import threading
import time
from collections import defaultdict
from contextlib import suppress

import sqlalchemy as sa

from smallfirst.gateway.home.database import HOUR, DatabaseUnavailable, minute_of
from smallfirst.gateway.home.database_tables import LEDGER
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.ledger import Figures

# Trials and the audits' judge run side by side, so each has its own part.
SHARES = {"trial_cost": 0.7, "judge_cost": 0.3}


class DailyBudget:
    def __init__(self, home: HomeStore) -> None:
        self._home = home
        self._lock = threading.Lock()
        self._unwritten = defaultdict[tuple[str, int, str], float](float)

    def add(self, task: str, figures: Figures) -> None:
        """Each call is written at once, since a batch of them can take longer than this process lives."""
        with self._lock:
            for figure, value in figures.items():
                self._unwritten[task, minute_of(time.time()), figure] += value
        with suppress(DatabaseUnavailable):
            self.write()

    def write(self) -> None:
        with self._lock:
            if self._unwritten:
                with self._home.database.transaction() as transaction:
                    transaction.add(self._unwritten)
                self._unwritten.clear()

    def left(self, figure: str) -> float:
        """So that no 24 hours in a row pass the budget, over all restarts."""
        self.write()
        recent = sa.select(sa.func.sum(LEDGER.c.value)).where(
            LEDGER.c.figure == figure, LEDGER.c.hour >= int(time.time() // HOUR) - 24
        )
        with self._home.database.transaction(writes=False) as transaction:
            spent = float(transaction.execute(recent).scalar() or 0.0)
        return max(SHARES[figure] * (self._home.about.goal.max_spend or 0.0) - spent, 0.0)
