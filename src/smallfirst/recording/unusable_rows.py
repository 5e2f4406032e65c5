"""The rows of a recording that a replay cannot use, and so that no figure from it covers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import Stored
from smallfirst.core.formatting import count
from smallfirst.core.output_table import Outputs
from smallfirst.core.progress import log
from smallfirst.data import failed_rows
from smallfirst.recording.manifest import Manifest
from smallfirst.recording.record_order import reached


class LeftOut(Stored):
    """Numbers of rows, by the reason."""

    failed: int = 0  # the last model gave an error
    unanswered: int = 0  # some model has no output
    unscored: int = 0  # there is no reference, or the metric gave no value
    unreadable: int = 0  # `record` or `import` went on without it

    @property
    def total(self) -> int:
        return self.failed + self.unanswered + self.unscored + self.unreadable

    def describe(self, last_model: str) -> str:
        reasons = [
            (self.failed, f"on which {last_model} failed"),
            (self.unanswered, "that not every model has answered"),
            (self.unscored, "without a reference or a score"),
            (self.unreadable, "that could not be read"),
        ]
        return ", and ".join(f"{count(rows, 'row')} {reason}" for rows, reason in reasons if rows)


def count_as_wrong(quality: Floats, outputs: Sequence[Outputs], manifest: Manifest) -> None:
    """An earlier model that failed has answered badly. So has one that the metric could not score, at worst."""
    unscored = 0
    for index, earlier in enumerate(outputs[:-1]):
        quality[index, earlier.has("error")] = 0
        lacking = earlier.has("text") & np.isnan(quality[index]) & ~np.isnan(quality[-1])
        quality[index, lacking] = 0
        unscored += int(lacking.sum())
    if unscored:
        judged = (manifest.scoring.metric or "").startswith("judge:")
        cause = "The judge gave no verdict on" if judged else "There is no score for"
        log.warning(f"{cause} {count(unscored, 'output')}, counted here as wrong.")


def usable_rows(folder: Path, examples: pa.Table, outputs: Sequence[Outputs], quality: Floats) -> tuple[Mask, LeftOut]:
    """The rows with a quality for each model, and a count of the others."""
    answered = reached(examples, np.all([model.has("key") for model in outputs], axis=0))
    usable = answered & ~np.isnan(quality).any(axis=0)
    failed = answered & ~usable & outputs[-1].has("error")
    if not usable.any():
        raise SmallfirstError(
            f"No example in {folder} has a scored output from each of the models. "
            "Repeat the record command to finish them, or name other models with -m."
        )
    if not usable.all():
        log.warning(f"Leaving out {count(int((~usable).sum()), 'example')} that lack an output or a reference.")
    return usable, LeftOut(
        failed=int(failed.sum()),
        unanswered=int((~answered).sum()),
        unscored=int((answered & ~usable & ~failed).sum()),
        unreadable=_unreadable_rows(folder, examples["id"]),
    )


def _unreadable_rows(folder: Path, ids: pa.ChunkedArray) -> int:
    """The rows in the recording's list of errors that never became examples."""
    listed = [line["id"] for line in failed_rows.listed_in(folder)]
    known = set(ids.to_pylist()) if listed else set()
    return sum(id not in known for id in listed)
