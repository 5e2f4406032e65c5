"""Hub models for sequence classification, and zero-shot classification by those that were trained on NLI."""

import threading
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import transformers
from scipy.special import softmax

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.models.batching import SharedClock, evenly, share_seconds, side_by_side
from smallfirst.models.checkpoints import Checkpoint, fetch, loading
from smallfirst.models.classifier import Classifier
from smallfirst.models.engine import Finished, Hardware, Needs, Unsupported
from smallfirst.models.local.ct2_classifier import HEADS, Int8Classifier, runs_at_int8
from smallfirst.models.local.ct2_conversion import converted
from smallfirst.models.local.devices import torch_device
from smallfirst.models.local.out_of_memory import BatchLimit
from smallfirst.models.local.torch_weights import PRECISIONS, load_tokenizer, load_weights
from smallfirst.models.local.transformers_engine import START_TOKENS
from smallfirst.models.model_config import ModelSpec

HYPOTHESIS = "This example is {}."  # as in transformers' own pipeline
MAX_ROWS = 128
CHARACTERS_PER_TOKEN = 100  # more than any tokenizer puts in one, so what lies beyond is never read
INT8 = "int8"


def _no_classifier(model: str) -> SmallfirstError:
    return SmallfirstError(f"{model} does not pick one of several classes. Name another with -m.")


class _TorchClassifier:
    replicas = 1

    def __init__(self, checkpoint: Checkpoint, signature: Signature, hardware: Hardware) -> None:
        kind = transformers.AutoModelForSequenceClassification
        self._model, missing = load_weights(kind, checkpoint, hardware.device, signature.precision)
        if missing:
            raise _no_classifier(signature.model)

    @torch.inference_mode()
    def __call__(self, inputs: transformers.BatchEncoding) -> Floats:
        logits: torch.Tensor = self._model(**inputs.convert_to_tensors("pt").to(self._model.device)).logits
        return logits.float().cpu().numpy()


class HubClassifier(Classifier):
    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        checkpoint = fetch(spec.model, spec.revision)
        has_int8 = runs_at_int8(checkpoint)
        precision = spec.precision or (INT8 if has_int8 and torch_device(hardware.device).type == "cpu" else "float32")
        if precision not in PRECISIONS and not (precision == INT8 and has_int8):
            raise Unsupported(
                f"{spec.model} has no precision {precision!r}. A classifier has {', '.join(PRECISIONS)}, and int8 if "
                f"it is one of {', '.join(HEADS)}."
            )
        if precision == INT8:
            converted(checkpoint, INT8)
        named = spec.model_copy(update={"model": checkpoint.model})
        return cls.signed(named, "classifier", checkpoint.revision, precision, decoding)

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        super().__init__(signature, hardware)
        checkpoint = fetch(signature.model, signature.revision)
        with loading(checkpoint):
            config = transformers.AutoConfig.from_pretrained(checkpoint.folder)
        if config.num_labels < 2 or config.problem_type == "multi_label_classification":
            raise _no_classifier(signature.model)
        self._network = (Int8Classifier if signature.precision == INT8 else _TorchClassifier)(
            checkpoint, signature, hardware
        )
        self._batch_tokens = START_TOKENS[torch_device(hardware.device).type]
        self._tokenizer = load_tokenizer(checkpoint)
        self._tokenizing = threading.Lock()  # since each call sets its truncation
        self._longest = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
        self._labels = [config.id2label[index] for index in range(config.num_labels)]
        entailing = [index for index, label in enumerate(self._labels) if label.casefold().startswith("entail")]
        choices = signature.decoding.choices or ()
        is_zero_shot = entailing and choices and not set(choices) <= set(map(self.label, self._labels))
        self._entailment = entailing[0] if is_zero_shot else None
        self._room, self._clock = BatchLimit(), SharedClock()

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        began = time.perf_counter()
        read = [self.text_of(request) for request in requests]
        texts = {at: text[: CHARACTERS_PER_TOKEN * self._longest] for at, text in enumerate(read) if text is not None}
        with self._tokenizing:
            ids = self._tokenizer(list(texts.values()) or [""], verbose=False)["input_ids"]
        lengths = dict(zip(texts, map(len, ids), strict=False))
        measuring = (time.perf_counter() - began) / max(len(texts), 1)
        yield [(position, self.refusal()) for position, text in enumerate(read) if text is None]

        def run(batch: list[int]) -> Finished:
            with self._clock.timing() as elapsed:
                outputs = self._classified([texts[position] for position in batch])
            for position, output in zip(batch, outputs, strict=True):
                output.input_tokens = min(lengths[position], self._longest)
                output.overlong = lengths[position] > self._longest
            share_seconds(outputs, elapsed.seconds + measuring * len(batch))
            return list(zip(batch, outputs, strict=True))

        capped = {position: min(length, self._longest) for position, length in lengths.items()}
        replicas = self._network.replicas
        batches = evenly(capped, self._batch_tokens, self.hardware.batch_size or MAX_ROWS, replicas)
        yield from side_by_side(
            lambda batch: [one for some in self._room.run(run, batch) for one in some], batches, replicas
        )

    def _classified(self, texts: list[str]) -> list[Output]:
        labels: Sequence[str] = self._labels
        if self._entailment is None:
            logits = self._logits(texts, None)
        else:
            labels = self.signature.decoding.choices or ()
            hypothesis = str(self.signature.extra.get("hypothesis", HYPOTHESIS))
            each = (self._logits(texts, [hypothesis.replace("{}", label)] * len(texts)) for label in labels)
            logits = np.stack([of_label[:, self._entailment] for of_label in each], axis=1)
        return [self.output_of(dict(zip(labels, row, strict=True))) for row in softmax(logits, axis=-1).tolist()]

    def _logits(self, texts: list[str], hypotheses: list[str] | None) -> Floats:
        pads = isinstance(self._network, _TorchClassifier)
        with self._tokenizing:
            inputs = self._tokenizer(texts, hypotheses, padding=pads, truncation="only_first", max_length=self._longest)
        return self._network(inputs)
