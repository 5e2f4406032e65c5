"""Tuning an encoder's last layers. Those below stay frozen and run once, which is what lets a CPU do it."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from smallfirst.core.arrays import Floats, Ints
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import progress
from smallfirst.core.saved_state import Arrays
from smallfirst.encoders.training_loop import Schedule, fine_tune
from smallfirst.models.batching import by_tokens
from smallfirst.proxies.layers import keep_last, not_a_stack, stack_of
from smallfirst.proxies.state_cache import StateCache
from smallfirst.proxies.state_encoders import BATCH_TOKENS, StateEncoder
from smallfirst.stats.deferral_curves import midranks
from smallfirst.stats.ridge import ridge

SCHEDULE = Schedule(epochs=2, batch_rows=16)
# A share of each matrix's own typical weight, since T5's are ten times as large as BERT's or Whisper's.
RELATIVE_RATE = 2e-3


class Tuner:
    """Taps the encoder. Give each row's windows to `keep`, and then call `tune`, which uses the encoder up."""

    def __init__(self, encoder: StateEncoder, layers: int, entering: StateCache) -> None:
        stack = stack_of(encoder.model)
        if layers > len(stack):
            raise SmallfirstError(f"--tune-layers is {layers}, and the encoder has {len(stack)}. Give at most that.")
        self._encoder = encoder
        self._layers = list(stack)[-layers:]
        self._entering = entering
        self._window_lengths: dict[int, list[int]] = {}
        self._tap = encoder.tap(self._layers[0])
        matrices = {module for layer in self._layers for module in layer.modules() if isinstance(module, nn.Linear)}
        # Named now, while the layers still have their places in the whole stack.
        self._matrices = {name: module for name, module in encoder.model.named_modules() if module in matrices}
        if not self._matrices:
            raise not_a_stack(encoder.model)

    def keep(self, row: int, windows: Sequence[Tensor]) -> Tensor:
        """Store what entered the last layers, and give the final states."""
        entering, final = torch.cat(list(windows)).chunk(2, dim=1)
        self._entering.put(row, entering)
        self._window_lengths[row] = [len(window) for window in windows]
        return final

    def tune(self, frozen: StateCache, rows: Ints, signals: Iterable[Floats], seed: int) -> Arrays:
        """Teach the layers every signal at once, and give their weights. A signal has a value or NaN for any row."""
        self._tap.remove()
        keep_last(self._encoder.model, len(self._layers))
        self._require_same_states(frozen, int(rows[0]))
        wanted = np.stack([_standard_ranks(signal[rows]) for signal in signals], axis=1)
        readout = _readout(frozen, rows, wanted).to(self._encoder.model.device)
        ranks = torch.from_numpy(wanted).float()
        log_lengths = torch.from_numpy(np.log(frozen.lengths[rows])).float()
        random = np.random.default_rng(seed)

        def batch_loss(batch: Ints) -> Tensor:
            # One window stands for a long input, so that memory does not grow with it.
            windows = [self._windows(row) for row in rows[batch].tolist()]
            drawn = [several[int(random.integers(len(several)))] for several in windows]
            means = torch.stack([states.mean(0) for states in self._encoder.resume(drawn, self._layers[0])])
            predicted: Tensor = readout(torch.cat([means, log_lengths[batch, None].to(means)], dim=1)).cpu()
            return ((predicted - ranks[batch].nan_to_num()) * ranks[batch].isfinite()).square().mean()

        parts = [
            (matrix.requires_grad_(), RELATIVE_RATE * float(matrix.weight.detach().square().mean().sqrt()))
            for matrix in self._matrices.values()
        ]
        fine_tune(parts, batch_loss, frozen.lengths[rows], SCHEDULE, seed)
        return {
            f"{name}.{key}": weight.detach().cpu().numpy()
            for name, matrix in self._matrices.items()
            for key, weight in matrix.named_parameters()
        }

    def encode_into(self, cache: StateCache) -> None:
        """Every kept row's states, from the layers as they are now."""
        lengths = {row: int(self._entering.lengths[row]) for row in self._window_lengths}
        with progress("Encoding with the tuned layers", len(lengths), quiet=True) as advance:
            for batch in by_tokens(lengths, BATCH_TOKENS[self._encoder.model.device.type], len(lengths)):
                for row, states in zip(batch, self._states(batch), strict=True):
                    cache.put(row, states)
                advance(len(batch))

    def _windows(self, row: int) -> Sequence[Tensor]:
        return torch.split(self._entering.get(row), self._window_lengths[row])

    @torch.no_grad()
    def _states(self, rows: Sequence[int]) -> list[Tensor]:
        windows = [window for row in rows for window in self._windows(row)]
        step = SCHEDULE.batch_rows
        states = [
            resumed.cpu()
            for first in range(0, len(windows), step)
            for resumed in self._encoder.resume(windows[first : first + step], self._layers[0])
        ]
        return list(torch.cat(states).split(self._entering.lengths[list(rows)].tolist()))

    def _require_same_states(self, frozen: StateCache, row: int) -> None:
        """Some architectures pass more than states from layer to layer, and would be tuned on the wrong ones."""
        expected = frozen.get(row).mean(0)
        if not (self._states([row])[0].mean(0) - expected).norm() <= 1e-3 * expected.norm():
            raise not_a_stack(self._encoder.model)


def _standard_ranks(values: Floats) -> Floats:
    """Ranks put the signals on one scale, and keep a few runaway outputs from ruling the loss."""
    known = ~np.isnan(values)
    ranks = np.full(len(values), np.nan)
    if known.any():
        ranks[known] = midranks(values[known])
        ranks = (ranks - ranks[known].mean()) / (ranks[known].std() or 1)
    return ranks


def _readout(frozen: StateCache, rows: Ints, wanted: Floats) -> nn.Linear:
    """A fixed ridge regression from the mean state and log length to each signal.

    A readout that started at random would bend the layers towards noise before it had learned anything.
    """
    centre, scale = (moment.double().numpy() for moment in frozen.moments(rows))
    means = np.stack([frozen.get(row).mean(0).numpy() for row in rows.tolist()])
    features = (np.c_[means, np.log(frozen.lengths[rows])] - centre) / scale
    weights = np.zeros((wanted.shape[1], len(scale)))
    intercepts = np.zeros(wanted.shape[1])
    for index, signal in enumerate(wanted.T):
        if (known := ~np.isnan(signal)).any():
            fitted = ridge(features[known], signal[known])
            weights[index] = fitted.weights / scale
            intercepts[index] = fitted.intercept - weights[index] @ centre
    readout = nn.Linear(len(scale), len(intercepts), device="meta")
    state = {"weight": torch.from_numpy(weights).float(), "bias": torch.from_numpy(intercepts).float()}
    readout.load_state_dict(state, assign=True)
    return readout.requires_grad_(False)
