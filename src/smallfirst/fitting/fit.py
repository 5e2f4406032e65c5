"""From a recording and a target to a cascade."""

from collections.abc import Callable

import numpy as np

from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.fitted import Fitted
from smallfirst.cascade.form import RequestForm
from smallfirst.cascade.policy import Policy, with_common_settings
from smallfirst.cascade.replayed import Outcome, Replayed, seen_by
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.summary import Alternative, Measured, Summary, Verdict
from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log
from smallfirst.fitting import promise
from smallfirst.fitting.chain import Chain, Gate
from smallfirst.fitting.cut import cut, cut_around, has_unseen_rows, nothing_to_learn
from smallfirst.fitting.gates import fit_gates, fit_route
from smallfirst.fitting.limit import best_within
from smallfirst.fitting.search import Trials, search
from smallfirst.recording.recording import Reader
from smallfirst.recording.replay import Replay
from smallfirst.rules.auto import Auto
from smallfirst.rules.base import Rule
from smallfirst.rules.fixed import ChowSum
from smallfirst.rules.learning import MAX_LEARNING_ROWS
from smallfirst.rules.registry import lacking
from smallfirst.rules.router import RouteOnly, Router
from smallfirst.stats.folds import portion

AUTO_LEARNS_FROM = 150  # rows; fewer are better spent on testing a simple rule
OTHER_KEEPS = (0.9, 0.95, 0.98, 0.99)
REMEMBERED_ROWS = 256
REMEMBERED_SCORES = 4096
TRUNCATED_SHARE = 0.02


def fit_cascade(replay: Replay, target: Target, rule: Rule, seed: int, router: Router | None = None) -> Cascade:
    """With a router, the replay holds its scores."""
    _require_fittable(replay, rule, router)
    replay, settings = with_common_settings(replay)
    policy = Policy.for_traffic(replay)
    replay = policy.applied(replay)
    split = replay.train_and_test()
    # A train row whose input is also a test row's may not learn, but it is traffic like any other, and still tests.
    rows = replay.take(~split[1]) if split else replay
    may_learn = split[0][~split[1]] if split else np.ones(len(rows), dtype=bool)
    if isinstance(rule, Auto) and len(rows) < AUTO_LEARNS_FROM:
        rule = ChowSum()
    router = router if router and has_unseen_rows(router, rows, target) else None
    if router:
        learning, tested = cut_around(router.learned(rows), rows, may_learn, seed)
    else:
        learning, tested = cut(rows, may_learn, target, rule, seed)
    gates = fit_gates(rule, learning, seed, per_cost=target.kind != "defer")
    if not gates and not router:
        log.warning(
            "There are no log-probs to defer by, or too few rows to learn from: only single models are tried. "
            "A --proxy can route without log-probs."
        )
    trials, source = _trials(gates, learning, router), Replayed(tested)
    large = Chain(len(rows.models) - 1)

    def certified(promised: Target) -> Chain:
        if learning is not tested:
            line = promise.line_up(trials, learning, promised)
        else:
            line = promise.every_cut(gates, large) if nothing_to_learn(rows, rule) else []
        return promise.cheapest_that_passes(line, source, promised, seed) or large

    chain = certified(target) if target.confidence else best_within(trials, learning, source, target)
    needed = None
    if target.confidence and chain == large:
        # Nothing is certified from here on, so every row may inform the estimate.
        seen = (
            rows.take(portion(rows.groups, MAX_LEARNING_ROWS / len(rows), seed))
            if len(rows) > MAX_LEARNING_ROWS
            else rows
        )
        hopes = trials if learning is seen else _trials(fit_gates(rule, seen, seed, per_cost=True), seen, router)
        needed = promise.rows_needed(hopes, seen, target, len(tested) / len(rows), len(rows))
    stages = chain.stages(rows)
    if router and not any(stage.skip for stage in stages):
        spared = int(router.learned(rows).sum())
        more = f" Without --proxy, some of the {spared:,} rows that it learned from could test too." if spared else ""
        log.info(f"The proxy is left out, since nothing cheaper was found with it.{more}")
    outcome = source.outcome(stages)
    answered_by = np.array(chain.models)[outcome.decisions.stage]
    spared = tested.cost[-1][answered_by != large.model]
    _warn_of_cut_offs(tested)
    summary = Summary(
        verdict=_verdict(chain, large, needed),
        target=target,
        expected=Measured.of(stages, outcome, tested),
        rows=len(rows),
        learning_rows=0 if learning is tested else len(learning),
        rows_needed=needed,
        large_signature=rows.models[-1].signature,
        large_prices=rows.models[-1].prices,
        spared_cost=float(spared.mean()) if len(spared) else None,
        labels=rows.manifest.scoring.labels,
        settings=settings,
        alternatives=_alternatives(certified, target, source) if target.confidence else (),
    )
    form = RequestForm.of(Reader(rows.path)) if rows.path else RequestForm()
    remembered = np.unique(rows.ties)[:REMEMBERED_ROWS]
    scores = _first_scores(stages, outcome, seed)
    return Cascade(Fitted(tuple(stages), rows.manifest.template, summary, remembered, scores, policy, form))


def _warn_of_cut_offs(tested: Replay) -> None:
    for model, outputs in zip(tested.models[:-1], tested.outputs, strict=False):
        share = np.mean(outputs.equals("finish_reason", "length") & outputs.unacceptable())
        if share > TRUNCATED_SHARE:
            log.warning(
                f"{share:.0%} of the answers of {model.name} are cut off by the limit on tokens, and so always defer. "
                "A higher --max-new-tokens might save more."
            )


def _first_scores(stages: list[Stage], outcome: Outcome, seed: int) -> Floats:
    """What a gateway measures drift against."""
    if len(stages) == 1:
        return np.zeros(0, dtype=np.float32)
    scores = np.random.default_rng(seed).permutation(outcome.decisions.first_score)[:REMEMBERED_SCORES]
    return np.sort(scores.astype(np.float32))


def _trials(gates: list[Gate], rows: Replay, router: Router | None) -> Trials:
    route = fit_route(router, rows) if router else None
    if route and not any(isinstance(gate.rule, RouteOnly) for gate in gates):
        gates = [*gates, *fit_gates(RouteOnly(), rows, 0, per_cost=False)]
    return search(gates, rows, route)


def _require_fittable(replay: Replay, rule: Rule, router: Router | None) -> None:
    if isinstance(rule, RouteOnly) and not router:
        raise SmallfirstError("The rule proxy needs a proxy. Give one with --proxy.")
    if len(replay.models) < 2:
        raise SmallfirstError("A cascade needs two models, and there is one. Record another with -m.")
    if replay.unit is None:
        raise SmallfirstError(
            "fit needs the cost of every output, and some have neither a cost nor seconds. "
            "Import the file again with --cost MODEL=X for each model."
        )
    if not replay.cost[-1].any():
        raise SmallfirstError(f"{replay.models[-1].name} costs nothing, so there is nothing to save. Mend its cost.")
    reasons = [lacking(rule, seen_by(rule, replay, model, -1)) for model in range(len(replay.models) - 1)]
    if all(reasons) and not isinstance(rule, Auto):
        raise SmallfirstError(f"The rule {rule.name} {reasons[0]}, and the recording has none. Choose another --rule.")


def _verdict(chain: Chain, large: Chain, rows_needed: int | None) -> Verdict:
    if chain == large:
        return "too-few-rows" if rows_needed else "does-not-pay"
    return "cascade" if chain.rest else "single-model"


def _alternatives(certified: Callable[[Target], Chain], target: Target, source: Replayed) -> tuple[Alternative, ...]:
    replay, found = source.replay, []
    for keep in OTHER_KEEPS:
        other = Target(kind="keep", value=keep, confidence=target.confidence)
        if other != target:
            stages = certified(other).stages(replay)
            cost = source.outcome(stages).decisions.cost.mean() / replay.cost[-1].mean()
            found.append(Alternative(keep=keep, relative_cost=cost, models=tuple(stage.model for stage in stages)))
    return tuple(found)
