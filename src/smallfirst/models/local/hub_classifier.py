"""Hub models for sequence classification, and zero-shot classification by those that were trained on NLI."""

from collections.abc import Iterator, Sequence

import torch
import transformers

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.models.batching import by_tokens
from smallfirst.models.checkpoints import fetch
from smallfirst.models.classifier import Classifier
from smallfirst.models.engine import Finished, Hardware, Needs, Unsupported
from smallfirst.models.local.out_of_memory import BatchLimit
from smallfirst.models.local.torch_weights import PRECISIONS, load_tokenizer, load_weights
from smallfirst.models.local.transformers_engine import START_TOKENS
from smallfirst.models.model_config import ModelSpec

HYPOTHESIS = "This example is {}."  # as in transformers' own pipeline
MAX_ROWS = 128
CHARACTERS_PER_TOKEN = 100  # more than any tokenizer puts in one, so what lies beyond is never read


class HubClassifier(Classifier):
    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        precision = spec.precision or "float32"
        if precision not in PRECISIONS:
            raise Unsupported(f"A classifier has no precision {precision!r}. It has {', '.join(PRECISIONS)}.")
        checkpoint = fetch(spec.model, spec.revision)
        named = spec.model_copy(update={"model": checkpoint.model})
        return cls.signed(named, "classifier", checkpoint.revision, precision, decoding)

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        super().__init__(signature, hardware)
        checkpoint = fetch(signature.model, signature.revision)
        kind = transformers.AutoModelForSequenceClassification
        self._model, missing = load_weights(kind, checkpoint, hardware.device, signature.precision)
        config = self._model.config
        if missing or config.num_labels < 2 or config.problem_type == "multi_label_classification":
            raise SmallfirstError(f"{signature.model} does not pick one of several classes. Name another with -m.")
        self._tokenizer = load_tokenizer(checkpoint)
        self._longest = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
        self._labels = [config.id2label[index] for index in range(config.num_labels)]
        entailing = [index for index, label in enumerate(self._labels) if label.casefold().startswith("entail")]
        choices = signature.decoding.choices or ()
        is_zero_shot = entailing and choices and not set(choices) <= set(map(self.label, self._labels))
        self._entailment = entailing[0] if is_zero_shot else None
        self._room = BatchLimit()

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        read = [self.text_of(request) for request in requests]
        yield [(position, self.refusal()) for position, text in enumerate(read) if text is None]
        texts = {at: text[: CHARACTERS_PER_TOKEN * self._longest] for at, text in enumerate(read) if text is not None}
        ids = self._tokenizer(list(texts.values()) or [""], verbose=False)["input_ids"]
        lengths = dict(zip(texts, map(len, ids), strict=False))

        def run(batch: list[int]) -> Finished:
            outputs = self._classified([texts[position] for position in batch])
            for position, output in zip(batch, outputs, strict=True):
                output.input_tokens = min(lengths[position], self._longest)
                output.overlong = lengths[position] > self._longest
            return list(zip(batch, outputs, strict=True))

        capped = {position: min(length, self._longest) for position, length in lengths.items()}
        for batch in by_tokens(capped, START_TOKENS[self._model.device.type], self.hardware.batch_size or MAX_ROWS):
            yield from self._room.run(run, batch)

    def _classified(self, texts: list[str]) -> list[Output]:
        labels: Sequence[str] = self._labels
        if self._entailment is None:
            logits = self._logits(texts, None)
        else:
            labels = self.signature.decoding.choices or ()
            hypothesis = str(self.signature.extra.get("hypothesis", HYPOTHESIS))
            each = (self._logits(texts, [hypothesis.replace("{}", label)] * len(texts)) for label in labels)
            logits = torch.stack([of_label[:, self._entailment] for of_label in each], dim=1)
        return [self.output_of(dict(zip(labels, row, strict=True))) for row in logits.softmax(-1).tolist()]

    @torch.inference_mode()
    def _logits(self, texts: list[str], hypotheses: list[str] | None) -> torch.Tensor:
        inputs = self._tokenizer(
            texts, hypotheses, padding=True, truncation="only_first", max_length=self._longest, return_tensors="pt"
        )
        logits: torch.Tensor = self._model(**inputs.to(self._model.device)).logits
        return logits.float()
