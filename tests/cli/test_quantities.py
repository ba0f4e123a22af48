import math

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from goalagent.cli.quantities import Age, Count, Dollars, Seconds


@pytest.mark.parametrize(
    ("kind", "value", "spellings"),
    [
        (Count, 500_000, ["500000", "500_000", "500,000", "500k", "500 K", "0.5M", "5e5", " 500000 "]),
        (Dollars, 2.5, ["2.5", "$2.50", "2.50$", "2.50 USD"]),
        (Seconds, 5400, ["5400", "5400s", "90m", "90 min", "1.5h", "1h30m", "1h 30m"]),
        (Age, 14 * 86400, ["14d", "2w", "14 days"]),
    ],
)
def test_numbers_as_people_type_them(kind, value, spellings):
    assert {kind()(text) for text in spellings} == {value}


@pytest.mark.parametrize(
    ("kind", "spellings"),
    [
        (Count, ["500.000", "1,5", "1,5k", "0,500", "1.5", "500 000", "1.2345k", "5 tokens"]),
        (Dollars, ["2,50", "1,500", "€2", "2k"]),
        (Seconds, ["1:30", "1h30", "10ms", "1,5h"]),
        (Age, ["30", "3mo", "1e99d"]),
    ],
)
def test_what_is_ambiguous_or_no_amount_is_refused(kind, spellings):
    for text in [*spellings, "", "nan", "inf", "0", "0s", "-1", "-1d", "1e999", "²"]:
        with pytest.raises(click.BadParameter, match="such as"):
            kind()(text)


@given(st.integers(1, 10**15))
def test_a_count_reads_back_in_every_grouping(number):
    assert {Count()(format(number, style)) for style in ("", ",", "_")} == {number}


@given(st.sampled_from([Count, Dollars, Seconds, Age]), st.text("0123456789.,_ekmhd$-+ ", max_size=12))
def test_whatever_is_accepted_is_finite_and_above_zero(kind, text):
    try:
        number = kind()(text)
    except click.BadParameter:
        return
    assert 0 < number < math.inf and "-" not in text.replace("e-", "")
