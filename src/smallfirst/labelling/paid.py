"""Asking a model about a table's inputs. Each answer is written down as it comes, and never bought twice."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from smallfirst.batch.generating import FAILURES_IN_A_ROW
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.hashing import digest
from smallfirst.core.output import Output
from smallfirst.core.prices import output_costs
from smallfirst.core.progress import log, progress
from smallfirst.core.settings import LABEL_TOKENS
from smallfirst.core.spending import Account, Spending
from smallfirst.engines import registry
from smallfirst.engines.asking import within_budget
from smallfirst.engines.base import Engine, Hardware, Needs
from smallfirst.engines.faults import FAULTS, SERVER_DOWN, TIMEOUT
from smallfirst.engines.functions import PYTHON
from smallfirst.labelling.journal import Journal, Reply
from smallfirst.labelling.origin import origin_of
from smallfirst.labelling.replies import Choices, declines
from smallfirst.recording.manifest import Model
from smallfirst.task.answers import AnswerType, answer_of, label_key

TRIES = 2  # calls for one input, where the replies are no answers
RECHECKED = (
    60  # answers of unknown origin, of which one may differ. A model that differs on a tenth passes 1.4% of the time.
)


class OutOfMoney(Exception):
    """The next call might pass `--max-spend`."""


class Paid:
    """One model. `asked` holds what this command has wanted, so that a repeated command takes the same steps."""

    def __init__(
        self,
        model: Model,
        inputs: Sequence[Example],
        journal: Journal,
        spending: Spending,
        hardware: Hardware,
        wording: str,
    ) -> None:
        assert model.signature
        self.name = model.name
        self.asked: dict[int, Reply] = {}
        self.new_calls: list[Reply] = []
        self.needs = Needs()
        self._inputs = inputs
        self._journal = journal
        self._hardware = hardware
        self._wording = wording
        self._account = Account(spending, model.name, model.signature, model.prices)
        self._id = digest(model.signature.model_dump(mode="json", exclude={"server"}))[:16]
        self._origin = origin_of(model.signature)
        self._origins = {self._origin}
        self._choices = model.signature.decoding.choices and Choices(model.signature.decoding.choices)
        self._open_text = True
        self._is_deterministic = not model.signature.server and model.signature.engine != PYTHON

    @cached_property
    def _engine(self) -> Engine:
        return registry.load(self._account.signature, replace(self._hardware, pool=None))

    def _written(self, place: int) -> list[Reply]:
        return self._journal.calls.get((self._id, self._inputs[place].key), [])

    def calls(self, place: int) -> list[Reply]:
        """Those of earlier commands too."""
        return [reply for reply in self._written(place) if reply.origin in self._origins]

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

    def recheck(self) -> None:
        """Replies that do not say where they came from count only if the model still gives a sample of them."""
        if self._origin is None:
            return
        unknown = {
            place: reply.text
            for place in range(len(self._inputs))
            for reply in (self._read(reply) for reply in self._written(place) if reply.origin is None)
            if not reply.error
        }
        sample = sorted(unknown, key=lambda place: self._inputs[place].key)[:RECHECKED]  # keys are hashes
        if len(unknown) == len(sample):
            return
        self.ask(sample, "whether its earlier answers still hold")
        replies, self.asked = self.asked, {}
        differing = sum(bool(now.error) or label_key(now.text) != label_key(unknown[at]) for at, now in replies.items())
        if differing <= 1:
            self._origins.add(None)
        else:
            log.warning(f"{self.name} changed {differing} of {len(sample)} earlier answers, so the rest are not used.")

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
        account = self._account
        in_a_row = 0
        expected = len(self.new_calls) + len(missing)
        note = (lambda: str(account.spending)) if account.prices else None
        requests = (self._inputs[place] for place in missing.values())
        engine = registry.load(account.signature, self._hardware) if last_pass and self._hardware.pool else self._engine
        with progress(f"Asking {self.name} {purpose}", len(missing), note=note) as advance:
            for batch in within_budget(engine, account, requests, self.needs):
                replies = [(example.key, self._reply(output)) for example, output in batch]
                # Waiting for the disk is worth it only now and then. A killed process loses nothing either way.
                self._journal.add(self._id, replies, durable=len(self.new_calls) % 64 < len(replies))
                self.new_calls += [reply for _, reply in replies]
                self.asked |= {missing[key]: self._read(reply) for key, reply in replies}
                for _, output in batch:
                    in_a_row = in_a_row + 1 if output.fault in (SERVER_DOWN, TIMEOUT) else 0
                    if in_a_row == FAILURES_IN_A_ROW or (output.failure and output.failure.blames_setup):
                        raise SmallfirstError(f"{output.error} Then repeat the command: nothing is paid twice.")
                advance(len(batch))
        if len(self.new_calls) < expected:
            raise OutOfMoney

    def _reply(self, output: Output) -> Reply:
        prices = self._account.prices
        money, seconds = (float(output_costs([output], unit, prices)[0]) for unit in ("money", "seconds"))
        error = output.error or (f"{self.name} {FAULTS['thinking']}." if output.fault == "thinking" else None)
        logprob = math.fsum(output.logprobs) if output.logprobs else None
        flaw = None if error else self._flaw(output)
        return Reply((answer_of(output) or "").strip(), logprob, money, seconds, error, flaw, self._origin)

    def _flaw(self, output: Output) -> str | None:
        if output.finish_reason == "content_filter":
            return "withheld its reply, through a content filter"
        # A local model may never stop by itself, so a limit of a few tokens is how to ask it for a label.
        by_design = LABEL_TOKENS if self._is_deterministic else 1
        if output.finish_reason == "length" and not 0 < self._account.signature.decoding.max_new_tokens <= by_design:
            return "was cut off at the limit on tokens"
        return {"refusal": "refused", "json": "wrote invalid JSON"}.get(output.fault or "")
