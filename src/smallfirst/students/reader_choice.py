"""How a student reads: the encoder, and whether in windows or in pairs. Each is tried on a sample, by total cost."""

import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smallfirst.core.arrays import Ints
from smallfirst.core.cpu_cores import cores
from smallfirst.core.progress import log
from smallfirst.encoders.encoder_choice import ENGLISH, LARGE, REVISIONS, SEARCH, SECONDS_PER_TOKEN, pick_encoder
from smallfirst.encoders.sentence_encoder import CachingEncoder, Form, SentenceEncoder
from smallfirst.models.checkpoints import NotOnTheHub
from smallfirst.students.head_fitting import TrainedStudent
from smallfirst.students.pair_features import MAX_SLOTS, SLOT_BREAK
from smallfirst.students.student_features import LONG_CHARACTERS, FeatureReader

SCREENED_ROWS = 1500
ALLOWANCE_SHARES = (0.6, 0.8, 1.0)  # a test lets through about the middle one, and three are steadier than one
CLEAR_GAIN = 0.01  # of the inputs, for another way of reading to be more than luck
LIKELY_GAIN = 0.25  # of what is deferred, that a larger encoder or tuning may spare
SETTLED = 0.025  # deferred, which leaves nothing to gain
UTILISATION = 0.2  # a machine is sized for its peaks, so it is paid for far longer than it works
QUICK_SHARE = 0.5  # of the inputs, that a quick tier usually takes
ENCODING_SECONDS = 300  # of one core, for all the texts of a fit
TUNING_SECONDS = 240  # on this machine
TUNING_ROWS = 3000
TUNING_PASSES = 10  # its time, in passes at int8 over the texts
GPU_CORES = 50
WINDOW_TOKENS = 256
LONG_SHARE = 0.05
TIMED_TEXTS = 9

Trial = Callable[[FeatureReader, Ints], TrainedStudent[Any]]


@dataclass(frozen=True)
class StudentBudget:
    """`allowance` is the share of wrong answers that the promise leaves. A call costs as much as `call_seconds` of one
    core. `texts` is how many will be read in all, and `latency` the most seconds for one.
    """

    allowance: float = 0.05
    call_seconds: float = math.inf
    texts: int = 0
    latency: float | None = None

    def deferral(self, trained: TrainedStudent[Any]) -> float:
        """The share that would be deferred. Errors are half as they fell and half as foretold, which is steadier."""
        chance = trained.out_of_fold.chance
        order = np.argsort(-chance, kind="stable")[: int((chance > 0).sum())]
        errors = ((trained.wrong + 1 - chance) / 2)[order].cumsum() / len(chance)
        return 1 - float(np.searchsorted(errors, self.allowance * np.array(ALLOWANCE_SHARES)).mean()) / len(chance)

    def in_calls(self, seconds: float) -> float:
        return seconds / UTILISATION / self.call_seconds

    def cost(self, trained: TrainedStudent[Any], seconds: float) -> float:
        """For each input, in calls of the last model."""
        return self.deferral(trained) + self.in_calls(seconds)


class ReaderChooser:
    """`asked` is `auto`, `ngrams`, an encoder's name or folder. It keeps what it has encoded and chosen."""

    def __init__(self, asked: str = "auto", budget: StudentBudget | None = None) -> None:
        self.asked = asked
        self.budget = budget or StudentBudget()
        self._loaded: dict[tuple[str, Form], SentenceEncoder] = {}
        self._chosen: tuple[FeatureReader, int, bool] | None = None

    def _encoder(self, name: str, form: Form = "int8") -> SentenceEncoder:
        if (name, form) not in self._loaded:
            self._loaded[name, form] = CachingEncoder(SentenceEncoder.load(name, REVISIONS.get(name), form=form))
        return self._loaded[name, form]

    def choose(
        self, texts: Sequence[str], trial: Trial, seed: int, needs_encoder: bool = False, copies: bool = False
    ) -> FeatureReader:
        """A student that `copies` compares no slots, and gains nothing from the largest encoder.

        The choice is made again once the texts have doubled.
        """
        rows = np.sort(np.random.default_rng(seed).permutation(len(texts))[:SCREENED_ROWS])
        if not self._chosen or len(rows) >= 2 * self._chosen[1] or copies != self._chosen[2]:
            if needs_encoder:
                reader = FeatureReader(self._encoder(pick_encoder(texts) if self.asked == "auto" else self.asked))
            else:
                reader = self._screened(texts, lambda one: self.budget.deferral(trial(one, rows)), copies)
            self._chosen = reader, len(rows), copies
        return self._chosen[0]

    def _screened(
        self, texts: Sequence[str], deferral: Callable[[FeatureReader], float], copies: bool
    ) -> FeatureReader:
        """The ways of reading are tried on n-grams, which cost nothing, and the encoders on the best of those."""
        ways = [FeatureReader(), *_other_ways(texts, copies)]
        best, lowest = ways[0], math.inf
        for way in ways if len(ways) > 1 or self.asked == "auto" else ():
            if (deferred := deferral(way)) < lowest - CLEAR_GAIN:
                best, lowest = way, deferred
        if self.asked != "auto":
            return best if self.asked == "ngrams" else replace(best, encoder=self._encoder(self.asked))
        if lowest <= SETTLED:
            return best
        try:
            first = pick_encoder(texts)
            self._encoder(first)
        except NotOnTheHub as error:
            log.warning(f"The student reads n-grams alone, so it will defer more. {error}")
            return best
        deferred = lowest
        for name in (first, SEARCH, *[LARGE] * (not copies)) if first == ENGLISH else (first,):
            seconds = _seconds(name, best, texts)
            time_cost = self.budget.in_calls(seconds * (1 if copies else QUICK_SHARE))
            hoped = 0 if name == first else (1 - LIKELY_GAIN) * deferred
            too_slow = seconds * max(self.budget.texts, len(texts)) > ENCODING_SECONDS * (3 if name == first else 1)
            if too_slow or hoped + time_cost >= lowest or not (reader := self._within_latency(best, name, texts)):
                break
            own = deferral(reader)
            if own + time_cost < lowest - (CLEAR_GAIN if name == first else CLEAR_GAIN / 4):
                best, lowest, deferred = reader, own + time_cost, own
            elif (name == first and own > deferred + CLEAR_GAIN) or deferred <= 2 * SETTLED:
                break
        return best

    def _within_latency(self, way: FeatureReader, name: str, texts: Sequence[str]) -> FeatureReader | None:
        """None too for an encoder that cannot be downloaded."""
        try:
            encoder = self._encoder(name)
        except NotOnTheHub:
            return None
        times = []
        for text in texts[:: len(texts) // TIMED_TEXTS + 1] if self.budget.latency else ():
            began = time.perf_counter()
            SentenceEncoder.rows(encoder, [text], None, False)
            times.append((time.perf_counter() - began) * max(_tokens(way, [text]) / WINDOW_TOKENS, 1))
        return (
            None if times and statistics.median(times) > (self.budget.latency or 0) else replace(way, encoder=encoder)
        )

    def seconds(self, reader: FeatureReader, texts: Sequence[str]) -> float:
        """Of one core, for each text."""
        return _seconds(reader.encoder.files.model, reader, texts) if reader.encoder else 0.0

    def quick_reader(self, reader: FeatureReader, texts: Sequence[str]) -> FeatureReader | None:
        """The encoder's first layer, where its time is a noticeable part of the cost."""
        encoder = reader.encoder
        is_worth_it = self.budget.in_calls(self.seconds(reader, texts)) >= CLEAR_GAIN
        if not encoder or encoder.form != "int8" or reader.compared or not is_worth_it:
            return None
        return replace(reader, encoder=self._encoder(encoder.files.model, "embeddings"))

    def may_tune(self, reader: FeatureReader, texts: Sequence[str], frozen: TrainedStudent[Any]) -> bool:
        """Where torch is there, it takes a few minutes at most, and as many inputs again would repay its time."""
        if (
            self.asked != "auto"
            or not reader.encoder
            or reader.compared
            or reader.in_windows
            or len(texts) < TUNING_ROWS
        ):
            return False
        seconds = TUNING_PASSES * self.seconds(reader, texts)
        gain = LIKELY_GAIN * self.budget.deferral(frozen)
        if gain < CLEAR_GAIN or self.budget.in_calls(seconds) > gain or not importlib.util.find_spec("transformers"):
            return False
        if not importlib.util.find_spec("torch"):
            return False
        from smallfirst.models.local.devices import torch_device

        return seconds * len(texts) / (GPU_CORES if torch_device(None).type == "cuda" else cores()) <= TUNING_SECONDS


def _tokens(way: FeatureReader, texts: Sequence[str]) -> float:
    parts = [text.split(SLOT_BREAK) if way.compared else [text] for text in texts[:SCREENED_ROWS]]
    most = LONG_CHARACTERS / 4 if way.in_windows else WINDOW_TOKENS
    return statistics.fmean(sum(min(len(part) / 4 + 2, most) for part in own) for own in parts)


def _seconds(name: str, way: FeatureReader, texts: Sequence[str]) -> float:
    return SECONDS_PER_TOKEN.get(name, SECONDS_PER_TOKEN[SEARCH]) * _tokens(way, texts)


def _other_ways(texts: Sequence[str], copies: bool) -> list[FeatureReader]:
    is_long = np.mean([len(text) > 4 * WINDOW_TOKENS for text in texts]) >= LONG_SHARE
    slots = [text.split(SLOT_BREAK) for text in texts[:SCREENED_ROWS]]
    lengths = {
        place: statistics.median(len(own[place][:2000]) if place < len(own) else 0 for own in slots)
        for place in range(min(max(map(len, slots)), 4 * MAX_SLOTS))
    }
    longest = sorted((place for place in lengths if lengths[place] > 3), key=lambda place: -lengths[place])[:MAX_SLOTS]
    pairs = [FeatureReader(compared=tuple(sorted(longest)))] if len(longest) > 1 and not copies else []
    return [FeatureReader(in_windows=True)] * bool(is_long) + pairs
