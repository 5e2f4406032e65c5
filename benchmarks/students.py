"""Students: how much they defer beside TRACER, whether the promise holds, and how fast they are."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np

import smallfirst as sf
from benchmarks.common import ROOT, arguments, markdown, parser, run_parts, timed
from benchmarks.peers.tracer import tracer_answers
from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.core.files import replacing
from smallfirst.encoders.encoder_choice import REVISIONS, pick_encoder
from smallfirst.encoders.sentence_encoder import SentenceEncoder
from smallfirst.encoders.token_windows import padded
from smallfirst.fitting.fit_cascade import FitOptions, fit_cascade
from smallfirst.fitting.rare_labels_and_bursts import Safeguards
from smallfirst.fitting.student_stage import StudentOptions
from smallfirst.recording.replay import load_replay
from smallfirst.students.student_replay import student_outputs, with_student
from smallfirst.task.answer_types import label_key
from tests.support.bank import logged
from tests.support.helpers import read_lines, write_lines
from tests.support.logs import write_litellm_log
from tests.support.resampling import TARGET, drawn
from tests.support.untidy import TRAFFIC, at_home, with_times

MODELS = {"banking77_deepseek": "deepseek-v4.1-flash", "headlines": "gpt-4o"}
SIZES = [("banking77_deepseek", 2000), ("banking77_deepseek", 8000), ("headlines", 2000), ("headlines", 7499)]
UNSEEN = 2500
COST = 0.001
RECORDED_COST = 6e-6  # of Banking77's answers


def pairs_of(given, name, seed=0):
    """Texts and the large model's answers, shuffled."""
    lines = read_lines(given.data / "recorded" / f"{name}.jsonl")
    order = np.random.default_rng(seed).permutation(len(lines))
    return [(lines[row]["prompt"], lines[row]["outputs"][MODELS[name]]["text"]) for row in order]


def recording_of(pairs, folder, fitted_on=None, cost=COST):
    lines = [
        {"prompt": text, "split": "test" if fitted_on and row >= fitted_on else "train"}
        | {"outputs": {"large": {"text": answer, "cost": cost}}}
        for row, (text, answer) in enumerate(pairs)
    ]
    return sf.import_(write_lines(folder / "lines.jsonl", lines), folder / "recording")


@contextmanager
def remembering_vectors(given):
    """A published encoder reads each text once, however many fits and runs see it. Nothing is timed meanwhile."""
    given.out.mkdir(exist_ok=True)
    known, sizes = {}, {}
    read = SentenceEncoder.rows

    def remembered(encoder, texts, advance, states):
        if encoder.is_tuned:
            return read(encoder, texts, advance, states)
        file = given.out / f"{Path(encoder.files.model).name}-{encoder.form}{'-states' * states}.pickle"
        if file not in known:
            known[file] = pickle.loads(file.read_bytes()) if file.exists() else {}
            sizes[file] = len(known[file])
        new = [text for text in dict.fromkeys(texts) if text not in known[file]]
        known[file].update(zip(new, read(encoder, new, None, states), strict=True))
        return [known[file][text] for text in texts]

    with patch.object(SentenceEncoder, "rows", remembered):
        yield
    for file, rows in known.items():
        if len(rows) > sizes[file]:
            with replacing(file) as written:
                pickle.dump(rows, written)


def english_encoder(texts):
    name = pick_encoder(texts)
    return SentenceEncoder.load(name, REVISIONS.get(name))


def ours(given, pairs, rows, seed, tune):
    with tempfile.TemporaryDirectory() as folder:
        recording = recording_of(pairs, Path(folder), rows)
        cascade = sf.fit(recording, keep=0.95, seed=seed, tune=tune)
        checked = sf.check(cascade, recording)
    print(cascade.to_dict()["stages"][0].get("student"), file=sys.stderr)
    return checked.deferral_rate, checked.quality


def theirs(given, pairs, rows, seed, tune):
    texts = [text for text, _ in pairs]
    labels = [label_key(answer) for _, answer in pairs]
    vectors = english_encoder(texts).encode(texts).vectors
    answers = tracer_answers(
        given.out / "tracer", texts[:rows], labels[:rows], vectors[:rows], vectors[rows:], seed=seed
    )
    answers = answers or [None] * (len(pairs) - rows)
    agreeing = [answer in (None, label) for answer, label in zip(answers, labels[rows:], strict=True)]
    return answers.count(None) / len(answers), np.mean(agreeing)


def _deferral(given, side, sizes, tune=False):
    table = []
    for name, rows in sizes:
        results = []
        for seed in range(given.seeds):
            results.append(side(given, pairs_of(given, name, seed)[: rows + UNSEEN], rows, seed, tune))
            print(name, rows, seed, results[-1], file=sys.stderr, flush=True)
        deferred, agreement = np.array(results).T
        spread = f"{deferred.mean():.3f} ({deferred.min():.3f} to {deferred.max():.3f})"
        table.append([f"`{name}`", f"{rows:,}", spread, f"{agreement.mean():.3f}", f"{(agreement < 0.95).sum()}"])
    return markdown(["", "rows", "deferred", "agreement", "seeds under 0.95"], table)


def frozen(given):
    with remembering_vectors(given):
        return _deferral(given, ours, SIZES)


def default(given):
    """Only the larger fits have enough rows to tune an encoder by themselves."""
    with remembering_vectors(given):
        return _deferral(given, ours, [size for size in SIZES[1::2] if given.only in size[0]], tune=None)


def unprotected(given):
    """The same fits without the protection of rare labels, to show what it costs."""
    with patch.object(Safeguards, "_loses_labels", lambda *_: False):
        return frozen(given)


def untidy(given):
    """The promise on made-up texts with repeats, conversations, refusals and bursts."""
    rows = []
    for name, traffic in TRAFFIC.items():
        with tempfile.TemporaryDirectory() as folder, patch("smallfirst.fitting.fit_cascade.OTHER_KEEPS", ()):
            later = logged(Path(folder), traffic(6000, 10**6), "later")
            samples = (logged(Path(folder), traffic(900, seed), f"r{seed}") for seed in range(given.fits // 4))
            checks = [
                sf.check(sf.fit(sample, student="ngrams", seed=seed), later) for seed, sample in enumerate(samples)
            ]
        missed = sum(checked.quality < TARGET.value for checked in checks)
        rows.append([name, f"{missed} of {len(checks)}", f"{np.mean([one.deferral_rate for one in checks]):.3f}"])
    return markdown(["traffic", "promise missed", "deferred"], rows)


def after_a_burst(given):
    """A home's first attempt sees 600 ordinary requests, and then 630 near-copies of one."""
    results = []
    with remembering_vectors(given):
        for name, seed in product(MODELS, range(given.seeds)):
            pairs = [({"prompt": text}, answer) for text, answer in pairs_of(given, name, seed)[: 600 + UNSEEN]]
            copies = [({"prompt": f"{pairs[0][0]['prompt']} #{number}"}, pairs[0][1]) for number in range(630)]
            with tempfile.TemporaryDirectory() as folder:
                cascade = at_home(Path(folder), with_times([*pairs[:600], *copies]), StudentOptions())
                checked = sf.check(cascade, logged(Path(folder), pairs[600:], "later"))
            results.append((checked.quality, checked.deferral_rate))
    agreement, deferred = np.array(results).T
    return f"Later: agreement {agreement.mean():.3f} (least {agreement.min():.3f}), deferred {deferred.mean():.3f}."


def tracer(given):
    with remembering_vectors(given):
        return _deferral(given, theirs, SIZES)


def tuned(given):
    return _deferral(given, ours, SIZES[1::2], tune=True)


def promise(given):
    """Draws with replacement from 2,000 rows that stand for the traffic, so their mean is the truth."""
    results = []
    with tempfile.TemporaryDirectory() as folder, remembering_vectors(given):
        population = load_replay(recording_of(pairs_of(given, "headlines")[:2000], Path(folder)))
        examples = population.whole_examples
        for seed in range(given.fits):
            sample = drawn(population, 600, seed)
            fitted = fit_cascade(sample, FitOptions(TARGET, seed=seed, student=StudentOptions())).cascade.fitted
            first = fitted.stages[0]
            traffic = population
            if first.student:
                outputs = student_outputs(first.student, examples)
                traffic = with_student(population, examples, outputs, first.student, first.prices)
            outcome = ReplayRunner(fitted.policy.applied(traffic)).outcome(fitted.stages)
            results.append((outcome.quality.mean(), outcome.decisions.cost.mean() / COST))
    agreement, cost = np.array(results).T
    missed = (agreement < TARGET.value).sum()
    return f"{missed} of {len(results)} fits missed the promise. Their mean cost is {cost.mean():.3f}."


TIMED_RUN = """
import sys, time
import smallfirst as sf
class Instant(sf.Engine):
    def generate(self, requests, needs):
        yield [(position, sf.Output("")) for position in range(len(requests))]
sf.register_engine("nothing", Instant)
folder, name, turn = sys.argv[1:]
cascade = sf.Cascade.load(f"{folder}/{name}", config=f"{folder}/models.toml")
cascade("warm")
began = time.perf_counter()
sf.run(cascade, f"{folder}/in.jsonl", f"{folder}/{name}{turn}.jsonl")
print(time.perf_counter() - began)
"""


def speed(given):
    """`run` before a model as cheap as the recorded one, which here takes no time. Run it on an idle machine.

    `--beside` is the `src` of another version, which fits and runs in turns with this one.
    """
    pairs = pairs_of(given, "banking77_deepseek")
    unseen = [text for text, _ in pairs[8000:]]
    sides = {"this": ROOT / "src"} | ({"beside": given.beside} if given.beside else {})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def python(side, *words):
            env = os.environ | {"PYTHONPATH": str(sides[side])}
            return subprocess.run(
                [sys.executable, *map(str, words)], check=True, stdout=subprocess.PIPE, env=env
            ).stdout

        def fit(side):
            python(side, "-m", "smallfirst", "import", log, "-o", folder / f"{side}.recording")
            python(side, "-m", "smallfirst", "fit", folder / f"{side}.recording", "--keep", 0.95, "-o", folder / side)

        log = write_litellm_log(folder / "logs.jsonl", pairs[:8000], system="Name the intent.", cost=RECORDED_COST)
        write_lines(folder / "in.jsonl", [{"prompt": text} for text in unseen])
        (folder / "models.toml").write_text('[models.gpt-4o]\nmodel = "nothing:at-all"')
        fitting = {side: timed(fit, side)[0] for side in sides}
        bare, seconds = _bare_encoder(english_encoder(unseen)), defaultdict(list)
        for turn in range(3):
            seconds["bare"].append(timed(bare, unseen)[0])
            for side in sides:
                seconds[side].append(float(python(side, "-c", TIMED_RUN, folder, side, turn)))
        rows = [["the bare encoder, at float32", "", f"{len(unseen) / np.median(seconds['bare']):.0f}", "", ""]]
        for side in sides:
            lines = read_lines(folder / f"{side}0.jsonl")
            given_and_right = (
                (line.get("answer", line.get("text")), pair[1]) for line, pair in zip(lines, pairs[8000:], strict=True)
            )
            agreement = np.mean([not ours or label_key(ours) == label_key(right) for ours, right in given_and_right])
            deferred = np.mean([line["deferred"] for line in lines])
            rate = len(unseen) / np.median(seconds[side])
            rows.append([side, f"{fitting[side]:.0f} s", f"{rate:.0f}", f"{deferred:.3f}", f"{agreement:.3f}"])
        print(sf.Cascade.load(folder / "this").to_dict()["stages"][0], dict(seconds), file=sys.stderr)
    return markdown(["", "`import` and `fit`", "inputs a second", "deferred", "agreement"], rows)


def _bare_encoder(encoder):
    """Tokenising and ONNX Runtime alone, on sorted batches of 32 as people call it."""

    def encode(texts):
        ids = sorted(encoder.tokenizer(texts).ids, key=len)
        for first in range(0, len(ids), 32):
            tokens, mask = padded(ids[first : first + 32])
            offered = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
            encoder._session.run(None, {name: offered[name] for name in encoder._inputs})

    return encode


def local(given):
    """A student before a local model, on the sentiment of headlines, beside that model alone."""
    lines = read_lines(given.data / "recorded" / "headlines.jsonl")
    rows = [lines[row] for row in np.random.default_rng(0).permutation(len(lines))]
    rows = [
        {"text": row["prompt"], "label": row["references"][0]} for row in rows if row["references"][0] in DIRECTIONS
    ]
    fitting = rows[: given.rows]
    unseen = rows[-given.unseen :]
    options = {"template": TEMPLATE, "max_new_tokens": 4, "metric": "exact"}
    labelled = sf.record(fitting, [given.model], given.out / "students-labelled", reference="label", **options)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sf.export(labelled, folder / "lines.jsonl")
        lines = [
            {key: value for key, value in line.items() if key != "references"}
            for line in read_lines(folder / "lines.jsonl")
        ]
        for line in lines:
            del line["outputs"][given.model]["quality"]
        unlabelled = sf.import_(write_lines(folder / "unlabelled.jsonl", lines), folder / "unlabelled")
        keeping = sf.fit(labelled, keep=0.95)
        large = keeping.fitted.stages[-1]
        agreeing = sf.fit(unlabelled, keep=0.95).fitted
        cascades = {
            "the model alone": sf.Cascade(replace(keeping.fitted, stages=(large,))),
            "0.95 of its accuracy": keeping,
            "0.95 agreement": sf.Cascade(
                replace(agreeing, stages=(agreeing.stages[0], large), template=keeping.fitted.template)
            ),
        }
        runs = {}
        for number, (title, cascade) in enumerate(cascades.items()):
            seconds, summary = timed(sf.run, cascade, unseen, folder / f"{number}.jsonl")
            runs[title] = seconds, read_lines(summary.path)
    alone, theirs = runs["the model alone"]
    answers = [label_key(line["answer"]) for line in theirs]
    table = [
        [
            title,
            f"{seconds:.1f} s",
            f"{alone / seconds:.1f}×",
            f"{np.mean([line['deferred'] for line in lines]):.3f}",
            f"{np.mean([label_key(a['answer']) == b['label'] for a, b in zip(lines, unseen, strict=True)]):.3f}",
            f"{np.mean([label_key(a['answer']) == b for a, b in zip(lines, answers, strict=True)]):.3f}",
        ]
        for title, (seconds, lines) in runs.items()
    ]
    return markdown([f"{len(unseen):,} other rows", "wall time", "speed", "deferred", "accuracy", "agreement"], table)


DIRECTIONS = ("up", "down")
TEMPLATE = (
    "Headline: {text}\n\nAccording to this headline, is the price of gold going up or down?\nOPTIONS:\n- up\n- down"
)


def main():
    parts = {
        part.__name__: part
        for part in (frozen, default, unprotected, untidy, after_a_burst, tracer, tuned, promise, speed, local)
    }
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)}")
    options.add_argument("--seeds", type=int, default=5)
    options.add_argument("--beside", type=Path, help="another version's src, in `speed`")
    options.add_argument("--only", default="", help="a data set, in `default`")
    options.add_argument("--fits", type=int, default=200)
    options.add_argument("--model", default="google/flan-t5-large")
    options.add_argument("--rows", type=int, default=1200, help="to fit on, in `local`")
    options.add_argument("--unseen", type=int, default=1500, help="to run, in `local`")
    run_parts(parts, arguments(options))


if __name__ == "__main__":
    main()
