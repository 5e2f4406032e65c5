"""A figure drawn for light and dark pages, and as files to save."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Theme:
    ink: str
    faint: str
    grid: str
    colours: tuple[str, ...]  # told apart under common colour blindness, with the dashes' help


LIGHT = Theme(
    "#1f2328",
    "#6e7781",
    "#e4e7eb",
    ("#0072b2", "#d55e00", "#009e73", "#b8860b", "#cc79a7", "#56b4e9", "#7b4fc9", "#8c564b"),
)
DARK = Theme(
    "#e6edf3",
    "#9198a1",
    "#30363d",
    ("#4da6e8", "#ff8a47", "#2fcf9f", "#e6c14a", "#ee9bc9", "#a5dcfb", "#b392f0", "#c9998e"),
)
EITHER = Theme("#7d8590", "#7d8590", "#7d859040", ("#2b8fd6", "#e8702a", "#17a67e", *LIGHT.colours[3:]))
DASHES = ("-", "-", "-", "-", "-.", "-.", "--", "--", "-.", "--", "-.", "--")

Draw = Callable[[list[Any], Theme], None]


@dataclass(frozen=True)
class Picture:
    """Each image is a data address, so the page needs no other file."""

    name: str
    caption: str
    light: str
    dark: str
    narrow: str  # for a phone, in either scheme
    pdf: str


def picture(name: str, caption: str, draw: Draw, panels: int = 1) -> Picture:
    light, pdf = _render(draw, panels, LIGHT, ("svg", "pdf"))
    [dark] = _render(draw, panels, DARK, ("svg",))
    [narrow] = _render(draw, panels, EITHER, ("svg",), narrow=True)
    return Picture(name, caption, light, dark, narrow, pdf)


def line_style(theme: Theme, rule: str, index: int) -> dict[str, Any]:
    if rule in ("random", "oracle"):
        return {"label": rule, "color": theme.faint, "linestyle": ":" if rule == "random" else "--", "linewidth": 1.3}
    return {"label": rule, "color": theme.colours[index % 8], "linestyle": DASHES[index % 12], "linewidth": 1.6}


def _render(
    draw: Draw, panels: int, theme: Theme, formats: tuple[Literal["svg", "pdf"], ...], narrow: bool = False
) -> list[str]:
    settings: dict[Any, Any] = {
        **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), theme.ink),
        **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), theme.faint),
        **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
        "axes.grid": True,
        "grid.color": theme.grid,
        "font.size": 9.5,
        "axes.titlesize": 9.5,
        "text.parse_math": False,  # a model's name is text, dollar signs and all
        "svg.hashsalt": "smallfirst",
        "pdf.fonttype": 42,  # journals refuse the default Type 3
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings(action="ignore", category=UserWarning):
        size = (4, 0.8 + 2.7 * panels) if narrow else (9, 4.2 if panels > 1 else 3.6)
        figure = Figure(figsize=size, layout="constrained")
        axes = list(figure.subplots(*((panels, 1) if narrow else (1, panels)), squeeze=False).flat)
        draw(axes, theme)
        legend = {
            label: handle for axis in axes for handle, label in zip(*axis.get_legend_handles_labels(), strict=True)
        }
        if legend:
            columns = max(1, min(5, (50 if narrow else 110) // (max(map(len, legend)) + 6)))
            figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=columns)
        return [_address(figure, kind) for kind in formats]


def _address(figure: Figure, kind: str) -> str:
    file = io.BytesIO()
    undated = {"Date": None} if kind == "svg" else {"CreationDate": None}
    figure.savefig(file, format=kind, transparent=True, metadata=undated)
    media = "image/svg+xml" if kind == "svg" else "application/pdf"
    return f"data:{media};base64,{base64.b64encode(file.getvalue()).decode()}"
