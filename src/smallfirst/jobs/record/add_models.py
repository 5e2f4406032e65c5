"""Adding models to a recording of any origin, whose examples stay as they are."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow.compute as pc

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Decoding
from smallfirst.data.audio import MAX_NEW_TOKENS
from smallfirst.jobs.record.record_options import RecordOptions, plan_models, priced
from smallfirst.models import engine_registry
from smallfirst.models.model_config import Config, ModelSpec
from smallfirst.recording.manifest import Manifest, RecordedModel
from smallfirst.recording.reader import RecordingReader


def models_to_run(manifest: Manifest, names: Sequence[str]) -> list[str]:
    """An imported model may be named for its place in the order, and is not asked again."""
    imported = {model.name for model in manifest.models if not model.signature}
    if imported >= set(names):
        raise SmallfirstError(
            f"The outputs of {names[0]} were imported. Name a model to add. To ask {names[0]} again, give it another "
            "name in models.toml."
        )
    return [name for name in names if name not in imported]


def plan_additions(
    manifest: Manifest, names: Sequence[str], job: RecordOptions, flags: dict[str, object]
) -> tuple[RecordedModel, ...]:
    """New models go before the last, which stays the one to measure against, unless `names` orders them all.

    `flags` are the fields of the decoding that the user set.
    """
    planned = manifest
    for name in models_to_run(manifest, names):
        decoding = _decoding(manifest, name, job).model_copy(update=flags)
        models = plan_models(planned, [name], replace(job, decoding=decoding, config=_config(manifest, name, job)))
        planned = planned.model_copy(update={"models": models})
    by_name = {model.name: model for model in planned.models}
    if set(names) == set(by_name):
        return tuple(by_name[name] for name in names)
    last = by_name.pop(manifest.models[-1].name)
    return priced((*by_name.values(), last))


def _decoding(manifest: Manifest, name: str, job: RecordOptions) -> Decoding:
    """A model keeps its own. On traffic, each request's settings rule, and elsewhere those of the last model."""
    signatures = {model.name: model.signature for model in manifest.models if model.signature}
    if name in signatures:
        return signatures[name].decoding
    is_remote = engine_registry.find_spec(name, job.config).engine in engine_registry.SERVERS
    if manifest.imported_from or manifest.traffic is not None:
        return Decoding(max_new_tokens=0 if is_remote else MAX_NEW_TOKENS)
    limited = [signature.decoding for signature in signatures.values() if signature.decoding.max_new_tokens]
    return limited[-1] if limited else Decoding(choices=next(iter(signatures.values())).decoding.choices)


def _config(manifest: Manifest, name: str, job: RecordOptions) -> Config:
    """Where a gateway sent prompts to /completions, a server that joins gets them there too."""
    signatures = {model.name: model.signature for model in manifest.models}
    like = signatures.get(name) or signatures[manifest.models[-1].name]
    spec = job.config.get(name) or ModelSpec(model=name)
    if manifest.traffic is None or not like or not like.completions or spec.completions is not None:
        return job.config
    is_remote = engine_registry.find_spec(name, job.config).engine in engine_registry.SERVERS
    return {**job.config, name: spec.model_copy(update={"completions": True})} if is_remote else job.config


def require_inputs(reader: RecordingReader) -> None:
    if not reader.manifest.models or not reader.rows("examples"):
        raise SmallfirstError(f"{reader.path} has no examples yet. Repeat the command that was to make it.")
    for table in reader.chunks("examples", ["prompt", "messages", "audio"]):
        if sum(len(column) - column.null_count for column in table.columns) < len(table):
            raise SmallfirstError(
                f"{reader.path} has examples without their inputs, so no model can be asked. Import it again with them."
            )


def keeps_qualities(reader: RecordingReader, models: Sequence[RecordedModel], metric: str | None) -> bool:
    """Whether imported qualities stay, and only the new outputs are scored. Refuses what would mix two measures."""
    manifest = reader.manifest
    scoring = manifest.scoring
    if not manifest.imported_from:
        return False
    has_references = any(
        len(pc.list_flatten(table["references"])) for table in reader.chunks("examples", ["references"])
    )
    if not has_references and not scoring.agreement_with and not metric:
        raise SmallfirstError(
            f"The qualities in {reader.path} came without references, so a new model cannot be scored like the others. "
            f"Import it again with references, or name a --metric to score all by agreement with {models[-1].name}."
        )
    same_baseline = has_references or scoring.agreement_with == models[-1].name
    if same_baseline and (metric is None or scoring.metric in (None, metric)):
        return True
    require_texts(reader)
    return False


def require_texts(reader: RecordingReader) -> None:
    for model in reader.manifest.models:
        for table in reader.chunks(model.outputs, ["text", "tool_calls", "error"]):
            lacking = pc.and_(pc.and_(table["text"].is_null(), table["tool_calls"].is_null()), table["error"].is_null())
            if pc.any(lacking).as_py():
                raise SmallfirstError(
                    f"{model.name} has qualities without texts, which cannot be scored again. Keep the recording's "
                    "metric and its last model."
                )
