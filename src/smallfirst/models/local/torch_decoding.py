"""Decoding that keeps a few numbers for each token, and never a vocabulary row for each step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from smallfirst.models.local.tokenization import Ends
from smallfirst.models.local.torch_networks import Batch

FORCED_POSITIONS = 256  # rows times steps whose logits are held at once
STEPS_AHEAD = 4
DROP_SHARE = 0.25  # dropping rows copies the cache, so it waits until this share has finished


@dataclass(frozen=True)
class Decoded:
    """Token ids, their signals, and the mean of the states that predicted them."""

    ids: list[int]
    logprobs: list[float]
    runner_up_logprobs: list[float]
    entropies: list[float]
    embedding: Tensor

    def signals(self, embedding: bool) -> dict[str, Any]:
        """The fields of an output that only this engine gives."""
        mean = self.embedding.numpy() if embedding else None
        return {"runner_up_logprobs": self.runner_up_logprobs, "entropies": self.entropies, "decoder_embedding": mean}


def _signals(logits: Tensor, tokens: Tensor) -> Tensor:
    """For each token: its log-prob, the best other token's, and the entropy."""
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs.gather(-1, tokens[..., None])[..., 0]
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
    runner_up = logprobs.scatter_(-1, tokens[..., None], -torch.inf).amax(-1).clamp(min=-1e4)
    return torch.stack([chosen, runner_up, entropy], dim=-1)


def _collect(tokens: Tensor, signals: Tensor, lengths: Tensor, summed: Tensor) -> list[Decoded]:
    means = (summed / lengths[:, None]).cpu()
    rows = zip(tokens.tolist(), signals.transpose(1, 2).tolist(), lengths.tolist(), means, strict=True)
    return [Decoded(ids[:n], own[:n], other[:n], entropy[:n], mean) for ids, (own, other, entropy), n, mean in rows]


def greedy(
    batch: Batch, logits: Tensor, max_new_tokens: int, end_ids: list[int], watched: Ends | None, constraints: Any
) -> list[Decoded]:
    size, device = len(logits), logits.device
    ends = torch.tensor(end_ids, dtype=torch.long, device=device)
    rows = torch.arange(size, device=device)
    going = torch.ones(size, dtype=torch.bool, device=device)
    tokens = torch.zeros(size, max_new_tokens, dtype=torch.long, device=device)
    signals = torch.zeros(size, max_new_tokens, 3, device=device)
    lengths = torch.zeros(size, dtype=torch.long, device=device)
    summed = torch.zeros(size, batch.hidden.shape[-1], device=device)
    for step in range(max_new_tokens):
        if constraints:
            written = torch.cat([batch.prompted[rows], tokens[rows, :step]], dim=1)
            logits = constraints(written, logits[:, 0].float())[:, None]
        chosen = logits[:, 0].argmax(-1)
        tokens[rows, step] = chosen
        signals[rows, step] = _signals(logits[:, 0], chosen)
        lengths[rows] += going
        summed[rows] += batch.hidden[:, 0].float() * going[:, None]
        if watched:
            # One copy to the host for the whole step.
            step_values = torch.stack([one.float() for one in (rows, going, chosen, signals[rows, step, 0])], dim=1)
            stops = [
                bool(goes and watched(int(row), int(token), own)) for row, goes, token, own in step_values.tolist()
            ]
            going &= ~torch.tensor(stops, device=device)
        going &= ~torch.isin(chosen, ends)
        # Counting makes the host wait for a GPU, which could be given the next steps meanwhile.
        left = int(going.sum()) if device.type == "cpu" or step % STEPS_AHEAD == 1 else len(rows)
        if not left or step + 1 == max_new_tokens:
            break
        if left <= len(rows) * (1 - DROP_SHARE):
            kept = going.nonzero()[:, 0]
            batch.keep(kept)
            rows, going, chosen = rows[kept], going[kept], chosen[kept]
        logits = batch.advance(chosen[:, None])
    return _collect(tokens, signals, lengths, summed)


def padded(answers: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The answers' tokens, and which of them are real."""
    tokens = pad_sequence([torch.tensor(ids) for ids in answers], batch_first=True, padding_value=-1).to(device)
    return tokens.clamp(min=0), tokens >= 0


def along(batch: Batch, logits: Tensor, tokens: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The logits that predict `tokens`, a span of steps at a time."""
    yield slice(0, 1), logits
    width = max(1, FORCED_POSITIONS // len(tokens))
    for start in range(1, tokens.shape[1], width):
        end = min(start + width, tokens.shape[1])
        yield slice(start, end), batch.advance(tokens[:, start - 1 : end - 1])


def forced(batch: Batch, logits: Tensor, answers: list[list[int]]) -> list[Decoded]:
    """Score given answers, one for each row."""
    tokens, real = padded(answers, logits.device)
    signals, summed = [], torch.zeros_like(batch.hidden[:, 0], dtype=torch.float32)
    for span, predicted in along(batch, logits, tokens):
        signals.append(_signals(predicted, tokens[:, span]))
        summed += (batch.hidden.float() * real[:, span, None]).sum(1)
    return _collect(tokens, torch.cat(signals, dim=1), real.sum(1), summed)


def best_choice(batch: Batch, logits: Tensor, choices: list[list[int]]) -> list[Decoded]:
    """The most probable of `choices` for each row. The input is read once for all of them."""
    size, each = len(logits), len(choices)
    repeated = torch.arange(size, device=logits.device).repeat_interleave(each)
    batch.keep(repeated)
    batch.hidden = batch.hidden[repeated]
    scored = forced(batch, logits[repeated], choices * size)
    return [max(scored[row * each : (row + 1) * each], key=lambda one: sum(one.logprobs)) for row in range(size)]
