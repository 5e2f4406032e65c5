"""Prints the tables of docs/cascades-paper-tables.md, from the committed recordings or from full ones.

The committed recordings have no embeddings, so the rules that need them show as "-".
"""

import argparse
import csv
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import smallfirst as sf
from benchmarks.common import markdown
from benchmarks.paper.experiments import BASE, COMMITTED, LARGE, MAIN, OTHERS, SMALL, VARIANTS
from smallfirst.evaluation.diagnostics import LengthBias

TABLE_1 = ["chow-sum", "chow-average", *(f"chow-quantile-{level}" for level in (0, 0.4, 0.8)), "post-hoc-quantile"]
EMBEDDING = [f"post-hoc-embed-{kind}" for kind in ("1", "1+2", "enc+dec-1", "enc+dec-1+2")]
SEQUENCE = ["post-hoc-prob", "post-hoc-sorted-prob", "post-hoc-transformer"]
LIGHT = [*TABLE_1[:5], "chow-quantile-best", "post-hoc-quantile", *SEQUENCE[:2], "auto"]
EVERY = [*LIGHT[:6], "margin", "entropy", "post-hoc-quantile", *SEQUENCE, *EMBEDDING, "auto"]
BY_RECIPE = ["post-hoc-quantile", *EMBEDDING[:2]]
PAIRS = {"Base → Large": (BASE, LARGE), "Small → Base": (SMALL, BASE)}
RUNS = 3

with (Path(__file__).parent / "published.csv").open() as file:
    PUBLISHED = {(row["task"], row["rule"]): row for row in csv.DictReader(line for line in file if line[0] != "#")}


def compared(job):
    path, options = job
    with threadpool_limits(1):
        comparison = sf.compare(path, **options)
    bias = LengthBias(comparison)
    lengths = {
        rule: bias.of_deferred(rule, 0.2).mean()
        for rule in ("chow-sum", "chow-average", "oracle")
        if rule in comparison.rules
    }
    return comparison.to_dict() | {"lengths": {**lengths, "all": np.nanmean(bias.lengths())}}


def cell(result, rule):
    found = result["rules"].get(rule)
    if not found:
        return "-"
    low, high = found["auc_df_interval"]
    clear = r"\*" if found["over_random_interval"][0] > 0 else ""
    change = found["over_random"] / result["rules"]["random"]["auc_df"]
    return f"{found['auc_df']:.3f} [{low:.3f}, {high:.3f}] {change:+.1%}{clear}"


def published(task, rule):
    row = PUBLISHED.get((task, rule))
    return f"{row['auc_df']} {float(row['change']):+.1f}%" if row else ""


def qualities(result):
    return " → ".join(f"{model['quality']:.3f}" for model in result["models"].values())


def mean(results, rule, key):
    values = [result["rules"].get(rule, {}).get(key) for result in results]
    return "-" if None in values else f"{np.mean(values):.3f}"


def by_rule(results, with_paper=False):
    """A column for each task."""
    header, rows = ["rule"], [["quality"], *([rule] for rule in ["random", *EVERY, "oracle"])]
    for task, result in results.items():
        header += [f"{task} ({result['rows']:,} rows)", *(["paper"] if with_paper else [])]
        for row in rows:
            row.append(qualities(result) if row[0] == "quality" else cell(result, row[0]))
            row += [published(task, row[0])] if with_paper else []
    return markdown(header, [row for row in rows if set(row[1:]) - {"-", ""}])


def by_task(results, rules):
    rows = []
    for task, result in results.items():
        rows.append([task, qualities(result), *(cell(result, rule) for rule in rules)])
        if published(task, rules[0]):
            rows.append(["*paper*", "", *(published(task, rule) for rule in rules)])
    return markdown(["task", "quality", *rules], rows)


def sections(results):
    def of(kind, pair=None):
        return {name: result for (its, their, name), result in results.items() if its == kind and pair in (None, their)}

    main, paper = ([r for key, r in results.items() if key[0] == kind] for kind in ("main", "paper"))
    others = of("other")
    with_gap = [result for result in others.values() if result["rules"]["random"]["apgr"] is not None]
    wide = [r for r in with_gap if np.ptp([model["quality"] for model in r["models"].values()]) >= 0.03]
    yield (
        "Means over tasks",
        markdown(
            [
                "rule",
                "APGR, main tasks",
                *(f"of which {pair}" for pair in PAIRS),
                "AUROC, main tasks",
                f"APGR, the {len(wide)} others with a gap of 0.03",
            ],
            [
                [
                    rule,
                    mean(main, rule, "apgr"),
                    *(mean(of("main", pair).values(), rule, "apgr") for pair in PAIRS),
                    mean(main, rule, "auroc"),
                    mean(wide, rule, "apgr"),
                ]
                for rule in EVERY
            ],
        ),
    )
    for pair in PAIRS:
        yield f"Main tasks, {pair}", by_rule(of("main", pair), with_paper=pair == "Base → Large")
    yield "The other 15 tasks, Small → Base", by_task(others, TABLE_1)
    yield "The same tasks, further rules", by_task(others, [rule for rule in LIGHT if rule not in TABLE_1])
    yield "Beams, and decoder-only models", by_rule(of("variant"))
    lengths = {
        f"{name}, {pair or 'Small → Base'}": r["lengths"]
        for (kind, pair, name), r in results.items()
        if kind in ("main", "other") and name.startswith(("wmt", "trivia"))
    }
    yield (
        "Mean output length of the first 20% deferred",
        markdown(
            ["task", *next(iter(lengths.values()))],
            [[name, *(f"{value:.1f}" for value in row.values())] for name, row in lengths.items()],
        ),
    )
    if paper:
        yield (
            "Mean APGR on the main tasks under each recipe",
            markdown(
                ["rule", "fast", "paper (one run)"],
                [[rule, mean(main, rule, "apgr"), mean(paper, rule, "apgr")] for rule in BY_RECIPE],
            ),
        )


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--recordings", type=Path, default=COMMITTED)
    arguments.add_argument("--paper-recipe", action="store_true", help="also train as the paper does, which is slow")
    given = arguments.parse_args()
    jobs = {}
    for pair, models in PAIRS.items():
        for one in MAIN:
            jobs["main", pair, one.name] = {"models": models, "rules": EVERY, "runs": RUNS}
            if given.paper_recipe:
                jobs["paper", pair, one.name] = {"models": models, "rules": BY_RECIPE, "runs": 1, "recipe": "paper"}
    jobs |= {("variant", None, one.name): {"rules": EVERY, "runs": RUNS} for one in VARIANTS}
    jobs |= {("other", None, one.name): {"rules": LIGHT, "runs": RUNS} for one in OTHERS}
    with ProcessPoolExecutor() as pool:
        found = pool.map(compared, [(given.recordings / key[2], options) for key, options in jobs.items()])
        results = dict(zip(jobs, found, strict=True))
    for title, table in sections(results):
        print(f"## {title}\n\n{table}\n")


if __name__ == "__main__":
    main()
