"""Ollama cuts a long prompt without a word, so the adapter has to notice."""

import pytest

from goalagent.models.messages import AssistantMessage, Request, UserMessage
from goalagent.models.model import Fault, ModelError
from goalagent.models.ollama import OllamaModel
from goalagent.models.openai_chat import OpenAIChatModel
from tests.models.provider import chat_usage, chunk, stream

pytestmark = pytest.mark.anyio


def read(tokens):
    return stream(chunk("stop", content="ok"), chat_usage(tokens), "[DONE]")


def words(count):
    return UserMessage("word " * count)


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("0.0.0.0", "127.0.0.1:11434"),
        (":8000", "127.0.0.1:8000"),
        ("box", "box:11434"),
        ("[::1]", "[::1]:11434"),
        ("https://box/v1/", "box"),
    ],
)
def test_the_host_is_read_as_ollama_reads_it(host, address):
    assert repr(OllamaModel("m", base_url=host)) == f"<ollama:m at {address}>"


def test_the_window_is_ollamas_smallest_unless_told(monkeypatch):
    assert OllamaModel("m").profile.context_window == 4096
    assert OpenAIChatModel("m", base_url="http://box:11434/v1").profile.context_window == 4096
    assert OllamaModel("gpt-oss:120b-cloud").profile.context_window == 128_000
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "32768")
    assert OllamaModel("m").profile.context_window == 32_768


async def test_a_prompt_over_the_window_is_not_sent(provider):
    with pytest.raises(ModelError, match="OLLAMA_CONTEXT_LENGTH") as caught:
        await OllamaModel("m", base_url=provider.url).generate(Request([words(5000)]))
    assert (caught.value.fault, caught.value.billed, provider.bodies) == (Fault.CONTEXT, False, [])


@pytest.mark.parametrize(("window", "sent", "tokens"), [(32_768, 10_000, 4096), (4096, 3000, 4096)])
async def test_a_reply_to_a_cut_prompt_is_paid_for_and_not_used(provider, window, sent, tokens):
    provider.answer(read(tokens))
    with pytest.raises(ModelError, match="cut the prompt") as caught:
        await OllamaModel("m", base_url=provider.url, context_window=window).generate(Request([words(sent)]))
    assert (caught.value.fault, caught.value.usage.input_tokens) == (Fault.CONTEXT, tokens)


async def test_a_conversation_whose_count_stops_growing_has_been_cut(provider):
    provider.answer(read(3000), read(3900), read(3950))
    model, memo = OllamaModel("m", base_url=provider.url, context_window=32_768), {}
    messages = [words(2000), AssistantMessage("ok"), words(500), AssistantMessage("ok"), words(500)]
    await model.generate(Request(messages[:1], memo=memo))
    await model.generate(Request(messages[:3], memo=memo))
    with pytest.raises(ModelError, match="cut the prompt"):
        await model.generate(Request(messages, memo=memo))


@pytest.mark.parametrize(("window", "cause"), [(4096, "the prompt has about"), (32_768, "cut the prompt")])
async def test_text_with_a_token_to_each_character_is_not_cut_unnoticed(provider, window, cause):
    provider.answer(read(3648), read(3656))
    model, memo = OllamaModel("m", base_url=provider.url, context_window=window), {}
    messages = [UserMessage("7" * 3600), AssistantMessage("ok"), UserMessage("7" * 900)]
    await model.generate(Request(messages[:1], memo=memo))
    with pytest.raises(ModelError, match=cause):
        await model.generate(Request(messages, memo=memo))
