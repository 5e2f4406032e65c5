"""What is recorded to reproduce Language Model Cascades."""

from dataclasses import dataclass, field
from pathlib import Path

SMALL, BASE, LARGE = (f"google/flan-t5-{size}" for size in ("small", "base", "large"))
SMOL = tuple(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
COMMITTED = Path(__file__).parent / "recordings"


@dataclass(frozen=True)
class Experiment:
    name: str
    file: str
    models: tuple[str, ...] = (SMALL, BASE)
    options: dict = field(default_factory=dict)

    @property
    def settings(self):
        # Shots multiply the input's length, so only the tasks with short inputs keep them.
        return {"task": self.name, "limit": 500, "shots": 0, **self.options}


def _main(name, file, limit):
    return Experiment(name, file, (SMALL, BASE, LARGE), {"limit": limit, "embeddings": True, "precision": "bfloat16"})


MAIN = [
    _main("wmt-de-fr", "wmt19_de_fr.jsonl", 1500),
    _main("mnli", "mnli.jsonl", 1500),
    _main("triviaqa", "triviaqa.jsonl", 3000),
]
OTHERS = [
    *(Experiment(f"anli-r{number}", f"anli_r{number}.jsonl") for number in (1, 2, 3)),
    *(Experiment(name, f"{name}.jsonl") for name in ("boolq", "imdb", "lambada", "piqa", "squad")),
    Experiment("nq-open", "nq_open.jsonl", options={"shots": 2}),
    *(Experiment(f"tydiqa-{language}", f"tydiqa_{language}.jsonl") for language in ("fi", "id", "sw")),
    Experiment("winogrande", "winogrande.jsonl", options={"shots": 2}),
    Experiment("wmt-en-fr", "wmt14_fr_en.jsonl"),
    Experiment("wmt-fr-en", "wmt14_fr_en.jsonl"),
]
VARIANTS = [
    Experiment("wmt-fr-en-beams", "wmt14_fr_en.jsonl", options={"task": "wmt-fr-en", "beams": 4}),
    Experiment(
        "triviaqa-smollm2",
        "triviaqa.jsonl",
        SMOL,
        {
            "task": "triviaqa",
            "template": "Answer with a name or a few words only.\nQuestion: {question}",
            "metric": "f1",
            "max_new_tokens": 16,
            "limit": 1000,
            "embeddings": True,
            "precision": "bfloat16",
        },
    ),
]
EXPERIMENTS = [*MAIN, *OTHERS, *VARIANTS]
