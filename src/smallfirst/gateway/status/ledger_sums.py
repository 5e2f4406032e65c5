"""The ledger, summed over the periods that a status speaks of."""

from collections import defaultdict
from dataclasses import dataclass

import sqlalchemy as sa

from smallfirst.gateway.home.database import HOUR, Transaction, minute_of
from smallfirst.gateway.home.database_tables import LEDGER, RECENT
from smallfirst.gateway.ledger import BY_KEY, UNTASKED

NOW_MINUTES = 15
RATE_DAYS = 7  # from which the rate of saving is taken

Sums = defaultdict[str, defaultdict[str, float]]  # by task and figure


@dataclass(frozen=True)
class Period:
    tasks: Sums
    keys: Sums
    untasked: Sums

    @classmethod
    def of(cls, transaction: Transaction, table: sa.Table, when: sa.ColumnElement[bool]) -> "Period":
        period = cls(*(Sums(lambda: defaultdict(float)) for _ in range(3)))
        summed = sa.select(table.c.task, table.c.figure, sa.func.sum(table.c.value)).where(when)
        for name, figure, value in transaction.execute(summed.group_by(table.c.task, table.c.figure)):
            if name.startswith((BY_KEY, UNTASKED)):
                (period.keys if name.startswith(BY_KEY) else period.untasked)[name.partition(":")[2]][figure] = value
            else:
                period.tasks[name][figure] = value
        return period

    def fold(self, names: set[str], into: str) -> None:
        for name in names:
            for figure, value in self.tasks.pop(name, {}).items():
                self.tasks[into][figure] += value


@dataclass(frozen=True)
class LedgerSums:
    """`whole` is of all time, `now` of the last minutes, and `rate` of the last `days` whole days."""

    time: float
    since: float | None  # the hour of the first request
    days: int
    whole: Period
    now: Period
    rate: Period
    marks: Sums

    @classmethod
    def read(cls, transaction: Transaction, time: float) -> "LedgerSums":
        hour = int(time // HOUR)
        ends = sa.select(sa.func.min(LEDGER.c.hour), sa.func.max(LEDGER.c.hour))
        first, last = transaction.execute(ends.where(LEDGER.c.figure.in_(["requests", "account_requests"]))).one()
        # Traffic follows the clock, so a rate needs whole days.
        days = 0 if first is None or last - first < 24 else min((hour - first) // 24, RATE_DAYS)
        return cls(
            time,
            None if first is None else first * HOUR,
            days,
            Period.of(transaction, LEDGER, LEDGER.c.hour > 0),
            Period.of(transaction, RECENT, RECENT.c.minute > minute_of(time) - NOW_MINUTES),
            Period.of(transaction, LEDGER, LEDGER.c.hour.between(hour - 24 * days, hour - 1)),
            Period.of(transaction, LEDGER, LEDGER.c.hour == 0).tasks,
        )

    def is_recent(self, moment: float) -> bool:
        return moment > self.time - 60 * NOW_MINUTES

    def of_task(self, period: Period, name: str) -> defaultdict[str, float]:
        """A spared call is priced by all audits, in any period."""
        whole = self.whole.tasks.get(name) or defaultdict(float)
        priced = {figure: whole[figure] for figure in ("spared_audits", "spared_cost")}
        return defaultdict(float, {**period.tasks.get(name, {}), **priced})
