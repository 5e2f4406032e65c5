"""The tables. Intervals are 95%, from resampling whole talks or speakers, and differences are paired."""

import numpy as np

from benchmarks.common import markdown, spread
from benchmarks.proxy_paper import speech
from benchmarks.proxy_paper.heads import HEADS
from benchmarks.proxy_paper.translation import DOMAINS, HOME, TARGETS
from smallfirst.proxies.proxy_targets import TARGETS as KINDS
from smallfirst.stats.bootstrap import interval
from smallfirst.stats.deferral_curves import Curve, auroc, pearson, spearman

RESAMPLES = 1000
REMOVED = 0.2


def resampled(columns, seed):
    groups = [np.flatnonzero(columns["group"] == group) for group in np.unique(columns["group"])]
    random = np.random.default_rng(seed)
    for _ in range(RESAMPLES):
        rows = np.concatenate([groups[drawn] for drawn in random.integers(len(groups), size=len(groups))])
        yield Rows(columns, rows)


class Rows:
    def __init__(self, columns, rows):
        self.columns, self.rows = columns, rows

    def __getitem__(self, name):
        return self.columns[name][self.rows]


def estimate(statistic, *sets, style=".3f"):
    draws = [statistic(*drawn) for drawn in zip(*(resampled(own, seed) for seed, own in enumerate(sets)), strict=True)]
    low, high = interval(np.array([draw for draw in draws if draw is not None]))
    return f"{statistic(*sets):{style}} ({low:{style}} to {high:{style}})"


def beside(statistic, names, rival, *sets, style=".3f"):
    """Each scorer's figure, and its difference from the rival's."""
    return [
        [
            name,
            estimate(lambda *rows, name=name: statistic(name, *rows), *sets, style=style),
            ""
            if name == rival
            else estimate(
                lambda *rows, name=name: statistic(name, *rows) - statistic(rival, *rows), *sets, style="+" + style
            ),
        ]
        for name in (*names, rival)
    ]


def goodness(rows, name):
    """Higher where the model is expected to do well."""
    return -rows[name] if name == "length" else KINDS[name.split()[-1]].good * rows[name]


def imitation(by_set):
    rows = []
    for name, columns in by_set.items():
        for head in HEADS if "true quality" in columns else ():
            cells = [
                estimate(
                    lambda own, head=head, target=target: spearman(own[f"{head}: {target}"], own[f"true {target}"]),
                    columns,
                    style=".2f",
                )
                for target in TARGETS
            ]
            rows.append([name, head, *cells])
    validation = [
        ["validation", head, *(f"{by_set[HOME][f'validation {head}: {target}']:.3f}" for target in TARGETS)]
        for head in HEADS
    ]
    return markdown(["Spearman on", "head", *TARGETS], [*validation, *rows])


def detection(by_set):
    def area(name, home, foreign):
        scores = np.r_[goodness(home, name), goodness(foreign, name)]
        return auroc(-scores, np.arange(len(scores)) >= len(home["group"]))

    def mean_area(name, home, *foreign):
        return np.mean([area(name, home, one) for one in foreign])

    rival = "decoded mutual-information"
    names = [f"{head}: {target}" for head in HEADS for target in ("entropy", "mutual-information")]
    names += ["novelty", "decoded confidence", "decoded entropy"]
    rows = [
        [name, *(f"{area(name, by_set[HOME], by_set[domain]):.2f}" for domain in DOMAINS), *means]
        for name, *means in beside(mean_area, names, rival, *by_set.values(), style=".2f")
    ]
    return markdown(["AUROC by", *DOMAINS, "mean", "less the ensemble's"], rows)


def kept_mean(scores, values, weights):
    kept = np.argsort(scores, kind="stable")[round(REMOVED * len(scores)) :]
    return values[kept].sum() / weights[kept].sum()


def uses(home):
    def correlation(name, rows):
        return spearman(goodness(rows, name), rows["true quality"])

    def filtered(name, rows):
        return 100 * kept_mean(goodness(rows, name), rows["true quality"], np.ones(len(rows["group"])))

    def allocated(name, rows):
        return Curve.of(goodness(rows, name), rows["true quality"], rows["large quality"]).area * 100

    names = [*(f"{head}: quality" for head in HEADS), "decoded entropy"]
    small, large = (100 * home[f"{model} quality"].mean() for model in ("true", "large"))
    tables = [
        markdown(
            [title, "figure", "less confidence's"], beside(statistic, names, "decoded confidence", home, style=style)
        )
        for title, statistic, style in (
            ("Spearman with BERTScore", correlation, ".3f"),
            (f"BERTScore without the worst {REMOVED:.0%}", filtered, ".2f"),
            ("mean BERTScore over all shares sent to the large model", allocated, ".2f"),
        )
    ]
    return "\n\n".join([f"BERTScore is {small:.2f} for the teacher and {large:.2f} for the large model.", *tables])


def transcription(clips):
    def correlation(target):
        return lambda name, rows: pearson(-goodness(rows, name), rows[f"true {target}"])

    def filtered(name, rows):
        return 100 * kept_mean(goodness(rows, name), rows["true errors"], rows["words"])

    def proxies(*targets):
        return [*(f"{head}: {target}" for head in speech.HEADS for target in targets), "length"]

    rival = "decoded confidence"
    tables = [
        markdown(
            [f"Pearson with {target}", "figure", "less confidence's"],
            beside(correlation(target), proxies(target), rival, clips),
        )
        for target in speech.TARGETS
    ]
    rows = beside(filtered, proxies(*speech.TARGETS), rival, clips, style=".2f")
    whole = f"Corpus WER is {clips['true errors'].sum() / clips['words'].sum():.2%} on {len(clips['group']):,} clips."
    return "\n\n".join(
        [whole, *tables, markdown([f"WER without the worst {REMOVED:.0%}", "%", "less confidence's"], rows)]
    )


def speed(seconds):
    rows = [
        [name, f"{1000 * np.median(turns):.1f}", spread(turns / seconds["proxy"], ".1f")]
        for name, turns in seconds.items()
    ]
    return markdown(["scored by", "ms a sentence", "over the proxy's"], rows)
