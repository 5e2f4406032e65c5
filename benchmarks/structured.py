"""Students of fields, sets, tool calls and pairs: how much they defer, and how fast they are."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import smallfirst as sf
from benchmarks.common import arguments, markdown, parser, run_parts
from benchmarks.students import remembering_vectors
from smallfirst.core.request import Request, read_input
from smallfirst.students.student_engine import StudentEngine
from tests.support import structured as sets
from tests.support.helpers import write_lines

UNSEEN = 2500


def _imported(folder, lines, name="recording"):
    return sf.import_(write_lines(Path(folder) / f"{name}.jsonl", lines), Path(folder) / name)


def _deferral(given, name, lines_of, rows, keep=0.95, others=None):
    results = []
    for seed in range(given.seeds):
        lines = lines_of(given.data, seed)
        with tempfile.TemporaryDirectory() as folder:
            cascade = sf.fit(_imported(folder, lines[:rows]), keep=keep, seed=seed)
            unseen = [lines[rows : rows + UNSEEN], *([others] if others else [])]
            checks = [sf.check(cascade, _imported(folder, own, f"unseen{at}")) for at, own in enumerate(unseen)]
        results.append([(checked.deferral_rate, checked.quality) for checked in checks])
        print(name, rows, seed, results[-1], cascade.to_dict()["stages"][0].get("student"), file=sys.stderr, flush=True)
    table = []
    for label, (deferred, agreement) in zip(
        (name, "on unseen layouts"), np.transpose(results, (1, 2, 0)), strict=False
    ):
        spread = f"{deferred.mean():.3f} ({deferred.min():.3f} to {deferred.max():.3f})"
        table.append([label, f"{rows:,}", spread, f"{agreement.mean():.3f}", f"{agreement.min():.3f}"])
    return table


def _table(rows):
    return markdown(["", "rows", "deferred", "agreement", "at the least"], rows)


def calls(given):
    with remembering_vectors(given):
        return _table([row for rows in (2000, 8000) for row in _deferral(given, "snips_calls", sets.snips, rows)])


def invoices(given):
    return _table(_deferral(given, "invoices", sets.invoices, 2000, others=sets.invoices(given.data, 0, known=False)))


def categories(given):
    with remembering_vectors(given):
        return _table(_deferral(given, "absa_gemma", sets.categories, 2500))


def pairs(given):
    with remembering_vectors(given):
        return _table(_deferral(given, "match_abt_buy", sets.offers, 4000, keep=0.99))


def table(given):
    """`answer --schema` on all 3,000 invoices."""
    lines = sets.shuffled(given.data, "invoices_deepseek", 0)
    known = {line["prompt"]: sets.text_of(line) for line in lines}
    schema = {"type": "object", "properties": {name: {} for name in json.loads(sets.text_of(lines[0]))}}
    rows = []
    for seed in range(given.seeds):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            result = sf.answer(list(known), known.get, Path(folder, "out.csv"), schema=schema, seed=seed)
        same = [
            bool(answer) and json.loads(answer) == json.loads(known[text])
            for text, answer in zip(known, result.columns["answer"], strict=True)
        ]
        rows.append(
            [
                seed,
                f"{sum(result.calls.values()) / len(known):.3f}",
                f"{np.mean(same):.3f}",
                f"{time.perf_counter() - began:.0f}",
            ]
        )
        print(rows[-1], file=sys.stderr, flush=True)
    return markdown(["seed", "calls a row", "agreement", "seconds"], rows)


def speed(given):
    """Beside the default student of one field's labels, on the same inputs, in turns."""
    rows = []
    for name, lines, label in (
        ("snips_calls", sets.snips(given.data, 0), lambda output: output["tool_calls"][0]["function"]["name"]),
        ("invoices", sets.invoices(given.data, 0), lambda output: json.loads(output["text"])["currency"]),
    ):
        labelled = [
            line | {"outputs": {"large": {"text": label(line["outputs"]["large"]), "cost": sets.COST}}}
            for line in lines
        ]
        requests = [Request(**read_input(line)) for line in lines[2000:2400]]
        with tempfile.TemporaryDirectory() as folder, remembering_vectors(given):
            fields = sf.fit(_imported(folder, lines[:2000])).fitted.stages[0].student
            encoder = fields.saved.student.encoder
            of_labels = _imported(folder, labelled[:2000], "labels")
            students = [
                fields,
                *(
                    sf.fit(of_labels, student=one).fitted.stages[0].student
                    for one in (encoder.name if encoder else "ngrams", "auto")
                ),
            ]
        seconds = np.zeros((3, len(students)))
        for turn, at in np.ndindex(seconds.shape):
            engine = StudentEngine(type(students[at])(students[at].saved, students[at].arrays, students[at].prompt))
            began = time.process_time()
            list(engine.generate(requests))
            seconds[turn, at] = time.process_time() - began
        speeds = len(requests) / np.median(seconds, axis=0)
        rows.append(
            [
                name,
                *(
                    f"{speed:,.0f} ({one.signature.model.rpartition('/')[2]})"
                    for speed, one in zip(speeds, students, strict=True)
                ),
            ]
        )
    return markdown(["inputs a second of one core", "fields", "labels, with that encoder", "labels, by default"], rows)


PARTS = {part.__name__: part for part in (calls, invoices, categories, pairs, table, speed)}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)}")
    options.add_argument("--seeds", type=int, default=5)
    run_parts(PARTS, arguments(options))
