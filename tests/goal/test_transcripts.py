import copy
import json

import pydantic
import pytest

from goalagent.base.errors import InvalidValueError
from goalagent.goal.transcripts import evidence_from_messages
from tests.goal.judging import call, completes, met, shown

USER = {"role": "user", "content": "ship it"}
FUNCTION = {"name": "ci", "arguments": '{"job": 1}'}
CHAT = [
    USER,
    {"role": "assistant", "content": "surely green", "tool_calls": [{"id": "a", "function": FUNCTION}]},
    {"role": "tool", "tool_call_id": "a", "content": "2 failed"},
    {"role": "assistant", "content": "all tests pass", "tool_calls": None},
]
RESPONSES = [
    {"role": "user", "content": [{"type": "input_text", "text": "ship it"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "surely green"}]},
    {"type": "function_call", "id": "fc", "call_id": "a", **FUNCTION},
    {"type": "function_call_output", "call_id": "a", "output": "2 failed"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "all tests pass"}]},
]
ANTHROPIC = [
    USER,
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "surely green"},
            {"type": "text", "text": "surely green"},
            {"type": "tool_use", "id": "a", "name": "ci", "input": {"job": 1}},
        ],
    },
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "2 failed"}]}],
    },
    {"role": "assistant", "content": [{"type": "text", "text": "all tests pass"}]},
]
FORMATS = pytest.mark.parametrize("messages", [CHAT, RESPONSES, ANTHROPIC], ids=["chat", "responses", "anthropic"])


class SdkObject(pydantic.BaseModel, extra="allow"):
    pass


@FORMATS
def test_each_format_gives_the_same_evidence(messages):
    expected = {"task": "ship it", "observations": [call("ci", "2 failed", job=1)], "answer": "all tests pass"}
    assert evidence_from_messages(messages) == expected
    assert evidence_from_messages(SdkObject(**message) for message in messages) == expected


@FORMATS
@pytest.mark.parametrize(
    "wrap",
    [
        lambda messages: messages,
        lambda messages: ["junk", *messages],
        lambda messages: {"messages": messages, "final_output": "all tests pass"},
        lambda messages: {"observations": messages},
        lambda messages: json.dumps(messages, indent=1),
        lambda messages: {"log": "\n".join(map(json.dumps, messages))},
        lambda messages: {"messages": messages, "result": {"outputs": ["all tests pass\n"]}},
        lambda messages: {"system": "surely green", "tools": [{"description": "ship it"}], "messages": messages},
        lambda messages: {"main": messages, "helper": [{"role": "user", "content": "surely green"}]},
        lambda messages: [
            *({"type": "line", "message": each} for each in messages[:-1]),
            {"type": "user", "isCompactSummary": True, "message": {"role": "user", "content": "surely green"}},
            {"type": "line", "message": messages[-1]},
            {"type": "summary", "summary": "surely green"},
        ],
        lambda messages: {"observations": [call("t", "fine")], "runs": [{"log": messages}], "id": 7},
    ],
)
def test_the_agents_words_in_raw_messages_are_never_proof(messages, wrap):
    evidence = wrap(messages)
    untouched = copy.deepcopy(evidence)
    assert completes(evidence, met("2 failed"))
    assert "result: FAILED" not in shown(evidence)
    assert not any(completes(evidence, met(words)) for words in ("all tests pass", "surely green", "ship it"))
    assert evidence == untouched


@pytest.mark.parametrize(
    "evidence",
    [
        CHAT[-1],
        {"choices": [{"index": 0, "message": CHAT[-1], "finish_reason": "stop"}]},
        {"model": "m", "temperature": 0, "messages": [USER, CHAT[-1]]},
        {
            "request": {"model": "m", "input": "go"},
            "response": {"object": "response", "status": "completed", "output": RESPONSES[-1:]},
        },
        {"request": {"messages": [USER, {"role": "assistant", "content": "a draft"}, USER]}, "response": CHAT[-1]},
        [{"role": "model", "parts": [{"text": "all tests pass"}]}],
        {"role": "assistant", "text": "all tests pass"},
    ],
)
def test_a_lone_reply_is_an_answer(evidence):
    assert not completes(evidence, met("all tests pass"))
    assert completes(evidence, met("all tests pass", "answer"))


@pytest.mark.parametrize(
    "evidence",
    [
        [*CHAT, {"lint": "9 errors"}],
        {"output": {"messages": CHAT, "lint": "9 errors"}},
        {"messages": CHAT, "response": {"lint": "9 errors"}},
        {"input": "lint", "output": "9 errors"},
        '{"role": "admin", "lint": "9 errors"}',
        '{"role": 9 errors',
    ],
)
def test_data_beside_messages_or_resembling_them_is_kept(evidence):
    assert completes(evidence, met("9 errors"))


def test_a_malformed_call_has_failed():
    (observation,) = evidence_from_messages([{"role": "assistant", "tool_calls": [{"function": [None]}]}])[
        "observations"
    ]
    assert observation["is_error"]


def test_records_that_merely_have_a_role_are_data():
    assert completes([{"role": "user", "name": "Annika"}], met("Annika"))


def test_a_later_user_message_is_observed_with_what_it_answers():
    evidence = evidence_from_messages([{"role": "system", "content": "be kind"}, *CHAT, USER | {"content": "yes"}])
    assert evidence["instructions"] == "be kind"
    last = evidence["observations"][-1]
    assert (last["tool"], last["result"], last["claim"]) == ("user_message", "yes", "all tests pass")


def test_results_find_their_calls_and_a_call_without_one_has_failed():
    calls = [{"id": identity, "function": {"name": name, "arguments": "{"}} for identity, name in ("0a", "0b", "1c")]
    results = [{"role": "tool", "tool_call_id": "0", "content": text} for text in ("one", "two")]
    evidence = evidence_from_messages([{"role": "assistant", "content": "soon", "tool_calls": calls}, *results])
    expected = [call("a", "one", input="{"), call("b", "two", input="{"), call("c", "", is_error=True, input="{")]
    assert evidence == {"observations": expected, "answer": ""}


def test_tools_that_the_provider_ran_are_observed():
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "web_search_tool_result_error"}},
    ]
    mcp = {"type": "mcp_call", "id": "m", "name": "get", "arguments": "{}", "output": "found", "error": None}
    first, second = evidence_from_messages([{"role": "assistant", "content": blocks}, mcp])["observations"]
    assert (first["tool"], first["is_error"], second) == ("web_search", True, call("get", "found"))


def test_text_is_not_a_list_of_messages():
    with pytest.raises(InvalidValueError, match="list"):
        evidence_from_messages("hello")
