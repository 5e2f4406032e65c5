"""`proxy score` and `proxy filter`."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from smallfirst.core.destination_file import DestinationFile
from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.example import Example
from smallfirst.core.files import only_writer
from smallfirst.core.formatting import count
from smallfirst.core.temp_storage import TempDatabase
from smallfirst.data.data_sources import Data, folder_of, is_piped, read_rows
from smallfirst.data.table_writers import TABLES
from smallfirst.jobs.run.output_formats import deliver, hidden, is_pipe, require_another_file
from smallfirst.jobs.run.resumable_output import FIRST_WINDOW, JobSummary, LineJob, OutputLine, write_lines
from smallfirst.jobs.run.run_inputs import plain, read_inputs
from smallfirst.models.ray_cluster import window_on
from smallfirst.proxies.predictor import WINDOW, Predictor
from smallfirst.proxies.proxy_targets import TARGETS

CLIPS = 32  # between two writes


@dataclass
class ProxySummary(JobSummary):
    kept: int | None = None

    @property
    def written(self) -> int:
        return self.rows if self.kept is None else self.kept

    def __str__(self) -> str:
        failed = f", of which {self.errors:,} failed" if self.errors else ""
        where = "The output" if is_pipe(self.path) else self.path
        return f"{where} has {count(self.written, 'line')}, from {count(self.rows, 'row')}{failed}."


def _work(proxy: Predictor, lengths: bool) -> LineJob:
    def do(examples: Sequence[Example]) -> list[OutputLine]:
        predictions = proxy.predict(examples)
        values = {name: column.tolist() for name, column in predictions.values.items()}
        values |= {"length": predictions.lengths.tolist()} if lengths else {}
        return [
            {"id": example.id, "error": predictions.errors[at]}
            if at in predictions.errors
            else {"id": example.id} | {name: column[at] for name, column in values.items()}
            for at, example in enumerate(examples)
        ]

    window = window_on(proxy.hardware)
    return LineJob(
        do,
        "proxy",
        proxy.fingerprint(),
        window or (CLIPS if proxy.saved.template.audio else WINDOW),
        window or FIRST_WINDOW,
    )


def _require_a_score(summary: ProxySummary) -> ProxySummary:
    if summary.errors == summary.rows:
        raise SmallfirstError(f"No row could be scored. The first is {summary.first_error}")
    return summary


def score_rows(proxy: Predictor, data: Data, out: Path, encoding: str | None) -> ProxySummary:
    require_another_file(data, out)
    summary = ProxySummary(out)
    inputs, total = read_inputs(data, proxy.saved.template, encoding)
    deliver(_work(proxy, lengths=False), inputs, total, dict.fromkeys(proxy.heads, pa.float64()), summary)
    return _require_a_score(summary)


def filter_rows(
    proxy: Predictor, data: Data, out: Path, keep_best: float, by: str, target: str | None, encoding: str | None
) -> ProxySummary:
    """Read the data twice: to score it into a hidden file, and to copy the rows that are kept."""
    require_another_file(data, out)
    template = proxy.saved.template
    name = target or next(iter(proxy.heads))
    if name not in proxy.heads:
        raise unknown("target of this proxy:", name, proxy.heads)
    if not 0 < keep_best <= 1:
        raise SmallfirstError(f"--keep-best is {keep_best:g}. Give a share between 0 and 1, such as 0.8.")
    if by not in ("count", "duration") or (by == "duration" and not template.audio):
        raise SmallfirstError(f"Cannot filter these inputs --by {by}. Choose count, or duration for audio.")
    if is_pipe(out) or is_piped(data):
        raise SmallfirstError("filter ranks all the rows before it writes one, so it takes no pipe. Name files.")
    if out.suffix.lower() in TABLES:
        raise SmallfirstError(f"filter writes JSON Lines, which {out} would not be. Name it .jsonl.")
    data = data if isinstance(data, str | os.PathLike) or hasattr(data, "iloc") else list(data)
    summary = ProxySummary(out, kept=0)
    scores = hidden(out, "scores")
    lock = hidden(out, "lock")
    destination = DestinationFile(out, "file of kept rows").check()
    with only_writer(lock, out):
        write_lines(_work(proxy, lengths=True), *read_inputs(data, template, encoding), scores, summary)
        _require_a_score(summary)
        worst = _worst_kept(_ranks(scores, name, by), keep_best)
        with destination.replacing() as file:
            rows = read_rows(data, template.columns, template.text_column(), encoding)
            for row, rank in zip(rows, _ranks(scores, name, by), strict=True):
                if rank and worst and rank[:2] <= worst:
                    fields = dict(row.fields)
                    if audio := template.audio_path(row, folder_of(data)):
                        # Paths are relative to their manifest, which is now the output.
                        column = next(key for key in fields if key.strip().casefold() == "audio")
                        fields[column] = os.path.relpath(audio, out.resolve().parent)
                    file.write(json.dumps(plain(fields)).encode() + b"\n")
                    summary.kept = summary.written + 1
        for leftover in (scores, scores.with_name(f"{scores.name}.journal")):
            leftover.unlink()
    return summary


def _ranks(scores: Path, target: str, by: str) -> Iterator[tuple[float, int, float] | None]:
    """Each row's badness, number and size. None where it failed."""
    with scores.open("rb") as file:
        for number, line in enumerate(map(json.loads, file)):
            size = line.get("length") if by == "duration" else 1
            yield None if "error" in line else (-TARGETS[target].good * line[target], number, size)


def _worst_kept(ranks: Iterator[tuple[float, int, float] | None], share: float) -> tuple[float, int] | None:
    """A row is kept if its middle lies within the share."""
    table = TempDatabase("ranks (badness REAL, number INTEGER, size REAL)")
    table.execute("INSERT INTO ranks VALUES (?, ?, ?)", filter(None, ranks), many=True)
    room = share * table.execute("SELECT total(size) FROM ranks").fetchone()[0]
    worst = None
    for badness, number, size in table.execute("SELECT * FROM ranks ORDER BY badness, number"):
        if size / 2 >= room:
            break
        room -= size
        worst = (badness, number)
    return worst
