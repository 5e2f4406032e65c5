"""A task's figures, which are plain sums so that hours, tasks and replicas add up, and what follows from them.

| figure | the sum of |
|---|---|
| requests, errors, large_calls | requests; those that failed; the calls to the large model, in audits too |
| answered, seconds | answers; the time that they took |
| large_timed, large_seconds | the same for the large model's own outputs |
| spent | the cost of requests, answered or not |
| audit_cost, trial_cost, judge_cost | what audits paid for the cascade's models; for others on trial; for a judge |
| passed_cost | the cost of calls that passed through or opted out, which belong to no task |
| estimated | the part of all those that no server reported |
| uncosted, uncosted_calls | answers whose cost is not known; other such calls |
| large_cost | the large model's cost on the requests that went to it |
| spared, spared_fitted, spared_unknown | other answers; their cost by the recording; those for which it has none |
| spared_audits, spared_cost | audits of those answers; the large model's cost on them |
| audits, agreed | measured audits; their agreement, which is 0 where a judge gave no verdict |
| unrecorded | rows that had to be dropped |
| before_calls, before_cost, before_conversations | answers while no cascade served; their cost; the first turns |
| after_calls, after_cost, after_conversations | the same while one did |
| by:REASON | answers, by why their model gave them |
| unanswered | failed requests for which the large model was not paid, though it would have been |
| failed_audits | audits for which it was not paid, because it failed |
| input_tokens, output_tokens | those of all calls to a server |
| account_requests, account_errors, account_cost | the same requests again, under `key:NAME` and `passed:NAME` |

The figures under hour 0 are no sums. Each is the latest time at which something happened.

| mark | when |
|---|---|
| latest | a request came |
| up, down:STATUS | the large model answered; it had failed several times in a row |
| fit, misfit | a request fitted the cascade's task; many in a row had not |
| by:REASON, failed | a request was answered for that reason; one failed |
| full | a row was dropped, because the home had reached its size |
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from smallfirst.core.messages import Json
from smallfirst.core.money_formatting import currency_of
from smallfirst.core.output import Output
from smallfirst.core.prices import CostUnit, Prices, output_costs
from smallfirst.stats.confidence_sequence import ConfidenceSequence
from smallfirst.task.answer_types import measure_name

Figures = Mapping[str, float]

BY_KEY = "key:"
UNTASKED = "passed:"
BY = "by:"
DOWN = "down:"
MIN_AUDITS = 10  # before they, and not the recording, say what the large model would have cost
OVERHEADS = {"audits": "audit_cost", "judge": "judge_cost", "trials": "trial_cost"}


def paid(figure: str, cost: float) -> Figures:
    return {"uncosted_calls": 1} if math.isnan(cost) else {figure: cost}


def paid_to_judge(output: Output, prices: Prices | None, unit: CostUnit) -> Figures:
    cost = float(output_costs([output], unit, prices)[0])
    is_estimate = output.timeouts and prices and unit == "money"  # at its worst case
    return {**paid("judge_cost", cost), **tokens_of(output), **({"estimated": cost} if is_estimate else {})}


def tokens_of(output: Output) -> dict[str, float]:
    return {"input_tokens": output.input_tokens or 0, "output_tokens": output.output_tokens or 0}


def costs_of_a_task(figures: Figures) -> Json:
    spent_on = {name: figures.get(figure, 0.0) for name, figure in OVERHEADS.items()}
    return {"cost": figures.get("spent", 0.0) + sum(spent_on.values()), "spent_on": spent_on}


def bill_of(by_task: Iterable[Figures], unit: CostUnit) -> Json:
    """All that the gateway's calls cost."""
    sums = defaultdict[str, float](float)
    for figures in by_task:
        for name, value in figures.items():
            sums[name] += value
    of_tasks = costs_of_a_task(sums)
    return {
        "currency": currency_of(unit),
        "cost": of_tasks["cost"] + sums["passed_cost"],
        "spent_on": of_tasks["spent_on"] | {"passed_through": sums["passed_cost"]},
        "estimated_cost": sums["estimated"],
        "calls_without_a_cost": round(sums["uncosted"] + sums["uncosted_calls"]),
    }


def saving_of(figures: Figures, unit: CostUnit) -> Json:
    """Its `audits` are all that was spent beside the answers. The share is negative where the gateway costs more.

    A failure is no saving. So the share is also of what the `unanswered` requests would have cost, and what the
    `failed_audits` would have cost does not count as saved.
    """
    sums = defaultdict(float, figures)
    overhead = sum(sums[figure] for figure in OVERHEADS.values())
    audited = sums["spared_audits"] >= MIN_AUDITS
    spared = sums["spared"] * sums["spared_cost"] / sums["spared_audits"] if audited else sums["spared_fitted"]
    alone = None if sums["spared_unknown"] and not audited else sums["large_cost"] + spared
    unanswered = sums["unanswered"] * (alone or 0.0) / max(sums["requests"] - sums["errors"], 1)
    failed_audits = sums["failed_audits"] * spared / max(sums["spared"], 1)
    saved = (alone or 0.0) - sums["spent"] - overhead - failed_audits
    return {
        "unit": unit,
        "spent": sums["spent"],
        "audits": overhead,
        "large_alone": alone,
        "unanswered": unanswered,
        "failed_audits": failed_audits,
        "saved": None if alone is None else saved,
        "share": saved / (alone + unanswered) if alone else None,
        "estimated_from": None if not sums["spared"] or alone is None else "audits" if audited else "recording",
        "answers_without_a_cost": round(sums["uncosted"]),
    }


def per_conversation(figures: Figures) -> Json | None:
    """A weaker model may take more steps, which no agreement on single steps shows. None where each has one call."""
    means = {
        when: {"conversations": round(begun)}
        | {key: figures.get(f"{when}_{key}", 0) / begun for key in ("calls", "cost")}
        for when in ("before", "after")
        if (begun := figures.get(f"{when}_conversations"))
    }
    return means if any(own["calls"] > 1.05 for own in means.values()) else None


def whole_saving(savings: list[Json], passed_cost: float = 0.0) -> Json | None:
    """The share is of the whole bill, with what only passed through. None where tasks mix money and seconds."""
    if len({saving["unit"] for saving in savings}) != 1:
        return None
    total = {
        name: sum(saving[name] for saving in savings)
        for name in ("spent", "audits", "unanswered", "failed_audits", "answers_without_a_cost")
    }
    alone = [saving["large_alone"] for saving in savings]
    large = None if None in alone else sum(alone)
    total["saved"] = saved = None if large is None else sum(saving["saved"] for saving in savings)
    share = saved / (large + total["unanswered"] + passed_cost) if large and saved is not None else None
    sources = sorted(filter(None, (saving["estimated_from"] for saving in savings)))
    estimated_from = sources[-1] if sources and large is not None else None
    return {"unit": savings[0]["unit"], **total, "large_alone": large, "share": share, "estimated_from": estimated_from}


def agreement_of(audits: ConfidenceSequence, floor: float | None, metric: str | None) -> Json:
    low, high = audits.interval
    return {
        "metric": metric,
        "measure": measure_name(metric, "the last model"),
        "audits": audits.size,
        "mean": audits.mean,
        "low": low,
        "high": high,
        "confidence": audits.confidence,
        "promised": floor,
        "promise": None if floor is None else "holds" if low >= floor else "broken" if high < floor else "undecided",
    }
