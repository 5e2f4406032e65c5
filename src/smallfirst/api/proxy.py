"""`Proxy`. Its code needs torch, so each method imports what it uses."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smallfirst.core.errors import SmallfirstError, require_positive
from smallfirst.core.example import Example
from smallfirst.core.files import StrPath
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.data.data_sources import Data, Item, item_row
from smallfirst.data.presets import Preset
from smallfirst.data.row_to_example import add_shots, read_examples, sample, to_example
from smallfirst.data.template import Template
from smallfirst.models.engine import Hardware
from smallfirst.models.model_config import Pool
from smallfirst.models.ray_cluster import connected
from smallfirst.report.html_page import report_at

if TYPE_CHECKING:
    from smallfirst.evaluation.proxy_evaluation import ProxyReport
    from smallfirst.jobs.run.proxy_jobs import ProxySummary
    from smallfirst.proxies.predictor import Predictor


class Proxy(Tabular):
    """Predicts numbers about a model's output from the input alone. Made by `Proxy.fit` or `Proxy.load`."""

    def __init__(self, predictor: "Predictor") -> None:
        self.predictor = predictor

    @classmethod
    def fit(
        cls,
        recording: StrPath,
        models: Sequence[str],
        targets: Sequence[str],
        *,
        encoder: str | None = None,
        pooling: str = "mean",
        loss: str | None = None,
        activation: str = "softmax",
        precision: str = "float32",
        device: str | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        group: str | None = None,
        tune: bool = False,
        tune_layers: int | None = None,
        layers: int | None = None,
    ) -> "Proxy":
        """Train a proxy on a recording.

        Args:
            recording: A folder from `record` or `import_`.
            models: The model to imitate, and for the target "gain" a larger one.
            targets: What to predict, such as "confidence", "quality" or "gain".
            encoder: One on the hub. By default the model's own, where it has one.
            pooling: "mean" or "attention".
            loss: What the head minimises.
            activation: Of the head's hidden layer.
            precision: Of the encoder.
            device: "cpu", "cuda", "cuda:N" or "mps". By default an NVIDIA GPU, if there is one.
            batch_size: The most inputs in one batch.
            seed: Seeds the split and the training.
            group: A column. Rows that share its value are never split between training and test.
            tune: Train the encoder's last layer too.
            tune_layers: Train that many of its last layers.
            layers: Keep only its first layers, which is faster.
        """
        hardware = _hardware(device, batch_size)
        from smallfirst.proxies.fit_proxy import fit_proxy
        from smallfirst.proxies.proxy_options import ProxyOptions

        names = [targets] if isinstance(targets, str) else list(dict.fromkeys(targets))
        settings = ProxyOptions(
            targets=names,
            encoder=encoder,
            layers=layers,
            tune_layers=1 if tune and tune_layers is None else tune_layers,
            pooling=pooling,
            activation=activation,
            loss=loss,
            precision=precision,
            seed=seed,
        )
        return cls(fit_proxy(recording, [models] if isinstance(models, str) else models, settings, hardware, group))

    @classmethod
    def load(cls, path: StrPath, *, device: str | None = None, batch_size: int | None = None) -> "Proxy":
        """Open a saved proxy."""
        hardware = _hardware(device, batch_size)
        from smallfirst.proxies.predictor import Predictor

        return cls(Predictor.load(Path(path), hardware))

    def save(self, path: StrPath) -> None:
        """Write it to a folder."""
        self.predictor.save(Path(path))

    def __call__(self, input: Item) -> dict[str, float]:
        """Each target's value for a text, a dict of the template's columns, a chat or an audio file."""
        template = self.predictor.saved.template
        predictions = self.predictor.predict(
            [to_example(item_row("the input", input, template.text_column()), "1", template)]
        )
        if predictions.errors:
            raise SmallfirstError(predictions.errors[0])
        return {name: float(values[0]) for name, values in predictions.values.items()}

    def score(self, data: Data, out: StrPath, *, ray: bool = False, encoding: str | None = None) -> "ProxySummary":
        """Write each input's `id` and targets, or its `error`, in order. Calling it again finishes the job."""
        from smallfirst.jobs.run.proxy_jobs import score_rows

        predictor = copy.copy(self.predictor) if ray else self.predictor
        predictor.hardware = replace(predictor.hardware, pool=Pool() if ray else None)
        with connected(ray):
            return score_rows(predictor, data, Path(out), encoding)

    def filter(
        self,
        data: Data,
        out: StrPath,
        *,
        keep_best: float,
        by: str = "count",
        target: str | None = None,
        encoding: str | None = None,
    ) -> "ProxySummary":
        """Write the rows on which the model should do best by `target`, which is by default the proxy's first."""
        from smallfirst.jobs.run.proxy_jobs import filter_rows

        return filter_rows(self.predictor, data, Path(out), keep_best, by, target, encoding)

    def report(
        self,
        recording: StrPath,
        *,
        ood: Sequence[StrPath] = (),
        report: StrPath | None = None,
        limit: int = 500,
        seed: int = 0,
        group: str | None = None,
        encoding: str | None = None,
    ) -> "ProxyReport":
        """Judge the proxy on the rows outside its training set, and on `limit` rows of each `ood` file."""
        from smallfirst.evaluation.proxy_evaluation import report_proxy

        require_positive(limit=limit)
        files = [ood] if isinstance(ood, str | os.PathLike) else ood
        if report:
            report_at(Path(report)).check(files)
        stems = [Path(file).stem for file in files]
        names = stems if len(set(stems)) == len(stems) else [os.fspath(file) for file in files]
        foreign = {
            name: sample(self._foreign(file, encoding), limit, seed) for name, file in zip(names, files, strict=True)
        }
        result = report_proxy(self.predictor, recording, foreign, group)
        if report:
            from smallfirst.report.proxy_report import write_proxy_report

            write_proxy_report(Path(report), result)
        return result

    def _foreign(self, file: StrPath, encoding: str | None) -> list[Example]:
        """A file with the template's columns is rendered by it. A `prompt` column is taken as it stands."""
        template = self.predictor.saved.template
        try:
            examples = read_examples(file, template.model_copy(update={"shots": ()}), Preset(), None, encoding)
            return list(add_shots(examples, template))
        except SmallfirstError as unsuited:
            try:
                return read_examples(file, Template(), Preset(), None, encoding)
            except SmallfirstError:
                raise unsuited from None

    def to_dict(self) -> dict[str, Any]:
        """What `smallfirst proxy fit --json` prints."""
        return self.predictor.saved.to_dict()

    def _caption(self) -> str:
        return " ".join(self.predictor.saved.doubts())

    def _tables(self) -> Tables:
        heads = self.predictor.saved.targets
        return {"targets": lambda: ({"target": name} | head.model_dump() for name, head in heads.items())}

    def __repr__(self) -> str:
        return str(self.predictor.saved)


def _hardware(device: str | None, batch_size: int | None) -> Hardware:
    require_extra("local", "A proxy")
    require_positive(batch_size=batch_size)
    return Hardware(device, batch_size)
