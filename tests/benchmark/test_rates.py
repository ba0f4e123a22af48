import random
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goalagent.benchmark.rates import Difference, Rate

TRIALS = 1000
SIZES = {"single": [1] * 60, "even": [5] * 30, "uneven": [1] * 30 + [4] * 10 + [25] * 2}
shared = cache(lambda rate: rate)  # Equal rates then work out their bounds once.


@pytest.mark.parametrize(
    ("count", "total", "low", "high"),
    [(0, 100, 0, 1 - 0.025**0.01), (5, 10, 0.187086, 0.812914), (1, 10, 0.002529, 0.445016), (20, 20, 0.025**0.05, 1)],
)
def test_independent_cases_get_the_exact_binomial_interval(count, total, low, high):
    rate = Rate.of_groups([(1, 1)] * count + [(0, 1)] * (total - count))
    assert (rate.low, rate.high) == pytest.approx((low, high), abs=1e-6)


def test_more_cases_of_the_same_groups_do_not_narrow_it():
    assert Rate.of_groups([(0, 50)] * 10).high == pytest.approx(Rate.of_groups([(0, 1)] * 10).high)


@given(st.lists(st.integers(1, 3000).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))), min_size=1))
def test_an_interval_holds_its_rate_and_is_never_a_point(groups):
    rate = Rate.of_groups(groups)
    assert 0 <= rate.low <= rate.value <= rate.high <= 1
    assert rate.low < rate.high


def draws(rng, size, together):
    """Uniform numbers, each of which is its group's own with the chance `together`."""
    common = rng.random()
    return [common if rng.random() < together else rng.random() for _ in range(size)]


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("together", [0.5, 1])
@pytest.mark.parametrize("truth", [0.01, 0.1, 0.5])
def test_intervals_cover_the_true_rate(sizes, together, truth):
    rng, covered = random.Random(7), 0
    for _ in range(TRIALS):
        rate = shared(Rate.of_groups((sum(x < truth for x in draws(rng, n, together)), n) for n in SIZES[sizes]))
        covered += rate.low <= truth <= rate.high
    assert covered >= 0.94 * TRIALS  # 95%, less the simulation's own noise.


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(("up", "down"), [(0.02, 0.02), (0.3, 0.3), (0.15, 0.01)])
def test_paired_intervals_cover_the_true_difference(sizes, up, down):
    rng, covered = random.Random(7), 0
    for _ in range(TRIALS):
        groups = [draws(rng, size, 1) for size in SIZES[sizes]]
        gained = shared(Rate.of_groups((sum(x < up for x in each), len(each)) for each in groups))
        lost = shared(Rate.of_groups((sum(x > 1 - down for x in each), len(each)) for each in groups))
        difference = Difference.paired(gained, lost)
        covered += difference.low <= up - down <= difference.high
    assert covered >= 0.94 * TRIALS


def test_the_cases_needed_are_the_fewest_that_suffice():
    assert Rate(0, 50, 50).more_needed(0.02) == 133  # 0.98 ** 183 is the first power below 0.025.
    assert Rate(0, 100, 50).more_needed(0.02) == 266
    assert Rate(0, 0, 0).more_needed(0.02) == 183
    assert Rate(0, 183, 183).more_needed(0.02) == 0
    assert Rate(2, 100, 100).more_needed(0.02) is None
