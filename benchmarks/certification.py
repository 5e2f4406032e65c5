"""What `fit` certifies from 1,000 rows of many models, beside a plain search over pairs.

Each sample draws from a file's rows with replacement, and its cascade is judged on them all.
"""

import time
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import smallfirst as sf
from benchmarks.common import arguments, markdown, parser
from smallfirst.cascade.target import Target
from smallfirst.core.output_table import Outputs
from smallfirst.fitting import chain_search, rule_fitting
from smallfirst.recording.replay import load_replay
from tests.support.helpers import write_lines
from tests.support.resampling import fitted_on_draws, on_population, resampled, with_error

ROWS = 1000
COSTS = {  # rough, from list prices
    "mmlu_pro": {
        "llama-3.1-8b-instruct": 0.055,
        "gemini-1.5-flash-002": 0.13,
        "phi-3-mini-4k-instruct": 0.2,
        "llama-3.1-70b-instruct": 0.4,
        "gemini-1.5-pro-002": 2.2,
    },
    "gsm8k_models": {
        "meta-llama-3.1-8b-instruct": 0.055,
        "gemini-1.5-flash": 0.13,
        "gpt-4o-mini-2024-07-18": 0.26,
        "claude-3-haiku-20240307": 0.5,
        "claude-3-5-haiku-20241022": 1.6,
        "gpt-4o-2024-08-06": 4.4,
        "claude-3-5-sonnet-20241022": 6,
    },
}
SMALL_LLAMAS = ("llama3.2-1b", "llama3.2-3b", "llama3.1-8b")


@dataclass(frozen=True)
class Population:
    label: str
    file: str
    keep: float = 0.95
    models: tuple[str, ...] = ()
    logprobs: bool = True
    subjects: str = ""  # a pattern for the ids

    def load(self, given):
        path = given.data / "recorded" / f"{self.file}.jsonl"
        recording = sf.import_(path, given.out / self.file, costs=COSTS.get(self.file, {}))
        lines = given.out / f"{self.file}-without-prompts.jsonl"
        sf.export(recording, lines, inputs=False)  # or else `auto` would read the prompts' words
        replay = load_replay(sf.import_(lines, lines.with_suffix("")), self.models)
        replay = replay.take(pc.match_substring_regex(replay.examples["id"], self.subjects).to_numpy())
        return replay if self.logprobs else replace(replay, outputs=list(map(without_logprobs, replay.outputs)))


POPULATIONS = (
    Population("MMLU, nine models", "mmlu_nine_models"),
    Population("the same, without log-probs", "mmlu_nine_models", logprobs=False),
    Population("MMLU-Pro, five models", "mmlu_pro"),
    Population("GSM8K, seven models", "gsm8k_models", keep=0.99),
    Population("MMLU, the five Llamas", "mmlu_nine_models", models=(*SMALL_LLAMAS, "llama3.1-70b", "llama3.1-405b")),
    Population("MMLU, three small Llamas and gpt-4o", "mmlu_nine_models", models=(*SMALL_LLAMAS, "gpt-4o")),
    Population("MMLU, ending at Llama 70B", "mmlu_nine_models", models=(*SMALL_LLAMAS, "gpt-4o-mini", "llama3.1-70b")),
    Population("MMLU-Pro, sciences", "mmlu_pro", subjects="^(math|physics|chemistry|engineering)"),
    Population("MMLU-Pro, humanities", "mmlu_pro", subjects="^(law|history|philosophy|psychology)"),
)


def without_logprobs(outputs):
    table = outputs.table
    blank = pa.nulls(len(table), table["logprobs"].type)
    return Outputs(table.set_column(table.column_names.index("logprobs"), "logprobs", blank))


def pairs(population, target, samples):
    """Every pair under Chow-Sum, lined up by the learning rows' own results, and the same bet."""
    if not population.outputs[0].has("logprobs").any():
        return "-"
    with patch.object(chain_search, "MAX_GATES", 1), patch.object(rule_fitting, "ROWS_FOR_HALF", 0):
        return with_error(resampled(population, ROWS, samples, target, "chow-sum")[1])


def row(population, given):
    replay = population.load(given)
    target = Target(kind="keep", value=population.keep, confidence=0.9)
    broke, cost = resampled(replay, ROWS, given.samples, target)
    missed = f"{broke.sum()} of {given.samples}"
    return [population.label, f"{population.keep:g}", with_error(cost), missed, pairs(replay, target, given.samples)]


def costs(given):
    rows = [row(population, given) for population in POPULATIONS]
    return markdown(["population", "`--keep`", "`fit`", "promise missed", "pairs under Chow-Sum"], rows)


def forecast(given):
    """A fit that says nothing of more rows forecasts its own cost."""
    replay = POPULATIONS[0].load(given)
    summaries = [cascade.fitted.summary for cascade in fitted_on_draws(replay, ROWS, given.samples)]
    said = np.array([(summary.more_rows or summary.expected).relative_cost for summary in summaries])
    larger = np.array(
        [on_population(cascade, replay)[1] for cascade in fitted_on_draws(replay, 4 * ROWS, given.samples)]
    )
    larger /= replay.cost[-1].mean()
    return f"For {4 * ROWS:,} rows fit forecast {with_error(said)}, and found {with_error(larger)}."


def samples(given):
    """GPT-3.5 under each prompt before GPT-4, at 1 for each sample and 25 for GPT-4."""
    small = [f"gpt-3.5-turbo-{prompt}" for prompt in ("cot1", "cot2", "pot1", "pot2")]
    costs = dict.fromkeys(small, 1) | {"gpt-4-cot1": 25}
    recording = sf.import_(given.data / "recorded" / "date_samples.jsonl", given.out / "date_samples", costs=costs)
    return "\n\n".join(str(sf.compare(recording, models=[name, "gpt-4-cot1"], rules=["consistency"])) for name in small)


def speed(given, models=50, rows=5000):
    """Simulated models, each dearer and better than the one before."""
    random = np.random.default_rng(0)
    skill = np.linspace(-0.5, 2.5, models)[:, None] + random.normal(0, 0.2, (models, 1))
    sure = 1 / (1 + np.exp(random.normal(size=rows) - skill + random.normal(0, 0.7, (models, rows))))
    right = random.random((models, rows)) < sure
    texts = np.where(right, "A", random.choice(list("BCD"), (models, rows)))
    prices = np.geomspace(0.01, 1, models)

    def output(model, row):
        logprobs = [float(np.log(sure[model, row]))]
        return {
            "text": texts[model, row],
            "logprobs": logprobs,
            "quality": int(right[model, row]),
            "cost": prices[model],
        }

    lines = [
        {"id": str(row), "outputs": {f"m{model}": output(model, row) for model in range(models)}} for row in range(rows)
    ]
    recording = sf.import_(write_lines(given.out / "many-models.jsonl", lines), given.out / "many-models")
    began = time.process_time()
    sf.fit(recording)
    return f"{models} models and {rows:,} rows took {time.process_time() - began:.0f} s of CPU time."


PARTS = {part.__name__: part for part in (costs, forecast, samples, speed)}


def main():
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    options.add_argument("--samples", type=int, default=30)
    given = arguments(options)
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.parts:
        print(PARTS[name](given), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
