"""A loop that fine-tunes any torch module. Needs smallfirst[local]."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from smallfirst.core.arrays import Ints
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import progress
from smallfirst.encoders.training_batches import shuffled_batches


@dataclass(frozen=True)
class Schedule:
    epochs: int = 3
    batch_rows: int = 32
    warmup: float = 0.1  # the share of steps over which the rates rise; they then fall to zero
    weight_decay: float = 0.01
    max_gradient_norm: float = 1.0


def fine_tune(
    parts: Sequence[tuple[nn.Module, float]],
    batch_loss: Callable[[Ints], Tensor],
    lengths: Ints,
    schedule: Schedule,
    seed: int,
) -> list[float]:
    """Train each module at its own peak learning rate, and return each epoch's mean loss.

    `batch_loss` gives the mean loss of the rows at some positions, and `lengths` has each row's length. The modules
    are left in evaluation mode, and torch's random state as it was.
    """
    random = np.random.default_rng(seed)
    steps = schedule.epochs * math.ceil(len(lengths) / schedule.batch_rows)
    groups = [([value for value in module.parameters() if value.requires_grad], rate) for module, rate in parts]
    trained = [value for values, _ in groups for value in values]
    optimizer = torch.optim.AdamW(
        [{"params": values, "lr": rate} for values, rate in groups], weight_decay=schedule.weight_decay, fused=True
    )
    warmup = max(schedule.warmup * steps, 1)
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / max(steps - warmup, 1), 1)
    )
    modules = nn.ModuleList(module for module, _ in parts).train()
    losses = []
    with torch.random.fork_rng(), torch.enable_grad(), progress("Tuning the encoder", steps, quiet=True) as advance:
        torch.manual_seed(seed)
        for _ in range(schedule.epochs):
            total = 0.0
            for batch in shuffled_batches(lengths, schedule.batch_rows, random):
                loss = batch_loss(batch)
                total += loss.item() * len(batch)
                if not math.isfinite(total):
                    raise SmallfirstError("Tuning diverged. Try another encoder, or leave out --tune.")
                loss.backward()
                nn.utils.clip_grad_norm_(trained, schedule.max_gradient_norm)
                optimizer.step()
                optimizer.zero_grad()
                rates.step()
                advance(1)
            losses.append(total / len(lengths))
    modules.eval()
    return losses
