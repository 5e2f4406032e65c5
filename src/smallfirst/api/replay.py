"""`compare`, `fit` and `check`, which replay a recording and run no model."""

import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from smallfirst.api.proxy import Proxy
from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.target import Floors, Target, floors_of
from smallfirst.core.errors import SmallfirstError, require_positive, require_seed
from smallfirst.core.files import StrPath
from smallfirst.core.when import When
from smallfirst.engines.base import Hardware
from smallfirst.evaluation.check import Check, check_cascade
from smallfirst.evaluation.compare import compare_rules
from smallfirst.evaluation.comparison import Comparison
from smallfirst.evaluation.routing import route
from smallfirst.fitting import cut
from smallfirst.fitting.fit import fit_cascade
from smallfirst.fitting.student import StudentOptions
from smallfirst.recording.recording import Reader
from smallfirst.recording.replay import load_replay
from smallfirst.report.page import report_at
from smallfirst.rules.registry import make_rule
from smallfirst.rules.router import Router


def compare(
    recording: StrPath,
    *,
    models: Sequence[str] | None = None,
    rules: Sequence[str] | None = None,
    runs: int = 5,
    recipe: str = "fast",
    proxy: Proxy | StrPath | None = None,
    report: StrPath | None = None,
    seed: int = 0,
    group: str | None = None,
) -> Comparison:
    """Judge deferral rules between two `models`: by default the recording's first and last.

    `report` names an HTML file to write.
    """
    require_positive(runs=runs)
    if models and len(models) != 2:
        raise SmallfirstError("compare takes two models, or none for the first and the last: -m SMALL -m LARGE.")
    if report:
        report_at(Path(report)).check()
    replay, router = load_replay(recording, models, group=group), None
    if proxy is not None:
        router = route(_router(proxy), recording, replay)
    comparison = compare_rules(
        replay, [rules] if isinstance(rules, str) else rules, runs, recipe, require_seed(seed), router
    )
    if report:
        from smallfirst.report.comparison import write_report

        pair = (
            load_replay(recording, [comparison.small, comparison.large], group=group)
            if len(replay.models) > 2
            else replay
        )
        try:
            answer: Cascade | str = fit_cascade(pair, Target.of(None, None, None, None, 0.9), make_rule("auto"), seed)
        except SmallfirstError as reason:
            answer = str(reason)
        write_report(Path(report), comparison, answer, Path(recording))
    return comparison


def fit(
    recording: StrPath,
    *,
    keep: float | None = None,
    max_drop: float | None = None,
    budget: float | None = None,
    defer: float | None = None,
    confidence: float = 0.9,
    rule: str = "auto",
    recipe: str = "fast",
    proxy: Proxy | StrPath | None = None,
    proxy_cost: float | None = None,
    models: Sequence[str] | None = None,
    seed: int = 0,
    group: str | None = None,
    distinct: bool = False,
    student: str | None = None,
    tune: bool = False,
    student_price: float | None = None,
    since: When | None = None,
    min_recall: Floors = None,
    min_precision: Floors = None,
    review: StrPath | None = None,
) -> Cascade:
    """The cheapest cascade that keeps a promise (`keep`, `max_drop`), or the best within a limit (`budget`, `defer`).

    With no target it keeps 95% of the last model's quality. With a `proxy`, inputs may skip the model that it
    imitates. `proxy_cost` is its price for one input, where costs are money. `distinct` keeps one row for each
    input, for files whose repeats are mere copies. `since` keeps the rows from a date or an age such as "14d" on.

    With one model, a student is trained to go before it. `student` is "auto", "none", "ngrams" or an encoder, which
    `tune` fine-tunes. `student_price` is for an hour of this machine, where costs are money.

    `min_recall` and `min_precision`, such as {"spam": 0.9}, are promised too. With `max_drop`, `review` names a
    spreadsheet for the test rows on which the answers differ. Once it is filled in, the promise is against the truth.
    """
    target = Target.of(keep, max_drop, budget, defer, confidence).with_floors(floors_of(min_recall, min_precision))
    if target.floors and proxy is not None:
        raise SmallfirstError("A proxy is not tried under --min-recall or --min-precision. Drop one of them.")
    chosen = make_rule(rule, recipe)
    if proxy_cost is not None and (proxy is None or not 0 <= proxy_cost < math.inf):
        raise SmallfirstError("--proxy-cost is the price of one input for the --proxy, such as 0.000001. Give both.")
    replay = load_replay(recording, models, group=group)
    if since is not None:
        replay = cut.since(replay, since)
    if distinct:
        replay = cut.distinct_inputs(replay)
    router = None
    if proxy is not None:
        router = _router(proxy, proxy_cost)
        replay = router.on(Reader(recording), replay, Hardware(), honest=True)
    options = StudentOptions.of(replay, student and os.fspath(student), tune, student_price)
    return fit_cascade(replay, target, chosen, require_seed(seed), router, options, Path(review) if review else None)


def _router(proxy: Proxy | StrPath, price: float | None = None) -> Router:
    return Router.of((proxy if isinstance(proxy, Proxy) else Proxy.load(proxy)).predictor, price)


def check(
    cascade: Cascade | StrPath, recording: StrPath, *, split: str | None = None, rules: Collection[str] = ()
) -> Check:
    """Replay a cascade on one `split`, or on "all". By default that is the test rows, if there are any."""
    return check_cascade(
        cascade if isinstance(cascade, Cascade) else Cascade.load(cascade, rules=rules), recording, split
    )
