"""Encoders: a state for each token of a text, or for each 20 ms of speech."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import gelu

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.request import Request
from smallfirst.data import audio
from smallfirst.models.batching import by_tokens
from smallfirst.models.checkpoints import Checkpoint, loading
from smallfirst.models.engine import Hardware
from smallfirst.models.local.out_of_memory import BatchLimit
from smallfirst.models.local.torch_weights import load_tokenizer, load_weights, pack
from smallfirst.models.local.whisper_features import is_whisper
from smallfirst.proxies.layers import keep_first, put_weights

WINDOW_TOKENS = 512
MAX_WINDOWS = 64
BATCH_TOKENS = {"cpu": 1024, "cuda": 16384, "mps": 8192}
MIN_SAMPLES = 1600  # the spectrogram needs some frames


class StateEncoder(ABC):
    """An input too long for the model is read in windows, and never cut."""

    model: Any
    _tapped: Tensor | None = None

    @abstractmethod
    def windows(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Tensor] | str]]:
        """In any order, each position with its windows' states, shaped [length, width], or why it has none."""

    @abstractmethod
    def resume(self, windows: Sequence[Tensor], layer: nn.Module) -> list[Tensor]:
        """The final states, with gradients, from those that enter `layer`, which is the first that the model has."""

    def encode(self, requests: Sequence[Request]) -> Iterator[tuple[int, Tensor | str]]:
        """The same as `windows`, joined."""
        for position, windows in self.windows(requests):
            yield position, windows if isinstance(windows, str) else torch.cat(windows)

    def tap(self, layer: nn.Module) -> torch.utils.hooks.RemovableHandle:
        """Until the handle is removed, states are twice as wide: what entered `layer`, and then the final ones."""
        return layer.register_forward_pre_hook(lambda _, arguments: setattr(self, "_tapped", arguments[0]))

    def _collected(self, states: Tensor) -> Tensor:
        if self._tapped is not None:
            states = torch.cat([self._tapped, states], dim=-1)
            self._tapped = None
        return states.float().cpu()


def has_encoder(checkpoint: Checkpoint) -> bool:
    with loading(checkpoint):
        return bool(transformers.AutoConfig.from_pretrained(checkpoint.folder).is_encoder_decoder)


def load_encoder(
    checkpoint: Checkpoint,
    precision: str,
    hardware: Hardware,
    shots: str = "",
    *,
    layers: int | None = None,
    tuned: Mapping[str, Any] | None = None,
    trainable: bool = False,
) -> StateEncoder:
    """Only its first `layers` run. `tuned` holds weights to use in place of the published ones."""
    speech = is_whisper(checkpoint)
    model = _published(checkpoint, speech, precision, hardware)
    if layers:
        keep_first(model, layers)
    if tuned:
        put_weights(model, tuned)
    if not trainable:
        pack(model)
    return SpeechEncoder(checkpoint, model) if speech else TextEncoder(checkpoint, model, hardware, shots)


def _published(checkpoint: Checkpoint, speech: bool, precision: str, hardware: Hardware) -> Any:
    kind = transformers.WhisperForConditionalGeneration if speech else transformers.AutoModel
    # On a CPU at 16 bits, the fused attention pays only with as many queries as speech has.
    attention = {"attn_implementation": "sdpa"} if speech else {}
    model, missing = load_weights(kind, checkpoint, hardware.device, precision, False, **attention)
    if missing and not speech:
        raise SmallfirstError(f"{checkpoint.model} is not a whole encoder. Name another with --encoder.")
    return (model.get_encoder() if model.config.is_encoder_decoder else model).requires_grad_(False)


class TextEncoder(StateEncoder):
    def __init__(self, checkpoint: Checkpoint, model: Any, hardware: Hardware, shots: str) -> None:
        self.tokenizer = load_tokenizer(checkpoint)
        self.model = model
        self.shots = shots
        self.window = min(WINDOW_TOKENS, self.tokenizer.model_max_length)
        self.max_rows = hardware.batch_size or 256
        self.room = BatchLimit()

    @torch.inference_mode()
    def windows(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Tensor] | str]]:
        # The shots are the same for every input, so they tell nothing.
        texts = [request.as_text().removeprefix(self.shots) for request in requests]
        tokenized = self.tokenizer(texts, truncation=True, max_length=self.window, return_overflowing_tokens=True)
        ids = tokenized["input_ids"]
        owners = tokenized["overflow_to_sample_mapping"]
        counts = np.bincount(owners, minlength=len(requests))
        refused = {
            at: "This proxy reads text, and the input is audio." for at, request in enumerate(requests) if request.audio
        }
        for at in np.flatnonzero(counts > MAX_WINDOWS).tolist():
            refused[at] = f"A proxy reads at most {MAX_WINDOWS * self.window:,} tokens. Shorten the input."
        for at, tokens in zip(owners, ids, strict=True):
            if not tokens:
                refused[at] = "The input has no tokens. Fill or remove it."
        yield from refused.items()
        lengths = {row: len(ids[row]) for row, at in enumerate(owners) if at not in refused}
        finished: dict[int, dict[int, Tensor]] = {}

        def run(batch: list[int]) -> Tensor:
            return self._collected(self._forward([torch.tensor(ids[row]) for row in batch]))

        for batch in by_tokens(lengths, BATCH_TOKENS[self.model.device.type], self.max_rows):
            for row, states in zip(batch, chain.from_iterable(self.room.run(run, batch)), strict=True):
                at = owners[row]
                finished.setdefault(at, {})[row] = states[: lengths[row]]
                if len(finished[at]) == counts[at]:
                    yield at, [window for _, window in sorted(finished.pop(at).items())]

    def resume(self, windows: Sequence[Tensor], layer: nn.Module) -> list[Tensor]:
        entering = nn.utils.rnn.pad_sequence(list(windows), batch_first=True).to(self.model.device)
        # The model still makes its own mask, in its own form. What it makes of the tokens is dropped.
        with layer.register_forward_pre_hook(lambda _, arguments: (entering, *arguments[1:])):
            states = self._forward([torch.zeros(len(window), dtype=torch.long) for window in windows])
        return [padded[: len(window)] for padded, window in zip(states, windows, strict=True)]

    def _forward(self, rows: list[Tensor]) -> Tensor:
        padded = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(self.model.device)
        mask = padded >= 0
        tokens = padded.where(mask, self.tokenizer.pad_token_id or 0)
        states: Tensor = self.model(input_ids=tokens, attention_mask=mask.long())[0]
        return states


class SpeechEncoder(StateEncoder):
    """Whisper's encoder on the real frames only. Padded to 30 s, it would cost most of a transcription."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        with loading(checkpoint):
            self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self.model = model

    @torch.inference_mode()
    def windows(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Tensor] | str]]:
        for position, request in enumerate(requests):
            try:
                if not request.audio:
                    raise SmallfirstError("This proxy reads audio, and the input is text.")
                segments = audio.windows(audio.decode(request.audio))
            except SmallfirstError as error:
                yield position, str(error)
            else:
                yield position, [self._collected(self._forward(self._frames(segment)))[0] for segment in segments]

    def resume(self, windows: Sequence[Tensor], layer: nn.Module) -> list[Tensor]:
        return [self._forward(window[None].to(self.model.device))[0] for window in windows]

    def _frames(self, samples: Floats) -> Tensor:
        model = self.model
        samples = np.pad(samples, (0, max(0, MIN_SAMPLES - len(samples))))
        spectrogram = self.extractor(samples, sampling_rate=audio.RATE, padding="longest", return_tensors="pt")
        hidden = gelu(model.conv1(spectrogram.input_features.to(model.device, model.dtype)))
        hidden = gelu(model.conv2(hidden)).transpose(1, 2)
        frames: Tensor = hidden + model.embed_positions.weight[: hidden.shape[1]]
        return frames

    def _forward(self, hidden: Tensor) -> Tensor:
        for layer in self.model.layers:
            hidden = layer(hidden, None)
        states: Tensor = self.model.layer_norm(hidden)
        return states
