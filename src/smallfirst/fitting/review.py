"""`--review`: a promise against the truth, from a person's verdicts on the test rows where the answers differ.

Where two answers are equal, the truth does not change their difference, so those rows need no reference.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from smallfirst.cascade.fit_summary import Review
from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.cascade.target import Target
from smallfirst.core.errors import SmallfirstError
from smallfirst.fitting.baseline_checks import ROUNDING
from smallfirst.fitting.candidate_chains import Chain
from smallfirst.fitting.certification import passing_chains
from smallfirst.fitting.review_sheet import Question, ReviewSheet
from smallfirst.fitting.search_and_certify import FitProcedure
from smallfirst.metrics.label_answers import labelled
from smallfirst.recording.replay import Replay
from smallfirst.task.answer_types import answer_of


def require_reviewable(replay: Replay, target: Target, file: Path) -> None:
    if target.kind != "max-drop" or target.floors:
        raise SmallfirstError("--review goes with --max-drop alone, such as --max-drop 0.02.")
    if not replay.measures_agreement_with_last:
        raise SmallfirstError("This recording has references, or is not scored against its last model. Drop --review.")
    ReviewSheet(file)


def reviewed_chain(procedure: FitProcedure, target: Target, file: Path) -> tuple[Chain, Review]:
    """The last model alone, until every row is judged: a user may well fill in the easy ones first."""
    prepared = procedure.prepare(target)
    source = prepared.source
    tested = source.replay
    # A majority's answer is none of those that are shown.
    line = [chain for chain in procedure.line(target) if not any(s.rule and s.rule.votes for s in chain.stages(tested))]
    differing = _differing(line, source)
    questions = _questions(tested, differing, procedure.seed)
    labels = labelled(procedure.rows)
    verdicts = ReviewSheet(file).verdicts(list(questions.values()), labels.names if labels else ())
    review = Review(file=file.name, rows=len(questions), unfilled=len(questions) - len(verdicts))
    if review.unfilled:
        return procedure.large, review
    quality = np.ones_like(tested.quality)
    for row, question in questions.items():
        right = verdicts[question.key]
        for model in [*differing[row], len(tested.models) - 1]:
            # Where the reviewer cannot tell, the last model is taken to be right.
            is_last = model == len(tested.models) - 1
            quality[model, row] = is_last if right is None else _answer(tested, model, row) in right
        others = np.isin(np.arange(len(tested.models)), differing[row], invert=True)
        quality[others, row] = quality[-1, row]
    scoring = tested.manifest.scoring.model_copy(update={"agreement_with": None, "metric": None})
    manifest = tested.manifest.model_copy(update={"scoring": scoring})
    judged = ReplayRunner(replace(tested, manifest=manifest, quality=quality, value=quality))
    *_, chain = procedure.large, *passing_chains(line, judged, target, procedure.seed, prepared.cut.untested)
    drop = float(quality[-1].mean() - judged.outcome(chain.stages(tested)).quality.mean())
    return chain, review.model_copy(update={"drop": drop})


def _differing(line: Sequence[Chain], source: ReplayRunner) -> dict[int, list[int]]:
    """By row, the models whose answers differ from the last's, and are kept by some candidate."""
    replay = source.replay
    used = np.zeros(replay.quality.shape, dtype=bool)
    for chain in line:
        stage = source.outcome(chain.stages(replay)).decisions.stage
        used[np.array(chain.models)[stage], np.arange(len(replay))] = True
    used &= replay.quality < 1 - ROUNDING
    used[-1] = False
    return {row: np.flatnonzero(used[:, row]).tolist() for row in np.flatnonzero(used.any(axis=0)).tolist()}


def _answer(replay: Replay, model: int, row: int) -> str:
    [output] = replay.outputs[model].take(np.array([row]))
    return (answer_of(output) or "").strip()


def _questions(tested: Replay, differing: dict[int, list[int]], seed: int) -> dict[int, Question]:
    questions = {}
    for row, models in differing.items():
        example = tested.whole_examples[row]
        answers = sorted({_answer(tested, model, row) for model in (*models, len(tested.models) - 1)})
        random.Random(f"{seed} {example.input_hash}").shuffle(answers)
        questions[row] = Question(example.input_hash, example.without_instructions(), tuple(answers))
    return questions
