"""`demo`."""

from collections.abc import Callable
from pathlib import Path

from smallfirst.api.fit_check_compare import check, fit
from smallfirst.api.record import record
from smallfirst.api.run import run
from smallfirst.cascade.cascade import Cascade
from smallfirst.core.destination_file import DestinationFile
from smallfirst.core.files import StrPath, require_own_folder
from smallfirst.data.demo_messages import as_csv, messages
from smallfirst.report.html_page import report_at

MODEL = "google/flan-t5-base"
TEMPLATE = "{message}\nWhat is this message about?\nOPTIONS:\n- payment\n- delivery\n- return\n- login\n- repair"
TRAIN_ROWS = 1200
TEST_ROWS = 300


def demo(out: StrPath = "smallfirst-demo", *, device: str | None = None, say: Callable[[str], None] = print) -> Cascade:
    """Train a student on FLAN-T5 Base's answers to made-up support messages, and run it in front of that model.

    Args:
        out: The folder for its tables, recording, cascade and report.
        device: Where FLAN-T5 runs.
        say: Is given each step's text.
    """
    folder = Path(out)
    tickets, unseen, answers = _write_tables(folder)

    say(f"1. record: {MODEL} gives the topic of each made-up support message in {tickets}.")
    recording = record(tickets, [MODEL], folder / "recording", template=TEMPLATE, max_new_tokens=4, device=device)
    say("\n2. fit: a student learns from its answers to the train rows, with no labels.\n")
    cascade = fit(recording, keep=0.95, report=folder / "report.html")
    cascade.save(folder / "cascade")
    say(str(cascade))
    say("\n3. check: the same cascade on the test rows, which it has never seen.\n")
    say(str(check(cascade, recording, split="test")))
    say("\n4. run: live, on those messages.\n")
    answers.path.unlink(missing_ok=True)
    answers.drop_receipt()
    try:
        say(str(run(cascade, unseen, answers.path, device=device)))
    finally:
        if answers.path.exists():
            answers.keep_receipt()
    say(f"\nOpen {folder / 'report.html'}. The messages come from a few hundred phrases, so real traffic saves less.")
    say(f"Try your own messages, one on each line: smallfirst run {folder / 'cascade'} mine.txt -o mine.jsonl")
    return cascade


def _write_tables(folder: Path) -> tuple[Path, Path, DestinationFile]:
    """Only once it is clear that no file of the demo would replace one of the user's. The answers come later."""
    rows = [[f"t{number:04d}", text] for number, text in enumerate(messages(TRAIN_ROWS + TEST_ROWS), 1)]
    split = [[*row, "train" if number < TRAIN_ROWS else "test"] for number, row in enumerate(rows)]
    contents = {
        folder / "tickets.csv": as_csv(["id", "message", "split"], split),
        folder / "new-tickets.csv": as_csv(["id", "message"], rows[TRAIN_ROWS:]),
    }
    if not (folder / "tickets.csv").is_file():
        require_own_folder(folder, "tickets.csv", "demo folder")
    tables = [DestinationFile(path, "file of the demo") for path in contents]
    answers = DestinationFile(folder / "answers.jsonl", "file of the demo")
    for destination in (*tables, answers, report_at(folder / "report.html")):
        destination.check()
    require_own_folder(folder / "cascade", "cascade.json", "cascade")
    for table in tables:
        with table.replacing() as file:
            file.write(contents[table.path])
    return tables[0].path, tables[1].path, answers
