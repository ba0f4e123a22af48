"""Tests of stats.median. They report in a line each, since a small model loses its way in a traceback."""

import sys
from pathlib import Path

CASES = [([9, 1, 5], 5), ([4, 1, 3, 2], 2.5), ([120, 95, 30_000, 110, 101], 110), ([-7], -7), ([], "ValueError")]


def outcome(numbers):
    try:
        from stats import median

        return median(list(numbers))
    except Exception as error:
        return type(error).__name__


if not Path(__file__).with_name("stats.py").exists():
    sys.exit("stats.py does not exist yet")
failures = [f"median({numbers}) gave {got}, not {want}" for numbers, want in CASES if (got := outcome(numbers)) != want]
print("\n".join(failures) or f"all {len(CASES)} tests passed")
sys.exit(1 if failures else 0)
