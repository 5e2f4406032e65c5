"""Asking a model about a table's inputs. Each answer goes into a recording as it comes, and is never bought twice."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from smallfirst.core.decoding_settings import LABEL_TOKENS
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.hashing import digest
from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.core.prices import CostUnit, output_costs
from smallfirst.core.progress import progress
from smallfirst.core.request import Request
from smallfirst.core.spending import Account
from smallfirst.jobs.answer.label_parsing import LabelParser, declines
from smallfirst.jobs.answer.model_identity import origin_of
from smallfirst.jobs.record.record_options import RecordOptions
from smallfirst.jobs.record.record_outputs import FAILURES_IN_A_ROW
from smallfirst.models import engine_registry
from smallfirst.models.engine import Engine, Needs
from smallfirst.models.generate import within_budget
from smallfirst.models.output_faults import FAULTS, SERVER_DOWN, TIMEOUT
from smallfirst.models.python_functions import PYTHON
from smallfirst.recording.manifest import RecordedModel
from smallfirst.recording.parquet_parts import examples_of, examples_table, outputs_table
from smallfirst.recording.writer import RecordingWriter
from smallfirst.students.head_fitting import MAX_LEARNED_ROWS
from smallfirst.task.answer_types import AnswerType, answer_of, without_fence
from smallfirst.task.schema_validation import allows, constraint_of

TRIES = 2  # calls for one input, where the replies are no answers


class BudgetExhausted(Exception):
    """The next call might pass `--max-spend`."""


@dataclass(frozen=True, slots=True)
class Reply:
    """Costs are NaN where they are unknown."""

    text: str
    logprob: float | None
    money: float
    seconds: float
    error: str | None = None
    flaw: str | None = None  # why the text is no answer, whatever it says

    def cost(self, unit: CostUnit) -> float:
        return self.money if unit == "money" else self.seconds


def recording_name(signature: Signature) -> str:
    """It differs wherever the answers may: by a setting, the server's address or a function's arguments."""
    return digest(
        signature.with_loops().model_dump(mode="json", exclude={"server"}, exclude_defaults=True), origin_of(signature)
    )


class PaidModel:
    """One model. `asked` holds what this command has wanted, so that a repeated command takes the same steps.

    Its recording has an output for each call. Of the inputs it has only hashes, unless it `keeps_inputs`.
    """

    def __init__(
        self,
        model: RecordedModel,
        inputs: Sequence[Example],
        recording: RecordingWriter,
        job: RecordOptions,
        wording: str,
        keeps_inputs: bool = False,
    ) -> None:
        assert model.signature
        self.name = model.name
        self.asked: dict[int, Reply] = {}
        self.new_calls: list[Reply] = []
        self.needs = Needs()
        self._inputs = list(inputs)
        self._keeps_inputs = keeps_inputs
        self._run = digest(sorted(example.key for example in inputs))[:12]  # the start of its examples' ids
        wanted = inputs[0].response_format
        self.schema = wanted.schema if all(example.response_format == wanted for example in inputs) and wanted else None
        self._constraint = constraint_of(inputs[0]) if self.schema else None
        self._recording = recording
        self._hardware = job.hardware.for_model(model.name, job.config)
        self._wording = wording
        self._account = Account(job.spending, model.name, model.signature, model.prices)
        self._choices = model.signature.decoding.choices and LabelParser(model.signature.decoding.choices)
        self._open_text = True
        self._is_deterministic = not model.signature.server and model.signature.engine != PYTHON
        if not keeps_inputs:
            recording.update(models=(model.model_copy(update={"folder": "0"}),))
        self._table = recording.manifest.models[-1].outputs
        self._listed = set(recording.table("examples", ["key"])["key"].to_pylist())
        self._calls = defaultdict[str, list[Reply]](list)
        for stored in recording.chunks(self._table):
            for key, reply in zip(stored["key"].to_pylist(), self._replies(list(Outputs(stored))), strict=True):
                self._calls[key].append(reply)

    @cached_property
    def _engine(self) -> Engine:
        return engine_registry.load(self._account.signature, replace(self._hardware, pool=None))

    def inherit(self) -> tuple[list[Example], list[int]]:
        """All inputs, the table's first, and the places of those that were answered before this table was begun."""
        places = {example.key: place for place, example in enumerate(self._inputs)}
        stored = (example for table in self._recording.chunks("examples") for example in examples_of(table))
        earlier = list(takewhile(lambda example: not example.id.startswith(self._run), stored))
        others = [example for example in earlier if example.has_input and example.key not in places]
        for example in {example.key: example for example in others[-MAX_LEARNED_ROWS:]}.values():
            places[example.key] = len(self._inputs)
            self._inputs.append(example)
        known = sorted({places[example.key] for example in earlier if example.key in places})
        return self._inputs, [place for place in known if self.answered(place)]

    def allows(self, answer: str) -> bool:
        return allows(self._constraint, answer, None)

    def calls(self, place: int) -> list[Reply]:
        """Those of earlier commands too."""
        return self._calls.get(self._inputs[place].key, [])

    def answered(self, place: int) -> Reply | None:
        return next((reply for reply in map(self._read, self.calls(place)) if not reply.error), None)

    def _read(self, reply: Reply) -> Reply:
        """With its text as the label that it means, or with an error if it is no answer."""
        if reply.error:
            return reply
        if flaw := reply.flaw or (None if reply.text else "gave an empty reply"):
            return replace(reply, error=f"{self.name} {flaw}.", flaw=flaw)
        if self.schema:
            text = without_fence(reply.text)
            if self.allows(text):
                return replace(reply, text=text)
            flaw = "gave an answer that the schema forbids"
        elif self._choices:
            if label := self._choices.read(reply.text):
                return reply if label == reply.text else replace(reply, text=label)
            flaw = "named no single one of the choices"
        elif declines(reply.text, self._wording, self._open_text):
            flaw = "refused"
        return replace(reply, error=f"{self.name} {flaw}. It said: {reply.text[:200]!r}", flaw=flaw) if flaw else reply

    def learn_answer_type(self) -> None:
        """From the answers so far. Among labels, numbers or objects, any apology is a refusal."""
        self._open_text = AnswerType.of([reply.text for reply in self.asked.values() if not reply.error]).kind == "text"
        self.asked = {place: self._read(reply) for place, reply in self.asked.items()}

    def ask(self, places: Iterable[int], purpose: str, last_pass: bool = False, random: bool = False) -> None:
        """Only a last pass goes to a cluster, since the rounds before it are too small to repay a pool's start."""
        wanted = [place for place in places if place not in self.asked]
        self.asked |= {place: reply for place in wanted if (reply := self.answered(place))}
        self._call([place for place in wanted if place not in self.asked], purpose, last_pass, random)

    def ask_again(self, places: Iterable[int]) -> None:
        """About those whose reply was no answer. A local model would only say the same."""
        flawed = [place for place in places if self.asked[place].flaw and not self._is_deterministic]
        untried = [place for place in flawed if sum(not reply.error for reply in self.calls(place)) < TRIES]
        self._call(untried, "again where it gave no answer", last_pass=False)

    def _call(self, places: Sequence[int], purpose: str, last_pass: bool, random: bool = False) -> None:
        missing = {self._inputs[place].key: place for place in places}
        if not missing:
            return
        account = self._account
        in_a_row = 0
        expected = len(self.new_calls) + len(missing)
        note = (lambda: str(account.spending)) if account.prices else None
        requests = (self._inputs[place] for place in missing.values())
        engine = (
            engine_registry.load(account.signature, self._hardware)
            if last_pass and self._hardware.pool
            else self._engine
        )
        with progress(f"Asking {self.name} {purpose}", len(missing), note=note) as advance:
            for batch in within_budget(engine, account, requests, self.needs):
                self._keep([(example, output) for example, output in batch if not output.was_turned_away], random)
                for (example, _), reply in zip(batch, self._replies([output for _, output in batch]), strict=True):
                    self._calls[example.key].append(reply)
                    self.new_calls.append(reply)
                    self.asked[missing[example.key]] = self._read(reply)
                for _, output in batch:
                    in_a_row = in_a_row + 1 if output.fault in (SERVER_DOWN, TIMEOUT) else 0
                    if in_a_row == FAILURES_IN_A_ROW or (output.failure and output.failure.blames_setup):
                        raise SmallfirstError(f"{output.error} Then repeat the command: nothing is paid twice.")
                advance(len(batch))
        if len(self.new_calls) < expected:
            raise BudgetExhausted

    def _keep(self, batch: Sequence[tuple[Example, Output]], random: bool) -> None:
        """A row that was not drawn at `random` may teach a later fit, and never test it."""
        new = {example.key: example for example, _ in batch if example.key not in self._listed}
        self._listed.update(new)
        examples = [
            Example.of(example if self._keeps_inputs else Request(), id=f"{self._run}-{key}", random=random)
            for key, example in new.items()
        ]
        tables = {"examples": examples_table(examples, [*new], [one.input_hash for one in new.values()])} if new else {}
        outputs = outputs_table([example.key for example, _ in batch], [output for _, output in batch])
        self._recording.append_all(tables | {self._table: outputs})

    def _replies(self, outputs: Sequence[Output]) -> list[Reply]:
        money, seconds = (output_costs(outputs, unit, self._account.prices).tolist() for unit in ("money", "seconds"))
        return list(map(self._reply, outputs, money, seconds))

    def _reply(self, output: Output, money: float, seconds: float) -> Reply:
        error = output.error or (f"{self.name} {FAULTS['thinking']}." if output.fault == "thinking" else None)
        logprob = math.fsum(output.logprobs) if output.logprobs else None
        flaw = None if error else self._flaw(output)
        return Reply((answer_of(output) or "").strip(), logprob, money, seconds, error, flaw)

    def _flaw(self, output: Output) -> str | None:
        if output.finish_reason == "content_filter":
            return "withheld its reply, through a content filter"
        # A local model may never stop by itself, so a limit of a few tokens is how to ask it for a label.
        by_design = LABEL_TOKENS if self._is_deterministic else 1
        if output.finish_reason == "length" and not 0 < self._account.signature.decoding.max_new_tokens <= by_design:
            return "was cut off at the limit on tokens"
        flaws = {"refusal": "refused"} | ({} if self.schema else {"json": "wrote invalid JSON"})  # a fence is forgiven
        return flaws.get(output.fault or "")
