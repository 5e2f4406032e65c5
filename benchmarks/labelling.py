"""`answer` beside BARGAIN, promises about one label, `--review`, and the calibration of `probability`."""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np

import smallfirst as sf
from benchmarks.common import arguments, markdown, parser, run_parts
from benchmarks.peers.bargain import bargain_answers
from benchmarks.students import MODELS, pairs_of, recording_of, remembering_vectors
from smallfirst.evaluation.check_cascade import replayed
from smallfirst.students.student_training import train_student
from smallfirst.task.answer_types import label_key
from tests.fitting.test_labels import spam
from tests.support.helpers import imported, read_lines
from tests.support.homes import Recorded
from tests.support.topics import tickets


def agreement(answers, truth):
    return np.mean([label_key(ours or "") == label_key(theirs) for ours, theirs in zip(answers, truth, strict=True)])


def ours(given, texts, truth, seed):
    with Recorded(dict(zip(texts, truth, strict=True))) as server, tempfile.TemporaryDirectory() as folder:
        result = sf.answer(texts, f"openai:large@{server.url}", Path(folder) / "out.csv", seed=seed, batch_size=32)
    assert sum(result.calls.values()) == server.calls.total()
    return server.calls.total() / len(texts), agreement(result.columns["answer"], truth)


def bargain(given, texts, truth, seed):
    """Its proxy is our student, trained on a random tenth. Those rows count as agreeing, which eases its target."""
    tenth = len(texts) // 10
    truth = [label_key(answer) for answer in truth]
    guessed = train_student(texts[:tenth], truth[:tenth], seed=seed).student.predict(texts[tenth:])
    target = 1 - 0.05 * len(texts) / (len(texts) - tenth)
    answers, asked = bargain_answers(
        given.out / "bargain", guessed.labels, guessed.margin.tolist(), truth[tenth:], target, seed
    )
    return (tenth + sum(asked)) / len(texts), agreement(truth[:tenth] + answers, truth)


def tables(given):
    rows = []
    with remembering_vectors(given):
        for name in MODELS:
            for side in (ours, bargain):
                results = []
                for seed in range(given.seeds):
                    pairs = pairs_of(given, name, seed)
                    answers = dict(pairs)  # a server gives equal texts one answer
                    texts = [text for text, _ in pairs]
                    results.append(side(given, texts, [answers[text] for text in texts], seed))
                    print(name, side.__name__, seed, results[-1], file=sys.stderr, flush=True)
                rows.append(
                    [
                        name,
                        side.__name__,
                        *(f"{v.mean():.3f} ({v.min():.3f} to {v.max():.3f})" for v in np.array(results).T),
                    ]
                )
    return markdown(["", "", "calls for each row", "agreement"], rows)


def promise(given):
    results = []
    for seed in range(given.fits):
        topics = {row["text"]: row["topic"] for row in tickets(800, seed, clarity=0.5)}
        result = sf.answer(list(topics), topics.__getitem__, student="ngrams", seed=seed)
        results.append((agreement(result.columns["answer"], topics.values()), sum(result.calls.values()) / len(topics)))
    kept, calls = np.array(results).T
    return f"`answer` missed in {(kept < 0.95).sum()} of {len(kept)} tables, at {calls.mean():.3f} calls a row."


def review(given):
    """The truth of each fit is its drop on 50,000 other rows."""
    drops, costs = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        traffic = imported(folder, spam(50_000, seed=10**6, large_errors=0.03), "traffic")
        for seed in range(given.fits):
            lines = spam(800, seed, references=False, large_errors=0.03)
            truth = {f"'{line['prompt']}": line["truth"] for line in lines}
            recording, sheet = imported(folder, lines, f"r{seed}"), folder / f"{seed}.csv"
            options = {"max_drop": 0.02, "review": sheet, "seed": seed, "rule": "chow-sum"}
            sf.fit(recording, **options)
            with sheet.open(encoding="utf-8-sig") as file:
                filled = [f"{row['key']},{truth[row['input']]}\n" for row in csv.DictReader(file)]
            sheet.write_text("key,reference\n" + "".join(filled))
            replay, outcome = replayed(sf.fit(recording, **options), traffic, "all")
            drops.append(replay.quality[-1].mean() - outcome.quality.mean())
            costs.append(outcome.decisions.cost.mean())
    missed = (np.array(drops) > 0.02).sum()
    return f"`--review` missed in {missed} of {len(drops)} samples, at a cost of {np.mean(costs):.3f}."


def recall(given):
    """Each fit has 3,000 random rows, and is judged on 3,000 others."""
    lines = read_lines(given.data / "recorded" / "hatespeech.jsonl")
    model = next(name for name in lines[0]["outputs"] if "3.5" in name)
    pairs = [(line["prompt"], line["outputs"][model]["text"]) for line in lines if line["outputs"][model]["text"]]
    results = []
    with remembering_vectors(given):
        for seed in range(given.recall_fits):
            drawn = [pairs[row] for row in np.random.default_rng(seed).permutation(len(pairs))[:6000]]
            with tempfile.TemporaryDirectory() as folder:
                recording = recording_of(drawn, Path(folder), 3000)
                checked = sf.check(sf.fit(recording, min_recall={"yes": 0.9}, seed=seed), recording)
            results.append((checked.labels["yes"].recall, checked.quality, checked.cost / checked.large_cost))
            print(seed, results[-1], file=sys.stderr, flush=True)
    found, agreeing, cost = np.array(results).T
    return (
        f"The recall held in {(found >= 0.9).sum()} of {len(found)} fits (mean {found.mean():.3f}), the agreement in "
        f"{(agreeing >= 0.95).sum()}. The cost is {cost.mean():.3f} ({cost.min():.3f} to {cost.max():.3f})."
    )


def rare(given):
    """A default `answer` on 4,000 posts, of which the large model calls 3% hate speech."""
    lines = read_lines(given.data / "recorded" / "hatespeech.jsonl")
    model = next(name for name in lines[0]["outputs"] if "3.5" in name)
    answers = {line["prompt"]: label_key(line["outputs"][model]["text"] or "") for line in lines}
    results = []
    with remembering_vectors(given):
        for seed in range(2 * given.seeds):
            order = np.random.default_rng(seed).permutation(np.array(list(answers), dtype=object)).tolist()
            yes, no = ([text for text in order if answers[text] == label] for label in ("yes", "no"))
            result = sf.answer(yes[:120] + no[:3880], answers.__getitem__, seed=seed)
            found = result.columns["answer"][:120].count("yes") / 120
            results.append((found, result.labels["yes"]["recall"], sum(result.calls.values()) / 4000))
            print(seed, results[-1], file=sys.stderr, flush=True)
    cells = [f"{v.mean():.3f} ({v.min():.3f} to {v.max():.3f})" for v in np.array(results).T]
    return markdown(["recall of yes", "as estimated", "calls for each row"], [cells])


def calibration_error(cascade, recording):
    """Over ten bins of equal size, among the answers that have a probability."""
    _, outcome = replayed(cascade, recording, "test")
    chance = outcome.decisions.probability(cascade.fitted.stages)
    bins = np.array_split(np.argsort(chance)[: (chance == chance).sum()], 10)
    return np.mean([abs(chance[rows].mean() - outcome.quality[rows].mean()) for rows in bins]), sum(map(len, bins))


def calibration(given):
    def recording(task, folder, seed):
        if task in MODELS:
            return recording_of(pairs_of(given, task, seed)[:4500], folder, 2000)
        lines = np.random.default_rng(seed).permutation(read_lines(given.data / "recorded" / f"{task}.jsonl"))
        costs = dict(zip(lines[0]["outputs"], (0.055, 0.13, 0.2, 0.4, 2.2), strict=False))
        split = [line | {"split": "test" if row >= 1000 else "train"} for row, line in enumerate(lines)]
        return imported(folder, split, costs=costs if task == "mmlu_pro" else None)

    rows = []
    with remembering_vectors(given):
        for task in (*MODELS, "mmlu_nine_models", "mmlu_pro"):
            results = []
            for seed in range(10, 10 + given.seeds):
                with tempfile.TemporaryDirectory() as folder:
                    recorded = recording(task, Path(folder), seed)
                    results.append(calibration_error(sf.fit(recorded), recorded))
            errors, answers = np.array(results).T
            error = f"{errors.mean():.3f} ({errors.min():.3f} to {errors.max():.3f})"
            rows.append([f"`{task}`", f"{answers.mean():,.0f}", error])
    return markdown(["", "unseen answers", "calibration error"], rows)


def main():
    parts = {part.__name__: part for part in (tables, promise, review, recall, rare, calibration)}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)}")
    options.add_argument("--seeds", type=int, default=5)
    options.add_argument("--fits", type=int, default=200)
    options.add_argument("--recall-fits", type=int, default=50)
    run_parts(parts, arguments(options))


if __name__ == "__main__":
    main()
