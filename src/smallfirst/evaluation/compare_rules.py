"""Judging rules on a recording. A proxy counts as one that picks the model before any decoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from smallfirst.cascade.replay_runner import learning_rows, signal_costs
from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.core.progress import progress
from smallfirst.evaluation.comparison import Comparison, ModelResult, RuleRanking, RuleResult
from smallfirst.models.engine import Hardware
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import Replay
from smallfirst.rules.auto import Auto
from smallfirst.rules.consistency import Consistency
from smallfirst.rules.paid_rules import paid_forms
from smallfirst.rules.proxy_router import Router
from smallfirst.rules.rule import Rule, scores
from smallfirst.rules.rule_registry import ORACLE, PROXY, lacking, make_rule
from smallfirst.rules.rule_training import MIN_GROUPS, can_learn, fitted, out_of_fold
from smallfirst.stats.bootstrap import interval, resampled_areas
from smallfirst.stats.deferral_curves import Curve, auroc

DEFAULT_RULES = (
    "chow-sum",
    "chow-average",
    "chow-quantile-0",
    "chow-quantile-0.4",
    "chow-quantile-0.8",
    "chow-quantile-best",
    "margin",
    "entropy",
    "post-hoc-quantile",
    "post-hoc-embed-1",
    "post-hoc-embed-1+2",
    "auto",
)
RATES = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class ProxyRouting:
    """A proxy's ranking, and the split that keeps its learning rows out of the report."""

    split: tuple[Mask, Mask] | None
    ranking: RuleRanking


def compare_rules(
    replay: Replay,
    names: Sequence[str] | None,
    runs: int,
    recipe: str,
    seed: int,
    router: ProxyRouting | None = None,
    ready: Mapping[str, RuleRanking] | None = None,
) -> Comparison:
    """The replay's first and last models are the small and the large. Random and oracle are always there.

    `ready` are the rankings of rules that were fitted on other rows.
    """
    if len(replay.models) < 2:
        raise SmallfirstError("compare needs two models, and there is one. Record another, or name both with -m.")
    rules = {name: make_rule(name, recipe) for name in names or DEFAULT_RULES if name not in (ORACLE, PROXY, "random")}
    rules = _with_paid_forms(rules, replay, asked=bool(names))
    if PROXY in (names or ()) and not router:
        raise SmallfirstError("The rule proxy needs a proxy. Give one with --proxy.")
    split = router.split if router else replay.train_and_test()
    reported = replay.take(split[1]) if split else replay
    small, large = reported.quality[0], reported.quality[-1]
    rankings, left_out = {"random": RuleRanking([np.zeros(len(reported))]), **(ready or {})}, {}
    with progress("Comparing rules", len(rules), quiet=True) as advance:
        for name, rule in rules.items():
            ranking = _rank(rule, replay, split, runs, seed)
            if isinstance(ranking, str):
                left_out[name] = ranking
            else:
                rankings[name] = ranking
            advance(1)
    if router:
        rankings[PROXY] = router.ranking
    rankings[ORACLE] = RuleRanking([small - large])

    areas = resampled_areas(
        [run for ranking in rankings.values() for run in ranking.runs], small, large, reported.groups, seed
    )
    by_rule = np.split(areas, np.cumsum([len(ranking.runs) for ranking in rankings.values()])[:-1])
    return Comparison(
        small=replay.models[0].name,
        large=replay.models[-1].name,
        rows=len(reported),
        judged="on the test rows" if split else "out of fold",
        metric=replay.manifest.scoring.metric,
        agreement_with=replay.manifest.scoring.agreement_with,
        cost_unit=replay.unit,
        models={model.name: _model_result(reported, index) for index, model in enumerate(replay.models)},
        rules={
            name: _rule_result(ranking, reported, resampled.mean(axis=0), areas[0])
            for (name, ranking), resampled in zip(rankings.items(), by_rule, strict=True)
        },
        left_out=left_out,
        replay=reported,
        rankings=rankings,
    )


def _with_paid_forms(rules: dict[str, Rule], replay: Replay, asked: bool) -> dict[str, Rule]:
    """`consistency` is judged at each number of samples, on the model's own answers. By default so is a verifier."""
    judged = {}
    for name, rule in rules.items():
        paid = isinstance(rule, Consistency) or (isinstance(rule, Auto) and not asked)
        forms = [form for form in paid_forms(rule, replay, 0) if not form.votes] if paid else []
        if isinstance(rule, Consistency) and forms:
            judged[name] = forms.pop()
        else:
            judged[name] = rule
        judged |= {f"{form.name}-{form.count}" if isinstance(form, Consistency) else form.name: form for form in forms}
    return judged


def _cost_curve(ranking: RuleRanking, replay: Replay) -> list[float] | None:
    """At each deferral rate, as a share of the large model's cost."""
    large = replay.cost[-1]
    before_small = ranking.seconds_before is not None
    if not replay.unit or not large.any() or before_small or np.isnan(ranking.signal_cost):
        return None
    kept = replay.start_cost(-1) if ranking.reads_next_model else np.zeros(len(replay))
    deferring = np.mean([Curve.of(run, kept, large).at(RATES) for run in ranking.runs], axis=0)
    return list(((replay.cost[0].mean() + ranking.signal_cost + deferring) / large.mean()).round(6).tolist())


def _rank(rule: Rule, replay: Replay, split: tuple[Mask, Mask] | None, runs: int, seed: int) -> RuleRanking | str:
    """The rule's scores for the reported rows, or why it has none."""
    rows = learning_rows(rule, replay, 0, -1, seed)
    if reason := lacking(rule, rows.outputs):
        return reason
    if not can_learn(rule, rows.take(split[0]) if split else rows):
        return f"needs {MIN_GROUPS} different inputs or groups to learn from"
    if split:
        tested = rows.outputs.take(split[1])
        parts = [(split[0], seed + run) for run in range(runs if rule.learns else 1)]
        of_runs = [scores(copy, tested) for copy in fitted(rule, rows, parts)]
    else:
        of_runs = out_of_fold(rule, rows, runs)
    paid = signal_costs(rule, replay, 0)[split[1] if split else slice(None)]
    return RuleRanking(of_runs, rule.learns, rule.reads_next_model, signal_cost=float(paid.mean()))


def _model_result(replay: Replay, index: int) -> ModelResult:
    known = ~np.isnan(replay.value[index])
    cost = float(replay.cost[index].mean()) if replay.unit else None
    return ModelResult(
        float(replay.quality[index].mean()),
        cost,
        float(np.average(replay.value[index][known], weights=replay.weight[known])) if known.any() else None,
    )


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _rule_result(ranking: RuleRanking, replay: Replay, resampled: Floats, at_random: Floats) -> RuleResult:
    small, large = replay.quality[0], replay.quality[-1]
    in_corpus = [Curve.of(run, -replay.totals(0), -replay.totals(-1)) for run in ranking.runs if replay.weighted]
    curves = [Curve.of(run, small, large) for run in ranking.runs]
    areas = [curve.area for curve in curves]
    return RuleResult(
        auc_df=float(np.mean(areas)),
        auc_df_interval=interval(resampled),
        auc_df_deviation=float(np.std(areas, ddof=1)) if len(areas) > 1 else None,
        over_random=round(float(np.mean(areas) - (small.mean() + large.mean()) / 2), 14) + 0.0,
        over_random_interval=interval(np.round(resampled - at_random, 14)),
        apgr=_mean([curve.apgr for curve in curves]),
        corpus_apgr=_mean([curve.apgr for curve in in_corpus]),
        cpt50=_mean([curve.cpt(0.5) for curve in curves]),
        cpt80=_mean([curve.cpt(0.8) for curve in curves]),
        auroc=_mean([auroc(-run, large > small) for run in ranking.runs]),
        missing_signals=int((ranking.runs[0] == -np.inf).sum()),
        curve=np.mean([curve.at(RATES) for curve in curves], axis=0).round(6).tolist(),
        cost_curve=_cost_curve(ranking, replay),
    )


def route(router: Router, path: StrPath, replay: Replay) -> ProxyRouting:
    """Every rule is then judged on the rows that the proxy never learned from, and may learn from the others."""
    unseen = ~router.learned(replay)
    split = replay.train_and_test()
    split = (split[0], split[1] & unseen) if split else None if unseen.all() else (~unseen, unseen)
    rows = split[1] if split else unseen
    if not rows.any():
        raise SmallfirstError(f"The proxy learned from every row that {path} would judge it on. Give other rows.")
    judged = router.on(RecordingReader(path), replay.take(rows), Hardware())
    return ProxyRouting(split, RuleRanking([judged.proxy_score], seconds_before=float(judged.proxy_seconds.mean())))
