import genai_prices
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from goalagent.base.usage import Usage
from goalagent.models.ollama import OllamaModel
from goalagent.models.openai_chat import OpenAIChatModel
from goalagent.models.specs import hosted_adapter

MODELS = {
    "openai": ["gpt-6.3-astra", "gpt-6.2-sol", "gpt-6.1-terra", "gpt-6-luna", "gpt-4o"],
    "anthropic": ["claude-fable-5-2", "claude-opus-5-6", "claude-sonnet-5-6", "claude-haiku-5-5"],
}
TOKENS = st.integers(0, 200_000)


@pytest.mark.parametrize("vendor", MODELS)
@given(TOKENS, TOKENS, TOKENS, TOKENS)
@example(100_000, 0, 0, 1000)
@example(100_001, 0, 0, 1000)
@example(271_999, 0, 0, 1000)
@example(272_000, 0, 0, 1000)
@example(272_001, 0, 0, 1000)
def test_costs_agree_with_genai_prices_and_stay_under_the_worst_rates(vendor, plain, read, written, output):
    total = plain + read + written
    theirs = genai_prices.Usage(
        input_tokens=total, output_tokens=output, cache_read_tokens=read, cache_write_tokens=written
    )
    for name in MODELS[vendor]:
        price = hosted_adapter(vendor)(name, api_key="unused").profile.price
        cost = price.cost(Usage(total, output, 0, read, written))
        assert cost == pytest.approx(float(genai_prices.calc_price(theirs, name, provider_id=vendor).total_price))
        worst_input, worst_output = price.worst_rates(total)
        assert cost <= (total * worst_input + output * worst_output) / 1e6 + 1e-9


@pytest.mark.parametrize(
    ("name", "url", "priced"),
    [
        ("no-such-model", "https://api.openai.com/v1", False),
        ("llama-3.3-70b-versatile", "https://api.groq.com/openai/v1", True),
        ("llama-3.3-70b-versatile", "http://models.test/v1", False),
        ("deepseek-r1:8b", "http://models.test/v1", False),
        ("gpt-oss-120b", "http://models.test/v1", False),
        ("claude-sonnet-5.6-distilled", "http://models.test/v1", False),
        ("claude-haiku-4-5-20251001", "http://gateway.test/v1", True),
        ("gpt-6.2-sol", "http://gateway.test/v1", True),
        ("gpt-4o", "http://models.test:11434/v1", False),
    ],
)
def test_a_price_needs_more_than_a_likeness(name, url, priced):
    assert (OpenAIChatModel(name, base_url=url, api_key="unused").profile.price is not None) == priced


def test_ollama_has_no_price_whatever_a_model_is_called():
    assert OllamaModel("gpt-6.2-sol", base_url="models.test:80").profile.price is None


@pytest.mark.parametrize(
    ("spec", "extra", "dollars"),
    [
        ("openai:gpt-6.2-sol", {}, 0.2 + 0.25 + 1),
        ("openai:gpt-6.2-sol", {"service_tier": "priority"}, 0.4 + 0.5 + 2),
        ("openai-chat:gpt-6.2-sol", {"service_tier": "fast"}, 0.4 + 0.5 + 2),
        ("openai:gpt-6.2-sol", {"prompt_cache_options": {"ttl": "12h"}}, 0.2 + 0.4 + 1),
        ("anthropic:claude-sonnet-5-6", {"cache_control": {"ttl": "1h"}}, 0.2 + 0.4 + 1),
        ("anthropic:claude-sonnet-5-6", {"cache_control": None, "service_tier": "auto"}, 0.2 + 0.25 + 1),
        ("anthropic:claude-opus-5-6", {"speed": "fast"}, 0.8 + 1 + 4),
    ],
)
def test_a_dearer_service_or_cache_is_priced_as_such(spec, extra, dollars):
    vendor, name = spec.split(":")
    price = hosted_adapter(vendor)(name, api_key="unused", extra_body=extra).profile.price
    assert price.cost(Usage(200_000, 100_000, cache_write_tokens=100_000)) == pytest.approx(dollars)
