"""The report of `fit` and of `compare`: the decision first, and then the rules' curves."""

import datetime
from pathlib import Path

from smallfirst.cascade.replay_runner import ReplayRunner, signal_costs
from smallfirst.evaluation.compare_rules import compare_rules
from smallfirst.evaluation.comparison import LEGEND, Comparison, RuleRanking
from smallfirst.fitting.fit_cascade import FitResult
from smallfirst.report import plots
from smallfirst.report.approval import Approval
from smallfirst.report.html_page import write_page
from smallfirst.report.report_examples import deferred_first
from smallfirst.rules.agreement import SecondOpinion
from smallfirst.rules.proxy_router import RouteOnly


def write_report(path: Path, decision: Approval | str, comparison: Comparison | None = None, seed: int = 0) -> None:
    """A text in place of the decision says why there is none. Without a comparison, the cascade's own rule is drawn."""
    whole = comparison is not None
    replay = comparison.replay if comparison else decision.fit.tested if isinstance(decision, Approval) else None
    about = {"name": _task_name(replay.path if replay else None), "today": datetime.date.today()}
    if comparison is None:
        assert isinstance(decision, Approval)
        if len(decision.fit.tested.models) == 1:  # a cache alone has no curve
            write_page(path, "report.html", decision=decision, comparison=None, whole=False, **about)
            return
        comparison = _on_test_rows(decision.fit, seed)
    ranked = plots.best_first(comparison)
    write_page(
        path,
        "report.html",
        decision=decision,
        comparison=comparison,
        whole=whole,
        **about,
        best=_best_rule(comparison, ranked),
        curves=plots.curves(comparison),
        legend=LEGEND,
        length_bias=plots.length_bias(comparison) if whole else [],
        deferred=deferred_first(comparison, [*ranked, "oracle"]) if whole else {},
    )


def _task_name(recording: Path | None) -> str:
    """A home and a plan keep each recording in its task's folder."""
    folder = (recording or Path()).resolve()
    return folder.parent.name if folder.name == "recording" else folder.name


def _on_test_rows(fit: FitResult, seed: int) -> Comparison:
    """Between the first stage that can keep an answer, and the last model."""
    tested = fit.tested
    stages = fit.cascade.fitted.stages
    models = [[model.name for model in tested.models].index(stage.model) for stage in stages]
    last = len(tested.models) - 1
    for place, stage in enumerate(stages):
        if stage.rule and not isinstance(stage.rule, SecondOpinion | RouteOnly):
            small = models[place]
            scores = ReplayRunner(tested).scores(stage.rule, small, models[place + 1], models[:place])
            paid = signal_costs(stage.rule, tested, small).mean() + tested.cost[models[:place]].mean(axis=1).sum()
            ranking = RuleRanking([scores], reads_next_model=stage.rule.reads_next_model, signal_cost=float(paid))
            ready = {f"{stage.rule.name}, as fitted": ranking}
            return compare_rules(tested.of_models([small, last]), ["chow-sum"], 1, "fast", seed, ready=ready)
    small = 0 if models[0] == last else models[0]
    return compare_rules(tested.of_models([small, last]), ["chow-sum"], 1, "fast", seed)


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
