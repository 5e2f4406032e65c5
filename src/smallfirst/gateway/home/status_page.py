"""The page at `/`. It has no script, and loads nothing."""

from collections.abc import Sequence
from functools import cache

import jinja2

from smallfirst.core.messages import Json
from smallfirst.core.money_formatting import format_amount, format_money
from smallfirst.core.timestamps import format_moment

WIDTH, HEIGHT = 320, 110  # of a plot
LEFT, RIGHT, MARGIN = 36, 10, 8


def page_of(status: Json) -> str:
    return _template().render(status)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("smallfirst.gateway.home", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"moment": format_moment, "amount": amount, "saved": saved, "plot": _plot}
    return environment.get_template("status_page.html")


def saved(saving: Json) -> float | None:
    """After audits, trials and a judge. It may be negative."""
    return None if saving["large_alone"] is None else saving["large_alone"] - saving["spent"] - saving["audits"]


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return "unknown"
    value = round(value, 9) + 0.0  # without a negative zero
    if unit == "money":
        return format_money(value)
    return f"{format_amount(value) if value else '0.00'} s"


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
