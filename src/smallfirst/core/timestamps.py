"""Moments in time, as seconds since 1970. One without a zone is in UTC."""

import re
import time
from datetime import UTC, date, datetime
from typing import Any

from smallfirst.core.errors import SmallfirstError

When = str | date

UNITS = {"h": 3600, "d": 86_400, "w": 604_800}
EARLIEST = 1e9  # 2001; a smaller number is a duration or a count
LATEST = 1e10  # a larger one counts thousandths, millionths or billionths of a second


def parse_when(when: When, now: float | None = None) -> float:
    """The value of `--since`: a date, a date with a time, or an age such as 14d."""
    if isinstance(when, str) and (age := seconds_in(when)) is not None:
        return (time.time() if now is None else now) - age
    moment = moment_of(when)
    if moment is None:
        raise SmallfirstError(
            f"Cannot read --since {when}. Give a date such as 2026-11-30, or an age such as 36h, 14d or 8w."
        )
    return moment


def seconds_in(age: str) -> float | None:
    """For an age such as 36h, 14d or 8w."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([hdw])", age.strip().casefold())
    return float(match[1]) * UNITS[match[2]] if match else None


def moment_of(value: Any) -> float | None:
    """A time as logs write it: in ISO 8601, or as a number since 1970. None for anything else, such as 01/02/2026."""
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day, tzinfo=UTC).timestamp()
    if isinstance(value, str):
        text = re.sub(r"^(\d{4})/(\d\d)/", r"\1-\2-", value.strip())
        if re.fullmatch(r"\d{10,19}(\.\d+)?", text):
            return moment_of(float(text))
        try:
            return moment_of(datetime.fromisoformat(text.removesuffix("UTC").strip()))
        except ValueError:
            return None
    if isinstance(value, int | float):
        for scale in (1, 10**3, 10**6, 10**9):
            if EARLIEST * scale <= value < LATEST * scale:
                return value / scale
    return None


def format_moment(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d %H:%M UTC")
