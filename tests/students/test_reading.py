from smallfirst.core.messages import Message
from smallfirst.core.request import Request
from smallfirst.students.answers import labels_of
from smallfirst.students.reading import Reading

TEXTS = [f"Ticket number {n} is about a thing" for n in range(40)]


def test_a_template_around_the_text_is_not_read_and_is_required():
    reading = Reading.of([Request(f"Name the team for this ticket.\nText: {text}\nTeam:") for text in TEXTS])
    assert reading.text(Request("Name the team for this ticket.\nText: It broke. Help!\nTeam:")) == "It broke. Help!"
    assert reading.text(Request("Translate this ticket.\nText: It broke.")) is None
    assert "team" not in reading.model_dump_json().casefold()


def test_one_frequent_input_is_no_part_of_the_task():
    reading = Reading.of([Request(text) for text in [*TEXTS, *["Where is my order, which I paid for?"] * 500]])
    assert reading.text(Request("Where is my order, which I paid for?")) == "Where is my order, which I paid for?"
    assert reading.text(Request("Hello")) == "Hello"


def test_what_varies_in_a_system_prompt_is_read():
    def request(note, text):
        return Request(messages=(Message("system", f"Sort the tickets of this desk.\n{note}"), Message("user", text)))

    reading = Reading.of([request(f"history is {'ab' * n}", text) for n, text in enumerate(TEXTS)])
    assert reading.text(request("history is long", "Hi")) == "history is long Hi"


def test_a_system_prompt_where_none_was_learned_is_another_task():
    reading = Reading.of(list(map(Request, TEXTS)))
    assert reading.text(Request(messages=(Message("user", "Hi"),))) == "Hi"
    assert reading.text(Request(messages=(Message("system", "Write a poem."), Message("user", "Hi")))) is None


def test_spellings_of_one_answer_are_one_label_and_refusals_none():
    labels = labels_of(["Yes", "yes.", "Yes", '{"a": 1, "b": 2}', '{"b":2,"a":1}', "1.5", "15", None, None])
    assert labels[:3] == ['"Yes"'] * 3
    assert labels[3] == labels[4]
    assert len(set(labels)) == 6
