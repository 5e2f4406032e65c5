"""Giving a recording's outputs their qualities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.arrow_columns import values_of
from smallfirst.core.example import Example
from smallfirst.core.progress import log, progress
from smallfirst.core.spending import Spending
from smallfirst.core.thinking import without_thinking
from smallfirst.metrics.choice import Choice
from smallfirst.metrics.metric import Metric, References
from smallfirst.metrics.metric_registry import default_metric, is_custom, make_metric, metric_for_fields
from smallfirst.metrics.rescoring import PICKED_FROM, answer_type_of
from smallfirst.metrics.structured import measure
from smallfirst.models.engine_registry import CLASSIFIER
from smallfirst.models.model_config import Config
from smallfirst.models.person import is_person
from smallfirst.models.python_functions import PYTHON
from smallfirst.recording.aligned_tables import AlignedTable
from smallfirst.recording.manifest import SCORING_VERSION, RecordedModel, Scoring
from smallfirst.recording.parquet_parts import SCHEMAS, examples_of
from smallfirst.recording.writer import RecordingWriter
from smallfirst.task.answer_fields import FieldRules
from smallfirst.task.answer_types import SAME, measure_against, stored_answer

CHUNK = 4096
OFF_LABEL_SHARE = 0.1


@dataclass(frozen=True)
class MetricContext:
    """What a metric may need."""

    labels: Sequence[str] = ()
    device: str | None = None
    config: Config | None = None
    spending: Spending | None = None
    fields: FieldRules = field(default_factory=dict)
    checks_fields: bool = True  # a gateway's rules may be for another task, or for a field that is yet to come
    metrics: dict[str, Metric] | None = None  # keeps a judge between calls, so that it is tried only once


class _Answers:
    """What a metric scores of a model's output, for each example in turn."""

    def __init__(self, writer: RecordingWriter, model: RecordedModel) -> None:
        self._writer = writer
        # Equal inputs share one output, and may still have different references, which stand for a person's answers.
        self._outputs = (
            None if is_person(model.signature) else AlignedTable(writer, model.outputs, ["key", "text", "tool_calls"])
        )

    def __iter__(self) -> Iterator[str | None]:
        if self._outputs:
            return starmap(stored_answer, self._outputs.rows("text", "tool_calls"))
        return (next(iter(several), None) for several in _own_references(self._writer))


def _own_references(writer: RecordingWriter) -> Iterator[list[str]]:
    for table in writer.chunks("examples", ["references"]):
        yield from (several or [] for several in values_of(table["references"]))


class _References:
    """The examples' own, or else the last model's answers."""

    def __init__(self, writer: RecordingWriter) -> None:
        self.writer = writer
        last = writer.manifest.models[-1]
        given = any(len(pc.list_flatten(table["references"])) for table in writer.chunks("examples", ["references"]))
        self.agreement_with = None if given else last.name
        self.answers = None if given else _Answers(writer, last)

    def __iter__(self) -> Iterator[References]:
        if self.answers:
            return (() if text is None else (text,) for text in self.answers)
        return ([*map(without_thinking, several)] for several in _own_references(self.writer))

    def known(self) -> Iterator[References]:
        return filter(None, self)


def score_recording(writer: RecordingWriter, metric: str | None, means: MetricContext, imported: bool = False) -> None:
    """Score what is not yet scored. Another metric or reference model starts afresh, but imported qualities stay."""
    references, picked, labels = _References(writer), metric is None, set(means.labels)
    agreement_with = references.agreement_with
    if not (known := list(islice(references.known(), PICKED_FROM))):
        return
    before = writer.manifest.scoring
    # Qualities by a metric that would no longer be picked cannot stand beside new ones.
    imported = imported and not (before.picked and before.is_outdated)
    kept_rules = before.answer_type.fields if before.answer_type and metric in (None, before.metric) else {}
    rules = {**kept_rules, **means.fields}
    metric = metric_for_fields(metric, rules)
    imported = imported and rules == kept_rules
    if metric is None:
        metric, reason = default_metric(known, agreement_with)
        if metric != before.metric:
            log.info(f"Scoring with the metric {metric}, because {reason}. Choose another with --metric.")
    # Another model's free text is no list of labels, so it is used only where there is no other.
    if metric == "choice" and not (labels and agreement_with):
        labels.update(one for several in references.known() for one in several)
    answer_type = answer_type_of(writer, known) if metric == SAME or rules else None
    if answer_type and rules:
        answer_type = answer_type.with_fields(rules, [one[0] for one in known] if means.checks_fields else None)
    scoring = Scoring(
        metric=metric,
        picked=picked,
        labels=tuple(sorted(labels)) if metric == "choice" else (),
        agreement_with=agreement_with,
        answer_type=answer_type,
        version=before.version if imported and before.metric else SCORING_VERSION,  # the old qualities stay
    )
    if before.is_outdated and not imported:
        log.info("Scoring every output again, since the metrics have been corrected.")
    if scoring != writer.manifest.scoring or is_custom(metric):  # a user's function may have been edited
        writer.update(scoring=scoring, tables=writer.manifest.tables if imported else writer.without_qualities())
        if agreement_with:
            measured = measure_against(metric, agreement_with)
            log.info(f"There are no references, so results measure {measured}, not quality.")
    scorer = (means.metrics or {}).get(metric)
    scorer = scorer or make_metric(
        metric, scoring.labels, means.device, means.config, means.spending, scoring.answer_type
    )
    if means.metrics is not None and scorer.reads_inputs:
        means.metrics[metric] = scorer
    for model in writer.manifest.models:
        _score_model(writer, model, references, scorer)


def qualities(
    metric: Metric, cases: Any, inputs: Sequence[Example] | None, texts: Sequence[str], references: Sequence[References]
) -> pa.Table:
    """Rows of a quality table. One that could not be scored is left out."""
    values = measure(metric, inputs, texts, references)
    table = pa.table([cases, metric.quality(values), values, metric.weights(references)], schema=SCHEMAS["quality"])
    return table.filter(~np.isnan(values))


def _score_model(writer: RecordingWriter, model: RecordedModel, references: _References, metric: Metric) -> None:
    answers = (model.name == references.agreement_with and references.answers) or _Answers(writer, model)
    by_example = zip(answers, references, AlignedTable(writer, model.quality, ["case"]).rows("case"), strict=True)
    columns = None if metric.reads_inputs else ["case"]
    total, off, first_off, credited = 0, 0, None, False
    with progress(f"Scoring {model.name}", writer.rows("examples"), quiet=True) as advance:
        for table in writer.chunks("examples", columns, CHUNK):
            wanted = [
                (row, text, theirs)
                for row, (text, theirs, (done,)) in enumerate(islice(by_example, len(table)))
                if text is not None and theirs and not done
            ]
            if wanted:
                rows, texts, several = zip(*wanted, strict=True)
                chosen = table.take(list(rows))
                inputs = list(examples_of(chosen)) if metric.reads_inputs else None
                scores = qualities(metric, chosen["case"], inputs, texts, several)
                writer.append(model.quality, scores)
                credited |= bool(scores["quality"].to_numpy().any())
                unnamed = [text for text in texts if metric.label(text) is None] if isinstance(metric, Choice) else []
                total, off = total + len(rows), off + len(unnamed)
                first_off = next(iter(unnamed), None) if first_off is None else first_off
            advance(len(table))
    writer.merge(model.quality)
    unmatched = off > OFF_LABEL_SHARE * total or (total and not credited)
    if unmatched and model.signature and model.signature.engine in (CLASSIFIER, PYTHON):
        own = texts[0] if first_off is None else first_off
        log.warning(
            f"{model.name} gives labels such as {own!r:.60}, which match no reference, such as {several[0][0]!r:.60}. "
            f'Map them in a models.toml and record anew: [models."{model.name}"] labels = {{ "{own:.60}" = ... }}'
        )
    elif off > OFF_LABEL_SHARE * total:
        log.warning(
            f"{off / total:.0%} of the outputs of {model.name} match no label, such as {first_off!r:.60}, "
            "and count as wrong. List the labels in the prompt, score them directly with --choices, or write the "
            "references as the model does."
        )
