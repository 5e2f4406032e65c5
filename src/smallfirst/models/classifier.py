"""What every classifier shares: which text it reads, and how its probabilities become an output."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.data.row import as_text
from smallfirst.models.engine import Engine
from smallfirst.models.model_config import ModelSpec

LEAST_PROBABILITY = 1e-12
ROUNDING = 1e-3


class Classifier(Engine):
    """Its answer is a label, as one token whose log-prob is that of the class."""

    classifies = True
    honours_settings = True  # none of them bears on a label
    lacks = ("tool_calls",)

    @staticmethod
    def signed(spec: ModelSpec, engine: str, revision: str, precision: str, decoding: Decoding) -> Signature:
        labels: dict[str, Any] = {own: as_text(label) for own, label in spec.labels.items()}
        return Signature(
            model=spec.model,
            revision=revision,
            engine=engine,
            precision=precision,
            decoding=Decoding(max_new_tokens=0, choices=decoding.choices),
            extra=spec.extra | ({"labels": labels} if labels else {}),
        )

    def text_of(self, request: Request) -> str | None:
        """The last turn of a chat, without what the template tells a language model. None for anything but text."""
        text = request.messages[-1].text if request.messages else request.prompt
        opening, close = self.signature.wording or ("", "")
        return text and text.removeprefix(opening).removesuffix(close)

    def refusal(self) -> Output:
        return Output(error=f"{self.signature.model} classifies text, and this input has none.", seconds=0.0)

    def label(self, own: Any) -> str:
        """As the references or the choices spell it."""
        text = as_text(own.item() if isinstance(own, np.generic) else own)
        mapped = self.signature.extra.get("labels")
        spellings = {choice: choice for choice in self.signature.decoding.choices or ()}
        spellings |= {name: str(label) for name, label in mapped.items()} if isinstance(mapped, dict) else {}
        folded = {name.casefold(): label for name, label in spellings.items()}
        return spellings.get(text) or folded.get(text.casefold(), text)

    def output_of(self, probabilities: Mapping[Any, float]) -> Output:
        """Classes that map to one label add up. Runners-up and entropies need the whole distribution."""
        summed: dict[str, float] = {}
        for own, probability in probabilities.items():
            if not 0 <= probability <= 1 + ROUNDING:
                return Output(error=f"{self.signature.model} gave {probability!r:.20}, which is no probability.")
            label = self.label(own)
            summed[label] = summed.get(label, 0.0) + float(probability)
        best = max(summed, key=summed.__getitem__)
        logs = sorted((math.log(min(max(value, LEAST_PROBABILITY), 1)) for value in summed.values()), reverse=True)
        output = Output(best, logs[:1], [best], output_tokens=1, finish_reason="stop")
        if len(logs) > 1 and abs(sum(summed.values()) - 1) <= ROUNDING:
            output.runner_up_logprobs = logs[1:2]
            output.entropies = [-sum(math.exp(value) * value for value in logs)]
        return output
