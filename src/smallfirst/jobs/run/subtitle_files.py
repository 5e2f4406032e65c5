"""A run's lines as a file of subtitles for each input."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.core.destination_file import DestinationFile
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import only_writer
from smallfirst.core.hashing import digest
from smallfirst.data.audio import SUFFIXES
from smallfirst.jobs.run.output_formats import hidden, read_lines
from smallfirst.jobs.run.resumable_output import Input, JobSummary, LineJob, write_lines
from smallfirst.protocols.subtitle_formats import WRITERS

LONGEST_NAME = 60  # characters, of up to four bytes each


@dataclass(frozen=True)
class Subtitles:
    out: Path
    lone_file: bool

    @classmethod
    def at(cls, out: Path, fitted: FittedCascade, lone_file: bool) -> "Subtitles":
        timed = all(stage.signature and stage.signature.decoding.timestamps for stage in fitted.stages)
        if not timed and not fitted.template.segment:
            raise SmallfirstError("Subtitles need times. Record with --timestamps or --segment, and fit again.")
        if lone_file:
            DestinationFile(out, "subtitles").check()
        elif out.with_suffix("").is_file():
            raise SmallfirstError(f"The subtitles would go into a folder {out.with_suffix('')}. Choose another -o.")
        return cls(out, lone_file)

    def deliver(self, work: LineJob, inputs: Iterator[Input], total: int | None, tally: JobSummary) -> None:
        lines = hidden(self.out, "jsonl")
        tally.path = self.out if self.lone_file else self.out.with_suffix("")
        with only_writer(hidden(self.out, "lock"), self.out):
            write_lines(work, inputs, total, lines, tally)
            taken = Counter(_name(line["id"]).casefold() for line in read_lines(lines))
            for line in read_lines(lines):
                if "error" not in line:
                    name = _name(line["id"])
                    name += f"-{digest(line['id'])[:8]}" if taken[name.casefold()] > 1 else ""
                    path = self.out if self.lone_file else tally.path / f"{name}{self.out.suffix}"
                    with DestinationFile(path, "subtitles").check().replacing() as file:
                        file.write(WRITERS[self.out.suffix.lower()](line.get("cues") or ()).encode(errors="replace"))


def _name(id: str) -> str:
    """The audio's own name, where players look for it. No id leads out of the folder."""
    path = PurePosixPath(id.replace("\\", "/"))
    parts = (path.with_suffix("") if path.suffix.lower() in SUFFIXES else path).parts
    safe = (re.sub(r'[\x00-\x1f/<>:"|?*]', "_", part).strip(". ")[:LONGEST_NAME] for part in parts)
    return "/".join(filter(None, safe)) or "_"
