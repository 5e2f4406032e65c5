"""What Whisper needs on either engine: features, prompts, and one output from a clip's segments."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import transformers

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.output import PER_TOKEN, Output
from smallfirst.core.request import Request
from smallfirst.core.signature import Decoding, Signature
from smallfirst.data import audio
from smallfirst.engines.checkpoint import Checkpoint, loading

SAMPLES_PER_TOKEN = 320  # one encoder position


def is_whisper(checkpoint: Checkpoint) -> bool:
    with loading(checkpoint):
        return bool(json.loads((checkpoint.folder / "config.json").read_bytes()).get("model_type") == "whisper")


def check_decoding(checkpoint: Checkpoint, decoding: Decoding) -> None:
    if not is_whisper(checkpoint) and decoding.language:
        raise SmallfirstError(f"--language is for speech, and {checkpoint.model} reads text. Drop it.")
    if is_whisper(checkpoint) and (decoding.choices or decoding.max_new_tokens > audio.MAX_NEW_TOKENS):
        raise SmallfirstError(f"Whisper takes no --choices, and --max-new-tokens of {audio.MAX_NEW_TOKENS} at most.")


class Speech:
    """No token is suppressed, so the log-probs are the model's own on both engines."""

    def __init__(self, checkpoint: Checkpoint, signature: Signature) -> None:
        self.model = signature.model
        with loading(checkpoint):
            self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
            generation = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
        self.start, self.end = int(generation.decoder_start_token_id), int(self.tokenizer.eos_token_id)
        known = getattr(generation, "lang_to_id", None) or {}
        self.languages: list[int] = list(known.values())  # those that a segment may be in; none for English-only
        asked = (signature.decoding.language or "").casefold()
        code = transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE.get(asked, asked)
        if code and f"<|{code}|>" not in (known or ["<|en|>"]):
            raise SmallfirstError(f"{self.model} has no language {asked!r}. Give a code such as en, or no --language.")
        if code and known:
            self.languages = [known[f"<|{code}|>"]]
        self._task = self.tokenizer.convert_tokens_to_ids(["<|transcribe|>", "<|notimestamps|>"])

    def prompt(self, language: int | None) -> list[int]:
        return [self.start, self._task[1]] if language is None else [self.start, language, *self._task]

    def read(self, request: Request) -> list[Floats] | Output:
        """The clip's segments, or the output that says why there are none."""
        if not request.audio:
            return Output(error=f"{self.model} takes audio. Give a folder of audio, or an 'audio' column.", seconds=0.0)
        try:
            return audio.segments(audio.decode(request.audio))
        except SmallfirstError as error:
            return Output(error=str(error), seconds=0.0)

    def features(self, segments: Sequence[Floats]) -> Floats:
        return np.asarray(self.extractor(list(segments), sampling_rate=audio.RATE).input_features, dtype=np.float32)

    def answer_ids(self, text: str) -> list[int]:
        return [*self.tokenizer(f" {text.strip()}", add_special_tokens=False).input_ids, self.end]

    def output(self, segment: Floats, ids: Sequence[int], logprobs: Sequence[float], **signals: Any) -> Output:
        if not all(map(math.isfinite, logprobs)):
            return Output(error=f"{self.model} overflowed. Use --precision bfloat16 or float32.")
        return Output(
            text=self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip(),
            logprobs=[min(logprob, 0.0) for logprob in logprobs],
            tokens=self.tokenizer.batch_decode([[token] for token in ids], clean_up_tokenization_spaces=False),
            input_tokens=positions(segment),
            output_tokens=len(ids),
            finish_reason="stop" if ids[-1] == self.end else "length",
            **signals,
        )


def positions(segment: Floats) -> int:
    """The encoder positions that hold sound and not padding."""
    return -(-len(segment) // SAMPLES_PER_TOKEN)


def joined(parts: Sequence[Output]) -> Output:
    """One clip's output, from its segments' in order."""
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
    for name in PER_TOKEN:
        setattr(whole, name, [value for part in parts for value in getattr(part, name) or ()] or None)
    for name, size in (("decoder_embedding", "output_tokens"), ("encoder_embedding", "input_tokens")):
        if getattr(parts[0], name) is not None:
            weights = [getattr(part, size) for part in parts]
            setattr(whole, name, np.average([getattr(part, name) for part in parts], axis=0, weights=weights))
    return whole
