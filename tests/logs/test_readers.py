"""Each format of log, and the ways in which its files are saved."""

import csv
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import smallfirst as sf
from smallfirst.data.row import Row
from smallfirst.logs.log_files import read_records
from smallfirst.logs.log_registry import READERS, read_call
from smallfirst.logs.logged_call import Skipped
from smallfirst.logs.logged_reply import answer_in
from smallfirst.logs.logged_request import request_of
from tests.support.helpers import cli, read_lines, write_lines
from tests.support.logs import START, call, exported

SAMPLES = Path(__file__).parent / "samples"
SYSTEM = {"role": "system", "content": "Name the team: billing, shipping or account."}
ANSWER = {"role": "assistant", "content": "billing"}
ROUTE = {"id": "call_1", "type": "function", "function": {"name": "route", "arguments": '{"team": "billing"}'}}


def user(text):
    return {"role": "user", "content": text}


def calls_in(path):
    calls = []
    for row in read_records(path, None):
        try:
            calls.append(read_call(row))
        except Skipped as reason:
            calls.append(str(reason))
    return calls


def read(fields):
    return read_call(Row("line 1", fields))


@pytest.mark.parametrize("name", READERS)
def test_each_reader_has_samples_and_gets_an_answer_from_them(name):
    """A new reader needs a file in `samples`, whose first record is this call."""
    firsts = [next(read_records(path, None)) for path in sorted(SAMPLES.glob("*.jsonl"))]
    firsts.append(Row("line 1", {"messages": [SYSTEM, user("I was charged twice."), ANSWER]}))
    own = [row for row in firsts if name == next((one for one, (matches, _) in READERS.items() if matches(row)), None)]
    assert own
    for logged in map(read_call, own):
        assert (logged.request.messages[-1].text, logged.output.text) == ("I was charged twice.", "billing")


@pytest.mark.parametrize("name", ["litellm", "langfuse", "openinference", "genai"])
def test_what_the_real_libraries_logged(name):
    plain, streamed, calling, called, as_json, parts, _, failed, *_, embedding = calls_in(SAMPLES / f"{name}.jsonl")
    assert plain.request.stored_input() == {"messages": [SYSTEM, user("I was charged twice.")]}
    assert plain.request.settings == {"temperature": 0, "max_tokens": 5}
    assert (plain.output.text, plain.output.input_tokens, plain.output.output_tokens) == ("billing", 30, 2)
    assert plain.output.cost == (8.25e-5 if name in ("litellm", "langfuse") else None)
    assert (plain.model[:6], 1798328000 < plain.time < 1798330000, 0 < plain.output.seconds < 9) == ("gpt-4o", 1, 1)
    assert (streamed.output.text, streamed.request.settings) == ("billing", {})
    assert calling.output.tool_calls == [ROUTE]
    assert [tool.name for tool in calling.request.tools or ()] == ([] if name == "genai" else ["route"])
    assert called.request.stored_input()["messages"][2:] == [
        {"role": "assistant", "content": None, "tool_calls": [ROUTE]},
        {"role": "tool", "content": "done", "tool_call_id": "call_1"},
    ]
    assert (as_json.request.wants_json, as_json.request.settings["top_p"]) == (True, 0.5)
    assert as_json.output.text == '{"team": "billing"}'
    assert parts == "whose text was not logged" if name == "genai" else parts.request.messages[1].text == "Parts."
    assert (failed, embedding) == ("that failed", "of another kind, such as embeddings")


@pytest.mark.parametrize("name", ["litellm", "langfuse", "openinference"])
def test_a_call_to_the_responses_api(name):
    logged = calls_in(SAMPLES / f"{name}.jsonl")[8]
    assert logged.request.stored_input() == {"messages": [SYSTEM, user("Responses.")]}
    assert (logged.request.settings, logged.output.text) == ({"temperature": 0, "max_tokens": 20}, "billing")


def test_openinference_without_the_raw_request_and_with_nested_attributes():
    spans = [dict(row.fields) for row in read_records(SAMPLES / "openinference.jsonl", None)]
    for span in (spans[0], spans[3], spans[6]):
        kept = {name: value for name, value in span["attributes"].items() if not name.endswith(".value")}
        assert read(span | {"attributes": kept}).request.stored_input() == read(span).request.stored_input()
    turns = {"input_messages": [{"message": user("Hi")}], "output_messages": [{"message": {"content": "Ho"}}]}
    nested = read({"attributes": {"openinference": {"span": {"kind": "LLM"}}, "llm": turns | {"cost": {"total": 2}}}})
    assert (nested.request.lone_text, nested.output.text, nested.output.cost) == ("Hi", "Ho", 2)


def test_older_genai_attributes_in_the_order_of_their_numbers():
    turns = {f"gen_ai.prompt.{number}.content": str(number) for number in sorted(range(12), key=str)}
    answer = {"gen_ai.completion.0.content": "a", "gen_ai.completion.0.finish_reason": "length"}
    usage = {"gen_ai.request.model": "m", "gen_ai.usage.prompt_tokens": "7"}
    logged = read({"attributes": turns | answer | usage, "start_time": "2026-11-01T00:00:00Z"})
    assert [message.text for message in logged.request.messages] == [*map(str, range(12))]
    assert (logged.output.finish_reason, logged.output.input_tokens, logged.time) == ("length", 7, START)


SPEND = {
    "request_id": "r",
    "call_type": "acompletion",
    "spend": 0.5,
    "cache_hit": "False",
    "model": "m",
    "startTime": "2026-11-01 00:00:00",
    "messages": "{}",
    "proxy_server_request": json.dumps({"messages": [user("Hi")], "top_p": 0.5, "api_key": "secret"}),
    "response": json.dumps(call(1)["response"]),
}


def test_a_spend_log_keeps_no_key(tmp_path):
    [line] = exported(sf.import_(write_lines(tmp_path / "in.jsonl", [SPEND]), tmp_path / "r"))
    assert (line["messages"], line["settings"], line["outputs"]["m"]["cost"]) == ([user("Hi")], {"top_p": 0.5}, 0.5)
    assert (line["time"], "secret" in str(line)) == ("2026-11-01T00:00:00+00:00", False)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"cache_hit": "True"}, "1 call that a cache answered"),
        ({"metadata": {"status": "failure"}}, "1 call that failed"),
        ({"proxy_server_request": "{}", "response": "{}"}, "store_prompts_in_spend_logs"),
        ({"messages": [user("redacted-by-litellm")]}, "turn_off_message_logging"),
        ({"messages": [user("a... (litellm_truncated skipped 9 chars) ...b")]}, "LiteLLM cut short"),
        ({"proxy_server_request": {"input": "And?", "previous_response_id": "r"}}, "only the provider holds"),
    ],
)
def test_a_log_without_a_usable_call_says_why(tmp_path, change, reason):
    result = cli("import", write_lines(tmp_path / "in.jsonl", [SPEND | change]), "-o", tmp_path / "r")
    assert (result.status, reason in result.err, (tmp_path / "r").exists()) == (2, True, False)


def test_a_langfuse_blob_export_in_parquet(tmp_path):
    row = {"id": "o", "trace_id": "t", "type": "GENERATION", "start_time": "2026-11-01 00:00:00.000000"}
    row |= {"provided_model_name": "m", "input": "Hi", "output": '{"a": 1}', "total_cost": 0.25}
    usage = pa.array([[("input", 5), ("cache_read_input_tokens", 4), ("output", 1)]], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.Table.from_pylist([row]).append_column("usage_details", usage), tmp_path / "in.parquet")
    [logged] = calls_in(tmp_path / "in.parquet")
    assert (logged.request.lone_text, logged.output.text, logged.model, logged.time) == ("Hi", '{"a": 1}', "m", START)
    assert (logged.output.input_tokens, logged.output.cost) == (9, 0.25)


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [user("Hi"), {"role": "assistant", "content": "Ho", "weight": 1}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]},
        {"prompt": "Hi", "completion": "Ho"},
        {"input": {"messages": [user("Hi")]}, "preferred_output": [{"role": "assistant", "content": "Ho"}]},
    ],
)
def test_the_last_turn_of_a_fine_tuning_line_is_its_answer(fields):
    assert (read(fields).request.lone_text, read(fields).output.text) == ("Hi", "Ho")


@pytest.mark.parametrize(
    ("logged", "text", "finish_reason"),
    [
        ({"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, {"text": "a"}]}, "a", None),
        (
            {"id": "m", "type": "message", "role": "assistant", "content": "a", "stop_reason": "max_tokens"},
            "a",
            "length",
        ),
        ({"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "a"}]}, "a", None),
        ({"object": "response", "output": [], "incomplete_details": {"reason": "max_output_tokens"}}, "", "length"),
        ({"choices": ["a", "b"], "role": "admin"}, '{"choices": ["a", "b"], "role": "admin"}', None),
        ('{"type":"message"}', '{"type":"message"}', None),
        (7, "7", None),
    ],
)
def test_replies_of_other_providers_and_answers_that_only_look_like_one(logged, text, finish_reason):
    assert (answer_in(logged, None).text, answer_in(logged, None).finish_reason) == (text, finish_reason)


def test_a_request_in_anthropics_shape():
    use = {"type": "tool_use", "id": "call_1", "name": "route", "input": {"team": "billing"}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "done"}
    messages = [user("Hi"), {"role": "assistant", "content": [use]}, user([result])]
    tools = [{"name": "route", "input_schema": {"type": "object"}}]
    request = request_of({"system": [{"type": "text", "text": "S"}], "messages": messages, "tools": tools})
    assert [(message.role, message.text) for message in request.messages] == [
        ("system", "S"),
        ("user", "Hi"),
        ("assistant", ""),
        ("tool", "done"),
    ]
    assert (request.messages[2].tool_calls[0].stored(), request.tools[0].parameters) == (ROUTE, {"type": "object"})


def as_csv(path, rows):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(
            {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()} for row in rows
        )


SAVED = {
    "list.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "list.jsonl": lambda path, rows: path.write_text(json.dumps(rows)),
    "lines.json": write_lines,
    "page.json": lambda path, rows: path.write_text(json.dumps({"data": rows, "meta": {"page": 1}}, indent=1)),
    "printed.log": lambda path, rows: path.write_text("\n".join(json.dumps(row, indent=4) for row in rows)),
    "lines.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    "table.csv": as_csv,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, name):
    rows = [call(number, f'[é "{number}"],\n') for number in range(5)]
    SAVED[name](tmp_path / name, rows)
    assert calls_in(tmp_path / name) == [*map(read, rows)]


def test_a_folder_of_files_that_overlap_counts_each_call_once_and_each_repeat_of_an_input(tmp_path):
    (tmp_path / "logs" / "day").mkdir(parents=True)
    write_lines(tmp_path / "logs" / "a.jsonl", [call(1), call(2, answer="shipping")])
    write_lines(tmp_path / "logs" / "day" / "b.json", [call(2, answer="shipping"), call(3, id="chatcmpl-1")])
    result = cli("import", tmp_path / "logs", "-o", tmp_path / "r")
    assert (result.status, "Skipped 1 call that the files hold twice" in result.err) == (0, True)
    lines = exported(sf.Recording(tmp_path / "r"))
    assert [line["outputs"]["gpt-4o"]["text"] for line in lines] == ["billing", "shipping", "billing"]
    assert len({line["id"] for line in lines}) == 3


def test_broken_records_are_named_and_left_out(tmp_path):
    log = write_lines(tmp_path / "in.jsonl", [call(1), call(2) | {"messages": [1]}, {"level": "info"}])
    log.write_text(f"a cut line}}\n{log.read_text()}")
    result = cli("import", log, "-o", tmp_path / "r")
    assert (result.status, len(sf.Recording(tmp_path / "r"))) == (2, 1)
    errors = [line["error"].partition(", ")[2][:36] for line in read_lines(tmp_path / "r" / "errors.jsonl")]
    assert errors == [
        "line 1: this is not valid JSON (Expe",
        "line 3: it is not in the shape of a ",
        "line 4: it is no call in a known for",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.json", '[\n{"messages": []},\n{"messages": oops}]', "not valid JSON at item 2"),
        ("in.jsonl.gz", "text", "not a whole gzip file"),
        ("in.csv", "text,label\na,b", "'text', 'label'. Name the answers' column with --answer"),
        ("in.jsonl", '{"text": "a", "label": "b"}', "name the answers' column with --answer"),
    ],
)
def test_a_file_that_is_no_log_gets_a_cure(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in cli("import", tmp_path / name, "-o", tmp_path / "r").err


def test_batch_files_of_the_responses_api_in_any_order_and_from_two_snapshots(tmp_path):
    def result(id, model, text):
        output = [{"type": "reasoning", "id": "r"}, {"type": "message", "content": [{"text": text}]}]
        body = {"object": "response", "model": model, "output": output, "created_at": START}
        return {"custom_id": id, "response": {"status_code": 200, "body": body}}

    body = {"instructions": "S", "input": "Hi", "max_output_tokens": 9}
    references = tmp_path / "references.jsonl"
    references.write_text('{"id": "a", "reference": 3.00}\n{"id": "b", "reference": "4"}')
    lines = [result("b", "m-2026-01-01", "5"), result("a", "m-2026-02-02", "3"), {"custom_id": "a", "body": body}]
    first, second = exported(sf.import_([references, write_lines(tmp_path / "in.jsonl", lines)], tmp_path / "r"))
    assert (first["messages"][1], first["settings"], first["references"]) == (user("Hi"), {"max_tokens": 9}, ["3.00"])
    assert (first["outputs"]["m"]["quality"], second["outputs"]["m"]["quality"], first["time"][:7]) == (1, 0, "2026-11")


def test_numbers_and_keywords_in_another_spelling():
    clean = call(1, model_parameters={"temperature": 0, "top_p": 0.5, "max_tokens": 5})
    settings = {"temperature": "0.0", "top_p": "0,5", "max_tokens": 5.0, "top_k": "n/a"}
    spelled = clean | {
        "status": " Success",
        "response_cost": f"${clean['response_cost']}",
        "model_parameters": settings,
    }
    assert repr(read(spelled)) == repr(read(clean))


def places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path, *(place for key, item in inner for place in places(item, (*path, key)))]


def changed(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = changed(value[path[0]], path[1:], new)
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("name", ["litellm", "langfuse", "openinference", "genai"])
def test_any_value_in_any_field_is_read_or_named_and_never_crashes(tmp_path, name):
    record = read_lines(SAMPLES / f"{name}.jsonl")[3]
    odd = [None, 7, 10**400, "x", '"\\ud800"', '[{"role": 1, "content": 2}]', [], [[]], {}, {"role": "user"}]
    lines = [changed(record, place, value) for place in places(record)[1:] for value in odd]
    recording = sf.import_(write_lines(tmp_path / "in.jsonl", [record, *lines]), tmp_path / "r", task="all")
    assert 0 < recording.errors < len(lines)
    assert len(exported(recording)) == len(recording)
