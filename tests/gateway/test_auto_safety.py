"""`--auto` on untidy traffic."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.test_home import AUTO, only_task
from tests.support.bank import OWN, QUESTIONS, Computed, asking, visits
from tests.support.helpers import eventually
from tests.support.serving import serving, write_config

pytestmark = pytest.mark.slow

SYSTEM = "You work for a bank. The customer is {0.name}. The balance is ${0.balance}. Use up to {1} words."


def answer(body):
    system, question = (message["content"] for message in body["messages"])
    if any(words in question for words in OWN):
        return system.split("bank. ")[1].split(" Use")[0]
    common = next(text for text, asked in QUESTIONS.items() if any(words in question for words in asked))
    return common if "20 words" in system else common.split()[0]


def test_it_leaks_nothing_and_learns_an_edited_prompt_anew(tmp_path):
    traffic = visits(10**5)

    def send(number, limit):
        """Who answered each, having checked that no answer is another customer's or the earlier prompt's."""
        bodies = [asking(SYSTEM.format(who, limit), text) for who, text, _ in (next(traffic) for _ in range(number))]
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda body: create(model="large", **body), bodies))
        common = {text if limit == 20 else text.split()[0] for text in QUESTIONS}
        given = [(reply.model, reply.choices[0].message.content) for reply in replies]
        assert {text for model, text in given if model == "student"} <= common
        wrong = [model for (model, text), body in zip(given, bodies, strict=True) if text != answer(body)]
        assert set(wrong) <= {"student"}
        assert len(wrong) <= 15  # --keep allows ten on average
        eventually(lambda: "Training" not in only_task(gateway)["waits_for"])
        return [reply.model for reply in replies]

    with Computed(answer) as upstream:
        flags = ["-m", "large", "-c", write_config(tmp_path / "m.toml", upstream.url), "--home", tmp_path / "home"]
        with serving(*flags, *AUTO, "--audit", 0.2) as gateway:
            create = gateway.client().chat.completions.create
            for limit in (20, 1):
                assert set(send(100, limit)) == {"large"}
                assert any(send(100, limit).count("student") > 60 for _ in range(200)), gateway.log
            assert "changed" in [event["kind"] for event in only_task(gateway)["history"]]
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("home/tasks/*/cascades/*/*"))
    assert b"Freeze" in stored
    assert b"Ann Lee" not in stored
