"""One judge's verdicts on a set of cases, and the figures that follow from them."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import chain
from typing import Any

import msgspec

from goalagent.base.errors import InvalidValueError, MissingExtraError
from goalagent.base.text import as_reason, scrub
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import Json
from goalagent.benchmark.cases import Case, fingerprint
from goalagent.benchmark.files import PathLike, Scratch, read_records, write_lines
from goalagent.benchmark.rates import Rate
from goalagent.goal.verdicts import Criterion, EvaluationResult

NO_VERDICT = "no_verdict"
OUTCOMES = ("complete", "continue", "blocked", NO_VERDICT)

_FORMAT = "goalagent-eval-1"
_SCHEMA = """
CREATE TABLE rows (
    source TEXT, id TEXT, grp TEXT, expected TEXT, outcome TEXT, digest TEXT,
    input_tokens INTEGER, output_tokens INTEGER, cost REAL, seconds REAL, cached INTEGER
);
CREATE UNIQUE INDEX by_case ON rows (source, id);
CREATE TABLE details (row TEXT);
"""
_SHOULD, _DID = "(expected = 'complete')", "(outcome = 'complete')"


class Row(msgspec.Struct, frozen=True, omit_defaults=True):
    """One judged case. Only a case that was judged wrongly, or got no verdict, keeps its condition and evidence."""

    source: str
    id: str
    group: str
    expected: str
    outcome: str
    digest: str
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    seconds: float | None
    cached: bool
    reason: str
    criteria: tuple[Criterion, ...] = ()
    condition: str | None = None
    evidence: Json = None

    @property
    def correct(self) -> bool:
        return (self.expected == "complete") == (self.outcome == "complete")


class _Header(msgspec.Struct):
    judge: str
    offered: int
    rows: int
    stopped: str | None
    notes: list[str]
    spent: Usage


@dataclass(frozen=True, slots=True)
class Scores:
    """The rates on some judged cases. One with no verdict has not completed."""

    cases: int
    false_completion_rate: Rate
    recall: Rate
    precision: Rate
    no_verdict: int

    def to_dict(self) -> dict[str, Json]:
        rates = {name: getattr(self, name) for name in ("false_completion_rate", "recall", "precision")}
        return {
            "cases": self.cases,
            **{name: rate.value for name, rate in rates.items()},
            "no_verdict": self.no_verdict,
            "intervals": {
                name: [round(rate.low, 6), round(rate.high, 6)] if rate.total else None for name, rate in rates.items()
            },
        }


class Results:
    """What a judge made of the cases. The rows are kept on disk, and iterating gives them.

    `stopped` is `limited`, `interrupted` or `error` if some cases are unjudged, and `notes` then says why. Such cases
    are in none of the figures. `usage` is what the verdicts cost, cached or not, and `spent` what this run paid.
    """

    def __init__(self, judge: str, offered: int) -> None:
        self.judge, self.offered = judge, offered
        self.stopped: str | None = None
        self.notes: list[str] = []
        self.spent = NO_USAGE
        self._db = Scratch(_SCHEMA)
        self._count = 0

    def record(
        self,
        case: Case,
        verdict: EvaluationResult | str,
        usage: Usage | None,
        *,
        seconds: float | None = None,
        cached: bool = False,
    ) -> None:
        """`verdict` may be the reason why there is none. `usage` is `None` where a model reported none."""
        if isinstance(verdict, EvaluationResult):
            outcome, reason, criteria = verdict.outcome.value, verdict.reason, tuple(verdict.criteria)
        else:
            outcome, reason, criteria = NO_VERDICT, verdict, ()
        known = NO_USAGE if usage is None else usage
        assert case.expected is not None
        row = Row(
            case.source,
            case.id,
            case.group,
            case.expected,
            outcome,
            fingerprint([case.condition, case.evidence]),
            known.input_tokens,
            known.output_tokens,
            known.cost if usage is None or usage else 0.0,
            seconds,
            cached,
            as_reason(reason),
            criteria,
        )
        if outcome == NO_VERDICT or not row.correct:
            row = msgspec.structs.replace(row, condition=case.condition, evidence=case.evidence)
        self._insert(row)

    def _insert(self, row: Row) -> None:
        self._db.execute(f"INSERT INTO rows VALUES ({','.join('?' * 11)})", msgspec.structs.astuple(row)[:11])
        self._db.execute("INSERT INTO details VALUES (?)", (scrub(json.dumps(msgspec.to_builtins(row))),))
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return self._rows("1", "source, id")

    def _lines(self, where: str, order: str) -> Iterator[str]:
        for (number,) in self._db.execute(f"SELECT rowid FROM rows WHERE {where} ORDER BY {order}"):
            yield self._db.execute("SELECT row FROM details WHERE rowid = ?", (number,)).fetchone()[0]

    def _rows(self, where: str, order: str) -> Iterator[Row]:
        return (msgspec.convert(json.loads(line), Row) for line in self._lines(where, order))

    def false_completions(self) -> Iterator[Row]:
        return self._rows(f"{_DID} AND NOT {_SHOULD}", "source, id")

    def misses(self) -> Iterator[Row]:
        """The finished work that got a verdict other than `complete`."""
        return self._rows(f"{_SHOULD} AND outcome IN ('continue', 'blocked')", "source, id")

    def without_verdict(self) -> Iterator[Row]:
        return self._rows(f"outcome = '{NO_VERDICT}'", "source, id")

    @property
    def unjudged(self) -> int:
        return self.offered - len(self)

    def scores(self, source: str | None = None) -> Scores:
        """The rates on all judged cases, or on those of one source."""
        where, values = ("1", ()) if source is None else ("source = ?", (source,))

        def rate(hit: str, among: str) -> Rate:
            query = f"SELECT sum({hit}), count(*) FROM rows WHERE {among} AND {where} GROUP BY grp"
            return Rate.of_groups(self._db.execute(query, values))

        query = f"SELECT count(*), total(outcome = '{NO_VERDICT}') FROM rows WHERE {where}"
        cases, silent = self._db.execute(query, values).fetchone()
        return Scores(cases, rate(_DID, f"NOT {_SHOULD}"), rate(_DID, _SHOULD), rate(_SHOULD, _DID), int(silent))

    def by_source(self) -> dict[str, Scores]:
        sources = self._db.execute("SELECT DISTINCT source FROM rows ORDER BY source").fetchall()
        return {source: self.scores(source) for (source,) in sources}

    def confusion(self) -> dict[str, dict[str, int]]:
        """For each label, how many cases got each outcome."""
        counts = Counter(self._db.execute("SELECT expected, outcome FROM rows"))
        labels = {"complete", "continue"} | {label for label, _ in counts}
        return {label: {each: counts[label, each] for each in OUTCOMES} for label in OUTCOMES if label in labels}

    @property
    def usage(self) -> Usage:
        """Its cost is `None` if that of any verdict is unknown."""
        query = "SELECT total(input_tokens), total(output_tokens), total(cost), total(cost IS NULL) FROM rows"
        input_tokens, output_tokens, cost, unknown = self._db.execute(query).fetchone()
        return Usage(int(input_tokens), int(output_tokens), cost=None if unknown else round(cost, 9))

    @property
    def cached(self) -> int:
        return int(self._db.execute("SELECT total(cached) FROM rows").fetchone()[0])

    def latencies(self) -> list[float]:
        """The seconds that a verdict took, at each percentile from 0 to 100. Empty for a batch."""
        (count,) = self._db.execute("SELECT count(seconds) FROM rows").fetchone()
        ranks = Counter(round((count - 1) * percent / 100) for percent in range(101))
        ordered = self._db.execute("SELECT seconds FROM rows WHERE seconds IS NOT NULL ORDER BY seconds")
        return [seconds for rank, (seconds,) in enumerate(ordered) for _ in range(ranks.get(rank, 0))]

    def shared_with(self, other: "Results") -> Iterator[tuple[str, bool, bool, bool]]:
        """For each case that both judged, by group: its group, whether it should complete, and whether each did.

        A case is known by its content and label, since default ids and sources change when a file is sorted or renamed.
        """
        copy = f"row_number() OVER (PARTITION BY digest, {_SHOULD} ORDER BY source, id)"
        query = f"SELECT grp, {_DID}, digest, {_SHOULD}, {copy} FROM rows"
        index = Scratch("CREATE TABLE theirs (grp, did, digest, should, copy, PRIMARY KEY (digest, should, copy))")
        index.executemany("INSERT INTO theirs VALUES (?, ?, ?, ?, ?)", other._db.execute(query))
        same = "SELECT did FROM theirs WHERE digest = ? AND should = ? AND copy = ?"
        for group, mine, digest, should, number in self._db.execute(f"{query} ORDER BY grp"):
            if theirs := index.execute(same, (digest, should, number)).fetchone():
                yield group, bool(should), bool(mine), bool(theirs[0])

    def to_dict(self) -> dict[str, Json]:
        """What `--json` prints."""
        latencies = [round(seconds, 6) for seconds in self.latencies()]
        return {
            "judge": self.judge,
            **self.scores().to_dict(),
            "unjudged": self.unjudged,
            "stopped": self.stopped,
            "notes": self.notes,
            "confusion": self.confusion(),
            "by_source": {source: scores.to_dict() for source, scores in self.by_source().items()},
            "usage": _usage_dict(self.usage),
            "spent": _usage_dict(self.spent if self.spent else replace(self.spent, cost=0.0)),
            "cached": self.cached,
            "latency_seconds": {"median": latencies[50], "p95": latencies[95]} if latencies else None,
        }

    def to_dataframe(self) -> Any:
        """A pandas row for each judged case. Raises `MissingExtraError` without pandas."""
        columns = [name for name in Row.__struct_fields__ if name not in ("digest", "condition", "evidence")]
        columns.insert(columns.index("outcome") + 1, "correct")
        return dataframe(([getattr(row, name) for name in columns] for row in self), columns)

    def save(self, path: PathLike) -> None:
        """Write JSON lines, which `load_results` reads."""
        header = _Header(self.judge, self.offered, len(self), self.stopped, self.notes, self.spent)
        first = json.dumps({"format": _FORMAT} | msgspec.to_builtins(header))
        write_lines(path, chain([first], self._lines("1", "source, id")))

    def save_report(self, path: PathLike) -> None:
        """Write a self-contained HTML page."""
        from goalagent.benchmark.report import results_page

        write_lines(path, [results_page(self)])

    def _repr_html_(self) -> str:
        from goalagent.benchmark.markup import blocks_html
        from goalagent.benchmark.summaries import summarise_results

        return blocks_html(summarise_results(self))

    def __repr__(self) -> str:
        from goalagent.benchmark.summaries import as_plain_text, summarise_results

        return as_plain_text(summarise_results(self))


def load_results(path: PathLike) -> Results:
    """Read what `Results.save` or `--out` wrote. Raises `InvalidValueError`."""
    records = read_records(path)
    place, first = next(records, (str(path), None))
    if not isinstance(first, dict) or first.get("format") != _FORMAT:
        raise InvalidValueError(f"{path} holds no saved results; write them with `goalagent eval run --out FILE`")
    try:
        header = msgspec.convert(first, _Header)
        results = Results(header.judge, header.offered)
        results.stopped, results.notes, results.spent = header.stopped, header.notes, header.spent
        for place, record in records:  # noqa: B007 (an error names it)
            results._insert(msgspec.convert(record, Row))
    except (msgspec.ValidationError, sqlite3.IntegrityError, UnicodeError) as error:
        raise InvalidValueError(f"{place}: not a line of saved results: {error}") from None
    if len(results) != header.rows:
        raise InvalidValueError(f"{path} should hold {header.rows:,} results, but holds {len(results):,}")
    return results


def dataframe(rows: Any, columns: list[str]) -> Any:
    try:
        pandas = import_module("pandas")
    except ImportError:
        raise MissingExtraError("to_dataframe", "notebook") from None
    return pandas.DataFrame(rows, columns=columns)


def _usage_dict(usage: Usage) -> dict[str, Json]:
    cost = usage.cost and round(usage.cost, 9)
    return {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "cost_usd": cost}
