"""`demo`."""

import csv
import shutil
import tomllib
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from smallfirst.api.record import record
from smallfirst.api.replay import check, compare, fit
from smallfirst.api.run import run
from smallfirst.cascade.cascade import Cascade
from smallfirst.core.files import StrPath, require_own_folder

MODELS = ("google/flan-t5-small", "google/flan-t5-base")


def demo(out: StrPath = "smallfirst-demo", *, device: str | None = None, say: Callable[[str], None] = print) -> Cascade:
    """Record, compare, fit and run FLAN-T5 Small and Base on bundled, model-written support messages."""
    folder = Path(out)
    require_own_folder(folder, "tickets.csv", "demo folder")
    tickets, unseen, answers = folder / "tickets.csv", folder / "new-tickets.csv", folder / "answers.jsonl"
    bundled = resources.files("smallfirst.data") / "demo"
    task = tomllib.loads((bundled / "task.toml").read_text(encoding="utf-8"))
    folder.mkdir(parents=True, exist_ok=True)
    with resources.as_file(bundled / "tickets.csv") as source:
        shutil.copyfile(source, tickets)
    _write_test_rows(tickets, unseen, task["reference"])

    say(f"1. record: both models answer the model-written support messages in {tickets}.")
    recording = record(tickets, MODELS, folder / "recording", device=device, **task)
    say(f"\n2. compare: which rule tells best when to defer? The report is {folder / 'report.html'}.\n")
    say(str(compare(recording, report=folder / "report.html")))
    say("\n3. fit: the cheapest cascade that keeps 95% of the quality, from the train rows.\n")
    cascade = fit(recording, keep=0.95)
    cascade.save(folder / "cascade")
    say(str(cascade))
    say("\n4. check: the same cascade on the test rows, which it has never seen.\n")
    say(str(check(cascade, recording, split="test")))
    say("\n5. run: live, on those messages.\n")
    answers.unlink(missing_ok=True)
    say(str(run(cascade, unseen, answers, device=device)))
    say(f"\nTry it on your own messages, one on each line: smallfirst run {folder / 'cascade'} mine.txt -o mine.jsonl")
    return cascade


def _write_test_rows(tickets: Path, unseen: Path, reference: str) -> None:
    with tickets.open(encoding="utf-8", newline="") as source, unseen.open("w", encoding="utf-8", newline="") as target:
        rows = csv.DictReader(source)
        columns = [name for name in rows.fieldnames or () if name not in (reference, "split")]
        writer = csv.DictWriter(target, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(row for row in rows if row["split"] == "test")
