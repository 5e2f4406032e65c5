"""The cache, in a replay and in memory."""

import asyncio

import pytest

import smallfirst as sf
from smallfirst.cascade.runtime.live_cache import AnswerCache, cache_key
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import Output
from smallfirst.protocols.protocol_registry import PROTOCOLS
from tests.support.hosted import GPT, logged, request_for


def essays(folder, temperature, minutes_apart=1):
    bodies = [request_for(GPT, "Write.", f"About {n % 150}", temperature=temperature) for n in range(300)]
    calls = [
        logged(n * minutes_apart, body, f"An essay that is the {n}th of its kind, and long.")
        for n, body in enumerate(bodies)
    ]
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


@pytest.mark.parametrize(
    ("field", "value", "is_same"),
    [("stream", True, True), ("seed", 3, False), ("parallel_tool_calls", False, False), ("max_tokens", 5, False)],
)
def test_only_the_identical_request_has_the_same_key(field, value, is_same):
    model = Signature(model=GPT, revision="", engine="openai", precision="", decoding=Decoding())
    body = request_for(GPT, "Write.", "Hello")
    requests = (PROTOCOLS["/chat/completions"].read_request(one, {}) for one in (body, body | {field: value}))
    first, second = (cache_key(request, model, None, "caller") for request in requests)
    assert (first is not None, first == second) == (True, is_same)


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
