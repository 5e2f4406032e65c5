"""One conformance suite for every engine, against a plain forward pass of the same model."""

import numpy as np
import pytest
import torch

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Decoding
from smallfirst.core.request import Request, read_input
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware, Needs, in_order
from smallfirst.models.model_config import ModelSpec
from tests.support.plain_model import path, plain
from tests.support.tiny_models import SMALL, tiny_model

pytestmark = pytest.mark.slow

PROMPTS = [
    "Translate to German: The house is small and the garden is large.",
    "Is the sky blue?",
    "Summarise: " + "It rained all week, and the river rose above the old bridge. " * 6,
    "What is the capital of France?",
    "a",
]
EXAMPLES = [Request(prompt) for prompt in PROMPTS]
TOLERANCE = 0.005
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]

engines = pytest.mark.parametrize("engine", ["ct2", "transformers"])
models = pytest.mark.parametrize("kind", ["flan-t5-small", "llama-chat", "gpt2"])
devices = pytest.mark.parametrize("device", DEVICES)


def load(kind, engine, device="cpu", batch_size=None, precision="float32", **decoding):
    hardware = Hardware(device, batch_size)
    spec = ModelSpec(model=path(kind), engine=engine, precision=precision)
    return engine_registry.load(
        engine_registry.sign(spec, Decoding(**{"max_new_tokens": 12, **decoding}), hardware), hardware
    )


@engines
@models
@devices
@pytest.mark.parametrize("batch_size", [1, None])
def test_greedy_outputs_match_a_plain_forward_pass(engine, kind, device, batch_size):
    outputs = in_order(load(kind, engine, device, batch_size).generate(EXAMPLES))
    reference = plain(kind)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        answer = reference.generate(prompt)
        assert output.text == reference.text(answer)
        np.testing.assert_allclose(output.logprobs, reference.logprobs(prompt, answer), atol=TOLERANCE)
        assert output.finish_reason == ("stop" if answer[-1] == reference.tokenizer.eos_token_id else "length")
        assert (output.input_tokens, output.output_tokens) == (len(reference.ids(prompt)), len(answer))
        assert len(output.tokens) == len(answer)
        assert output.seconds > 0


@engines
@models
def test_a_watch_sees_each_token_and_ends_only_its_own_output(engine, kind):
    loaded, seen = load(kind, engine), {}

    def watch(position, logprobs, text):
        seen[position] = list(logprobs), text()
        return position == 2 and len(logprobs) == 3

    whole, watched = (in_order(loaded.generate(EXAMPLES, needs)) for needs in (Needs(), Needs(watch=watch)))
    assert (watched[2].tokens, watched[2].finish_reason) == (whole[2].tokens[:3], "length")
    assert [one.text for one in watched[:2] + watched[3:]] == [one.text for one in whole[:2] + whole[3:]]
    assert seen == {position: (one.logprobs, one.text) for position, one in enumerate(watched)}


@pytest.mark.parametrize("kind", ["llama-chat", "gpt2"])
@devices
def test_a_shared_prefix_is_computed_once_and_changes_nothing(kind, device):
    loaded, reference, prefixes = load(kind, "ct2", device), plain(kind), []
    search = loaded._search
    loaded._search = lambda inputs, **options: (
        prefixes.append(options.get("static_prompt")) or search(inputs, **options)
    )
    openings = [f"{number} " + "It rained all week. " * 8 for number in range(6)]  # more than are kept
    calls = [[opening + prompt for prompt in ("", "a", PROMPTS[1])] for opening in openings]
    for prompts in [*calls, [openings[0] + "Why?"], [openings[0][:60]]]:
        outputs = in_order(loaded.generate([Request(prompt) for prompt in prompts]))
        for prompt, output in zip(prompts, outputs, strict=True):
            np.testing.assert_allclose(
                output.logprobs, reference.logprobs(prompt, reference.generate(prompt)), atol=TOLERANCE
            )
            assert output.input_tokens == len(reference.ids(prompt))
    assert (min(map(len, prefixes[:-1])) > 30, prefixes[-1]) == (True, None)


@engines
@devices
def test_batches_shrink_after_running_out_of_memory(engine, device, caplog):
    loaded, most = load("llama-chat", engine, device), [2]
    whole, decode = in_order(loaded.generate(EXAMPLES * 3)), loaded._decode

    def limited(inputs, *rest):
        if len(inputs) > most[0]:
            raise RuntimeError("CUDA failed with error out of memory")
        return decode(inputs, *rest)

    loaded._decode = limited
    assert [one.text for one in in_order(loaded.generate(EXAMPLES * 3))] == [one.text for one in whole]
    assert "batches are halved" in caplog.text
    most[0] = 0
    with pytest.raises(SmallfirstError, match="on a single input"):
        in_order(loaded.generate(EXAMPLES))


@engines
def test_chats_go_through_the_chat_template(engine):
    turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi"), ("user", "Is the sky blue?")]
    chat = [{"role": role, "content": content} for role, content in turns]
    [output] = in_order(load("llama-chat", engine).generate([Request(**read_input({"messages": chat}))]))
    reference = plain("llama-chat")
    np.testing.assert_allclose(output.logprobs, reference.logprobs(chat, reference.generate(chat)), atol=TOLERANCE)


@engines
@models
@devices
def test_beams_give_the_log_probs_of_the_winner(engine, kind, device):
    loaded = load(kind, engine, device, beams=3)
    winners = []
    build = loaded.vocabulary.output
    loaded.vocabulary.output = lambda n, ids, *rest, **more: (
        winners.append((n, list(ids))) or build(n, ids, *rest, **more)
    )
    outputs = in_order(loaded.generate(EXAMPLES))
    reference = plain(kind)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        winner = dict(winners)[len(reference.ids(prompt))] if engine == "ct2" else reference.generate(prompt, beams=3)
        assert output.text == reference.text(winner)
        np.testing.assert_allclose(output.logprobs, reference.logprobs(prompt, winner), atol=TOLERANCE)


@engines
@models
@devices
def test_choices_give_the_most_probable_answer(engine, kind, device):
    choices = ("yes", "no", "it is not possible to tell")
    outputs = in_order(load(kind, engine, device, choices=choices).generate(EXAMPLES))
    reference = plain(kind)
    end = [] if kind == "gpt2" else [reference.tokenizer.eos_token_id]
    space = " " if kind == "gpt2" else ""
    answers = [reference.tokenizer(space + choice, add_special_tokens=False).input_ids + end for choice in choices]
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        scored = [reference.logprobs(prompt, answer) for answer in answers]
        best = int(np.argmax([logprobs.sum() for logprobs in scored]))
        assert output.text == choices[best]
        np.testing.assert_allclose(output.logprobs, scored[best], atol=TOLERANCE)


@engines
@models
def test_an_input_that_is_too_long_is_that_rows_error(engine, kind):
    examples = [Request("word " * 5000), EXAMPLES[1], Request("x" * 500_000)]
    long, short, huge = in_order(load(kind, engine).generate(examples))
    assert long.text is None
    assert "Shorten it" in long.error
    assert "500,0" in huge.error
    assert short.error is None


@engines
def test_an_input_past_the_librarys_default_cut_is_read_whole(engine):
    prompt = "The river rose. " * 270 + "Translate to German: The house is small."
    [output] = in_order(load("flan-t5-small", engine, max_new_tokens=2).generate([Request(prompt)]))
    reference = plain("flan-t5-small")
    assert output.input_tokens > 1024
    answer = reference.generate(prompt)[:2]
    np.testing.assert_allclose(output.logprobs, reference.logprobs(prompt, answer), atol=TOLERANCE)


@models
@devices
def test_entropies_runners_up_and_embeddings_match_a_plain_forward_pass(kind, device):
    outputs = in_order(load(kind, "transformers", device).generate(EXAMPLES, Needs(embeddings=True)))
    reference = plain(kind)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        answer = reference.generate(prompt)
        logprobs, layers = reference.forward(prompt, answer)
        np.testing.assert_allclose(output.logprobs, logprobs.amax(-1), atol=TOLERANCE)
        np.testing.assert_allclose(output.runner_up_logprobs, logprobs.topk(2).values[:, 1], atol=TOLERANCE)
        np.testing.assert_allclose(output.entropies, -(logprobs.exp() * logprobs).sum(-1), atol=TOLERANCE)
        np.testing.assert_allclose(output.decoder_embedding, layers[-1].mean(0), atol=1e-3)
        np.testing.assert_allclose(output.first_embedding, layers[1][0], atol=1e-2, rtol=1e-3)
        assert 0 < output.start_seconds < output.seconds
        if reference.two_sided:
            states = reference.model.encoder(torch.tensor([reference.ids(prompt)])).last_hidden_state
            np.testing.assert_allclose(output.encoder_embedding, states[0].mean(0).detach(), atol=1e-4)


@models
def test_a_start_runs_one_decoder_layer_and_is_not_repeated(kind):
    engine = load(kind, "transformers", max_new_tokens=1)
    layers = next(m for m in engine.model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList))
    early = engine.model.get_encoder() if kind == "flan-t5-small" else next(layers[0].children())
    calls = []
    early.register_forward_hook(lambda *_: calls.append("early"))
    layers[1].register_forward_hook(lambda *_: calls.append("late"))

    starts = engine.start(EXAMPLES)
    assert set(calls) == {"early"}
    calls.clear()
    finished = in_order(engine.finish([starts[3], starts[0]]))
    assert set(calls) == {"late"}

    whole = in_order(engine.generate([EXAMPLES[3], EXAMPLES[0]]))
    for resumed, direct in zip(finished, whole, strict=True):
        np.testing.assert_allclose(resumed.logprobs, direct.logprobs, atol=1e-4)


def test_a_bare_name_takes_int8_ctranslate2_on_a_cpu():
    signature = engine_registry.sign(ModelSpec(model=SMALL), Decoding(), Hardware("cpu"))
    assert (signature.engine, signature.precision, len(signature.revision)) == ("ct2", "int8", 40)


def test_transformers_takes_what_ctranslate2_cannot():
    assert (
        engine_registry.sign(ModelSpec(model=SMALL), Decoding(), Hardware("cpu"), embeddings=True).engine
        == "transformers"
    )
    signature = engine_registry.sign(ModelSpec(model=tiny_model("olmo")), Decoding(max_new_tokens=3), Hardware("cpu"))
    assert signature.engine == "transformers"
    assert in_order(engine_registry.load(signature, Hardware("cpu")).generate(EXAMPLES))[0].logprobs


@pytest.mark.parametrize(
    ("name", "hardware", "message"),
    [
        ("onnx:model", Hardware(), "Unknown engine 'onnx'"),
        ("not a model name", Hardware(), "Unknown model 'not a model name'"),
        (SMALL, Hardware("tpu"), "Unknown device 'tpu'"),
        (SMALL, Hardware("cuda:99"), "no device cuda:99"),
    ],
)
def test_a_wrong_name_is_explained(name, hardware, message):
    with pytest.raises(SmallfirstError, match=message):
        engine_registry.sign(engine_registry.find_spec(name, {}), Decoding(), hardware)
