"""A student as an engine, which `fit` makes and a cascade holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from smallfirst.core.files import Stored
from smallfirst.core.formatting import count
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.money_formatting import format_money
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.core.saved_state import Arrays
from smallfirst.models.engine import Engine, Finished, Hardware, Needs
from smallfirst.models.output_faults import NOVEL, OTHER_TASK, RARE
from smallfirst.models.ray_engine import PooledEngine
from smallfirst.students.fields.field_student import FieldStudent
from smallfirst.students.fields.saved_field_student import SavedFieldStudent
from smallfirst.students.label_encoding import answer_in, answer_of_label
from smallfirst.students.predictions import Predictions
from smallfirst.students.saved_student import SavedStudent
from smallfirst.students.slot_reading import SlotReader
from smallfirst.students.student import Student
from smallfirst.task.answer_types import label_key
from smallfirst.task.prompt import Match, Prompt
from smallfirst.task.turns import ATTACHED

STUDENT = "student"  # the name of its stage
GRAPH = "onnx"  # among its arrays: the bytes of a tuned encoder
LEAST_PROBABILITY = 1e-12


class SavedStudentModel(Stored):
    student: SavedStudent | SavedFieldStudent
    reading: SlotReader


@dataclass(eq=False)
class StudentModel:
    """All that a cascade holds of its student. The encoder loads on first use."""

    saved: SavedStudentModel
    arrays: Arrays
    prompt: Prompt  # of the cascade's task

    @classmethod
    def of(cls, student: Student | FieldStudent, reading: SlotReader, prompt: Prompt) -> "StudentModel":
        graph = {GRAPH: np.frombuffer(student.graph, dtype=np.uint8)} if student.graph else {}
        model = cls(SavedStudentModel(student=student.saved, reading=reading), student.arrays() | graph, prompt)
        vars(model)["student"] = student
        return model

    def __reduce__(self) -> tuple[object, ...]:
        """A worker of a cluster loads its own encoder."""
        return StudentModel, (self.saved, self.arrays, self.prompt)

    def engine(self, hardware: Hardware) -> Engine:
        return PooledEngine(self.signature, hardware, self.engine) if hardware.pool else StudentEngine(self)

    @cached_property
    def student(self) -> Student | FieldStudent:
        arrays = dict(self.arrays)
        graph = arrays.pop(GRAPH).tobytes() if GRAPH in arrays else None
        saved = self.saved.student
        return (
            Student.restore(saved, arrays, graph) if saved.kind == "classifier" else FieldStudent.restore(saved, arrays)
        )

    @property
    def signature(self) -> Signature:
        encoder = self.saved.student.encoder
        return Signature(
            model=encoder.name if encoder else "ngrams",
            revision=encoder.revision if encoder else "",
            engine=STUDENT,
            precision="int8" if encoder and encoder.form == "int8" else "float32",
            decoding=Decoding(max_new_tokens=0),
        )

    def constants(self) -> list[str]:
        """The keys of the labels, tools and values that it chooses among."""
        saved = self.saved.student
        if saved.kind == "classifier":
            return sorted({label_key(answer_of_label(label)) for label in saved.labels})
        return sorted(set(map(label_key, saved.layout.root.constants())))

    def text_for(self, request: Request) -> str | None:
        """What it reads of a request, or None for one that it must not answer."""
        match = match_for(self.prompt, request)
        return None if match is None or self.saved.reading.withholds(match) else self.saved.reading.text(match)

    def described(self, price_per_hour: float | None) -> str:
        saved = self.saved.student
        means = [f"{saved.encoder.name}{', tuned,' if saved.encoder.tuned_graph else ''}"] if saved.encoder else []
        means += ["n-grams"] if saved.kernel.ngram_share else []
        learned = count(len(saved.labels), "answer") if saved.kind == "classifier" else "to fill each field"
        text = f"The student learned {learned} from {count(saved.learned_rows, 'row')}"
        ways = " It compares the slots of each request." if saved.compared else ""
        ways += " It reads all of a long input." if saved.in_windows else ""
        ways += (
            " The encoder's first layer takes the plain inputs." if saved.kind == "classifier" and saved.quick else ""
        )
        priced = ""
        if price_per_hour is not None:
            priced = f" Its time is priced at {format_money(price_per_hour)} an hour (--student-price)."
        return f"{text}, with {' and '.join(means).rstrip(',') or 'no encoder'}.{ways}{priced}"


class StudentEngine(Engine):
    honours_settings = True  # it was fitted under them, and gives what the large model gave
    lacks = ("runner_up_logprobs", "entropies")

    def __init__(self, model: StudentModel) -> None:
        super().__init__(model.signature, Hardware())
        self._student = model.student
        self._model = model

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        texts = list(map(self._model.text_for, requests))
        known = [position for position, text in enumerate(texts) if text is not None]
        predictions = self._student.predict([texts[position] or "" for position in known])
        outputs = dict(zip(known, outputs_of(predictions, [requests[position] for position in known]), strict=True))
        yield [(position, outputs.get(position) or Output("", fault=OTHER_TASK)) for position in range(len(requests))]


def match_for(prompt: Prompt, request: Request) -> Match | None:
    """A student reads only text, and has only one answer to give."""
    match = prompt.match(request) if request.settings.get("n", 1) == 1 and not request.audio else None
    return None if match and any(role.endswith(ATTACHED) for role in match.variant.roles) else match


def outputs_of(predictions: Predictions, requests: Sequence[Request]) -> list[Output]:
    """The log-probs add up to that of the calibrated chance of being right. A label has one, and so has each field."""
    outputs = []
    for row, request in enumerate(requests):
        text, tool_calls = answer_in(predictions.labels[row], request.input_hash)
        logprob = math.log(max(float(predictions.probability[row]), LEAST_PROBABILITY))
        shares = predictions.field_shares[row] if predictions.field_shares else None
        output = Output(
            text,
            [logprob * share for share in shares or [1]],
            None if shares else [text],
            input_tokens=int(predictions.tokens[row]),
            output_tokens=1,
            finish_reason="tool_calls" if tool_calls else "stop",
            tool_calls=tool_calls,
            fault=NOVEL if predictions.novel[row] else RARE if predictions.rare[row] else None,
            overlong=bool(predictions.overlong[row]),
            copied=predictions.copied[row] if predictions.copied else (),
        )
        outputs.append(output)
    return outputs
