"""The gateway's pages. They have no script, and load nothing."""

from collections.abc import Sequence
from functools import cache

import jinja2

from smallfirst.core.formatting import count, percent, rounded_share
from smallfirst.core.messages import Json
from smallfirst.core.money_formatting import format_spent
from smallfirst.core.timestamps import format_moment
from smallfirst.gateway.status.answer_reasons import meaning_of
from smallfirst.report.html_page import environment

EVENTS_A_PAGE = 200
WIDTH, HEIGHT = 320, 110  # of a plot
LEFT, RIGHT, MARGIN = 36, 10, 8


def status_page(status: Json) -> str:
    return _templates().get_template("status.html").render(status=status)


def history_page(task: str, events: Sequence[Json]) -> str:
    """An event beyond the page's says that there are more."""
    shown = events[:EVENTS_A_PAGE]
    return _templates().get_template("history.html").render(task=task, events=shown, has_more=len(events) > len(shown))


def refusal_page(status: int, message: str) -> str:
    return _templates().get_template("refusal.html").render(status=status, message=message)


@cache
def _templates() -> jinja2.Environment:
    made = environment("smallfirst.gateway.status")
    made.filters |= {"moment": format_moment, "amount": format_spent, "share": _share, "percent": percent}
    made.filters |= {"counted": count, "number": "{:,}".format, "meaning": meaning_of, "plot": _plot}
    return made


def _share(share: float | None) -> str:
    """A few are not shown as none."""
    if share is None:
        return "unknown"
    return "0%" if abs(share) < 1e-9 else "under 1%" if abs(share) < 0.005 else rounded_share(share)


def _plot(points: Sequence[Json], floor: float | None) -> Json:
    lowest = int(min(0.9, floor or 1, *(point["low"] for point in points)) * 20 - 0.2) / 20
    first, last = points[0]["time"], points[-1]["time"]

    def y(value: float) -> float:
        return round(MARGIN + (1 - value) / (1 - lowest) * (HEIGHT - 2 * MARGIN), 1)

    def x(time: float) -> float:
        return round(
            LEFT + RIGHT + (WIDTH - LEFT - 2 * RIGHT) * ((time - first) / (last - first) if last > first else 0.5), 1
        )

    marks = [{"x": x(point["time"]), **{name: y(point[name]) for name in ("low", "mean", "high")}} for point in points]
    lines = [{"y": y(value), "value": value} for value in dict.fromkeys((1, floor, lowest)) if value is not None]
    return {"width": WIDTH, "height": HEIGHT, "left": LEFT, "marks": marks, "lines": lines}
