"""One suite for every rule, and what is particular to each."""

import json
from functools import cache

import numpy as np
import pytest
import torch

from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.core.saved_state import join_state, split_state
from smallfirst.rules.output_features import quantile_features
from smallfirst.rules.post_hoc import paper_recipe, transformer_training
from smallfirst.rules.post_hoc.network import TrainingSet, forward
from smallfirst.rules.post_hoc.transformer import PostHocTransformer, Sequences
from smallfirst.rules.rule import LearningRows, Rule, scores
from smallfirst.rules.rule_registry import RULES, make_rule
from smallfirst.rules.rule_training import out_of_fold
from smallfirst.stats.deferral_curves import Curve


@cache
def learning_rows(rows=500, seed=0, binary=True, telling="logprobs"):
    """The small model fails where the `telling` signal says so. The other signals are noise."""
    random = np.random.default_rng(seed)
    hard = random.random(rows)
    outputs = []
    for level in hard:
        shown = {name: level if name == telling else random.random() for name in ("logprobs", "own", "next", "text")}
        logprobs = -shown["logprobs"] * random.uniform(0.8, 1.2, random.integers(3, 6))
        vectors = {name: np.r_[shown[name], random.normal(size=7)] for name in ("own", "next")}
        outputs.append(
            Output(
                text="maybe" if shown["text"] > 0.6 else "yes",
                logprobs=logprobs,
                runner_up_logprobs=np.log1p(-np.exp(logprobs)) - 1,
                entropies=-2 * logprobs,
                input_tokens=int(random.integers(5, 500)),
                decoder_embedding=vectors["own"],
                encoder_embedding=random.normal(size=8),
                first_embedding=vectors["next"],
            )
        )
    table = Outputs.of(outputs)
    small = (hard + random.normal(0, 0.1, rows) < 0.6).astype(float) if binary else 1 - hard
    return LearningRows(as_its_own_next(table), small, np.ones(rows), np.arange(rows), seed)


def as_its_own_next(outputs):
    for name in ("first_embedding", "encoder_embedding"):
        outputs = outputs.with_column(f"next_{name}", outputs.column(name))
    return outputs


def apgr(name, recipe="fast", **kind):
    [rule] = make_rule(name, recipe).fit_each([learning_rows(**kind)])
    unseen = learning_rows(**{**kind, "seed": 1})
    return Curve.of(scores(rule, unseen.outputs), unseen.small, unseen.large).apgr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*(name for name in RULES if name not in ("agreement", "consistency", "verifier")), "chow-quantile-0.4"]
)
@pytest.mark.parametrize("binary", [True, False])
def test_every_rule_ranks_saves_and_defers_what_it_cannot_score(name, binary):
    [rule] = make_rule(name).fit_each([learning_rows(binary=binary)])
    unseen = learning_rows(seed=1, binary=binary)
    found = scores(rule, unseen.outputs)
    best = Curve.of(-unseen.gain, unseen.small, unseen.large).apgr
    assert Curve.of(found, unseen.small, unseen.large).apgr == pytest.approx(
        0.5 if name == "random" else best, abs=0.04
    )

    arrays = {}
    saved = json.dumps(split_state(rule.state(), "rule", arrays))
    loaded = make_rule(name)
    loaded.restore(join_state(json.loads(saved), arrays))
    alone = [scores(loaded, unseen.outputs.take(np.array([row])))[0] for row in range(20)]
    np.testing.assert_array_equal(alone, found[:20])

    empty = Outputs.of([Output(error="failed"), Output(text="a", logprobs=[])])
    assert list(scores(rule, as_its_own_next(empty))) == [-np.inf, 0 if name == "random" else -np.inf]


def test_fixed_rules_worked_by_hand():
    outputs = Outputs.of(
        [Output(logprobs=np.log([0.5, 0.8, 0.9]), runner_up_logprobs=np.log([0.4, 0.1, 0.05]), entropies=[1, 0.5, 0.3])]
    )
    expected = {
        "chow-sum": np.log(0.36),
        "chow-average": np.log(0.36) / 3,
        "chow-quantile-0": np.log(0.5),
        "chow-quantile-0.25": np.log(0.4) / 2,
        "margin": 0.55,
        "entropy": -0.6,
    }
    assert {name: scores(make_rule(name), outputs)[0] for name in expected} == pytest.approx(expected)
    assert quantile_features(outputs).shape == (1, 22)


@pytest.mark.parametrize(
    ("telling", "reads_it", "blind"),
    [
        ("own", "post-hoc-embed-1", "post-hoc-quantile"),
        ("next", "post-hoc-embed-1+2", "post-hoc-embed-1"),
        ("own", "auto", "chow-sum"),
        ("text", "auto", "post-hoc-quantile"),
    ],
)
def test_a_rule_finds_the_signal_that_only_it_reads(telling, reads_it, blind):
    assert apgr(reads_it, telling=telling) > 0.7
    assert apgr(blind, telling=telling) < 0.56


def test_auto_leans_on_the_simple_rule_where_rows_say_nothing():
    rows = learning_rows(rows=60)
    alike = []
    for seed in range(10):
        noise = LearningRows(
            rows.outputs, np.random.default_rng(seed).permutation(rows.small), rows.large, rows.groups, 0
        )
        [rule] = make_rule("auto").fit_each([noise])
        alike.append(np.corrcoef(scores(rule, rows.outputs), scores(make_rule("chow-average"), rows.outputs))[0, 1])
    assert np.median(alike) > 0.95


def test_auto_prefers_the_cheaper_of_two_equal_gains():
    rows = learning_rows()
    read = rows.outputs.numbers("input_tokens")
    [rule] = make_rule("auto").fit_each([LearningRows(rows.outputs, rows.small, rows.large, rows.groups, 0, cost=read)])
    first = np.argsort(scores(rule, rows.outputs))[:100]
    assert read[first].mean() < 0.7 * read.mean()
    assert rows.gain[first].mean() > 0.7


def test_the_label_is_large_right_and_small_wrong():
    small, large = np.array([0.0, 0, 1, 1]), np.array([0.0, 1, 0, 1])
    assert list(TrainingSet.of(LearningRows(None, small, large, np.arange(4), 0)).targets) == [0, 1, 0, 0]
    graded = TrainingSet.of(LearningRows(None, small / 2, large, np.arange(4), 0))
    assert not graded.binary
    assert np.corrcoef(graded.targets, large - small / 2)[0, 1] == pytest.approx(1)


@pytest.mark.slow
def test_the_papers_recipe_learns_with_the_papers_shapes(monkeypatch):
    monkeypatch.setattr(paper_recipe, "EPOCHS", 10)
    monkeypatch.setattr(paper_recipe, "LEARNING_RATE", 1e-3)
    assert apgr("post-hoc-quantile", "paper") > 0.74
    for name, shapes in [
        ("post-hoc-quantile", [(22, 32), *[(32, 32)] * 3, (32, 1)]),
        ("post-hoc-embed-1", [(30, 8), (8, 1)]),
    ]:
        for rule in make_rule(name, "paper").fit_each([learning_rows(rows=40), learning_rows(rows=60, binary=False)]):
            assert [weights.shape for key, weights in rule.weights.items() if key.startswith("w")] == shapes


def test_numpy_scores_equal_the_torch_networks():
    stack, features = paper_recipe.Stack([0, 1], (22, 32, 32, 1)), torch.randn(2, 50, 22) * 3 + 1
    stack(features)  # moves the batch norm's statistics
    expected = stack.eval()(features).detach()
    for index in range(2):
        np.testing.assert_allclose(forward(stack.export(index), features[index].numpy()), expected[index], atol=1e-5)

    network, rule, outputs = transformer_training.Network(), PostHocTransformer(), learning_rows().outputs
    rule.weights = network.export()
    [(rows, tokens, real)] = Sequences(outputs).batches(np.arange(len(outputs)), len(outputs))
    expected = -network(torch.tensor(tokens).float(), torch.tensor(real)).detach()
    np.testing.assert_allclose(rule.score(outputs)[rows], expected, atol=1e-5)


class Memoriser(Rule):
    """Scores well only the inputs that it has seen."""

    name, learns = "memoriser", True

    def fit(self, learning_rows):
        self.seen = dict(zip(learning_rows.outputs.values("text"), -learning_rows.gain, strict=True))

    def score(self, outputs):
        return np.array([self.seen.get(text, 0.0) for text in outputs.values("text")])


def test_no_row_is_scored_by_a_rule_that_saw_its_group():
    groups = np.arange(200) // 2
    outputs = Outputs.of([Output(text=str(group), logprobs=[-1.0]) for group in groups])
    rows = LearningRows(outputs, (groups % 2).astype(float), np.ones(200), groups, 0)
    assert all(np.ptp(run) == 0 for run in out_of_fold(Memoriser(), rows, runs=2))


def test_a_selection_of_outputs_reads_like_a_copy():
    listed = [*learning_rows(rows=60).outputs, Output(error="failed")]
    whole, random = Outputs.of(listed), np.random.default_rng(0)
    whole.ragged("logprobs").sorted  # noqa: B018
    first, second = random.integers(60, size=40), random.random(40) < 0.5
    view, copy = whole.take(first).take(second), Outputs.of([listed[row] for row in first[second]])
    assert list(view) == list(copy)
    np.testing.assert_array_equal(quantile_features(view), quantile_features(copy))
    np.testing.assert_array_equal(as_its_own_next(view).matrix("next_first_embedding"), copy.matrix("first_embedding"))
