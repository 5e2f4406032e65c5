"""The gateway over models in its own process."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest
import transformers

import smallfirst as sf
from smallfirst.cascade.stage import Threshold
from tests.support.helpers import SHARED, chat, needs_shared_data
from tests.support.serving import serving
from tests.support.tiny_models import SMALL, tiny_model

pytestmark = pytest.mark.slow

TEXTS = [f"Translate to German: The house has {n} rooms, and the garden is large." for n in range(40)]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    models = [tiny_model("llama-chat"), SMALL]
    recording = sf.record(TEXTS, models, folder / "r", max_new_tokens=24, precision="float32", metric="chrf")
    cascade = sf.fit(recording, defer=1, rule="chow-sum")
    first, last = cascade.fitted.stages
    cascade.fitted = replace(cascade.fitted, stages=(replace(first, threshold=Threshold(1.0)), last))  # all defer
    cascade.save(folder / "c")
    return cascade, folder / "c"


@pytest.fixture(scope="module")
def served(fitted):
    with serving(fitted[1]) as gateway:
        yield gateway


def test_concurrent_requests_get_the_librarys_answers(fitted, served):
    client = served.client()
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda text: client.chat.completions.create(model="m", messages=chat(text)), TEXTS))
    assert [(one.model, one.choices[0].message.content) for one in replies] == [
        (SMALL, one.text) for one in fitted[0].batch(TEXTS)
    ]
    assert replies[0].usage.total_tokens == replies[0].usage.prompt_tokens + replies[0].usage.completion_tokens > 20


@pytest.mark.parametrize(
    ("options", "reason"), [({}, "stop"), ({"max_tokens": 4}, "length"), ({"stop": "und"}, "stop")]
)
def test_a_local_stream_comes_in_pieces_and_keeps_the_clients_limits(served, fitted, options, reason):
    asked = {"model": "m", "messages": chat(TEXTS[3]), **options}
    whole = served.client().chat.completions.create(**asked)
    pieces = [one.choices[0] for one in served.client().chat.completions.create(**asked, stream=True)]
    assert "".join(one.delta.content for one in pieces) == whole.choices[0].message.content
    assert (len(pieces) > 1, pieces[-1].finish_reason, whole.choices[0].finish_reason) == (True, reason, reason)
    unlimited = fitted[0](TEXTS[3]).text
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    ids = tokenizer(unlimited).input_ids
    if "stop" in options:
        assert whole.choices[0].message.content == unlimited.partition("und")[0] != unlimited
        assert 1 < whole.usage.completion_tokens < len(ids)
    else:
        ids = ids[: options.get("max_tokens")]
        assert whole.choices[0].message.content == tokenizer.decode(ids, skip_special_tokens=True)
        assert whole.usage.completion_tokens == len(ids)


@pytest.mark.parametrize(
    "options", [{"n": 2}, {"response_format": {"type": "json_object"}}, {"messages": chat("word " * 5000)}]
)
def test_what_a_local_model_cannot_do_is_a_400(served, options):
    with pytest.raises(openai.BadRequestError):
        served.client().chat.completions.create(**{"model": "m", "messages": chat("Hi"), **options})


def test_a_rule_that_reads_the_next_model_decides_as_the_library_does(tmp_path):
    texts = [f"Is {n} more than {n % 7 * 9}?" for n in range(60)]
    models = [SMALL, tiny_model("llama-chat")]
    recording = sf.record(texts, models, tmp_path / "r", max_new_tokens=6, embeddings=True, metric="chrf")
    cascade = sf.fit(recording, defer=0.5, rule="post-hoc-embed-1+2")
    cascade.save(tmp_path / "c")
    with serving(tmp_path / "c") as served:
        create = served.client().chat.completions.with_raw_response.create
        replies = [create(model="m", messages=chat(text)) for text in texts[:20]]
    answers = cascade.batch(texts[:20])
    assert [one.parse().choices[0].message.content for one in replies] == [one.text for one in answers]
    assert [float(one.headers["x-smallfirst-score"]) for one in replies] == pytest.approx(
        [one.score for one in answers], abs=1e-3
    )
    assert {one.deferred for one in answers} == {True, False}


@needs_shared_data
def test_whisper_transcribes_an_upload():
    clip = min((SHARED / "librispeech").rglob("*.flac"), key=lambda path: path.stat().st_size)
    with serving("-m", "openai/whisper-tiny") as served:
        create = served.client().audio.transcriptions.create
        assert len(create(model="m", file=clip).text.split()) > 2
        with pytest.raises(openai.BadRequestError, match="cannot be read as audio"):
            create(model="m", file=("a.wav", b"no audio"))
