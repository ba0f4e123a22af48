"""The grammar and the reader, checked against each other with no model."""

import json

import llguidance
import pytest
from hypothesis import given
from hypothesis import strategies as st

from goalagent.goal.judge import VERDICT_SCHEMA
from goalagent.models.local_format import chat, grammar, read_reply, spoken
from goalagent.models.messages import AssistantMessage, Request, ToolCall, ToolResult, ToolSpec, UserMessage

BYTES = llguidance.LLTokenizer("byte")


def tool(name, definitions=None, **properties):
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    return ToolSpec(name, "", schema | {"$defs": definitions or {}})


TOOLS = (
    tool("write", text={"type": "string"}),
    tool("move", {"step": {"type": "integer", "maximum": 3}}, by={"$ref": "#/$defs/step"}),
    tool("tag", names={"type": "array", "uniqueItems": True}, code={"type": "string", "pattern": "(?=a)a"}),
)
REQUEST = Request([], tools=TOOLS)


def compiles(rule):
    return not llguidance.LLMatcher.validate_grammar(f"start: {rule}")


def allows(request, text):
    matcher = llguidance.LLMatcher(BYTES, grammar(request, 1024, BYTES.eos_token, compiles), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def calling(name, arguments):
    return f"<tool_call>{json.dumps([{'name': name, 'arguments': arguments}])}</tool_call>"


texts = st.text(st.characters(exclude_categories=["Cc", "Cs"])) | st.sampled_from(
    ["</tool_call>", "a <", "<tool_", "\n"]
)


@given(texts, st.lists(texts | st.just("<tool_call>"), max_size=3))
def test_a_turn_as_written_is_allowed_read_back_and_streamed(said, contents):
    message = AssistantMessage(said, tuple(ToolCall("write", {"text": content}) for content in contents))
    text = chat(Request([message]))[0]["content"]
    assert allows(REQUEST, text)
    read = read_reply(text, REQUEST)
    assert (read.text, [call.arguments["text"] for call in read.calls]) == (said, contents)
    assert all(said.startswith(spoken(text[:end], REQUEST, whole=False)) for end in range(len(text)))


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        (calling("move", {"by": 3}), True),
        (calling("tag", {"names": [1], "code": "a"}), True),
        (calling("move", {"by": 4}), False),
        (calling("move", {"text": "a"}), False),
        (calling("write", {}), False),
        (calling("erase", {}), False),
        ("<tool_call>[]</tool_call>", False),
        ("Now <tool_call> and prose", False),
        (calling("move", {"by": 3}) + " and prose", False),
    ],
)
def test_only_fitting_calls_are_allowed(text, allowed):
    assert allows(REQUEST, text) is allowed


def test_with_a_schema_and_tools_the_reply_is_json_or_a_call():
    request = Request([], tools=TOOLS, schema={"type": "array", "items": {"type": "string"}})
    answer = json.dumps(["<tool_call>" * 200] * 30)
    assert allows(request, answer)
    assert read_reply(answer, request) == AssistantMessage(answer)
    assert allows(request, calling("move", {"by": 1}))
    assert not allows(request, "prose")


def test_the_longest_verdict_fits_its_cap_at_one_character_a_token():
    request = Request([], schema=VERDICT_SCHEMA)

    def verdict(count, length):
        criterion = {"requirement": "a" * length, "about": "absence", "quote": "a" * length, "met": False}
        return json.dumps({"criteria": [criterion] * count, "reason": "a" * length, "outcome": "continue"})

    count = max(count for count in range(20) if allows(request, verdict(count, 1)))
    length = max(length for length in range(0, 1024, 5) if allows(request, verdict(count, length)))
    assert count > 1
    assert 900 < len(verdict(count, length)) < 1024


def test_a_model_that_repeats_itself_to_no_effect_must_answer():
    def turn(id, result):
        return [AssistantMessage(calls=(ToolCall("move", {"by": 1}, id),)), ToolResult(id, "move", result)]

    def may_call(*messages):
        request = Request([UserMessage("go"), *messages], tools=TOOLS)
        assert allows(request, "Done: 1 < 2.")
        return allows(request, "Next " + calling("move", {"by": 1}))

    assert not may_call(*turn("a", "at 1"), *turn("b", "at 1"))
    assert may_call(*turn("a", "at 1"))
    assert may_call(*turn("a", "at 1"), *turn("b", "at 2"))
    assert may_call(*turn("a", "at 1"), *turn("b", "at 1"), AssistantMessage("Done."), UserMessage("Not yet."))


def test_turns_alternate():
    results = [ToolResult("1", "a", "one"), ToolResult("2", "b", "two", is_error=True), UserMessage("three")]
    turns = chat(Request([UserMessage("go"), AssistantMessage("ok"), *results], "Be brief.", TOOLS))
    assert [turn["role"] for turn in turns] == ["system", "user", "assistant", "user"]
    assert all(part in turns[-1]["content"] for part in ("a returned:\none", "b failed:\ntwo", "three"))
