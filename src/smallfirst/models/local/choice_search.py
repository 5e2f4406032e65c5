"""The most probable of a few given answers, with as few passes over the input as will prove it.

CTranslate2 reads the input again for each answer that it scores. But a greedy pass shows every token's probability
along its own path, and a choice is no more probable than its beginning. So most choices need no pass of their own.
"""

import math
from collections.abc import Callable, Sequence

Scored = tuple[list[int], list[float]]  # token ids and their log-probs


def openings_of(choices: Sequence[list[int]]) -> set[tuple[int, ...]]:
    """A greedy pass has more to tell for as long as its path is one of these."""
    return {tuple(choice[:length]) for choice in choices for length in range(1, len(choice))}


class ChoiceSearch:
    """Of one input."""

    def __init__(self, choices: Sequence[list[int]]) -> None:
        self._choices = choices
        self._logprobs: list[list[float]] = [[] for _ in choices]  # of as much of each as is known
        self._on_path = list(range(len(choices)))

    def step(self, token: int, logprob_of: Callable[[int], float]) -> None:
        """Takes the greedy pass's next token."""
        following = []
        for place in self._on_path:
            choice, known = self._choices[place], self._logprobs[place]
            own = choice[len(known)]
            known.append(logprob_of(own))
            if own == token and len(known) < len(choice):
                following.append(place)
        self._on_path = following

    @property
    def _leader(self) -> int:
        """A value that overflowed leads, so that it is reported."""
        bounds = [math.inf if math.isnan(bound) else bound for bound in map(sum, self._logprobs)]
        return bounds.index(max(bounds))

    @property
    def unscored(self) -> list[int] | None:
        """The choice that has to be scored next, or None once the best is known."""
        leader = self._leader
        return None if len(self._logprobs[leader]) == len(self._choices[leader]) else self._choices[leader]

    def score(self, logprobs: list[float]) -> None:
        """Those of `unscored`."""
        self._logprobs[self._leader] = logprobs

    @property
    def best(self) -> Scored:
        return self._choices[self._leader], self._logprobs[self._leader]
