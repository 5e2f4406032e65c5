"""Which of the gateway's tasks a call belongs to."""

from collections.abc import Sequence

from smallfirst.core.request import Request
from smallfirst.gateway.calls import Call
from smallfirst.gateway.serving import Served

OTHER = "other"


class Tasks:
    """`others` take what belongs to none of the `named`. There is one for each last model."""

    def __init__(self, named: Sequence[Served], others: Sequence[Served]) -> None:
        self.named = {task.name: task for task in named}
        self._others = others

    @property
    def all(self) -> list[Served]:
        return [*self.named.values(), *self._others]

    def of(self, call: Call) -> Served:
        if not self.named:
            return self._others[0]
        if call.task is not None:
            return self.named.get(call.task) or self.other(call.model)
        return self.named.get(call.model or "") or self._recognised(call.request) or self.other(call.model)

    def other(self, model: str | None = None) -> Served:
        """The one whose last model has that name, or else the first."""
        named = (task for task in self._others if model in (task.last.name, task.last.signature.model))
        return next(named, self._others[0])

    def is_for_another_model(self, model: object) -> bool:
        """Whether a request that names it passes through. Only a home's do."""
        return False

    def _recognised(self, request: Request) -> Served | None:
        redaction = self._others[0].redaction
        request = (redaction and redaction.of_request(request)) or request
        return self._recognised_as_stored(request)

    def _recognised_as_stored(self, request: Request) -> Served | None:
        return self._fitting(request, least_text=0)

    def _fitting(self, request: Request, least_text: int) -> Served | None:
        """The task whose prompt fits with most fixed text. Where two tie, it may be the other's traffic."""
        fitting = [
            (len(match.variant.fixed_text), task)
            for task in [*self.named.values()]
            if task.prompt and task.prompt.variants and (match := task.prompt.match(request))
        ]
        most = max([least_text, *(size for size, _ in fitting)])
        best = [task for size, task in fitting if size == most]
        return best[0] if len(best) == 1 else None
