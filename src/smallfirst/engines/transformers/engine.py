"""Loading, batching and timing for the transformers engine."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.signature import Decoding, Signature
from smallfirst.engines.base import Engine, Finished, Hardware, Start, Unsupported
from smallfirst.engines.batching import by_tokens, share_seconds
from smallfirst.engines.checkpoint import fetch, loading
from smallfirst.engines.devices import pick_device
from smallfirst.engines.spec import ModelSpec
from smallfirst.engines.transformers import decoding
from smallfirst.engines.transformers.networks import Batch, Begun, DecoderOnlyBatch, EncoderDecoderBatch
from smallfirst.engines.transformers.packing import pack
from smallfirst.engines.vocabulary import Vocabulary

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
START_TOKENS = {"cpu": 1024, "cuda": 16384}  # on a CPU, reading is fastest while the activations fit in cache
BATCH_TOKENS = {"cpu": 4096, "cuda": 16384}
MAX_ROWS = {"cpu": 64, "cuda": 256}


class TransformersEngine(Engine):
    gives_embeddings = True

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        device, _ = pick_device(hardware.device, torch.cuda.device_count())
        halved = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = spec.precision or ("bfloat16" if halved else "float32")
        if precision not in PRECISIONS:
            raise Unsupported(f"transformers has no precision {precision!r}. It has {', '.join(PRECISIONS)}.")
        checkpoint = fetch(spec.model, spec.revision)
        return Signature(
            model=checkpoint.model,
            revision=checkpoint.revision,
            engine="transformers",
            precision=precision,
            decoding=decoding,
            system=spec.system,
        )

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        self.device, index = pick_device(hardware.device, torch.cuda.device_count())
        checkpoint = fetch(signature.model, signature.revision)
        self.decoding = signature.decoding
        self.vocabulary = Vocabulary(checkpoint, signature)
        two_sided = self.vocabulary.encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if two_sided else transformers.AutoModelForCausalLM
        # On a CPU, torch's fused attention is five times slower for one 16-bit query than plain products.
        attention = "eager" if self.device == "cpu" and signature.precision != "float32" else None
        with loading(checkpoint):
            model, found = kind.from_pretrained(
                checkpoint.folder,
                dtype=PRECISIONS[signature.precision],
                attn_implementation=attention,
                output_loading_info=True,
            )
            self.model = model.to(f"cuda:{index}" if self.device == "cuda" else "cpu").eval()
        if found["missing_keys"] or not (two_sided or getattr(model.config, "is_decoder", True)):
            raise SmallfirstError(f"{signature.model} is not a whole text-generating model. Name another with -m.")
        pack(model)
        # A checkpoint's own settings could switch on sampling or penalties.
        own = model.generation_config
        model.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=own.bos_token_id
            if own.decoder_start_token_id is None
            else own.decoder_start_token_id,
            eos_token_id=self.vocabulary.end_ids or None,
            pad_token_id=next(iter(self.vocabulary.end_ids), 0),
            num_beams=self.decoding.beams,
            max_new_tokens=self.decoding.max_new_tokens,
        )
        self.copies = len(self.vocabulary.choices) or self.decoding.beams
        self.max_rows = hardware.batch_size or max(1, MAX_ROWS[self.device] // self.copies)

    def generate(self, examples: Sequence[Example], *, embeddings: bool = False) -> Iterator[Finished]:
        began = time.perf_counter()
        inputs, refused = self.vocabulary.encode(examples)
        encoding_seconds = (time.perf_counter() - began) / max(len(inputs), 1)
        if refused:
            yield refused
        for batch in self._batches(inputs, BATCH_TOKENS):
            rows = {position: inputs[position] for position in batch}
            if embeddings:
                starts = self._start(rows, encoding_seconds)
                outputs = self._finish([starts[position] for position in batch])
            else:
                outputs = self._decode(list(rows.values()), None)
                share_seconds(outputs, encoding_seconds * len(batch))
            yield list(zip(batch, outputs, strict=True))

    def start(self, examples: Sequence[Example]) -> list[Start]:
        began = time.perf_counter()
        inputs, refused = self.vocabulary.encode(examples)
        starts = self._start(inputs, (time.perf_counter() - began) / max(len(inputs), 1))
        starts |= {position: Start(output) for position, output in refused}
        return [starts[position] for position in range(len(examples))]

    def finish(self, starts: Sequence[Start]) -> Iterator[Finished]:
        yield [(position, start.output) for position, start in enumerate(starts) if start.state is None]
        inputs = {position: start.state.ids for position, start in enumerate(starts) if start.state is not None}
        for batch in self._batches(inputs, BATCH_TOKENS):
            yield list(zip(batch, self._finish([starts[position] for position in batch]), strict=True))

    def _batches(self, inputs: dict[int, list[int]], budget: dict[str, int]) -> list[list[int]]:
        return by_tokens({position: len(ids) for position, ids in inputs.items()}, budget[self.device], self.max_rows)

    def _batch(self, inputs: list[list[int]]) -> Batch:
        return (EncoderDecoderBatch if self.vocabulary.encoder_decoder else DecoderOnlyBatch)(self.model, inputs)

    @torch.inference_mode()
    def _start(self, inputs: dict[int, list[int]], encoding_seconds: float) -> dict[int, Start]:
        starts: dict[int, Start] = {}
        for batch in self._batches(inputs, START_TOKENS):
            began = time.perf_counter()
            begun, first, encoder = self._batch([inputs[position] for position in batch]).begin()
            outputs = [
                Output(
                    input_tokens=len(row.ids),
                    first_embedding=_vector(first[index]),
                    encoder_embedding=None if encoder is None else _vector(encoder[index]),
                )
                for index, row in enumerate(begun)
            ]
            share_seconds(outputs, time.perf_counter() - began + encoding_seconds * len(batch))
            starts |= {
                position: Start(output, row) for position, output, row in zip(batch, outputs, begun, strict=True)
            }
        return starts

    def _finish(self, starts: list[Start]) -> list[Output]:
        begun: list[Begun] = [start.state for start in starts]
        outputs = self._decode([row.ids for row in begun], begun)
        for output, start in zip(outputs, starts, strict=True):
            output.first_embedding = start.output.first_embedding
            output.encoder_embedding = start.output.encoder_embedding
            output.start_seconds = start.output.seconds
            output.seconds = (output.seconds or 0.0) + (start.output.seconds or 0.0)
        return outputs

    @torch.inference_mode()
    def _decode(self, inputs: list[list[int]], begun: list[Begun] | None) -> list[Output]:
        began = time.perf_counter()
        batch = self._batch(inputs)
        logits = batch.open(begun)
        if self.vocabulary.choices:
            decoded = decoding.best_choice(batch, logits, self.vocabulary.choices)
        elif self.decoding.beams > 1:
            # The search's own scores are processed and shuffled among beams, so the winner is scored afresh.
            winners = batch.beam_search(self.model.generation_config).tolist()
            decoded = decoding.forced(batch, logits, [self._until_end(ids) for ids in winners])
        else:
            decoded = decoding.greedy(batch, logits, self.decoding.max_new_tokens, self.vocabulary.end_ids)
        outputs = [
            self.vocabulary.output(
                len(ids),
                row.ids,
                row.logprobs,
                runner_up_logprobs=row.runner_up_logprobs,
                entropies=row.entropies,
                decoder_embedding=_vector(row.embedding) if begun else None,
            )
            for ids, row in zip(inputs, decoded, strict=True)
        ]
        share_seconds(outputs, time.perf_counter() - began)
        return outputs

    def _until_end(self, ids: list[int]) -> list[int]:
        return ids[: next((at + 1 for at, token in enumerate(ids) if token in self.vocabulary.end_ids), len(ids))]


def _vector(values: torch.Tensor) -> Any:
    return values.float().cpu().numpy().copy()
