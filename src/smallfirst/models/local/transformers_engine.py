"""Loading, batching and timing for the transformers engine."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.models.batching import by_tokens, share_seconds
from smallfirst.models.checkpoints import Checkpoint, fetch
from smallfirst.models.engine import Engine, Finished, Hardware, Needs, Start, Unsupported
from smallfirst.models.local import torch_decoding as decoding
from smallfirst.models.local.devices import fast_at_bfloat16, torch_device
from smallfirst.models.local.generation_config import local_signature
from smallfirst.models.local.out_of_memory import BatchLimit
from smallfirst.models.local.tokenization import Ends, Vocabulary
from smallfirst.models.local.torch_networks import Batch, DecoderOnlyBatch, EncoderDecoderBatch, Prefill
from smallfirst.models.local.torch_weights import PRECISIONS, load_weights
from smallfirst.models.model_config import ModelSpec

START_TOKENS = {"cpu": 1024, "cuda": 16384, "mps": 8192}  # a CPU reads fastest while the activations fit in cache
BATCH_TOKENS = {"cpu": 4096, "cuda": 16384, "mps": 8192}
MAX_ROWS = {"cpu": 64, "cuda": 256, "mps": 128}


def nearest_precision(precision: str, hardware: Hardware) -> str:
    """For int8, which this engine lacks, that is bfloat16 where the machine is fast at it."""
    if precision in PRECISIONS:
        return precision
    return "bfloat16" if fast_at_bfloat16(torch_device(hardware.device).type) else "float32"


def load_model(kind: Any, checkpoint: Checkpoint, signature: Signature, hardware: Hardware, end_ids: list[int]) -> Any:
    model, missing = load_weights(kind, checkpoint, hardware.device, signature.precision)
    if missing or not (model.config.is_encoder_decoder or getattr(model.config, "is_decoder", True)):
        raise SmallfirstError(f"{signature.model} is not a whole text-generating model. Name another with -m.")
    # A checkpoint's own settings could switch on sampling or penalties.
    own = model.generation_config
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=own.bos_token_id if own.decoder_start_token_id is None else own.decoder_start_token_id,
        eos_token_id=end_ids or None,
        pad_token_id=next(iter(end_ids), 0),
        num_beams=signature.decoding.beams,
    )
    return model


class TransformersEngine(Engine):
    gives_embeddings = True
    lacks = ("tool_calls",)

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        device = torch_device(hardware.device).type
        halved = device == "cuda" and fast_at_bfloat16(device)
        precision = spec.precision or ("bfloat16" if halved else "float32")
        if precision not in PRECISIONS:
            raise Unsupported(f"transformers has no precision {precision!r}. It has {', '.join(PRECISIONS)}.")
        return local_signature(fetch(spec.model, spec.revision), spec, "transformers", precision, decoding)

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        checkpoint = fetch(signature.model, signature.revision)
        self.vocabulary = Vocabulary(checkpoint, signature)
        self.decoding, self.end_ids = signature.decoding, self.vocabulary.end_ids
        two_sided = self.vocabulary.encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if two_sided else transformers.AutoModelForCausalLM
        self.model = load_model(kind, checkpoint, signature, hardware, self.end_ids)
        self.device, self.room = self.model.device.type, BatchLimit()
        self.limit = self.vocabulary.limit
        copies = len(self.vocabulary.choices) or self.decoding.beams
        self.max_rows = hardware.batch_size or max(1, MAX_ROWS[self.device] // copies)

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        inputs, refused, encoding_seconds = self.vocabulary.timed_encode(requests)
        if refused:
            yield refused

        def run(batch: list[int]) -> Finished:
            rows = {position: inputs[position] for position in batch}
            if needs.embeddings:
                starts = self._start(rows, encoding_seconds)
                outputs = self._finish([starts[position] for position in batch])
            else:
                ids = list(rows.values())
                outputs = self._decode(ids, None, self.vocabulary.watching(needs.watch, batch, ids))
                share_seconds(outputs, encoding_seconds * len(batch))
            return list(zip(batch, outputs, strict=True))

        for batch in self._batches(inputs, BATCH_TOKENS):
            yield from self.room.run(run, batch)

    def start(self, requests: Sequence[Request]) -> list[Start]:
        began = time.perf_counter()
        inputs, refused = self.vocabulary.encode(requests)
        seconds = (time.perf_counter() - began) / max(len(inputs), 1)
        starts = {position: Start(output) for position, output in refused}
        for batch in self._batches(inputs, BATCH_TOKENS):
            for some in self.room.run(lambda rows: self._start({at: inputs[at] for at in rows}, seconds), batch):
                starts |= some
        return [starts[position] for position in range(len(requests))]

    def finish(self, starts: Sequence[Start]) -> Iterator[Finished]:
        yield [(position, start.output) for position, start in enumerate(starts) if start.state is None]
        inputs = {position: start.state.ids for position, start in enumerate(starts) if start.state is not None}

        def run(batch: list[int]) -> Finished:
            return list(zip(batch, self._finish([starts[position] for position in batch]), strict=True))

        for batch in self._batches(inputs, BATCH_TOKENS):
            yield from self.room.run(run, batch)

    def _batches(self, inputs: dict[int, list[int]], budget: dict[str, int]) -> list[list[int]]:
        return by_tokens({position: len(ids) for position, ids in inputs.items()}, budget[self.device], self.max_rows)

    def batch(self, inputs: list[Any]) -> Batch:
        if self.vocabulary.encoder_decoder:
            return EncoderDecoderBatch(self.model, inputs, self.vocabulary.forced)
        return DecoderOnlyBatch(self.model, inputs)

    def constraints(self, prompt_tokens: int) -> Any:
        """What may not be written next, as transformers' own processors of logits."""
        needed = self.vocabulary.generation
        processors = transformers.LogitsProcessorList()
        if needed.no_repeat_ngram:
            processors.append(transformers.NoRepeatNGramLogitsProcessor(needed.no_repeat_ngram))
        if needed.min_new_tokens:
            least = prompt_tokens + needed.min_new_tokens
            processors.append(transformers.MinLengthLogitsProcessor(least, self.end_ids, self.model.device))
        if needed.suppressed:
            processors.append(transformers.SuppressTokensLogitsProcessor(needed.suppressed, self.model.device))
        return processors

    @torch.inference_mode()
    def _start(self, inputs: dict[int, list[int]], encoding_seconds: float) -> dict[int, Start]:
        starts: dict[int, Start] = {}
        for batch in self._batches(inputs, START_TOKENS):
            began = time.perf_counter()
            begun, first, encoder = self.batch([inputs[position] for position in batch]).begin()
            outputs = [
                Output(
                    input_tokens=len(row.ids),
                    output_tokens=0,
                    first_embedding=vector(first[index]),
                    encoder_embedding=None if encoder is None else vector(encoder[index]),
                )
                for index, row in enumerate(begun)
            ]
            share_seconds(outputs, time.perf_counter() - began + encoding_seconds * len(batch))
            starts |= {
                position: Start(output, row) for position, output, row in zip(batch, outputs, begun, strict=True)
            }
        return starts

    def _finish(self, starts: list[Start]) -> list[Output]:
        begun: list[Prefill] = [start.state for start in starts]
        ids = [row.ids for row in begun]
        outputs = self._decode(ids, begun, self.vocabulary.watching(None, range(len(ids)), ids))
        return [start.continued(output) for output, start in zip(outputs, starts, strict=True)]

    @torch.inference_mode()
    def _decode(self, inputs: list[list[int]], begun: list[Prefill] | None, ends: Ends | None = None) -> list[Output]:
        began = time.perf_counter()
        outputs = [
            self.vocabulary.output(len(ids), row.ids, row.logprobs, **row.signals(embedding=bool(begun)))
            for ids, row in zip(inputs, self._search(self.batch(inputs), begun, ends), strict=True)
        ]
        share_seconds(outputs, time.perf_counter() - began)
        return outputs

    def _search(self, batch: Batch, begun: list[Prefill] | None, ends: Ends | None = None) -> list[decoding.Decoded]:
        logits = batch.open(begun)
        if self.decoding.choices:
            return decoding.best_choice(batch, logits, self.vocabulary.choices)
        constraints = self.constraints(batch.prompted.shape[1])
        if self.decoding.beams > 1:
            # The search's own scores are processed and shuffled among beams, so the winner is scored afresh.
            winners = batch.beam_search(self.limit, constraints).tolist()
            return decoding.forced(batch, logits, [self._until_end(ids) for ids in winners])
        return decoding.greedy(batch, logits, self.limit, self.end_ids, ends, constraints)

    def _until_end(self, ids: list[int]) -> list[int]:
        return ids[: next((at + 1 for at, token in enumerate(ids) if token in self.end_ids), len(ids))]

    def forcing(self, requests: Sequence[Request], answers: Sequence[str]) -> dict[int, tuple[Any, list[int]]]:
        """By position, what `batch` takes and the answer's tokens, for the requests that fit the model."""
        words = self.vocabulary
        pairs = {at: (ids, words.answer_ids(answers[at])) for at, ids in words.encode(requests)[0].items()}
        size = max if words.encoder_decoder else sum
        return {at: pair for at, pair in pairs.items() if pair[1] and size(map(len, pair)) <= words.positions}


def vector(values: torch.Tensor) -> Any:
    return values.float().cpu().numpy().copy()
