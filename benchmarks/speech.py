"""Whisper Tiny before Small on 10-minute files, deferring by segment and by file; and BART-CNN beside `generate`."""

import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import smallfirst as sf
from benchmarks.common import arguments, hardware, markdown, parser
from smallfirst.core.audio_spans import file_and_span
from smallfirst.data import audio
from smallfirst.metrics.metric_registry import make_metric
from smallfirst.recording.replay import load_replay
from tests.support.helpers import read_lines
from tests.support.sounds import saved, silence

MODELS = ["openai/whisper-tiny", "openai/whisper-small"]
SECONDS = 600


def long_files(given):
    """Clips in a random order with pauses between, and a minute of faint noise. Gives each file's text and silence."""
    random = np.random.default_rng(0)
    rows = read_lines(given.data / "librispeech" / "manifest.jsonl")
    clips = iter(random.permutation(rows))
    files = {}
    for number in range(given.files):
        pieces, texts, quiet = [], [], None
        while (length := sum(map(len, pieces)) / audio.RATE) < SECONDS:
            if quiet is None and length > SECONDS / 2:
                quiet = (length, length + 60)
                pieces.append(random.normal(0, 1e-3, 60 * audio.RATE).astype(np.float32))
            row = next(clips)
            pieces += [audio.decode(str(given.data / "librispeech" / row["audio"])), silence(random.uniform(0.3, 1.5))]
            texts.append(row["text"])
        path = saved(given.out / "long" / f"{number}.flac", np.concatenate(pieces))
        files[Path(path).resolve()] = " ".join(texts), quiet
    return files


def wer_of(replay, texts, files):
    wer = make_metric("wer")
    joined = defaultdict(list)
    for example, text in zip(replay.whole_examples, texts, strict=True):
        joined[file_and_span(example.audio)[0]].append(text)
    references = [[text] for text, _ in files.values()]
    return np.average(
        wer.score([" ".join(joined[path]) for path in files], references), weights=wer.weights(references)
    )


def curve(recording, files):
    """Cost and WER against the references, as ever more examples defer in the order of their mean log-prob."""
    replay = load_replay(recording)
    texts = [outputs.values("text") for outputs in replay.outputs]
    order = np.argsort([np.mean(output.logprobs) for output in replay.outputs[0]])
    points = []
    for count in range(len(order) + 1):
        deferred = np.isin(np.arange(len(order)), order[:count])
        chosen = [texts[int(is_deferred)][row] for row, is_deferred in enumerate(deferred)]
        points.append((replay.cost[0].sum() + replay.cost[1][deferred].sum(), wer_of(replay, chosen, files)))
    return np.array(points), replay.cost[1].sum()


def cost_at(points, wer):
    """Between two thresholds, as a random mix of the two would cost."""
    first = int(np.argmax(points[:, 1] <= wer))
    if not first:
        return points[0, 0] if points[0, 1] <= wer else np.nan
    return np.interp(wer, points[[first, first - 1], 1], points[[first, first - 1], 0])


def segments(given):
    files = long_files(given)
    options = {"language": "en"}
    by_segment = sf.record(given.out / "long", MODELS, given.out / "by-segment", segment=True, **options)
    by_file = sf.record(given.out / "long", MODELS, given.out / "by-file", **options)
    (ours, small_by_segment), (theirs, small) = curve(by_segment, files), curve(by_file, files)
    print(f"WER of Tiny and Small: {ours[[0, -1], 1]} by segment, {theirs[[0, -1], 1]} by file.")
    print(f"Small alone takes {small:.0f} s by file, and {small_by_segment:.0f} s by segment ({len(ours) - 1}).")
    levels = np.interp([0.25, 0.5, 0.75], [0, 1], theirs[[0, -1], 1])
    rows = [[f"{wer:.2%}", *(f"{cost_at(side, wer) / small:.2f}" for side in (ours, theirs))] for wer in levels]
    print(markdown(["WER", "cost by segment", "cost by file"], rows))
    path, (_, quiet) = next(iter(files.items()))
    with tempfile.TemporaryDirectory() as folder:
        cascade = sf.fit(by_segment, defer=0.25, rule="chow-average")
        sf.run(cascade, path, out := Path(folder) / "talk.srt")
        subprocess.run(["ffmpeg", "-v", "error", "-xerror", "-i", out, out.with_suffix(".ass")], check=True)
        cues = read_lines(out.with_name(".talk.srt.jsonl"))[0]["cues"]
        read = out.with_suffix(".ass").read_text().count("Dialogue:")
    invented = sum(within(cue, quiet) for cue in cues)
    print(f"ffmpeg read {read} of {len(cues)} cues, of which {invented} are in the silence.")
    spans = [file_and_span(example.audio) for example in load_replay(by_segment).whole_examples]
    silent = sum(within({"start": span.start, "end": span.end}, files[path][1]) for path, span in spans)
    print(f"{silent} of the {len(spans)} segments reach into a silence.")


def timestamps(given):
    files = long_files(given)
    for timed in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            options = {"language": "en", "segment": True, "timestamps": timed}
            replay = load_replay(sf.record(given.out / "long", MODELS[:1], folder, **options))
            wer = wer_of(replay, replay.outputs[0].values("text"), files)
        print(f"timestamps={timed}: Tiny has a WER of {wer:.2%}, and takes {replay.cost[0].sum():.0f} s.", flush=True)


def within(cue, quiet):
    return cue["end"] > quiet[0] + 1 and cue["start"] < quiet[1] - 1


def summaries(given):
    import transformers

    model = "facebook/bart-large-cnn"
    texts = list(dict.fromkeys(row["context"] for row in read_lines(given.data / "squad.jsonl")))[::200][: given.texts]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype="float32")
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    expected = tokenizer.batch_decode(plain.generate(**inputs, num_beams=1, max_new_tokens=128), True)
    del plain
    for engine in ("ct2", "transformers"):
        with tempfile.TemporaryDirectory() as folder:
            recording = sf.record(texts, [f"{engine}:{model}"], folder, precision="float32")
            ours = load_replay(recording).outputs[0].values("text")
        equal = sum(mine == theirs.strip() for mine, theirs in zip(ours, expected, strict=True))
        print(f"{engine}: {equal} of {len(texts)} summaries equal those of `generate`. The first: {ours[0]}")


def main():
    parts = {part.__name__: part for part in (segments, timestamps, summaries)}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)}")
    options.add_argument("--files", type=int, default=4)
    options.add_argument("--texts", type=int, default=6)
    given = arguments(options)
    given.out.mkdir(exist_ok=True)
    print(hardware())
    for name in given.parts or parts:
        parts[name](given)


if __name__ == "__main__":
    main()
