"""Collect, fit, serve and audit."""

import resource
import subprocess
import sys

import pytest

import smallfirst as sf
from smallfirst.cascade.output_policy import Policy
from smallfirst.recording.replay import load_replay
from tests.support.helpers import WITHOUT_EXTRAS, chat, cli, eventually
from tests.support.serving import load, serving, sums_cascade, write_config
from tests.support.upstream import answer, doubt

pytestmark = pytest.mark.slow

BASE_INSTALL = ("-c", WITHOUT_EXTRAS)


def collecting(tmp_path, upstream, *flags, **options):
    config = write_config(tmp_path / "models.toml", upstream.url)
    return serving("-m", "small", "-m", "large", "-c", config, "--record-to", tmp_path / "r", *flags, **options)


def test_collect_fit_and_serve_without_torch(tmp_path, upstream):
    texts = [f"{n} + 3" for n in range(400)]
    with collecting(tmp_path, upstream, program=BASE_INSTALL) as served:
        client = served.client()
        for number, text in enumerate(texts):
            reply = client.chat.completions.create(model="m", messages=chat(text), top_p=0.5, stream=number % 2 == 0)
            assert {one.model for one in (reply if number % 2 == 0 else [reply])} == {"large"}
        eventually(lambda: served.get("/status")["recorded"] == 400)
        assert served.get("/status")["saving"]["share"] == pytest.approx(-0.1)
        # While the gateway still holds the recording.
        fit = [sys.executable, *BASE_INSTALL, "fit", tmp_path / "r", "--keep", "0.9", "-o", tmp_path / "c"]
        assert "90% agreement with large" in subprocess.run(fit, capture_output=True, text=True).stdout
        assert (
            "Another process"
            in cli("serve", "-m", "openai:x@" + upstream.url, "--port", 0, "--record-to", tmp_path / "r").err
        )
    assert not any({"temperature", "logprobs", "max_tokens"} & set(body) for body in upstream.asked("large"))
    saved = sf.Cascade.load(tmp_path / "c").to_dict()["settings"]
    assert saved == [{"top_p": 0.5}]
    assert load_replay(tmp_path / "r").quality[0].sum() == sum(doubt(text) <= 0.75 for text in texts)

    upstream.requests.clear()
    with serving(tmp_path / "c", "--audit", 1, "--record-to", tmp_path / "r", program=BASE_INSTALL) as served:
        client, new = served.client(), [f"{n} + 4" for n in range(200)]
        replies = [client.chat.completions.create(model="m", messages=chat(text), top_p=0.5) for text in new]
        eventually(lambda: served.get("/status")["agreement"]["audits"] == 200)
        status = served.get("/status")
        assert client.chat.completions.create(model="m", messages=chat("0 + 1")).model == "large"  # another top_p
        assert served.stop() == 0
    agreed = sum(
        one.choices[0].message.content == answer("large", text) for one, text in zip(replies, new, strict=True)
    )
    assert status["agreement"]["low"] < status["agreement"]["mean"] == agreed / 200 <= status["agreement"]["high"]
    assert (status["agreement"]["promised"], status["drift"]["drifted"]) == (0.9, False)
    assert 100 < status["answers"]["small"] == 200 - status["deferred"]
    alone = sum(len(text) + 6 for text in new) / 1000
    assert status["saving"]["large_alone"] == pytest.approx(alone)
    assert status["saving"]["spent"] + status["saving"]["audits"] == pytest.approx(1.1 * alone)
    assert len(upstream.requests) == 2 * 201  # an audit pays for no call twice
    assert len(load_replay(tmp_path / "r")) == 601


UNDOUBTED = [f"{number} small:certain" for number in range(400)]  # and the small model is still wrong on a quarter


def ask_all(served, texts):
    create = served.client().chat.completions.create
    return [create(model="m", messages=chat(text)).model for text in texts]


def test_audits_are_a_fair_draw(tmp_path, upstream):
    cascade = sums_cascade(tmp_path, upstream.url, rule="chow-sum", defer=0.5)  # which makes no promise to watch
    with serving(cascade, "--audit", 0.5, "--record-to", tmp_path / "r") as served:
        ask_all(served, UNDOUBTED)
        assert served.get("/status")["drift"]["drifted"]
        assert served.stop() == 0
    assert 140 < len(load_replay(tmp_path / "r")) == len(upstream.asked("large")) - 400 < 260


def test_a_gateway_without_a_home_falls_back_and_has_a_page(tmp_path, upstream):
    with serving(sums_cascade(tmp_path, upstream.url, rule="chow-sum"), "--audit", 1) as served:
        assert ask_all(served, UNDOUBTED[:1]) == ["small"]
        ask_all(served, UNDOUBTED)
        eventually(lambda: served.get("/status")["tasks"]["default"]["state"] == "fallen-back")
        assert (served.get("/status")["agreement"]["promise"], ask_all(served, UNDOUBTED[:1])) == ("broken", ["large"])
        assert "Was broken" in served.get("/")
        assert served.log.count("fallen-back") == 1


def test_a_full_disk_drops_records_and_not_requests(tmp_path, upstream):
    with collecting(tmp_path, upstream, "--metric", "exact") as served:
        before = resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))
        assert load(served.url, 50, clients=5)[0] == {"answer": 50}
        eventually(lambda: served.get("/status")["dropped"] == {"disk": 50})
        resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, before)
        load(served.url, 30, clients=5)
        assert served.stop() == 0
        assert served.log.count("Its rows are dropped") == 1
    assert len(load_replay(tmp_path / "r")) == 30


def test_a_small_model_that_failed_or_was_cut_short_defers_in_the_recording_too(tmp_path, upstream):
    with collecting(tmp_path, upstream) as served:
        for text in ("small:500", "small:length", "small:null", "1"):
            assert served.client().completions.create(model="m", prompt=text).choices[0].text == answer("large", text)
        served.stop()
    outputs = Policy().applied(load_replay(tmp_path / "r")).outputs[0]
    assert (outputs.unacceptable().sum(), (outputs.has("logprobs") & ~outputs.unacceptable()).sum()) == (2, 1)
    assert all("prompt" in body for body in upstream.requests)
    with pytest.raises(sf.SmallfirstError, match="a gateway's traffic"):
        sf.record(["1"], ["small"], tmp_path / "r", config=tmp_path / "models.toml")


def test_remote_transcriptions_are_collected_and_served(tmp_path, upstream):
    def transcribed(served, text, **options):
        return served.client().audio.transcriptions.create(model="m", file=("../clip.wav", text.encode()), **options)

    config = tmp_path / "m.toml"
    config.write_text(
        "".join(
            f'[models.{name}]\nmodel = "openai:{name}@{upstream.url}"\nprices.per_hour = {price}\n'
            for name, price in (("small", 1), ("large", 1000))
        )
    )
    with serving(
        "-m", "small", "-m", "large", "-c", config, "--record-to", tmp_path / "r", "--metric", "exact"
    ) as served:
        for number in range(40):
            assert transcribed(served, str(number)).text == f"It is {number}"
        served.stop()
    assert len(list((tmp_path / "r" / "audio").iterdir())) == 40
    sf.fit(tmp_path / "r", defer=0.5, rule="chow-sum").save(tmp_path / "c")
    easy, hard = (str(pick(range(100), key=lambda number: doubt(str(number)))) for pick in (min, max))
    with serving(tmp_path / "c") as served:
        assert [transcribed(served, text).model for text in (easy, hard)] == ["small", "large"]
        assert transcribed(served, easy, response_format="text") == f"It is {easy}"
        assert [event.type for event in transcribed(served, easy, stream=True)][-1] == "transcript.text.done"
        assert transcribed(served, easy, response_format="verbose_json").model == "large"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "Give either a cascade"),
        (("c", "-m", "m"), "Give either a cascade"),
        (("-m", "m", "--audit", 2), "--audit is 2"),
        (("-m", "m", "--audit", 0, "--record-to", "r"), "Only audits are recorded"),
    ],
)
def test_mistakes_get_status_2(flags, message):
    result = cli("serve", *flags)
    assert (result.status, message in result.err) == (2, True)
