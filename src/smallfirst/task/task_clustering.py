"""Finding candidate tasks in mixed traffic. This guesses, so it never decides that a request fits one.

Requests with the same tools and response format, and like instructions, form a family. Within it, each wording is a
task, once dates, numbers and names are masked. Where there are many wordings, something else varies, and the rare ones
are one task together.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise, takewhile

from smallfirst.core.hashing import digest
from smallfirst.core.messages import Tool
from smallfirst.core.request import Request

MAX_FAMILIES = 256
MAX_WORDINGS = 64  # in one family; then as many again, of those that come twice
MAX_SEEN_ONCE = 1024
MANY_WORDINGS = 8
FREQUENT_CALLS = 30
FREQUENT_SHARE = 0.05
TEMPLATED_SHARE = 0.8  # of the requests without a system prompt, below which their openings are taken for chance
READ_CHARACTERS = 20_000
SHOWN_CHARACTERS = 8000
EDGE_WORDS = 6
OPENING_WORDS = 12

MASK = "\0"
ANY_TOOLS = (Tool("various"),)
_WORD = re.compile(r"[\u2e80-\ud7ff]|\w+|\0")
_VALUE = re.compile(
    r"(?<![\w@.+-])[\w.+-]*[\d@][\w@.:/+-]*(?<![.:])(?: ?[AaPp][Mm]\b)?|\bhttps?://\S+"
    r"|\b(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|Mon|Tue|Wed|Thu|Fri|Sat|Sun|January|February|March|April|May|June"
    r"|July|August|September|October|November|December|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b"
)
_BETWEEN_SENTENCES = re.compile(r"\n| (?<=[a-z]{4}[.!?] )")  # and not after Dr. or Prof.
_RUN_OF_MASKS = re.compile(r"\0(?: (?:(?:at|of|on|the) )?\0)+")
_CAPITALISED = r"(?:(?:Mrs?|Ms|Dr|Prof|[A-Z])\. )?\b[^\W\d_a-zß-ÿа-џ\u2e80-\ud7ff][\w'’-]*"
_NAME = re.compile(rf"{_CAPITALISED}(?: (?:(?:van|von|de|del|der|da|di|la|bin|al) )*{_CAPITALISED})*")
_SENTENCE_START = re.compile(r"(?:\A|[.!?:\n]|\0\))[\s*#>-]*\Z")
_AFTER_A_NAME = re.compile(r" (?:is|has|was|will|wrote|asks|says)\b|[,.;)]|[ \t]*(?:\n|\Z)")
_LIST_BEFORE = re.compile(r"(?:\b[A-Z][\w-]*[\"'`]?(?:,| or|, or| ?[/|]) ?[\"'`]?|\A *[-*•] )\Z")
_LIST_AFTER = re.compile(r"[\"'`]?(?:, [\"'`]?[A-Z][\w -]*[\"'`]?(?:,| or| and)| or [\"'`]?[A-Z]| ?[/|] ?[A-Z])")
_OPENING = re.compile(r"[^\n:]{1,400}:|[^\n]{1,400}[.?](?=\s*\n)")
# To translate into another language, or to answer in another format, is another task.
_NOT_NAMES = re.compile(
    "Arabic|Chinese|Czech|Danish|Dutch|English|Finnish|French|German|Greek|Hebrew|Hindi|Indonesian|Italian|Japanese"
    "|Korean|Norwegian|Polish|Portuguese|Russian|Spanish|Swedish|Thai|Turkish|Ukrainian|Vietnamese"
    "|JSON|XML|YAML|HTML|CSV|SQL|Markdown|Python|JavaScript|NOT|NEVER|ONLY|ALWAYS"
)
_UNTELLING = frozenset("a an and are as for helpful in is of please the this to with you your assistant".split())  # noqa: SIM905


@lru_cache(maxsize=256)
def wording_of(instructions: str) -> tuple[str, ...]:
    """The words of a text, with one mask for each run of dates, numbers, addresses and names."""
    words = " ".join(map(_masked, _BETWEEN_SENTENCES.split(instructions[:READ_CHARACTERS])))
    return tuple(_RUN_OF_MASKS.sub(MASK, " ".join(words.split())).split())


@lru_cache(maxsize=2048)
def _masked(sentence: str) -> str:
    """Most sentences of a prompt stay the same when a date in it changes, so each is masked once."""
    return " ".join(_WORD.findall(_NAME.sub(_mask_name, _VALUE.sub(MASK, sentence)).casefold()))


def _mask_name(match: re.Match[str]) -> str:
    """The first word of a sentence, and one in a list of labels, are capitalised without being names."""
    text = match.string
    before = text[max(0, match.start() - 40) : match.start()]
    if _NOT_NAMES.search(match[0]) or _LIST_BEFORE.search(before) or _LIST_AFTER.match(text, match.end()):
        return match[0]
    is_owner = match[0].endswith(("'s", "’s"))
    if _SENTENCE_START.search(before) and not is_owner and not _AFTER_A_NAME.match(text, match.end()):
        first, _, others = match[0].partition(" ")
        return f"{first} {MASK}" if others else first
    return MASK


@dataclass
class Wording:
    """`example` is the text that first had it."""

    name: str
    example: str
    calls: int = 0
    first_input: str | None = None
    varies: bool = False  # whether it came with more than one input


@dataclass
class _Family:
    words: tuple[str, ...]
    pairs: frozenset[tuple[str, str]]
    rest: Wording  # stands for the wordings that are no task of their own
    instructed: bool
    wordings: list[Wording] = field(default_factory=list)
    seen_once: set[int] = field(default_factory=set)

    def has_room_for(self, words: tuple[str, ...]) -> bool:
        if len(self.wordings) < MAX_WORDINGS or hash(words) in self.seen_once:
            return len(self.wordings) < 2 * MAX_WORDINGS
        if len(self.seen_once) == MAX_SEEN_ONCE:
            self.seen_once.clear()
        self.seen_once.add(hash(words))
        return False

    def is_like(self, words: tuple[str, ...], pairs: frozenset[tuple[str, str]]) -> bool:
        same_edge = words[:EDGE_WORDS] == self.words[:EDGE_WORDS] or words[-EDGE_WORDS:] == self.words[-EDGE_WORDS:]
        return same_edge or 2 * len(pairs & self.pairs) > min(len(pairs), len(self.pairs))

    def own_tasks(self) -> list[Wording]:
        wordings = self.wordings
        total = self.rest.calls + sum(wording.calls for wording in wordings)
        if not self.instructed:
            templates = [wording for wording in wordings if wording.varies and wording.calls >= FREQUENT_SHARE * total]
            covered = sum(template.calls for template in templates)
            return templates if len(templates) > 1 and covered >= TEMPLATED_SHARE * total else []
        if len(wordings) < MANY_WORDINGS:
            return wordings
        return [wording for wording in wordings if wording.calls >= max(FREQUENT_CALLS, FREQUENT_SHARE * total)]


class TaskRecogniser:
    """Learns tasks from the requests that it is shown, in bounded memory.

    `observe` gives a request's wording, which never changes. `task_of` gives the task that a wording is now part of.
    """

    def __init__(self) -> None:
        self._families: dict[str, list[_Family]] = {}
        self._known: dict[tuple[str, str], Wording] = {}
        self._family_of: dict[str, _Family] = {}
        self._other = Wording("other", "(any further instructions)")

    def observe(self, request: Request) -> Wording:
        instructions = instructions_of(request)
        text = instructions or _opening_of(request)
        frame = digest(bool(instructions), frame_of(request))
        words = wording_of(text)
        wording = self._known.get((frame, " ".join(words))) or self._place(frame, words, text, request)
        wording.calls += 1
        if not instructions and not wording.varies:
            wording.first_input = wording.first_input or request.input_hash
            wording.varies = wording.first_input != request.input_hash
        return wording

    def task_of(self, wording: Wording) -> Wording:
        family = self._family_of.get(wording.name)
        return wording if family is None or any(task is wording for task in family.own_tasks()) else family.rest

    def family_of(self, wording: Wording) -> Wording:
        family = self._family_of.get(wording.name)
        return family.rest if family else wording

    def _place(self, frame: str, words: tuple[str, ...], text: str, request: Request) -> Wording:
        instructed = bool(instructions_of(request))
        pairs = frozenset(pairwise(words))
        siblings = self._families.get(frame, [])
        family = next((family for family in siblings if not instructed or family.is_like(words, pairs)), None)
        if family is None:
            if sum(map(len, self._families.values())) == MAX_FAMILIES:
                return self._other
            shown = _described(text if instructed else "(no system prompt)", request)
            rest = Wording(_name(words if instructed else ("prompts",), frame, "rest"), shown)
            family = _Family(words, pairs, rest, instructed)
            self._families[frame] = [*siblings, family]
        if not words or not family.has_room_for(words):
            return family.rest
        wording = Wording(_name(words, frame), _described(text, request))
        while wording.name in self._family_of:
            wording.name += "x"
        family.wordings.append(wording)
        self._known[frame, " ".join(words)] = wording
        self._family_of[wording.name] = family
        return wording


def tool_names(request: Request) -> tuple[str, ...]:
    return tuple(sorted(tool.name or "" for tool in request.tools or ()))


def with_any_tools(request: Request) -> Request:
    """An agent may be handed other tools for each job. Such requests are told apart by their instructions alone."""
    return replace(request, tools=ANY_TOOLS) if request.tools else request


def tasks_among(requests: Sequence[Request]) -> dict[str, list[int]]:
    """The places of each task's requests, as `import` tells them apart and names them."""
    recogniser = TaskRecogniser()
    wordings = [recogniser.observe(request) for request in requests]
    tasks = {wording.name: recogniser.task_of(wording).name for wording in {w.name: w for w in wordings}.values()}
    by_task = defaultdict[str, list[int]](list)
    for row, wording in enumerate(wordings):
        by_task[tasks[wording.name]].append(row)
    return by_task


def instructions_of(request: Request) -> str:
    """The system prompt, from all the messages that open a chat with one."""
    opening = takewhile(lambda message: message.is_instruction, request.messages or ())
    return "\n".join(message.text or "" for message in opening).strip()


def _opening_of(request: Request) -> str:
    """Without a system prompt, what may be the start of a template."""
    text = (request.prompt or (request.messages and request.messages[0].text) or "").strip()
    if opening := _OPENING.match(text):
        return opening[0]
    words = text[:400].split()
    return " ".join(words[:OPENING_WORDS]) if len(words) > OPENING_WORDS else ""


def frame_of(request: Request) -> object:
    """Descriptions and lists of allowed values may vary like a system prompt, so only names count."""
    tools = list(tool_names(request))
    if not request.wants_json or not request.response_format:
        return tools
    properties = (request.response_format.schema or {}).get("properties")
    return tools, request.response_format.kind, sorted(properties) if isinstance(properties, dict) else None


def _described(text: str, request: Request) -> str:
    tools = f"[tools: {', '.join(tool.name or '?' for tool in request.tools)}] " if request.tools else ""
    return ("[JSON] " if request.wants_json else "") + tools + " ".join(text[:SHOWN_CHARACTERS].split())


def _name(words: tuple[str, ...], *salt: str) -> str:
    """The same wording has the same name in any log."""
    telling = [word[:12] for word in words if word != MASK and word not in _UNTELLING][:3]
    return "-".join([*telling, digest(words, salt)[:4]])
