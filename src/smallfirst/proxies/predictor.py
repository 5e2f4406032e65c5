"""An encoder and its heads, ready to predict."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import only_writer, read_json, require_own_folder, write_json
from smallfirst.core.hashing import digest
from smallfirst.core.request import Request
from smallfirst.core.saved_state import Arrays, arrays_name, read_arrays, remove_other_arrays, write_arrays
from smallfirst.models.checkpoints import fetch
from smallfirst.models.engine import Hardware
from smallfirst.models.ray_cluster import spread
from smallfirst.proxies.novelty import Novelty
from smallfirst.proxies.proxy_file import FILE, TUNED, SavedProxy
from smallfirst.proxies.proxy_head import ProxyHead, batched
from smallfirst.proxies.proxy_targets import NOVELTY, TARGETS, Values
from smallfirst.proxies.state_encoders import StateEncoder, load_encoder
from smallfirst.recording.replay import Replay

WINDOW = 1024  # examples that are sorted into batches together
READ_ATTEMPTS = 10


@dataclass(frozen=True)
class ProxyPredictions:
    values: Values
    lengths: Floats  # in the encoder's positions
    errors: dict[int, str]
    seconds: float


class Predictor:
    """`arrays` holds `learned_rows`, any tuned weights, and for each target its head's weights, `slopes`, `offset`
    and `left_out`.
    """

    def __init__(self, saved: SavedProxy, arrays: Arrays, hardware: Hardware) -> None:
        self.saved = saved
        self.arrays = arrays
        self.hardware = hardware
        self._tuned = {key.removeprefix(TUNED): array for key, array in arrays.items() if key.startswith(TUNED)}
        # Heads on the wrong encoder would give numbers that look right.
        if bool(self._tuned) != bool(saved.tuned_layers):
            raise SmallfirstError("The proxy's tuned weights do not match its settings. Restore it, or fit again.")
        self.heads: dict[str, torch.nn.Module] = {
            name: Novelty(saved.width)
            if name == NOVELTY
            else ProxyHead(saved.width, saved.pooling, saved.activation).eval()
            for name in saved.targets
        }
        for name, head in self.heads.items():
            head.load_state_dict({key: torch.tensor(arrays[f"{name}.{key}"]) for key in head.state_dict()})

    @classmethod
    def load(cls, folder: Path, hardware: Hardware) -> "Predictor":
        saved, arrays = _read(folder)
        try:
            return cls(saved, arrays, hardware)
        except (KeyError, RuntimeError):
            raise SmallfirstError(f"{folder / FILE} does not match its weights. Restore it, or fit again.") from None

    def save(self, folder: Path) -> None:
        require_own_folder(folder, FILE, "proxy")
        with only_writer(folder / ".lock", folder):
            name = write_arrays(folder, self.arrays)
            write_json(folder / FILE, self.saved.model_copy(update={"arrays": name}))
            remove_other_arrays(folder, name)

    def __reduce__(self) -> tuple[object, ...]:
        """A worker of a cluster loads its own encoder."""
        return Predictor, (self.saved, self.arrays, self.hardware)

    @cached_property
    def encoder(self) -> StateEncoder:
        saved = self.saved
        return load_encoder(
            fetch(saved.encoder, saved.revision),
            saved.precision,
            self.hardware,
            saved.template.with_shots(""),
            layers=saved.layers,
            tuned=self._tuned,
        )

    def unseen(self, replay: Replay) -> Mask:
        """The rows that share no input or group with one that the proxy learned from."""
        return ~np.isin(replay.groups, replay.groups[np.isin(replay.ties, self.arrays["learned_rows"])])

    def fingerprint(self) -> str:
        # Unused fields stay out, so that a job which began before they existed can be finished.
        unused = {name for name in ("layers", "tuned_layers") if not getattr(self.saved, name)}
        return digest(self.saved.model_dump(mode="json", exclude={"arrays", *unused}), arrays_name(self.arrays))

    def predict(
        self, examples: Sequence[Request], cluster: Hardware | None = None, advance: Callable[[int], None] | None = None
    ) -> ProxyPredictions:
        if (cluster or self.hardware).pool:
            return self._on_cluster(examples, cluster or self.hardware)
        encoder = self.encoder
        began = time.perf_counter()
        values: Values = {name: np.full(len(examples), np.nan) for name in self.heads}
        lengths = np.full(len(examples), np.nan)
        errors = {}

        def encoded() -> Iterator[tuple[int, Tensor]]:
            for first in range(0, len(examples), WINDOW):
                for position, states in encoder.encode(examples[first : first + WINDOW]):
                    if advance:
                        advance(1)
                    if isinstance(states, str):
                        errors[first + position] = states
                    else:
                        lengths[first + position] = len(states)
                        yield first + position, states.mean(0, keepdim=True) if self.saved.pooling == "mean" else states

        stream = encoded()
        while batch := dict(islice(stream, 16)):
            rows = list(batch)
            for name, predicted in self.from_states(batched(list(batch.values()), lengths[rows].tolist())).items():
                values[name][rows] = predicted
        return ProxyPredictions(values, lengths, errors, time.perf_counter() - began)

    def _on_cluster(self, examples: Sequence[Request], hardware: Hardware) -> ProxyPredictions:
        values: Values = {name: np.full(len(examples), np.nan) for name in self.heads}
        lengths = np.full(len(examples), np.nan)
        errors: dict[int, str] = {}
        seconds = 0.0
        for positions, part in spread(partial(_predict_with, self.saved, self.arrays), examples, hardware):
            for name, predicted in part.values.items():
                values[name][positions] = predicted
            lengths[positions] = part.lengths
            seconds += part.seconds
            errors |= {positions[at]: error for at, error in part.errors.items()}
        return ProxyPredictions(values, lengths, errors, seconds)

    @torch.inference_mode()
    def from_states(self, batch: tuple[Tensor, Tensor, Tensor]) -> Values:
        """In each target's own units."""
        values: Values = {}
        for name, head in self.heads.items():
            mapped = self.arrays[f"{name}.slopes"] @ head(*batch).numpy() + self.arrays[f"{name}.offset"]
            values[name] = np.clip(mapped, TARGETS[name].low, TARGETS[name].high)
        return values

    def preferred(self, order: Sequence[str]) -> str:
        """The first of `order` that this proxy predicts, or else its first target."""
        return next((name for name in order if name in self.heads), next(iter(self.heads)))


def _read(folder: Path) -> tuple[SavedProxy, Arrays]:
    """A save between the two reads removes the arrays that the first one named, so both are then read again."""
    attempts = READ_ATTEMPTS
    while True:
        saved = read_json(folder / FILE, SavedProxy, "proxy", "`smallfirst proxy fit`")
        try:
            return saved, read_arrays(folder / saved.arrays)
        except (SmallfirstError, FileNotFoundError):
            attempts -= 1
            if not attempts:
                raise


def _predict_with(
    saved: SavedProxy, arrays: Arrays, hardware: Hardware
) -> Callable[[Sequence[Request]], ProxyPredictions]:
    return Predictor(saved, arrays, hardware).predict
