"""Records every experiment, and rewrites the committed numbers-only copies. Repeat it to finish after a stop."""

import json
import logging
import shutil
import tempfile
from pathlib import Path

import smallfirst as sf
from benchmarks.common import arguments, parser
from benchmarks.paper.experiments import COMMITTED, EXPERIMENTS


def numbers_only(recording, target):
    """A copy without prompts, references, tokens or embeddings.

    Each text becomes numbers that show only which texts are equal and which of their words repeat.
    """
    texts = {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "lines.jsonl"
        sf.export(recording, file, inputs=False)
        lines = [json.loads(line) for line in file.read_bytes().splitlines()]
        for output in (output for line in lines for output in line["outputs"].values() if "text" in output):
            number, words = texts.setdefault(output["text"].casefold(), len(texts)), output["text"].split()
            output["text"] = " ".join(str(words.index(word) or f"#{number}") for word in words)
            del output["tokens"]
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        copy = sf.import_(file, Path(folder) / "copy")
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(copy, target, ignore=shutil.ignore_patterns(".lock"))


def main():
    options = parser(__doc__)
    options.add_argument("names", nargs="*", help="only these experiments")
    given = arguments(options, logging.INFO)
    for one in EXPERIMENTS:
        if one.name in given.names or not given.names:
            recording = sf.record(given.data / one.file, one.models, given.out / "paper" / one.name, **one.settings)
            numbers_only(recording, COMMITTED / one.name)


if __name__ == "__main__":
    main()
