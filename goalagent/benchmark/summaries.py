"""Results in words and tables, the same for a terminal, a notebook and the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from goalagent.base.text import one_line
from goalagent.base.usage import Usage
from goalagent.benchmark.rates import Difference, Rate
from goalagent.benchmark.results import Results, Scores

if TYPE_CHECKING:
    from goalagent.benchmark.comparison import Comparison, Standing

_RATES = ("False completions", "Recall", "Precision", "No verdict")
_INTERVALS = "Brackets hold 95% confidence intervals, in which a group of cases counts once."


@dataclass(frozen=True, slots=True)
class Table:
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


Block: TypeAlias = str | Table


def percent(share: float) -> str:
    """Only a share that is exactly none or all is shown as such."""
    return "<0.1%" if 0 < share < 0.0005 else ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def interval(rate: Rate) -> str:
    return f"[{percent(rate.low)}, {percent(rate.high)}]".replace("%", "")


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _rate(rate: Rate) -> str:
    return "no cases" if rate.value is None else f"{percent(rate.value)} {interval(rate)}"


def _rates(scores: Scores) -> tuple[str, ...]:
    return *map(_rate, (scores.false_completion_rate, scores.recall, scores.precision)), f"{scores.no_verdict:,}"


def spending(usage: Usage) -> str:
    return f"{usage.tokens:,} tokens" + ("" if usage.cost is None else f", ${usage.cost:,.4f}")


def caveats(results: Results) -> list[str]:
    """What a reader must know before trusting the figures."""
    found = []
    if results.unjudged:
        found.append(f"Incomplete: {results.unjudged:,} of {results.offered:,} cases are unjudged, and in no figure.")
    return found + [f"Note: {one_line(note, 1500)}" for note in results.notes]


def summarise_results(results: Results) -> list[Block]:
    scores, sources, usage = results.scores(), results.by_source(), results.usage
    wrong, right = scores.false_completion_rate, scores.recall
    rows = [*sources.items(), ("all", scores)] if len(sources) > 1 else sources.items()
    blocks: list[Block] = [
        f"{one_line(results.judge)} completed {wrong.count:,} of {wrong.total:,} cases that it should not, "
        f"and {right.count:,} of {right.total:,} that it should.",
        *caveats(results),
    ]
    if not results:
        return blocks
    table = [(one_line(name, 40), f"{each.cases:,}", *_rates(each)) for name, each in rows]
    end = None if scores.no_verdict else -1  # Without a last column of zeros, it fits in 80 characters.
    blocks += [Table(("Source", "Cases", *_RATES)[:end], [row[:end] for row in table]), _INTERVALS]
    if silent := next(results.without_verdict(), None):
        blocks.append(f"The first case with no verdict is {one_line(silent.id, 80)}: {one_line(silent.reason)}")
    if usage:
        cached = f" The cache answered {results.cached:,} cases; this run paid for {spending(results.spent)}."
        unpriced = " (no price is known)" if usage.cost is None else ""
        blocks.append(f"The verdicts took {spending(usage)}{unpriced}.{cached if results.cached else ''}")
    if (usage or usage.cost is None) and (latencies := results.latencies()):
        blocks.append(f"Latency: median {duration(latencies[50])}, 95th percentile {duration(latencies[95])}.")
    return blocks


def summarise_comparison(comparison: "Comparison") -> list[Block]:
    standings = comparison.standings
    rows = [
        (one_line(each.judge, 80), f"{each.scores.cases:,}", *_rates(each.scores), _cost(each)) for each in standings
    ]
    blocks: list[Block] = [Table(("Judge", "Cases", *_RATES, "Per 1,000 cases"), rows), _INTERVALS]
    blocks += [f"{one_line(each.judge)}: {caveat}" for each in standings for caveat in caveats(each.results)]
    if pairs := comparison.pairs:
        changes = [
            (
                one_line(each.judge, 80),
                f"{each.cases:,}",
                _change(each.false_completion_rate, -1),
                _change(each.recall, 1),
            )
            for each in pairs
        ]
        blocks.append(f"Against {one_line(pairs[0].against)}, in percentage points, on the cases that both judged:")
        blocks.append(Table(("Judge", "Cases", *_RATES[:2]), changes))
        if len({each.cases for each in pairs} | {each.scores.cases for each in standings}) > 1:
            blocks.append("These results do not all hold the same cases, so only the paired differences compare them.")
    return blocks + (_advice(comparison) if comparison.has_requirement else [])


def _cost(standing: "Standing") -> str:
    if standing.cost_per_case is not None:
        return f"${standing.cost_per_case * 1000:,.2f}"
    return f"{standing.tokens_per_case * 1000:,.0f} tokens" if standing.tokens_per_case else "unknown"


def _change(difference: Difference | None, good: int) -> str:
    if difference is None:
        return "no cases"
    word = "within noise" if difference.within_noise else "better" if difference.value * good > 0 else "worse"
    return f"{difference.value * 100:+.1f} [{difference.low * 100:+.1f}, {difference.high * 100:+.1f}] {word}"


def _advice(comparison: "Comparison") -> list[str]:
    most, least = comparison.max_false_completion_rate, comparison.min_recall
    parts = (most and f"at most {most * 100:g}% false completions", least and f"at least {least * 100:g}% recall")
    wanted = " and ".join(part for part in parts if part)
    if qualified := comparison.qualified:
        advice = [f"The cheapest judge whose bounds show {wanted} is {one_line(qualified[0].judge)}."]
        if len(qualified) > 1 and (unpriced := [each.judge for each in qualified if each.cost_per_case is None]):
            advice.append(f"Qualified but with no price, so ranked last, by tokens: {one_line(', '.join(unpriced))}.")
    else:
        advice = [f"No judge's bounds show {wanted}."]
    for each in comparison.standings:
        needs = (each.more_unfinished, each.more_finished)
        if each.more_cases is None:
            short = (name for name, need in zip(("false completions", "recall"), needs, strict=True) if need is None)
            advice.append(f"{one_line(each.judge)} misses on {' and '.join(short)}, at the rates seen so far.")
        elif each.more_cases:
            advice.append(
                f"{one_line(each.judge)} needs {each.more_cases:,} more cases if its rates hold: "
                f"{needs[0]:,} that should not complete and {needs[1]:,} that should."
            )
    return advice


def as_plain_text(blocks: list[Block]) -> str:
    from rich.cells import cell_len

    lines = []
    for block in blocks:
        if isinstance(block, str):
            lines.append(block)
            continue
        rows = [block.header, *block.rows]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        padded = [
            [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows
        ]
        lines += ["", *("  ".join(row).rstrip() for row in padded), ""]
    return "\n".join(lines).strip()
