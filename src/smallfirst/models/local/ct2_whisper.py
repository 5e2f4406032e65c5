"""Whisper on CTranslate2."""

from collections.abc import Iterator, Sequence
from typing import Any

import ctranslate2
import numpy as np

from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.models.batching import SharedClock
from smallfirst.models.checkpoints import fetch
from smallfirst.models.engine import Finished, Hardware, Needs
from smallfirst.models.local.ct2_engine import CTranslate2Engine, load_model
from smallfirst.models.local.out_of_memory import BatchLimit
from smallfirst.models.local.whisper_features import SpeechProcessor, Window, joined

# Each step's logits are kept until a batch ends, at 200 kB a token, which bounds the batch.
SEGMENTS = {"cpu": 4, "cuda": 16}
BANNED = -1e4  # stands for the logit of a token that the rules for timestamps forbid


class CTranslate2Whisper(CTranslate2Engine):
    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        checkpoint = fetch(signature.model, signature.revision)
        self.speech = SpeechProcessor(checkpoint, signature)
        self.decoding = signature.decoding
        self.model = load_model(ctranslate2.models.Whisper, checkpoint, signature, hardware)
        self.max_rows = hardware.batch_size or SEGMENTS[self.model.device]
        self.clock, self.room = SharedClock(), BatchLimit()

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        def run(batch: list[int]) -> Finished:
            with self.clock.timing() as elapsed:
                clips = [self.speech.read(requests[position]) for position in batch]
                pieces = [segment for clip in clips if isinstance(clip, list) for segment in clip]
                groups = (pieces[first : first + self.max_rows] for first in range(0, len(pieces), self.max_rows))
                parts = [
                    part
                    for group in groups
                    for part in self.speech.completed(group, self._transcribe(group), self._transcribe)
                ]
            # The padded window is most of the work, so each segment costs the same.
            silent = [clip for clip in clips if isinstance(clip, Output)]
            spare = elapsed.seconds - sum(clip.seconds or 0.0 for clip in silent)
            for part in parts:
                part.seconds = max(spare, 0.0) / len(parts)
            made = iter(parts)
            outputs = [joined([next(made) for _ in clip]) if isinstance(clip, list) else clip for clip in clips]
            return list(zip(batch, outputs, strict=True))

        rows, size = list(range(len(requests))), min(self.max_rows, -(-len(requests) // self.model.num_workers) or 1)
        batches = [rows[first : first + size] for first in rows[::size]]
        yield from self._each(run, batches, self.model.num_workers)

    def _transcribe(self, segments: list[Window]) -> list[Output]:
        encoded = self.model.encode(ctranslate2.StorageView.from_array(self.speech.features(segments)))
        languages: list[int | None] = [next(iter(self.speech.languages), None)] * len(segments)
        if len(self.speech.languages) > 1:
            likeliest = [found[0][0] for found in self.model.detect_language(encoded)]
            languages = self.speech.tokenizer.convert_tokens_to_ids(likeliest)
        results = self.model.generate(
            encoded,
            [self.speech.prompt(language) for language in languages],
            beam_size=1,
            max_length=448,
            return_logits_vocab=True,
            suppress_blank=False,
            suppress_tokens=[],
        )
        return [self._output(segment, result) for segment, result in zip(segments, results, strict=True)]

    def _output(self, segment: Window, result: Any) -> Output:
        steps = result.logits[0][: self.decoding.max_new_tokens]
        ids = [*result.sequences_ids[0], self.speech.end][: len(steps)]
        logits = np.stack(
            [np.asarray(step.to_device(ctranslate2.Device.cpu).to(ctranslate2.DataType.float32)) for step in steps]
        )
        logits = np.maximum(logits.reshape(len(ids), -1), BANNED)
        logits -= logits.max(axis=1, keepdims=True)
        weights = np.exp(logits)
        totals = weights.sum(axis=1)
        offsets, at = np.log(totals), (np.arange(len(ids)), ids)
        chosen, entropies = logits[at] - offsets, offsets - np.einsum("ij,ij->i", weights, logits) / totals
        logits[at] = -np.inf
        runners_up = logits.max(axis=1) - offsets
        return self.speech.output(
            segment, ids, chosen.tolist(), runner_up_logprobs=runners_up.tolist(), entropies=entropies.tolist()
        )
