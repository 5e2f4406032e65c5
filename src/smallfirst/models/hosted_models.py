"""Where a model that a log or a client names runs, and which cheaper ones its server has."""

import datetime
import json
import os
import re
from collections.abc import Sequence
from contextlib import aclosing, suppress

from smallfirst.core import event_loop
from smallfirst.core.model_signature import Decoding, Server, Signature
from smallfirst.core.output import Output
from smallfirst.core.prices import Prices, output_costs
from smallfirst.core.progress import silenced
from smallfirst.logs.logged_models import undated
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware
from smallfirst.models.list_prices import list_prices
from smallfirst.models.model_config import Config, ModelSpec

ANTHROPIC = "anthropic"
CHEAPER = 0.6  # of the last model's cost, at most
MAX_CANDIDATES = 3
MAX_LISTED = 500
RETIRING_DAYS = 90
AS_IT_CAME = Decoding(max_new_tokens=0, temperature=None)

_OPENAI = re.compile(r"gpt-\d|chatgpt-|o\d(-|$)")
_REASONS_UNASKED = re.compile(r"gpt-[5-9]")  # and then gives no log-probs
_NO_CHAT = re.compile(r"embed|moderation|tts|whisper|transcribe|audio|realtime|image|search|instruct$|codex|guard")


def engine_for(model: str) -> str:
    return ANTHROPIC if undated(model).casefold().startswith("claude") else engine_registry.REMOTE


def locate(name: str, config: Config) -> ModelSpec | None:
    """As models.toml has it, or else at its maker's server, or at the one that the environment names."""
    specs = {own: engine_registry.find_spec(own, config) for own in config}
    known = (spec for own, spec in specs.items() if undated(name) in (undated(own), undated(spec.model)))
    spec = specs.get(name) or next(known, None)
    if spec and (spec.engine or spec.model != name):
        return spec
    engine = engine_for(name)
    if engine != ANTHROPIC and not _OPENAI.match(undated(name)) and not os.environ.get("OPENAI_BASE_URL"):
        return None
    bare = re.sub(r"^(openai|anthropic)/", "", name)
    return (spec or ModelSpec(model=name)).model_copy(update={"engine": engine, "model": bare})


def at_server_of(known: Signature, model: str) -> Signature:
    """Another model there, which gets each request as it came."""
    return known.model_copy(
        update={"model": model, "revision": "", "system": None, "extra": {}, "decoding": AS_IT_CAME}
    )


def prices_of(signature: Signature, config: Config) -> Prices | None:
    priced = (name for name, spec in config.items() if spec.prices)
    named = (name for name in priced if engine_registry.find_spec(name, config).model == signature.model)
    return config[name].prices if (name := next(named, None)) else list_prices(signature)


def spec_of(signature: Signature, prices: Prices | None, **extra: str) -> ModelSpec:
    server = (signature.server or Server()).model_dump()
    fields = {"model": signature.model, "engine": signature.engine, "api": signature.api, "prices": prices}
    return ModelSpec.model_validate(server | fields | {"extra": signature.extra | extra})


def with_own_judge(config: Config, metric: str, name: str, last: Signature, prices: Prices | None) -> Config:
    """A last model that judges in its own task is asked where it runs now."""
    return {**config, name: spec_of(last, prices)} if metric == f"judge:{name}" and last.server else config


def cheaper_models(
    last: Signature, prices: Prices | None, usual: Output, reasons: bool, config: Config
) -> list[dict[str, ModelSpec]]:
    """Each with the ways to ask it, by name, of which the first that the server takes is meant.

    `usual` has a call's tokens and cost. Where the last model `reasons`, it is tried at lower efforts too.
    """
    costs = {}
    for name in _listed(last, config):
        signature = at_server_of(last, name)
        with silenced():
            own = prices_of(signature, config)
        if own and undated(name) != undated(last.model) and not _NO_CHAT.search(name):
            tokens = Output(input_tokens=usual.input_tokens, output_tokens=usual.output_tokens, seconds=0.0)
            costs[name] = float(output_costs([tokens], "money", own)[0]), signature, own
    cheap = sorted((n for n in costs if costs[n][0] <= CHEAPER * (usual.cost or 0)), key=lambda n: (costs[n][0], n))
    cheap = [name for name in cheap if name == undated(name) or undated(name) not in cheap]
    spread = (
        [cheap[place * (len(cheap) - 1) // (MAX_CANDIDATES - 1)] for place in range(MAX_CANDIDATES)] if cheap else []
    )
    found = []
    for name in dict.fromkeys(spread):
        _, signature, own = costs[name]
        ways = {name: spec_of(signature, own)}
        if _REASONS_UNASKED.match(name):
            ways = {name: spec_of(signature, own, reasoning_effort="none"), f"{name}+reasoning": ways[name]}
        found.append(ways)
    if reasons and prices and last.engine != ANTHROPIC:
        found += [
            {f"{last.model}+effort-{one}": spec_of(last, prices, reasoning_effort=one)} for one in ("none", "low")
        ]
    return found


def _listed(last: Signature, config: Config) -> Sequence[str]:
    """What the server lists and will keep for a while, and what models.toml puts there."""
    from smallfirst.models.remote.http_errors import RequestFailed
    from smallfirst.models.remote.remote_engine import RemoteEngine

    specs = (engine_registry.find_spec(name, config) for name in config)
    address = last.server and last.server.base_url
    names = [spec.model for spec in specs if (spec.engine, spec.base_url) == (last.engine, address)]

    async def listing(engine: RemoteEngine) -> bytes:
        query = [("limit", str(MAX_LISTED))] if last.engine == ANTHROPIC else []
        async with aclosing(await engine.client.pass_on("GET", "/models", query, {}, b"")) as response:
            with engine.client.failing():
                return await response.aread()

    soon = str(datetime.date.today() + datetime.timedelta(RETIRING_DAYS))
    with (
        engine_registry.loaded(last, Hardware()) as engine,
        suppress(RequestFailed, ValueError, LookupError, TypeError, AttributeError),
    ):
        assert isinstance(engine, RemoteEngine)
        models = json.loads(event_loop.wait_for(listing(engine)))["data"][:MAX_LISTED]
        names += [str(model["id"]) for model in models if str(model.get("shutdown_date") or soon) >= soon]
    return list(dict.fromkeys(names))
