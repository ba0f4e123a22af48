"""Real exchanges with providers, replayed through the SDKs and the adapters."""

import json
from dataclasses import replace

import pytest

from goalagent.models.batch import parse_batch_line
from goalagent.models.messages import AssistantMessage, Request, ToolResult, UserMessage
from goalagent.models.model import Fault, ModelError
from tests.models.provider import HELLO, Answer, says

pytestmark = pytest.mark.anyio

FAULTS = {
    "auth": (Fault.PERMANENT, False),
    "orphan-reasoning": (Fault.PERMANENT, False),
    "context": (Fault.CONTEXT, False),
    "rate-limit": (Fault.TRANSIENT, False),
    "bad-call": (Fault.TRANSIENT, True),
    "groq-error-midstream": (Fault.TRANSIENT, True),
    "openrouter-error-midstream": (Fault.PERMANENT, True),
}


@pytest.fixture(scope="module")
def recordings(test_data):
    return {path.stem: json.loads(path.read_bytes()) for path in (test_data / "provider-recordings").glob("*.json")}


def summary(reply):
    return {
        "text": reply.message.text,
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in reply.message.calls],
        "stop": reply.stop,
        "input_tokens": reply.usage and reply.usage.input_tokens,
        "output_tokens": reply.usage and reply.usage.output_tokens,
    }


@pytest.mark.parametrize("chunk_bytes", [1 << 20, 37])
async def test_every_recording_replays_to_its_expected_result(recordings, provider, api, chunk_bytes):
    model = provider.model(api)
    mine = {name: recording for name, recording in recordings.items() if recording["api"] == api}
    assert len(mine) >= 18
    for name, recording in mine.items():
        provider.answer(Answer(**recording["response"], chunk_bytes=chunk_bytes))
        if recording["expected"]["stop"] == "error":
            with pytest.raises(ModelError) as caught:
                await model.generate(HELLO)
            [expected] = [outcome for ending, outcome in FAULTS.items() if name.endswith(ending)]
            assert (caught.value.fault, caught.value.billed) == expected, name
            assert "\n" not in str(caught.value)
        else:
            heard = []
            reply = await model.generate(replace(HELLO, on_text=heard.append))
            assert summary(reply) == recording["expected"], name
            assert "".join(heard) == reply.message.text, name
            assert len({call.id for call in reply.message.calls if call.id}) == len(reply.message.calls), name
    assert len(provider.bodies) == len(mine)


def test_recordings_read_the_same_as_batch_results(recordings):
    read = 0
    for name, recording in recordings.items():
        body = recording["response"]["body"]
        if isinstance(body, dict) and recording["expected"]["stop"] != "error":
            line = {"response": {"status_code": 200, "body": body}, "error": None}
            if recording["api"] == "anthropic-messages":
                line = {"result": {"type": "succeeded", "message": body}}
            custom_id, reply = parse_batch_line({"custom_id": name, **line})
            assert (custom_id, summary(reply)) == (name, recording["expected"])
            read += 1
    assert read > 25


async def sent_back(provider, recording):
    """The conversation in the next request, after the reply has been through the journal's JSON."""
    model = provider.model(recording["api"])
    provider.answer(Answer(**recording["response"]), says(recording["api"], "ok"))
    said = (await model.generate(HELLO)).message
    stored = AssistantMessage(said.text, said.calls, json.loads(json.dumps(said.replay)))
    results = [ToolResult(call.id, call.name, "done") for call in said.calls]
    await model.generate(Request([*HELLO.messages, stored, *results, UserMessage("go on")]))
    return said, provider.sent.get("messages") or provider.sent["input"]


async def test_signed_thinking_goes_back_unchanged(recordings, provider):
    recording = recordings["messages-anthropic-thinking-and-call"]
    said, sent = await sent_back(provider, recording)
    assert sent[1] == {"role": "assistant", "content": recording["response"]["body"]["content"]}
    assert said.text not in json.dumps(said.replay)


async def test_streamed_thinking_is_put_together_with_its_signature(recordings, provider):
    recording = recordings["messages-anthropic-thinking-stream"]
    lines = recording["response"]["body"].splitlines()
    deltas = [json.loads(line[5:]).get("delta", {}) for line in lines if line.startswith("data:")]
    _, sent = await sent_back(provider, recording)
    joined = {key: "".join(delta.get(key, "") for delta in deltas) for key in ("thinking", "signature")}
    assert all(joined.values())
    assert sent[1]["content"][0] == {"type": "thinking", **joined}


async def test_encrypted_reasoning_goes_back_with_the_items_after_it(recordings, provider):
    recording = recordings["responses-openai-commentary-and-call"]
    reasoning, text, call = recording["response"]["body"]["output"]
    _, sent = await sent_back(provider, recording)
    assert sent[1] == reasoning
    assert (sent[2]["id"], sent[2]["phase"]) == (text["id"], "commentary")
    assert sent[2]["content"][0]["text"] == text["content"][0]["text"]
    assert sent[3] | {"status": "completed"} == call
    assert sent[4]["call_id"] == call["call_id"]


@pytest.mark.parametrize(
    ("name", "field"),
    [("chat-deepseek-reasoning-and-call", "reasoning_content"), ("chat-gemini-empty-call-id", "extra_content")],
)
async def test_compatible_servers_get_their_own_fields_back(recordings, provider, name, field):
    _, sent = await sent_back(provider, recordings[name])
    assert sent[1][field] == recordings[name]["response"]["body"]["choices"][0]["message"][field]
    assert sent[1]["tool_calls"][0]["id"] == sent[2]["tool_call_id"] != ""


@pytest.mark.parametrize(
    "name", ["responses-openai-parallel-calls", "chat-ollama-parallel-calls", "messages-anthropic-text-and-call"]
)
async def test_nothing_is_kept_where_the_message_says_it_all(recordings, provider, name):
    said, _ = await sent_back(provider, recordings[name])
    assert said.replay is None


@pytest.mark.parametrize(
    ("name", "read", "written"),
    [
        ("messages-anthropic-cache-write", 0, 1590),
        ("responses-openai-cache-write", 0, 4012),
        ("chat-openrouter-cache-write", 3211, 115),
    ],
)
async def test_cache_counts_are_reported(recordings, provider, name, read, written):
    provider.answer(Answer(**recordings[name]["response"]))
    usage = (await provider.model(recordings[name]["api"]).generate(HELLO)).usage
    assert (usage.cached_input_tokens, usage.cache_write_tokens) == (read, written)
