"""Reproduces Who Needs Decoders. Each part records what it lacks into --out, and prints its tables."""

import json
import logging
import random
import tempfile
from argparse import Namespace

import numpy as np

import smallfirst as sf
from benchmarks.common import arguments, fast_precision, hardware, markdown, parser, spread, timed
from benchmarks.tasks import BASE, SMALL, WMT
from smallfirst.recording.replay import load_replay

TINY, WHISPER_SMALL = "openai/whisper-tiny", "openai/whisper-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FAST = {"precision": fast_precision()}

# Foreign text under the translation prompt, so that the prompt's wording gives nothing away.
FOREIGN = {
    "german": ("wmt19_de_fr.jsonl", lambda row: row["translation"]["de"]),
    "trivia": ("triviaqa.jsonl", lambda row: row["question"]),
    "swahili": ("tydiqa_sw.jsonl", lambda row: row["question"]),
}
ABLATIONS = [
    {},
    {"pooling": "attention"},
    {"activation": "relu"},
    *({"loss": loss} for loss in ("pearson", "rmse", "mae")),
]


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def translations(given):
    rows = [row for part in WMT.rows(given) for row in part]
    rows = [row | {"split": "train" if number < 2400 else "test"} for number, row in enumerate(rows)]
    return sf.record(rows, [BASE], given.out / "wmt", **WMT.options, teacher_force=True, ensemble=[SMALL])


def text(given):
    recording = translations(given)
    proxy = sf.Proxy.fit(
        recording, [BASE], ["entropy", "confidence", "mutual-information", "quality", "novelty"], **FAST
    )
    print(proxy, flush=True)
    foreign = [
        written(given.out / f"{name}.jsonl", [{"translation": {"fr": pick(row)}} for row in read(given.data / file)])
        for name, (file, pick) in FOREIGN.items()
    ]
    print(proxy.report(recording, ood=foreign, limit=150, report=given.out / "wmt.html"))


def allocation(given):
    shared = Namespace(data=given.data, out=given.out.parent)
    proxy = sf.Proxy.fit(WMT.spare_recorded(shared), [BASE], ["quality"], **FAST)
    print(proxy.report(WMT.recorded(shared), report=given.out / "allocation.html"))


def ablation(given):
    rows = []
    for options in [*({"encoder": MINILM, **one} for one in ABLATIONS), {"encoder": SMALL}]:
        proxy = sf.Proxy.fit(translations(given), [BASE], ["entropy"], **FAST, **options)
        found = proxy.to_dict()["targets"]["entropy"]
        rows.append(
            [", ".join(options.values()), *(f"{found[key]:.3f}" for key in ("validation", "spearman", "pearson"))]
        )
    print(markdown(["proxy for entropy", "validation", "Spearman", "Pearson"], rows))


def routing(given):
    recording = sf.import_(given.data / "recorded" / "mmlu_routellm.jsonl", given.out / "routellm")
    proxy = sf.Proxy.fit(recording, recording.models, ["gain"], **FAST)
    print(proxy, sf.compare(recording, rules=["proxy"], proxy=proxy), sep="\n\n")


def speech(given):
    options = {"reference": "text", "language": "en", "group": "speaker_id"}
    recording = sf.record(given.data / "librispeech" / "manifest.jsonl", [TINY], given.out / "tiny", **options)
    proxy = sf.Proxy.fit(recording, [TINY], ["errors", "wer"], **FAST)
    print(proxy, proxy.report(recording, report=given.out / "tiny.html"), sep="\n\n")


def speech_cascade(given):
    options = {"reference": "text", "language": "en", "group": "speaker_id", "limit": 400}
    manifest = given.data / "librispeech" / "manifest.jsonl"
    print(sf.compare(sf.record(manifest, [TINY, WHISPER_SMALL], given.out / "whisper", **options)))


def speed(given):
    """Scoring beside decoding on CTranslate2, in three turns and without loading. Run it on an idle machine."""
    sentences = random.Random(0).sample(read(given.data / "wmt14_fr_en.jsonl"), 300)
    clips = [
        {"audio": str(given.data / "librispeech" / row["audio"])}
        for row in read(given.data / "librispeech" / "manifest.jsonl")[:40]
    ]
    work = [(BASE, sentences, WMT.options, [BASE, SMALL, MINILM]), (TINY, clips, {"language": "en"}, [TINY])]
    table = []
    for model, rows, options, encoders in work:
        with tempfile.TemporaryDirectory() as folder:
            # What a head has learned does not change its time.
            few = sf.record(rows[:40], [model], f"{folder}/few", **options)
            proxies = [sf.Proxy.fit(few, [model], ["confidence"], encoder=one, **FAST) for one in encoders]
            for proxy in proxies:
                proxy(rows[0])
            turns = [
                [
                    load_replay(sf.record(rows, [model], f"{folder}/{turn}", **options)).cost.sum(),
                    *(timed(one.score, rows, f"{folder}/{turn}-{at}.jsonl")[0] for at, one in enumerate(proxies)),
                ]
                for turn in range(3)
            ]
        decoding, *scorings = 1000 * np.array(turns).T / len(rows)
        for encoder, scoring in zip(encoders, scorings, strict=True):
            times = [f"{np.median(one):.1f} ms" for one in (decoding, scoring)]
            table.append([model, encoder, *times, spread(decoding / scoring, ".1f")])
    print(hardware(), markdown(["model", "proxy's encoder", "decoding", "scoring", "ratio"], table), sep="\n\n")


PARTS = {part.__name__: part for part in (text, allocation, ablation, routing, speech, speech_cascade, speed)}


def main():
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)}")
    given = arguments(options, logging.INFO)
    given.out /= "proxies"
    for name in given.parts or PARTS:
        print(f"\n## {name}\n", flush=True)
        PARTS[name](given)


if __name__ == "__main__":
    main()
