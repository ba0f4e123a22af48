"""Replies that the recordings lack."""

import json
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from goalagent.base.usage import Usage
from goalagent.base.values import copy_payload
from goalagent.models.batch import parse_batch_line
from goalagent.models.messages import Reply, Request, Stop, ToolResult
from goalagent.models.model import Fault, ModelError, Price
from tests.models.provider import (
    HELLO,
    Answer,
    calls,
    chat_usage,
    chunk,
    message,
    output_text,
    response,
    says,
    stream,
)

pytestmark = pytest.mark.anyio


async def reply_to(provider, api, answer, request=HELLO, **options):
    provider.answer(answer)
    return await provider.model(api, **options).generate(request)


async def test_text_is_heard_as_it_arrives_and_priced(provider, api):
    heard = []
    answer = says(api, "one\u2028", "twö", chunk_bytes=1)
    reply = await reply_to(provider, api, answer, replace(HELLO, on_text=heard.append), price=Price(1e5, 2e5))
    assert heard == ["one\u2028", "twö"]
    assert (reply.message.text, reply.usage) == ("one\u2028twö", Usage(10, 5, cost=2.0))


async def test_a_listener_that_fails_is_not_blamed_on_the_model(provider, api):
    with pytest.raises(KeyError):
        await reply_to(provider, api, says(api, "hi"), replace(HELLO, on_text={}.__getitem__))


async def test_surrogates_are_joined_or_replaced(provider, api):
    reply = await reply_to(provider, api, says(api, "\ud83d", "\ude00", " \udc00"))
    assert reply.message.text == "😀 \ufffd"


async def test_a_reply_cut_off_inside_a_call_is_paid_for_and_has_no_calls(provider, api):
    reply = await reply_to(provider, api, calls(api, ("a", "f", "{}"), ("b", "f", '{"path": "/tm'), cut=True))
    assert (reply.stop, reply.message.calls, reply.usage.tokens) == (Stop.LENGTH, (), 15)


async def test_call_ids_are_unique_and_not_empty(provider, api):
    made = [(id, "f", json.dumps({"n": n})) for n, id in enumerate(["same", "same", "", None])]
    found = (await reply_to(provider, api, calls(api, *made))).message.calls
    assert [call.arguments["n"] for call in found] == [0, 1, 2, 3]
    assert len({call.id for call in found if call.id}) == 4


async def test_arguments_that_cannot_be_stored_stay_text(provider, api):
    bad = ['{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', "[1]", '{"a"', '{"a":' * 500 + "1" + "}" * 500]
    bad.append('{"a": %s}' % ("9" * 5000))
    reply = await reply_to(provider, api, calls(api, *((f"c{n}", "f", text) for n, text in enumerate(bad))))
    assert [call.arguments for call in reply.message.calls] == bad


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(st.characters(), max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(JSON, JSON, JSON, st.sampled_from(["thinking", "text", "tool_use"]))
def test_any_reply_is_storable_or_a_model_error(first, second, third, kind):
    block = {"type": kind, "text": first, "id": first, "name": second, "input": third}
    item = {"type": "function_call", "id": first, "call_id": first, "name": second, "arguments": third}
    chat = {"content": first, "reasoning_content": second, "tool_calls": [{"id": first, "function": item}]}
    for line in (
        {"result": {"type": "succeeded", "message": message(block, {"type": "tool_use", "name": "f", "input": third})}},
        {"result": {"type": "succeeded", "message": message(stop=first, usage=second, stop_details=third)}},
        {"result": {"type": "errored", "error": first}},
        {"response": {"body": response({"type": "reasoning", "encrypted_content": first}, item)}},
        {"response": {"body": {"choices": [{"message": chat}], "usage": {"prompt_tokens": third}}}},
        {"response": {"body": first, "status_code": 400}},
        {"response": {"body": first}},
    ):
        _, outcome = parse_batch_line({"custom_id": "a", **line})
        stored = msgspec.to_builtins(outcome) if isinstance(outcome, Reply) else str(outcome)
        assert copy_payload(stored, "reply") == json.loads(msgspec.json.encode(stored))


@pytest.mark.parametrize("usage", [None, {}, {"prompt_tokens": 0, "completion_tokens": 0}, {"prompt_tokens": "9"}])
async def test_missing_usage_is_unknown_not_zero(provider, usage):
    answer = stream(chunk("stop", content="hi"), {"choices": [], "usage": usage}, "[DONE]")
    assert (await reply_to(provider, "openai-chat", answer)).usage is None


def piece(arguments, name=None, **more):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **more}])


@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([piece('{"n":1}', "f", id="a"), piece('{"n":', "f", id="b"), piece("2}")], id="no index"),
        pytest.param([piece('{"n":1}', "f", id="a", index=0), piece('{"n":2}', "f", id="b", index=0)], id="one index"),
        pytest.param([piece('{"n":1}', "f", id="a", index=0), piece('{"n":2}', "f", id="a", index=1)], id="one id"),
        pytest.param([piece('{"n":1}', "f", id=""), piece('{"n":2}', "f", id="")], id="no id or index"),
        pytest.param([piece({"n": 1}, "f", id="a"), piece({"n": 2}, "f", id="b")], id="parsed arguments"),
        pytest.param(
            [
                piece('{"n":', "f", id="a", index=0),
                piece('{"n":', "f", id="b", index=1),
                piece("1}", "f", id="a", index=0),
                piece("2}", index=1),
            ],
            id="interleaved, with the name repeated",
        ),
    ],
)
async def test_streamed_calls_are_told_apart(provider, pieces):
    reply = await reply_to(provider, "openai-chat", stream(*pieces, "[DONE]"))
    assert [(call.name, call.arguments) for call in reply.message.calls] == [("f", {"n": 1}), ("f", {"n": 2})]
    assert reply.stop is Stop.TOOL_CALLS


async def test_a_later_stop_does_not_hide_a_cut(provider):
    answer = stream(piece("{}", "f", id="a"), chunk("length"), chunk("stop"), chat_usage(), "[DONE]")
    assert (await reply_to(provider, "openai-chat", answer)).stop is Stop.LENGTH


async def test_events_may_end_in_crlf_and_span_lines(provider):
    body = ': hi\r\n\r\ndata:{"choices":\r\ndata: [{"delta": {"content": "x"}, "finish_reason": "stop"}]}\r\n'
    answer = Answer(body, content_type="text/event-stream; charset=utf-8", chunk_bytes=1)
    assert (await reply_to(provider, "openai-chat", answer)).message.text == "x"


async def test_streamed_reasoning_details_go_back_whole(provider):
    details = [{"text": "a"}, {"text": "b"}, {"signature": "s"}]
    events = [chunk(reasoning_details=[{"type": "reasoning.text", "index": 0} | detail]) for detail in details]
    said = (await reply_to(provider, "openai-chat", stream(*events, piece("{}", "f", id="a"), "[DONE]"))).message
    await provider.model("openai-chat").generate(Request([*HELLO.messages, said, ToolResult("a", "f", "ok")]))
    whole = {"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}
    assert provider.sent["messages"][1]["reasoning_details"] == [whole]


async def test_anthropic_refusal_says_why_and_runs_nothing(provider):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    answer = message(call, stop="refusal", stop_details={"category": "cyber", "explanation": "Not this."})
    reply = await reply_to(provider, "anthropic-messages", answer)
    assert (reply.stop, reply.detail, reply.message.calls) == (Stop.REFUSAL, "cyber: Not this.", ())


async def test_redacted_and_empty_thinking_keep_their_places(provider):
    content = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "first"},
        {"type": "thinking", "thinking": "", "signature": "s"},
        {"type": "text", "text": "second"},
        {"type": "tool_use", "id": "a", "name": "f", "input": {"z": 1, "a": 2}},
    ]
    said = (await reply_to(provider, "anthropic-messages", message(*content, stop="tool_use"))).message
    await provider.model("anthropic-messages").generate(Request([*HELLO.messages, said, ToolResult("a", "f", "ok")]))
    assert json.dumps(provider.sent["messages"][1]["content"]) == json.dumps(content)


async def test_reasoning_that_could_not_be_accepted_back_is_not_kept(provider):
    encrypted = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "x"}
    stored_only = {"type": "reasoning", "id": "rs", "summary": []}
    for output in ([encrypted], [output_text("hi", id="m"), encrypted], [stored_only, output_text("hi", id="m")]):
        assert (await reply_to(provider, "openai-responses", response(*output))).message.replay is None


@pytest.mark.parametrize(
    ("api", "answer", "ending"),
    [
        ("anthropic-messages", message(stop="schema_enforcement_failed"), "schema_enforcement_failed"),
        ("anthropic-messages", message(stop="pause_turn"), "pause_turn"),
        ("openai-responses", response(status="incomplete", incomplete_details={"reason": "steered"}), "steered"),
        ("openai-chat", stream(chunk("something_new", content="{}"), chat_usage(), "[DONE]"), "something_new"),
    ],
)
async def test_an_unusable_ending_is_paid_for_and_asked_again(provider, api, answer, ending):
    with pytest.raises(ModelError, match=ending) as caught:
        await reply_to(provider, api, answer)
    assert (caught.value.fault, caught.value.billed, caught.value.usage.tokens) == (Fault.TRANSIENT, True, 15)
