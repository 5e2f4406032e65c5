"""The engine's conformance, and the whole loop, against llama.cpp."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest

import smallfirst as sf
from smallfirst.cascade.fit_summary import FitSummary
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.measurement import Measurement
from smallfirst.cascade.output_policy import Policy
from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.cascade.stage import Stage, Threshold
from smallfirst.cascade.target import Target
from smallfirst.core.model_signature import Decoding
from smallfirst.core.request import Request, read_input
from smallfirst.data.template import Template
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware, in_order
from smallfirst.recording.replay import load_replay
from smallfirst.rules.consistency import Consistency
from smallfirst.rules.rule_registry import make_rule
from smallfirst.task.task import Task
from tests.models.test_engines import PROMPTS, TOLERANCE
from tests.support.helpers import chat, eventually
from tests.support.llama_server import MODEL, llama_server
from tests.support.parity import assert_parity
from tests.support.plain_model import plain
from tests.support.serving import serving

pytestmark = pytest.mark.slow

TURNS = [
    {"role": "system", "content": "Be brief."},
    *chat("Hello"),
    {"role": "assistant", "content": "Hi"},
    *chat("Is the sky blue?"),
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama"), "F32") as address:
        yield address


def generated(url, examples, **settings):
    spec = engine_registry.find_spec(f"openai:smol@{url}", {}).model_copy(update=settings)
    with engine_registry.loaded(
        engine_registry.sign(spec, Decoding(max_new_tokens=12), Hardware()), Hardware()
    ) as engine:
        return in_order(engine.generate(examples))


def test_outputs_match_a_plain_forward_pass(url):
    inputs, reference = [*PROMPTS, TURNS], plain(MODEL)
    examples = [Request(one) if isinstance(one, str) else Request(**read_input({"messages": one})) for one in inputs]
    for given, output in zip(inputs, generated(url, examples, concurrency=4), strict=True):
        answer = reference.generate(given)
        best = reference.forward(given, answer)[0].topk(2).values
        assert (output.text.strip(), output.fault) == (reference.text(answer), None)
        np.testing.assert_allclose(output.logprobs, best[:, 0], atol=TOLERANCE)
        np.testing.assert_allclose(output.runner_up_logprobs, best[:, 1], atol=TOLERANCE)
        assert output.finish_reason == ("stop" if answer[-1] == reference.tokenizer.eos_token_id else "length")
        assert (output.input_tokens, output.output_tokens) == (len(reference.ids(given)), len(answer))
        assert output.seconds > 0


def test_an_input_that_is_too_long_is_that_rows_error(url):
    long, short = generated(url, [Request("word " * 5000), Request(PROMPTS[1])])
    assert ("HTTP 400" in long.error, short.error) == (True, None)


def test_its_completions_have_logprobs_too(url):
    [output] = generated(url, [Request("The capital of France is")], completions=True)
    assert (output.fault, "".join(output.tokens), len(output.logprobs)) == (None, output.text, 12)


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_each_protocol_through_the_gateway_says_what_the_server_says_itself(url, tmp_path, route):
    """Messages have no temperature, so `top_k` makes it greedy."""
    model = "anthropic:smol" if route == "messages" else "openai:smol"
    api = 'api = "responses"' * (route == "responses")
    (tmp_path / "m.toml").write_text(f'[models.large]\nmodel = "{model}"\nbase_url = "{url}"\n{api}\nextra.top_k = 1')
    system, turns = TURNS[0]["content"], TURNS[1:]
    direct = openai.OpenAI(base_url=url, api_key="none").chat.completions
    expected = direct.create(model="m", messages=TURNS, temperature=0, max_tokens=16).choices[0].message.content
    with serving("-m", "large", "-c", tmp_path / "m.toml") as served:
        client = served.client()
        claude = anthropic.Anthropic(base_url=served.url.removesuffix("/v1"), api_key="none").messages
        asked = {"model": "m", "system": system, "messages": turns}
        with claude.stream(**asked, max_tokens=16) as events:
            texts = [events.get_final_text(), claude.create(**asked, max_tokens=16).content[0].text]
        assert 10 < claude.count_tokens(**asked).input_tokens < 100
        asked = {
            "model": "m",
            "instructions": system,
            "input": [turn | {"type": "message"} for turn in turns],
            "max_output_tokens": 16,
        }
        with client.responses.stream(**asked) as events:
            texts.append("".join(event.delta for event in events if event.type == "response.output_text.delta"))
        texts.append(client.responses.create(**asked).output_text)
        texts.append(
            client.chat.completions.create(model="m", messages=TURNS, max_tokens=16).choices[0].message.content
        )
    assert texts == [expected] * 5


def test_collect_fit_and_serve_with_a_quantised_model_first(url, tmp_path):
    def ask(served, numbers):
        def one(number):
            text = f"Write sentence {number} of a story."
            return served.client().chat.completions.create(
                model="m", messages=chat(text), temperature=0, stop=[" a", " t", " w", ","], max_tokens=5
            )

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(one, numbers))

    with llama_server(tmp_path, "Q4_0") as small:
        (tmp_path / "m.toml").write_text(
            "".join(
                f'[models.{name}]\nmodel = "openai:smol@{address}"\nprices.per_million_input_tokens = {price}\n'
                for name, address, price in (("small", small, 1), ("large", url, 10))
            )
        )
        with serving("-m", "small", "-m", "large", "-c", tmp_path / "m.toml", "--record-to", tmp_path / "r") as served:
            assert {reply.model for reply in ask(served, range(24))} == {"large"}
            eventually(lambda: served.get("/status")["recorded"] == 24)
            assert served.stop() == 0
        cascade = sf.fit(tmp_path / "r", defer=0.8)
        assert (cascade.verdict, cascade.expected.rows) == ("cascade", 24)
        cascade.save(tmp_path / "c")
        with serving(tmp_path / "c", "--audit", 1) as served:
            assert {reply.model for reply in ask(served, range(12))} == {"small", "large"}
            chunks = served.client().chat.completions.create(model="m", messages=TURNS, max_tokens=8, stream=True)
            assert len([one for one in chunks if one.choices[0].delta.content]) > 1
            eventually(lambda: served.get("/status")["agreement"]["audits"] == 12)
            assert served.get("/status")["unfitted"] == 1


@pytest.mark.parametrize("rule", ["consistency", "agreement"])
def test_cascades_without_logprobs_pass_the_parity_test(url, tmp_path, rule):
    """The models differ in their system prompts. A seed and one request at a time make the samples repeat."""
    settings = "logprobs = false\nconcurrency = 1\nextra = { seed = 1, cache_prompt = false }"
    models = {"small": ("Be brief.", 1), "second": ("Be short.", 2), "large": ("Answer in one word.", 50)}
    config = tmp_path / "models.toml"
    config.write_text(
        "".join(
            f'[models.{name}]\nmodel = "openai:smol@{url}"\nsystem = "{system}"\n{settings}\n'
            f"prices.per_million_input_tokens = {price}\n"
            for name, (system, price) in models.items()
        )
    )
    names = ["small", "large"] if rule == "consistency" else list(models)
    options = {"max_new_tokens": 1, "metric": "exact"} | ({"samples": 2} if rule == "consistency" else {})
    rows = [{"messages": chat(text)} for text in ("Is ice cold?", "Name a fruit.", "2 + 2 =")]
    recording = sf.record(rows, names, tmp_path / "parity", config=config, **options)
    replay = load_replay(recording)
    assert not any(outputs.has("logprobs").any() for outputs in replay.outputs)
    # Three rows are too few to fit on, so the stages are set by hand.
    rules = [Consistency(2)] if rule == "consistency" else [make_rule("random"), make_rule("agreement")]
    thresholds = [Threshold(0.25)] if rule == "consistency" else [Threshold(1.0), Threshold(0.75)]
    gates = [*zip(rules, thresholds, strict=True), (None, None)]
    stages = [
        Stage(model.name, model.signature, model.prices, *gate)
        for model, gate in zip(replay.models, gates, strict=True)
    ]
    measured = Measurement.of(stages, ReplayRunner(replay).outcome(stages), replay)
    summary = FitSummary(
        verdict="cascade", target=Target(kind="defer", value=1), expected=measured, rows=3, learning_rows=0
    )
    nothing = np.zeros(0)
    fitted = FittedCascade(tuple(stages), Template(), summary, nothing, nothing, Policy(), Task(model="large"))
    sf.Cascade(fitted).save(tmp_path / "c")
    answers = assert_parity(tmp_path / "c", rows, names, tmp_path, **options)
    assert {answer.model for answer in answers} == {names[-2], "large"}
