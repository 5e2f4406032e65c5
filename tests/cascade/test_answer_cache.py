"""The cache, in a replay and in memory."""

import asyncio

import pytest

import smallfirst as sf
from smallfirst.cascade.runtime.live_cache import AnswerCache
from smallfirst.core.output import Output
from tests.support.hosted import GPT, cost_of, logged, request_for


def essays(folder, temperature, minutes_apart=1):
    bodies = [request_for(GPT, "Write.", f"About {n % 150}", temperature=temperature) for n in range(300)]
    calls = [
        logged(n * minutes_apart, body, f"An essay that is the {n}th of its kind, and long.")
        for n, body in enumerate(bodies)
    ]
    assert cost_of(bodies[0], "") > 0
    return sf.import_(calls, folder / "recording")


def test_repeats_of_open_text_are_saved(tmp_path):
    cascade = sf.fit(essays(tmp_path, 0))
    assert [stage["model"] for stage in cascade.to_dict()["stages"]] == ["cache", GPT]
    assert cascade.expected.relative_cost == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    "traffic", [{"temperature": 0.8}, {"temperature": 0, "minutes_apart": 10}], ids=["variety", "expired"]
)
def test_a_repeat_that_the_cache_would_not_hold_is_no_saving(tmp_path, traffic):
    with pytest.raises(sf.SmallfirstError, match="open text"):
        sf.fit(essays(tmp_path, **traffic))


def test_twins_share_a_call_and_failures_and_old_versions_are_not_kept():
    cache, made = AnswerCache(), []

    async def answer(key, output):
        async def ask(_):
            await asyncio.sleep(0)
            made.append(key)
            return [output]

        return (await cache.answers("model", [key], ask))[0].text

    async def run():
        assert await asyncio.gather(*(answer("a", Output(str(n), version="1")) for n in range(5))) == ["0"] * 5
        await answer("b", Output(error="Busy."))
        assert await answer("b", Output("later", version="2")) == "later"
        assert await answer("a", Output("anew", version="2")) == "anew"

    asyncio.run(run())
    assert made == ["a", "b", "b", "a"]
