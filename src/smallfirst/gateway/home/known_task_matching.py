"""Sorting requests into the tasks that a home has found. A cascade still answers only those that fit its `Task`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

from smallfirst.core.files import Stored
from smallfirst.core.hashing import digest
from smallfirst.core.request import Request
from smallfirst.task.task_clustering import ANY_TOOLS, frame_of, instructions_of, tool_names, with_any_tools, wording_of

SHARED = 0.95  # of a task's requests
MIN_REQUESTS = 10  # distinct ones, to tell what they share from chance
MIN_OPENING = 3  # words
OPENING_CHARACTERS = 400
MAX_PAIRS = 2000
SKETCH_WORDS = 64

Words = tuple[str, ...]


class TextEdge(Stored):
    """A text's first or last words. Only their hash is kept."""

    words: int = 0
    hash: str = digest(())[:12]

    @classmethod
    def of(cls, texts: Sequence[Words]) -> "TextEdge":
        """The longest start that nearly all of the texts have."""
        sharing = list(texts)
        length = 0
        while following := Counter(words[length] for words in sharing if len(words) > length).most_common(1):
            [(word, times)] = following
            if times < SHARED * len(texts):
                break
            sharing = [words for words in sharing if words[length : length + 1] == (word,)]
            length += 1
        return cls(words=length, hash=_hash(sharing[0][:length]))

    def starts(self, words: Words) -> bool:
        return _hash(words[: self.words]) == self.hash


class Pattern(Stored):
    """The system prompt is matched whole, once dates and names are masked, unless more than those varied in it.

    Then it is matched by its start, its end, and the pairs of words that were always between them.
    """

    frame: str  # the tools and the response format
    start: TextEdge
    end: TextEdge | None = None  # None where `start` is the whole
    pairs: tuple[str, ...] = ()
    opening: TextEdge = TextEdge()  # of the user's message
    any_tools: bool = False

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "Pattern":
        texts = [wording_of(instructions_of(request)) for request in requests]
        start = TextEdge.of(texts)
        distinct = {request.input_hash: _opening(request) for request in requests}
        opening = TextEdge.of(list(distinct.values())) if len(distinct) >= MIN_REQUESTS else TextEdge()
        known = {
            "frame": _frame(requests[0]),
            "any_tools": requests[0].tools == ANY_TOOLS,
            "start": start,
            "opening": opening if opening.words >= MIN_OPENING else TextEdge(),
        }
        if sum(len(words) == start.words for words in texts) >= SHARED * len(texts):
            return cls.model_validate(known)
        pairs = Counter(pair for words in texts for pair in _pairs(words))
        always = sorted(pair for pair, times in pairs.items() if times == len(texts))[:MAX_PAIRS]
        return cls.model_validate(known | {"end": TextEdge.of([words[::-1] for words in texts]), "pairs": always})

    @property
    def detail(self) -> tuple[int, int, bool]:
        return (
            self.start.words + self.opening.words + (self.end.words if self.end else 1),
            len(self.pairs),
            not self.any_tools,
        )

    def takes_frame(self, request: Request) -> bool:
        return self.frame == _frame(with_any_tools(request) if self.any_tools else request)

    def matches(self, request: Request) -> bool:
        words = wording_of(instructions_of(request))
        if not self.start.starts(words) or not self.takes_frame(request):
            return False
        if self.opening.words and not self.opening.starts(_opening(request)):
            return False
        if self.end is None:
            return len(words) == self.start.words
        return self.end.starts(words[::-1]) and _pairs(words).issuperset(self.pairs)


def best_match(request: Request, tasks: Mapping[str, Sequence[Pattern]]) -> str | None:
    """The task whose matching pattern says most. Where two tie, neither's promise is known to cover the request."""
    matches = [(pattern.detail, name) for name, own in tasks.items() for pattern in own if pattern.matches(request)]
    most = max((detail for detail, _ in matches), default=None)
    best = {name for detail, name in matches if detail == most and detail[0]}
    return best.pop() if len(best) == 1 else None


def sketch_of(request: Request) -> tuple[str, ...]:
    """Hashes of a sample of its instructions' words and its tools' names, which is much the same after an edit."""
    words = wording_of(instructions_of(request)) or _opening(request)
    return tuple(sorted({_hash((word,))[:8] for word in (*words, *tool_names(request))})[:SKETCH_WORDS])


def likeness(first: Sequence[str], second: Sequence[str]) -> float:
    """The share of their words that both have."""
    sample = sorted({*first, *second})[:SKETCH_WORDS]
    return len(set(sample).intersection(first, second)) / max(len(sample), 1)


@lru_cache(maxsize=4096)
def _hash(words: Words) -> str:
    return digest(words)[:12]


@lru_cache(maxsize=64)
def _pairs(words: Words) -> frozenset[str]:
    return frozenset(_hash(pair)[:8] for pair in pairwise(words))


def _frame(request: Request) -> str:
    return digest(frame_of(request), bool(request.audio))[:12]


def _opening(request: Request) -> Words:
    said = (message.text for message in request.messages or () if not message.is_instruction)
    return wording_of((request.prompt or next(said, None) or "")[:OPENING_CHARACTERS])
