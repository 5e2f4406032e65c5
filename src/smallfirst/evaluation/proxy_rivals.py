"""What a proxy and its rivals say about a set of inputs: held-out rows, or foreign ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.example import Example
from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.core.progress import progress
from smallfirst.metrics.metric_registry import make_metric, runs_unasked
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware
from smallfirst.models.model_config import ModelSpec
from smallfirst.models.teacher_forcing import teacher_force
from smallfirst.proxies import proxy_targets
from smallfirst.proxies.predictor import Predictor
from smallfirst.recording.manifest import RecordedModel, Scoring

LENGTH = "input length"
RIVALS = {
    "confidence": "model's confidence",
    "entropy": "model's entropy",
    "mutual-information": "ensemble's mutual information",
}


@dataclass(frozen=True)
class ProxyScores:
    """A higher score says that the model will do well. NaN is unknown."""

    scores: dict[str, Floats]
    seconds: dict[str, float | None]  # for each example
    predicted: proxy_targets.Values
    truth: proxy_targets.Values


def proxy_label(target: str) -> str:
    return f"proxy: {target}"


def observe(
    proxy: Predictor,
    model: RecordedModel,
    examples: Sequence[Example],
    outputs: Outputs | None,
    truth: proxy_targets.Values,
) -> ProxyScores:
    """The rivals read the decoded output, as they would have to live, and so are charged for the decoding."""
    proxy.predict(examples[:4])  # the first call pays for setting up
    predictions = proxy.predict(examples)
    scores = {proxy_label(name): proxy_targets.TARGETS[name].good * found for name, found in predictions.values.items()}
    seconds: dict[str, float | None] = dict.fromkeys(scores, predictions.seconds / len(examples))
    own = proxy_targets.decoded(outputs) if outputs else {}
    decoding = float(outputs.numbers("seconds").mean()) if outputs else np.nan
    extra = dict.fromkeys(own, 0.0)
    if (
        outputs
        and (members := _members(model, proxy.hardware))
        and (len(members) > 1 or np.isnan(own["entropy"]).all())
    ):
        found, elapsed = _force(members, examples, outputs.values("text"), proxy.hardware)
        for name in ("entropy", "mutual-information"):
            if name not in own or np.isnan(own[name]).all():
                own[name], extra[name] = found[name], elapsed
    for name, values in own.items():
        if not np.isnan(values).all():
            scores[RIVALS[name]] = proxy_targets.TARGETS[name].good * values
            seconds[RIVALS[name]] = None if np.isnan(decoding) else decoding + extra[name]
    scores[LENGTH], seconds[LENGTH] = -predictions.lengths, 0.0
    along_output = not model.forcing or model.forcing.along == "output"
    return ProxyScores(scores, seconds, predictions.values, (own if along_output else {}) | truth)


def observe_foreign(
    proxy: Predictor, model: RecordedModel, scoring: Scoring, examples: Sequence[Example]
) -> ProxyScores:
    """Decode inputs that no recording holds, where the model is at hand."""
    if not model.signature:
        return observe(proxy, model, examples, None, {})
    made: dict[int, Output] = {}
    with (
        engine_registry.loaded(model.signature, proxy.hardware) as engine,
        progress(model.name, len(examples)) as advance,
    ):
        for batch in engine.generate(examples):
            made.update(batch)
            advance(len(batch))
    outputs = Outputs.of([made[position] for position in range(len(examples))])
    truth: proxy_targets.Values = {}
    if model.forcing and model.forcing.along == "reference" and set(proxy.heads) & set(proxy_targets.UNCERTAINTIES):
        answers = [example.references[0] if example.references else None for example in examples]
        truth |= _force(model.forcing.members, examples, answers, proxy.hardware)[0] if any(answers) else {}
    # A recording may name a metric, but only the user can ask for their own code to run.
    if (
        scoring.metric
        and runs_unasked(scoring.metric)
        and not scoring.agreement_with
        and all(one.references for one in examples)
    ):
        metric, references = (
            make_metric(scoring.metric, scoring.labels, answer_type=scoring.answer_type),
            [one.references for one in examples],
        )
        values = metric.score([text or "" for text in outputs.values("text")], references)
        weights = np.array([weight or 1 for weight in metric.weights(references)])
        truth |= proxy_targets.scored(scoring.metric, metric.quality(values), np.array(values), weights)
    return observe(proxy, model, examples, outputs, truth)


def _members(model: RecordedModel, hardware: Hardware) -> Sequence[Signature]:
    if model.forcing:
        return model.forcing.members
    if not model.signature or model.signature.engine != "ct2":
        return ()
    spec = ModelSpec(model=model.signature.model, revision=model.signature.revision)
    return [engine_registry.sign_for_forcing(spec, model.signature, hardware)]


def _force(
    members: Sequence[Signature], examples: Sequence[Example], answers: Sequence[str | None], hardware: Hardware
) -> tuple[proxy_targets.Values, float]:
    """Uncertainties along `answers`, and the mean seconds that they took."""
    rows = [row for row, answer in enumerate(answers) if answer is not None]
    found = np.full((len(examples), 4), np.nan)
    with progress("Teacher forcing", len(rows)) as advance:
        for batch in teacher_force(
            members, [examples[row] for row in rows], [answers[row] or "" for row in rows], hardware
        ):
            for position, one in batch:
                found[rows[position]] = one.confidence, one.entropy, one.mutual_information, one.seconds
            advance(len(batch))
    return dict(zip(proxy_targets.UNCERTAINTIES, found.T, strict=False)), float(np.nansum(found[:, 3])) / len(examples)
