"""What smallfirst relies on in an engine, as checks that any engine can be put through."""

import math
from collections.abc import Sequence
from dataclasses import replace

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.core.messages import Message
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import PER_TOKEN, ROUNDING, Output
from smallfirst.core.request import Request
from smallfirst.models import engine_registry, generate
from smallfirst.models.engine import Engine, Hardware, Needs
from smallfirst.models.model_config import read_config

PROMPTS = ("What is 2 + 3?", "Translate to German: The house is small.", "Is ice cold? Answer yes or no.")
MAX_NEW_TOKENS = 12
TOLERANCE = 0.05  # of a log-prob, between one batch and another


def check_engine(model: str, prompts: Sequence[str] = PROMPTS, *, config: StrPath | None = None) -> None:
    """Run a model that reads text on some `prompts` that it can answer, and raise an error that lists what is amiss."""
    spec = engine_registry.find_spec(model, read_config(config))
    signature = engine_registry.sign(spec, Decoding(max_new_tokens=MAX_NEW_TOKENS), Hardware())
    problems = []
    if signature != engine_registry.sign(spec, signature.decoding, Hardware()):
        problems.append("it signs one model in two ways")
    with engine_registry.loaded(signature, Hardware()) as engine:
        problems += _problems(engine, signature, [Request(prompt) for prompt in prompts])
    if problems:
        raise SmallfirstError(f"{model} is not a sound engine: {'; '.join(dict.fromkeys(problems))}.")


def _problems(engine: Engine, signature: Signature, requests: list[Request]) -> list[str]:
    def ask(asked: Sequence[Request]) -> list[Output]:
        pairs = [pair for finished in generate.generate(engine, signature, asked, Needs()) for pair in finished]
        if sorted(position for position, _ in pairs) != list(range(len(asked))):
            raise SmallfirstError(f"{signature.model} is not a sound engine: it must give each position one output.")
        return [output for _, output in sorted(pairs, key=lambda pair: pair[0])]

    together = ask(requests)
    problems = [problem for output in together for problem in _of_output(output, engine)]
    if problems:
        return problems
    if not all(map(_alike, together, (ask([request])[0] for request in requests))):
        problems.append("an output depends on what shares its batch, or changes from call to call")
    chats = [Request(messages=(Message("user", request.prompt),)) for request in requests]
    if not signature.completions and not all(map(_alike, together, ask(chats))):
        problems.append("a chat of one message from a user gets another answer than the same text as a prompt")
    short = ask([replace(request, settings={"max_tokens": 1}) for request in requests])
    if any(len(output.logprobs or ()) > 1 for output in short):
        problems.append("it passes a request's max_tokens. Hold it, or give `tokens` so that outputs can be cut")
    try:
        unreadable, *others = ask([Request(audio="no such file.wav"), *requests])
    except Exception as error:
        return [*problems, f"it raises {type(error).__name__} for a request that it cannot take, not an output's error"]
    if not unreadable.error or any(output.error for output in others):
        problems.append("a request that it cannot take must get an error, and leave the others alone")
    return problems


def _of_output(output: Output, engine: Engine) -> list[str]:
    if output.error:
        return [f"it fails on a prompt ({output.error})"]
    lengths = {len(values) for name in PER_TOKEN if (values := getattr(output, name)) is not None}
    amounts = (output.input_tokens, output.output_tokens, output.seconds, output.cost)
    checks = {
        "an output has neither a text nor tool calls": isinstance(output.text, str) or output.tool_calls,
        "its log-probs are not finite, or above 0": all(
            -math.inf < value <= ROUNDING for value in output.logprobs or ()
        ),
        "its tokens, log-probs and other values for each token differ in number": len(lengths) <= 1,
        "it passes the signature's max_new_tokens": max(lengths, default=0) <= MAX_NEW_TOKENS,
        "a count, a time or a cost is negative or not finite": all(0 <= (value or 0) < math.inf for value in amounts),
        "it gives a field that it says it lacks": all(getattr(output, name) is None for name in engine.lacks),
    }
    return [problem for problem, holds in checks.items() if not holds]


def _alike(first: Output, second: Output) -> bool:
    if first.text != second.text or len(first.logprobs or ()) != len(second.logprobs or ()):
        return False
    return all(abs(a - b) <= TOLERANCE for a, b in zip(first.logprobs or (), second.logprobs or (), strict=True))
