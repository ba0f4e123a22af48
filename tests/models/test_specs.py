import pytest

from goalagent.base.errors import InvalidValueError
from goalagent.models.model import LanguageModel, Price
from goalagent.models.scripted import ScriptedModel
from goalagent.models.specs import resolve_model
from tests.models.provider import HELLO, KEY, says


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("spec", "api", "variable"),
    [
        ("openai:gpt-6-luna", "openai-responses", "OPENAI_BASE_URL"),
        ("anthropic:claude-haiku-5-5", "anthropic-messages", "ANTHROPIC_BASE_URL"),
        ("openai-chat:org/model:free", "openai-chat", "OPENAI_BASE_URL"),
        ("ollama:qwen3:8b", "openai-chat", "OLLAMA_HOST"),
    ],
)
async def test_a_spec_reaches_its_server(provider, monkeypatch, spec, api, variable):
    for name, value in {variable: provider.url, "OPENAI_API_KEY": f" {KEY}\n", "ANTHROPIC_API_KEY": KEY}.items():
        monkeypatch.setenv(name, value)
    provider.answer(says(api, "hi"))
    model = resolve_model(spec, price=Price(1e5, 0), context_window=50_000)
    assert isinstance(model, LanguageModel)
    assert (model.name, model.profile.context_window, (await model.generate(HELLO)).usage.cost) == (spec, 50_000, 1)
    assert provider.sent["model"] == spec.split(":", 1)[1]
    assert (KEY in str(provider.heads[0][1])) == (variable != "OLLAMA_HOST")


def test_the_environment_chooses_when_nobody_has(monkeypatch):
    with pytest.raises(InvalidValueError, match=r"OPENAI_API_KEY.*ollama:NAME.*local:"):
        resolve_model(None)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model = resolve_model(None)
    assert model.name.startswith("openai:")
    assert model.profile.price
    monkeypatch.setenv("GOALAGENT_MODEL", "ollama:qwen3")
    assert resolve_model(None).name == "ollama:qwen3"


@pytest.mark.parametrize(
    ("spec", "environment", "cause"),
    [
        ("gpt-6.2-sol", {}, "use openai:NAME"),
        ("google:gemini", {}, "unknown model 'google:gemini'"),
        ("openai:", {}, "unknown model"),
        (7, {}, "not a int"),
        ("openai:m", {"OPENAI_API_KEY": " "}, "set OPENAI_API_KEY"),
        ("openai-chat:m", {}, "set OPENAI_API_KEY"),
        ("anthropic:m", {"OPENAI_API_KEY": KEY}, "set ANTHROPIC_API_KEY"),
        ("openai:m", {"OPENAI_API_KEY": f"“{KEY}”"}, "copy it again"),
        ("openai-chat:m", {"OPENAI_BASE_URL": "localhost:8000"}, "OPENAI_BASE_URL"),
        ("ollama:m", {"OLLAMA_HOST": "box:port"}, "OLLAMA_HOST"),
        ("ollama:m", {"OLLAMA_CONTEXT_LENGTH": "32k"}, "whole number"),
    ],
)
def test_a_wrong_choice_gets_one_clear_error(monkeypatch, spec, environment, cause):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InvalidValueError, match=cause) as caught:
        resolve_model(spec)
    assert KEY not in str(caught.value)


@pytest.mark.anyio
async def test_a_model_object_is_used_as_it_is_or_repriced_in_a_copy():
    model = ScriptedModel(["hi"])
    assert resolve_model(model) is model
    repriced = resolve_model(model, price=Price(1, 1), context_window=9000)
    assert (repriced.profile.context_window, model.profile.price) == (9000, None)
    assert (await repriced.generate(HELLO)).usage.cost > 0
