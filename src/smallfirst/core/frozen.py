"""Frozen data classes, where a job makes one for each of a million rows."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def adopting(kind: type[T], fields: dict[str, Any]) -> T:
    """As `kind(**fields)`, which would set every field through a call. It keeps the dict, and calls no factory."""
    made = object.__new__(kind)
    object.__setattr__(made, "__dict__", fields)
    return made


class cached(Generic[T]):
    """`cached_property` without the lock that it has before Python 3.12, which all instances would wait for."""

    def __init__(self, method: Callable[[Any], T]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    def __get__(self, instance: Any, owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._method.__name__] = self._method(instance)
        return value
