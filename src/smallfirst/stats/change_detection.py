"""Noticing that a mean in [0, 1] has fallen below a floor, however long it was above it before.

At each value new gamblers start to bet that the mean is too low, with a wealth of 1 between them. While it is not, all
their wealth less the number of values is a supermartingale. So it takes on average at least `ALARM` values for their
wealth to reach `ALARM`. This is the Shiryaev-Roberts procedure, with bets in place of likelihood ratios.
"""

from collections.abc import Sequence

ALARM = 500_000
FALLS = (0.5, 1, 2, 4, 8)  # that the stakes suit, in multiples of the losses that the floor allows
MAX_STAKE = 0.9
LEAST_ROOM = 1e-3
START = (0.0,) * len(FALLS)


def after(wealth: Sequence[float], value: float, floor: float) -> tuple[float, ...]:
    room = max(1 - floor, LEAST_ROOM)
    stakes = (min(fall * room / (1 - room), MAX_STAKE) if room < 1 else 0.0 for fall in FALLS)
    return tuple(
        min((held + 1 / len(FALLS)) * (1 + stake * (floor - value) / room), ALARM)
        for held, stake in zip(wealth, stakes, strict=True)
    )


def evidence(wealth: Sequence[float]) -> float:
    """From 0, to 1 or more at an alarm."""
    return sum(wealth) / ALARM
