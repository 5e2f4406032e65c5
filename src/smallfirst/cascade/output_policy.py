"""What makes an early stage's output unacceptable, whatever its score. Replays and live runs share it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.decoding_settings import LABEL_TOKENS
from smallfirst.core.files import Stored
from smallfirst.core.output_table import Outputs
from smallfirst.models.output_faults import UNANSWERED
from smallfirst.recording.replay import Replay
from smallfirst.task.schema_validation import allows

CUT_BY_DESIGN = 0.05  # of the last model's outputs


class Policy(Stored):
    """An error, a refusal, an answer that the request's schema forbids and what a student has not learned always defer.

    So does a cut-off, unless the limit was `cut_off_within` tokens or fewer.
    """

    cut_off_within: Annotated[int, Field(ge=0)] = LABEL_TOKENS

    @classmethod
    def for_traffic(cls, replay: Replay) -> "Policy":
        """Where the requests' own limits often cut the last model off, that is the answer which they ask for."""
        limits = replay.asked_limits
        cut = replay.outputs[-1].equals("finish_reason", "length") & (limits <= replay.limits(-1)) & np.isfinite(limits)
        common = [int(limit) for limit in np.unique(limits[cut]) if cut[limits == limit].mean() > CUT_BY_DESIGN]
        return cls(cut_off_within=max([LABEL_TOKENS, *common]) if cut.mean() > CUT_BY_DESIGN else LABEL_TOKENS)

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
        return outputs.with_context(rejected=rejected)

    def applied(self, replay: Replay) -> Replay:
        outputs = [
            self.judged(recorded, replay.limits(model), replay.constraints)
            for model, recorded in enumerate(replay.outputs)
        ]
        return replace(replay, outputs=outputs)
