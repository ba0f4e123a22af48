"""Tokens and dollars spent."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Usage:
    """What model calls consumed.

    `input_tokens` includes cache reads and writes, and `output_tokens` includes reasoning.
    `cost` is in US dollars, and `None` where no price is known.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float | None = None

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __bool__(self) -> bool:
        return bool(self.input_tokens or self.output_tokens or self.cost)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            other.cost if self.cost is None else self.cost + (other.cost or 0.0),
        )

    def beyond(self, other: "Usage") -> "Usage":
        """The part of this usage that `other` does not cover."""
        return Usage(
            max(0, self.input_tokens - other.input_tokens),
            max(0, self.output_tokens - other.output_tokens),
            max(0, self.reasoning_tokens - other.reasoning_tokens),
            max(0, self.cached_input_tokens - other.cached_input_tokens),
            max(0, self.cache_write_tokens - other.cache_write_tokens),
            None if self.cost is None else max(0.0, round(self.cost - (other.cost or 0.0), 9)),
        )


NO_USAGE = Usage()
