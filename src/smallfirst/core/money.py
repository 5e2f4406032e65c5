"""Amounts of money as people read them. Every price is in US dollars, as list prices and servers' own costs are."""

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
