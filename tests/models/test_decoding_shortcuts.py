"""Choices without a pass for each, and stopping a loop."""

import itertools
import random
import zlib

import numpy as np
import pytest
from scipy.special import log_softmax

import smallfirst as sf
from smallfirst.core.model_signature import Decoding
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware, in_order
from smallfirst.models.local.choice_search import ChoiceSearch, openings_of
from smallfirst.models.local.repetition import LEAST_TOKENS, ends_in_a_loop
from smallfirst.models.model_config import ModelSpec


@pytest.mark.parametrize("seed", range(200))
def test_the_search_finds_what_scoring_every_choice_does(seed):
    def after(ids):
        return log_softmax(2 * np.random.default_rng([seed, zlib.crc32(bytes(ids))]).normal(size=3))

    def scored(choice):
        return [after(choice[:at])[token] for at, token in enumerate(choice)]

    possible = [list(ids) for size in (1, 2, 3) for ids in itertools.product(range(3), repeat=size)]
    choices = random.Random(seed).sample(possible, 5)
    search, path = ChoiceSearch(choices), []
    while not path or tuple(path) in openings_of(choices):
        search.step(token := int(after(path).argmax()), after(path).__getitem__)
        path.append(token)
    while choice := search.unscored:
        search.score(scored(choice))
    best = max(choices, key=lambda choice: sum(scored(choice)))
    assert search.best == (best, scored(best))


@pytest.mark.parametrize(
    ("written", "read", "loops"),
    [
        ([1, 2, *[7, 8, 9] * 12], range(30), True),
        ([1, 2, *[7, 8, 9] * 11], range(30), False),
        ([*range(20)] * 3, range(30), True),
        ([*range(20)] * 2, range(30), False),
        ([7, 8, 9] * 12, [1, *[4, 5] * 4, 2], False),
    ],
)
def test_what_counts_as_a_loop(written, read, loops):
    assert ends_in_a_loop(written, read) == loops


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ct2", "transformers"])
def test_a_loop_is_cut_off_unless_it_was_recorded_without_that(engine):
    spec, hardware = ModelSpec(model="google/flan-t5-small", engine=engine, precision="float32"), Hardware("cpu")
    signature = engine_registry.sign(spec, Decoding(max_new_tokens=100), hardware)
    earlier = signature.model_copy(update={"generation": None})
    requests = [sf.Request(f"Write a long story about {thing}.") for thing in ("a cat", "rain", "a train", "a king")]
    now, before = (in_order(engine_registry.load(one, hardware).generate(requests)) for one in (signature, earlier))
    cut = [(ours, whole) for ours, whole in zip(now, before, strict=True) if ours.tokens != whole.tokens]
    assert (bool(cut), earlier.differences(signature)) == (True, [])
    assert engine_registry.sign_for_forcing(spec, signature, hardware).generation is None  # or it would all be redone
    for ours, whole in cut:
        assert (ours.finish_reason, ours.tokens) == ("length", whole.tokens[: len(ours.tokens)])
        assert LEAST_TOKENS <= len(ours.tokens) < len(whole.tokens)


@pytest.mark.slow
def test_choices_that_share_their_openings_get_the_same_answers_on_both_engines():
    choices = ("yes", "no", "Paris", "Paris, France", "the sun", "the moon", "the sun rises", "blue")
    questions = ["Is the sky blue?", "What is the capital of France?", "What shines at night?", "What lights the day?"]
    questions += ["Repeat: the sun rises", "Repeat: Paris, France", "What colour is grass?", "Do fish fly? yes or no"]

    def answers(engine):
        spec, hardware = ModelSpec(model="google/flan-t5-small", engine=engine, precision="float32"), Hardware("cpu")
        loaded = engine_registry.load(engine_registry.sign(spec, Decoding(choices=choices), hardware), hardware)
        return in_order(loaded.generate([sf.Request(question) for question in questions]))

    searched, scored = answers("ct2"), answers("transformers")
    assert [one.text for one in searched] == [one.text for one in scored]
    assert len({one.text for one in scored}) > 4
    for ours, theirs in zip(searched, scored, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=0.005)
