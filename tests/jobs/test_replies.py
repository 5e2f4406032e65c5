"""A reply that is no answer is never written as one, and no answer is stale."""

from functools import partial

import pytest
from aiohttp import web

import smallfirst as sf
from smallfirst.jobs.answer import cheap_answers
from smallfirst.jobs.answer.label_parsing import LabelParser
from tests.support.helpers import SHARED, cli, needs_shared_data, read_lines, write_lines
from tests.support.topics import tickets
from tests.support.upstream import Upstream

TOPICS = ["billing", "delivery", "fraud"]


class Scripted(Upstream):
    """`script` gives the reply to a prompt, or the reply and its finish reason."""

    def __init__(self, script):
        super().__init__()
        self.script = script
        self.model = f"openai:large@{self.url}"

    async def reply(self, request, body, model, prompt, fault):
        said = self.script(prompt)
        text, reason = said if isinstance(said, tuple) else (said, "stop")
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 1}})


@needs_shared_data
def test_the_reported_replies(tmp_path):
    file = SHARED.parent / "faults" / "tables" / "replies.jsonl"
    cases = {case["text"]: case for case in read_lines(file)}
    with Scripted(lambda text: (cases[text]["reply"], cases[text]["finish_reason"])) as server:
        flags = ["--template", "{text}", "--choices", ",".join(TOPICS), "-o", tmp_path / "out.jsonl"]
        result = cli("answer", file, "-m", server.model, *flags)
    assert (result.status, "5 of the rows failed" in result.err, "every row" in result.out) == (2, True, False)
    asked = [body["messages"][-1]["content"] for body in server.requests]
    for line in read_lines(tmp_path / "out.jsonl"):
        failed = line["right"] is None
        assert (line["answer"], bool(line["error"]), asked.count(line["text"])) == (line["right"], failed, 1 + failed)


@pytest.mark.parametrize(
    ("labels", "cases"),
    [
        (
            TOPICS,
            {
                "billing": [
                    "This is a billing issue.",
                    '{"topic": "Billing"}',
                    "Billing\n\nThey mention a delivery, too.",
                    "It is billing, not fraud.",
                    "It isn't fraud but billing",
                    "One could say fraud. The answer is billing.",
                ],
                None: [
                    "Not fraud.",
                    "This has nothing to do with billing.",
                    "billing or delivery",
                    "billing\ndelivery",
                    "Not fraud, billing.",
                    "I cannot help with fraud.",
                    "Sorry, that looks like fraud.",
                    "non-fraud",
                    "fraudulent",
                    "Is it fraud?",
                    "The delivery van was blue.",
                    "None of them, though the nearest is billing.",
                ],
            },
        ),
        (
            ["yes", "no"],
            {"yes": ["Yes, there is no doubt."], "no": ["No, it is not."], None: ["There is no way to know."]},
        ),
        (["spam", "not spam"], {"not spam": ["This is not spam."], "spam": ["It's spam!"], None: ["It isn't spam."]}),
        (["1", "2", "3"], {"2": ["2.0", "Rating: 2"], None: ["2.5", "-1", "2 out of 3", "12", "7/3"]}),
        (["A", "B", "A-"], {"A-": ["Grade: A-"], "B": ["A good answer is (B)."], None: ["A good question.", "B+"]}),
        (["mW", "MW"], {"MW": ["**MW**", "It is MW."], None: ["mw"]}),
    ],
)
def test_a_label_is_read_only_where_exactly_one_is_meant(labels, cases):
    expected = {reply: label for label, replies in cases.items() for reply in replies}
    assert {reply: LabelParser(labels).read(reply) for reply in expected} == expected


def test_a_second_reply_is_used_and_choices_may_be_numbers(tmp_path):
    replies = iter(["Hm.", "It is 2."])
    with Scripted(lambda _: next(replies)) as server:
        result = sf.answer(["a"], server.model, tmp_path / "out.csv", choices=[1, 2, 3], min_recall={2: 0.5})
    assert (result.columns["answer"], result.errors, result.new_calls) == (["2"], 0, {server.model: 2})


def test_without_choices_an_apology_is_a_refusal_among_labels_and_not_in_open_text(tmp_path):
    def answers(name, replies, template="{prompt}"):
        with Scripted(lambda prompt: replies[int(prompt.split()[0])]) as server:
            inputs = map(str, range(len(replies)))
            return sf.answer(list(inputs), server.model, tmp_path / name, template=template).columns["answer"]

    sorry = "I'm sorry to hear that your parcel is late."
    assert answers("a.csv", ["yes"] * 6 + [sorry, "", ("ye", "length")]) == ["yes"] * 6 + [None] * 3
    assert answers("b.csv", ["yes", "I don't know."], "{prompt} Say yes or I don't know") == ["yes", "I don't know."]
    letters = ["Thank you for your kind words.", sorry]
    assert answers("c.csv", [*letters, "I'm sorry, I can't help with that."]) == [*letters, None]


@pytest.mark.slow
def test_failed_rows_lower_the_promise_and_teach_nothing(tmp_path, monkeypatch):
    rows = tickets(1500, clarity=0.6)
    topics = {row["text"]: "weather" if number % 5 == 0 else row["topic"] for number, row in enumerate(rows)}
    taught = set()
    teach = cheap_answers.teach_student
    monkeypatch.setattr(cheap_answers, "teach_student", lambda *a, **k: taught.update(a[1]) or teach(*a, **k))
    choices = sorted({row["topic"] for row in rows})
    result = sf.answer(list(topics), topics.__getitem__, tmp_path / "out.csv", choices=choices, student="ngrams")
    right = sum(map(str.__eq__, topics.values(), map(str, result.columns["answer"]))) / len(topics)
    assert (taught, result.errors > 100, result.to_dict()["promise"]["keep"] <= right) == (set(choices), True, True)
    assert "95%" not in str(result)


def test_another_server_is_asked_afresh_and_a_rerun_counts_its_own_calls(tmp_path):
    data = write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    config = tmp_path / "m.toml"
    command = ["answer", data, "-m", "large", "-c", config, "-o", tmp_path / "out.jsonl"]
    for said in ("one", "two"):
        with Scripted(lambda _, said=said: said) as server:
            config.write_text(f'[models.large]\nbase_url = "{server.url}"\nprices.per_answer = 1')
            first, again, printed = cli(*command, "--json").json, cli(*command, "--json").json, cli(*command).out
        assert [line["answer"] for line in read_lines(tmp_path / "out.jsonl")] == [said] * 2
        assert (first["new_calls"], first["new_cost"], first["cost"]) == ({"large": 2}, 2, 2)
        assert (again["new_calls"], again["new_cost"], again["calls"]) == ({"large": 0}, 0, {"large": 2})
        assert "This run made 0 calls" in " ".join(printed.split())


def translate(text, lang):
    return f"{text} in {lang}"


def closure(lang):
    return lambda text: translate(text, lang)


def with_settings(lang):
    settings = {"lang": lang}

    def ask(text):
        return translate(text, **settings)

    return ask


def with_global(lang):
    globals()["LANGUAGE"] = lang
    return lambda text: translate(text, LANGUAGE)  # noqa: F821


class Translator:
    def __init__(self, lang):
        self.lang, self.calls = lang, 0

    def __call__(self, text):
        self.calls += 1
        return translate(text, self.lang)


@pytest.mark.parametrize(
    "make",
    [
        lambda lang: partial(translate, lang=lang),
        lambda lang: lambda text, lang=lang: translate(text, lang),
        lambda lang: Translator(lang).__call__,
        closure,
        with_settings,
        with_global,
        Translator,
    ],
)
def test_a_function_with_other_values_is_another_model(tmp_path, make):
    for lang in ("english", "german", 3, 4):
        model = make(lang)
        results = [sf.answer(["a"], one, tmp_path / "out.csv") for one in (model, model, make(lang))]
        assert [result.columns["answer"] for result in results] == [[f"a in {lang}"]] * 3
        assert [sum(result.new_calls.values()) for result in results] == [1, 0, 0]


def test_the_paid_answers_are_a_recording_without_the_inputs(tmp_path):
    with Scripted(lambda _: "yes") as server:
        sf.answer(["a secret", "another"], server.model, tmp_path / "out.csv")
    [folder] = (tmp_path / ".out.recordings").iterdir()
    sf.export(folder, tmp_path / "paid.jsonl")
    assert [line["outputs"][server.model]["text"] for line in read_lines(tmp_path / "paid.jsonl")] == ["yes"] * 2
    assert "secret" not in (tmp_path / "paid.jsonl").read_text()
