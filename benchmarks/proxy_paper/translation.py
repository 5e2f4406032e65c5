"""Every score of every test sentence, in the teachers' domain and in four others."""

import random
import tempfile
from functools import cache

import numpy as np
import transformers

import smallfirst as sf
from benchmarks.common import timed
from benchmarks.proxy_paper import heads
from benchmarks.proxy_paper.kept import kept
from benchmarks.proxy_paper.teachers import BASE, PREFIX, talks, teacher
from smallfirst.core.example import Example
from smallfirst.evaluation.proxy_rivals import RIVALS, observe, observe_foreign
from smallfirst.metrics.rescoring import scored_replay
from smallfirst.proxies import proxy_targets
from smallfirst.proxies.novelty import Novelty
from smallfirst.recording.reader import RecordingReader
from tests.support.helpers import read_lines

TARGETS = ("confidence", "entropy", "mutual-information", "quality")
DOMAINS = ("news", "captions", "medical", "comments")
HOME = "talks"
OPTIONS = {
    "template": PREFIX + "{en}",
    "reference": "de",
    "group": "talk",
    "metric": "bertscore:google-bert/bert-base-multilingual-cased",
    "max_new_tokens": 192,
}


class Translation:
    def __init__(self, given):
        self.given = given
        self.parts = talks(given.data)
        self.teachers = [
            teacher(self.parts["teachers"], seed, given.epochs, given.out / f"teacher-{seed}")
            for seed in range(given.teachers)
        ]
        self.model = self.teachers[0]

    @cache  # noqa: B019
    def recording(self):
        rows = [row | {"split": part} for part in ("train", "test") for row in self.parts[part]]
        folder = self.given.out / "talks"
        return sf.record(rows, [self.model], folder, teacher_force=True, ensemble=self.teachers[1:], **OPTIONS).path

    @cache  # noqa: B019
    def proxy(self):
        folder = self.given.out / "talks.proxy"
        if not folder.exists():
            sf.Proxy.fit(self.recording(), [self.model], TARGETS).save(folder)
        return sf.Proxy.load(folder).predictor

    def side(self, is_test):
        """The replay of the proxies' talks or the test's, with its examples and targets. Talks are its `clusters`."""
        reader, replay = RecordingReader(self.recording()), scored_replay(self.recording(), [self.model], "seconds")
        test = replay.in_split("test")
        replay = replay.take(test if is_test else ~np.isin(replay.ties, replay.ties[test]))
        return replay, reader.examples(replay.examples["id"]), proxy_targets.recorded(reader, replay)

    def foreign(self, domain):
        rows = [
            row["translation"]
            for row in read_lines(self.given.data / "english_domains.jsonl")
            if row["domain"] == domain
        ]
        return [
            Example(id=str(number), prompt=PREFIX + row["en"], references=(row["de"],) if row.get("de") else ())
            for number, row in enumerate(random.Random(0).sample(rows, self.given.foreign))
        ]

    def scores(self):
        """By set and column. A rival's score is in its own units, as a target's is."""
        out = self.given.out
        by_set = {name: kept(out / f"{name}.npz", self._observed, name) for name in (HOME, *DOMAINS)}
        for name, columns in by_set.items():
            columns["group"] = self.side(True)[0].clusters if name == HOME else np.arange(self.given.foreign)
        by_set[HOME] |= kept(out / "large.npz", self._large)
        of_heads = kept(out / "heads.npz", self._heads)
        ends = np.cumsum([len(columns["group"]) for columns in by_set.values()])
        for name, values in of_heads.items():
            parts = [values] * len(by_set) if name.startswith("validation") else np.split(values, ends[:-1])
            for columns, part in zip(by_set.values(), parts, strict=True):
                columns[name] = part
        return by_set

    def _observed(self, name):
        replay, examples, truth = self.side(True)
        if name == HOME:
            seen = observe(self.proxy(), replay.models[0], examples, replay.outputs[0], truth)
        else:
            seen = observe_foreign(self.proxy(), replay.models[0], replay.manifest.scoring, self.foreign(name))
        rivals = {target: proxy_targets.TARGETS[target].good * seen.scores[label] for target, label in RIVALS.items()}
        return {
            **{f"true {target}": values for target, values in seen.truth.items()},
            **{f"decoded {target}": values for target, values in rivals.items()},
        }

    def _large(self):
        """T5 Base takes four times as long to train, so it gets every second sentence."""
        large = teacher(self.parts["teachers"][::2], 0, self.given.epochs, self.given.out / "teacher-base", BASE)
        recording = sf.record(self.parts["test"], [large], self.given.out / "talks-base", **OPTIONS)
        replay = scored_replay(recording.path, [large], "seconds")
        by_id = dict(zip(replay.examples["id"].to_pylist(), replay.quality[0], strict=True))
        return {"large quality": np.array([by_id[id] for id in self.side(True)[0].examples["id"].to_pylist()])}

    def _heads(self):
        replay, learning, truth = self.side(False)
        examples = [*learning, *self.side(True)[1], *(one for domain in DOMAINS for one in self.foreign(domain))]
        rows, wanted = np.split(np.arange(len(examples)), [len(learning)])
        print(f"The heads learn from {len(rows):,} sentences in {len(np.unique(replay.clusters))} talks.", flush=True)
        found = {}
        with heads.encoded(self.proxy().encoder, examples) as caches:
            found["novelty"] = Novelty.fit(caches["mean"], rows)(*caches["mean"].batch(wanted))[0].numpy()
            for head in heads.HEADS:
                for target in TARGETS:
                    found[f"{head}: {target}"], found[f"validation {head}: {target}"] = heads.predictions(
                        caches, head, target, rows, truth[target], replay.clusters, wanted
                    )
        return found

    def speed(self, size=128):
        """Seconds for each side in each turn, without loading."""
        replay, examples, _ = self.side(True)
        examples = random.Random(0).sample(list(examples), size)
        rows = [{"prompt": one.prompt} for one in examples]
        members = [transformers.AutoModelForSeq2SeqLM.from_pretrained(folder) for folder in self.teachers]
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        prompts = sorted((one.prompt for one in examples), key=len)

        def generate():
            for first in range(0, size, 32):
                inputs = tokenizer(prompts[first : first + 32], padding=True, return_tensors="pt")
                for member in members:
                    member.generate(**inputs, max_new_tokens=OPTIONS["max_new_tokens"])

        seconds = {"proxy": [], "ensemble, transformers": [], "ensemble, smallfirst": []}
        for _ in range(self.given.turns):
            seconds["ensemble, transformers"].append(timed(generate)[0])
            with tempfile.TemporaryDirectory() as folder:
                sf.record(rows, [self.model], folder, max_new_tokens=OPTIONS["max_new_tokens"], metric="exact")
                outputs = scored_replay(folder, [self.model], "seconds").outputs[0]
            seen = observe(self.proxy(), replay.models[0], examples, outputs, {})
            seconds["proxy"].append(seen.seconds["proxy: mutual-information"] * size)
            seconds["ensemble, smallfirst"].append(seen.seconds[RIVALS["mutual-information"]] * size)
        return {name: np.array(turns) / size for name, turns in seconds.items()}
