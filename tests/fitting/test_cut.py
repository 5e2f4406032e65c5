"""Which rows learn and which test, where inputs repeat."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import smallfirst as sf
from smallfirst.fitting.fit_cascade import FitOptions, fit_cascade
from smallfirst.fitting.search_and_certify import FitProcedure
from smallfirst.fitting.split import fitting_rows
from smallfirst.recording.replay import load_replay
from smallfirst.rules.rule_registry import make_rule
from tests.support.helpers import cli, imported, simulated
from tests.support.resampling import (
    TARGET,
    fitted_on_draws,
    on_population,
    resampled,
    too_many,
    with_hot_input,
    with_zipf_repeats,
)


def sides(replay, seed=0):
    cut = FitProcedure(*fitting_rows(replay), make_rule("auto"), None, seed).prepare(TARGET).cut
    return [set(side.examples["id"].to_pylist()) if side else set() for side in (cut.learning, cut.tested)]


def copied(lines, times):
    return [{**line, "id": f"{line['id']}-{copy}"} for line in lines for copy in range(times)]


def drawn_at_random(replay, random):
    column = replay.examples.column_names.index("random")
    return replace(replay, examples=replay.examples.set_column(column, "random", pa.array(random)))


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["chow-sum", "auto"])
def test_one_frequent_input_that_the_small_model_gets_wrong(tmp_path, rule):
    lines = simulated(1500, large=1)
    lines[0]["outputs"]["small"] |= {"logprobs": [-0.2], "quality": 0}
    population = with_hot_input(load_replay(imported(tmp_path, lines)), 0, 0.09)
    cascades = list(fitted_on_draws(population, 6000, 12, rule=rule))
    assert {cascade.verdict for cascade in cascades} == {"cascade"}
    assert min(on_population(cascade, population)[0] for cascade in cascades) > 0.94


@pytest.mark.slow
@pytest.mark.simulation
def test_more_rows_of_zipf_traffic_give_a_cheaper_cascade(tmp_path):
    population = with_zipf_repeats(load_replay(imported(tmp_path, simulated(1500, large=0.98))))
    results = [resampled(population, rows, 10) for rows in (140, 1400, 10_000)]
    few, more, many = (cost.mean() for _, cost in results)
    assert 0.9 > few > more > many
    assert not too_many(np.concatenate([broke for broke, _ in results]), TARGET.confidence)


@pytest.mark.slow
@pytest.mark.parametrize("rare", [0, 3000])
@pytest.mark.simulation
def test_the_promise_holds_where_ten_inputs_are_half_of_the_traffic_or_all(tmp_path, rare):
    frequent = simulated(10, seed=5, large=1)
    for number, line in enumerate(frequent):
        line["outputs"]["small"] |= {"logprobs": [-0.001 * (number + 1)], "quality": int(number != 5)}
    population = load_replay(imported(tmp_path, copied(frequent, 300) + simulated(rare, large=1)))
    broke, cost = resampled(population, 900, 30)
    assert not too_many(broke, TARGET.confidence)
    assert cost.mean() < 0.8


def test_each_row_is_on_one_side_and_a_frequent_input_on_both(tmp_path):
    lines = simulated(900) + copied(simulated(1, seed=1), 100)
    learning, tested = sides(load_replay(imported(tmp_path, lines)))
    assert sorted([*learning, *tested]) == sorted(line["id"] for line in lines)
    frequent = {f"q0-{copy}" for copy in range(100)}
    assert len(frequent & tested) / 100 == pytest.approx(len(tested) / 1000, abs=0.15)


@pytest.mark.slow
def test_a_group_is_one_draw(tmp_path):
    lines = [line | {"group": line["prompt"]} for line in copied(simulated(300), 3)]
    learning, tested = ({id.partition("-")[0] for id in side} for side in sides(load_replay(imported(tmp_path, lines))))
    assert len(learning) > 20
    assert not learning & tested


@pytest.mark.slow
def test_fit_says_how_many_test_rows_repeat_and_distinct_drops_them(tmp_path):
    lines = copied(simulated(30), 30) + simulated(10, seed=1)
    recording = imported(tmp_path, lines)
    learning, tested = sides(load_replay(recording))
    prompts = {line["id"]: line["prompt"] for line in lines}
    learned = {prompts[id] for id in learning}
    share = np.mean([prompts[id] in learned for id in tested])
    cascade = sf.fit(recording)
    assert cascade.to_dict()["repeated_share"] == pytest.approx(share)
    assert f"{share:.0%} of the test rows repeat a learned input" in str(cascade)
    assert "The 910 test rows hold 40 distinct inputs" in str(sf.fit(recording, rule="chow-sum"))
    distinct = cli("fit", recording.path, "-o", tmp_path / "c", "--distinct", "--json").json
    assert (distinct["rows"], distinct["verdict"], distinct["repeated_share"]) == (40, "too-few-rows", 0)


@pytest.mark.slow
def test_rows_that_were_not_drawn_at_random_learn_and_never_test(tmp_path):
    replay = load_replay(imported(tmp_path, simulated(900)))
    picked = np.arange(900) % 3 == 0
    learning, tested = sides(drawn_at_random(replay, ~picked))
    assert {f"q{row}" for row in np.flatnonzero(picked)} <= learning - tested
    cascade = fit_cascade(drawn_at_random(replay, ~picked), FitOptions(TARGET)).cascade
    assert (cascade.verdict, cascade.expected.rows) == ("cascade", len(tested))
    with pytest.raises(sf.SmallfirstError, match="None of these rows was drawn at random"):
        fit_cascade(drawn_at_random(replay, [False] * 900), FitOptions(TARGET))


def test_one_more_row_never_takes_many_from_the_test(tmp_path):
    replay = load_replay(imported(tmp_path, simulated(320)))
    tested = [len(sides(replay.take(np.arange(320) < rows))[1]) for rows in range(90, 320, 5)]
    assert 0 < min(np.diff(tested)) <= max(np.diff(tested)) <= 5
    assert tested[-1] < 310
