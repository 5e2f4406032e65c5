"""A cascade over a file of inputs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from smallfirst.cascade.cascade import WINDOW, Cascade
from smallfirst.cascade.cascade_file import fingerprint
from smallfirst.cascade.result import Answer
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.formatting import count
from smallfirst.core.hashing import digest
from smallfirst.core.money_formatting import format_money
from smallfirst.core.prices import CostUnit
from smallfirst.data.table_writers import guarded_note
from smallfirst.jobs.run.output_formats import deliver, is_pipe
from smallfirst.jobs.run.resumable_output import FIRST_WINDOW, Input, JobSummary, LineJob, OutputLine
from smallfirst.jobs.run.subtitle_files import Subtitles
from smallfirst.models.engine_registry import FASTEST_FIRST
from smallfirst.models.person import PERSON
from smallfirst.protocols.subtitle_formats import WRITERS
from smallfirst.students.student_engine import STUDENT

FAILURES_IN_A_ROW = 256
LONG_FILES = 4  # that are answered together, which is the most work that a kill loses
COLUMNS = {
    "answer": pa.string(),
    "model": pa.string(),
    "deferred": pa.bool_(),
    "score": pa.float64(),
    "cost": pa.float64(),
    "tool_calls": pa.string(),  # JSON, in a table
    "probability": pa.float64(),
}


@dataclass
class RunSummary(JobSummary):
    cost_unit: CostUnit = "seconds"
    deferred: int = 0
    missing_signals: int = 0
    cost: float = 0.0
    uncosted: int = 0
    answered_by: Counter[str] = field(default_factory=Counter)

    def add(self, lines: Sequence[OutputLine]) -> None:
        super().add(lines)
        answered = [line for line in lines if "error" not in line]
        scores_of_deferred = [line["score"] for line in answered if line["deferred"]]
        costs = [line["cost"] for line in answered]
        self.deferred += len(scores_of_deferred)
        self.missing_signals += scores_of_deferred.count(None)
        self.cost = sum(filter(None, costs), self.cost)
        self.uncosted += costs.count(None)
        self.answered_by.update([line["model"] for line in answered])

    def absorb(self, part: "RunSummary", name: Path) -> None:
        counts = ("rows", "errors", "guarded_cells", "deferred", "missing_signals", "uncosted", "answered_by")
        for total in (*counts, "cost"):
            setattr(self, total, getattr(self, total) + getattr(part, total))
        self.cost_unit = part.cost_unit
        self.first_error = self.first_error or (part.first_error and f"{name}, {part.first_error}")

    def __str__(self) -> str:
        shares = [
            f"{number:,} {'left for a' if model == PERSON else 'answered by'} {model}"
            for model, number in self.answered_by.items()
        ]
        failed = [f"{self.errors:,} failed"] if self.errors else []
        cost = f"{self.cost:,.1f} s of model time" if self.cost_unit == "seconds" else format_money(self.cost)
        cost += f", without {count(self.uncosted, 'row')} for which a server gave no usage" if self.uncosted else ""
        why = "as unfamiliar, or for want" if STUDENT in self.answered_by else "for want"
        blind = f" {self.missing_signals:,} deferred {why} of a signal." if self.missing_signals else ""
        guarded = guarded_note(self.guarded_cells)
        where = "The output" if is_pipe(self.path) else self.path
        return f"{where} has {count(self.rows, 'row')}: {', '.join(shares + failed)}. Cost: {cost}.{blind}{guarded}"


def _line(example: Example, answer: Answer) -> OutputLine:
    if answer.error is not None:
        return {"id": example.id, "error": answer.error}
    line = {
        "id": example.id,
        "answer": answer.text,
        "model": answer.model,
        "deferred": answer.deferred,
        "score": answer.score,
        "cost": answer.cost if answer.cost >= 0 else None,
        "tool_calls": answer.tool_calls,
        "probability": answer.probability,
    }
    return line if answer.cues is None else line | {"cues": answer.cues}


def run_cascade(
    cascade: Cascade, inputs: Iterator[Input], total: int | None, out: Path, carry: bool, lone_file: bool
) -> RunSummary:
    """`lone_file` says that the data is one audio file, whose subtitles need no folder."""
    subtitles = Subtitles.at(out, cascade.fitted, lone_file) if out.suffix.lower() in WRITERS else None
    runner = cascade.loader.runner(cascade.fitted)

    def do(examples: Sequence[Example]) -> list[OutputLine]:
        # Without an earlier model or its signal, the rest of the job would be paid for at the last one's price.
        for model in runner.models.values():
            if (troubles := model.troubles) >= FAILURES_IN_A_ROW:
                model.troubles = 0
                raise SmallfirstError(
                    f"Stopped after {troubles:,} failures in a row: {model.latest_trouble} Then repeat the command."
                )
        return list(map(_line, examples, cascade.answer_requests(examples)))

    summary = RunSummary(out, cost_unit=runner.unit)
    window = max(model.backend.engine.window or 0 for model in runner.models.values())
    window = LONG_FILES if cascade.fitted.template.segment else window
    maker = digest(fingerprint(cascade.fitted, cascade.loader.config), carry, list(COLUMNS))
    # A small first window would leave a local last model a few deferred rows, in thin and slow batches.
    pools = len(runner.stages) > 1 and runner.models[runner.stages[-1].model].signature.engine in FASTEST_FIRST
    first = WINDOW if pools and not cascade.fitted.template.audio and not is_pipe(out) else FIRST_WINDOW
    work = LineJob(do, "cascade", maker, window or WINDOW, window or first)
    if subtitles:
        subtitles.deliver(work, inputs, total, summary)
    else:
        deliver(work, inputs, total, COLUMNS, summary)
    return summary
