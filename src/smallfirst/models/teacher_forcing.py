"""Teacher forcing: how uncertain a model, or an ensemble, is along a given answer."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Signature
from smallfirst.core.request import Request
from smallfirst.models import engine_registry
from smallfirst.models.batching import by_tokens
from smallfirst.models.engine import Hardware
from smallfirst.models.local import torch_decoding
from smallfirst.models.local.transformers_engine import TransformersEngine

WINDOW = {"text": 512, "audio": 8}
BATCH_TOKENS = 1024
MAX_ROWS = 32


@dataclass(frozen=True)
class Uncertainty:
    """Means over the answer's tokens. The first two are the first model's alone."""

    confidence: float  # log-prob
    entropy: float
    mutual_information: float | None
    seconds: float


def teacher_force(
    members: Sequence[Signature], requests: Sequence[Request], answers: Sequence[str], hardware: Hardware
) -> Iterator[list[tuple[int, Uncertainty]]]:
    """Yield batches as they finish. A request that the models cannot take is left out.

    Mutual information compares whole distributions, so the members are in memory together.
    """
    with ExitStack() as stack:
        loaded = [stack.enter_context(engine_registry.loaded(member, hardware)) for member in members]
        engines = [engine for engine in loaded if isinstance(engine, TransformersEngine)]
        speech = any(request.audio for request in requests[:1])
        window = WINDOW["audio" if speech else "text"]
        for first in range(0, len(requests), window):
            rows = [
                engine.forcing(requests[first : first + window], answers[first : first + window]) for engine in engines
            ]
            shared = [position for position in rows[0] if all(position in theirs for theirs in rows)]
            for member, theirs in zip(members, rows, strict=True):
                if any(theirs[position][1] != rows[0][position][1] for position in shared):
                    raise SmallfirstError(
                        f"{member.model} does not share the vocabulary of {members[0].model}. "
                        "Choose another --ensemble."
                    )
            lengths = {at: (0 if speech else len(rows[0][at][0])) + len(rows[0][at][1]) for at in shared}
            for batch in by_tokens(lengths, BATCH_TOKENS, hardware.batch_size or MAX_ROWS):
                began = time.perf_counter()
                inputs = [[theirs[position][0] for position in batch] for theirs in rows]
                means = _means(engines, inputs, [rows[0][position][1] for position in batch]).tolist()
                seconds = (time.perf_counter() - began) / len(batch)
                yield [
                    (
                        first + position,
                        Uncertainty(own, entropy, max(mutual, 0.0) if len(engines) > 1 else None, seconds),
                    )
                    for position, (own, entropy, mutual) in zip(batch, means, strict=True)
                ]


@torch.inference_mode()
def _means(engines: list[TransformersEngine], inputs: list[list[object]], answers: list[list[int]]) -> Tensor:
    batches = [engine.batch(own) for engine, own in zip(engines, inputs, strict=True)]
    tokens, real = torch_decoding.padded(answers, batches[0].ids.device)
    totals = torch.zeros(len(answers), 3, device=tokens.device)
    for steps in zip(*(torch_decoding.along(batch, batch.open(None), tokens) for batch in batches), strict=True):
        span = steps[0][0]
        rows = real[:, span].nonzero()[:, 0]
        # Models of one family can differ in how far they pad the vocabulary.
        size = min(logits.shape[-1] for _, logits in steps)
        logprobs = [logits[real[:, span]][:, :size].float().log_softmax(-1).clamp_(min=-80) for _, logits in steps]
        chosen = logprobs[0].gather(1, tokens[:, span][real[:, span]][:, None])[:, 0]
        probabilities = [one.exp() for one in logprobs]
        entropies = [-torch.linalg.vecdot(*pair) for pair in zip(probabilities, logprobs, strict=True)]
        mixed = torch.stack(probabilities).mean(0)
        mutual = -torch.linalg.vecdot(mixed, mixed.log()) - torch.stack(entropies).mean(0)
        totals.index_add_(0, rows, torch.stack([chosen, entropies[0], mutual], dim=1))
    return totals / real.sum(1, keepdim=True)
