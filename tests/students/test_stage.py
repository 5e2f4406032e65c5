"""From a log to a cascade with a student, which then runs as any other."""

import json
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.encoders.encoder_choice import ENGLISH
from smallfirst.fitting import student_stage as teaching
from smallfirst.fitting.fit_cascade import FitOptions, fit_cascade
from smallfirst.recording.replay import load_replay
from smallfirst.students.student_replay import student_outputs, with_student
from tests.support.bank import CUSTOMERS
from tests.support.helpers import WITHOUT_EXTRAS, chat, cli, imported, read_lines, write_lines
from tests.support.logs import START, system_prompt, write_litellm_log
from tests.support.parity import assert_parity
from tests.support.resampling import TARGET, drawn
from tests.support.serving import serving, write_config
from tests.support.upstream import Upstream

WORDS = {
    "billing": ["invoice", "refund", "charge", "payment", "receipt", "price"],
    "shipping": ["parcel", "courier", "delivery", "tracking", "address", "customs"],
    "account": ["password", "login", "profile", "username", "email", "security"],
}
FILLER = ["please", "help", "my", "with", "the", "today", "again", "problem", "about", "new", "still", "urgent"]
SYSTEM = system_prompt(WORDS)


def tickets(number, seed=0, muddled=0.15):
    """Most name their topic twice. The rest name two topics, and the large model picks either."""
    random = np.random.default_rng(seed)
    pairs = []
    for _ in range(number):
        topic, other = random.choice(list(WORDS), 2, replace=False).tolist()
        telling = [random.choice(WORDS[topic]), random.choice(WORDS[other if random.random() < muddled else topic])]
        pairs.append((" ".join(random.permutation([*telling, *random.choice(FILLER, 4)])), topic))
    return pairs


def table(folder, pairs, answer=lambda topic: {"text": topic}, **more):
    lines = [{"prompt": text, "outputs": {"large": answer(topic) | {"cost": 0.001}}} | more for text, topic in pairs]
    return imported(folder, lines)


def asking(text, system=SYSTEM):
    return {"messages": [{"role": "system", "content": system}, *chat(text)]}


@pytest.fixture(scope="module")
def server():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def folder(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("student")
    write_litellm_log(folder / "logs.jsonl", tickets(900), model="large")
    write_config(folder / "models.toml", server.url)
    assert cli("import", folder / "logs.jsonl", "-o", folder / "r").status == 0
    sf.fit(folder / "r", student="ngrams").save(folder / "c")
    return folder


@pytest.fixture(scope="module")
def cascade(folder):
    return sf.Cascade.load(folder / "c", config=folder / "models.toml")


@pytest.mark.slow
def test_a_log_of_one_model_gives_a_student_that_saves_most_of_the_bill(cascade, tmp_path):
    fitted = cascade.to_dict()
    assert ([stage["model"] for stage in fitted["stages"]], fitted["verdict"]) == (["student", "large"], "cascade")
    assert fitted["learning_rows"] + fitted["expected"]["rows"] == fitted["rows"] == 900
    assert 0 < fitted["expected"]["stages"][0]["cost_share"] < 0.01
    assert "learned 3 answers from 450 rows, with n-grams. Its time is priced at" in " ".join(str(cascade).split())
    unseen = sf.import_(write_litellm_log(tmp_path / "new.jsonl", tickets(600, seed=1), model="large"), tmp_path / "r")
    checked = sf.check(cascade, unseen)
    assert checked.quality >= 0.95
    assert 0.03 < checked.deferral_rate < 0.25


def test_a_bare_text_is_read_without_the_system_prompt_and_deferred_with_it(cascade, server):
    answer = cascade("please refund my invoice today")
    assert (answer.model, answer.text) == ("student", "billing")
    assert cascade("zzyzx qwfp 7").model == "large"
    assert server.requests[-1]["messages"] == asking("zzyzx qwfp 7")["messages"]
    assert "max_tokens" not in server.requests[-1]


@pytest.mark.parametrize(
    "other",
    [
        asking("please refund my invoice today", "Translate each message into French."),
        {"messages": chat("please refund my invoice today")},
        asking("please refund my invoice today") | {"response_format": {"type": "json_object"}},
        asking("please refund my invoice today") | {"tools": [{"type": "function", "function": {"name": "f"}}]},
        asking([{"type": "text", "text": "refund my invoice"}, {"type": "image_url", "image_url": {"url": "data:"}}]),
    ],
)
def test_familiar_words_in_another_task_defer(cascade, other):
    assert cascade(other).model == "large"


@pytest.mark.slow
def test_a_student_passes_the_parity_test(folder):
    rows = [asking(text) for text in dict(tickets(30, seed=2, muddled=0.5))] + [
        asking("zzyzx"),
        asking("refund", "Hi."),
    ]
    # Its time is measured afresh in each.
    answers = assert_parity(folder / "c", rows, ["large"], folder, tolerance=1e-5)
    assert {answer.model for answer in answers} == {"student", "large"}


@pytest.mark.slow
def test_a_gateways_audits_leave_the_student_out_so_that_a_new_one_can_be_trained(folder, tmp_path):
    with serving(folder / "c", "-c", folder / "models.toml", "--audit", 1, "--record-to", tmp_path / "r") as served:
        pieces = served.client().chat.completions.create(model="m", stream=True, **asking("refund my invoice"))
        assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == "billing"
        assert served.stop() == 0
    recording = sf.Recording(tmp_path / "r")
    assert (recording.models, len(recording)) == (["large"], 1)


@pytest.mark.slow
def test_a_date_and_a_name_in_the_system_prompt_are_not_read(tmp_path, server):
    def dated(number):
        name = CUSTOMERS[number % 100].name
        return f"Today is 2026-{1 + number % 12:02}-{1 + number % 28:02}. The customer is {name}. {SYSTEM}"

    log = write_litellm_log(tmp_path / "logs.jsonl", tickets(400), system=dated, model="large")
    sf.fit(sf.import_(log, tmp_path / "r"), student="ngrams", keep=0.9).save(tmp_path / "c")
    cascade = sf.Cascade.load(tmp_path / "c", config=write_config(tmp_path / "models.toml", server.url))
    later = asking("refund my invoice", f"Today is 2031-07-04. The customer is Cy Diaz. {SYSTEM}")
    assert cascade(later).score == cascade(asking("refund my invoice", dated(0))).score != None  # noqa: E711


@pytest.mark.slow
def test_tool_calls_and_json_whose_values_repeat_are_learned(tmp_path, server):
    def called(topic):
        arguments = json.dumps({"team": topic, "urgent": False})
        return {"tool_calls": [{"id": "x", "type": "function", "function": {"name": "route", "arguments": arguments}}]}

    config = write_config(tmp_path / "models.toml", server.url)
    for name, answer in (("calls", called), ("json", lambda topic: {"text": json.dumps({"team": topic})})):
        (tmp_path / name).mkdir()
        sf.fit(table(tmp_path / name, tickets(400), answer), student="ngrams", keep=0.9).save(tmp_path / name / "c")
    first, second = sf.Cascade.load(tmp_path / "calls/c", config=config).batch(
        ["refund my invoice", "my parcel delivery"]
    )
    [call] = first.tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "route",
        {"team": "billing", "urgent": False},
    )
    assert call["id"] != second.tool_calls[0]["id"]
    assert json.loads(sf.Cascade.load(tmp_path / "json/c", config=config)("my parcel delivery").text) == {
        "team": "shipping"
    }


@pytest.mark.slow
def test_with_references_it_learns_those_and_not_the_models_mistakes(tmp_path):
    lines = [
        {
            "prompt": text,
            "references": [topic],
            "outputs": {"large": {"text": topic.replace("account", "billing"), "cost": 1}},
        }
        for text, topic in tickets(400, muddled=0)
    ]
    expected = sf.fit(imported(tmp_path, lines), student="ngrams").expected
    assert expected.quality > 0.95 > 0.75 > expected.large_quality


@pytest.mark.slow
def test_where_the_metric_is_unknown_only_certain_answers_get_credit(tmp_path):
    lines = [
        {"prompt": text, "outputs": {"large": {"text": topic, "quality": 0.5 + 0.5 * (topic == "billing"), "cost": 1}}}
        for text, topic in tickets(400, muddled=0)
    ]
    expected = sf.fit(imported(tmp_path, lines), student="ngrams", keep=0.9).expected
    assert 0.9 * expected.large_quality < expected.quality <= expected.large_quality < 0.75


@pytest.mark.slow
def test_a_student_is_never_the_last_stage(tmp_path):
    recording = table(tmp_path, tickets(400, muddled=0))
    for target in ({"keep": 0.5}, {"budget": 0.1}):
        assert [stage["model"] for stage in sf.fit(recording, student="ngrams", **target).to_dict()["stages"]] == [
            "student",
            "large",
        ]


def test_open_text_is_named_with_what_else_to_try(tmp_path):
    recording = table(
        tmp_path, [(text, f"Dear customer {n}, about {text}") for n, (text, _) in enumerate(tickets(200))]
    )
    result = cli("fit", recording.path, "-o", tmp_path / "c")
    assert (result.status, "open text" in result.err, "-m MODEL" in result.err) == (2, True, True)


@pytest.mark.slow
def test_with_several_models_a_student_is_only_hinted_at_until_it_is_asked_for(tmp_path):
    random = np.random.default_rng(0)
    lines = []
    for text, topic in tickets(900):
        sure = random.beta(4, 1)
        small = {"text": topic if random.random() < sure else "other", "logprobs": [np.log(sure)], "cost": 0.1}
        lines.append({"prompt": text, "outputs": {"small": small, "large": {"text": topic, "cost": 1}}})
    recording = imported(tmp_path, lines).path
    plain = cli("fit", recording, "-o", tmp_path / "c", "--json", "--student", "none")
    assert plain.json == cli("fit", recording, "-o", tmp_path / "c", "--json", "-m", "small", "-m", "large").json
    with patch("smallfirst.students.reader_choice.SETTLED", 1):
        taught = cli("fit", recording, "-o", tmp_path / "c", "--json").json
    assert taught["stages"][0]["model"] == "student"
    assert taught["expected"]["cost"] < plain.json["expected"]["cost"] / 2


@pytest.mark.slow
def test_no_test_row_teaches_and_the_rule_learns_out_of_fold(tmp_path):
    random = np.random.default_rng(0)
    noise = [(f"{text} {n}x{n}", random.choice(list(WORDS))) for n, (text, _) in enumerate(tickets(400))]
    replay = load_replay(table(tmp_path, noise))
    fitted = fit_cascade(replay, FitOptions(TARGET, student=teaching.StudentOptions("ngrams"))).cascade.fitted
    taught = teaching.teach(
        replay, replay.random, teaching.StudentOptions("ngrams"), fitted.task, fitted.policy, None, 0
    )
    # A student that had seen these rows would know their answers by heart.
    assert taught.cut.learning.quality[0].mean() < 0.45 > taught.cut.tested.quality[0].mean()
    assert fitted.summary.expected.relative_cost > 0.9


@pytest.mark.slow
@pytest.mark.simulation
def test_the_promise_holds_with_a_student(tmp_path):
    population = load_replay(table(tmp_path, tickets(1500, muddled=0.4)))
    examples = population.whole_examples
    outcomes = []
    for seed in range(20):
        options = teaching.StudentOptions("ngrams")
        fitted = fit_cascade(
            drawn(population, 400, seed), FitOptions(TARGET, seed=seed, student=options)
        ).cascade.fitted
        first = fitted.stages[0]
        traffic = with_student(
            population, examples, student_outputs(first.student, examples), first.student, first.prices
        )
        outcomes.append(ReplayRunner(fitted.policy.applied(traffic)).outcome(fitted.stages))
    assert sum(outcome.quality.mean() < 0.95 for outcome in outcomes) <= 4
    assert np.mean([outcome.decisions.stage.mean() for outcome in outcomes]) < 0.6


@pytest.mark.slow
def test_since_keeps_the_recent_rows(folder):
    result = cli(
        "fit", folder / "r", "--student", "ngrams", "--since", START + 60 * 500, "-o", folder / "recent", "--json"
    )
    assert result.json["rows"] == 400
    assert "The latest is from 2026-11-01" in cli("fit", folder / "r", "--since", "2030-01-01", "-o", folder / "x").err


@pytest.mark.slow
def test_a_student_with_an_encoder_needs_no_torch(folder, tmp_path):
    def without_extras(*command):
        return subprocess.run(
            [sys.executable, "-c", WITHOUT_EXTRAS, *map(str, command)], capture_output=True, text=True
        )

    fitted = without_extras("fit", folder / "r", "-o", tmp_path / "c", "--json", "--student", ENGLISH)
    student = json.loads(fitted.stdout)["stages"][0]["student"]
    assert ("MiniLM" in student["encoder"], len(student["revision"])) == (True, 40)
    data = write_lines(tmp_path / "in.jsonl", [{"prompt": "please refund my invoice today"}])
    assert (
        without_extras(
            "run", tmp_path / "c", data, "-c", folder / "models.toml", "-o", tmp_path / "out.jsonl"
        ).returncode
        == 0
    )
    assert [(line["model"], line["answer"]) for line in read_lines(tmp_path / "out.jsonl")] == [("student", "billing")]
