"""Turning a spec such as `anthropic:claude-sonnet-5-6` into a model."""

import os
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING

from goalagent.base.errors import InvalidValueError
from goalagent.base.values import check_count
from goalagent.models.messages import Reply, Request
from goalagent.models.model import LanguageModel, Price, Profile

if TYPE_CHECKING:
    from goalagent.models.hosted import HostedModel

_ADAPTERS = {
    "openai": ("openai_responses", "OpenAIResponsesModel"),
    "anthropic": ("anthropic_messages", "AnthropicModel"),
    "openai-chat": ("openai_chat", "OpenAIChatModel"),
    "ollama": ("ollama", "OllamaModel"),
}
_DEFAULTS = {
    "ANTHROPIC_API_KEY": "anthropic:claude-sonnet-5-6",
    "OPENAI_API_KEY": "openai:gpt-6.2-sol",
    "ANTHROPIC_AUTH_TOKEN": "anthropic:claude-sonnet-5-6",
}
_CHOICES = "openai:NAME, anthropic:NAME, openai-chat:NAME, ollama:NAME or local:HUB_NAME_OR_FOLDER"


def resolve_model(
    spec: str | LanguageModel | None, *, price: Price | None = None, context_window: int | None = None
) -> LanguageModel:
    """The model that `spec` names. `None` means `GOALAGENT_MODEL`, or else the provider whose key is set.

    `price` and `context_window` replace what is known of the model. No request is made. Raises `InvalidValueError`
    for an unknown provider or a missing key.
    """
    check_count(context_window, "context_window")
    if spec is None:
        spec = _default_spec()
    if isinstance(spec, str):
        provider, name = split_spec(spec)
        if provider != "local":
            return hosted_adapter(provider)(name, price=price, context_window=context_window)
        from goalagent.models.local import LocalModel

        model: LanguageModel = LocalModel(name, context_window=context_window) if context_window else LocalModel(name)
        context_window = None  # The model itself now has it.
    elif all(hasattr(type(spec), part) or hasattr(spec, part) for part in ("name", "profile", "generate")):
        # Not isinstance, which would read `profile`, and that may load a model.
        model = spec
    else:
        raise InvalidValueError(f"a model is a LanguageModel or one of {_CHOICES}, not a {type(spec).__name__}")
    return model if price is None and context_window is None else Reprofiled(model, price, context_window)


def split_spec(spec: str) -> tuple[str, str]:
    """The provider and the model's name, which may itself hold colons. Raises `InvalidValueError`."""
    provider, _, name = (part.strip() for part in spec.partition(":"))
    if provider.lower() not in (*_ADAPTERS, "local") or not name:
        raise InvalidValueError(f"unknown model {spec!r:.100}: use {_CHOICES}")
    return provider.lower(), name


def hosted_adapter(provider: str) -> "type[HostedModel]":
    module, name = _ADAPTERS[provider]
    adapter: type[HostedModel] = getattr(import_module(f"goalagent.models.{module}"), name)
    return adapter


def _default_spec() -> str:
    if chosen := os.environ.get("GOALAGENT_MODEL", "").strip():
        return chosen
    for variable, spec in _DEFAULTS.items():
        if os.environ.get(variable, "").strip():
            return spec
    raise InvalidValueError(
        f"no model is chosen: set ANTHROPIC_API_KEY or OPENAI_API_KEY, or give --model or GOALAGENT_MODEL as {_CHOICES}"
    )


@dataclass(frozen=True, slots=True)
class Reprofiled:
    """A model with another price or window, leaving the caller's object as it was."""

    model: LanguageModel
    price: Price | None
    context_window: int | None

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def profile(self) -> Profile:
        known = self.model.profile
        return replace(
            known, price=self.price or known.price, context_window=self.context_window or known.context_window
        )

    async def generate(self, request: Request) -> Reply:
        reply = await self.model.generate(request)
        if self.price is None or reply.usage is None:
            return reply
        return replace(reply, usage=replace(reply.usage, cost=self.price.cost(reply.usage)))
