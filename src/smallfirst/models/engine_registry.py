"""The engines by name, and the choice among them."""

import gc
import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.progress import log
from smallfirst.models import python_functions
from smallfirst.models.engine import Engine, Hardware, Unsupported
from smallfirst.models.model_config import Config, ModelSpec
from smallfirst.models.person import PERSON, Person
from smallfirst.models.ray_engine import PooledEngine

REMOTE = "openai"
SERVERS = (REMOTE, "anthropic")
CLASSIFIER = "classifier"

ENTRY_POINTS = "smallfirst.engines"

Entry = type[Engine] | tuple[str, str, str | None]  # the class, or its module, its name and the extra that it needs

ENGINES: dict[str, Entry] = {
    "ct2": ("smallfirst.models.local.ct2_engine", "CTranslate2Engine", "local"),
    "transformers": ("smallfirst.models.local.transformers_engine", "TransformersEngine", "local"),
    REMOTE: ("smallfirst.models.remote.remote_engine", "RemoteEngine", None),
    "anthropic": ("smallfirst.models.remote.anthropic_engine", "AnthropicEngine", "anthropic"),
    CLASSIFIER: ("smallfirst.models.local.hub_classifier", "HubClassifier", "local"),
    python_functions.PYTHON: python_functions.FunctionEngine,
    PERSON: Person,
}
SPEECH = {  # what runs Whisper under the same names
    "ct2": ("smallfirst.models.local.ct2_whisper", "CTranslate2Whisper"),
    "transformers": ("smallfirst.models.local.transformers_whisper", "TransformersWhisper"),
}
BUILT_IN = tuple(ENGINES)
FASTEST_FIRST = ("ct2", "transformers")
_ADDRESS = re.compile(r"@((?:\w+://|[^@]*:\d|localhost).*)")  # some models' names hold an @ too


def register_engine(name: str, engine: type[Engine]) -> None:
    """Let `NAME:MODEL` name a model that `engine` runs. A package can do so with an entry point instead."""
    if not re.fullmatch(r"[a-z][a-z0-9_-]+", name) or name in BUILT_IN:
        raise SmallfirstError(f"An engine cannot be called {name!r}. Choose a new name in small letters.")
    if not (isinstance(engine, type) and issubclass(engine, Engine)):
        raise SmallfirstError(f"{engine!r} is no engine. Give a subclass of smallfirst.Engine.")
    ENGINES[name] = engine


def _known() -> dict[str, Entry]:
    return {point.name: (point.module, point.attr, None) for point in entry_points(group=ENTRY_POINTS)} | ENGINES


def engine_entry(name: str) -> Entry:
    entry = ENGINES.get(name) or _known().get(name)
    if not entry:
        raise unknown("engine", name, _known())
    return entry


def engine_class(name: str) -> type[Engine]:
    entry = engine_entry(name)
    if not isinstance(entry, tuple):
        return entry
    module, attribute, extra = entry
    if extra:
        require_extra(extra, "Running a local model" if extra == "local" else f"The engine {name}")
    engine: type[Engine] = getattr(importlib.import_module(module), attribute)
    return engine


def find_spec(name: str, config: Config) -> ModelSpec:
    """The entry of models.toml with this name, or else `[ENGINE:]MODEL` or `openai:NAME@URL`."""
    spec = config.get(name) or ModelSpec(model=name)
    if spec.model == PERSON and not spec.engine:
        return spec.model_copy(update={"engine": PERSON})
    prefix, colon, rest = spec.model.partition(":")
    if prefix not in SERVERS and (spec.engine in SERVERS or (spec.base_url and not spec.engine)):
        return spec.model_copy(update={"engine": spec.engine or REMOTE})  # a server's names may hold colons
    if not colon or Path(spec.model).is_dir():
        return spec
    engine_entry(prefix)
    spec = spec.model_copy(update={"engine": prefix, "model": rest})
    if prefix in SERVERS and (address := _ADDRESS.search(rest)):
        spec = spec.model_copy(update={"model": rest[: address.start()], "base_url": address[1]})
    if not spec.model:
        raise SmallfirstError(f"No model is named after {prefix}:. Write it as {prefix}:NAME.")
    return spec


def public_name(name: str) -> str:
    """A model's name as a gateway's clients see it, without its engine or address."""
    prefix, colon, rest = name.partition(":")
    return _ADDRESS.sub("", rest) if colon and (prefix in ENGINES or prefix in _known()) else name


def sign(spec: ModelSpec, decoding: Decoding, hardware: Hardware, embeddings: bool = False) -> Signature:
    """The signature under the engine that `spec` names, or else under the fastest that can do the job."""
    names = [spec.engine] if spec.engine else [CLASSIFIER] if _is_classifier(spec) else list(FASTEST_FIRST)
    if spec.labels and not engine_class(names[0]).classifies:
        raise SmallfirstError(f"{spec.model} is no classifier, and so takes no labels. Name them in its prompt.")
    able = [name for name in names if not embeddings or engine_class(name).gives_embeddings]
    if not able:
        raise SmallfirstError(f"The {spec.engine} engine gives no embeddings. Use transformers:{spec.model}.")
    for name in able[:-1]:
        try:
            return engine_class(name).sign(spec, decoding, hardware)
        except Unsupported as reason:
            log.info(f"Not using {name}: {reason}")
    return engine_class(able[-1]).sign(spec, decoding, hardware)


def _is_classifier(spec: ModelSpec) -> bool:
    require_extra("local", "Running a local model")
    from smallfirst.models.checkpoints import fetch

    kinds = fetch(spec.model, spec.revision).settings().get("architectures") or ()
    return any(kind.endswith("ForSequenceClassification") for kind in kinds)


def note_move(name: str, before: Signature, after: Signature) -> None:
    if before.server and after.server and before.server.base_url != after.server.base_url:
        log.warning(f"{name} has another address. Its log-probs are comparable only from the same kind of server.")


def sign_for_forcing(spec: ModelSpec, like: Signature, hardware: Hardware) -> Signature:
    """Teacher forcing needs whole distributions, so it runs on transformers, at the precision nearest to `like`'s."""
    require_extra("local", "Teacher forcing")
    from smallfirst.models.local.transformers_engine import nearest_precision

    update = {"engine": "transformers", "precision": nearest_precision(like.precision, hardware), "system": like.system}
    return sign(spec.model_copy(update=update), Decoding(language=like.decoding.language), hardware).with_loops()


def load(signature: Signature, hardware: Hardware) -> Engine:
    if hardware.pool and engine_class(signature.engine).travels:
        return PooledEngine(signature, hardware, partial(_load_on_worker, signature, engine_entry(signature.engine)))
    engine = engine_class(signature.engine)
    if signature.engine in SPEECH and _is_speech(signature):
        module, attribute = SPEECH[signature.engine]
        engine = getattr(importlib.import_module(module), attribute)
    return engine(signature, hardware)


def _is_speech(signature: Signature) -> bool:
    from smallfirst.models.checkpoints import fetch
    from smallfirst.models.local.whisper_features import is_whisper

    return is_whisper(fetch(signature.model, signature.revision))


def _load_on_worker(signature: Signature, entry: Entry, hardware: Hardware) -> Engine:
    ENGINES[signature.engine] = entry  # which the caller may have registered itself
    return load(signature, hardware)


@contextmanager
def loaded(signature: Signature, hardware: Hardware) -> Iterator[Engine]:
    """An engine whose memory is given back on leaving."""
    engine = load(signature, hardware)
    try:
        yield engine
    finally:
        vars(engine).clear()
        if not signature.server:
            gc.collect()
