"""Loading a cascade's models once, for all the threads that call it."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.runtime.loaded_model import LoadedModel
from smallfirst.cascade.runtime.model_resolution import cost_unit, resolved, warn_of_lacking_signals
from smallfirst.cascade.runtime.runner import Runner
from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import require_positive
from smallfirst.core.files import StrPath
from smallfirst.core.prices import CostUnit
from smallfirst.core.request import Request
from smallfirst.models.engine import Hardware
from smallfirst.models.model_config import Config, Pool, read_config


@dataclass
class ModelLoader:
    """Where one cascade's models run."""

    config: Config = field(default_factory=dict)
    hardware: Hardware = field(default_factory=Hardware)
    _runners: dict[int, Runner] = field(default_factory=dict)  # by process, since a fork has no threads to run on
    _loading: threading.Lock = field(default_factory=threading.Lock)

    def changed(self, config: StrPath | None, device: str | None, batch_size: int | None) -> "ModelLoader":
        require_positive(batch_size=batch_size)
        if not (config or device or batch_size):
            return self
        hardware = Hardware(device or self.hardware.device, batch_size or self.hardware.batch_size)
        return ModelLoader(read_config(config) if config else self.config, hardware)

    def on_cluster(self) -> "ModelLoader":
        return ModelLoader(self.config, replace(self.hardware, pool=Pool()))

    def runner(self, fitted: FittedCascade, requests: Sequence[Request] = ()) -> Runner:
        """All stages load before the first input, so that a mistake shows at once.

        A large model that is not among them loads only once one of `requests` has to go there.
        """
        with self._loading:
            if os.getpid() not in self._runners:
                self._runners[os.getpid()] = self._load(fitted)
            runner = self._runners[os.getpid()]
            if runner.large not in runner.models and any(map(runner.misfit, requests, requests)):
                large = resolved(fitted.summary.large_stage, self.config, self.hardware)
                runner.models[runner.large] = self._model(large, runner.unit)
            return runner

    def _load(self, fitted: FittedCascade) -> Runner:
        summary = fitted.summary
        stages = [resolved(stage, self.config, self.hardware) for stage in fitted.stages]
        warn_of_lacking_signals(stages)
        unit = cost_unit(stages, summary.expected.cost_unit)
        models = {stage.model: self._model(stage, unit) for stage in stages}
        return Runner(stages, fitted.policy, fitted.task, models, self.hardware)

    def _model(self, stage: Stage, unit: CostUnit) -> LoadedModel:
        return LoadedModel(stage, unit, self.hardware.for_model(stage.model, self.config))
