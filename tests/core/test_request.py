"""Nothing of an input is lost in its neutral form, and it keeps the hash that format 1 gave it."""

import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smallfirst.core.example import Example
from smallfirst.core.messages import ContentPart, Message, ResponseFormat, Tool, ToolCall
from smallfirst.core.request import Request, read_input
from smallfirst.recording.parquet_parts import examples_of, examples_table

texts = st.sampled_from(["", "a", "é\n"])
anything = st.sampled_from([None, 0, "", "x", [], {}, ["x"], [{}], [{"text": "t"}], {"name": "n"}])


def objects(**fields):
    return st.fixed_dictionaries(
        {}, optional={name: kind | anything for name, kind in fields.items()} | {"more": anything}
    )


functions = objects(name=texts, arguments=texts, description=texts, parameters=anything)
calls = objects(id=texts, type=st.just("function"), function=functions) | st.just(
    {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
)
parts = objects(type=st.sampled_from(["text", "image_url"]), text=texts)
turns = objects(content=texts | st.lists(parts, max_size=2), tool_calls=st.lists(calls, max_size=2), tool_call_id=texts)
inputs = st.fixed_dictionaries(
    {"messages": st.lists(st.builds(dict, turns, role=st.sampled_from(["user", "tool"])), min_size=1, max_size=2)},
    optional={
        "tools": st.lists(objects(type=st.just("function"), function=functions) | anything, max_size=2),
        "response_format": objects(
            type=st.sampled_from(["json_object", "json_schema", "text"]),
            json_schema=objects(name=texts, schema=anything),
        ),
    },
)


def format_1_hash(stored):
    [first, *others] = stored["messages"]
    lone = not others and first.keys() == {"role", "content"} and first["role"] == "user"
    if lone and isinstance(first["content"], str) and first["content"]:
        stored = {name: value for name, value in stored.items() if name != "messages"} | {"prompt": first["content"]}
    return hashlib.sha256(json.dumps([stored], sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]


@pytest.mark.slow
@settings(max_examples=400, derandomize=True, deadline=None)
@given(inputs)
def test_any_input_comes_back_whole_under_its_old_hash(stored):
    request = Request(**read_input(json.loads(json.dumps(stored))))
    assert request.stored_input() == stored
    assert request.input_hash == format_1_hash(stored)
    example = Example.of(request, id="1", time=1.5, random=False)
    assert list(examples_of(examples_table([example]))) == [example]


def test_a_request_that_is_built_by_hand_has_the_exchange_formats_shape():
    request = Request(
        messages=(Message("user", (ContentPart("Hi"),)), Message("assistant", tool_calls=(ToolCall("f", "{}", "c"),))),
        tools=(Tool("f", "Does f.", {"type": "object"}),),
        response_format=ResponseFormat("schema", {"type": "object"}),
    )
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert request.stored_input() == {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "tool_calls": [call]},
        ],
        "tools": [
            {"type": "function", "function": {"name": "f", "description": "Does f.", "parameters": {"type": "object"}}}
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object"}}},
    }


def test_settings_change_the_key_and_not_the_inputs_hash():
    plain = Request("a")
    limited = Request("a", settings={"max_tokens": 1})
    assert plain.key == plain.input_hash == limited.input_hash != limited.key
