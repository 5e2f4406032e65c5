"""Files as other programs save them."""

import json

import pytest

import smallfirst as sf
from smallfirst.data import data_sources
from smallfirst.data.presets import Preset
from smallfirst.data.row_to_example import read_examples
from smallfirst.data.template import Template
from smallfirst.recording.replay import load_replay
from tests.support.helpers import chat, cli, read_lines, write_lines


def recorded(tmp_path, upstream, data, **options):
    models = [f"openai:{name}@{upstream.url}" for name in ("small", "large")]
    return load_replay(sf.record(data, models, tmp_path / "r", **options)).whole_examples


def said(text):
    return {"role": "assistant", "content": text}


def test_the_last_turn_of_a_fine_tuning_file_is_the_reference_and_is_never_sent(tmp_path, upstream):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    earlier = [*chat("Hi"), said("Yes?"), *chat("3 + 4")]
    rows = [
        {"messages": [*chat("1 + 2"), said("It is 3")]},
        {"messages": [earlier[0], earlier[1] | {"weight": 0}, earlier[2], said("It is 7")]},
        {"conversations": [{"from": "human", "value": "5 + 6"}, {"from": "gpt", "value": "It is 11"}]},
        {"messages": [*chat("1 + 0"), {"role": "assistant", "tool_calls": [call]}]},
        {"messages": [*chat("2 + 2"), said("It is 5")], "reference": "It is 4"},
    ]
    file = write_lines(tmp_path / "in.jsonl", rows)
    examples = recorded(tmp_path, upstream, file)
    references = ["It is 3", "It is 7", "It is 11", '[{"name": "add", "arguments": {"a": 1}}]', "It is 4"]
    assert [example.references for example in examples] == [(reference,) for reference in references]
    assert earlier in [body["messages"] for body in upstream.requests]
    sf.run(sf.fit(tmp_path / "r", defer=1), file, tmp_path / "out.jsonl")
    assert {body["messages"][-1]["role"] for body in upstream.requests} == {"user"}


def test_the_start_of_an_answer_is_sent_where_it_is_marked():
    messages = [*chat("1 + 2"), said("It is") | {"prefix": True}]
    [example] = read_examples([{"messages": messages}], Template(), Preset())
    assert (example.stored_input()["messages"], example.references) == (messages, ())


def test_a_repeated_column_matters_only_where_it_is_used(tmp_path, upstream):
    file = tmp_path / "issues.csv"
    file.write_text("Title,Kind,Tag,tag,Tag\n1 + 1,It is 2,a,b,c\n2 + 1,It is 3,d,,\n")
    examples = recorded(tmp_path, upstream, file, template="Add {Title}", reference="Kind")
    assert [example.prompt for example in examples] == ["Add 1 + 1", "Add 2 + 1"]
    sf.run(sf.fit(tmp_path / "r", defer=1), file, tmp_path / "out.csv", carry=True)
    assert "Tag,tag (2),Tag (3)" in (tmp_path / "out.csv").read_text()
    for options in ({"template": "{Tag}"}, {"template": "{Title}", "reference": "tag"}):
        with pytest.raises(sf.SmallfirstError, match="two columns are named 'tag'"):
            recorded(tmp_path / "other", upstream, file, **options)


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{Item} at {Cost (€/kg)}? {yes|no}", "Figs at 3.50? {yes|no}"),
        ('{Cost (€/kg)} as {"a": 1}', '3.50 as {"a": 1}'),
        ("{Item}: {# of boxes}, {why?}", "Figs: 2, {why?}"),
    ],
)
def test_a_field_may_have_any_name(tmp_path, upstream, caplog, template, prompt):
    file = tmp_path / "in.csv"
    file.write_text("Item,Cost (€/kg),# of boxes,said\nFigs,3.50,2,yes\n", encoding="utf-8")
    assert [example.prompt for example in recorded(tmp_path, upstream, file, template=template)] == [prompt]
    assert ("is sent as it stands" in caplog.text) == ("why?" in template)
    table = sf.import_(file, tmp_path / "table", answer="said", template=template)
    assert [example.prompt for example in load_replay(table).whole_examples] == [prompt]
    sf.fit(tmp_path / "r", defer=1).save(tmp_path / "c")
    upstream.requests.clear()
    sf.run(tmp_path / "c", file, tmp_path / "out.jsonl")
    assert {body["messages"][0]["content"] for body in upstream.requests} == {prompt}
    lacking = write_lines(tmp_path / "lacking.jsonl", [{"Item": "Figs"}])
    assert "there is no column" in cli("run", tmp_path / "c", lacking, "-o", tmp_path / "lacking-out.jsonl").err


@pytest.mark.parametrize(
    "rows",
    [
        [('"Never again', "bad"), ("Fine", "good"), ('Only 5"', "bad"), ("Last", "good")],
        [("Fine", "good"), ('"Never again', "bad")],
        [("Fine", '"good'), ("Poor", 'bad"'), ('"So" they say', "bad")],
    ],
)
def test_quotes_in_a_tsv_that_was_written_without_quoting_are_text(tmp_path, rows):
    file = tmp_path / "in.tsv"
    file.write_text("prompt\treference\n" + "".join(f"{text}\t{label}\n" for text, label in rows))
    assert [(example.prompt, *example.references) for example in read_examples(file, Template(), Preset())] == rows


def test_a_tsv_that_quotes_its_cells_keeps_their_tabs_and_lines(tmp_path):
    file = tmp_path / "in.tsv"
    file.write_text('prompt\treference\n"One\n""two"""\ta\n"x\ty"\t"b\nc"\nplain\t"d\ne"\n')
    expected = [('One\n"two"', "a"), ("x\ty", "b\nc"), ("plain", "d\ne")]
    assert [(example.prompt, *example.references) for example in read_examples(file, Template(), Preset())] == expected


@pytest.mark.slow
def test_a_sample_of_a_hub_data_set_does_not_read_it_all(tmp_path, upstream, monkeypatch, caplog):
    (folder := tmp_path / "set").mkdir()
    write_lines(folder / "train-0.jsonl", [{"prompt": f"{n} + 1"} for n in range(40)])
    (folder / "train-1.jsonl").write_text(json.dumps({"prompt": "never read"})[:-3])
    monkeypatch.setattr(data_sources, "MAX_STREAMED_ROWS", 30)
    assert len(recorded(tmp_path, upstream, f"hf:{folder}", limit=5)) == 5
    assert "samples only the first 30 rows" in caplog.text
    sf.export(tmp_path / "r", tmp_path / "lines.jsonl")
    assert max(int(line["id"]) for line in read_lines(tmp_path / "lines.jsonl")) <= 30
