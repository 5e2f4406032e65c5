"""`record --samples` and `--verifier`: adding paid signals to the outputs that lack them."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from smallfirst.cascade.runtime import paid_signals
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.formatting import count
from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.core.progress import log, progress
from smallfirst.core.request import Request
from smallfirst.core.spending import Account
from smallfirst.core.temp_storage import DiskDict, DiskSet, chunks
from smallfirst.jobs.record.record_options import RecordOptions, unreached
from smallfirst.models import engine_registry
from smallfirst.models.engine import Engine, Needs
from smallfirst.models.generate import within_budget
from smallfirst.models.list_prices import list_prices
from smallfirst.recording.manifest import RecordedModel, Verifier
from smallfirst.recording.parquet_parts import examples_of, outputs_table
from smallfirst.recording.writer import RecordingWriter

CHUNK = 64  # outputs that are stored together
MAX_SAMPLES = 128  # the most that servers take for `n`


def check_extras(models: Sequence[RecordedModel], job: RecordOptions) -> Verifier | None:
    """Every mistake is found before a model runs. Gives the verifier, signed."""
    if job.samples and not 1 <= job.samples <= MAX_SAMPLES:
        raise SmallfirstError(f"--samples is {job.samples}. Give a whole number from 1 to {MAX_SAMPLES}.")
    if job.samples and not any(map(_can_sample, models[:-1] or models)):
        raise SmallfirstError(
            "--samples needs a model on a server before the last. A local one is greedy, and has log-probs."
        )
    if not job.verifier:
        return None
    spec = engine_registry.find_spec(job.verifier, job.config)
    signature = paid_signals.sign_verifier(spec, job.hardware)
    verifier = Verifier(name=job.verifier, signature=signature, prices=spec.prices or list_prices(signature))
    if job.spending.limit is not None and verifier.signature.takes_key and not verifier.prices:
        raise SmallfirstError(f"--max-spend needs the prices of the verifier {job.verifier}. Give them in models.toml.")
    for earlier in (model.verifier for model in models if model.verifier):
        if (earlier.name, earlier.prices) != (verifier.name, verifier.prices) or earlier.signature.differences(
            verifier.signature
        ):
            raise SmallfirstError(
                f"The verdicts here are by {earlier.name}, as it was then set up. Record to a new folder."
            )
    return verifier


def _can_sample(model: RecordedModel) -> bool:
    return bool(model.signature and engine_registry.engine_class(model.signature.engine).honours_settings)


def add_extras(writer: RecordingWriter, names: Sequence[str], job: RecordOptions) -> None:
    """For each named model but the last, which has no rule."""
    everyone = writer.manifest.models
    verifier = check_extras(everyone, job)
    for model in (model for model in everyone[:-1] or everyone if model.name in names):
        if job.samples and _can_sample(model):
            _add_samples(writer, model, job, job.samples)
        if verifier:
            _add_verdicts(writer, model, job, verifier)


def _add_samples(writer: RecordingWriter, model: RecordedModel, job: RecordOptions, samples: int) -> None:
    signature = model.signature
    assert signature
    _add(
        writer,
        model,
        Account(job.spending, model.name, signature, model.prices),
        job,
        f"Samples of {model.name}",
        lambda output: len(output.samples or ()) < samples,
        lambda requests, outputs: paid_signals.sampling(requests, outputs, samples, signature, model.prices),
    )


def _add_verdicts(writer: RecordingWriter, model: RecordedModel, job: RecordOptions, verifier: Verifier) -> None:
    verified = model.model_copy(update={"verifier": verifier})
    writer.update(models=tuple(verified if other.name == model.name else other for other in writer.manifest.models))
    _add(
        writer,
        model,
        Account(job.spending, verifier.name, verifier.signature, verifier.prices),
        job,
        f"Verdicts on {model.name}",
        lambda output: output.verdict is None,
        lambda requests, outputs: paid_signals.verifying(requests, outputs, verifier.prices),
        Needs(logprobs=True),
    )


def _add(
    writer: RecordingWriter,
    model: RecordedModel,
    account: Account,
    job: RecordOptions,
    title: str,
    lacks: Callable[[Output], bool],
    calls_for: Callable[[Sequence[Request], Sequence[Output]], paid_signals.Calls],
    needs: Needs = Needs(logprobs=False),
) -> None:
    """Each output is stored again with what it has gained, and the later row counts."""
    waiting = _lacking(writer, model, lacks)
    still_lacking = 0
    with (
        engine_registry.loaded(account.signature, replace(job.hardware, pool=None)) as engine,
        progress(title, None) as advance,
    ):
        for pairs in chunks(waiting, CHUNK):
            examples = [example for example, _ in pairs]
            outputs = [output for _, output in pairs]
            replies = _perform(calls_for(examples, outputs), engine, account, needs)
            if replies is None:
                break
            if error := next((reply.error for reply in replies if reply.was_turned_away), None):
                for example in (example for example, output in pairs if lacks(output)):
                    job.leave_out(example, f"{unreached(model.name)}{example.id}: {title}: {error}")
            writer.append(model.outputs, outputs_table([example.key for example in examples], outputs))
            still_lacking += sum(map(lacks, outputs))
            if len(pairs) == CHUNK and all(map(lacks, outputs)):
                raise SmallfirstError(
                    f"{title}: none of {CHUNK} outputs got any. Check {account.model} and its server."
                )
            advance(len(pairs))
    writer.merge(model.outputs)
    if still_lacking:
        log.warning(f"{title}: {count(still_lacking, 'output')} went without, and would defer.")


def _perform(calls: paid_signals.Calls, engine: Engine, account: Account, needs: Needs) -> list[Output] | None:
    """Every reply, or None where the money did not last."""
    every: list[Output] = []
    with suppress(StopIteration):
        requests = next(calls)
        while True:
            batches = within_budget(engine, account, iter(requests), needs)
            replies = {id(request): output for batch in batches for request, output in batch}
            if len(replies) < len(requests):
                return None
            every += replies.values()
            requests = calls.send([replies[id(request)] for request in requests])
    return every


def _lacking(
    writer: RecordingWriter, model: RecordedModel, lacks: Callable[[Output], bool]
) -> Iterator[tuple[Example, Output]]:
    """The outputs wait on disk, since storing new rows may merge the parts that hold them."""
    latest = DiskDict()
    seen = DiskSet()
    for table in writer.chunks(model.outputs):
        outputs = Outputs(table)
        wanted = [output.error is None and lacks(output) for output in outputs]
        rows = table.drop_columns(["key"]).to_pylist()
        latest.update(
            zip(
                table["key"].to_pylist(),
                (row if want else None for row, want in zip(rows, wanted, strict=True)),
                strict=True,
            )
        )
    for table in writer.chunks("examples"):
        for example, row in zip(examples_of(table), latest.get(table["key"].to_pylist()), strict=True):
            if row and seen.add(example.key):
                yield example, Output(**row | {"tool_calls": row["tool_calls"] and json.loads(row["tool_calls"])})
