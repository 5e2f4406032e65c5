"""Where a stage's model runs, and in what unit it costs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.prices import CostUnit
from smallfirst.core.progress import log
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware
from smallfirst.models.list_prices import list_prices
from smallfirst.models.model_config import Config
from smallfirst.rules.signals import StartOfNext, Verdict
from smallfirst.students.student_engine import StudentEngine

PINNED = {"engine", "revision", "precision", "system", "extra", "completions", "api"}


def cost_unit(stages: Sequence[Stage], fitted_in: CostUnit | None) -> CostUnit:
    if fitted_in != "seconds" and all(
        stage.prices and (not stage.verifier or stage.verifier.prices) for stage in stages
    ):
        return "money"
    if fitted_in == "money" or (fitted_in is None and any(stage.prices for stage in stages)):
        log.warning("Costs are in seconds, because a model has no prices. Give them in models.toml.")
    return "seconds"


def resolved(stage: Stage, config: Config, hardware: Hardware) -> Stage:
    """The stage with the place and the prices that models.toml gives its model."""
    prices = (stage.model in config and config[stage.model].prices) or stage.prices
    if stage.student:
        return replace(stage, prices=prices)
    signature = _signature(stage, config, hardware)
    prices = prices or (None if stage.signature else list_prices(signature))
    if (server := signature.server) and server.api_key_env and stage.model not in config:
        log.info(f"Sending the key in {server.api_key_env} to {server.base_url or 'OpenAI'}.")
    verifier = stage.verifier
    if verifier:
        asked = resolved(Stage(verifier.name, verifier.signature, verifier.prices), config, hardware)
        verifier = verifier.model_copy(update={"signature": asked.signature, "prices": asked.prices})
    elif stage.rule and Verdict() in stage.rule.paid_calls:
        raise SmallfirstError(f"The verdicts on {stage.model} were imported, so the cascade does not know whom to ask.")
    return replace(stage, signature=signature, prices=prices, verifier=verifier)


def _signature(stage: Stage, config: Config, hardware: Hardware) -> Signature:
    if stage.model not in config:
        if stage.signature:
            return stage.signature
        raise SmallfirstError(
            f"The outputs of {stage.model} were imported, so the cascade does not know where it runs. "
            f'Add [models."{stage.model}"] with its model = "..." to a models.toml, and pass it with -c.'
        )
    spec = engine_registry.find_spec(stage.model, config)
    if not stage.signature:
        log.warning(f"{stage.model} was imported: the promise holds only if it runs as it did for those outputs.")
        # A chat's server needs no limit, and the last stage has nobody to defer a cut-off to.
        unlimited = spec.engine in engine_registry.SERVERS and not spec.completions and not stage.rule
        return engine_registry.sign(spec, Decoding(max_new_tokens=0) if unlimited else Decoding(), hardware)
    pinned = stage.signature.model_dump(include=PINNED)
    located = engine_registry.sign(
        spec.model_copy(update=pinned | spec.model_dump(include=set(pinned), exclude_defaults=True)),
        stage.signature.decoding,
        hardware,
    ).keeping(stage.signature)
    # A local model may move, since its revision vouches for its weights.
    moved = located if located.server else located.model_copy(update={"model": stage.signature.model})
    if changes := stage.signature.differences(moved):
        raise SmallfirstError(
            f"models.toml changes the signature of {stage.model}: {'; '.join(changes)}. Undo that, or record again."
        )
    engine_registry.note_move(stage.model, stage.signature, located)
    return located


def warn_of_lacking_signals(stages: Sequence[Stage]) -> None:
    """For placed stages. A signal that only a running server turns out to lack is named then."""
    for stage, following in pairwise(stages):
        for signal in stage.rule.signals if stage.rule else ():
            of_next = isinstance(signal.paid_call, StartOfNext)
            giver = following if of_next else stage
            assert giver.signature
            engine = StudentEngine if giver.student else engine_registry.engine_class(giver.signature.engine)
            embedding = signal.needs_embeddings or of_next
            if signal.name in engine.lacks or (embedding and not engine.gives_embeddings):
                log.warning(
                    f"The rule of {stage.model} needs {signal.name}, and the {giver.signature.engine} engine gives "
                    f"none, so every input will defer. Run {giver.model} as it was recorded, or fit again."
                )
