"""Running each model once over the examples, into a recording."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.progress import log, progress
from smallfirst.core.signature import Decoding
from smallfirst.core.text import count
from smallfirst.data.template import Template
from smallfirst.engines import registry
from smallfirst.engines.base import Hardware
from smallfirst.engines.spec import Config, ModelSpec
from smallfirst.recording.manifest import Forcing, Manifest, Model
from smallfirst.recording.tables import SCHEMAS, example_row, examples_of, outputs_table
from smallfirst.recording.writer import Writer, new_model

WINDOW = 4096  # examples that are sorted into batches together


@dataclass(frozen=True)
class Job:
    """How the models of one `record` command run."""

    config: Config
    decoding: Decoding
    precision: str | None
    embeddings: bool
    hardware: Hardware
    teacher_force: bool = False
    ensemble: Sequence[str] = ()


def plan_models(manifest: Manifest, names: Sequence[str], job: Job) -> tuple[Model, ...]:
    """The recording's models once `names` have joined. A changed signature is refused."""
    models = {model.name: model for model in manifest.models}
    for name in names:
        spec = registry.find_spec(name, job.config)
        spec = spec.model_copy(update={"precision": spec.precision or job.precision})
        pinned = models[name].signature if name in models else None
        if pinned and not (job.embeddings and not registry.engine_class(pinned.engine).gives_embeddings):
            if spec.engine in (None, pinned.engine):
                spec = spec.model_copy(
                    update={"engine": pinned.engine, "precision": spec.precision or pinned.precision}
                )
            if spec.model == pinned.model:
                spec = spec.model_copy(update={"revision": spec.revision or pinned.revision})
        signature = registry.sign(spec, job.decoding, job.hardware, job.embeddings)
        if pinned and signature != pinned:
            raise SmallfirstError(
                f"The signature of {name} has changed: {'; '.join(pinned.differences(signature))}. Its log-probs "
                "would not be comparable. Repeat the earlier settings, or record to a new folder."
            )
        model = models.get(name) or new_model(name, len(models), signature=signature)
        models[name] = model.model_copy(update={"prices": spec.prices or model.prices, "forcing": _forcing(model, job)})
    return tuple(models[name] for name in (names if set(names) == set(models) else models))


def _forcing(model: Model, job: Job) -> Forcing | None:
    if not job.teacher_force and not job.ensemble:
        return model.forcing
    assert model.signature
    like = (model.forcing.members[0] if model.forcing else None) or model.signature
    specs = [
        ModelSpec(model=like.model, revision=like.revision),
        *(registry.find_spec(n, job.config) for n in job.ensemble),
    ]
    members = {member.revision: member for member in (registry.sign_for_forcing(s, like, job.hardware) for s in specs)}
    return Forcing(along="reference" if job.teacher_force else "output", members=tuple(members.values()))


def store_models(writer: Writer, template: Template, models: tuple[Model, ...]) -> None:
    """Uncertainties from another ensemble or along other answers are dropped, to be made again."""
    stale = {
        old.uncertainty
        for old in writer.manifest.models
        for new in models
        if new.name == old.name and new.forcing != old.forcing
    }
    tables = {name: parts for name, parts in writer.manifest.tables.items() if name not in stale}
    writer.update(template=template, models=models, tables=tables)


def check_template(manifest: Manifest, template: Template, where: str) -> None:
    if manifest.imported_from:
        raise SmallfirstError(f"{where} holds imported outputs, whose settings are unknown. Record to a new folder.")
    if manifest.models and manifest.template != template:
        raise SmallfirstError(
            f"The template of {where} has changed: {'; '.join(manifest.template.differences(template))}. "
            "Repeat the earlier --template, --task and --shots, or record to a new folder."
        )


def store_examples(writer: Writer, examples: Sequence[Example]) -> None:
    """An earlier example stays unless the new ones have its id or its input. No output is ever removed."""
    new = pa.Table.from_pylist([example_row(example) for example in examples], schema=SCHEMAS["examples"])
    old = writer.table("examples")
    same_id, same_input = (pc.is_in(old[name], value_set=new[name]).to_numpy() for name in ("id", "key"))
    changed = int((same_id & ~same_input).sum())
    if 2 * changed > same_id.sum():
        first = old.filter(same_id & ~same_input)["id"][0]
        raise SmallfirstError(
            f"{writer.path} holds other inputs under the same ids, such as {first}. "
            "Record this data to a new folder, or give its rows ids of their own."
        )
    if changed:
        log.warning(f"The input of {count(changed, 'example')} has changed since it was recorded, and is run again.")
    merged = pa.concat_tables([old.filter(~same_id & ~same_input), new])
    if not merged.equals(old):
        writer.replace("examples", merged)


def run_model(writer: Writer, model: Model, job: Job) -> None:
    """Make the outputs that are missing. Each batch is on disk before the next is waited for."""
    assert model.signature
    examples = writer.table("examples")
    recorded = writer.outputs(model, examples)
    done = recorded.has("text", "decoder_embedding") if job.embeddings else recorded.has("text")
    if (recorded.has("text") & ~done).any():
        writer.update(tables=writer.without_qualities())  # a second run may not give the very same texts
    left = examples.filter(~done)
    by_key = dict(zip(left["key"].to_pylist(), examples_of(left), strict=True))
    all_keys, missing = list(by_key), list(by_key.values())
    if not missing:
        return
    errors = []
    with registry.loaded(model.signature, job.hardware) as engine, progress(model.name, len(missing)) as advance:
        for start in range(0, len(missing), WINDOW):
            window = missing[start : start + WINDOW]
            for finished in engine.generate(window, embeddings=job.embeddings):
                keys = [all_keys[start + position] for position, _ in finished]
                writer.append(model.outputs, outputs_table(keys, [output for _, output in finished]))
                errors += [f"example {window[position].id}: {out.error}" for position, out in finished if out.error]
                advance(len(finished))
    writer.merge(model.outputs)
    if errors:
        log.warning(f"{model.name} gave no output for {count(len(errors), 'example')}. The first is {errors[0]}")
