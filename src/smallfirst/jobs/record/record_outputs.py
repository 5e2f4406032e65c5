"""Making the outputs that a recording lacks, and the uncertainties of `--teacher-force` and `--ensemble`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.formatting import count
from smallfirst.core.model_signature import THINKING_TOKENS
from smallfirst.core.output import PER_TOKEN, Output
from smallfirst.core.progress import log, progress
from smallfirst.core.spending import Account
from smallfirst.jobs.record.record_options import RecordOptions, unreached
from smallfirst.models import engine_registry
from smallfirst.models.engine import Engine, Hardware, Needs
from smallfirst.models.generate import within_budget
from smallfirst.models.output_faults import FAULTS, OF_THE_SERVER, SERVER_DOWN, TIMEOUT, Faults
from smallfirst.recording.aligned_tables import AlignedTable
from smallfirst.recording.manifest import RecordedModel
from smallfirst.recording.missing_outputs import MissingOutputs
from smallfirst.recording.parquet_parts import SCHEMAS, examples_of, outputs_table
from smallfirst.recording.writer import RecordingWriter

CHUNK = 16384  # examples for which the models are loaded once
PROBES = 4
ZEROS_PROBED = 32
ABSENT = ("missing", "refused", "zeros", "reasoning")  # the faults of a server that has no log-probs of the answer
FAILURES_IN_A_ROW = 32

Answered = list[tuple[Example, Output]]


def force_model(writer: RecordingWriter, model: RecordedModel, hardware: Hardware) -> None:
    """Store the model's uncertainty along each reference or, without --teacher-force, along its own output."""
    from smallfirst.models.teacher_forcing import teacher_force

    assert model.forcing
    done = AlignedTable(writer, model.uncertainty, ["case"]).rows("case")
    texts = (
        AlignedTable(writer, model.outputs, ["key", "text"]).rows("text") if model.forcing.along == "output" else None
    )
    for examples in writer.chunks("examples", rows=CHUNK):
        size = len(examples)
        given = islice(texts, size) if texts else examples["references"].to_pylist()
        answers = [several[0] if several else None for several in given]
        cases = examples["case"].to_pylist()
        rows = [row for row, (known,) in enumerate(islice(done, size)) if answers[row] is not None and not known]
        if not rows:
            continue
        missing = list(examples_of(examples.take(rows)))
        with progress(f"Teacher forcing {model.name}", len(rows)) as advance:
            for batch in teacher_force(model.forcing.members, missing, [answers[row] or "" for row in rows], hardware):
                forced = [{"case": cases[rows[position]], **asdict(values)} for position, values in batch]
                writer.append(model.uncertainty, pa.Table.from_pylist(forced, schema=SCHEMAS["uncertainty"]))
                advance(len(batch))
    writer.merge(model.uncertainty)


def run_models(writer: RecordingWriter, names: Sequence[str], job: RecordOptions) -> None:
    """Each server is tried on a few examples first, so that a fault in one shows before any is paid in full."""
    needs = {name: _needs(writer, writer.model(name), job) for name in names}
    for name in names:
        if (signature := writer.model(name).signature) and signature.server:
            needs[name] = _probe(writer, writer.model(name), job, needs[name])
    for name in names:
        _run(writer, writer.model(name), job, needs[name])


def _needs(writer: RecordingWriter, model: RecordedModel, job: RecordOptions) -> Needs:
    models = writer.manifest.models
    asked = engine_registry.find_spec(model.name, job.config).logprobs
    assert model.signature
    has_them = "logprobs" not in engine_registry.engine_class(model.signature.engine).lacks
    return Needs(has_them and (len(models) == 1 or model != models[-1] if asked is None else asked), job.embeddings)


def _generate(
    engine: Engine, account: Account, examples: Iterator[Example], needs: Needs, faults: Faults | None
) -> Iterator[Answered]:
    for answered in within_budget(engine, account, examples, needs):
        for _, output in answered if needs.logprobs else ():
            if output.fault and faults is not None:
                faults.note(account.model, output)
        yield answered


def _account(model: RecordedModel, job: RecordOptions) -> Account:
    assert model.signature
    return Account(job.spending, model.name, model.signature, model.prices)


def _store(writer: RecordingWriter, model: RecordedModel, answered: Answered) -> None:
    if kept := [(example, output) for example, output in answered if not output.was_turned_away]:
        writer.append(
            model.outputs, outputs_table([example.key for example, _ in kept], [output for _, output in kept])
        )


def _probe(writer: RecordingWriter, model: RecordedModel, job: RecordOptions, needs: Needs) -> Needs:
    """What to ask of the server from here on."""
    assert model.signature
    missing = MissingOutputs(writer, model, False)
    if missing.done:
        return replace(needs, logprobs=needs.logprobs and missing.has_logprobs)
    answered = _try_server(model, job, iter(missing), needs)
    if not model.signature.decoding.thinking_tokens and any(output.thought for _, output in answered):
        model = _with_room_to_think(writer, model)
        whole = [pair for pair in answered if pair[1].finish_reason != "length"]
        cut_off = (example for example, output in answered if output.finish_reason == "length")
        answered = whole + _try_server(model, job, cut_off, needs)
    faults = Counter(output.fault for _, output in answered)
    if (
        answered
        and all(output.error for _, output in answered)
        and (faults[SERVER_DOWN] or faults[TIMEOUT] or len(answered) == PROBES)
    ):
        raise SmallfirstError(str(answered[0][1].error))
    absent = [fault for fault in faults.elements() if fault in ABSENT]
    if len(answered) >= ZEROS_PROBED and all(_is_unmeasured(output) for _, output in answered):
        absent = ["zeros"] * len(answered)
    if len(absent) == sum(not output.error for _, output in answered) > 0:
        log.warning(
            f"{model.name} {FAULTS[str(absent[0])]}. It is recorded without them, and `fit` will judge by the answer, "
            "the input and other models' answers. --samples and --verifier give it more to go by."
        )
        blank: dict[str, Any] = dict.fromkeys(("fault", *PER_TOKEN))
        _store(writer, model, [(row, output if output.error else replace(output, **blank)) for row, output in answered])
        return replace(needs, logprobs=False)
    broken = [fault for fault in faults.elements() if fault in OF_THE_SERVER and fault not in ABSENT]
    if 2 * len(broken) >= len(answered) > 0 and model != writer.manifest.models[-1]:
        raise SmallfirstError(
            f"Stopped after {count(len(answered), 'request')}, since {model.name} {FAULTS[str(broken[0])]}. "
            "To record it without log-probs, set logprobs = false for it in models.toml."
        )
    _store(writer, model, answered)
    return needs


def _try_server(model: RecordedModel, job: RecordOptions, examples: Iterator[Example], needs: Needs) -> Answered:
    """A few answers may truly be certain, so where all their log-probs are 0.0 it takes more to tell."""
    assert model.signature
    answered: Answered = []
    with engine_registry.loaded(model.signature, replace(job.hardware, pool=None)) as engine:
        for _ in range(ZEROS_PROBED // PROBES):
            batches = _generate(engine, _account(model, job), islice(examples, PROBES), needs, None)
            answered += [pair for batch in batches for pair in batch]
            if not all(_is_unmeasured(output) for _, output in answered):
                break
    return answered


def _is_unmeasured(output: Output) -> bool:
    return bool(output.logprobs) and not any(output.logprobs or ()) and not any(output.runner_up_logprobs or ())


def _with_room_to_think(writer: RecordingWriter, model: RecordedModel) -> RecordedModel:
    assert model.signature
    log.info(
        f"{model.name} reasons before it answers, so it gets {THINKING_TOKENS:,} tokens on top of the limit. "
        "Give another number as thinking_tokens in models.toml."
    )
    roomy = model.model_copy(update={"signature": model.signature.with_room_to_think()})
    writer.update(models=tuple(roomy if other.name == model.name else other for other in writer.manifest.models))
    return roomy


def _run(writer: RecordingWriter, model: RecordedModel, job: RecordOptions, needs: Needs) -> None:
    """Each batch is on disk before the next is waited for."""
    assert model.signature
    missing = MissingOutputs(writer, model, job.embeddings and not model.signature.server)
    if missing.redone:
        writer.update(tables=writer.without_qualities())  # a second run may not give the very same texts
    if not len(missing):
        return
    errors, first_error, faults, in_a_row = 0, None, 0, 0
    spent = (lambda: str(job.spending)) if model.prices else None
    with (
        engine_registry.loaded(model.signature, job.hardware.for_model(model.name, job.config)) as engine,
        progress(model.name, len(missing), note=spent) as advance,
    ):
        for answered in _generate(engine, _account(model, job), iter(missing), needs, Faults()):
            _store(writer, model, answered)
            for example, output in answered:
                if not (output.error or output.fault):
                    in_a_row = 0
                    continue
                errors += bool(output.error)
                faults += output.fault in FAULTS
                first_error = first_error or (output.error and f"example {example.id}: {output.error}")
                # Any other failure of an earlier model is an outcome: a cascade defers that input.
                if output.was_turned_away:
                    job.leave_out(example, f"{unreached(model.name)}{example.id}: {output.error}")
                elif output.error and model == writer.manifest.models[-1]:
                    job.leave_out(example, f"example {example.id}: {output.error}")
                in_a_row = in_a_row + 1 if output.fault in (SERVER_DOWN, TIMEOUT) else 0
                if in_a_row == FAILURES_IN_A_ROW:
                    raise SmallfirstError(f"{output.error} Then repeat the command: finished work is kept.")
            advance(len(answered))
    writer.merge(model.outputs)
    if errors:
        log.warning(f"{model.name} gave no output for {count(errors, 'example')}. The first is {first_error}")
    if faults:
        log.warning(f"{model.name} gave {count(faults, 'output')} without a usable signal.")
