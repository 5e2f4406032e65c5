"""Students that fill an answer field by field."""

import json
import random

import jsonschema
import pytest

import smallfirst as sf
from smallfirst.core.request import Request
from smallfirst.students.student_engine import StudentEngine
from tests.support import documents
from tests.support.helpers import cli, imported
from tests.support.hosted import GPT, logged, request_for

pytestmark = pytest.mark.slow


def fitted(folder, answers, **options):
    return sf.fit(imported(folder, documents.as_lines(answers)), student="ngrams", **options)


def guesses(cascade, texts):
    """The student's answers, by text, wherever it gives one at all."""
    engine = StudentEngine(cascade.fitted.stages[0].student)
    outputs = dict(pair for batch in engine.generate([Request(text) for text in texts]) for pair in batch)
    return {text: json.loads(outputs[at].text) for at, text in enumerate(texts) if not outputs[at].fault}


def checked(cascade, folder, answers, name="later"):
    return sf.check(cascade, imported(folder, documents.as_lines(answers), name))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    fitted(folder, documents.notes(600)).save(folder / "cascade")
    return folder / "cascade"


def test_values_are_copied_and_rewritten_as_the_model_does(saved, tmp_path):
    cascade, later = sf.Cascade.load(saved), documents.notes(200, seed=1)
    given = guesses(cascade, list(later))
    assert len(given) > 180
    assert all(answer == json.loads(later[text]) for text, answer in given.items())
    for answer in given.values():
        jsonschema.validate(answer, documents.SCHEMA)
    facts = checked(cascade, tmp_path, later).to_dict()
    assert facts["answer_type"] == "object"
    assert {name: field["agreement"] for name, field in facts["fields"].items()} == dict.fromkeys(
        documents.SCHEMA["required"], 1
    )


def test_a_new_layout_defers(saved, tmp_path):
    later = documents.notes(100, seed=2, layouts=[documents.NEW_LAYOUT])
    assert checked(sf.Cascade.load(saved), tmp_path, later).deferral_rate == 1


def test_no_value_comes_from_another_request(saved):
    """Whatever is left of a text, a copied field holds only what is in it."""
    draw = random.Random(0)
    texts = [" ".join(draw.sample(text.split(" "), k=draw.randint(1, 6))) for text in documents.notes(100)]
    texts += [
        "\n".join(line for line in text.splitlines() if draw.random() < 0.8) or "x" for text in documents.notes(200)
    ]
    given = guesses(sf.Cascade.load(saved), texts)
    assert given
    assert all(answer["number"] in text and answer["customer"] in text for text, answer in given.items())


def test_a_date_that_can_be_read_in_two_ways_defers(tmp_path):
    layouts = [
        f"Note {{number}} for {{customer}}, {{speed}}, {{total:.2f}}\nDate: {{day:{form}}}"
        for form in ("%d/%m/%Y", "%m/%d/%Y")
    ]
    cascade = fitted(tmp_path, documents.notes(700, layouts=layouts), keep=0.9)
    later = documents.notes(300, seed=1, layouts=layouts)
    days = {text: json.loads(answer)["day"].split("-") for text, answer in later.items()}
    unclear = {text: later[text] for text, (_, month, day) in days.items() if int(day) <= 12 and day != month}
    assert not guesses(cascade, list(unclear))
    assert checked(cascade, tmp_path, {text: later[text] for text in later.keys() - unclear}).deferral_rate < 0.3


def test_sets_are_the_same_in_any_order_and_lists_of_objects_are_filled(tmp_path):
    draw = random.Random(0)

    def orders(rows):
        made = {}
        while len(made) < rows:
            items = [
                {"count": draw.randint(2, 99), "code": f"K{draw.randint(100, 999)}"} for _ in range(draw.randint(1, 3))
            ]
            tags = draw.sample(["gift", "fragile", "urgent"], draw.randint(0, 3))
            listed = " and ".join("{count} of {code}".format(**item) for item in items)
            text = f"Send {listed}. It is {' '.join(sorted(tags)) or 'plain'}."
            made[text] = json.dumps({"order": {"items": items}, "tags": tags, "note": None})
        return made

    result = checked(fitted(tmp_path, orders(800)), tmp_path, orders(200))
    assert result.quality >= 0.95
    assert result.deferral_rate < 0.25


def test_the_field_that_blocks_the_saving_is_named_with_its_flag(tmp_path):
    draw = random.Random(0)
    words = ["late", "since", "client", "said", "parcel", "was", "maybe", "because", "asked", "so", "it", "seems"]
    answers = {
        text: json.dumps(json.loads(answer) | {"reason": " ".join(draw.choices(words, k=9))})
        for text, answer in documents.notes(500).items()
    }
    recording = imported(tmp_path, documents.as_lines(answers)).path
    blocked = cli("fit", recording, "--student", "ngrams", "-o", tmp_path / "c")
    assert "--field reason=ignore" in " ".join((blocked.out + blocked.err).split())
    freed = cli(
        "fit", recording, "--student", "ngrams", "--field", "reason=ignore", "-o", tmp_path / "c", "--json"
    ).json
    assert freed["verdict"] == "cascade"
    given = guesses(sf.Cascade.load(tmp_path / "c"), list(documents.notes(20, seed=1)))
    assert {answer["reason"] for answer in given.values()} == {""}
    misspelled = cli("fit", recording, "--field", "reson=ignore", "-o", tmp_path / "c")
    assert (misspelled.status, "reason" in misspelled.err) == (2, True)


def test_a_tool_can_be_kept_for_the_last_model(tmp_path):
    def recording(rows, seed):
        calls = documents.commands(rows, seed).items()
        bodies = [(request_for(GPT, "Call a tool.", text, tools=documents.TOOLS), call) for text, call in calls]
        return sf.import_([logged(at, *pair) for at, pair in enumerate(bodies)], tmp_path / f"r{seed}")

    closing = sum(call[0]["name"] == "close_ticket" for call in documents.commands(300, 1).values()) / 300
    taught, later = recording(800, 0), recording(300, 1)
    free = sf.check(sf.fit(taught, student="ngrams"), later)
    kept = sf.check(sf.fit(taught, student="ngrams", always_defer=["close_ticket"]), later)
    assert free.deferral_rate < 0.1 < closing <= kept.deferral_rate < closing + 0.1
    assert min(free.quality, kept.quality) >= 0.95
