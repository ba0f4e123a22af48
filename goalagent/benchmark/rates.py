"""Rates with 95% confidence intervals, for cases that come in groups.

A rate's interval is Clopper and Pearson's, on Kish's effective sample size for groups whose cases all stand or fall
together. Estimating how far they really do would narrow it, but a good judge makes too few errors for that.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

_TAIL = 0.025
_MOST_CASES = 10**8
_TINY = 1e-300


@dataclass(frozen=True)
class Rate:
    """`count` of `total` cases, which weigh as much as `effective` independent ones."""

    count: int
    total: int
    effective: float

    @classmethod
    def of_groups(cls, groups: Iterable[tuple[int, int]]) -> "Rate":
        """From each group's count and total."""
        count = total = squares = 0
        for hits, size in groups:
            count, total, squares = count + hits, total + size, squares + size * size
        return cls(count, total, total * total / squares if total else 0)

    @property
    def value(self) -> float | None:
        return self.count / self.total if self.total else None

    @cached_property
    def high(self) -> float:
        if self.count == self.total:
            return 1.0
        hits = self.effective * self.count / self.total
        return _beta_quantile(1 - _TAIL, hits + 1, self.effective - hits)

    @cached_property
    def low(self) -> float:
        return 1 - self.opposite.high

    @property
    def opposite(self) -> "Rate":
        return replace(self, count=self.total - self.count)

    def more_needed(self, most: float) -> int | None:
        """How many more cases, at this rate and in such groups, bring `high` down to `most`. `None` if none do."""
        seen = self if self.total else Rate(0, 1, 1)

        def enough(total: int) -> bool:
            return total > 0 and replace(seen, effective=seen.effective * total / seen.total).high <= most

        if enough(self.total):
            return 0
        if not enough(_MOST_CASES):
            return None
        short, ample = self.total, _MOST_CASES
        while ample - short > 1:
            middle = (short + ample) // 2
            short, ample = (short, middle) if enough(middle) else (middle, ample)
        return ample - self.total


@dataclass(frozen=True, slots=True)
class Difference:
    """How much higher one judge's rate is than another's, on the same cases."""

    value: float
    low: float
    high: float

    @classmethod
    def paired(cls, gained: Rate, lost: Rate) -> "Difference | None":
        """From the cases that only the one, and only the other, completed. Their intervals are combined by MOVER."""
        up, down = gained.value, lost.value
        if up is None or down is None:
            return None
        # No case is both gained and lost, so the two shares move against each other.
        against = math.sqrt(up * down / ((1 - up) * (1 - down))) if up and down else 0

        def margin(one: float, other: float) -> float:
            return math.sqrt(one * one + other * other + 2 * against * one * other)

        below, above = margin(up - gained.low, lost.high - down), margin(gained.high - up, down - lost.low)
        return cls(up - down, max(-1, up - down - below), min(1, up - down + above))

    @property
    def within_noise(self) -> bool:
        return self.low <= 0 <= self.high


def _beta_quantile(share: float, a: float, b: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _beta_below(middle, a, b) < share else (low, middle)
    return high


def _beta_below(x: float, a: float, b: float) -> float:
    """The regularised incomplete beta function, by its continued fraction."""
    flipped = x > (a + 1) / (a + b + 2)  # The fraction converges quickly on one side only.
    if flipped:
        x, a, b = 1 - x, b, a
    fraction, upper, lower = 1.0, 1.0, 0.0
    for step in range(1, 100_000):
        m = step // 2
        term = (-(a + m) * (a + b + m) if step % 2 else m * (b - m)) * x / ((a + step - 1) * (a + step))
        upper, lower = (1 + term / upper) or _TINY, 1 / ((1 + term * lower) or _TINY)
        fraction *= upper * lower
        if step % 2 and abs(upper * lower - 1) < 1e-12:
            break
    scale = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + a * math.log(x) + b * math.log1p(-x)
    below = math.exp(scale) / (a * fraction)
    return 1 - below if flipped else below
