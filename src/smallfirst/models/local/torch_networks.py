"""Encoder-decoder and decoder-only models behind one stepping interface."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Prefill:
    """One input's work so far, without padding, so that it can go on in another batch."""

    ids: list[int]
    states: Tensor  # the encoder's output, or the first layer's where there is no encoder
    keys_and_values: tuple[Tensor, Tensor] | None = None  # the first layer's, where there is no encoder
    in_tuple: bool = False  # whether this architecture's layers return a tuple


class _Enough(Exception):
    """Ends a forward pass after its first layer."""


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


class Batch(ABC):
    """Rows that are decoded together. `hidden` holds the last layer's states from the latest call."""

    hidden: Tensor
    prompted: Tensor  # the tokens that the decoder started from

    def __init__(self, model: Any, inputs: Sequence[list[int]], padding_side: str) -> None:
        self.model = model
        self.decoder = model.get_decoder()
        self.inputs = inputs
        self.padding_side = padding_side
        self.ids = self.pad([torch.tensor(ids) for ids in inputs]).to(model.device)
        self.mask = self.pad([torch.ones(len(ids), dtype=torch.long) for ids in inputs]).to(model.device)
        self.cache: Any = None

    @abstractmethod
    def begin(self) -> tuple[list[Prefill], Tensor, Tensor | None]:
        """Run as far as the first decoder layer. Gives the work, that layer's state, and the encoder's mean."""

    @abstractmethod
    def open(self, begun: Sequence[Prefill] | None) -> Tensor:
        """Logits for the first output token, shaped [rows, 1, vocabulary]."""

    @abstractmethod
    def advance(self, tokens: Tensor) -> Tensor:
        """Logits for what follows each of `tokens`."""

    @abstractmethod
    def beam_search(self, limit: int, constraints: Any) -> Tensor:
        """The new tokens of each winning beam. Call it after `open`."""

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows only. A row may be named several times."""
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def pad(self, rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_side=self.padding_side)

    def _forward(self, **arguments: Any) -> Tensor:
        def remember(_module: Any, _arguments: Any, result: Any) -> None:
            self.hidden = _first(result)

        with self.decoder.register_forward_hook(remember):
            result = self.model(**arguments, attention_mask=self.mask, cache=self.cache, use_cache=True)
        self.cache = result.cache
        return result.logits  # type: ignore[no-any-return]

    @property
    def first_layer(self) -> torch.nn.Module:
        lists = (module for module in self.decoder.modules() if isinstance(module, torch.nn.ModuleList))
        return next(lists)[0]

    @contextmanager
    def _until_first_layer(self) -> Iterator[list[Any]]:
        caught: list[Any] = []

        def stop(_module: Any, _arguments: Any, result: Any) -> None:
            caught.append(result)
            raise _Enough

        with self.first_layer.register_forward_hook(stop), suppress(_Enough):
            yield caught


class EncoderDecoderBatch(Batch):
    encoded: Tensor

    def __init__(self, model: Any, inputs: Sequence[list[int]], forced: Sequence[int] = ()) -> None:
        super().__init__(model, inputs, "right")
        self.forced = forced

    def begin(self) -> tuple[list[Prefill], Tensor, Tensor | None]:
        with self._until_first_layer() as caught:
            self.open(None)
        begun = [
            Prefill(ids, states[: len(ids)].clone()) for ids, states in zip(self.inputs, self.encoded, strict=True)
        ]
        return begun, _first(caught[0])[:, -1], torch.stack([row.states.float().mean(0) for row in begun])

    def encode(self) -> Tensor:
        return self.model.get_encoder()(input_ids=self.ids, attention_mask=self.mask)[0]  # type: ignore[no-any-return]

    def prompt(self) -> Tensor:
        """The tokens that the decoder starts from."""
        tokens = [self.model.generation_config.decoder_start_token_id, *self.forced]
        return torch.tensor([tokens] * len(self.ids), device=self.ids.device)

    def open(self, begun: Sequence[Prefill] | None) -> Tensor:
        self.encoded = self.encode() if begun is None else self.pad([row.states for row in begun])
        self.prompted = self.prompt()
        logits = self.advance(self.prompted)[:, -1:]
        self.hidden = self.hidden[:, -1:]
        # Every later step would otherwise copy the input's keys and values into this layout.
        for layer in self.cache.cross_attention_cache.layers:
            layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()
        return logits

    def advance(self, tokens: Tensor) -> Tensor:
        return self._forward(encoder_outputs=(self.encoded,), decoder_input_ids=tokens)

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        self.encoded = self.encoded[rows]

    def beam_search(self, limit: int, constraints: Any) -> Tensor:
        # Whisper's own `generate` adds suppression and fallbacks, which would not be the model's distribution.
        found: Tensor = transformers.GenerationMixin.generate(
            self.model,
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(last_hidden_state=self.encoded),
            attention_mask=self.mask,
            decoder_input_ids=self.prompted,
            max_new_tokens=limit,
            logits_processor=constraints,
        )
        return found[:, self.prompted.shape[1] :]


class DecoderOnlyBatch(Batch):
    def __init__(self, model: Any, inputs: Sequence[list[int]]) -> None:
        super().__init__(model, inputs, "left")
        self.accepted = inspect.signature(model.forward).parameters
        self.prompted = self.ids
        layers = transformers.DynamicCache(config=model.config).layers
        plain = (transformers.cache_utils.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer)
        # A hybrid model's recurrent and convolutional states cannot be cut into rows, so its start is run again.
        self._resumes = all(type(layer) in plain for layer in layers)
        self._attends = not layers or any(isinstance(layer, plain) for layer in layers)

    def begin(self) -> tuple[list[Prefill], Tensor, Tensor | None]:
        if not self._resumes:
            with self._until_first_layer() as caught:
                self._read(self.ids, last_only=True)
            last = _first(caught[0])[:, -1]
            return [Prefill(ids, state) for ids, state in zip(self.inputs, last, strict=True)], last, None
        self.cache = transformers.DynamicCache()  # with no config it keeps every position, as resuming needs
        with self._until_first_layer() as caught:
            self._read(self.ids, last_only=True)
        layer, states = self.cache.layers[0], _first(caught[0])
        begun = []
        for row, ids in enumerate(self.inputs):
            keys, values = (part[row].transpose(0, 1)[-len(ids) :].clone() for part in (layer.keys, layer.values))
            begun.append(Prefill(ids, states[row, -len(ids) :].clone(), (keys, values), isinstance(caught[0], tuple)))
        return begun, states[:, -1], None

    def open(self, begun: Sequence[Prefill] | None) -> Tensor:
        if begun is None or not begun[0].keys_and_values:
            logits = self._read(self.ids, last_only=True)
        else:
            self.cache = transformers.DynamicCache(config=self.model.config)
            overrides = vars(self.first_layer)
            overrides["forward"] = lambda *_, **__: self._recall(begun)
            try:
                logits = self._read(self.ids, last_only=True)
            finally:
                del overrides["forward"]
        self.hidden = self.hidden[:, -1:]
        return logits[:, -1:]

    def _recall(self, begun: Sequence[Prefill]) -> Any:
        """Stand in for the first layer, with what it computed in `begin`."""
        pairs = [row.keys_and_values for row in begun if row.keys_and_values]
        keys, values = (self.pad(list(parts)).transpose(1, 2) for parts in zip(*pairs, strict=True))
        self.cache.update(keys, values, 0)
        states = self.pad([row.states for row in begun])
        return (states, None) if begun[0].in_tuple else states

    def advance(self, tokens: Tensor) -> Tensor:
        # A model without attention takes the mask of its new tokens alone.
        self.mask = torch.cat([self.mask] * self._attends + [torch.ones_like(tokens)], dim=1)
        return self._read(tokens, last_only=False)

    def _read(self, tokens: Tensor, last_only: bool) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": int(last_only)}
        return self._forward(
            input_ids=tokens, **{name: value for name, value in optional.items() if name in self.accepted}
        )

    def beam_search(self, limit: int, constraints: Any) -> Tensor:
        found: Tensor = self.model.generate(input_ids=self.ids, attention_mask=self.mask, max_new_tokens=limit)
        return found[:, self.ids.shape[1] :]
