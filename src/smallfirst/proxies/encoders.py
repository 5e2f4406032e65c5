"""Frozen encoders: a state for each token of a text, or for each 20 ms of speech."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import gelu

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.request import Request
from smallfirst.data import audio
from smallfirst.engines.base import Hardware
from smallfirst.engines.batching import by_tokens
from smallfirst.engines.checkpoint import Checkpoint, loading
from smallfirst.engines.memory import Room
from smallfirst.engines.speech import is_whisper
from smallfirst.engines.transformers.weights import load_weights

WINDOW_TOKENS = 512
MAX_WINDOWS = 64
BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
MIN_SAMPLES = 1600  # the spectrogram needs some frames

Encoded = tuple[int, Tensor | str]  # a position, and its states or why it has none


class Encoder(ABC):
    @abstractmethod
    def encode(self, examples: Sequence[Request]) -> Iterator[Encoded]:
        """States shaped [length, width], in any order."""


def has_encoder(checkpoint: Checkpoint) -> bool:
    with loading(checkpoint):
        return bool(transformers.AutoConfig.from_pretrained(checkpoint.folder).is_encoder_decoder)


def load_encoder(checkpoint: Checkpoint, precision: str, hardware: Hardware, shots: str = "") -> Encoder:
    if is_whisper(checkpoint):
        return SpeechEncoder(checkpoint, precision, hardware)
    return TextEncoder(checkpoint, precision, hardware, shots)


class TextEncoder(Encoder):
    """A text longer than the encoder takes is read in windows, and never cut."""

    def __init__(self, checkpoint: Checkpoint, precision: str, hardware: Hardware, shots: str) -> None:
        with loading(checkpoint):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
        model, missing = load_weights(transformers.AutoModel, checkpoint, hardware.device, precision)
        if missing:
            raise SmallfirstError(f"{checkpoint.model} is not a whole encoder. Name another with --encoder.")
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.device, self.shots = model.device, shots
        self.window = min(WINDOW_TOKENS, self.tokenizer.model_max_length)
        self.max_rows, self.room = hardware.batch_size or 256, Room()

    @torch.inference_mode()
    def encode(self, examples: Sequence[Request]) -> Iterator[Encoded]:
        # The shots are the same for every input, so they tell nothing.
        texts = [example.as_text().removeprefix(self.shots) for example in examples]
        found = self.tokenizer(texts, truncation=True, max_length=self.window, return_overflowing_tokens=True)
        ids, owners = found["input_ids"], found["overflow_to_sample_mapping"]
        windows = np.bincount(owners, minlength=len(examples))
        refused = {at: "This proxy reads text, and the input is audio." for at, one in enumerate(examples) if one.audio}
        for at in np.flatnonzero(windows > MAX_WINDOWS).tolist():
            refused[at] = f"A proxy reads at most {MAX_WINDOWS * self.window:,} tokens. Shorten the input."
        refused |= {
            at: "The input has no tokens. Fill or remove it." for at, own in zip(owners, ids, strict=True) if not own
        }
        yield from refused.items()
        lengths = {row: len(ids[row]) for row, at in enumerate(owners) if at not in refused}
        parts: dict[int, dict[int, Tensor]] = {}

        def run(batch: list[int]) -> Tensor:
            rows = [torch.tensor(ids[row]) for row in batch]
            padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(self.device)
            mask = padded >= 0
            tokens = padded.where(mask, self.tokenizer.pad_token_id or 0)
            states: Tensor = self.model(input_ids=tokens, attention_mask=mask.long())[0]
            return states.float().cpu()

        for batch in by_tokens(lengths, BATCH_TOKENS[self.device.type], self.max_rows):
            for row, own in zip(batch, chain.from_iterable(self.room.run(run, batch)), strict=True):
                at = owners[row]
                parts.setdefault(at, {})[row] = own[: lengths[row]]
                if len(parts[at]) == windows[at]:
                    yield at, torch.cat([part for _, part in sorted(parts.pop(at).items())])


class SpeechEncoder(Encoder):
    """Whisper's encoder on the real frames only. Padded to 30 s, it would cost most of a transcription."""

    def __init__(self, checkpoint: Checkpoint, precision: str, hardware: Hardware) -> None:
        with loading(checkpoint):
            self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        kind = transformers.WhisperForConditionalGeneration
        # Many queries at once is the case that the fused attention is good at.
        self.model = load_weights(kind, checkpoint, hardware.device, precision, attn_implementation="sdpa")[
            0
        ].get_encoder()

    @torch.inference_mode()
    def encode(self, examples: Sequence[Request]) -> Iterator[Encoded]:
        for position, example in enumerate(examples):
            try:
                if not example.audio:
                    raise SmallfirstError("This proxy reads audio, and the input is text.")
                segments = audio.segments(audio.decode(example.audio))
            except SmallfirstError as error:
                yield position, str(error)
            else:
                yield (
                    position,
                    torch.cat([self._states(np.pad(one, (0, max(0, MIN_SAMPLES - len(one))))) for one in segments]),
                )

    def _states(self, samples: Floats) -> Tensor:
        model = self.model
        found = self.extractor(samples, sampling_rate=audio.RATE, padding="longest", return_tensors="pt")
        hidden = gelu(model.conv2(gelu(model.conv1(found.input_features.to(model.device, model.dtype))))).transpose(
            1, 2
        )
        hidden = hidden + model.embed_positions.weight[: hidden.shape[1]]
        for layer in model.layers:
            hidden = layer(hidden, None)
        states: Tensor = model.layer_norm(hidden)[0].float().cpu()
        return states
