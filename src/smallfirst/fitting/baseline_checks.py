"""Whether the last model's recorded answers can stand for what it does."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from smallfirst.cascade.fit_summary import Repeatability
from smallfirst.cascade.target import Target
from smallfirst.core.decoding_settings import LABEL_TOKENS
from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.progress import log
from smallfirst.recording.replay import Replay
from smallfirst.task.answer_types import label_key, labels_in, stored_answer

MAX_CUT_OFF = 0.05
SHORT_ANSWER_TOKENS = 24  # the limit of the tasks that ask for a phrase, where a longer reply is mostly a loop
MAX_FAILED = 0.10
MAX_SELF_DISAGREEMENT = 0.02
MIN_CREDITED = 0.01  # the share of rows with any quality
REPEATS_FROM = 20_000  # rows
MIN_REPEATED = 30
ROUNDING = 1e-3  # of a metric that compares embeddings


def require_real_baseline(replay: Replay, target: Target) -> None:
    """A limit on cost promises nothing, so it only gets a warning."""
    cut_off = _cut_off(replay, SHORT_ANSWER_TOKENS)
    problems = cut_off, _failed(replay), _disagrees_with_itself(replay), _never_right(replay)
    for problem in filter(None, problems):
        if target.confidence:
            raise SmallfirstError(f"Nothing can be promised. {problem}")
        log.warning(problem)
    if not cut_off and (doubt := _cut_off(replay, LABEL_TOKENS)):
        log.warning(doubt)


def _cut_off(replay: Replay, harmless_limit: int) -> str | None:
    outputs = replay.outputs[-1]
    stopped = outputs.equals("finish_reason", "length")
    if stopped.mean() <= MAX_CUT_OFF:
        return None
    limits = replay.limits(-1)
    asked_for = np.isfinite(limits) & (limits == replay.asked_limits)
    # An imported output may not say its limit. It reached it, so its length tells, in tokens or at most in characters.
    lengths = outputs.numbers("output_tokens")
    lengths = np.where(np.isnan(lengths), [len(text or "") for text in outputs.values("text")], lengths)
    unwanted = stopped & ~asked_for & (np.where(np.isfinite(limits), limits, lengths) > harmless_limit)
    if unwanted.mean() <= MAX_CUT_OFF:
        return None
    known = limits[unwanted & np.isfinite(limits)]
    limit = f"the limit of {known.max():.0f} tokens" if len(known) else "a limit on tokens"
    return (
        f"{replay.models[-1].name} was cut off by {limit} on {unwanted.mean():.0%} of the rows, so those are not "
        "its whole answers. Record to a new folder with a higher --max-new-tokens."
    )


def _failed(replay: Replay) -> str | None:
    share = replay.left_out.failed / (replay.left_out.failed + len(replay))
    if share <= MAX_FAILED:
        return None
    return (
        f"{replay.models[-1].name} failed on {share:.0%} of the rows, and the others may be the easy ones. "
        "Mend the cause, such as a short timeout, and record those rows again: repeating the record command does that."
    )


def _disagrees_with_itself(replay: Replay) -> str | None:
    share = np.mean(replay.quality[-1] < 1 - ROUNDING)
    if not replay.measures_agreement_with_last or share <= MAX_SELF_DISAGREEMENT:
        return None
    metric = replay.manifest.scoring.metric
    return (
        f"Under the metric{f' {metric}' if metric else ''}, {replay.models[-1].name} does not agree with itself on "
        f"{share:.0%} of the rows, so agreement with it means little. Choose a --metric that suits its answers."
    )


def _never_right(replay: Replay) -> str | None:
    share = np.mean(replay.quality[-1] > 0)
    if share >= MIN_CREDITED or replay.measures_agreement_with_last:
        return None
    answer = next(filter(None, replay.outputs[-1].values("text")), None)
    return (
        f"{replay.models[-1].name} scores 0 on {1 - share:.0%} of the rows, so any model would keep its quality. "
        + (f"It gives answers such as {answer!r:.60}. " if answer else "")
        + "Write the references as it answers, name the labels in the prompt, or choose another --metric."
    )


def require_given(replay: Replay, answers: Sequence[str]) -> None:
    """A misspelt name in --always-defer would forbid nothing."""
    outputs = replay.outputs[-1]
    given = set(map(stored_answer, outputs.values("text"), outputs.values("tool_calls"))) if answers else set()
    known = Counter(label for answer in given if answer for label in labels_in(answer) if len(label) < 60)
    offered = " ".join(set(filter(None, replay.constraints or ()))) if answers else ""
    for answer in answers:
        if label_key(answer) not in known and json.dumps(answer) not in offered:
            raise unknown("label or tool in --always-defer:", answer, [label for label, _ in known.most_common(100)])


def repeatability(replay: Replay) -> Repeatability | None:
    """From the last model's samples, or else from requests that came twice and were answered each time."""
    answer_type = replay.manifest.scoring.answer_type
    if not answer_type or not replay.measures_agreement_with_last or answer_type.kind == "text":
        return None
    replay = replay.take(np.arange(len(replay)) < REPEATS_FROM)
    outputs = replay.outputs[-1]
    answers = map(stored_answer, outputs.values("text"), outputs.values("tool_calls"))
    by_input = defaultdict[float, dict[str, list[str]]](dict)
    for tie, key, answer, samples in zip(
        replay.ties.tolist(), replay.examples["key"].to_pylist(), answers, outputs.values("samples"), strict=True
    ):
        by_input[tie][key] = [answer, *(samples or ())] if answer else []
    given = ([answer for own in calls.values() for answer in own] for calls in by_input.values())
    same = [np.mean([answer_type.same(own[0], other) for other in own[1:5]]) for own in given if len(own) > 1]
    return Repeatability(rows=len(same), agreement=float(np.mean(same))) if len(same) >= MIN_REPEATED else None


def hint_at_order(replay: Replay) -> None:
    """The last model is the baseline. One that costs more and is no worse was probably meant to be."""
    costs = replay.cost.mean(axis=1)
    dearest = int(costs.argmax())
    outdone = replay.credit[dearest].mean() < replay.credit[-1].mean() and not replay.measures_agreement_with_last
    if costs[dearest] <= costs[-1] or (outdone and len(replay.models) > 2):
        return
    names = [replay.models[index].name for index in np.argsort(costs, kind="stable")]
    cure = " ".join(f"-m {name}" for name in names)
    if replay.measures_agreement_with_last:
        cure += ", in `record` or in the imported file, since agreement is measured there"
    log.warning(
        f"The models may be in the wrong order: {replay.models[dearest].name} costs "
        f"{costs[dearest] / costs[-1]:.3g} times as much as {replay.models[-1].name}, which is last and so sets the "
        f"quality to keep. Name the cheapest first: {cure}."
    )
