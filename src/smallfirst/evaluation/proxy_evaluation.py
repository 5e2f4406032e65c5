"""The paper's four uses of a proxy, each beside its rivals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.files import StrPath
from smallfirst.core.formatting import count, shown, table
from smallfirst.core.money_formatting import format_cost
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.evaluation.compare_rules import RATES
from smallfirst.evaluation.proxy_rivals import RIVALS, ProxyScores, observe, observe_foreign, proxy_label
from smallfirst.metrics.rescoring import scored_replay
from smallfirst.proxies import proxy_targets as targets
from smallfirst.proxies.fit_proxy import correlations
from smallfirst.proxies.predictor import Predictor
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import Replay
from smallfirst.stats.deferral_curves import Curve, auroc

FOR_DETECTION = ("novelty", "mutual-information", "entropy", "confidence")
REMOVED = np.linspace(0, 0.9, 91)
SHOWN_REMOVED = (10, 20, 50)  # percent

Table = tuple[list[str], list[list[str]]]


@dataclass(frozen=True, repr=False)
class ProxyReport(Tabular):
    """Print it for the tables. `docs/proxies.md` describes the keys of each part."""

    models: list[str]
    rows: int
    measure: str
    seconds: dict[str, float | None]
    targets: dict[str, dict[str, Any]]
    ood: dict[str, dict[str, Any]]
    filtering: dict[str, list[float]]
    allocation: dict[str, dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        """What `smallfirst proxy report --json` prints."""
        return dict(vars(self))

    def tables(self) -> dict[str, tuple[str, Table]]:
        """By use: what the table shows, and the table."""
        times = {name: "-" if value is None else format_cost(value, "seconds") for name, value in self.seconds.items()}
        rivals = [
            [name, *(shown(target["rivals"].get(name)) for target in self.targets.values()), times[name]]
            for name in times
        ]
        by_set = {"held-out": self.targets, **{name: detection["targets"] for name, detection in self.ood.items()}}
        pairs = [
            [
                name,
                *(
                    "{} / {}".format(*(shown(imitation.get(target, {}).get(key)) for key in ("spearman", "pearson")))
                    for target in self.targets
                ),
            ]
            for name, imitation in by_set.items()
            if any(target["spearman"] is not None for target in imitation.values())
        ]
        tables = {
            "imitation": ("Imitation: the proxy's Spearman / Pearson", (["inputs", *self.targets], pairs)),
            "rivals": (
                "Spearman with each target on the held-out rows, and time",
                (["scored by", *self.targets, "time"], rivals),
            ),
        }
        if self.ood:
            rows = [[name, *(shown(detection["by"].get(name)) for detection in self.ood.values())] for name in times]
            tables["ood"] = ("Telling foreign inputs from held-out ones: AUROC", (["scored by", *self.ood], rows))
        rows = [
            [name, *(f"{curve[share]:.4f}" for share in (0, *SHOWN_REMOVED))] for name, curve in self.filtering.items()
        ]
        header = ["scored by", "all", *(f"{share}% removed" for share in SHOWN_REMOVED)]
        tables["filtering"] = (f"Filtering: {self.measure} as the worst are removed", (header, rows))
        if self.allocation:
            rows = [
                [name, shown(figures["apgr"]), shown(figures["cpt50"], ".0%"), shown(figures["cost50"], ".0%")]
                for name, figures in self.allocation.items()
            ]
            title = f"Choosing between {' and '.join(self.models)}, in {self.measure}"
            tables["allocation"] = (
                title,
                (["scored by", "APGR", "CPT50", "time at CPT50, of the large model's"], rows),
            )
        return tables

    def _tables(self) -> Tables:
        return {
            name: [dict(zip(header, row, strict=True)) for row in rows].copy
            for name, (_, (header, rows)) in self.tables().items()
        }

    def __repr__(self) -> str:
        parts = [f"{title}\n{table(*content)}" for title, content in self.tables().values()]
        return "\n\n".join(
            [f"{self.models[0]}, on {count(self.rows, 'row')} that the proxy never learned from", *parts]
        )


def report_proxy(
    proxy: Predictor, path: StrPath, foreign: Mapping[str, Sequence[Example]], group: str | None
) -> ProxyReport:
    reader = RecordingReader(path)
    names = list(proxy.saved.models)
    others = [model.name for model in reader.manifest.models if model.quality in reader.manifest.tables]
    if len(names) == 1 and others[-1:] != names:
        names += others[-1:]
    replay = scored_replay(path, names, "seconds", group)
    if not (unseen := proxy.unseen(replay)).any():
        raise SmallfirstError(f"The proxy learned from every row of {path}. Give a recording of other rows.")
    replay = replay.take(unseen)
    model = replay.models[0]
    home = observe(
        proxy, model, reader.examples(replay.examples["id"]), replay.outputs[0], targets.recorded(reader, replay)
    )
    ood = {
        name: _detection(proxy, home, observe_foreign(proxy, model, reader.manifest.scoring, rows))
        for name, rows in foreign.items()
    }
    return ProxyReport(
        models=names,
        rows=len(replay),
        measure="corpus WER" if replay.weighted else replay.measure,
        seconds=home.seconds | {"random": 0.0},
        targets=_imitation(home),
        ood=ood,
        filtering=_filtering(home, replay),
        allocation=_allocation(home, replay) if len(names) > 1 else {},
    )


def _imitation(seen: ProxyScores) -> dict[str, dict[str, Any]]:
    by_target: dict[str, dict[str, Any]] = {}
    for name, predicted in seen.predicted.items():
        if name == targets.NOVELTY:
            continue
        truth = seen.truth.get(name, np.full(len(predicted), np.nan))
        rivals = {
            rival: correlations(scores, targets.TARGETS[name].good * truth)["spearman"]
            for rival, scores in seen.scores.items()
        }
        by_target[name] = {**correlations(predicted, truth), "rivals": rivals | {"random": 0.0}}
    return by_target


def _detection(proxy: Predictor, home: ProxyScores, foreign: ProxyScores) -> dict[str, Any]:
    by: dict[str, float | None] = {}
    for name in (name for name in home.scores if name in foreign.scores):
        scores = np.r_[home.scores[name], foreign.scores[name]]
        is_foreign = np.arange(len(scores)) >= len(home.scores[name])
        known = ~np.isnan(scores)
        by[name] = auroc(-scores[known], is_foreign[known])
    label = proxy_label(proxy.preferred(FOR_DETECTION))
    return {
        "auroc": by[label],
        "rows": len(foreign.scores[label]),
        "by": by | {"random": 0.5},
        "targets": _imitation(foreign),
    }


def _ranked(scores: Floats) -> Floats:
    return np.where(np.isnan(scores), -np.inf, scores)


def _filtering(home: ProxyScores, replay: Replay) -> dict[str, list[float]]:
    totals = replay.totals(0)
    weights = replay.weight
    each = totals / weights
    rankings = home.scores | {"random": np.zeros(len(replay)), "oracle": -each if replay.weighted else each}
    by_scorer = {}
    for name, scores in rankings.items():
        left, weight = (Curve.of(_ranked(scores), values, 0 * values).at(REMOVED) for values in (totals, weights))
        by_scorer[name] = (left / weight).tolist()
    return by_scorer


def _allocation(home: ProxyScores, replay: Replay) -> dict[str, dict[str, Any]]:
    sign = -1 if replay.weighted else 1
    small, large = (sign * replay.totals(model) / replay.weight.mean() for model in (0, -1))
    cheap = replay.cost[0]
    dear = replay.cost[-1]
    by_scorer = {}
    for name, scores in (home.scores | {"random": np.zeros(len(replay)), "oracle": small - large}).items():
        curve = Curve.of(_ranked(scores), small, large)
        costs = None
        if replay.unit and dear.any():
            scoring = home.seconds.get(name) or 0.0
            # A rival that reads the output has run the small model on every input, and its seconds say so.
            kept = np.zeros(len(replay)) if name in RIVALS.values() else cheap
            costs = Curve.of(_ranked(scores), scoring + kept, scoring + dear).at(RATES) / dear.mean()
        half = curve.cpt(0.5)
        by_scorer[name] = {
            "apgr": curve.apgr,
            "cpt50": half,
            "cost50": None if costs is None or half is None else float(np.interp(half, RATES, costs)),
            "curve": (sign * curve.at(RATES)).tolist(),
            "costs": None if costs is None else costs.tolist(),
        }
    return by_scorer
