"""From requests to answers, for the library, `run`, and the gateway's long audio."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from smallfirst.cascade.answer_cache import CACHE
from smallfirst.cascade.result import Answer, joined
from smallfirst.cascade.runtime.runner import CascadeRun, Runner
from smallfirst.core.audio_spans import Span
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.request import Request
from smallfirst.data.audio_segments import segments_of


async def answers(runner: Runner, requests: Sequence[Request]) -> list[Answer]:
    """Equal requests are answered once, and the first of them bears the cost."""
    keys = [request.key for request in requests]
    distinct = dict(zip(keys, requests, strict=True))
    answering = CascadeRun(runner, list(distinct.values()))
    await answering.run()
    if len(distinct) == len(keys):
        return answers_of(answering)
    by_key = dict(zip(distinct, answers_of(answering), strict=True))
    repeated = []
    for key in keys:
        repeated.append(by_key[key])
        by_key[key] = replace(by_key[key], cost=0.0)
    return repeated


def answers_of(answering: CascadeRun) -> list[Answer]:
    decisions = answering.decisions
    figures = (decisions.score, decisions.probability(answering.runner.stages))
    scores, probabilities = (np.where(np.isnan(row), None, row).tolist() for row in figures)  # type: ignore[call-overload]
    made = []
    for row, (stage, cost) in enumerate(zip(decisions.stage.tolist(), decisions.cost.tolist(), strict=True)):
        model = decisions.models[stage]
        output = answering.answer_of(model, row)
        made.append(
            Answer(
                text=output.text or "",
                model=CACHE if output.from_cache else model,
                deferred=stage > 0,
                score=scores[row],
                cost=cost,
                error=output.error,
                tool_calls=output.tool_calls,
                probability=probabilities[row],
                cues=output.cues and [cue | {"model": model} for cue in output.cues],
            )
        )
    return made


async def answers_by_segment(runner: Runner, requests: Sequence[Request]) -> list[Answer]:
    """Each segment defers alone."""
    files = [await asyncio.to_thread(_cut, request) for request in requests]
    segments = [segment for spans, _, _ in files for _, segment in spans]
    parts = iter(await answers(runner, segments) if segments else ())
    models = [*(stage.model for stage in runner.stages), runner.large]
    whole = []
    for spans, seconds, error in files:
        cost = seconds if runner.unit == "seconds" else 0.0
        answer = joined([span for span, _ in spans], list(islice(parts, len(spans))), models, cost)
        whole.append(replace(answer, error=error) if error else answer)
    return whole


def _cut(request: Request) -> tuple[list[tuple[Span, Request]], float, str | None]:
    """The segments, the seconds that finding them took, and any error."""
    began = time.perf_counter()
    try:
        segments = segments_of(request)
    except SmallfirstError as error:
        return [], 0.0, str(error)
    for _, segment in segments:
        _ = segment.input_hash  # which reads the file
    return segments, time.perf_counter() - began, None
