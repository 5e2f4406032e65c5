"""Asking a model about a table's inputs. Each answer goes into a recording as it comes, and is never bought twice."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from smallfirst.core.decoding_settings import LABEL_TOKENS
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.hashing import digest
from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.core.prices import CostUnit, output_costs
from smallfirst.core.progress import progress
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
from smallfirst.recording.parquet_parts import examples_table, outputs_table
from smallfirst.recording.writer import RecordingWriter
from smallfirst.task.answer_types import AnswerType, answer_of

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
    return digest(signature.model_dump(mode="json", exclude={"server"}, exclude_defaults=True), origin_of(signature))


class PaidModel:
    """One model. `asked` holds what this command has wanted, so that a repeated command takes the same steps.

    Its recording has an output for each call, and of the inputs only their hashes.
    """

    def __init__(
        self,
        model: RecordedModel,
        inputs: Sequence[Example],
        recording: RecordingWriter,
        job: RecordOptions,
        wording: str,
    ) -> None:
        assert model.signature
        self.name = model.name
        self.asked: dict[int, Reply] = {}
        self.new_calls: list[Reply] = []
        self.needs = Needs()
        self._inputs = inputs
        self._recording = recording
        self._hardware = job.hardware.for_model(model.name, job.config)
        self._wording = wording
        self._account = Account(job.spending, model.name, model.signature, model.prices)
        self._choices = model.signature.decoding.choices and LabelParser(model.signature.decoding.choices)
        self._open_text = True
        self._is_deterministic = not model.signature.server and model.signature.engine != PYTHON
        recording.update(models=(model.model_copy(update={"folder": "0"}),))
        self._table = recording.manifest.models[0].outputs
        self._listed = set(recording.table("examples", ["key"])["key"].to_pylist())
        self._calls = defaultdict[str, list[Reply]](list)
        for stored in recording.chunks(self._table):
            for key, reply in zip(stored["key"].to_pylist(), self._replies(list(Outputs(stored))), strict=True):
                self._calls[key].append(reply)

    @cached_property
    def _engine(self) -> Engine:
        return engine_registry.load(self._account.signature, replace(self._hardware, pool=None))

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
        if self._choices:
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

    def ask(self, places: Iterable[int], purpose: str, last_pass: bool = False) -> None:
        """Only a last pass goes to a cluster, since the rounds before it are too small to repay a pool's start."""
        wanted = [place for place in places if place not in self.asked]
        self.asked |= {place: reply for place in wanted if (reply := self.answered(place))}
        self._call([place for place in wanted if place not in self.asked], purpose, last_pass)

    def ask_again(self, places: Iterable[int]) -> None:
        """About those whose reply was no answer. A local model would only say the same."""
        flawed = [place for place in places if self.asked[place].flaw and not self._is_deterministic]
        untried = [place for place in flawed if sum(not reply.error for reply in self.calls(place)) < TRIES]
        self._call(untried, "again where it gave no answer", last_pass=False)

    def _call(self, places: Sequence[int], purpose: str, last_pass: bool) -> None:
        missing = {self._inputs[place].key: place for place in places}
        if not missing:
            return
        if new := [key for key in missing if key not in self._listed]:
            self._recording.append("examples", examples_table([Example(id=key) for key in new], new, new))
            self._listed.update(new)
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
                if kept := [(example.key, output) for example, output in batch if not output.was_turned_away]:
                    self._recording.append(self._table, outputs_table(*zip(*kept, strict=True)))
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
        return {"refusal": "refused", "json": "wrote invalid JSON"}.get(output.fault or "")
