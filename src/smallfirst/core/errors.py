"""The errors that a user can mend."""

import difflib
from collections.abc import Iterable

from pydantic import ValidationError


class SmallfirstError(Exception):
    """A mistake in what was asked or given. The message names the cause and the cure."""


def unknown(kind: str, name: str, known: Iterable[str]) -> SmallfirstError:
    """The error for a name that is not among `known`."""
    names = list(known)
    close = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return SmallfirstError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


def first_problem(error: ValidationError) -> str:
    """Where validation failed and why, without the value, which may be long or secret."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {reason}" if place else reason


def first_line(error: BaseException) -> str:
    """Another library's message, cut to what fits in ours."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__


def require_positive(**flags: int | None) -> None:
    """Refuse a count below 1, naming its flag."""
    for name, value in flags.items():
        if value is not None and value < 1:
            raise SmallfirstError(f"--{name.replace('_', '-')} is {value}. Give a whole number of at least 1.")


def require_seed(seed: int) -> int:
    if not 0 <= seed < 2**32:
        raise SmallfirstError(f"--seed is {seed}. Give a whole number from 0 to {2**32 - 1}.")
    return seed
