"""Giving a recording's outputs their qualities."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from smallfirst.core.progress import log, progress
from smallfirst.metrics.base import Metric, References
from smallfirst.metrics.choice import Choice
from smallfirst.metrics.registry import is_custom, make_metric, pick_metric
from smallfirst.recording.manifest import Model, Scoring
from smallfirst.recording.tables import SCHEMAS
from smallfirst.recording.writer import Writer

CHUNK = 2048
OFF_LABEL_SHARE = 0.1


def score_recording(
    writer: Writer, metric: str | None, labels: Sequence[str] = (), device: str | None = None, imported: bool = False
) -> None:
    """Score what is not yet scored. Another metric or reference model starts afresh, but imported qualities stay."""
    examples = writer.table("examples", ["key", "case", "references"])
    references, agreement_with = _references(writer, examples)
    known = [several for several in references if several]
    if not known:
        return
    picked = metric is None
    if metric is None:
        metric, reason = pick_metric(known)
        if metric != writer.manifest.scoring.metric:
            log.info(f"Scoring with the metric {metric}, because {reason}. Choose another with --metric.")
    if metric == "choice":
        # Another model's free text is no list of labels, so it is used only where there is no other.
        labels = labels if labels and agreement_with else [*labels, *(one for several in known for one in several)]
    scoring = Scoring(
        metric=metric,
        picked=picked,
        labels=tuple(sorted(set(labels))) if metric == "choice" else (),
        agreement_with=agreement_with,
    )
    if scoring != writer.manifest.scoring or is_custom(metric):  # a user's function may have been edited
        writer.update(scoring=scoring, tables=writer.manifest.tables if imported else writer.without_qualities())
        if agreement_with:
            log.info(f"There are no references, so results measure agreement with {agreement_with}, not quality.")
    scorer = make_metric(metric, scoring.labels, device)
    for model in writer.manifest.models:
        _score_model(writer, model, examples, references, scorer)


def _references(writer: Writer, examples: pa.Table) -> tuple[list[References], str | None]:
    given = examples["references"].to_pylist()
    if any(given):
        return given, None
    last = writer.manifest.models[-1]
    return [() if text is None else (text,) for text in writer.outputs(last, examples).values("text")], last.name


def _score_model(
    writer: Writer, model: Model, examples: pa.Table, references: list[References], metric: Metric
) -> None:
    texts = writer.outputs(model, examples).values("text")
    unscored = np.flatnonzero(writer.qualities(model, examples)["case"].is_null().to_numpy())
    rows = [row for row in unscored.tolist() if texts[row] is not None and references[row]]
    if not rows:
        return
    with progress(f"Scoring {model.name}", len(rows), quiet=True) as advance:
        for start in range(0, len(rows), CHUNK):
            chunk = rows[start : start + CHUNK]
            values = metric.score([texts[row] for row in chunk], [references[row] for row in chunk])
            weights = metric.weights([references[row] for row in chunk])
            columns = [examples["case"].take(chunk), metric.quality(values), values, weights]
            writer.append(model.quality, pa.table(columns, schema=SCHEMAS["quality"]))
            advance(len(chunk))
    writer.merge(model.quality)
    if isinstance(metric, Choice):
        off = [texts[row] for row in rows if metric.label(texts[row]) is None]
        if len(off) > OFF_LABEL_SHARE * len(rows):
            log.warning(
                f"{len(off) / len(rows):.0%} of the outputs of {model.name} match no label, such as {off[0]!r:.60}, "
                "and count as wrong. List the labels in the prompt, or score them directly with --choices."
            )
