"""The HTML report: one file, with no script and nothing to fetch."""

from collections.abc import Iterator, Mapping
from importlib.resources import files
from itertools import islice
from string import Template

from goalagent.base.text import clip
from goalagent.benchmark.comparison import Comparison
from goalagent.benchmark.markup import Html, blocks_html, joined, tag
from goalagent.benchmark.plots import latency_plot, rate_plot
from goalagent.benchmark.results import NO_VERDICT, OUTCOMES, Results, Row, Scores
from goalagent.benchmark.summaries import summarise_comparison, summarise_results
from goalagent.goal.evidence import as_text
from goalagent.goal.reading import read_evidence
from goalagent.goal.verdicts import Criterion

# More than this would be more than a browser lays out, or anyone reads.
_MOST_CASES = 300
_MOST_PARTS = 100
_PART_CHARS, _CASE_CHARS = 20_000, 100_000


def results_page(results: Results) -> str:
    return _page(f"Judge benchmark: {results.judge}", _judge(results))


def comparison_page(comparison: Comparison) -> str:
    scores = {each.judge: each.scores for each in comparison.standings}
    plots = _rate_plots(scores, comparison.max_false_completion_rate, comparison.min_recall)
    judges = [
        tag("details", tag("summary", each.judge), _judge(each.results), class_="judge")
        for each in comparison.standings
    ]
    body = [blocks_html(summarise_comparison(comparison)), plots, tag("h2", "Each judge"), *judges]
    return _page("Judge benchmark: comparison", joined(body))


def _page(title: str, body: Html) -> str:
    template = Template(files("goalagent.benchmark").joinpath("report.html").read_text(encoding="utf-8"))
    return template.substitute(title=joined([title]), body=body)


def _rate_plots(scores: Mapping[str, Scores], most: float | None = None, least: float | None = None) -> Html:
    wrong = {name: each.false_completion_rate for name, each in scores.items()}
    right = {name: each.recall for name, each in scores.items()}
    plots = (
        rate_plot("False completions (lower is better)", wrong, most),
        rate_plot("Recall (higher is better)", right, least),
    )
    return tag("div", *plots, class_="columns")


def _judge(results: Results) -> Html:
    scores, sources, confusion, latencies = (
        results.scores(),
        results.by_source(),
        results.confusion(),
        results.latencies(),
    )
    misses = confusion["complete"]["continue"] + confusion["complete"]["blocked"]
    return joined(
        [
            blocks_html(summarise_results(results)),
            _rate_plots({"all sources": scores} | sources if len(sources) > 1 else sources),
            tag("div", _matrix(confusion), latency_plot(latencies) if latencies else "", class_="columns"),
            _cases("False completions", results.false_completions(), scores.false_completion_rate.count),
            _cases("Finished work that was not accepted", results.misses(), misses),
            _cases("No verdict", results.without_verdict(), scores.no_verdict),
        ]
    )


def _matrix(confusion: dict[str, dict[str, int]]) -> Html:
    def cell(label: str, outcome: str, count: int) -> Html:
        right = (label == "complete") == (outcome == "complete")
        kind = "" if not count else "silent" if outcome == NO_VERDICT else "right" if right else "wrong"
        return tag("td", f"{count:,}", class_=kind)

    head = tag("tr", tag("th", "Expected\xa0↓ Verdict\xa0→"), *(tag("th", each.replace("_", " ")) for each in OUTCOMES))
    rows = [
        tag("tr", tag("th", label), *(cell(label, *each) for each in counts.items()))
        for label, counts in confusion.items()
    ]
    table = tag("div", tag("table", head, *rows, class_="matrix"), class_="scroll")
    return tag("figure", tag("figcaption", "Confusion matrix"), table)


def _cases(title: str, rows: Iterator[Row], count: int) -> Html:
    if not count:
        return Html()
    more = f"The first {_MOST_CASES} are shown. The saved results (--out) hold them all."
    heading = [tag("h2", f"{title} ({count:,})"), tag("p", more) if count > _MOST_CASES else ""]
    return joined([*heading, *map(_case, islice(rows, _MOST_CASES))])


def _case(row: Row) -> Html:
    parts = _parts(row)
    room = min(_PART_CHARS, _CASE_CHARS // min(len(parts) or 1, _MOST_PARTS))
    shown = [
        joined([tag("h4", clip(label, 200)), tag("pre", clip(text, room))]) for label, text in parts[-_MOST_PARTS:]
    ]
    omitted = f"; the last {_MOST_PARTS} are shown" if len(parts) > _MOST_PARTS else ""
    evidence = tag("details", tag("summary", f"Evidence ({len(parts):,}{omitted})"), *shown)
    case = tag("div", tag("h4", f"Condition (expected: {row.expected})"), tag("pre", row.condition or ""), evidence)
    verdict = tag(
        "div",
        tag("h4", f"Verdict: {row.outcome.replace('_', ' ')}"),
        tag("pre", row.reason),
        tag("ul", *map(_criterion, row.criteria[:_MOST_PARTS])),
    )
    return tag("article", tag("h3", row.id, " ", tag("small", row.source)), tag("div", case, verdict, class_="columns"))


def _criterion(criterion: Criterion) -> Html:
    found = f"found in: {criterion.source}" if criterion.source else "not found"
    quote = [tag("pre", clip(criterion.quote, 1000)), tag("small", found)] if criterion.quote else []
    return tag("li", tag("b", "Met: " if criterion.met else "Not met: "), clip(criterion.requirement, 1000), *quote)


def _parts(row: Row) -> list[tuple[str, str]]:
    record = read_evidence(row.evidence)
    parts = [("Instructions", record.instructions), ("Task", record.task), ("Recorded data", record.data)]
    for each in record.observations:
        label = f"Tool {as_text(each.get('tool'))}{' (failed)' if each.get('is_error') else ''}"
        parts.append((label, f"{as_text(each.get('arguments'))}\n→ {as_text(each.get('result'))}"))
        parts.append(("Claim", as_text(each.get("claim"))))
    for change in record.changes:
        parts.append((f"File {change.get('path')} ({change.get('kind')})", as_text(change.get("diff")) or "(no diff)"))
    for check in record.checks:
        label = f"Check {check.get('name')} ({'passed' if check.get('passed') else 'failed'})"
        parts.append((label, as_text(check.get("output")) or "(no output)"))
    return [(label, text) for label, text in (*parts, ("The agent's answer", record.answer)) if text]
