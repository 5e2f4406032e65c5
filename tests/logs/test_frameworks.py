"""The shapes in which frameworks log their calls."""

import json

import pytest

import smallfirst as sf
from smallfirst.recording.replay import load_replay
from tests.support.helpers import SHARED, cli, needs_shared_data, write_lines
from tests.support.logs import call, exported

SYSTEM = {"role": "system", "content": "Name the team."}
USER = {"role": "user", "content": "My card was charged twice"}
CHAT = [SYSTEM, USER]
SCHEMA = {"type": "object", "properties": {"team": {"type": "string"}}}
FUNCTION = {"name": "route", "arguments": '{"team": "billing"}'}
CALL = {"id": "c", "type": "function", "function": FUNCTION}
TOOLS = [{"type": "function", "function": {"name": "route", "parameters": SCHEMA}}]
FORCED = {"type": "function", "function": {"name": "route"}}
CALLED = [
    *CHAT,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "done", "tool_call_id": "c"},
]
OPENLIT = {"is_stream": False, "max_tokens": -1, "seed": ""}


def observation(number=0, **fields):
    known = {"id": f"o{number}", "traceId": "t", "type": "GENERATION", "startTime": f"2026-12-01T10:00:{number:02}Z"}
    logged = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
    return known | {"model": "m", "input": CHAT, "output": "billing"} | logged


def imported(tmp_path, *records, flags=()):
    result = cli("import", write_lines(tmp_path / "in.jsonl", records), "-o", tmp_path / "r", "--task", "all", *flags)
    assert result.status == 0, result.err
    return exported(sf.Recording(tmp_path / "r")), result.err


@needs_shared_data
@pytest.mark.parametrize(
    ("name", "asked", "answer"),
    [
        ("langfuse-gemini", {"messages": [USER]}, {"text": "billing", "input_tokens": 20, "finish_reason": "stop"}),
        ("langfuse-choice", {"messages": CHAT}, {"text": "billing"}),
        ("langfuse-vercel", {"messages": [USER]}, {"text": "billing"}),
        ("langfuse-langchain-tools", {}, {"tool_calls": [CALL | {"function": {"name": "route", "arguments": "{}"}}]}),
        ("langfuse-empty-stop", {"messages": CHAT, "settings": None}, {"text": "billing"}),
        (
            "litellm-messages-schema",
            {
                "settings": {"max_tokens": 50, "tool_choice": FORCED},
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "answer", "schema": {"type": "object"}},
                },
            },
            {"text": "billing"},
        ),
    ],
)
def test_logs_that_were_misread(tmp_path, name, asked, answer):
    assert cli("import", SHARED.parent / "faults" / "logs" / f"{name}.jsonl", "-o", tmp_path / "r").status == 0
    first, _ = exported(sf.Recording(tmp_path / "r"))
    [output] = first["outputs"].values()
    assert ({key: first.get(key) or None for key in asked}, {key: output.get(key) for key in answer}) == (asked, answer)


def serialised(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", kind], "kwargs": fields}


def flat(prefix, messages):
    return {f"{prefix}.{at}.message.{key}": value for at, one in enumerate(messages) for key, value in one.items()}


GEMINI_TOOLS = [
    {
        "functionDeclarations": [
            {"name": "route", "parameters": {"type": "OBJECT", "properties": {"team": {"type": "STRING"}}}}
        ]
    }
]
REQUESTS = {
    "gemini": (
        {
            "input": {
                "systemInstruction": {"parts": [{"text": SYSTEM["content"]}]},
                "contents": [
                    {"parts": [{"text": USER["content"]}]},
                    {
                        "role": "model",
                        "parts": [{"functionCall": {"id": "c", "name": "route", "args": {"team": "billing"}}}],
                    },
                    {
                        "role": "user",
                        "parts": [{"function_response": {"id": "c", "name": "route", "response": "done"}}],
                    },
                ],
                "tools": GEMINI_TOOLS,
                "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["route"]}},
                "generationConfig": {"maxOutputTokens": 9, "stopSequences": ["."]},
            }
        },
        {"messages": CALLED, "tools": TOOLS, "settings": {"max_tokens": 9, "stop": ["."], "tool_choice": FORCED}},
    ),
    "gemini with a schema": (
        {
            "input": {
                "contents": [USER["content"]],
                "config": {
                    "system_instruction": SYSTEM["content"],
                    "response_mime_type": "application/json",
                    "response_schema": SCHEMA,
                },
            }
        },
        {
            "messages": CHAT,
            "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
        },
    ),
    "vercel": (
        {
            "input": [
                *CHAT,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "tool-call", "toolCallId": "c", "toolName": "route", "input": {"team": "billing"}}
                    ],
                },
                {
                    "role": "tool",
                    "content": [
                        {"type": "tool-result", "toolCallId": "c", "output": {"type": "text", "value": "done"}}
                    ],
                },
            ],
            "modelParameters": {
                "maxTokens": "9",
                "toolChoice": '{"type":"tool","toolName":"route"}',
                "system": "openai.chat",
            },
            "metadata": {
                "attributes": {"ai.prompt.tools": json.dumps([json.dumps({"name": "route", "inputSchema": SCHEMA})])}
            },
        },
        {"messages": CALLED, "tools": TOOLS, "settings": {"max_tokens": 9, "tool_choice": FORCED}},
    ),
    "langchain": (
        {
            "input": [
                serialised("SystemMessage", content=SYSTEM["content"]),
                {"type": "human", "content": USER["content"]},
                {"type": "ai", "content": None, "tool_calls": [], "additional_kwargs": {"tool_calls": [CALL]}},
                {"type": "tool", "content": "done", "tool_call_id": "c", "id": "other"},
            ]
        },
        {"messages": CALLED},
    ),
    "koog": (
        {"input": [*CHAT, {"role": "tool", "content": json.dumps([CALL])}, CALLED[-1]]},
        {"messages": CALLED},
    ),
    "opentelemetry": (
        {
            "input": [{"role": "user", "parts": [{"type": "text", "content": USER["content"]}]}],
            "metadata": {
                "attributes": {
                    "gen_ai.system_instructions": json.dumps([{"type": "text", "content": SYSTEM["content"]}]),
                    "gen_ai.tool.definitions": json.dumps(TOOLS),
                }
            },
        },
        {"messages": CHAT, "tools": TOOLS},
    ),
    "printed messages": (
        {
            "input": {"messages": ["role='user' content='My card'"]},
            "metadata": {"attributes": flat("llm.input_messages", CHAT)},
        },
        {"messages": CHAT},
    ),
    "llamaindex": (
        {"input": {"args": ["Hi"]}, "metadata": {"attributes": {"llm.prompts": '["Hi"]'}}},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ),
    "openlit": (
        {
            "input": f"system: {SYSTEM['content']}\nuser: {USER['content']}",
            "modelParameters": OPENLIT | {"stop_sequences": '{"arrayValue":{"values":[{"stringValue":"."}]}}'},
        },
        {"messages": CHAT, "settings": {"stop": ["."]}},
    ),
    "instructions": ({"modelParameters": {"instructions": SYSTEM["content"]}}, {"messages": CHAT}),
    "a system prompt among the settings": (
        {"input": [USER], "modelParameters": {"system": SYSTEM["content"]}},
        {"messages": CHAT},
    ),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_frameworks_request(tmp_path, name):
    fields, expected = REQUESTS[name]
    [line], _ = imported(tmp_path, observation(**fields))
    assert {key: line[key] for key in expected} == expected


SAID = {"role": "assistant", "content": "billing"}
PARTS = {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "billing"}]}
TEXT, CUT, CALLS = {"text": "billing"}, {"text": "billing", "finish_reason": "length"}, {"tool_calls": [CALL]}
REPLIES = [
    ({"sdk_http_response": {"headers": {}}, "candidates": [{"content": PARTS, "finish_reason": 2}]}, CUT),
    (
        {
            "content": PARTS,
            "usage_metadata": {"prompt_token_count": 5, "candidates_token_count": 1, "total_token_count": 9},
        },
        TEXT | {"output_tokens": 4},
    ),
    ({"content": {"parts": [{"function_call": {"id": "c", "name": "route", "args": {"team": "billing"}}}]}}, CALLS),
    ([{"toolCallId": "c", "toolName": "route", "input": FUNCTION["arguments"]}], CALLS),
    ([{"role": "tool", "content": json.dumps([CALL])}], CALLS),
    ([{"type": "text", "text": "billing"}], TEXT),
    (
        [
            {
                "role": "assistant",
                "parts": [{"type": "Some.TextReasoningContent", "content": {}}, {"type": "text", "content": "billing"}],
            }
        ],
        TEXT,
    ),
    ({"output": {"message": {"role": "assistant", "content": [{"text": "billing"}]}}, "stopReason": "max_tokens"}, CUT),
    ({"message": SAID, "done_reason": "length"}, CUT),
    ({"type": "ai", "content": "billing", "response_metadata": {"finish_reason": "length"}}, CUT),
    ({"generations": [[{"text": "billing", "message": serialised("AIMessage", content="billing")}]]}, TEXT),
    ({"role": "assistant", "content": {"team": "billing"}}, {"text": '{"team": "billing"}'}),
]
ANSWERS = [{"message": "Hi", "usage": "oral"}, {"candidates": ["Ann"]}, {"role": "admin", "content": "all"}, ["a"], []]


@pytest.mark.parametrize(("logged", "expected"), [*REPLIES, *((one, {"text": json.dumps(one)}) for one in ANSWERS)])
def test_a_frameworks_reply(tmp_path, logged, expected):
    [line], _ = imported(tmp_path, observation(output=logged))
    assert {key: line["outputs"]["m"].get(key) for key in expected} == expected


def test_an_answer_that_its_schema_asks_for_is_no_envelope(tmp_path):
    schema = {"name": "a", "schema": {"type": "object", "properties": {"stop_reason": {}}}}
    asked = {"response_format": {"type": "json_schema", "json_schema": schema}}
    [line], _ = imported(tmp_path, observation(output={"stop_reason": "speeding"}, metadata=asked))
    assert line["outputs"]["m"]["text"] == '{"stop_reason": "speeding"}'


def test_unknown_shapes_are_skipped_and_counted(tmp_path):
    outputs = [
        {"reply": "billing", "meta": {"usage": {"input_tokens": 3}}},
        {"result": [SAID]},
        [CALLED[-2], CALLED[-1], SAID],
        {"role": "assistant", "content": [{"type": "hologram"}]},
        {"candidates": [], "usage_metadata": {}},
        "ChatCompletion(id='c', choices=[])",
        "content='billing' additional_kwargs={}",
    ]
    inputs = [{"content": "role"}, {"args": ["Hi"], "kwargs": {}}, [{"role": "user", "parts": [{"video": "v"}]}]]
    others = [
        {"input": CALLED[-1:]},
        {"input": "user: Hi", "output": "None", "modelParameters": OPENLIT, "usageDetails": {"output": 20}},
        {"name": "ai.generateText"},
        {"output": {"candidates": [{"content": {"parts": [{"text": None}]}}]}},
        {},
    ]
    every = [*({"output": one} for one in outputs), *({"input": one} for one in inputs), *others]
    records = [observation(number, **fields) for number, fields in enumerate(every)]
    [line], said = imported(tmp_path, *records, call(1) | {"response": {"reply": "billing"}})
    assert line["outputs"]["m"]["text"] == "billing"
    for counted in (
        "8 calls whose output",
        "3 calls whose input",
        "1 call whose earlier",
        "1 call whose text",
        "1 call that a fr",
        "1 call with no answer",
    ):
        assert counted in said


@pytest.mark.parametrize("order", [1, -1])
def test_a_call_that_two_layers_logged_counts_once_and_its_siblings_count(tmp_path, order):
    around = {0: "step", 1: "o0", 2: "step"}
    records = [observation(number, parentObservationId=parent) for number, parent in around.items()]
    lines, said = imported(tmp_path, *records[::order])
    assert (len(lines), "1 call that a framework logged again" in said) == (2, True)


def test_a_session_is_a_group(tmp_path):
    span = {"openinference.span.kind": "LLM", "llm.model_name": "m", "output.value": "billing", "session.id": "d"}
    records = [
        {"trace": {"id": "t", "sessionId": "a"}, "observations": [observation(0), observation(1)]},
        observation(2, session_id="b"),
        observation(3, metadata={"attributes": {"gen_ai.conversation.id": "c"}}),
        {"spanId": "s", "attributes": span | flat("llm.input_messages", CHAT)},
        call(1, model="m", session_id="e"),
        observation(4),
    ]
    lines, said = imported(tmp_path, *records)
    assert [line.get("group") for line in lines] == ["a", "a", "b", "c", "d", "e", None]
    assert "6 calls belong to 5 sessions" in said


def test_sessions_that_a_log_made_up_for_each_call_leave_a_conversation_whole(tmp_path):
    turns = [CHAT, [*CHAT, SAID, USER], [SYSTEM, {"role": "user", "content": "Hi"}]]
    imported(tmp_path, *(call(at, session_id=f"s{at}") | {"messages": turn} for at, turn in enumerate(turns)))
    first, second, third = load_replay(tmp_path / "r").clusters
    assert first == second != third
