"""Making the outputs that a recording lacks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from smallfirst.batch.record import Job
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.progress import log, progress
from smallfirst.core.spending import Account
from smallfirst.core.text import count
from smallfirst.engines import registry
from smallfirst.engines.asking import within_budget
from smallfirst.engines.base import Engine, Needs
from smallfirst.engines.faults import FAULTS, OF_THE_SERVER, SERVER_DOWN, TIMEOUT, Faults
from smallfirst.recording.manifest import Model
from smallfirst.recording.missing import Missing
from smallfirst.recording.parts import outputs_table
from smallfirst.recording.writer import Writer

PROBES = 4
ABSENT = ("missing", "refused")  # the faults of a server that has no log-probs, and not broken ones
FAILURES_IN_A_ROW = 32

Answered = list[tuple[Example, Output]]


def run_models(writer: Writer, names: Sequence[str], job: Job) -> None:
    """Each server is tried on a few examples first, so that a fault in one shows before any is paid in full."""
    models = [writer.model(name) for name in names]
    needs = {model.name: _needs(writer, model, job) for model in models}
    for model in models:
        if model.signature and model.signature.server:
            needs[model.name] = _probe(writer, model, job, needs[model.name])
    for model in models:
        _run(writer, model, job, needs[model.name])


def _needs(writer: Writer, model: Model, job: Job) -> Needs:
    models = writer.manifest.models
    asked = registry.find_spec(model.name, job.config).logprobs
    return Needs(len(models) == 1 or model != models[-1] if asked is None else asked, job.embeddings)


def _generate(
    engine: Engine, account: Account, examples: Iterator[Example], needs: Needs, faults: Faults | None
) -> Iterator[Answered]:
    for answered in within_budget(engine, account, examples, needs):
        for _, output in answered:
            if needs.logprobs and faults is not None:
                faults.note(account.model, output)
        yield answered


def _account(model: Model, job: Job) -> Account:
    assert model.signature
    return Account(job.spending, model.name, model.signature, model.prices)


def _store(writer: Writer, model: Model, answered: Answered) -> None:
    writer.append(
        model.outputs, outputs_table([example.key for example, _ in answered], [output for _, output in answered])
    )


def _probe(writer: Writer, model: Model, job: Job, needs: Needs) -> Needs:
    """What to ask of the server from here on."""
    assert model.signature
    missing = Missing(writer, model, False)
    if missing.done:
        return replace(needs, logprobs=needs.logprobs and missing.has_logprobs)
    with registry.loaded(model.signature, replace(job.hardware, pool=None)) as engine:
        batches = _generate(engine, _account(model, job), islice(missing, PROBES), needs, None)
        answered = [pair for batch in batches for pair in batch]
    faults = Counter(output.fault for _, output in answered)
    if (
        answered
        and all(output.error for _, output in answered)
        and (faults[SERVER_DOWN] or faults[TIMEOUT] or len(answered) == PROBES)
    ):
        raise SmallfirstError(str(answered[0][1].error))
    absent = [fault for fault in faults.elements() if fault in ABSENT]
    if len(absent) == sum(not output.error for _, output in answered) > 0:
        log.warning(
            f"{model.name} {FAULTS[str(absent[0])]}. It is recorded without them, and `fit` will judge by the answer, "
            "the input and other models' answers. --samples and --verifier give it more to go by."
        )
        _store(
            writer,
            model,
            [(example, output if output.error else replace(output, fault=None)) for example, output in answered],
        )
        return replace(needs, logprobs=False)
    broken = [fault for fault in faults.elements() if fault in OF_THE_SERVER and fault not in ABSENT]
    if 2 * len(broken) >= len(answered) > 0 and model != writer.manifest.models[-1]:
        raise SmallfirstError(
            f"Stopped after {count(len(answered), 'request')}, since {model.name} {FAULTS[str(broken[0])]}. "
            "To record it without log-probs, set logprobs = false for it in models.toml."
        )
    _store(writer, model, answered)
    return needs


def _run(writer: Writer, model: Model, job: Job, needs: Needs) -> None:
    """Each batch is on disk before the next is waited for."""
    assert model.signature
    missing = Missing(writer, model, job.embeddings and not model.signature.server)
    if missing.redone:
        writer.update(tables=writer.without_qualities())  # a second run may not give the very same texts
    if not len(missing):
        return
    errors, first_error, faults, in_a_row = 0, None, 0, 0
    spent = (lambda: str(job.spending)) if model.prices else None
    with (
        registry.loaded(model.signature, job.hardware.for_model(model.name, job.config)) as engine,
        progress(model.name, len(missing), note=spent) as advance,
    ):
        for answered in _generate(engine, _account(model, job), iter(missing), needs, Faults()):
            _store(writer, model, answered)
            for example, output in answered:
                errors, faults = errors + bool(output.error), faults + (output.fault in FAULTS)
                first_error = first_error or (output.error and f"example {example.id}: {output.error}")
                # An earlier model's failure is an outcome: a cascade defers that input.
                if output.error and model == writer.manifest.models[-1]:
                    job.failures.add(example.id, f"example {example.id}: {output.error}")
                in_a_row = in_a_row + 1 if output.fault in (SERVER_DOWN, TIMEOUT) else 0
                if in_a_row == FAILURES_IN_A_ROW:
                    raise SmallfirstError(f"{output.error} Then repeat the command: finished work is kept.")
            advance(len(answered))
    writer.merge(model.outputs)
    if errors:
        log.warning(f"{model.name} gave no output for {count(errors, 'example')}. The first is {first_error}")
    if faults:
        log.warning(f"{model.name} gave {count(faults, 'output')} without a usable signal.")
