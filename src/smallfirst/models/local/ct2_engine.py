"""CTranslate2: the tuned engine."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ctranslate2
import numpy as np

from smallfirst.core.cpu_cores import cores
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.request import Request
from smallfirst.models.batching import SharedClock, evenly, share_seconds, side_by_side
from smallfirst.models.checkpoints import Checkpoint, fetch, loading
from smallfirst.models.engine import Engine, Finished, Hardware, Needs, Unsupported
from smallfirst.models.local.choice_search import ChoiceSearch, Scored, openings_of
from smallfirst.models.local.ct2_conversion import converted
from smallfirst.models.local.devices import has_cublas_12, pick_device
from smallfirst.models.local.generation_config import local_signature, text_files
from smallfirst.models.local.out_of_memory import BatchLimit
from smallfirst.models.local.prefix_cache import PrefixCache
from smallfirst.models.local.tokenization import Ends, Vocabulary
from smallfirst.models.local.whisper_features import is_whisper
from smallfirst.models.model_config import ModelSpec

BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
MAX_ROWS = {"cpu": 64, "cuda": 512}
SHORT_OUTPUT = 16  # tokens
PREFIX_ROOM = 8  # times the tokens of a batch
MAX_REPLICAS = 8  # they share weights, but each needs a batch of its own
KEEP_THEIR_WINDOW = ("mistral", "gemma", "t5gemma")  # the other converters drop it without a word

Tokens = list[str]


def _placement(hardware: Hardware, precision: str | None) -> tuple[str, int, str]:
    device, index = pick_device(hardware.device, ctranslate2.get_cuda_device_count())
    if device == "mps":
        raise Unsupported("CTranslate2 does not run on mps. Use --device cpu, or the transformers: engine.")
    if device == "cuda" and not has_cublas_12():
        raise Unsupported(
            "CTranslate2 needs CUDA 12's cuBLAS on a GPU, and there is none. Install nvidia-cublas-cu12 and put its "
            "folder on LD_LIBRARY_PATH, or use --device cpu."
        )
    offered = ctranslate2.get_supported_compute_types(device, index)
    # Never float16 by default: T5 overflows in it.
    precision = precision or next(p for p in ("int8" if device == "cpu" else "bfloat16", "float32") if p in offered)
    if precision not in offered:
        raise Unsupported(
            f"CTranslate2 has no precision {precision!r} on this {device}. It has {', '.join(sorted(offered))}."
        )
    return device, index, precision


def _ignored_window(checkpoint: Checkpoint) -> int | None:
    config = text_files(checkpoint)[1].get_text_config()
    window: int | None = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if not window or not slides or config.model_type.startswith(KEEP_THEIR_WINDOW):
        return None
    return window if window < config.max_position_embeddings else None


def load_model(kind: Any, checkpoint: Checkpoint, signature: Signature, hardware: Hardware) -> Any:
    """On a CPU, single-thread replicas side by side are faster than one model on all threads, but for a lone input."""
    device, index, precision = _placement(hardware, signature.precision)
    replicas = min(cores(), MAX_REPLICAS) if device == "cpu" and hardware.batch_size != 1 else 1
    folder = converted(checkpoint, precision)
    with loading(checkpoint):
        return kind(
            str(folder),
            device=device,
            device_index=index,
            compute_type="int8_float32" if precision == "int8" else precision,
            inter_threads=replicas,
            intra_threads=cores() // replicas if device == "cpu" else 0,
        )


def _followed(choices: Sequence[list[int]], path: Scored, steps: Sequence[Any]) -> ChoiceSearch:
    """`steps` end with the logits of the greedy `path`."""
    search = ChoiceSearch(choices)
    for token, logprob, step in zip(*path, steps[-len(path[0]) :], strict=True):
        logits = np.array(step.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu)).ravel()
        logprobs = logits + (logprob - logits[token])
        search.step(token, logprobs.item)
    return search


class CTranslate2Engine(Engine):
    lacks = ("runner_up_logprobs", "entropies", "tool_calls")

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        _, _, precision = _placement(hardware, spec.precision)
        checkpoint = fetch(spec.model, spec.revision)
        signature = local_signature(checkpoint, spec, "ct2", precision, decoding)
        if decoding.beams > 1 and is_whisper(checkpoint):
            raise Unsupported(f"CTranslate2 gives no log-probs for Whisper's beams. Use transformers:{spec.model}.")
        if not spec.engine and (window := _ignored_window(checkpoint)):
            raise Unsupported(f"CTranslate2 ignores the sliding window of {spec.model}, and errs past {window} tokens.")
        converted(checkpoint, precision)
        return signature

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        checkpoint = fetch(signature.model, signature.revision)
        self.decoding = signature.decoding
        self.vocabulary = Vocabulary(checkpoint, signature, _ignored_window(checkpoint))
        kind = ctranslate2.Translator if self.vocabulary.encoder_decoder else ctranslate2.Generator
        self.model = load_model(kind, checkpoint, signature, hardware)
        self.replicas = self.model.num_translators if self.vocabulary.encoder_decoder else self.model.num_generators
        self.max_rows = hardware.batch_size or MAX_ROWS[self.model.device]
        self.max_tokens = BATCH_TOKENS[self.model.device]
        if self.model.device == "cpu" and self.vocabulary.encoder_decoder and self.vocabulary.room > SHORT_OUTPUT:
            self.max_tokens *= 2  # each step of decoding reads all the weights, so it gains from more rows
        self.clock, self.room, self.prefixes = SharedClock(), BatchLimit(), PrefixCache()

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        inputs, refused, encoding_seconds = self.vocabulary.timed_encode(requests)
        if refused:
            yield refused
        # Scoring a given answer cannot start from a shared state.
        greedy = not self.decoding.choices and self.decoding.beams == 1
        prefix, kept = (
            self.prefixes.of(inputs.values()) if greedy and not self.vocabulary.encoder_decoder else ([], False)
        )
        shared = {"static_prompt": self._tokens(prefix), "cache_static_prompt": kept} if prefix else {}

        def run(batch: list[int]) -> Finished:
            with self.clock.timing() as elapsed:
                ends = self.vocabulary.watching(needs.watch, batch, [inputs[at] for at in batch])
                scored = self._decode([self._tokens(inputs[at][len(prefix) :]) for at in batch], ends, shared)
                outputs = [self.vocabulary.output(len(inputs[p]), *s) for p, s in zip(batch, scored, strict=True)]
            share_seconds(outputs, elapsed.seconds + encoding_seconds * len(batch))
            return list(zip(batch, outputs, strict=True))

        yield from self._each(run, self._batches(inputs, len(prefix)), self.replicas)

    def _each(self, run: Callable[[list[int]], Finished], batches: list[list[int]], threads: int) -> Iterator[Finished]:
        return side_by_side(lambda batch: [one for some in self.room.run(run, batch) for one in some], batches, threads)

    def _batches(self, inputs: dict[int, list[int]], prefix: int) -> list[list[int]]:
        # Each row holds a copy of the prefix's state.
        rows = min(self.max_rows, max(PREFIX_ROOM * self.max_tokens // (prefix or 1), 1))
        # Beside a one-token prompt, a Generator hands back the other prompts as if it had written them.
        longer = {position: len(ids) - prefix for position, ids in inputs.items() if len(ids) > 1}
        single = {position: 1 for position, ids in inputs.items() if len(ids) == 1}
        return [batch for some in (longer, single) for batch in evenly(some, self.max_tokens, rows, self.replicas)]

    def _tokens(self, ids: Sequence[int]) -> Tokens:
        return list(self.vocabulary.tokenizer.convert_ids_to_tokens(ids))

    def _decode(self, inputs: list[Tokens], ends: Ends | None, shared: dict[str, Any]) -> list[Scored]:
        if self.vocabulary.choices:
            return self._choose(inputs)
        if self.decoding.beams > 1:
            # A beam search gives no per-token values, so the winner is scored in a second pass.
            winners = [
                result.hypotheses[0][len(self.vocabulary.forced) :]
                if self.vocabulary.encoder_decoder
                else result.sequences[0]
                for result in self._search(inputs, beam_size=self.decoding.beams)
            ]
            return self._score(inputs, [self.vocabulary.tokenizer.convert_tokens_to_ids(w) for w in winners])
        greedy: list[Scored] = [([], []) for _ in inputs]
        # The callback must not hold `self`: the model's own thread would then be the one to destroy it.
        forced = len(self.vocabulary.forced)

        def on_token(step: Any) -> bool:
            if step.step < forced:
                return False
            ids, logprobs = greedy[step.batch_id]
            ids.append(step.token_id)
            logprobs.append(step.log_prob)
            return bool(ends and ends(step.batch_id, step.token_id, step.log_prob))

        self._search(inputs, beam_size=1, return_scores=True, callback=on_token, **shared)
        return greedy

    def _choose(self, inputs: list[Tokens]) -> list[Scored]:
        choices, forced = self.vocabulary.choices, len(self.vocabulary.forced)
        openings = openings_of(choices)
        paths: list[Scored] = [([], []) for _ in inputs]

        def on_token(step: Any) -> bool:
            if step.step < forced:
                return False
            ids, logprobs = paths[step.batch_id]
            ids.append(step.token_id)
            logprobs.append(step.log_prob)
            return tuple(ids) not in openings

        # With nothing forbidden, the probabilities are those that scoring gives.
        options = {"beam_size": 1, "return_scores": True, "return_logits_vocab": True, "callback": on_token}
        options["return_end_token"] = True
        options["end_token"] = self.vocabulary.end_ids or None
        if self.vocabulary.encoder_decoder:
            options["target_prefix"] = [self._tokens(self.vocabulary.forced)] * len(inputs) if forced else None
            limits = {"min_decoding_length": 0, "max_decoding_length": self.vocabulary.room + forced}
            results = self.model.translate_batch(inputs, max_input_length=0, **limits, **options)
        else:
            results = self.model.generate_batch(
                inputs, max_length=self.vocabulary.room, include_prompt_in_result=False, **options
            )
        searches = [_followed(choices, path, result.logits[0]) for path, result in zip(paths, results, strict=True)]
        while wanted := {row: choice for row, search in enumerate(searches) if (choice := search.unscored)}:
            scored = self._score([inputs[row] for row in wanted], list(wanted.values()))
            for row, (_, logprobs) in zip(wanted, scored, strict=True):
                searches[row].score(logprobs)
        return [search.best for search in searches]

    def _search(self, inputs: list[Tokens], **options: Any) -> list[Any]:
        limit = self.vocabulary.limit
        options |= {"end_token": self.vocabulary.end_ids or None, "return_end_token": True}
        if self.vocabulary.encoder_decoder:
            needed = self.vocabulary.generation
            forced = self._tokens(self.vocabulary.forced)
            options |= {
                "max_input_length": 0,  # the default would cut the input
                "min_decoding_length": min(needed.min_new_tokens, limit) + len(forced),
                "max_decoding_length": limit + len(forced),
                "target_prefix": [forced] * len(inputs) if forced else None,
                "no_repeat_ngram_size": needed.no_repeat_ngram,
                "suppress_sequences": [[token] for token in self._tokens(needed.suppressed)] or None,
            }
            return list(self.model.translate_batch(inputs, **options))
        return list(self.model.generate_batch(inputs, max_length=limit, include_prompt_in_result=False, **options))

    def _score(self, inputs: list[Tokens], answers: list[list[int]]) -> list[Scored]:
        forced = self.vocabulary.forced
        targets = [self._tokens([*forced, *answer]) for answer in answers]
        if self.vocabulary.encoder_decoder:
            # The Translator appends an end token, whose value is dropped where the answer has its own or none.
            results = self.model.score_batch(inputs, targets, max_input_length=0)
            values = (result.log_probs[len(forced) :] for result in results)
            return [(ids, logprobs[: len(ids)]) for ids, logprobs in zip(answers, values, strict=True)]
        joined = [prompt + target for prompt, target in zip(inputs, targets, strict=True)]
        results = self.model.score_batch(joined, max_input_length=0)
        return [(ids, result.log_probs[-len(ids) :]) for ids, result in zip(answers, results, strict=True)]
