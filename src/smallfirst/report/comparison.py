"""The report of `compare`."""

from pathlib import Path

from smallfirst.cascade.by_label import label_table
from smallfirst.cascade.cascade import Cascade
from smallfirst.evaluation.comparison import LEGEND, Comparison
from smallfirst.report import plots
from smallfirst.report.examples import deferred_first
from smallfirst.report.page import write_page


def write_report(path: Path, comparison: Comparison, cascade: Cascade | str, recording: Path) -> None:
    """`cascade` is what `fit` finds by default, or why it finds none."""
    ranked = plots.best_first(comparison)
    write_page(
        path,
        "comparison.html",
        comparison=comparison,
        verdict=_verdict(cascade),
        promise=cascade
        if isinstance(cascade, str)
        else cascade.fitted.summary.headline().replace(" was written", " remains"),
        labels=None if isinstance(cascade, str) else cascade.expected.labels and label_table(cascade.expected.labels),
        best=_best_rule(comparison, ranked),
        curves=plots.curves(comparison),
        legend=LEGEND,
        length_bias=plots.length_bias(comparison),
        deferred=deferred_first(comparison, [*ranked, "oracle"], recording),
    )


def _verdict(cascade: Cascade | str) -> str:
    if isinstance(cascade, str):
        return "This recording cannot tell whether a cascade pays"
    saving = 1 - (cascade.expected.relative_cost or 0)
    rule = cascade.fitted.stages[0].rule
    return {
        "cascade": f"A cascade pays: it saves {saving:.0%} with the rule {rule.name if rule else ''}",
        "single-model": f"The small model alone is enough, and saves {saving:.0%}",
        "does-not-pay": "A cascade does not pay here",
        "too-few-rows": "There are too few rows to promise that a cascade pays",
    }[cascade.verdict]


def _best_rule(comparison: Comparison, ranked: list[str]) -> str:
    if not ranked:
        return "No rule could score these outputs."
    best = comparison.rules[ranked[0]]
    text = f"The rule with the highest AUC-DF is {ranked[0]}"
    if best.over_random_interval[0] <= 0:
        return f"{text}, but it is not clearly better than deferring at random."
    if best.cpt50 is None or best.cpt80 is None:
        return f"{text}."
    return (
        f"{text}. It recovers half of the gap between the models by deferring {best.cpt50:.0%} of the inputs, and "
        f"four fifths by deferring {best.cpt80:.0%}."
    )
