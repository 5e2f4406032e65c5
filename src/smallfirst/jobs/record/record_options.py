"""What a `record` command may change in a recording: its models and its examples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa

from smallfirst.core.arrays import Mask
from smallfirst.core.cpu_cores import cores
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.formatting import count
from smallfirst.core.hashing import digest
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.money_formatting import format_money
from smallfirst.core.prices import Prices
from smallfirst.core.progress import log
from smallfirst.core.spending import Spending
from smallfirst.core.temp_storage import DiskDict, DiskSet, chunks
from smallfirst.data.failed_rows import FailedRows
from smallfirst.data.row import as_text
from smallfirst.data.template import Template
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware
from smallfirst.models.list_prices import list_prices
from smallfirst.models.local.devices import CORE_HOUR
from smallfirst.models.model_config import Config, ModelSpec
from smallfirst.models.person import is_person
from smallfirst.recording.manifest import Forcing, Manifest, RecordedModel
from smallfirst.recording.parquet_parts import examples_table
from smallfirst.recording.reader import CHUNK
from smallfirst.recording.writer import RecordingWriter, new_model
from smallfirst.task.answer_fields import FieldRules


@dataclass(frozen=True)
class RecordOptions:
    """How the models of one `record` command run."""

    config: Config
    decoding: Decoding
    precision: str | None
    embeddings: bool
    hardware: Hardware
    teacher_force: bool = False
    ensemble: Sequence[str] = ()
    failures: FailedRows = field(default_factory=FailedRows)
    spending: Spending = field(default_factory=Spending)
    samples: int | None = None
    verifier: str | None = None
    fields: FieldRules = field(default_factory=dict)
    _left_out: DiskSet = field(default_factory=DiskSet)

    def leave_out(self, example: Example, error: str) -> None:
        """An example is listed once, however many models fail on it."""
        if self._left_out.add(example.id):
            self.failures.add(example.id, error)


def unreached(model: str) -> str:
    """How the error starts of an example that a model's server turned away."""
    return f"{model} lacks example "


def decoding_of(
    max_new_tokens: int | None, beams: int, choices: Sequence[object] | None, language: str | None, timestamps: bool
) -> Decoding:
    language = language and language.casefold()
    if choices is None:
        limit = max_new_tokens or Decoding().max_new_tokens
        return Decoding(max_new_tokens=limit, beams=beams, language=language, timestamps=timestamps or None)
    answers = tuple(as_text(choice).strip() for choice in (choices.split(",") if isinstance(choices, str) else choices))
    if len(answers) < 2 or len(set(answers)) < len(answers) or not all(answers):
        raise SmallfirstError(f"--choices is {list(answers)}. Give two or more different answers, such as A,B,C.")
    if beams > 1:
        raise SmallfirstError("--choices scores every answer, so there is nothing for --beams to search. Drop one.")
    return Decoding(choices=answers, language=language)


def plan_models(manifest: Manifest, names: Sequence[str], job: RecordOptions) -> tuple[RecordedModel, ...]:
    """The recording's models once `names` have joined. A changed signature is refused."""
    models = {model.name: model for model in manifest.models}
    for name in names:
        spec = engine_registry.find_spec(name, job.config)
        spec = spec.model_copy(update={"precision": spec.precision or job.precision})
        pinned = models[name].signature if name in models else None
        if pinned and not (job.embeddings and not engine_registry.engine_class(pinned.engine).gives_embeddings):
            if spec.engine in (None, pinned.engine):
                spec = spec.model_copy(
                    update={"engine": pinned.engine, "precision": spec.precision or pinned.precision}
                )
            if spec.model == pinned.model:
                spec = spec.model_copy(update={"revision": spec.revision or pinned.revision})
        decoding = job.decoding.model_copy(update={"thinking_tokens": pinned and pinned.decoding.thinking_tokens})
        signature = engine_registry.sign(
            spec, decoding, job.hardware, job.embeddings and spec.engine not in engine_registry.SERVERS
        )
        signature = with_wording(signature, manifest.template).keeping(pinned)
        if pinned and (changes := pinned.differences(signature)):
            raise SmallfirstError(
                f"The signature of {name} has changed: {'; '.join(changes)}. Its log-probs "
                "would not be comparable. Repeat the earlier settings, or record to a new folder."
            )
        model = models.get(name) or new_model(name, len(models), signature=signature)
        if pinned:
            engine_registry.note_move(name, pinned, signature)
        prices = spec.prices or model.prices or list_prices(signature)
        update = {"signature": signature, "prices": prices, "forcing": _forcing(model, job)}
        models[name] = model.model_copy(update=update)
    return priced(tuple(models[name] for name in (names if set(names) == set(models) else models)))


def with_wording(signature: Signature, template: Template) -> Signature:
    skips = engine_registry.engine_class(signature.engine).classifies and any(template.wording)
    return signature.model_copy(update={"wording": template.wording}) if skips else signature


def priced(models: tuple[RecordedModel, ...]) -> tuple[RecordedModel, ...]:
    """A person's time is money. Beside money, a classifier's seconds are priced as a student's are."""
    *earlier, last = models
    if is_person(last.signature) and not last.prices:
        log.info("A person's answer is priced at 1. State its cost in models.toml: [models.person] prices.per_answer.")
        last = last.model_copy(update={"prices": Prices(per_answer=1)})
    for index, model in enumerate(earlier):
        signature = model.signature
        if not last.prices or model.prices or not signature or signature.server or is_person(signature):
            continue
        if is_person(last.signature) or engine_registry.engine_class(signature.engine).classifies:
            price = format_money(CORE_HOUR)
            log.info(f"{model.name} is priced at {price} an hour for each core. Give others in models.toml.")
            earlier[index] = model.model_copy(update={"prices": Prices(per_hour=CORE_HOUR * cores())})
    return (*earlier, last)


def _forcing(model: RecordedModel, job: RecordOptions) -> Forcing | None:
    assert model.signature
    if model.signature.server or (not job.teacher_force and not job.ensemble):
        return model.forcing
    like = (model.forcing.members[0] if model.forcing else None) or model.signature
    specs = [
        ModelSpec(model=like.model, revision=like.revision),
        *(engine_registry.find_spec(n, job.config) for n in job.ensemble),
    ]
    members = {
        member.revision: member for member in (engine_registry.sign_for_forcing(s, like, job.hardware) for s in specs)
    }
    return Forcing(along="reference" if job.teacher_force else "output", members=tuple(members.values()))


def check_prices(models: Sequence[RecordedModel]) -> None:
    """For --max-spend."""
    paid = [model for model in models if model.signature and model.signature.takes_key]
    unpriced = [model for model in (paid if any(model.prices for model in models) else models) if not model.prices]
    if unpriced:
        raise SmallfirstError(f"--max-spend needs the prices of {unpriced[0].name}. Give them in models.toml.")


def store_models(writer: RecordingWriter, template: Template, models: tuple[RecordedModel, ...]) -> None:
    """Uncertainties from another ensemble or along other answers are dropped, to be made again."""
    for old, new in ((old, new) for old in writer.manifest.models for new in models if old.name == new.name):
        repriced = old.prices and new.prices != old.prices
        if repriced and any(
            len(table["sample_cost"].drop_null()) for table in writer.chunks(old.outputs, ["sample_cost"])
        ):
            raise SmallfirstError(f"The samples of {old.name} were costed at other prices. Record to a new folder.")
    if any(is_person(model.signature) for model in models[:-1]):
        raise SmallfirstError("A person cannot defer. Name person last.")
    stale = {
        old.uncertainty
        for old in writer.manifest.models
        for new in models
        if new.name == old.name and new.forcing != old.forcing
    }
    tables = {name: parts for name, parts in writer.manifest.tables.items() if name not in stale}
    writer.update(template=template, models=models, tables=tables)


def check_template(manifest: Manifest, template: Template, where: str) -> None:
    to_add = f"Record to a new folder, or add a model with: smallfirst record {where} -m MODEL"
    if manifest.imported_from:
        raise SmallfirstError(f"{where} holds imported outputs, and takes no other data. {to_add}")
    if manifest.traffic is not None:
        raise SmallfirstError(f"{where} holds a gateway's traffic, and takes no other data. {to_add}")
    if manifest.models and manifest.template != template:
        raise SmallfirstError(
            f"The template of {where} has changed: {'; '.join(manifest.template.differences(template))}. "
            "Repeat the earlier --template, --task and --shots, or record to a new folder."
        )


def store_examples(writer: RecordingWriter, examples: Iterable[Example]) -> None:
    """An earlier example stays unless the new ones have its id or its input. No output is ever removed."""

    def new() -> Iterator[pa.Table]:
        for some in chunks(examples, CHUNK):
            yield examples_table(some)

    if not writer.rows("examples"):
        writer.replace("examples", new())
        return
    ids, keys, rows = DiskDict(), DiskDict(), 0
    for table in new():
        ids.update((row["id"], digest(row)) for row in table.to_pylist())
        keys.update((key, True) for key in table["key"].to_pylist())
        rows += len(table)

    def old() -> Iterator[tuple[pa.Table, list[str | None], Mask, Mask]]:
        for table in writer.chunks("examples"):
            digests, same_input = ids.get(table["id"].to_pylist()), keys.get(table["key"].to_pylist())
            yield table, digests, np.array(digests, dtype=bool), np.array(same_input, dtype=bool)

    shared = changed = equal = replaced = 0
    first = None
    for table, digests, same_id, same_input in old():
        other = same_id & ~same_input
        shared, changed, replaced = (
            shared + same_id.sum(),
            changed + other.sum(),
            replaced + (same_id | same_input).sum(),
        )
        equal += sum(digest(row) == theirs for row, theirs in zip(table.to_pylist(), digests, strict=True))
        first = first or next(iter(table["id"].filter(other).to_pylist()), None)
    if 2 * changed > shared:
        raise SmallfirstError(
            f"{writer.path} holds other inputs under the same ids, such as {first}. "
            "Record this data to a new folder, or give its rows ids of their own."
        )
    if changed:
        log.warning(f"The input of {count(changed, 'example')} has changed since it was recorded, and is run again.")
    if not equal == rows == replaced:
        kept = (table.filter(~same_id & ~same_input) for table, _, same_id, same_input in old())
        writer.replace("examples", chain(kept, new()))
