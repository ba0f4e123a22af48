"""What is sent."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goalagent import tool
from goalagent.base.errors import InvalidValueError
from goalagent.models.batch import batch_line
from goalagent.models.messages import AssistantMessage, Request, ToolCall, ToolResult, ToolSpec, UserMessage
from goalagent.models.openai_chat import OpenAIChatModel
from tests.models.provider import APIS, HELLO, KEY, says

TOOL = ToolSpec("read", "Read a file.", {"type": "object", "properties": {"path": {"type": "string"}}})
FLAT = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}
TEXT = st.sampled_from(["", " \n", 'a "b"}]', "é\ud800", "x\\"])
CALL = st.builds(
    ToolCall,
    st.sampled_from(["read", "", "a.b c"]),
    st.sampled_from([{}, {"path": "a"}, '{"broken']),
    st.sampled_from(["call_0", "call_1", "functions.read:0", "x" * 200]),
)
FOREIGN = {"adapter": "another:model", "parts": [["opaque", 0, {"type": "foreign"}]]}


@st.composite
def conversations(draw):
    messages = [UserMessage(draw(TEXT))]
    for _ in range(draw(st.integers(0, 5))):
        calls = tuple(draw(st.lists(CALL, max_size=3, unique_by=lambda call: call.id)))
        messages.append(AssistantMessage(draw(TEXT), calls, draw(st.sampled_from([None, FOREIGN]))))
        messages += [ToolResult(call.id, call.name, draw(TEXT), draw(st.booleans())) for call in calls]
        messages += map(UserMessage, draw(st.lists(TEXT, min_size=0 if calls else 1, max_size=2)))
    return messages


def build(api, name=None, **options):
    adapter, usual = APIS[api]
    return adapter(name or usual, api_key=KEY, **options)


def body(api, name=None, options=None, **request):
    return json.loads(build(api, name, **options or {}).body(replace(HELLO, **request)))


def steps(api, sent):
    """The conversation as `(role, text)`, `("call", id, name, arguments)` and `("result", id, text)`."""
    for entry in sent.get("input") or sent["messages"]:
        if api == "anthropic-messages":
            for block in entry["content"]:
                if block["type"] == "tool_use":
                    yield "call", block["id"], block["name"], block["input"]
                elif block["type"] == "tool_result":
                    yield "result", block["tool_use_id"], block["content"]
                else:
                    yield entry["role"], block["text"]
        elif entry.get("type") == "function_call":
            yield "call", entry["call_id"], entry["name"], json.loads(entry["arguments"])
        elif "output" in entry or entry["role"] == "tool":
            yield "result", entry.get("call_id") or entry["tool_call_id"], entry.get("output") or entry["content"]
        else:
            if not entry.get("tool_calls"):
                yield entry["role"], entry["content"]
            for call in entry.get("tool_calls", ()):
                yield "call", call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])


@given(messages=conversations())
def test_any_conversation_keeps_the_providers_rules(api, messages):
    sent = body(api, messages=messages)
    assert "foreign" not in json.dumps(sent)
    allowed_id = {"anthropic-messages": r"[\w-]{1,128}", "openai-responses": ".{1,64}", "openai-chat": ".{1,40}"}[api]
    waiting, ids = [], []
    for kind, *rest in steps(api, sent):
        if kind == "call":
            assert re.fullmatch(allowed_id, rest[0])
            assert re.fullmatch(r"[\w-]{1,64}", rest[1])
            assert isinstance(rest[2], dict)
            waiting.append(rest[0])
            ids.append(rest[0])
        elif kind == "result":
            assert rest[0] == waiting.pop(0)
            assert rest[1].strip()
        else:
            assert not waiting
            assert rest[0].strip() or (api, kind) == ("openai-responses", "assistant")
    assert len(set(ids)) == len(ids) == sum(isinstance(message, ToolResult) for message in messages)
    roles = [entry["role"] for entry in sent.get("messages", ())]
    assert all(a != b or a == "tool" for a, b in pairwise(roles))


@given(messages=conversations())
def test_each_request_extends_the_last_byte_for_byte_with_or_without_the_memo(api, messages):
    model, memo, last = build(api), {}, b""
    for count in range(1, len(messages) + 1):
        request = Request(messages[:count], "Be brief.", (TOOL,), conversation_id="g1", memo=memo)
        sent = model.body(request, stream=True)
        assert sent == model.body(replace(request, memo=None), stream=True)
        assert sent.startswith(re.sub(rb'(\]\}|"\})?\]\}$', b"", last))
        last = sent


def test_earlier_messages_are_not_read_again(api):
    model, memo = build(api), {}
    messages = [UserMessage("first"), AssistantMessage("second"), UserMessage("third")]
    before = model.body(Request(messages, memo=memo))
    assert model.body(Request([None, None, messages[2]], memo=memo)) == before


def test_a_memo_of_other_messages_is_not_trusted(api):
    model, memo = build(api), {}
    model.body(Request([UserMessage("a"), AssistantMessage("b"), UserMessage("c")], memo=memo))
    for messages in ([UserMessage("a"), AssistantMessage("b"), UserMessage("other")], [UserMessage("a")]):
        assert model.body(Request(messages, memo=memo)) == model.body(Request(messages))


@pytest.mark.anyio
async def test_a_call_posts_that_body_with_the_key(provider, api):
    provider.answer(says(api, "hi"))
    model = provider.model(api)
    await model.generate(HELLO)
    [(path, headers)] = provider.heads
    assert provider.bodies == [model.body(HELLO, stream=True)]
    assert provider.sent["stream"] is True
    assert path.endswith(
        {"openai-responses": "/responses", "openai-chat": "/chat/completions"}.get(api, "/v1/messages")
    )
    assert KEY in headers.get("x-api-key", headers.get("authorization"))
    assert headers["content-type"] == "application/json"


def test_a_failed_result_is_marked(api):
    messages = [
        *HELLO.messages,
        AssistantMessage(calls=(ToolCall("read", {}, "a"),)),
        ToolResult("a", "read", "no", True),
    ]
    assert re.search(r'"is_error": true|Error: no', json.dumps(body(api, messages=messages)))


def test_only_conversations_pay_for_a_cache():
    assert body("anthropic-messages", conversation_id="g")["cache_control"] == {"type": "ephemeral"}
    assert "cache_control" not in body("anthropic-messages")
    cached = body("openai-responses", conversation_id="g" * 128)
    assert len(cached["prompt_cache_key"]) <= 64
    assert "prompt_cache_options" not in cached
    assert body("openai-responses")["prompt_cache_options"] == {"mode": "explicit"}
    assert "prompt_cache_options" not in body("openai-responses", "gpt-5.4")


def test_responses_are_not_stored_and_tools_are_not_made_strict():
    sent = body("openai-responses", tools=(TOOL,))
    assert (sent["store"], sent["tools"][0]["strict"], sent["tools"][0]["parameters"]) == (
        False,
        False,
        TOOL.parameters,
    )


@pytest.mark.parametrize(
    ("api", "name", "sent"),
    [
        ("openai-responses", "gpt-6.2-sol", True),
        ("openai-responses", "gpt-4o", False),
        ("openai-responses", "gpt-5-pro", False),
        ("openai-chat", "o3", True),
        ("openai-chat", "llama3", False),
        ("anthropic-messages", "claude-opus-5-6", True),
        ("anthropic-messages", "claude-haiku-4-5", False),
        ("anthropic-messages", "claude-sonnet-4-20250514", False),
    ],
)
def test_effort_goes_only_to_models_that_take_it_unless_the_user_insists(api, name, sent):
    assert ('"low"' in json.dumps(body(api, name, effort="low"))) == sent
    assert '"high"' in json.dumps(body(api, name, {"effort": "high"}, effort="low"))


def enforced(api, schema, **more):
    """The schema that the server is asked to enforce, and whether the prompt spells the schema out."""
    sent = body(api, schema=schema, **more)
    holder = (
        sent.get("text") or sent.get("output_config") or {"format": sent.get("response_format", {}).get("json_schema")}
    )
    return (holder["format"] or {}).get("schema"), "JSON Schema" in json.dumps(sent)


def test_a_flat_schema_is_enforced_as_it_is(api):
    assert enforced(api, FLAT) == (FLAT, False)


def test_references_are_written_out_and_objects_closed(api):
    inner = {key: FLAT[key] for key in ("type", "properties", "required")}
    schema = {"type": "object", "properties": {"x": {"$ref": "#/$defs/X"}}, "required": ["x"], "$defs": {"X": inner}}
    assert enforced(api, schema) == (FLAT | {"properties": {"x": FLAT}, "required": ["x"]}, False)


@pytest.mark.parametrize(
    "field",
    [
        {"type": "object"},
        {"type": "object", "additionalProperties": {"type": "string"}},
        {"oneOf": [{"type": "string"}]},
        {"$ref": "#"},
        {"type": "array"},
        {},
        True,
    ],
)
def test_a_schema_that_cannot_be_enforced_goes_in_the_prompt(api, field):
    assert enforced(api, FLAT | {"properties": {"a": field}}) == (None, True)


def test_each_vendor_gets_its_own_subset():
    bounded, optional = FLAT | {"properties": {"a": {"type": "integer", "minimum": 1}}}, FLAT | {"required": []}
    assert enforced("openai-responses", bounded) == (bounded, False)
    assert enforced("anthropic-messages", bounded) == (FLAT, True)
    assert enforced("openai-responses", optional) == (None, True)
    assert enforced("anthropic-messages", optional) == (optional, False)


ELSEWHERE = {"base_url": "http://models.test/v1"}


def test_compatible_servers_are_also_told_the_schema_in_words():
    assert enforced("openai-chat", FLAT, options=ELSEWHERE) == (FLAT, True)
    assert enforced("openai-chat", FLAT, options=ELSEWHERE, tools=(TOOL,)) == (None, True)


def test_the_cap_goes_in_the_field_that_the_server_reads():
    assert body("openai-chat", max_tokens=7)["max_completion_tokens"] == 7
    assert body("openai-chat", None, ELSEWHERE, max_tokens=7)["max_tokens"] == 7
    assert body("openai-chat", None, {"max_tokens_field": "max_tokens"}, max_tokens=7)["max_tokens"] == 7


def test_the_cap_is_lowered_to_what_the_model_accepts():
    assert body("anthropic-messages", "claude-3-5-haiku-latest")["max_tokens"] == 8192
    assert body("openai-chat", None, ELSEWHERE | {"context_window": 8000})["max_tokens"] == 4000


def test_servers_with_rules_of_their_own_get_what_they_need():
    turn = [AssistantMessage(calls=(ToolCall("read", {}, "toolu_01"),)), ToolResult("toolu_01", "read", "ok")]
    request = Request([*HELLO.messages, *turn, UserMessage("go on")])

    def sent(host):
        return json.loads(OpenAIChatModel("m", base_url=f"https://{host}/v1").body(request))["messages"]

    mistral = sent("api.mistral.ai")
    assert [entry["role"] for entry in mistral] == ["user", "assistant", "tool", "assistant", "user"]
    assert re.fullmatch("[A-Za-z0-9]{9}", mistral[2]["tool_call_id"])
    assert sent("api.deepseek.com")[1]["reasoning_content"] == ""
    assert (
        "thought_signature" in sent("generativelanguage.googleapis.com")[1]["tool_calls"][0]["extra_content"]["google"]
    )


def test_extra_body_adds_merges_and_removes():
    extra = {"reasoning": {"summary": "auto"}, "store": None, "service_tier": "flex"}
    sent = body("openai-responses", None, {"extra_body": extra}, effort="low")
    assert (sent["reasoning"], sent["service_tier"]) == ({"effort": "low", "summary": "auto"}, "flex")
    assert "store" not in sent


def test_extra_body_cannot_lift_the_cap(api):
    with pytest.raises(InvalidValueError, match="max_tokens"):
        build(api, extra_body={"max_tokens": 10**6})


@pytest.mark.parametrize("api", ["openai-responses", "openai-chat"])
def test_openai_is_asked_for_the_tier_that_is_priced_whatever_the_projects_setting(api):
    assert body(api)["service_tier"] == "default"
    assert "service_tier" not in body(api, None, ELSEWHERE)
    assert "service_tier" not in batch_line(build(api), "a", HELLO)["body"]


def offered(api, schema):
    before = json.dumps(schema)
    [sent] = body(api, tools=(ToolSpec("t", "Does it.", schema),))["tools"]
    assert json.dumps(schema) == before
    sent = sent.get("function", sent)
    return sent["description"], sent.get("parameters") or sent["input_schema"]


def test_every_array_of_a_tool_has_items(api):
    @tool
    def move(to: tuple[int, int], via: list[tuple[int, int]] | None = None): ...

    pair = {"type": "array", "prefixItems": [{"type": "integer"}] * 2, "items": {}, "minItems": 2, "maxItems": 2}
    properties = offered(api, move.spec.parameters)[1]["properties"]
    assert properties["to"] == properties["via"]["anyOf"][0]["items"] == pair

    old_tuple = {"type": "array", "items": [{"type": "string"}], "default": {"type": "array"}}
    assert offered(api, {"properties": {"items": old_tuple, "type": {"type": ["array", "null"]}}})[1]["properties"] == {
        "items": old_tuple | {"prefixItems": [{"type": "string"}], "items": {}},
        "type": {"type": ["array", "null"], "items": {}},
    }


def test_branches_at_the_top_of_a_tool_become_properties_and_words(api):
    definitions = {
        "B": {"properties": {"kind": {"const": "b"}, "a": {"type": "string"}}, "allOf": [{"$ref": "#/$defs/B"}]}
    }
    branches = [{"properties": {"kind": {"const": "a"}, "n": {"type": "integer"}}}, {"$ref": "#/$defs/B"}]
    description, schema = offered(api, FLAT | {"oneOf": branches, "$defs": definitions})
    lifted = {"kind": {"anyOf": [{"const": "a"}, {"const": "b"}]}, "n": {"type": "integer"}}
    assert schema == FLAT | {"properties": FLAT["properties"] | lifted, "$defs": definitions}
    assert json.loads(description.removeprefix("Does it.")) == {"oneOf": branches}
