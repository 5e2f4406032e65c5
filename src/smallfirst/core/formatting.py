"""Numbers and tables in words."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def shown(value: float | None, style: str = ".3f") -> str:
    return "-" if value is None else format(value, style)


def percent(share: float) -> str:
    """A share that the user gave, with the digits that they gave."""
    return f"{share * 100:.6g}%"


def rounded_share(share: float) -> str:
    """Nearly all is not shown as all."""
    return "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Plain text that no terminal's width cuts. The first `left` columns are words, and the rest numbers."""
    from tabulate import tabulate

    align = ["left" if column < left else "right" for column in range(len(header))]
    return str(tabulate(rows, header, disable_numparse=True, colalign=align))
