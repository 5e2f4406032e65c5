"""What checkpoints need from their generation config, template and architecture, against transformers itself."""

import numpy as np
import pytest
import torch

import smallfirst as sf
from smallfirst.core.model_signature import Decoding
from smallfirst.core.request import Request, read_input
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware, Needs, in_order
from smallfirst.models.local import ct2_engine
from smallfirst.models.model_config import ModelSpec
from tests.models.test_engines import EXAMPLES, PROMPTS, TOLERANCE, engines, load
from tests.support.plain_model import plain
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow


def signed(kind, hardware=Hardware("cpu"), language=None, **spec):  # noqa: B008
    spec = ModelSpec(model=tiny_model(kind), precision="float32", **spec)
    return engine_registry.sign(spec, Decoding(max_new_tokens=12, language=language), hardware)


def assert_as_plain(kind, outputs):
    reference = plain(kind)
    for prompt, output in zip(PROMPTS, outputs, strict=False):
        np.testing.assert_allclose(
            output.logprobs, reference.logprobs(prompt, reference.generate(prompt)), atol=TOLERANCE
        )


@engines
def test_forced_tokens_a_least_length_and_blocked_ngrams_are_followed(engine):
    reference = plain("bart")
    loaded = load("bart", engine)
    expected = [reference.text(reference.generate(prompt)) for prompt in PROMPTS]
    assert [output.text for output in in_order(loaded.generate(EXAMPLES))] == expected
    signature = signed("bart", engine=engine)
    assert (signature.generation.first_token, signature.generation.no_repeat_ngram) == (0, 2)
    as_released = signature.keeping(signature.model_copy(update={"generation": None}))
    assert [
        output.text for output in in_order(engine_registry.load(as_released, Hardware()).generate(EXAMPLES))
    ] != expected


@engines
@pytest.mark.parametrize("decoding", [{}, {"beams": 2}, {"choices": ("yes", "no")}])
def test_a_translator_is_told_its_languages(engine, decoding):
    reference = plain("nllb")
    reference.tokenizer.src_lang = "deu_Latn"
    target = reference.tokenizer.convert_tokens_to_ids("fra_Latn")
    loaded = load("nllb", engine, language="deu_latn:fra_latn", **decoding)
    written = []
    build = loaded.vocabulary.output
    loaded.vocabulary.output = lambda n, ids, *rest, **more: written.extend(ids) or build(n, ids, *rest, **more)
    [output] = in_order(loaded.generate([Request("das haus")]))
    np.testing.assert_allclose(output.logprobs, reference.logprobs("das haus", [target, *written])[1:], atol=TOLERANCE)
    ids = torch.tensor([reference.ids("das haus")])
    greedy = reference.model.generate(ids, forced_bos_token_id=target, max_new_tokens=12)[0, 2:].tolist()
    assert decoding or written == greedy


def test_a_missing_or_wrong_language_is_explained(caplog):
    signed("nllb", engine="transformers")
    assert "--language SOURCE:TARGET" in caplog.text
    with pytest.raises(sf.SmallfirstError, match=r"no language 'fr'\. It has fra_Latn"):
        signed("nllb", language="fr")
    with pytest.raises(sf.SmallfirstError, match="names none"):
        signed("gpt2", language="fr")


@engines
def test_a_turn_ends_with_the_templates_own_token(engine):
    vocabulary = load("llama-turns", engine).vocabulary
    assert (vocabulary.end_ids, vocabulary.answer_ids("yes")[-1]) == ([0, 1], 0)
    assert vocabulary.output(3, [70, 0], [-1, -1]).finish_reason == "stop"
    assert signed("llama-chat", engine=engine).generation is None


def test_thinking_can_be_switched_off_and_a_developer_turn_is_kept():
    def rendered(settings=(), **spec):
        vocabulary = engine_registry.load(signed("llama-turns", engine="transformers", **spec), Hardware()).vocabulary
        chat = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        inputs, _ = vocabulary.encode([Request(**read_input({"messages": chat}), settings=dict(settings))])
        return vocabulary.tokenizer.decode(inputs[0])

    thinking = "system\nBe brief.<|start|>\nuser\nHi<|start|>\nassistant\n"
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert rendered() == rendered({"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}) == thinking
    assert rendered(extra={"enable_thinking": False}) == rendered(extra=off) == rendered(off) == thinking + "no"


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gemma3", "qwen2", "phi3"])
def test_a_sliding_window_is_kept_on_the_engine_that_a_bare_name_takes(kind):
    signature = signed(kind)
    assert signature.engine == ("transformers" if kind in ("qwen2", "phi3") else "ct2")
    assert_as_plain(kind, in_order(engine_registry.load(signature, Hardware("cpu")).generate(EXAMPLES)))


def test_ctranslate2_refuses_an_input_past_a_window_that_it_would_ignore():
    long, short = in_order(load("phi3", "ct2").generate(EXAMPLES[:2]))
    assert ("1 to 12 tokens" in long.error, short.error) == (True, None)


@pytest.mark.parametrize("kind", ["lfm2", "falcon-h1", "mamba", "gemma3"])
def test_hybrid_models_give_their_embeddings(kind):
    outputs = in_order(load(kind, "transformers").generate(EXAMPLES[:2], Needs(embeddings=True)))
    assert_as_plain(kind, outputs)
    for prompt, output in zip(PROMPTS, outputs, strict=False):
        _, layers = plain(kind).forward(prompt, plain(kind).generate(prompt))
        # Mamba lists no state for its embedding layer.
        np.testing.assert_allclose(output.first_embedding, layers[kind != "mamba"][0], atol=1e-2, rtol=1e-3)
        np.testing.assert_allclose(output.decoder_embedding, layers[-1].mean(0), atol=1e-3)


def test_a_bare_name_leaves_ctranslate2_where_it_cannot_use_the_device(monkeypatch):
    monkeypatch.setattr(ct2_engine.ctranslate2, "get_cuda_device_count", lambda: 1)
    monkeypatch.setattr(ct2_engine, "has_cublas_12", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert signed("gpt2", Hardware()).engine == signed("gpt2", Hardware("mps")).engine == "transformers"
    with pytest.raises(sf.SmallfirstError, match="nvidia-cublas-cu12"):
        signed("gpt2", Hardware(), engine="ct2")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(sf.SmallfirstError, match="no device mps"):
        signed("gpt2", Hardware("mps"))
