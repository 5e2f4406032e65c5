"""What a proxy's settings change, and routing. Each part records what it lacks into --out, and prints its tables."""

import logging
import random
import tempfile

import numpy as np

import smallfirst as sf
from benchmarks.common import arguments, fast_precision, hardware, markdown, parser, spread, timed
from benchmarks.tasks import BASE, SMALL, WMT
from smallfirst.recording.replay import load_replay
from tests.support.helpers import read_lines

TINY, WHISPER_SMALL = "openai/whisper-tiny", "openai/whisper-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FAST = {"precision": fast_precision()}

ABLATIONS = [
    {},
    {"pooling": "attention"},
    {"activation": "relu"},
    *({"loss": loss} for loss in ("pearson", "rmse", "mae")),
]


def translations(given):
    rows = [row for part in WMT.rows(given) for row in part]
    rows = [row | {"split": "train" if number < 2400 else "test"} for number, row in enumerate(rows)]
    return sf.record(rows, [BASE], given.out / "wmt", **WMT.options, teacher_force=True)


def compared(recording, model, targets, variants):
    """Each variant's held-out correlations, and then the report of the last, which has the model's own confidence."""
    rows = []
    for name, options in variants.items():
        proxy = sf.Proxy.fit(recording, [model], targets, **options)
        figures = proxy.to_dict()["targets"].values()
        rows.append([name, *(f"{target['spearman']:.3f} / {target['pearson']:.3f}" for target in figures)])
    print(markdown(["Spearman / Pearson", *targets], rows), proxy.report(recording), sep="\n\n")


def text_tuned(given):
    variants = {"--layers 1": {"layers": 1}, "frozen": {}, "--tune": {"tune": True}}
    compared(translations(given), BASE, ["entropy", "quality"], variants)


def ablation(given):
    rows = []
    for options in [*({"encoder": MINILM, **change} for change in ABLATIONS), {"encoder": SMALL}]:
        proxy = sf.Proxy.fit(translations(given), [BASE], ["entropy"], **FAST, **options)
        figures = proxy.to_dict()["targets"]["entropy"]
        rows.append(
            [", ".join(options.values()), *(f"{figures[key]:.3f}" for key in ("validation", "spearman", "pearson"))]
        )
    print(markdown(["proxy for entropy", "validation", "Spearman", "Pearson"], rows))


def routing(given):
    recording = sf.import_(given.data / "recorded" / "mmlu_routellm.jsonl", given.out / "routellm")
    proxy = sf.Proxy.fit(recording, recording.models, ["gain"], **FAST)
    print(proxy, sf.compare(recording, rules=["proxy"], proxy=proxy), sep="\n\n")


def transcriptions(given):
    options = {"reference": "text", "language": "en", "group": "speaker_id"}
    return sf.record(given.data / "librispeech" / "manifest.jsonl", [TINY], given.out / "tiny", **options)


def speech_tuned(given):
    compared(transcriptions(given), TINY, ["errors"], {"frozen": {}, "--tune": {"tune": True}})


def speech_cascade(given):
    options = {"reference": "text", "language": "en", "group": "speaker_id", "limit": 400}
    manifest = given.data / "librispeech" / "manifest.jsonl"
    print(sf.compare(sf.record(manifest, [TINY, WHISPER_SMALL], given.out / "whisper", **options)))


def speed(given, model, rows, options, proxies):
    """Scoring beside decoding on CTranslate2, without loading. Run it on an idle machine."""
    with tempfile.TemporaryDirectory() as folder:
        decoding = []
        scoring = {name: [] for name in proxies}
        fitted = {}
        for turn in range(given.turns):
            recording = sf.record(rows, [model], f"{folder}/{turn}", **options)
            decoding.append(load_replay(recording).cost.sum())
            for name, settings in proxies.items():
                if name not in fitted:
                    # What a head or a layer has learned does not change its time.
                    fitted[name] = sf.Proxy.fit(recording, [model], ["confidence"], **FAST, **settings)
                scoring[name].append(timed(fitted[name].score, rows, f"{folder}/{turn}-{name}.jsonl")[0])
    table = [
        [
            name,
            *(f"{1000 * np.median(seconds) / len(rows):.1f} ms" for seconds in (decoding, turns)),
            spread(np.divide(decoding, turns), ".1f"),
        ]
        for name, turns in scoring.items()
    ]
    print(hardware(), markdown([f"proxy for {model}", "decoding", "scoring", "ratio"], table), sep="\n\n")


def text_speed(given):
    sentences = random.Random(0).sample(read_lines(given.data / "wmt14_fr_en.jsonl"), 150)
    others = {name: {"encoder": name} for name in (SMALL, MINILM)}
    speed(given, BASE, sentences, WMT.options, {"whole encoder": {}, "--layers 1": {"layers": 1}} | others)


def speech_speed(given):
    folder = given.data / "librispeech"
    clips = [{"audio": str(folder / row["audio"])} for row in read_lines(folder / "manifest.jsonl")[:40]]
    speed(given, TINY, clips, {"language": "en"}, {"whole encoder": {}})


PARTS = {
    part.__name__: part
    for part in (
        text_tuned,
        ablation,
        routing,
        speech_tuned,
        speech_cascade,
        text_speed,
        speech_speed,
    )
}


def main():
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)}")
    options.add_argument("--turns", type=int, default=3, help="how often the speed parts measure")
    given = arguments(options, logging.INFO)
    given.out /= "proxies"
    for name in given.parts or PARTS:
        print(f"\n## {name}\n", flush=True)
        PARTS[name](given)


if __name__ == "__main__":
    main()
