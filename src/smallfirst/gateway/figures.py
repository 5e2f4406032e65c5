"""A task's figures, which are plain sums so that hours, tasks and replicas add up, and what follows from them.

| figure | the sum of |
|---|---|
| requests, large_calls | requests; the calls to the large model that ended, in audits too |
| answered, seconds | answers; the time that they took |
| large_timed, large_seconds | the same for the large model's own outputs |
| spent, audit_cost, uncosted | the cost of answers; of audits; answers whose cost is not known |
| large_cost | the large model's cost where it answered |
| spared, spared_fitted, spared_unknown | other answers; their cost by the recording; those for which it has none |
| spared_audits, spared_cost | audits of those answers; the large model's cost on them |
| audits, agreed | scored audits; their agreement |
| unrecorded | rows that a home had to drop |
"""

from collections import defaultdict
from collections.abc import Mapping

from smallfirst.core.messages import Json
from smallfirst.core.prices import CostUnit
from smallfirst.stats.sequence import ConfidenceSequence
from smallfirst.task.answers import measure_name

Figures = Mapping[str, float]

MIN_AUDITS = 10  # before they, and not the recording, say what the large model would have cost


def saving_of(figures: Figures, unit: CostUnit) -> Json:
    sums = defaultdict(float, figures)
    audited = sums["spared_audits"] >= MIN_AUDITS
    spared = sums["spared"] * sums["spared_cost"] / sums["spared_audits"] if audited else sums["spared_fitted"]
    alone = None if sums["spared_unknown"] and not audited else sums["large_cost"] + spared
    return {
        "unit": unit,
        "spent": sums["spent"],
        "audits": sums["audit_cost"],
        "large_alone": alone,
        "share": 1 - (sums["spent"] + sums["audit_cost"]) / alone if alone else None,
        "estimated_from": None if not sums["spared"] or alone is None else "audits" if audited else "recording",
        "answers_without_a_cost": round(sums["uncosted"]),
    }


def whole_saving(savings: list[Json]) -> Json | None:
    """None where some tasks cost money and others seconds."""
    if len({saving["unit"] for saving in savings}) != 1:
        return None
    total = {name: sum(saving[name] for saving in savings) for name in ("spent", "audits", "answers_without_a_cost")}
    alone = [saving["large_alone"] for saving in savings]
    large = None if None in alone else sum(alone)
    share = 1 - (total["spent"] + total["audits"]) / large if large else None
    sources = sorted(filter(None, (saving["estimated_from"] for saving in savings)))
    estimated_from = sources[-1] if sources and large is not None else None
    return {"unit": savings[0]["unit"], **total, "large_alone": large, "share": share, "estimated_from": estimated_from}


def agreement_of(
    at_worst: ConfidenceSequence, at_best: ConfidenceSequence, floor: float | None, metric: str | None
) -> Json:
    low, high = at_worst.interval[0], at_best.interval[1]
    return {
        "metric": metric,
        "measure": measure_name(metric, "the last model"),
        "audits": at_worst.size,
        "mean": at_worst.mean,
        "low": low,
        "high": high,
        "confidence": at_worst.confidence,
        "promised": floor,
        "promise": None if floor is None else "holds" if low >= floor else "broken" if high < floor else "undecided",
    }
