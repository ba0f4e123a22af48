"""Time goalagent's commands and calls at a usual size and at ten times that: `python -m evals.speed.wide`."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from evals.speed import harness
from evals.speed.tables import duration, figure, hardware, megabytes, outcome, table

TIMES = 10
_SLACK = 1.5  # Single timings vary by nearly this much.
_NOTICEABLE_SECONDS = 0.05
_LONGEST_DELAY_SECONDS = 0.05
_FLAT_MEMORY = 1.1
_NOT_TIMES = ("repeats", "peak_bytes", "longest_delay", "early_bytes", "late_bytes")


class Case(NamedTuple):
    """`growth` is how much more work the larger size asks for."""

    module: str
    size: int
    unit: str
    growth: int = TIMES


CASES = {
    "stored": Case("stores", 10_000, "goals stored", growth=1),
    "mapped": Case("stores", 1000, "items"),
    "service": Case("stores", 1000, "goals served"),
    "resumed": Case("turns", 1000, "turns"),
    "watched": Case("turns", 200, "turns, watched"),
    "served": Case("turns", 100, "turns over loopback"),
    "wrapped": Case("turns", 10, "turns in another framework"),
    "workspace": Case("files", 10_000, "files"),
    "output": Case("files", 100, "MB of output"),
    "cases": Case("files", 500, "cases"),
}


def measure(parts: list[str], seconds_each: float) -> dict:
    plan = {
        (name, size): partial(harness.in_process, f"wide_cases.{CASES[name].module}:{name}", size=size)
        for name in parts
        for size in (CASES[name].size, CASES[name].size * TIMES)
    }
    return {"cases": harness.repeat(plan, seconds_each)}


def _rows(case: Case, small: dict, large: dict) -> Iterator[list[str]]:
    for name in (name for name in small if name not in _NOT_TIMES):
        growth = large[name] / small[name]
        steep = growth > case.growth * _SLACK and large[name] > _NOTICEABLE_SECONDS
        yield [
            name,
            duration(small[name]),
            duration(large[name]),
            f"{'**{}x**' if steep else '{}x'}".format(figure(growth)),
        ]
    peaks = small["peak_bytes"], large["peak_bytes"]
    yield ["Peak memory", *map(megabytes, peaks), f"{figure(peaks[1] / peaks[0])}x"]


def _service(goals: str, figures: dict) -> str:
    delay, early, late = figures["longest_delay"], figures["early_bytes"], figures["late_bytes"]
    memory = f"{megabytes(early)}, then {megabytes(late)}"
    return table(
        [f"While serving {int(goals):,} goals", "Target", "Result", ""],
        [
            [
                "The longest that a timer on the same loop waits",
                f"under {duration(_LONGEST_DELAY_SECONDS)}",
                duration(delay),
                outcome(delay < _LONGEST_DELAY_SECONDS),
            ],
            [
                "Memory after a fifth of them, and after all",
                f"within {_FLAT_MEMORY - 1:.0%}",
                memory,
                outcome(late <= early * _FLAT_MEMORY),
            ],
        ],
    )


def render(results: dict) -> str:
    blocks = []
    for name, sizes in results["cases"].items():
        case, ((few, small), (many, large)) = CASES[name], sizes.items()
        head = [
            case.unit[0].upper() + case.unit[1:],
            f"{int(few):,}",
            f"{int(many):,}",
            f"Growth (job: {case.growth}x)",
        ]
        blocks.append(table(head, [*_rows(case, small, large), ["Repeats", small["repeats"], large["repeats"], ""]]))
        if name == "service":
            blocks.append(_service(many, large))
    return "\n\n".join([*blocks, hardware(results["machine"])])


if __name__ == "__main__":
    harness.main("speed-wide", __doc__, list(CASES), measure, render, 8)
