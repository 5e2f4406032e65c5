"""`demo`."""

import csv
import io
import tomllib
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from smallfirst.api.record import record
from smallfirst.api.replay import check, compare, fit
from smallfirst.api.run import run
from smallfirst.batch.lines import has_journal
from smallfirst.cascade.cascade import Cascade
from smallfirst.core.destination import Destination
from smallfirst.core.files import StrPath, require_own_folder, starts_like
from smallfirst.report.page import report_at

MODELS = ("google/flan-t5-small", "google/flan-t5-base")


def demo(out: StrPath = "smallfirst-demo", *, device: str | None = None, say: Callable[[str], None] = print) -> Cascade:
    """Record, compare, fit and run FLAN-T5 Small and Base on bundled, model-written support messages."""
    folder = Path(out)
    tickets = folder / "tickets.csv"
    unseen = folder / "new-tickets.csv"
    bundled = resources.files("smallfirst.data") / "demo"
    task = tomllib.loads((bundled / "task.toml").read_text(encoding="utf-8"))
    all_rows = (bundled / "tickets.csv").read_bytes()
    if not tickets.is_file():
        require_own_folder(folder, tickets.name, "demo folder")
    tables = {_table_at(tickets, all_rows): all_rows}
    test_rows = _test_rows(all_rows, task["reference"])
    tables[_table_at(unseen, test_rows)] = test_rows
    answers = Destination(folder / "answers.jsonl", "file of the demo", recognise=_holds_answers).check()
    report_at(folder / "report.html").check()
    require_own_folder(folder / "cascade", "cascade.json", "cascade")
    for table, content in tables.items():
        with table.replacing() as file:
            file.write(content)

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
    answers.path.unlink(missing_ok=True)
    answers.drop_receipt()
    say(str(run(cascade, unseen, answers.path, device=device)))
    answers.keep_receipt()
    say(f"\nTry it on your own messages, one on each line: smallfirst run {folder / 'cascade'} mine.txt -o mine.jsonl")
    return cascade


def _table_at(path: Path, content: bytes) -> Destination:
    return Destination(path, "file of the demo", recognise=lambda present: present.read_bytes() == content).check()


def _holds_answers(path: Path) -> bool:
    return has_journal(path) and starts_like(path, rb'\{"id": "[^"]*", "text": ')


def _test_rows(table: bytes, reference: str) -> bytes:
    rows = csv.DictReader(io.StringIO(table.decode(), newline=""))
    columns = [name for name in rows.fieldnames or () if name not in (reference, "split")]
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(row for row in rows if row["split"] == "test")
    return text.getvalue().encode()
