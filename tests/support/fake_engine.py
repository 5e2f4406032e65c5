"""An instant engine, for faults and for speed. `fake:small` doubts, and errs on, some of the sums it is asked."""

import os
import re
import time

import smallfirst as sf
from smallfirst.core.hashing import unit_interval
from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Output

BATCH = 8


class FakeEngine(sf.Engine):
    calls = []  # (model, prompt)
    loaded = 0
    most_loaded = 0
    fail_after = None

    @classmethod
    def sign(cls, spec, decoding, hardware):
        precision = spec.precision or "exact"
        return Signature(model=spec.model, revision="1", engine="fake", precision=precision, decoding=decoding)

    def __init__(self, signature, hardware):
        self.model = signature.model
        self.weights = _Weights()

    def generate(self, examples, needs=None):
        for first in range(0, len(examples), BATCH):
            if FakeEngine.fail_after is not None and len(FakeEngine.calls) >= FakeEngine.fail_after:
                raise KeyboardInterrupt
            time.sleep(float(os.environ.get("FAKE_DELAY", 0)))
            yield [(at, self._output(examples[at])) for at in range(first, min(first + BATCH, len(examples)))]

    def _output(self, example):
        prompt = example.prompt or example.messages[-1].text
        FakeEngine.calls.append((self.model, prompt))
        if "refuse" in prompt or (self.model == "small" and "large only" in prompt):
            return Output(error=f"{self.model} refuses this input.", seconds=0.0)
        total = sum(map(int, re.findall(r"\d+", prompt.rpartition("\n\n")[2])))
        doubt = float(unit_interval([example.input_hash])[0]) if self.model == "small" else 0.0
        return Output(
            text=str(total + (doubt > 0.75)),
            logprobs=[-doubt, -0.01],
            input_tokens=len(prompt),
            output_tokens=2,
            seconds=0.001 if self.model == "small" else 0.01,
            finish_reason="stop",
        )


class _Weights:
    def __init__(self):
        FakeEngine.loaded += 1
        FakeEngine.most_loaded = max(FakeEngine.most_loaded, FakeEngine.loaded)

    def __del__(self):
        FakeEngine.loaded -= 1


def install():
    sf.register_engine("fake", FakeEngine)


def sums(rows, start=0):
    return [{"id": f"s{n}", "prompt": f"{n} + 7", "reference": str(n + 7)} for n in range(start, start + rows)]


if __name__ == "__main__":
    from smallfirst.cli.main import main

    install()
    main()
