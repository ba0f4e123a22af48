"""What is known of hosted models without asking a server: prices, windows and output caps."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from goalagent.base.values import Json
from goalagent.models.model import Price, Profile

_DATED = re.compile(r"-(\d{8}|\d{4}-\d\d-\d\d)$")
_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_LONG_LIVES = ("1h", "12h")  # Writing to such a cache costs twice the input, at Anthropic and at OpenAI.
# Older models reject a cap above their own. The first match counts.
_OUTPUT_CAPS = (
    (r"gpt-3\.5|gpt-4($|-)|gpt-4o-2024-05-13|claude-3-(haiku|sonnet|opus)", 4096),
    (r"claude-3-5|deepseek-chat", 8192),
    (r"gpt-4o|chatgpt-4o", 16_384),
    (r"gpt-4\.1|claude-opus-4-(0|1|2025)", 32_000),
)


def look_up(model: str, base_url: str, fields: Mapping[str, Json] | None = None) -> Profile:
    """The profile of `model` as served at `base_url`, from the data that ships with genai-prices.

    `fields` are those of a request, which may choose a dearer service or a longer-lived cache.
    """
    listed = _listing(model.lower(), base_url)
    if listed is None:
        return Profile()
    cap = next((cap for pattern, cap in _OUTPUT_CAPS if re.match(pattern, listed.id)), None)
    # Where the price follows the time of day, only the dearest keeps a dollar limit a ceiling.
    now = datetime.now(UTC)
    fields = fields or {}
    service = {name: fields[name] for name in ("service_tier", "speed") if name in fields}
    caches = fields.get("cache_control"), fields.get("prompt_cache_options")
    long_cache = any(isinstance(cache, dict) and cache.get("ttl") in _LONG_LIVES for cache in caches)
    prices = filter(None, (_price(listed.get_prices(now.replace(hour=h), service), long_cache) for h in range(24)))
    dearest = max(prices, key=lambda price: price.input + price.output, default=None)
    return Profile(listed.context_window or Profile().context_window, dearest, max_output_tokens=cap)


def _listing(model: str, base_url: str) -> Any:
    from genai_prices.data_snapshot import get_snapshot

    providers = get_snapshot().providers
    for provider in providers:
        if re.match(provider.api_pattern, base_url):
            return provider.find_model(model, all_providers=providers)
    # On any other server, only the exact id of a model that nobody else can run tells what is behind it: a gateway.
    for provider in providers:
        if provider.id in ("openai", "anthropic") and "-oss" not in model:
            listed = provider.find_model(model)
            if listed and listed.id in (model, _DATED.sub("", model)):
                return listed
    return None


def _price(listed: Any, long_cache: bool) -> Price | None:
    rates = [getattr(listed, name, None) for name in _RATES]
    if rates[0] is None or rates[1] is None:
        return None

    def above(tokens: int) -> list[Any]:
        found: list[Any] = [None if rate is None else float(_rate_above(rate, tokens)) for rate in rates]
        return [*found[:3], 2 * found[0]] if long_cache else found

    starts = sorted({tier.start for rate in rates for tier in getattr(rate, "tiers", ())})
    plain, output, cached, written = above(-1)
    return Price(plain, output, cached, written, tuple((start, Price(*above(start))) for start in starts))


def _rate_above(rate: Any, tokens: int) -> Any:
    if not hasattr(rate, "tiers"):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if tier.start <= tokens), rate.base)
