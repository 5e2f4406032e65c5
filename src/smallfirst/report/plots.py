"""The figures of a comparison."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from smallfirst.core.formatting import shown
from smallfirst.evaluation.compare_rules import RATES
from smallfirst.evaluation.comparison import Comparison
from smallfirst.evaluation.diagnostics import LengthBias, relative_costs
from smallfirst.report.figure import Picture, Theme, line_style, picture
from smallfirst.rules.output_features import LEVELS

MAX_LINES = 7
LENGTH_LINES = 5
FIRST_DRAWN = (
    "chow-sum",
    "chow-average",
    "auto",
    "proxy",
    "post-hoc-quantile",
    "post-hoc-embed-1",
    "post-hoc-embed-1+2",
)
LENGTH_RULES = ("chow-sum", "chow-average", "chow-quantile-0", "chow-quantile-0.8")  # as in the paper's Figure 4
DEFERRAL_RATES = (0.1, 0.3, 0.5)


def best_first(comparison: Comparison) -> list[str]:
    """The rules that can run live."""
    names = [name for name in comparison.rules if name not in ("random", "oracle")]
    return sorted(names, key=lambda name: -comparison.rules[name].auc_df)


def _drawn(comparison: Comparison, first: tuple[str, ...], most: int) -> list[str]:
    ranked = best_first(comparison)
    preferred = [name for name in first if name in ranked]
    return list(dict.fromkeys([*preferred, *ranked]))[:most]


def _style(comparison: Comparison, theme: Theme, rule: str) -> dict[str, Any]:
    """A rule keeps its colour from figure to figure."""
    drawn = [*_drawn(comparison, FIRST_DRAWN, MAX_LINES), *_drawn(comparison, LENGTH_RULES, LENGTH_LINES), rule]
    return line_style(theme, rule, list(dict.fromkeys(drawn)).index(rule))


def curves(comparison: Comparison) -> Picture:
    replay = comparison.replay
    priced = bool(replay.unit and replay.cost[-1].any())

    def draw(axes: list[Any], theme: Theme) -> None:
        for rule in [*_drawn(comparison, FIRST_DRAWN, MAX_LINES), "random", "oracle"]:
            style = _style(comparison, theme, rule)
            axes[0].plot(RATES, comparison.rules[rule].curve, **style)
            if priced:
                axes[1].plot(relative_costs(comparison, rule), comparison.rules[rule].curve, **style)
        if priced:
            axes[1].plot(
                1, comparison.models[comparison.large].quality, "D", color=theme.ink, label="large model alone"
            )
        for axis, label in zip(axes, ("deferral rate", "cost, as a share of the large model's"), strict=False):
            axis.set(xlabel=label, ylabel=comparison.measure)
            axis.xaxis.set_major_formatter(PercentFormatter(1))

    caption = "The lowest scores are deferred first. A curve that rises early needs the large model least."
    cost = " Cost counts the small model on every input, and any part of the large model that a rule reads."
    return picture("deferral-curves", caption + (cost if priced else ""), draw, 2 if priced else 1)


def length_bias(comparison: Comparison) -> list[Picture]:
    bias = LengthBias(comparison)
    if not bias.varies:
        return []
    rules = [*_drawn(comparison, LENGTH_RULES, LENGTH_LINES), "oracle"]

    def by_score(axes: list[Any], theme: Theme) -> None:
        for rule in rules:
            axes[0].plot(*bias.by_score_quantile(rule), marker=".", **_style(comparison, theme, rule))
        axes[0].set(xlabel="score quantile (deferred first at the left)", ylabel="mean output length in tokens")
        means = bias.probability_by_position()
        axes[1].plot(np.arange(1, len(means) + 1), means, color=theme.ink, marker="." if len(means) < 30 else "")
        axes[1].set(xlabel="token position", ylabel="mean probability")
        axes[1].xaxis.set_major_locator(MaxNLocator(integer=True))

    def of_deferred(axes: list[Any], theme: Theme) -> None:
        for axis, rate in zip(axes, DEFERRAL_RATES, strict=True):
            for rule in rules:
                axis.ecdf(bias.of_deferred(rule, rate), **_style(comparison, theme, rule))
            axis.set(title=f"{rate:.0%} deferred", xlabel="output length in tokens", ylim=(0, 1.02))
            axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes[0].set(ylabel="share of the deferred, up to that length")

    areas, correlations = bias.by_level()

    def by_level(axes: list[Any], theme: Theme) -> None:
        axes[0].plot(LEVELS, areas, marker=".", color=theme.colours[0], label="chow-quantile")
        axes[0].axhline(comparison.rules["random"].auc_df, **line_style(theme, "random", 0))
        axes[0].set(xlabel="quantile level", ylabel="AUC-DF")
        axes[1].plot(LEVELS, np.array(correlations, dtype=float), marker=".", color=theme.colours[0])
        axes[1].set(xlabel="quantile level", ylabel="correlation of the score with length", ylim=(-1, 1))

    def by_length(axes: list[Any], theme: Theme) -> None:
        for index, name in ((0, comparison.small), (-1, comparison.large)):
            if found := bias.quality_by_length(index):
                label = f"{name[-40:]} (correlation {shown(found[2], '.2f')})"
                axes[0].plot(*found[:2], marker=".", color=theme.colours[-index], label=label)
        axes[0].set(xlabel="length of the model's own output in tokens", ylabel=f"mean {comparison.measure}")

    return [
        picture(
            "length-by-score",
            "Left: a line that falls belongs to a rule that defers long outputs first; the oracle shows how much of "
            "that is deserved. Right: the small model's confidence along its outputs.",
            by_score,
            2,
        ),
        picture(
            "lengths-of-deferred", "A line further right belongs to a rule that defers longer outputs.", of_deferred, 3
        ),
        picture(
            "quantile-levels",
            "Each level of Chow-Quantile. The peak here is chosen in hindsight; chow-quantile-best is not.",
            by_level,
            2,
        ),
        picture("quality-by-length", "Where this slopes, length is a real signal and not only a bias.", by_length),
    ]
