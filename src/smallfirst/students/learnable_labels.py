"""Which answers repeat often enough to be learned."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from smallfirst.core.arrays import Ints
from smallfirst.core.errors import SmallfirstError

MIN_ROWS = 20
MIN_REPEATS = 3
MAX_LABELS = 2000
MIN_LEARNABLE_SHARE = 0.2  # of the rows; a student could answer no more than that
MAX_UNIQUE_SHARE = 0.5


class NothingToLearn(SmallfirstError):
    """No student can be trained on these rows."""


class OpenText(NothingToLearn):
    """The answers do not repeat, so more rows would not help."""


def learnable_labels(answers: Sequence[str]) -> tuple[str, ...]:
    """The answers that a student can give, commonest first."""
    counts = Counter(answers)
    labels = tuple(label for label, count in counts.most_common(MAX_LABELS) if count >= MIN_REPEATS)
    rows = len(answers)
    if rows < MIN_ROWS:
        raise NothingToLearn(f"A student needs at least {MIN_ROWS} rows to learn from, and has {rows}. Record more.")
    if sum(counts[label] for label in labels) >= MIN_LEARNABLE_SHARE * rows:
        return labels
    unique = sum(count == 1 for count in counts.values())
    if unique > MAX_UNIQUE_SHARE * rows:
        raise OpenText(
            f"The answers are open text: {unique:,} of {rows:,} occur only once, and a student can only give an "
            "answer that it has seen several times. Add a small language model with `smallfirst record RECORDING "
            "-m MODEL`, or ask the large model for a label alone."
        )
    raise NothingToLearn(
        f"{rows:,} rows are too few for a student to learn {len(counts):,} different answers. Record more rows, or "
        "ask for fewer kinds of answer."
    )


def label_classes(answers: Sequence[str], labels: Sequence[str]) -> Ints:
    """Each answer's place in `labels`. All rare answers share the next, so a student learns where to expect them."""
    places = {label: place for place, label in enumerate(labels)}
    return np.array([places.get(answer, len(labels)) for answer in answers], dtype=np.int64)
