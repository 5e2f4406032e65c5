"""A cascade over the models themselves."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats, Ints
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.hashing import unit_interval
from smallfirst.core.output import Output
from smallfirst.core.outputs import Outputs
from smallfirst.core.prices import CostUnit
from smallfirst.core.progress import log
from smallfirst.core.signature import Decoding, Signature
from smallfirst.engines import registry
from smallfirst.engines.base import Hardware, Needs, Start, in_order
from smallfirst.engines.remote.faults import SERVER_DOWN
from smallfirst.engines.spec import Config
from smallfirst.rules.base import scores


class Models:
    """The stages' engines, all loaded before the first input so that a mistake shows at once."""

    def __init__(self, stages: Sequence[Stage], unit: CostUnit | None, config: Config, hardware: Hardware) -> None:
        stages = [placed(stage, config, hardware) for stage in stages]
        self.engines = {
            stage.model: registry.load(stage.signature, hardware.for_model(stage.model, config))
            for stage in stages
            if stage.signature
        }
        self.prices = {stage.model: stage.prices for stage in stages}
        self.outages: dict[str, tuple[int, str | None]] = {}  # each server's failures in a row, and the latest
        self.hardware, self.unit = hardware, cost_unit(stages, unit)
        for stage in stages:
            if stage.skip and not hardware.pool:
                _ = stage.skip.router.load(hardware).encoder


def cost_unit(stages: Sequence[Stage], fitted_in: CostUnit | None) -> CostUnit:
    if fitted_in != "seconds" and all(stage.prices for stage in stages):
        return "money"
    if fitted_in == "money" or (fitted_in is None and any(stage.prices for stage in stages)):
        log.warning("Costs are in seconds, because a model has no prices. Give them in models.toml.")
    return "seconds"


def placed(stage: Stage, config: Config, hardware: Hardware) -> Stage:
    """The stage with the place and the prices that models.toml gives its model."""
    prices = (stage.model in config and config[stage.model].prices) or stage.prices
    signature = _signature(stage, config, hardware)
    if (server := signature.server) and server.api_key_env and stage.model not in config:
        log.info(f"Sending the key in {server.api_key_env} to {server.base_url or 'OpenAI'}.")
    return replace(stage, signature=signature, prices=prices)


def _signature(stage: Stage, config: Config, hardware: Hardware) -> Signature:
    if stage.model not in config:
        if stage.signature:
            return stage.signature
        raise SmallfirstError(
            f"The outputs of {stage.model} were imported, so the cascade does not know where it runs. "
            f'Add [models."{stage.model}"] with its model = "..." to a models.toml, and pass it with -c.'
        )
    spec = registry.find_spec(stage.model, config)
    if not stage.signature:
        log.warning(f"{stage.model} was imported: the promise holds only if it runs as it did for those outputs.")
        return registry.sign(spec, Decoding(), hardware)
    pinned = stage.signature.model_dump(include={"engine", "revision", "precision", "system", "extra", "completions"})
    found = registry.sign(
        spec.model_copy(update=pinned | spec.model_dump(include=set(pinned), exclude_defaults=True)),
        stage.signature.decoding,
        hardware,
    )
    # A local model may move, since its revision vouches for its weights.
    moved = found if found.server else found.model_copy(update={"model": stage.signature.model})
    if changes := stage.signature.differences(moved):
        raise SmallfirstError(
            f"models.toml changes the signature of {stage.model}: {'; '.join(changes)}. Undo that, or record again."
        )
    registry.note_move(stage.model, stage.signature, found)
    return found


def needs_of(stage: Stage) -> Needs:
    rule = stage.rule
    return Needs(bool(rule and rule.needs), bool(rule and rule.reads_embeddings))


class Live:
    """A source that runs one batch of examples."""

    def __init__(self, models: Models, examples: Sequence[Example]) -> None:
        self.models, self.examples = models, examples
        self.ties = unit_interval(example.input_hash for example in examples)
        self.latest: dict[int, Output] = {}
        self._outputs = Outputs.of([])
        self._starts: dict[int, Start] = {}

    def route(self, stage: Stage, rows: Ints) -> tuple[Floats, Floats]:
        assert stage.skip
        found, seconds = stage.skip.router.scores([self.examples[row] for row in rows], self.models.hardware)
        return found, stage.skip.router.costs(seconds, self.models.unit)

    def run(self, stage: Stage, rows: Ints) -> Floats:
        engine = self.models.engines[stage.model]
        starts, self._starts = self._starts, {}
        if starts:
            # Rows that skipped the stage before have not been started.
            fresh = [row for row in rows.tolist() if row not in starts]
            starts.update(zip(fresh, engine.start([self.examples[row] for row in fresh]) if fresh else (), strict=True))
            made = in_order(engine.finish([starts[row] for row in rows]))
        else:
            made = in_order(engine.generate([self.examples[row] for row in rows], needs_of(stage)))
        for output in made:
            failed, _ = self.models.outages.get(stage.model, (0, None))
            self.models.outages[stage.model] = (failed + 1, output.error) if output.fault == SERVER_DOWN else (0, None)
        self.latest.update(zip(rows.tolist(), made, strict=True))
        self._outputs = Outputs.of(made)
        return self._costs(stage, self._outputs)

    def score(self, stage: Stage, following: Stage, rows: Ints) -> tuple[Floats, Floats]:
        assert stage.rule
        if not stage.rule.reads_next_model:
            return scores(stage.rule, self._outputs), np.zeros(len(rows))
        starts = self.models.engines[following.model].start([self.examples[row] for row in rows])
        self._starts = dict(zip(rows.tolist(), starts, strict=True))
        started = Outputs.of([start.output for start in starts])
        return scores(stage.rule, self._outputs.with_next(started)), self._costs(following, started)

    def _costs(self, stage: Stage, outputs: Outputs) -> Floats:
        return outputs.costs(self.models.unit, self.models.prices[stage.model])
