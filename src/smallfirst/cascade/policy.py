"""What makes an early stage's output unacceptable, whatever its score. Replays and live runs share it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.files import Stored
from smallfirst.core.messages import Json
from smallfirst.core.output import valid_json
from smallfirst.core.outputs import Outputs
from smallfirst.core.progress import log
from smallfirst.core.settings import LABEL_TOKENS, kind_of
from smallfirst.core.signature import Signature
from smallfirst.core.text import count
from smallfirst.engines.faults import UNANSWERED
from smallfirst.recording.replay import Replay

CUT_BY_DESIGN = 0.05  # of the last model's outputs
SETTING_ROWS = 30


class Policy(Stored):
    """An error, a refusal, invalid JSON and what a student has not learned always defer, as does a missing signal.

    So does a cut-off, unless the limit was `cut_off_within` tokens or fewer. None accepts every cut-off, which is
    how cascades of format 1 were tested.
    """

    cut_off_within: Annotated[int, Field(ge=0)] | None = LABEL_TOKENS

    @classmethod
    def for_traffic(cls, replay: Replay) -> "Policy":
        """Where the requests' own limits often cut the last model off, that is the answer which they ask for."""
        limits = replay.asked_limits
        cut = replay.outputs[-1].equals("finish_reason", "length") & (limits <= replay.limits(-1)) & np.isfinite(limits)
        common = [int(limit) for limit in np.unique(limits[cut]) if cut[limits == limit].mean() > CUT_BY_DESIGN]
        return cls(cut_off_within=max([LABEL_TOKENS, *common]) if cut.mean() > CUT_BY_DESIGN else LABEL_TOKENS)

    def accepts_cut_off(self, limits: Floats) -> Mask:
        return limits <= (np.inf if self.cut_off_within is None else self.cut_off_within)

    def judged(self, outputs: Outputs, limits: Floats, wants_json: Mask) -> Outputs:
        """The outputs with the unacceptable ones marked. `limits` is infinite where there was none."""
        rejected = outputs.has("error") | outputs.equals("fault", *UNANSWERED)
        rejected |= outputs.equals("finish_reason", "content_filter")
        rejected |= outputs.equals("finish_reason", "length") & ~self.accepts_cut_off(limits)
        structured = (wants_json & outputs.has("text")) | outputs.has("tool_calls")
        if structured.any():
            checked = outputs.take(structured)
            calls = (listed and json.loads(listed) for listed in checked.values("tool_calls"))
            rejected[structured] |= ~np.array(list(map(valid_json, checked.values("text"), calls)))
        return outputs.with_context(rejected=rejected)

    def applied(self, replay: Replay) -> Replay:
        outputs = [
            self.judged(recorded, replay.limits(model), replay.wants_json)
            for model, recorded in enumerate(replay.outputs)
        ]
        return replace(replay, outputs=outputs)


def is_fitted_for(settings: Mapping[str, Any], fitted: Sequence[Json], signature: Signature | None) -> bool:
    """Whether the promise covers a request with these settings. One that only repeats the signature is no change."""
    signed = {"language": signature.decoding.language, **signature.extra} if signature else {}

    def departures(kind: Json) -> Json:
        return {name: value for name, value in kind.items() if signed.get(name) != value}

    kind = kind_of(settings)
    # Log-probs come only with a transcription in plain JSON.
    return "response_format" not in kind and departures(kind) in map(departures, fitted)


def fitted_rows(replay: Replay, fitted: Sequence[Json], signature: Signature | None) -> Mask:
    """A row whose settings were not recorded counts as covered."""
    kinds, rows = replay.settings
    return np.array([kind is None or is_fitted_for(kind, fitted, signature) for kind in kinds])[rows]


def with_common_settings(replay: Replay) -> tuple[Replay, tuple[Json, ...]]:
    """The settings that were seen often enough for a promise to say something of them, and the rows that have them."""
    seen = Counter(replay.manifest.traffic)
    if not seen:
        kinds, rows = replay.settings
        for kind, times in zip(kinds, np.bincount(rows, minlength=len(kinds)).tolist(), strict=True):
            seen[json.dumps(kind_of(kind or {}), sort_keys=True)] += times
    enough = min(SETTING_ROWS, max(seen.values()))
    common = tuple(json.loads(kind) for kind, times in seen.items() if times >= enough)
    covered = fitted_rows(replay, common, replay.models[0].signature)
    if covered.any() and not covered.all():
        rare = count(int((~covered).sum()), "row")
        log.info(f"Leaving out {rare} with rare decoding settings. Such requests go to {replay.models[-1].name}.")
    return (replay.take(covered) if covered.any() else replay), common
