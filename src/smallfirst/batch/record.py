"""What a `record` command may change in a recording: its models and its examples."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.progress import log
from smallfirst.core.signature import Decoding
from smallfirst.core.spending import Spending
from smallfirst.core.text import count
from smallfirst.data.template import Template
from smallfirst.engines import registry
from smallfirst.engines.base import Hardware
from smallfirst.engines.spec import Config, ModelSpec
from smallfirst.recording.manifest import Forcing, Manifest, Model
from smallfirst.recording.tables import SCHEMAS, example_row
from smallfirst.recording.writer import Writer, new_model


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
    spending: Spending = field(default_factory=Spending)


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
        signature = registry.sign(spec, job.decoding, job.hardware, job.embeddings and spec.engine != registry.REMOTE)
        if pinned and (changes := pinned.differences(signature)):
            raise SmallfirstError(
                f"The signature of {name} has changed: {'; '.join(changes)}. Its log-probs "
                "would not be comparable. Repeat the earlier settings, or record to a new folder."
            )
        model = models.get(name) or new_model(name, len(models), signature=signature)
        if pinned:
            registry.note_move(name, pinned, signature)
        update = {"signature": signature, "prices": spec.prices or model.prices, "forcing": _forcing(model, job)}
        models[name] = model.model_copy(update=update)
    return tuple(models[name] for name in (names if set(names) == set(models) else models))


def _forcing(model: Model, job: Job) -> Forcing | None:
    assert model.signature
    if model.signature.server or (not job.teacher_force and not job.ensemble):
        return model.forcing
    like = (model.forcing.members[0] if model.forcing else None) or model.signature
    specs = [
        ModelSpec(model=like.model, revision=like.revision),
        *(registry.find_spec(n, job.config) for n in job.ensemble),
    ]
    members = {member.revision: member for member in (registry.sign_for_forcing(s, like, job.hardware) for s in specs)}
    return Forcing(along="reference" if job.teacher_force else "output", members=tuple(members.values()))


def check_prices(models: Sequence[Model]) -> None:
    """For --max-spend."""
    paid = [model for model in models if model.signature and model.signature.takes_key]
    unpriced = [model for model in (paid if any(model.prices for model in models) else models) if not model.prices]
    if unpriced:
        raise SmallfirstError(f"--max-spend needs the prices of {unpriced[0].name}. Give them in models.toml.")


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
    if manifest.traffic is not None:
        raise SmallfirstError(f"{where} holds a gateway's traffic. Record to a new folder, from an export of it.")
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
