"""The `python:` engine: a user's function, or an estimator with `predict_proba`.

Only a name and a revision are stored. The code runs once the user has given or allowed it in this process.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.hashing import digest
from smallfirst.core.lazy_imports import import_named, is_import_path
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.core.temp_storage import chunks
from smallfirst.models.classifier import Classifier
from smallfirst.models.engine import Finished, Hardware, Needs
from smallfirst.models.model_config import ModelSpec

PYTHON = "python"
BATCH = 256
PROBES = ("", "Thank you, that was very good.", "It does not work and I want my money back!", "12 May 2020?")

_given: dict[str, Any] = {}  # by name: the latest
_by_revision: dict[tuple[str, str], Any] = {}


def give(model: Any, taken: Sequence[str] = ()) -> str:
    """The name of a function or an estimator, which may run from now on."""
    if not callable(model) and not hasattr(model, "predict_proba"):
        raise SmallfirstError(f"{model!r:.60} is no model. Give a name, a function, or an object with predict_proba.")
    own = f"{model.__module__}:{model.__name__}" if inspect.isfunction(model) else _short_name(model)
    names = (own, *(f"{own}-{number}" for number in range(2, len(taken) + 2)))
    name = next(name for name in names if f"{PYTHON}:{name}" not in taken)
    _given[name] = _by_revision[name, revision_of(model)] = model
    return f"{PYTHON}:{name}"


def _short_name(model: Any) -> str:
    return str(getattr(model, "__name__", type(model).__name__))


def allow(path: str) -> None:
    """Import `package.module:name`, which the user has named."""
    if path not in _given:
        if not is_import_path(path):
            raise SmallfirstError(f"{PYTHON}:{path} names no code. Write it as {PYTHON}:package.module:name.")
        _given[path] = import_named(path)


def given(signature: Signature) -> Any:
    return _by_revision.get((signature.model, signature.revision), _given[signature.model])


def revision_of(model: Any) -> str:
    """An estimator's changes with its weights, and a function's with its source."""
    if hasattr(model, "predict_proba"):
        try:
            probed = np.asarray(model.predict_proba(list(PROBES)), dtype=np.float64)
            return digest([*map(str, _classes(model, probed))], probed.round(4).tolist())
        except Exception as error:
            raise SmallfirstError(
                f"{type(model).__name__} cannot classify texts ({first_line(error)}). Fit it first, in a pipeline "
                "that starts with a vectoriser."
            ) from error
    with suppress(OSError, TypeError):
        return digest(inspect.getsource(model))
    return ""


def _classes(estimator: Any, probabilities: Any) -> Sequence[Any]:
    return list(getattr(estimator, "classes_", range(np.shape(probabilities)[1])))


class FunctionEngine(Classifier):
    travels = False

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        allow(spec.model)
        return cls.signed(spec, PYTHON, revision_of(_given[spec.model]), "", decoding)

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        super().__init__(signature, hardware)
        name = signature.model
        if name not in _given:
            flag = f"--allow {PYTHON}:{name} (in Python, models=[...])" if is_import_path(name) else "models=[it]"
            raise SmallfirstError(f"This cascade runs your own {PYTHON}:{name}. Give it to the cascade with {flag}.")
        self._model = given(signature)
        if revision_of(self._model) != signature.revision:
            raise SmallfirstError(
                f"{PYTHON}:{name} has changed since it was recorded. Restore it, or record and fit again."
            )

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        texts = [self.text_of(request) for request in requests]
        yield [(position, self.refusal()) for position, text in enumerate(texts) if text is None]
        readable = ((position, text) for position, text in enumerate(texts) if text is not None)
        for batch in chunks(readable, self.hardware.batch_size or BATCH):
            positions, some = zip(*batch, strict=True)
            yield list(zip(positions, self._outputs(some), strict=True))

    def _outputs(self, texts: Sequence[str]) -> list[Output]:
        """Whatever the user's code raises is the error of the row that caused it."""
        model = self._model
        if not hasattr(model, "predict_proba") and len(texts) > 1:
            return [output for text in texts for output in self._outputs([text])]
        try:
            if not hasattr(model, "predict_proba"):
                return [self._returned(model(texts[0]))]
            rows = np.asarray(model.predict_proba(list(texts)))
            classes = _classes(model, rows)
            return [self.output_of(dict(zip(classes, row, strict=True))) for row in rows.tolist()]
        except Exception as error:
            if len(texts) > 1:
                return [output for text in texts for output in self._outputs([text])]
            return [Output(error=f"{self.signature.model} raised {type(error).__name__}: {first_line(error)}.")]

    def _returned(self, value: Any) -> Output:
        """A label; a label and its probability; each label's probability; or what a transformers pipeline gives."""
        if isinstance(value, Mapping) and value.keys() == {"label", "score"}:
            value = [value]
        if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
            value = {item["label"]: item["score"] for item in value}
        if isinstance(value, tuple) and len(value) == 2:
            value = dict([value])
        if isinstance(value, Mapping):
            return self.output_of(value)
        if not isinstance(value, str | int | np.generic):
            raise TypeError(f"it gave {type(value).__name__}, and not a label or a dict of probabilities")
        return Output(self.label(value), finish_reason="stop")
