"""Finding numbers, dates and times in a text. Babel and dateutil say what they mean, under each convention."""

import datetime
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache, lru_cache

from babel.dates import get_month_names
from babel.numbers import NumberFormatError, parse_decimal
from dateutil import parser

Parsed = Decimal | datetime.date | datetime.time
Readings = tuple[Parsed | None, Parsed | None]  # a decimal point or the day first; a decimal comma or the month first
Found = Iterator[tuple[int, int, str, Readings]]  # the start, the end, the family and the readings

LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "pl", "sv", "da")
MAX_DIGITS = 15  # a JSON number holds no more for certain
NO_DATE = datetime.datetime(2000, 1, 1)

STATED_ORDER = re.compile(r"(?i)\b(?:([dtj]{2})[-/.]mm|mm[-/.]dd)\b")

_SPACES = " \u00a0\u202f'’"
_NUMBER = re.compile(r"(?<![\d.,])\d+(?:[.,]\d+)*|(?<=[^\d][.,])\d+(?:[.,]\d+)*")
_SPACED = re.compile(rf"(?<![\d.,])(?=(\d{{1,3}}(?:[{_SPACES}]\d{{3}})+(?:[.,]\d+)?)(?!\d))")
_IN_DIGITS = re.compile(r"(?<![\d./-])(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d{4}|\d\d))(?!\d|[-/.]\d)")
_MONTH = r"([^\W\d_]{3,12})\.?"
_DAY_FIRST = re.compile(
    rf"(?<!\d)(\d\d?)(?:st|nd|rd|th|er|\.)?(?: of| de)?[ -]?{_MONTH}(?:,| de)?[ -]?(\d{{4}}|(?<=-)\d\d)(?!\d)"
)
_MONTH_FIRST = re.compile(rf"\b{_MONTH} {{1,2}}(\d\d?)(?:st|nd|rd|th)?,? (\d{{4}})(?!\d)")
_WITH_SIGNS = re.compile(r"(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일]")
_TIME = re.compile(r"(?i)(?<![\d:])\d\d?(?:(?::\d\d){0,2} ?[ap](?:m\b|\.m\.)|(?::\d\d){1,2}(?!\d))")


def _numbers(text: str) -> Found:
    """In a table, "5 100.00" may be one number or two, so both are found."""
    spans = [found.span() for found in _NUMBER.finditer(text)] + [found.span(1) for found in _SPACED.finditer(text)]
    for start, end in spans:
        readings = _number(text[start:end])
        yield start, end, "number", readings
        if text[start - 1 : start] in ("-", "−") and not text[max(start - 2, 0) : start - 1].isalnum():
            first, second = (-value if isinstance(value, Decimal) else None for value in readings)
            yield start - 1, end, "number", (first, second)


@lru_cache(maxsize=16_384)
def _number(written: str) -> Readings:
    if sum(map(str.isdigit, written)) > MAX_DIGITS:
        return None, None
    if written.isdecimal():
        return Decimal(written), Decimal(written)
    return _in_locale(written, "en_US", ",", "."), _in_locale(written, "de_DE", ".", ",")


def _in_locale(written: str, locale: str, group: str, point: str) -> Decimal | None:
    grouped = re.sub(f"[{_SPACES}]", group, written)
    if not re.fullmatch(rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}})(?:[{point}]\d+)?", grouped):
        return None
    try:
        return parse_decimal(grouped, locale)
    except NumberFormatError:
        return None


@cache
def _months() -> dict[str, int]:
    """A name that is two months in two languages is neither."""
    names = {
        (name.casefold().rstrip("."), number)
        for language in LANGUAGES
        for width in ("wide", "abbreviated")
        for number, name in get_month_names(width, locale=language).items()
    }
    months = dict(names)
    return {name: number for name, number in months.items() if sum(name == other for other, _ in names) == 1}


def _dates(text: str) -> Found:
    for found in _IN_DIGITS.finditer(text):
        readings = (_date(found[0], False),) * 2 if found[1] else (_date(found[0], True), _date(found[0], False))
        yield *found.span(), f"date {found[2]}", (readings[0], readings[1])
    for pattern, places in ((_DAY_FIRST, (1, 2, 3)), (_MONTH_FIRST, (2, 1, 3)), (_WITH_SIGNS, (3, 2, 1))):
        for found in pattern.finditer(text):
            day, month, year = (found[place] for place in places)
            if number := month if month.isdecimal() else _months().get(month.casefold()):
                date = _date(f"{day}/{number}/{year}", True)
                yield *found.span(), "date", (date, date)


@lru_cache(maxsize=16_384)
def _date(written: str, day_first: bool) -> datetime.date | None:
    """dateutil takes the other order where the one asked for is impossible, and here that is no reading."""
    parts = re.split(r"[-/.]", written)
    try:
        date = parser.parse("/".join(parts), default=NO_DATE, dayfirst=day_first).date()
    except (ValueError, OverflowError):
        return None
    return date if date.day == int(parts[2 if len(parts[0]) == 4 else 0 if day_first else 1]) else None


def _times(text: str) -> Found:
    for found in _TIME.finditer(text):
        yield *found.span(), "time", (_time(found[0]), _time(found[0]))


@lru_cache(maxsize=4096)
def _time(written: str) -> datetime.time | None:
    try:
        return datetime.datetime.time(parser.parse(written.replace(".", ""), default=NO_DATE))
    except (ValueError, OverflowError):
        return None


PARSERS: dict[str, Callable[[str], Found]] = {"number": _numbers, "date": _dates, "time": _times}
