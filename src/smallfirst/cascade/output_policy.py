"""What makes an early stage's output unacceptable, whatever its score. Replays and live runs share it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Annotated

import numpy as np
from pydantic import Field

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.decoding_settings import LABEL_TOKENS
from smallfirst.core.files import Stored
from smallfirst.core.output_table import Outputs
from smallfirst.models.output_faults import UNANSWERED
from smallfirst.recording.replay import Replay
from smallfirst.task.answer_types import label_key, labels_in, stored_answer
from smallfirst.task.schema_validation import allows
from smallfirst.task.tokens import words

CUT_BY_DESIGN = 0.05  # of the last model's outputs


class Policy(Stored):
    """An error, a refusal, an answer that the request's schema forbids and what a student has not learned always defer.

    So does a cut-off, unless the limit was `cut_off_within` tokens or fewer, and a label or a tool in
    `always_defer`.
    """

    cut_off_within: Annotated[int, Field(ge=0)] = LABEL_TOKENS
    always_defer: tuple[str, ...] = ()
    keeps_conversations: bool = False  # with the last model, once they have reached it
    caches: bool = False  # the last model's answers, for identical requests

    @classmethod
    def for_traffic(cls, replay: Replay, always_defer: Sequence[str] = ()) -> "Policy":
        """Where the requests' own limits often cut the last model off, that is the answer which they ask for."""
        limits = replay.asked_limits
        cut = replay.outputs[-1].equals("finish_reason", "length") & (limits <= replay.limits(-1)) & np.isfinite(limits)
        common = [int(limit) for limit in np.unique(limits[cut]) if cut[limits == limit].mean() > CUT_BY_DESIGN]
        within = max([LABEL_TOKENS, *common]) if cut.mean() > CUT_BY_DESIGN else LABEL_TOKENS
        return cls(cut_off_within=within, always_defer=tuple(always_defer))

    def _is_reserved(self, answer: str | None) -> bool:
        """A longer reply that names the label may well mean it."""
        named = labels_in(answer or "")
        said = f" {' '.join(words(answer or ''))} ".casefold() if len(named) == 1 else ""
        return any(
            label_key(one) in named or f" {' '.join(words(one))} ".casefold() in said for one in self.always_defer
        )

    def accepts_cut_off(self, limits: Floats) -> Mask:
        return limits <= self.cut_off_within

    def judged(self, outputs: Outputs, limits: Floats, constraints: Sequence[str | None] | None) -> Outputs:
        """The outputs with the unacceptable ones marked. `limits` is infinite where there was none."""
        rejected = outputs.has("error") | outputs.equals("fault", *UNANSWERED)
        rejected |= outputs.equals("finish_reason", "content_filter")
        rejected |= outputs.equals("finish_reason", "length") & ~self.accepts_cut_off(limits)
        constrained = np.array([bool(one) for one in constraints]) if constraints else False
        rows = np.flatnonzero(~rejected & ((constrained & outputs.has("text")) | outputs.has("tool_calls")))
        if len(rows):
            checked = outputs.take(rows)
            asked = [constraints[row] if constraints else None for row in rows.tolist()]
            cases = list(zip(asked, checked.values("text"), checked.values("tool_calls"), strict=True))
            allowed = {case: allows(*case[:2], case[2] and json.loads(case[2])) for case in set(cases)}
            rejected[rows] = [not allowed[case] for case in cases]
        if self.always_defer:  # a sample may become the answer, by a majority
            answers = map(stored_answer, outputs.values("text"), outputs.values("tool_calls"))
            given = [(answer, *(own or ())) for answer, own in zip(answers, outputs.values("samples"), strict=True)]
            is_reserved = cache(self._is_reserved)
            rejected |= np.array([any(map(is_reserved, own)) for own in given], dtype=bool)
        return outputs.with_context(rejected=rejected)

    def applied(self, replay: Replay) -> Replay:
        outputs = [
            self.judged(recorded, replay.limits(model), replay.constraints)
            for model, recorded in enumerate(replay.outputs)
        ]
        if self.always_defer:  # the last model's own are sound
            unreserved = self.model_copy(update={"always_defer": ()})
            outputs[-1] = unreserved.judged(replay.outputs[-1], replay.limits(-1), replay.constraints)
        return replace(
            replay, outputs=outputs, needs_last=bool(self.always_defer), keeps_conversations=self.keeps_conversations
        )
