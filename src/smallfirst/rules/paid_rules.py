"""The rules that pay for their signal, in each form that a recording lets `fit` and `compare` try."""

from smallfirst.recording.replay import Replay
from smallfirst.rules.answer_similarity import Likeness
from smallfirst.rules.auto import Auto
from smallfirst.rules.consistency import COUNTS, Consistency
from smallfirst.rules.rule import Rule
from smallfirst.rules.verifier import Verified


def paid_forms(rule: Rule, replay: Replay, model: int) -> list[Rule]:
    """What to try in place of a bare `consistency`, or beside `auto`, after this model."""
    outputs = replay.outputs[model]
    forms: list[Rule] = []
    if isinstance(rule, Auto | Consistency) and (most := outputs.usual_samples()):
        likeness = Likeness.for_recording(replay.manifest.scoring, outputs)
        asked = rule.count if isinstance(rule, Consistency) else None
        counts = [asked] if asked else [count for count in COUNTS if count < most] + [most]
        forms += [Consistency(count, False, likeness) for count in counts]
        forms += [Consistency(count, True, likeness) for count in counts if count > 1]
    if isinstance(rule, Auto) and outputs.has("verdict").any():
        forms.append(Verified())
    return forms
