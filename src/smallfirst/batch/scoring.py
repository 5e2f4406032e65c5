"""Giving a recording's outputs their qualities."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.outputs import Outputs
from smallfirst.core.progress import log, progress
from smallfirst.core.spending import Spending
from smallfirst.engines.spec import Config
from smallfirst.metrics.base import Metric, References
from smallfirst.metrics.choice import Choice
from smallfirst.metrics.registry import is_custom, make_metric, pick_metric
from smallfirst.metrics.structured import Calls, answer_of, measure
from smallfirst.recording.manifest import Model, Scoring
from smallfirst.recording.tables import SCHEMAS, aligned
from smallfirst.recording.writer import Writer

CHUNK = 2048
OFF_LABEL_SHARE = 0.1


@dataclass(frozen=True)
class Means:
    """What a metric may need."""

    labels: Sequence[str] = ()
    device: str | None = None
    config: Config | None = None
    spending: Spending | None = None


def score_recording(writer: Writer, metric: str | None, means: Means, imported: bool = False) -> None:
    """Score what is not yet scored. Another metric or reference model starts afresh, but imported qualities stay."""
    examples = writer.table("examples", ["id", "key", "case", "references"])
    references, agreement_with = _references(writer, examples)
    labels = means.labels
    known = [several for several in references if several]
    if not known:
        return
    picked = metric is None
    if metric is None:
        metric, reason = pick_metric([one for one in known if not isinstance(one[0], Calls)] or known)
        if metric == "choice" and writer.manifest.traffic is not None:
            metric = "exact"  # the next request may bring a new label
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
    scorer = make_metric(metric, scoring.labels, means.device, means.config, means.spending)
    for model in writer.manifest.models:
        _score_model(writer, model, examples, references, scorer)


def _references(writer: Writer, examples: pa.Table) -> tuple[list[References], str | None]:
    given = examples["references"].to_pylist()
    if any(given):
        return given, None
    last = writer.manifest.models[-1]
    return [() if text is None else (text,) for text in _answers(writer, last, examples)], last.name


def _answers(writer: Writer, model: Model, examples: pa.Table) -> list[str | None]:
    outputs = Outputs(aligned(writer.table(model.outputs, ["key", "text", "tool_calls"]), "key", examples["key"]))
    pairs = zip(outputs.values("text"), outputs.values("tool_calls"), strict=True)
    return [answer_of(Output(text, tool_calls=json.loads(calls))) if calls else text for text, calls in pairs]


def qualities(
    metric: Metric, cases: Any, inputs: Sequence[Example] | None, texts: Sequence[str], references: Sequence[References]
) -> pa.Table:
    """Rows of a quality table. One that could not be scored is left out."""
    values = measure(metric, inputs, texts, references)
    table = pa.table([cases, metric.quality(values), values, metric.weights(references)], schema=SCHEMAS["quality"])
    return table.filter(~np.isnan(values))


def _score_model(
    writer: Writer, model: Model, examples: pa.Table, references: list[References], metric: Metric
) -> None:
    texts = _answers(writer, model, examples)
    unscored = np.flatnonzero(writer.qualities(model, examples)["case"].is_null().to_numpy())
    rows = [row for row in unscored.tolist() if texts[row] is not None and references[row]]
    if not rows:
        return
    with progress(f"Scoring {model.name}", len(rows), quiet=True) as advance:
        for start in range(0, len(rows), CHUNK):
            chunk = rows[start : start + CHUNK]
            inputs = writer.examples(examples["id"].take(chunk)) if metric.reads_inputs else None
            own, theirs = [texts[row] or "" for row in chunk], [references[row] for row in chunk]
            writer.append(model.quality, qualities(metric, examples["case"].take(chunk), inputs, own, theirs))
            advance(len(chunk))
    writer.merge(model.quality)
    if isinstance(metric, Choice):
        off = [texts[row] for row in rows if metric.label(texts[row] or "") is None]
        if len(off) > OFF_LABEL_SHARE * len(rows):
            log.warning(
                f"{len(off) / len(rows):.0%} of the outputs of {model.name} match no label, such as {off[0]!r:.60}, "
                "and count as wrong. List the labels in the prompt, or score them directly with --choices."
            )
