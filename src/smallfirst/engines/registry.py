"""The engines by name, and the choice among them."""

import gc
import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.imports import require_extra
from smallfirst.core.progress import log
from smallfirst.core.signature import Decoding, Signature
from smallfirst.engines.base import Engine, Hardware, Unsupported
from smallfirst.engines.spec import Config, ModelSpec

REMOTE = "openai"

# Name: (module, class, extra)
ENGINES: dict[str, tuple[str, str, str | None]] = {
    "ct2": ("smallfirst.engines.ct2", "CTranslate2Engine", "local"),
    "transformers": ("smallfirst.engines.transformers", "TransformersEngine", "local"),
    REMOTE: ("smallfirst.engines.remote.engine", "RemoteEngine", None),
}
FASTEST_FIRST = ("ct2", "transformers")
_ADDRESS = re.compile(r"@((?:\w+://|[^@]*:\d|localhost).*)")  # some models' names hold an @ too


def engine_class(name: str) -> type[Engine]:
    if name not in ENGINES:
        raise unknown("engine", name, ENGINES)
    module, attribute, extra = ENGINES[name]
    if extra:
        require_extra(extra, "Running a local model")
    found: type[Engine] = getattr(importlib.import_module(module), attribute)
    return found


def find_spec(name: str, config: Config) -> ModelSpec:
    """The entry of models.toml with this name, or else `[ENGINE:]MODEL` or `openai:NAME@URL`."""
    spec = config.get(name) or ModelSpec(model=name)
    prefix, colon, rest = spec.model.partition(":")
    if prefix != REMOTE and (spec.engine == REMOTE or (spec.base_url and not spec.engine)):
        return spec.model_copy(update={"engine": REMOTE})  # a server's names may hold colons
    if not colon or Path(spec.model).is_dir():
        return spec
    if prefix not in ENGINES:
        raise unknown("engine", prefix, ENGINES)
    spec = spec.model_copy(update={"engine": prefix, "model": rest})
    if prefix == REMOTE and (found := _ADDRESS.search(rest)):
        spec = spec.model_copy(update={"model": rest[: found.start()], "base_url": found[1]})
    if not spec.model:
        raise SmallfirstError(f"No model is named after {prefix}:. Write it as {prefix}:NAME.")
    return spec


def public_name(name: str) -> str:
    """A model's name as a gateway's clients see it, without its engine or address."""
    prefix, _, rest = name.partition(":")
    return _ADDRESS.sub("", rest) if prefix in ENGINES else name


def sign(spec: ModelSpec, decoding: Decoding, hardware: Hardware, embeddings: bool = False) -> Signature:
    """The signature under the engine that `spec` names, or else under the fastest that can do the job."""
    names = [spec.engine] if spec.engine else list(FASTEST_FIRST)
    able = [name for name in names if not embeddings or engine_class(name).gives_embeddings]
    if not able:
        raise SmallfirstError(f"The {spec.engine} engine gives no embeddings. Use transformers:{spec.model}.")
    for name in able[:-1]:
        try:
            return engine_class(name).sign(spec, decoding, hardware)
        except Unsupported as reason:
            log.info(f"Not using {name}: {reason}")
    return engine_class(able[-1]).sign(spec, decoding, hardware)


def note_move(name: str, before: Signature, after: Signature) -> None:
    if before.server and after.server and before.server.base_url != after.server.base_url:
        log.warning(f"{name} has another address. Its log-probs are comparable only from the same kind of server.")


def sign_for_forcing(spec: ModelSpec, like: Signature, hardware: Hardware) -> Signature:
    """Teacher forcing needs whole distributions, so it runs on transformers, at the precision nearest to `like`'s."""
    require_extra("local", "Teacher forcing")
    from smallfirst.engines.transformers.engine import nearest_precision

    update = {"engine": "transformers", "precision": nearest_precision(like.precision, hardware), "system": like.system}
    return sign(spec.model_copy(update=update), Decoding(language=like.decoding.language), hardware)


def load(signature: Signature, hardware: Hardware) -> Engine:
    if hardware.pool:
        from smallfirst.engines.pooled import PooledEngine

        return PooledEngine(signature, hardware)
    return engine_class(signature.engine).load(signature, hardware)


@contextmanager
def loaded(signature: Signature, hardware: Hardware) -> Iterator[Engine]:
    """An engine whose memory is given back on leaving."""
    engine = load(signature, hardware)
    try:
        yield engine
    finally:
        vars(engine).clear()
        gc.collect()
