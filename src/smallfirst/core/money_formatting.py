"""Costs as people read them. Every price is in US dollars, as list prices and servers' own costs are."""

import numpy as np

CURRENCY = "USD"


def currency_of(unit: str | None) -> str | None:
    """The JSON key `currency`, which is null where costs are seconds."""
    return CURRENCY if unit == "money" else None


def format_money(amount: float) -> str:
    """Such as $1,250, $3.66, $0.0042 or -$0.50."""
    size = round(abs(amount), 12)  # a sum's rounding error is no amount
    if size >= 99.995:
        digits = f"{size:,.0f}"
    elif 0 < size < 0.0995:
        digits = np.format_float_positional(size, precision=2, fractional=False)
    else:
        digits = f"{size:.2f}"
    return f"{'-' if amount < 0 and size else ''}${digits}"


def format_cost(cost: float, unit: str) -> str:
    """The mean cost of one example, in a unit that people can read."""
    if unit == "seconds":
        return f"{_digits(cost, 3)} s" if cost >= 0.9995 else f"{_digits(cost * 1000, 3)} ms"
    return f"{format_money(cost * 1000)} per 1,000"


def _digits(value: float, significant: int) -> str:
    """Never with an exponent."""
    return np.format_float_positional(value, precision=significant, fractional=False, trim="-")


def format_total(cost: float, unit: str | None) -> str:
    """The cost of many examples."""
    return f"{format_amount(cost / 3600)} hours" if unit == "seconds" else format_money(cost)


def format_spent(value: float | None, unit: str) -> str:
    """The same, in money or in seconds."""
    if value is None:
        return "unknown"
    value = round(value, 9) + 0.0  # without a negative zero
    return format_money(value) if unit == "money" else f"{format_amount(value) if value else '0.00'} s"


def format_amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}" if abs(value) >= 0.1 else _digits(value, 2)
