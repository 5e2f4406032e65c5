"""The fields of a structured answer, and when each is the same.

A field's name is its keys joined by dots, whatever lists lie between. Values are as `answer_types.parsed` gives them.
"""

import datetime
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from smallfirst.core.errors import SmallfirstError

EXACT = "exact"
IGNORE = "ignore"
JUDGE = "judge"
WITHIN = "within:"
TOOL = "name"  # the field that holds a tool's name
MAX_DEPTH = 32
MAX_MEMBERS = 200
TIMES_EACH = 5  # that the members of a set come on average

FieldRules = Mapping[str, str]
GivenFieldRules = FieldRules | Sequence[str] | None  # or as on the command line: ["reason=ignore"]


def field_rules(given: GivenFieldRules) -> dict[str, str]:
    texts = [given] if isinstance(given, str) else given or ()
    rules = {}
    for name, rule in given.items() if isinstance(given, Mapping) else (t.rpartition("=")[::2] for t in texts):
        rule = "".join(str(rule).casefold().split())
        if not name.strip() or (rule not in (EXACT, IGNORE, JUDGE) and tolerance(rule) is None):
            raise SmallfirstError(
                "--field takes a name and one of exact, within:X, judge and ignore, such as total=within:0.01."
            )
        rules[name.strip()] = rule
    return rules


def tolerance(rule: str | None) -> Decimal | None:
    with suppress(ArithmeticError):
        if rule and rule.startswith(WITHIN) and 0 <= (limit := Decimal(rule.removeprefix(WITHIN))) < 10**18:
            return limit
    return None


def is_named(name: str, given: str) -> bool:
    """The end of a name will do, as `city` does for `arguments.city`."""
    return f".{name}".casefold().endswith(f".{given}".casefold())


def rule_of(name: str, rules: FieldRules) -> str | None:
    """The most exact name decides. A field without a rule takes that of the object around it."""
    while rules and name:
        if named := [given for given in rules if is_named(name, given)]:
            return rules[max(named, key=len)]
        name = name.rpartition(".")[0]
    return None


def rules_in_words(rules: FieldRules) -> str:
    words = {IGNORE: "is ignored", JUDGE: "is judged"}
    said = (
        f"{name} {words.get(rule) or rule.replace(WITHIN, 'may differ by ')}"
        for name, rule in rules.items()
        if rule != EXACT
    )
    return ", and ".join(said)


def leaves(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each field's values, in their order. A list of plain values is one value."""
    if depth < MAX_DEPTH and isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves(item, f"{name}.{key}" if name else key, depth + 1)
    elif depth < MAX_DEPTH and isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for item in value:
            yield from leaves(item, name, depth + 1)
    elif name:
        yield name, value


def changed(value: Any, change: Callable[[str, Any], Any], name: str = "", depth: int = 0) -> Any:
    """With each field as `change` gives it. One for which that is `...` is left out."""
    if depth < MAX_DEPTH and isinstance(value, dict):
        named = ((key, f"{name}.{key}" if name else key, item) for key, item in value.items())
        items = ((key, change(own, changed(item, change, own, depth + 1))) for key, own, item in named)
        return {key: item for key, item in items if item is not ...}
    if depth < MAX_DEPTH and isinstance(value, list):
        return [changed(item, change, name, depth + 1) for item in value]
    return value


def are_alike(first: Any, second: Any, rules: FieldRules, name: str = "", depth: int = 0) -> bool:
    """Equal, but for numbers and dates that may differ by so much, or by so many days."""
    if first == second or depth > MAX_DEPTH:
        return bool(first == second)
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return all(are_alike(first[k], second[k], rules, f"{name}.{k}" if name else k, depth + 1) for k in first)
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return all(are_alike(*pair, rules, name, depth + 1) for pair in zip(first, second, strict=True))
    limit = tolerance(rule_of(name, rules))
    with suppress(ArithmeticError, ValueError, TypeError):
        return limit is not None and abs(_size(first) - _size(second)) <= limit
    return False


def _size(value: Any) -> Decimal:
    if isinstance(value, tuple):
        return Decimal(value[0])
    if not isinstance(value, str):
        raise TypeError
    return Decimal(datetime.date.fromisoformat(value).toordinal() if value[4:5] == "-" else value)


def are_rankings(lists: Iterable[list[Any]]) -> bool:
    """Lists of one length, as the best three, say something by their order."""
    lengths = Counter(map(len, lists))
    [(length, times)] = lengths.most_common(1) or [(0, 0)]
    return length > 1 and times >= 0.9 * lengths.total()


def sets_among(values: Iterable[Any]) -> set[str]:
    """The fields that are lists of labels."""
    lists = defaultdict[str, list[list[Any]]](list)
    for name, value in (leaf for one in values for leaf in leaves(one) if isinstance(leaf[1], list)):
        lists[name].append(value)
    sets = set()
    for name, own in lists.items():
        members = [member for one in own for member in one]
        if members and all(isinstance(member, str) for member in members) and not are_rankings(own):
            repeat = len(set(members)) <= min(MAX_MEMBERS, len(members) / TIMES_EACH)
            sets |= {name} if repeat and sum(map(len, map(set, own))) >= 0.99 * len(members) else set()
    return sets


def sets_in_schema(schema: Any, name: str = "", depth: int = 0) -> set[str]:
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return set()
    properties = schema.get("properties") if isinstance(schema.get("properties"), dict) else {}
    inner = [(f"{name}.{key}" if name else key, own) for key, own in (properties or {}).items()]
    sets = set[str]().union(
        *(sets_in_schema(own, key, depth + 1) for key, own in [*inner, (name, schema.get("items"))])
    )
    return sets | ({name} if name and schema.get("uniqueItems") is True else set())
