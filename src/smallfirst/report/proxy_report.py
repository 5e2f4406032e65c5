"""The report of `proxy report`."""

from pathlib import Path
from typing import Any

from matplotlib.ticker import PercentFormatter

from smallfirst.core.formatting import shown
from smallfirst.evaluation.compare_rules import RATES
from smallfirst.evaluation.proxy_evaluation import REMOVED, ProxyReport
from smallfirst.report.figure import Theme, line_style, picture
from smallfirst.report.html_page import write_page


def write_proxy_report(path: Path, report: ProxyReport) -> None:
    timed = any(found["costs"] for found in report.allocation.values())

    def label(axis: Any, across: str) -> None:
        axis.set(xlabel=across, ylabel=report.measure)
        axis.xaxis.set_major_formatter(PercentFormatter(1))

    def filtering(axes: list[Any], theme: Theme) -> None:
        for index, (name, curve) in enumerate(report.filtering.items()):
            axes[0].plot(REMOVED, curve, **line_style(theme, name, index))
        label(axes[0], "share removed, worst first")

    def allocation(axes: list[Any], theme: Theme) -> None:
        for index, (name, found) in enumerate(report.allocation.items()):
            for axis, across in zip(axes, (RATES, found["costs"]), strict=False):
                axis.plot(across, found["curve"], **line_style(theme, name, index))
        for axis, across in zip(
            axes, ("share sent to the large model", "time, as a share of the large model's"), strict=False
        ):
            label(axis, across)

    pictures = {
        "filtering": picture("filtering", "What is left once the inputs that score worst are removed.", filtering)
    }
    if report.allocation:
        caption = (
            "A proxy picks the model before any decoding. The model's own signals need the small model to run first."
        )
        pictures["allocation"] = picture("allocation", caption, allocation, 2 if timed else 1)
    name, first = next(iter(report.targets.items()))
    headline = f"The proxy predicts {name} with a Spearman correlation of {shown(first['spearman'], '.2f')}"
    write_page(path, "proxy.html", report=report, headline=headline, pictures=pictures)
