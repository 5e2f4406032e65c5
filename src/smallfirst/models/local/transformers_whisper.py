"""Whisper on transformers."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.models.checkpoints import fetch
from smallfirst.models.engine import Finished, Hardware, Needs, Start
from smallfirst.models.local.out_of_memory import BatchLimit
from smallfirst.models.local.torch_networks import Batch, EncoderDecoderBatch, Prefill
from smallfirst.models.local.transformers_engine import TransformersEngine, load_model, vector
from smallfirst.models.local.whisper_features import SpeechProcessor, Window, joined, positions

SEGMENTS = {"cpu": 4, "cuda": 32, "mps": 8}


class WhisperBatch(EncoderDecoderBatch):
    def __init__(self, model: Any, speech: SpeechProcessor, segments: Sequence[Window]) -> None:
        super().__init__(model, [[0]] * len(segments))
        self.speech, self.segments = speech, segments

    def encode(self) -> Tensor:
        features = torch.from_numpy(self.speech.features(self.segments)).to(self.model.device, self.model.dtype)
        return self.model.get_encoder()(features)[0]  # type: ignore[no-any-return]

    def prompt(self) -> Tensor:
        known = self.speech.languages
        languages: list[int | None] = [next(iter(known), None)] * len(self.segments)
        if len(known) > 1:
            start = torch.full_like(self.ids, self.speech.start)
            logits = self.model(encoder_outputs=(self.encoded,), decoder_input_ids=start, use_cache=False).logits
            languages = [known[index] for index in logits[:, 0, known].argmax(-1).tolist()]
        return torch.tensor([self.speech.prompt(language) for language in languages], device=self.ids.device)

    def begin(self) -> tuple[list[Prefill], Tensor, Tensor | None]:
        self.encoded = self.encode()
        # The first output position follows the prompt, and finding the language takes the whole decoder.
        prompt = self.prompt()
        with self._until_first_layer() as caught:
            self.advance(prompt)
        means = [
            states[: positions(one.samples)].float().mean(0)
            for states, one in zip(self.encoded, self.segments, strict=True)
        ]
        first = caught[0] if isinstance(caught[0], Tensor) else caught[0][0]
        return [Prefill([0], states.clone()) for states in self.encoded], first[:, -1], torch.stack(means)


class TransformersWhisper(TransformersEngine):
    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        checkpoint = fetch(signature.model, signature.revision)
        self.speech = SpeechProcessor(checkpoint, signature)
        self.decoding, self.end_ids = signature.decoding, [self.speech.end]
        self.model = load_model(
            transformers.WhisperForConditionalGeneration, checkpoint, signature, hardware, self.end_ids
        )
        self.max_rows = hardware.batch_size or SEGMENTS[self.model.device.type]
        self.room = BatchLimit()
        self.limit = signature.decoding.max_new_tokens

    def constraints(self, prompt_tokens: int) -> Any:
        timed = [transformers.WhisperTimeStampLogitsProcessor(self.speech.generation, prompt_tokens)]
        return transformers.LogitsProcessorList(timed if self.decoding.timestamps else [])

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        def run(batch: list[int]) -> Finished:
            outputs = self._finish(self.start([requests[position] for position in batch]))
            for output in [] if needs.embeddings else outputs:
                output.decoder_embedding = output.encoder_embedding = output.first_embedding = None
                output.start_seconds = None
            return list(zip(batch, outputs, strict=True))

        for batch in self._groups(list(range(len(requests)))):
            yield from self.room.run(run, batch)

    def finish(self, starts: Sequence[Start]) -> Iterator[Finished]:
        for first in range(0, len(starts), self.max_rows):
            yield list(enumerate(self._finish(list(starts[first : first + self.max_rows])), first))

    @torch.inference_mode()
    def start(self, requests: Sequence[Request]) -> list[Start]:
        starts = []
        for request in requests:
            began = time.perf_counter()
            clip = self.speech.read(request)
            if isinstance(clip, Output):
                starts.append(Start(clip))
                continue
            parts, state = [], []
            for group in self._groups(clip):
                begun, first, means = WhisperBatch(self.model, self.speech, group).begin()
                assert means is not None
                state += list(zip(group, begun, strict=True))
                parts += [
                    Output(
                        input_tokens=positions(one.samples), first_embedding=vector(own), encoder_embedding=vector(mean)
                    )
                    for one, own, mean in zip(group, first, means, strict=True)
                ]
            starts.append(Start(joined(parts), state))
            starts[-1].output.seconds = time.perf_counter() - began
        return starts

    def _groups(self, items: list[Any]) -> list[list[Any]]:
        return [items[first : first + self.max_rows] for first in range(0, len(items), self.max_rows)]

    @torch.inference_mode()
    def _finish(self, starts: list[Start]) -> list[Output]:
        parts = []
        for group in self._groups([pair for start in starts for pair in start.state or ()]):
            began = time.perf_counter()
            segments = [segment for segment, _ in group]
            outputs = self._transcribe(segments, [begun for _, begun in group])
            parts += self.speech.completed(segments, outputs, self._transcribe)
            for output in parts[-len(group) :]:
                output.seconds = (time.perf_counter() - began) / len(group)
        made = iter(parts)
        return [
            start.continued(joined([next(made) for _ in start.state])) if start.state else start.output
            for start in starts
        ]

    @torch.inference_mode()
    def _transcribe(self, windows: list[Window], begun: list[Prefill] | None = None) -> list[Output]:
        begun = begun or WhisperBatch(self.model, self.speech, windows).begin()[0]
        decoded = self._search(WhisperBatch(self.model, self.speech, windows), begun)
        return [
            self.speech.output(window, row.ids, row.logprobs, **row.signals(embedding=True))
            for window, row in zip(windows, decoded, strict=True)
        ]

    def forcing(self, requests: Sequence[Request], answers: Sequence[str]) -> dict[int, tuple[Any, list[int]]]:
        # An answer cannot be shared out among segments, so longer clips have no values.
        clips = {position: self.speech.read(request) for position, request in enumerate(requests)}
        found = {
            at: (clip[0], self.speech.answer_ids(answers[at]))
            for at, clip in clips.items()
            if isinstance(clip, list) and len(clip) == 1
        }
        return {at: pair for at, pair in found.items() if len(pair[1]) <= self.model.config.max_target_positions - 4}

    def batch(self, inputs: list[Any]) -> Batch:
        return WhisperBatch(self.model, self.speech, inputs)
