"""Three zero-shot tasks through FLAN-T5 Small, Base and Large, recorded once for the benchmarks that share them."""

import json
from dataclasses import dataclass

import smallfirst as sf
from benchmarks.common import fast_precision
from smallfirst.core.hashing import digest

SMALL, BASE, LARGE = MODELS = tuple(f"google/flan-t5-{size}" for size in ("small", "base", "large"))
DETAILED = (f"transformers:{SMALL}", f"transformers:{BASE}")  # with runners-up, entropies and embeddings


@dataclass(frozen=True)
class Task:
    name: str
    file: str
    spare: int  # rows that are never recorded here, for a proxy to learn from or a cascade to run on
    size: int

    @property
    def options(self):
        return {"task": self.name, "shots": 0}

    def rows(self, given):
        """The spare rows and the recorded ones, in the order that `--limit` samples."""
        lines = (given.data / self.file).read_bytes().splitlines()
        rows = [{"id": number, **json.loads(line)} for number, line in enumerate(lines, 1)]
        rows.sort(key=lambda row: digest(0, str(row["id"])))
        return rows[: self.spare], rows[self.spare :][: self.size]

    def recorded(self, given, models=MODELS, **options):
        return sf.record(self.rows(given)[1], models, given.out / self.name, **self.options, **options)

    def spare_recorded(self, given):
        return sf.record(self.rows(given)[0], [BASE], given.out / f"{self.name}-spare", **self.options)

    def detailed(self, given):
        return self.recorded(given, DETAILED, embeddings=True, precision=fast_precision())


MNLI = Task("mnli", "mnli.jsonl", 2000, 1500)
TRIVIA = Task("triviaqa", "triviaqa.jsonl", 1500, 1500)
WMT = Task("wmt-fr-en", "wmt14_fr_en.jsonl", 2000, 1000)
TASKS = (MNLI, TRIVIA, WMT)
