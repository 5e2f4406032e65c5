"""What Whisper needs on either engine: features, prompts, and one output from a clip's windows."""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import transformers

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.messages import Json
from smallfirst.core.model_signature import Signature
from smallfirst.core.output import PER_TOKEN, Output
from smallfirst.core.request import Request
from smallfirst.data import audio, voice_activity
from smallfirst.models.checkpoints import Checkpoint, loading

SAMPLES_PER_TOKEN = 320  # one encoder position, and one step of the timestamps
NO_SPEECH = "<|nospeech|>"
TIMESTAMP = re.compile(r"<\|[\d.]+\|>")
LEAST_HEARD = 1.0  # seconds, so that asking again always gets further
LEAST_REST = 0.8
SURE_REST = 3.0


@dataclass(frozen=True)
class Window:
    """Up to 30 s of a clip."""

    samples: Floats
    start: float  # in seconds


def is_whisper(checkpoint: Checkpoint) -> bool:
    return checkpoint.settings().get("model_type") == "whisper"


class SpeechProcessor:
    """No token is suppressed, so the log-probs are the model's own on both engines."""

    def __init__(self, checkpoint: Checkpoint, signature: Signature) -> None:
        self.model = signature.model
        with loading(checkpoint):
            self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
            self.generation = generation = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
        self.start, self.end = int(generation.decoder_start_token_id), int(self.tokenizer.eos_token_id)
        known = getattr(generation, "lang_to_id", None) or {}
        self.languages: list[int] = list(known.values())  # those that a segment may be in; none for English-only
        asked = (signature.decoding.language or "").casefold()
        code = transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE.get(asked, asked)
        if code and f"<|{code}|>" not in (known or ["<|en|>"]):
            raise SmallfirstError(f"{self.model} has no language {asked!r}. Give a code such as en, or no --language.")
        if code and known:
            self.languages = [known[f"<|{code}|>"]]
        self._transcribe, self._untimed = self.tokenizer.convert_tokens_to_ids(["<|transcribe|>", "<|notimestamps|>"])
        self._timed = bool(signature.decoding.timestamps)

    def prompt(self, language: int | None) -> list[int]:
        task = [] if language is None else [language, self._transcribe]
        return [self.start, *task] if self._timed else [self.start, *task, self._untimed]

    def read(self, request: Request) -> list[Window] | Output:
        """The clip's windows that hold speech, or the output that says why there are none."""
        if not request.audio:
            return Output(error=f"{self.model} takes audio. Give a folder of audio, or an 'audio' column.", seconds=0.0)
        began = time.perf_counter()
        try:
            pieces = audio.windows(audio.decode(request.audio))
        except SmallfirstError as error:
            return Output(error=str(error), seconds=0.0)
        chances = [*map(voice_activity.chance_of_speech, pieces)]
        starts = accumulate((len(piece) / audio.RATE for piece in pieces), initial=0.0)
        heard = zip(pieces, starts, chances, strict=False)
        windows = [Window(piece, start) for piece, start, chance in heard if chance >= voice_activity.SPEECH]
        return windows or _silence(max(chances), time.perf_counter() - began)

    def completed(
        self, windows: Sequence[Window], outputs: Sequence[Output], transcribe: Callable[[list[Window]], list[Output]]
    ) -> list[Output]:
        """With timestamps, Whisper often stops at a phrase's end, and expects to be asked again from there."""
        whole = list(outputs)
        rests = {at: rest for at, rest in enumerate(map(_unheard, windows, outputs)) if rest}
        if rests:
            more = self.completed([*rests.values()], transcribe([*rests.values()]), transcribe)
            for at, output in zip(rests, more, strict=True):
                whole[at] = joined([whole[at], output])
        return whole

    def features(self, windows: Sequence[Window]) -> Floats:
        samples = [window.samples for window in windows]
        return np.asarray(self.extractor(samples, sampling_rate=audio.RATE).input_features, dtype=np.float32)

    def answer_ids(self, text: str) -> list[int]:
        return [*self.tokenizer(f" {text.strip()}", add_special_tokens=False).input_ids, self.end]

    def output(self, window: Window, ids: Sequence[int], logprobs: Sequence[float], **signals: Any) -> Output:
        if not all(map(math.isfinite, logprobs)):
            return Output(error=f"{self.model} overflowed. Use --precision bfloat16 or float32.")
        shown = self.tokenizer.batch_decode([[token] for token in ids], clean_up_tokenization_spaces=False)
        return Output(
            text=self._text(ids),
            logprobs=[min(logprob, 0.0) for logprob in logprobs],
            tokens=[text or f"<|{self._seconds(token):.2f}|>" for token, text in zip(ids, shown, strict=True)],
            input_tokens=positions(window.samples),
            output_tokens=len(ids),
            finish_reason="stop" if ids[-1] == self.end else "length",
            cues=self._cues(window, ids) if self._timed else None,
            **signals,
        )

    def _text(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)).strip()

    def _seconds(self, timestamp: int) -> float:
        return float((timestamp - self._untimed - 1) * SAMPLES_PER_TOKEN / audio.RATE)

    def _cues(self, window: Window, ids: Sequence[int]) -> list[Json]:
        """The text between each two timestamps. What no timestamp closes runs to the window's end."""
        length = len(window.samples) / audio.RATE
        marks = [(at, min(self._seconds(token), length)) for at, token in enumerate(ids) if token > self._untimed]
        return [
            {"start": round(window.start + start, 3), "end": round(window.start + end, 3), "text": text}
            for (opened, start), (closed, end) in pairwise([(-1, 0.0), *marks, (len(ids), length)])
            if (text := self._text(ids[opened + 1 : closed]))
        ]


def _unheard(window: Window, output: Output) -> Window | None:
    if not output.cues or not output.tokens or output.finish_reason != "stop":
        return None
    heard = output.cues[-1]["end"] - window.start
    rest = window.samples[round(heard * audio.RATE) :]
    # A timestamp that opens no phrase is its sign. Without that, a little may be left only since the times are rough.
    goes_on = all(TIMESTAMP.fullmatch(token) for token in output.tokens[-3:-1])
    if heard < LEAST_HEARD or len(rest) < (LEAST_REST if goes_on else SURE_REST) * audio.RATE:
        return None
    return (
        Window(rest, window.start + heard) if voice_activity.chance_of_speech(rest) >= voice_activity.SPEECH else None
    )


def _silence(chance: float, seconds: float) -> Output:
    """Whisper is not asked, since it would invent a text. The one token has the detector's own probabilities."""
    chance = max(chance, 1e-9)
    return Output(
        text="",
        tokens=[NO_SPEECH],
        logprobs=[math.log1p(-chance)],
        runner_up_logprobs=[math.log(chance)],
        entropies=[-chance * math.log(chance) - (1 - chance) * math.log1p(-chance)],
        input_tokens=0,
        output_tokens=0,
        seconds=seconds,
        finish_reason="stop",
    )


def positions(samples: Floats) -> int:
    """The encoder positions that hold sound and not padding."""
    return -(-len(samples) // SAMPLES_PER_TOKEN)


def joined(parts: Sequence[Output]) -> Output:
    """One clip's output, from its windows' in order."""
    seconds = sum(part.seconds or 0 for part in parts)
    if failed := next((part.error for part in parts if part.error), None):
        return Output(error=failed, seconds=seconds)
    whole = Output(
        text=" ".join(part.text for part in parts if part.text),
        input_tokens=sum(part.input_tokens or 0 for part in parts),
        output_tokens=sum(part.output_tokens or 0 for part in parts),
        seconds=seconds,
        finish_reason="length" if any(part.finish_reason == "length" for part in parts) else "stop",
        first_embedding=parts[0].first_embedding,
    )
    for name in (*PER_TOKEN, "cues"):
        setattr(whole, name, [value for part in parts for value in getattr(part, name) or ()] or None)
    for name, size in (("decoder_embedding", "output_tokens"), ("encoder_embedding", "input_tokens")):
        if getattr(parts[0], name) is not None:
            weights = [getattr(part, size) for part in parts]
            setattr(whole, name, np.average([getattr(part, name) for part in parts], axis=0, weights=weights))
    return whole
