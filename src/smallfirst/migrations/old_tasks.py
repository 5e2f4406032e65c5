"""The task of a cascade of format 2, from its template and the form of its requests."""

import json
import re
from collections.abc import Iterator

from smallfirst.core.hashing import digest
from smallfirst.core.messages import Json
from smallfirst.core.request import Request, read_input
from smallfirst.data.template import Template
from smallfirst.task.answer_types import AnswerType
from smallfirst.task.prompt import Prompt, TurnTemplate, Variant
from smallfirst.task.request_form import RequestForm
from smallfirst.task.slots import Slot
from smallfirst.task.task import Task
from smallfirst.task.task_clustering import wording_of
from smallfirst.task.tokens import is_code, words
from smallfirst.task.turns import USER, turns_of

SLOT = "\0"
AUDIO_FRAME = digest([], True)[:12]

_SENTENCE_BREAK = re.compile(r"\s*\n\s*|(?<=[.!?:])\s+|(?<=[。！？：])")
_SIGNED = re.compile(r"[<>=]|\b\w{1,3}-(?![\w-])")


def task_of(cascade: Json) -> Task:
    old = cascade.get("form", {})
    fit = cascade["fit"]
    template = Template.model_validate(cascade["template"])
    known = {name: old[name] for name in ("chat", "tools", "response_format", "settings") if name in old}
    # The latest of several openings may be one customer's.
    form = RequestForm.model_validate(known | {"opening": [] if old.get("opening_varies") else old.get("opening", [])})
    inputs = read_input(
        {"prompt": SLOT.join(template.fixed_parts), "tools": form.tools, "response_format": form.response_format}
    )
    request = form.applied(Request(**inputs))
    system = (fit.get("large_signature") or {}).get("system")
    student = next((stage["student"] for stage in cascade["stages"] if stage.get("student")), None)
    patterns = old.get("patterns", [])
    if template.audio or any(pattern.get("frame") == AUDIO_FRAME for pattern in patterns):
        request = Request(audio="-")
    parts = [(turn.role, turn.text.split(SLOT)) for turn in turns_of(request, system)]
    turns = (TurnTemplate(role=role, fixed=tuple(fixed), slots=(Slot(),) * (len(fixed) - 1)) for role, fixed in parts)
    variant = Variant(turns=tuple(turns))
    had_inputs = patterns or student or form.chat or variant.fixed_text or request.audio
    labels = [json.loads(label) for label in student["student"]["labels"]] if student else []
    large = fit["expected"]["large_model"]
    doubt = next(_doubts(cascade, variant, request, labels), None) if cascade["stages"][0]["model"] != large else None
    answers = [label if isinstance(label, str) else json.dumps(label) for label in labels]
    return Task(
        model=large,
        settings=fit.get("settings", [{}]),
        prompt=Prompt(variants=(variant,), implied_system=system) if had_inputs else Prompt(),
        answer_type=_answer_type(fit, answers),
        form=form.model_copy(update={"needs_messages": bool(old.get("opening_varies"))}),
        caution=doubt
        and f"{large} answers every request, since an older smallfirst fitted this cascade {doubt}. To save again, "
        "run `smallfirst fit` on its recording, which calls no model.",
    )


def _answer_type(fit: Json, answers: list[str]) -> AnswerType:
    if answers:
        return AnswerType.of(answers * 3)  # each was given that often at least
    kinds = {"choice": "label", "exact": "label", "number": "number", "json": "object"}
    return AnswerType.model_validate({"kind": kinds.get(fit["expected"]["metric"], "text")})


def _doubts(cascade: Json, variant: Variant, request: Request, labels: list[object]) -> Iterator[str]:
    fit, form = cascade["fit"], cascade.get("form", {})
    metric = (fit["expected"]["metric"] or "").partition(":")[0]
    if metric in ("f1", "chrf") and fit["expected"]["agreement_with"]:
        yield f"by {metric}, under which a wrong answer may have counted as agreement"
    if metric == "judge":
        yield "by a judge that it never tried on wrong answers"
    named = [*fit.get("labels", ()), *(fit["expected"].get("labels") or ()), *labels]
    if metric in ("exact", "choice") and any(isinstance(name, str) and _SIGNED.search(name) for name in named):
        yield "while it took labels such as <5 and >5 for the same"
    if form.get("opening_varies"):
        yield "on system prompts that varied, and did not keep how"
    knows_wording = any(any(turn.fixed) for turn in variant.turns if turn.role == USER)
    if not knows_wording and any(pattern.get("opening", {}).get("words") for pattern in form.get("patterns", ())):
        yield "on prompts with a fixed wording, and did not keep that"
    for student in filter(None, (stage.get("student") for stage in cascade["stages"])):
        if set(student["reading"].get("dropped", ())) != set(_fixed_sentences(request)):
            yield "with a student that skipped other parts of a request than today's would"
    listed = {word.casefold() for word in words(variant.fixed_text)}
    if any(_may_be_personal(label, listed) for label in labels):
        yield "with a student whose answers hold names or numbers, which may be one customer's"


def _fixed_sentences(request: Request) -> Iterator[str]:
    """The hashes by which such a student knew them. A sentence that has a slot in it matches none."""
    for message in request.chat(None):
        for sentence in filter(None, map(str.strip, _SENTENCE_BREAK.split(message.text or ""))):
            if sentence != SLOT:
                yield digest(wording_of(sentence) if message.is_instruction else sentence)[:12]


def _may_be_personal(label: object, listed: set[str]) -> bool:
    """A lone short word, such as 3 or LABEL_3, is a class."""
    own = words(label if isinstance(label, str) else json.dumps(label, ensure_ascii=False))
    if len(own) == 1 and "@" not in own[0] and sum(map(str.isdigit, own[0])) <= 2:
        return False
    unlisted = [(place, word) for place, word in enumerate(own) if word.casefold() not in listed]
    return any(is_code(word) or (place > 0 and len(word) > 1 and word.istitle()) for place, word in unlisted)
