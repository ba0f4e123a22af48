"""Figures as Markdown."""

from collections.abc import Iterable


def table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    head = list(head)
    return "\n".join([_row(head), "|" + "---|" * len(head), *map(_row, rows)])


def _row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def figure(value: float) -> str:
    """About three significant digits."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def duration(seconds: float) -> str:
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(seconds * 1000)} ms"


def megabytes(size: float) -> str:
    return f"{figure(size / 1e6)} MB"


def outcome(met: bool) -> str:
    return "met" if met else "**missed**"


def hardware(machine: dict) -> str:
    return (
        "Measured on {date}: {cpu}, {cores} cores, {memory_gib} GiB, {system}, {file_system}, "
        "load {load} at the start; Python {python}, SQLite {sqlite}."
    ).format(**machine)
