"""Which values and keys a student may give without reading them in the request. The others may be someone's own."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from smallfirst.students.fields.answer_layout import MISSING, constant
from smallfirst.students.learnable_labels import MIN_REPEATS
from smallfirst.task.answer_types import AnswerType
from smallfirst.task.personal_answers import personal_answers
from smallfirst.task.prompt import Match
from smallfirst.task.tokens import is_code

MAX_LABEL_NUMBER = 1000
_PLAIN_KEY = re.compile(r"[a-z_][A-Za-z_ -]*\d?")
_TEXT = AnswerType(kind="text")


def is_blank(value: Any) -> bool:
    """Such a value says nothing of anyone."""
    return value is MISSING or value is None or isinstance(value, bool) or value in ("", [], {})


class ConstantVetting:
    def __init__(self, matches: Sequence[Match], draws: Sequence[int]) -> None:
        self._matches = matches
        self._draws = draws
        self._fixed = "\n".join({match.variant.fixed_text for match in matches}).casefold()

    def is_listed(self, value: Any) -> bool:
        """Whether the prompt or the schema spells it out for every request."""
        written = re.escape(_text(value).casefold())
        return bool(re.search(rf"(?<![^\W_]){written}(?![^\W_])", self._fixed))

    def repeated(self, given: Iterable[tuple[int, str]]) -> list[str]:
        """The texts that enough draws have, the commonest first."""
        draws = defaultdict[str, set[int]](set)
        for row, text in given:
            draws[text].add(self._draws[row])
        return sorted((text for text in draws if len(draws[text]) >= MIN_REPEATS), key=lambda text: -len(draws[text]))

    def is_plain_key(self, key: str, share: float) -> bool:
        """An object may be keyed by names or ids."""
        return share > 0.9 or bool(_PLAIN_KEY.fullmatch(key)) or self.is_listed(key)

    def constants(self, given: Sequence[tuple[int, Sequence[Any]]]) -> set[str]:
        """Of the values that each row has: one for a field, or several for the members of a list."""
        repeated = self.repeated((row, constant(value)) for row, values in given for value in values)
        if not (candidates := {text for text in repeated if self._may_be_a_label(json.loads(text))}):
            return set()
        said = [", ".join(sorted(map(_text, values))) for _, values in given]
        rows = [row for row, _ in given]
        personal = personal_answers([self._matches[row] for row in rows], said, [self._draws[r] for r in rows], _TEXT)
        plain = (one for one, text in zip(given, said, strict=True) if _TEXT.key(text) not in personal)
        return candidates.intersection(
            self.repeated((row, constant(value)) for row, values in plain for value in values)
        )

    def _may_be_a_label(self, value: Any) -> bool:
        if isinstance(value, dict | list):
            return all(map(self._may_be_a_label, value.values() if isinstance(value, dict) else value))
        if is_blank(value) or self.is_listed(value):
            return True
        if isinstance(value, str):
            return not any(len(word) > 3 and is_code(word) for word in re.split(r"[\s_]", value))
        return bool(abs(value) < MAX_LABEL_NUMBER)


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        return " ".join(map(_text, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else constant(value)
