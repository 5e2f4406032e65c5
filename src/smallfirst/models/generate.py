"""Asking any engine as a request says: within its limit, up to its stops, and within a budget."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from smallfirst.core.decoding_settings import changes
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Signature
from smallfirst.core.output import PER_TOKEN, Output
from smallfirst.core.request import Request
from smallfirst.core.spending import Account
from smallfirst.models.batching import share_seconds
from smallfirst.models.engine import Engine, Finished, Needs, Watch

WINDOW = 4096  # requests that are sorted into batches together
# Decoding is greedy, so the settings that only shape sampling change nothing. These would change the answer's kind.
UNHONOURED = ("n", "logit_bias", "echo", "suffix", "grammar", "structured_outputs", "functions", "response_format")

R = TypeVar("R", bound=Request)


def generate(engine: Engine, signature: Signature, requests: Sequence[Request], needs: Needs) -> Iterator[Finished]:
    """`engine.generate`, with each request's settings held, and with seconds where the engine gives none."""
    if engine.honours_settings or not any(request.settings or request.original for request in requests):
        yield from _timed(engine.generate(requests, needs))
        return
    reasons = [_refusal(engine, signature, request) for request in requests]
    yield [(position, Output(error=reason, seconds=0.0)) for position, reason in enumerate(reasons) if reason]
    positions = [position for position, reason in enumerate(reasons) if not reason]
    watching = replace(needs, watch=_ending(requests, positions, needs.watch))
    for finished in _timed(engine.generate([requests[at] for at in positions], watching)) if positions else ():
        yield [(positions[at], cut(output, requests[positions[at]])) for at, output in finished]


def within_budget(
    engine: Engine, account: Account, requests: Iterator[R], needs: Needs
) -> Iterator[list[tuple[R, Output]]]:
    """Outputs as they finish, until the next request might pass the limit. A lost key or an empty account ends it."""
    # Only one try of each request is set aside.
    needs = replace(needs, retries_timeouts=account.spending.limit is None)
    waiting: list[R] = []
    while waiting := waiting + list(islice(requests, (engine.window or WINDOW) - len(waiting))):
        if not (allowed := account.affordable(waiting)):
            return
        asked = waiting[:allowed]
        waiting = waiting[allowed:]
        for finished in generate(engine, account.signature, asked, needs):
            for position, output in finished if account.prices else ():
                account.add(asked[position], output)
            yield [(asked[position], output) for position, output in finished]
            for _, output in finished:
                if output.failure and output.failure.status in (401, 402):
                    raise SmallfirstError(f"{output.error} Then repeat the command: finished work is kept.")


def _timed(batches: Iterator[Finished]) -> Iterator[Finished]:
    began = time.perf_counter()
    for finished in batches:
        share_seconds([output for _, output in finished if output.seconds is None], time.perf_counter() - began)
        yield finished
        began = time.perf_counter()


def _refusal(engine: Engine, signature: Signature, request: Request) -> str | None:
    if request.original and not request.original.carriable:
        return f"A local model has no form of {request.original.uncarriable_part}."
    asked = changes(request.settings)
    # A client expects calls that it can run, and not a text that describes them.
    if request.original and request.tools and "tool_calls" in engine.lacks and asked.get("tool_choice") != "none":
        return "A local model does not call tools."
    language = signature.decoding.language
    refused = [name for name in UNHONOURED if name in asked]
    refused += ["language"] if language and asked.get("language", language) != language else []
    return f"A local model does not take '{refused[0]}'." if refused else None


def _ending(requests: Sequence[Request], positions: Sequence[int], outer: Watch | None) -> Watch:
    def watch(at: int, logprobs: Sequence[float], text: Callable[[], str]) -> bool:
        request = requests[positions[at]]
        if (outer and outer(positions[at], logprobs, text)) or len(logprobs) == request.max_tokens:
            return True
        so_far = text() if request.stops else ""
        return any(stop in so_far for stop in request.stops)

    return watch


def before_stops(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def cut(output: Output, request: Request) -> Output:
    """Hold the request's limit on an output that could not be watched, and drop a stop from the text."""
    limit = request.max_tokens
    if limit and output.tokens and len(output.tokens) > limit:
        kept = {name: values[:limit] for name in PER_TOKEN if (values := getattr(output, name)) is not None}
        output = replace(output, **kept, text="".join(output.tokens[:limit]).strip(), finish_reason="length")
    text = output.text and before_stops(output.text, request.stops)
    return output if text == output.text else replace(output, text=text, finish_reason="stop")
