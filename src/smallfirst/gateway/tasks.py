"""Which of the gateway's tasks a call belongs to."""

from collections.abc import Sequence

from smallfirst.core.request import Request
from smallfirst.gateway.calls import Call
from smallfirst.gateway.serving import Served


class Tasks:
    """`others` take what belongs to none of the `named`. There is one for each last model."""

    def __init__(self, named: Sequence[Served], others: Sequence[Served]) -> None:
        self.all = [*named, *others]
        self._named = {task.name: task for task in named}
        self.names = list(self._named)
        self._others = others

    def of(self, call: Call) -> Served:
        if not self._named:
            return self._others[0]
        if call.task is not None:
            return self._named.get(call.task) or self.other(call.model)
        return self._named.get(call.model or "") or self._recognised(call.request) or self.other(call.model)

    def other(self, model: str | None = None) -> Served:
        """The one whose last model has that name, or else the first."""
        named = (task for task in self._others if model in (task.last.name, task.last.signature.model))
        return next(named, self._others[0])

    def _recognised(self, request: Request) -> Served | None:
        """Where two tasks match equally well, neither's promise is known to cover the request."""
        matches = [(task.likeness(request), task) for task in self._named.values()]
        most = max(words for words, _ in matches)
        best = [task for words, task in matches if words == most]
        return best[0] if most and len(best) == 1 else None
