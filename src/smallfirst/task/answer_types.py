"""The type of a task's answers, with the one definition of "the same answer"."""

import json
import re
import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator

from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.files import Stored
from smallfirst.core.messages import parsed_arguments
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.core.thinking import without_thinking
from smallfirst.task import answer_fields
from smallfirst.task.answer_fields import EXACT, IGNORE, JUDGE, TOOL, FieldRules, rule_of
from smallfirst.task.tokens import words
from smallfirst.task.turns import turns_of

SAME = "same"  # the metric that this definition is
ALL_OR_NOTHING = (SAME, "exact", "choice", "number", "json")
MOST = 0.5  # of the answers give the type
LABEL_WORDS = 3
MIN_SPELLINGS = 3
SETS_FROM = 4000  # answers
INVALID: Any = object()

_FENCE = re.compile(r"```(?:\w{1,12}\n|json)?(.*?)```", re.DOTALL | re.IGNORECASE)
_REFUSAL = re.compile(
    r"(?i)\W*(?:(?:I'm|I’m|I am)(?: very| so)? (?:sorry|unable|afraid|not able)|sorry\b\W+\w|I apologi[sz]e|as an AI\b"
    r"|(?:unfortunately,? )?I (?:can(?:not|'t|’t| not)|won['’]t|will not|do(?:n['’]t| not) (?:know|have|understand))\b)"
)
_WRAPPINGS = ("**", "``", '""', "''", "“”", "‘’", "«»", "「」", "()", "[]", "__")
_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d{0,29}|[1-9]\d{0,2}(?:,\d{3}){2,9})(?:\.\d{1,30})?", re.ASCII)


class ToolCallsAnswer(str):
    """Tool calls, as JSON."""


@dataclass(frozen=True)
class AnswerKind:
    """`key` is given only the answers that it `recognises`, and is equal just for those that are the same."""

    recognises: Callable[[str], bool]
    key: Callable[[str], str]
    is_structured: bool = True  # so that plain words among such answers are a fault


def _json(answer: str) -> Any:
    text = answer.strip()
    return parsed(text, whole=True) if text.startswith(("{", "[", "`")) else None


def _is_set(answer: str) -> bool:
    value = _json(answer)
    return isinstance(value, list) and all(isinstance(one, str) for one in value) and len(set(value)) == len(value)


def _set_key(answer: str) -> str:
    return f"json {sorted(map(_canonical, _json(answer)))}"


def _number_key(answer: str) -> str:
    return _canonical((Decimal(_unwrapped(answer.strip()).replace(",", "")),))


# An answer is of the first kind that recognises it. Labels that are long and never repeat make a task of text.
KINDS = {
    "tool calls": AnswerKind(
        lambda one: isinstance(one, ToolCallsAnswer), lambda one: f"calls {_canonical(parsed(one))}", False
    ),
    "set": AnswerKind(_is_set, _set_key),
    "object": AnswerKind(lambda one: isinstance(_json(one), dict | list), lambda one: f"json {_canonical(_json(one))}"),
    "number": AnswerKind(lambda one: bool(_NUMBER.fullmatch(_unwrapped(one.strip()))), _number_key),
    "label": AnswerKind(lambda _: True, lambda one: _unwrapped(one.strip()).casefold(), False),
    "text": AnswerKind(lambda _: True, str.strip, False),
}
_IN_ANY_TASK = ("tool calls", "object")  # JSON is never compared as words


def _known(kind: str) -> str:
    if kind not in KINDS:
        raise ValueError(f"{kind!r} is no type of answer")
    return kind


class AnswerType(Stored):
    """`cased` are the labels, in lower case, whose spellings the last model tells apart, as with mW and MW.

    `sets` are the fields whose order says nothing, and `fields` the user's rules by name.
    """

    kind: Annotated[str, AfterValidator(_known)] = "label"
    cased: tuple[str, ...] = ()
    sets: tuple[str, ...] = ()
    fields: dict[str, str] = {}

    @classmethod
    def of(cls, answers: Sequence[str], requests: Sequence[Request] = ()) -> "AnswerType":
        """A schema gives the type, and otherwise most of the answers do. `requests` are a sample."""
        schemas = [request.response_format.schema for request in requests if request.response_format]
        schema = (schemas[0] if 2 * len(schemas) > len(requests) else None) or {}
        [(kind, times)] = Counter(map(_kind, answers)).most_common(1) or [("label", 0)]
        sets = _sets(answers, requests, schema)
        if kind != "tool calls" and (schema.get("type") == "object" or schema.get("uniqueItems")):
            return cls(kind="object" if schema.get("type") == "object" else "set", sets=sets)
        if kind == "set" and answer_fields.are_rankings(one for one in map(parsed, answers) if isinstance(one, list)):
            kind = "object"
        if kind == "label" or times <= MOST * len(answers):
            repeat = len(set(map(label_key, answers))) <= len(answers) / 3
            short = statistics.median([len(words(answer)) for answer in answers] or [0]) <= LABEL_WORDS
            kind = "label" if repeat or short else "text"
        return cls(kind=kind, cased=_told_apart(answers, requests) if kind == "label" else (), sets=sets)

    def key(self, answer: str) -> str:
        """Equal just for answers that are the same, where no field has a tolerance."""
        if (self.sets or self.fields) and (value := self.value(answer)) is not None:
            return f"{'calls' if isinstance(answer, ToolCallsAnswer) else 'json'} {_canonical(value)}"
        for name in ("tool calls", self.kind, "object") if KINDS[self.kind].is_structured else _IN_ANY_TASK:
            if KINDS[name].recognises(answer):
                return KINDS[name].key(answer)
        if self.kind == "text":
            return KINDS["text"].key(answer)
        key = KINDS["label"].key(answer)
        return _unwrapped(answer.strip()) if key in self.cased else key

    def value(self, answer: str, without: Sequence[str] = (IGNORE,)) -> Any:
        """With its sets in order, and without the fields of these rules. None for an answer that has no fields."""
        if (value := structure_of(answer)) is None:
            return None

        def change(name: str, item: Any) -> Any:
            rule = None if name == TOOL and isinstance(answer, ToolCallsAnswer) else rule_of(name, self.fields)
            if rule in without and not (isinstance(item, dict) and item):
                return ...
            is_set = name in self.sets and rule != EXACT and isinstance(item, list)
            return sorted(item, key=_canonical) if is_set else item

        return answer_fields.changed(value, change) if self.sets or self.fields else value

    def same(self, first: str, second: str, without: Sequence[str] = (IGNORE,)) -> bool:
        if self.key(first) == self.key(second):
            return True
        if not self.fields or isinstance(first, ToolCallsAnswer) != isinstance(second, ToolCallsAnswer):
            return False
        values = self.value(first, without), self.value(second, without)
        return None not in values and answer_fields.are_alike(*values, self.fields)

    def field_values(self, answer: str) -> dict[str, list[Any]]:
        """Of the ignored fields too."""
        values = defaultdict[str, list[Any]](list)
        for name, value in answer_fields.leaves(self.value(answer, ())):
            values[name].append(value)
        return values

    def with_fields(self, rules: FieldRules, answers: Sequence[str] | None = None) -> "AnswerType":
        """Each rule must name a field of these `answers`, if they are given."""
        names = {name for answer in answers or () for name in self.field_values(answer)}
        around = {name.rsplit(".", parts)[0] for name in names for parts in range(name.count(".") + 1)}
        for given in rules if answers is not None else ():
            if not names:
                raise SmallfirstError("--field is for answers that are JSON objects or tool calls, and these are not.")
            if not any(answer_fields.is_named(name, given) for name in around):
                raise unknown("field", given, sorted(names)[:100])
        return self.model_copy(update={"fields": self.fields | dict(rules)})

    @property
    def needs_a_judge(self) -> bool:
        return JUDGE in self.fields.values()

    def is_odd(self, answer: str) -> bool:
        """Whether it is a fault of the model's, such as a refusal, and so no label to protect."""
        is_structured = KINDS[self.kind].is_structured
        return not answer.strip() or is_refusal(answer) or (is_structured and _kind(answer) == "label")


def is_refusal(answer: str) -> bool:
    return bool(_REFUSAL.match(answer))


def label_key(answer: str) -> str:
    """For labels of which nothing else is known."""
    return _LABELS.key(answer)


_LABELS = AnswerType()


def gives_partial_credit(metric: str | None) -> bool:
    return metric is not None and metric not in ALL_OR_NOTHING


def measure_name(metric: str | None, agreement_with: str | None) -> str:
    """Only the same answer is agreement."""
    if not agreement_with:
        return "quality"
    return f"{'1 - ' * (metric or '').startswith('wer')}{metric} score" if gives_partial_credit(metric) else "agreement"


def measure_against(metric: str | None, model: str) -> str:
    return f"{measure_name(metric, model)} {'against' if gives_partial_credit(metric) else 'with'} {model}"


def measure_in_words(metric: str | None, agreement_with: str | None) -> str:
    if agreement_with and gives_partial_credit(metric):
        return measure_against(metric, agreement_with)
    measure = measure_against(metric, agreement_with) if agreement_with else "quality"
    return f"{measure} by {metric}" if metric and metric != SAME else measure


def _unwrapped(text: str) -> str:
    """Without spacing, quotes, emphasis and a final stop. Signs stay, and so does a label that is all marks."""
    bare = " ".join(unicodedata.normalize("NFC", text).split())
    for _ in range(8):
        if fenced := _FENCE.fullmatch(text) if bare.startswith("```") else None:
            inner = " ".join(fenced[1].split())
        elif bare[:1] + bare[-1:] in _WRAPPINGS and bare[-1] not in bare[1:-1].strip(bare[-1]):
            inner = bare[1:-1].strip()
        else:
            inner = bare[:-1].rstrip() if bare.endswith((".", "。")) else bare
        if inner == bare or not any(map(str.isalnum, inner)):
            break
        bare = inner
    return bare


def _kind(answer: str) -> str:
    return next(name for name, kind in KINDS.items() if kind.recognises(answer))


def structure_of(answer: str) -> Any:
    """Tool calls, an object or a list that holds one, and otherwise None."""
    value = parsed(answer) if isinstance(answer, ToolCallsAnswer) else _json(answer)
    has_keys = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(one, dict) for one in value))
    return value if has_keys else None


def _sets(answers: Sequence[str], requests: Sequence[Request], schema: Any) -> tuple[str, ...]:
    """A tool may read the order of its arguments' lists, so there only its schema can tell."""
    texts = (answer for answer in answers[:SETS_FROM] if not isinstance(answer, ToolCallsAnswer))
    sets = answer_fields.sets_among(map(structure_of, texts)) | answer_fields.sets_in_schema(schema)
    for tool in (requests[0].tools or ()) if requests else ():
        sets |= answer_fields.sets_in_schema(tool.parameters, "arguments")
    return tuple(sorted(sets))


def labels_in(answer: str) -> set[str]:
    """The keys of all that may be a label: the answer itself, its tools' names, and its fields' values."""
    value = parsed(answer) if isinstance(answer, ToolCallsAnswer) else _json(answer)
    values = (
        one for _, own in answer_fields.leaves(value, "answer") for one in (own if isinstance(own, list) else [own])
    )
    return {
        label_key(answer),
        *(
            label_key(one if isinstance(one, str) else shown_value(one))
            for one in values
            if one is not None and one is not INVALID
        ),
    }


def without_fence(answer: str) -> str:
    fenced = _FENCE.fullmatch(answer.strip())
    return fenced[1].strip() if fenced else answer


def shown_value(value: Any) -> str:
    """As JSON again."""
    if isinstance(value, tuple):
        return str(value[0])
    if isinstance(value, list):
        return f"[{', '.join(map(shown_value, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{shown_value(key)}: {shown_value(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _told_apart(answers: Sequence[str], requests: Sequence[Request]) -> tuple[str, ...]:
    """Both spellings must be common, and either be asked for or be more than a careless model's capitals."""
    spellings = defaultdict[str, list[str]](list)
    for spelling, times in Counter(map(_unwrapped, answers)).items():
        if times >= MIN_SPELLINGS:
            spellings[spelling.casefold()].append(spelling)
    several = {key: spelled for key, spelled in spellings.items() if len(spelled) > 1}
    texts = [" ".join(turn.text for turn in turns_of(request)) for request in requests] if several else []

    def is_asked_for(spelling: str) -> bool:
        pattern = re.compile(rf"(?<!\w){re.escape(spelling)}(?!\w)")
        return sum(bool(pattern.search(text)) for text in texts) > 0.9 * len(texts)

    def is_unusual(spelling: str) -> bool:
        return spelling not in (spelling.lower(), spelling.upper(), spelling.capitalize(), spelling.title())

    apart = (key for key, own in several.items() if sum(map(is_asked_for, own)) > 1 or any(map(is_unusual, own)))
    return tuple(sorted(apart))


def parsed(text: str, whole: bool = False) -> Any:
    """The value of the text or of its fenced block. Numbers are wrapped, since Python takes true for 1.

    With `whole`, nothing may stand beside the block.
    """

    def number(written: str) -> tuple[Decimal]:
        return (Decimal(written),)

    fenced = _FENCE.fullmatch(text) if whole else _FENCE.search(text)
    for candidate in (text, *([fenced[1]] if fenced else [])):
        try:
            return json.loads(candidate, parse_int=number, parse_float=number, parse_constant=int)
        except (ValueError, ArithmeticError, RecursionError):
            continue
    return INVALID


def _canonical(value: Any) -> str:
    def number(decimal: Any) -> object:
        if not isinstance(decimal, Decimal):
            return None
        sign, digits, exponent = decimal.as_tuple()
        written = "".join(map(str, digits))
        kept = written.rstrip("0")
        return {"\0": f"{'-' * sign}{kept}e{int(exponent) + len(written) - len(kept)}" if kept else "0"}

    try:
        return json.dumps(value, sort_keys=True, default=number)
    except RecursionError:
        return str(id(value))


def answer_of(output: Output) -> str | None:
    """What is compared: the text after any thinking, or tool calls as `[{"name": ..., "arguments": {...}}]`."""
    if not output.tool_calls:
        return output.text and without_thinking(output.text)
    return ToolCallsAnswer(json.dumps([_call(call) for call in output.tool_calls], ensure_ascii=False))


def stored_answer(text: str | None, calls: str | None) -> str | None:
    """The same, from a recording's columns."""
    return answer_of(Output(text, tool_calls=json.loads(calls))) if calls else text and without_thinking(text)


def _call(call: Any) -> Any:
    function = call.get("function", call) if isinstance(call, dict) else call
    if not isinstance(function, dict) or "name" not in function:
        return function
    return {"name": function["name"], "arguments": parsed_arguments(function.get("arguments"))}
