"""What a language model is to the rest of goalagent."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Protocol, runtime_checkable

from goalagent.base.errors import GoalAgentError, InvalidValueError
from goalagent.base.usage import Usage
from goalagent.models.messages import Reply, Request


@dataclass(frozen=True, slots=True)
class Price:
    """US dollars per million tokens. Cache reads and writes cost the same as `input` unless given.

    `tiers` holds `(input tokens, price)` pairs in rising order: a request with more input than that is repriced whole.
    """

    input: float
    output: float
    cached_input: float | None = None
    cache_write: float | None = None
    tiers: tuple[tuple[int, "Price"], ...] = ()

    def __post_init__(self) -> None:
        if not all(0 <= (rate or 0) < 1e6 for rate in (self.input, self.output, self.cached_input, self.cache_write)):
            raise InvalidValueError(f"a price is zero or more dollars per million tokens, not {self}")

    def _tier(self, input_tokens: int) -> "Price":
        return next((price for start, price in reversed(self.tiers) if input_tokens > start), self)

    def cost(self, usage: Usage) -> float:
        """The dollars that one call's usage costs."""
        price = self._tier(usage.input_tokens)
        plain = max(0, usage.input_tokens - usage.cached_input_tokens - usage.cache_write_tokens)
        return (
            plain * price.input
            + usage.cached_input_tokens * (price.input if price.cached_input is None else price.cached_input)
            + usage.cache_write_tokens * (price.input if price.cache_write is None else price.cache_write)
            + usage.output_tokens * price.output
        ) / 1e6

    def worst_rates(self, input_tokens: int) -> tuple[float, float]:
        """The most that an input and an output token can cost, per million, in a request of up to this size."""
        price = self._tier(input_tokens)
        return max(price.input, price.cached_input or 0, price.cache_write or 0), price.output


@dataclass(frozen=True, slots=True)
class Profile:
    """What the budget and compaction must know of a model.

    `framing_tokens` is the most that the provider adds to a request beyond its bytes. `max_output_tokens` is the
    largest cap that it accepts. `compact` asks for the shortest prompts, for a small model.
    `schema_with_tools` says that it can be held to a schema for its answer and still call tools.
    """

    context_window: int = 128_000
    price: Price | None = None
    framing_tokens: int = 1024
    max_output_tokens: int | None = None
    compact: bool = False
    schema_with_tools: bool = False


@runtime_checkable
class LanguageModel(Protocol):
    """A model of any provider. Call it through `ask`, which retries and meters."""

    @property
    def name(self) -> str:
        """The model's spec, such as `anthropic:claude-sonnet-5-6`."""

    @property
    def profile(self) -> Profile: ...

    async def generate(self, request: Request) -> Reply:
        """Make exactly one request, with no retry. Raises `ModelError`."""


class Fault(StrEnum):
    """What can be done about a failed call."""

    TRANSIENT = "transient"  # The same request may work later.
    PERMANENT = "permanent"  # It will not, until a person acts.
    CONTEXT = "context"  # The prompt is too long for the model.


class ModelError(GoalAgentError):
    """A model call failed.

    `billed` is false only where the provider turned the request away or never received it. Otherwise the call is
    charged `usage` or, with none reported, its whole hold. `about` says what a permanent fault lies in: this
    `request`, the `access` to the model (its key or its name), or the account's `funds`.
    """

    def __init__(
        self,
        message: str,
        fault: Fault = Fault.PERMANENT,
        *,
        billed: bool = False,
        usage: Usage | None = None,
        retry_after_seconds: float | None = None,
        about: Literal["request", "access", "funds"] = "request",
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.about = about
        self.billed = billed
        self.usage = usage
        self.retry_after_seconds = retry_after_seconds
