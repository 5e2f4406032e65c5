"""What a promise about the mean can hide."""

from smallfirst.cascade.summary import Measured
from smallfirst.cascade.target import Target
from smallfirst.core.progress import log

MUCH_RECALL = 0.15
FEW_ROWS = 5  # that a label must lose, or it may be chance


def warn_of_labels(expected: Measured, target: Target) -> None:
    labels = expected.labels or {}
    guarded = {floor.label for floor in target.floors}
    losing = [
        name
        for name, figures in labels.items()
        if figures.lost >= MUCH_RECALL and figures.lost * figures.rows >= FEW_ROWS and name not in guarded
    ]
    if losing:
        name = max(losing, key=lambda name: labels[name].lost)
        others = f", and {len(losing) - 1} more labels lose much" if len(losing) > 1 else ""
        log.warning(
            f"The recall of {name!r} falls from {labels[name].large_recall:.2f} to {labels[name].recall:.2f}{others}. "
            f"If that matters, promise it: --min-recall '{name}={0.9 * labels[name].large_recall:.2f}'."
        )
    if len(labels) > 1 and target.confidence and not target.floors:
        commonest = max(labels, key=lambda name: labels[name].rows)
        share = labels[commonest].rows / expected.rows
        if share >= target.factor * expected.large_quality - target.allowance:
            log.warning(
                f"Always answering {commonest!r} would keep this promise too, since {share:.0%} of the rows have that "
                "label. Add --min-recall for the labels that you want found."
            )
