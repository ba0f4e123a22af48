"""Telling judges apart, and choosing the cheapest that is good enough."""

import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from goalagent.base.errors import InvalidValueError
from goalagent.base.values import Json
from goalagent.benchmark.files import PathLike, write_lines
from goalagent.benchmark.rates import Difference, Rate
from goalagent.benchmark.results import Results, Scores, dataframe, load_results


@dataclass(frozen=True, slots=True)
class Pair:
    """A judge against the first one, on the `cases` that both judged. A rate with no cases has no difference."""

    judge: str
    against: str
    cases: int
    false_completion_rate: Difference | None
    recall: Difference | None


@dataclass(frozen=True, slots=True)
class Standing:
    """One judge against the requirement.

    `more_unfinished` and `more_finished` are the further cases of each kind that would prove it at the rates seen so
    far. They are 0 where it is proven, and `None` where the rate itself falls short.
    """

    judge: str
    results: Results
    scores: Scores
    cost_per_case: float | None
    tokens_per_case: float
    more_unfinished: int | None
    more_finished: int | None

    @property
    def more_cases(self) -> int | None:
        if self.more_unfinished is None or self.more_finished is None:
            return None
        return self.more_unfinished + self.more_finished


@dataclass(frozen=True, slots=True, repr=False)
class Comparison:
    standings: tuple[Standing, ...]
    pairs: tuple[Pair, ...]
    max_false_completion_rate: float | None
    min_recall: float | None

    @property
    def has_requirement(self) -> bool:
        return self.max_false_completion_rate is not None or self.min_recall is not None

    @property
    def qualified(self) -> list[Standing]:
        """The judges whose confidence bounds meet the requirement, cheapest first, and those with no price last."""
        return sorted(
            (each for each in self.standings if self.has_requirement and each.more_cases == 0),
            key=lambda each: (math.inf if each.cost_per_case is None else each.cost_per_case, each.tokens_per_case),
        )

    @property
    def choice(self) -> str | None:
        return next((each.judge for each in self.qualified), None)

    def _judge_dict(self, each: Standing) -> dict[str, Json]:
        costs = {"cost_per_case_usd": each.cost_per_case, "tokens_per_case": each.tokens_per_case}
        needs = {"meets": each.more_cases == 0, "more_cases_needed": each.more_cases} if self.has_requirement else {}
        return {"judge": each.judge, **each.scores.to_dict(), "unjudged": each.results.unjudged, **costs, **needs}

    def to_dict(self) -> dict[str, Json]:
        """What `--json` prints."""

        def described(difference: Difference | None) -> Json:
            return difference and asdict(difference) | {"within_noise": difference.within_noise}

        return {
            "judges": [self._judge_dict(each) for each in self.standings],
            "differences": [
                asdict(pair)
                | {"false_completion_rate": described(pair.false_completion_rate), "recall": described(pair.recall)}
                for pair in self.pairs
            ],
            "required": {"false_completion_rate": self.max_false_completion_rate, "recall": self.min_recall},
            "choice": self.choice,
        }

    def to_dataframe(self) -> Any:
        """A pandas row for each judge. Raises `MissingExtraError` without pandas."""
        rows = [self._judge_dict(each) for each in self.standings]
        for row in rows:
            for name, interval in row.pop("intervals").items():
                row[f"{name}_low"], row[f"{name}_high"] = interval or (None, None)
        return dataframe(rows, list(rows[0]))

    def save_report(self, path: PathLike) -> None:
        """Write a self-contained HTML page, with each judge's own report in it."""
        from goalagent.benchmark.report import comparison_page

        write_lines(path, [comparison_page(self)])

    def _repr_html_(self) -> str:
        from goalagent.benchmark.markup import blocks_html
        from goalagent.benchmark.summaries import summarise_comparison

        return blocks_html(summarise_comparison(self))

    def __repr__(self) -> str:
        from goalagent.benchmark.summaries import as_plain_text, summarise_comparison

        return as_plain_text(summarise_comparison(self))


def compare(
    results: Results | PathLike | Iterable[Results | PathLike],
    *,
    max_false_completion_rate: float | None = None,
    min_recall: float | None = None,
) -> Comparison:
    """Pair each of the results, or files of them, with the first, and hold all to a requirement given as shares.

    Raises `InvalidValueError` for results that have no case in common.
    """
    for name, share in (("the false completion rate", max_false_completion_rate), ("recall", min_recall)):
        if share is not None and not (isinstance(share, int | float) and 0 < share < 1):
            raise InvalidValueError(f"{name} to require is a share above 0 and below 1, such as 0.05, not {share!r}")
    given = [results] if isinstance(results, Results | str | os.PathLike) else results
    loaded = [each if isinstance(each, Results) else load_results(each) for each in given]
    if not loaded or not all(loaded):
        raise InvalidValueError("there is nothing to compare: each of the results needs a judged case")
    seen: Counter[str] = Counter()
    standings = []
    for each in loaded:
        seen[each.judge] += 1
        name = each.judge if seen[each.judge] == 1 else f"{each.judge} #{seen[each.judge]}"
        scores, usage = each.scores(), each.usage
        standings.append(
            Standing(
                name,
                each,
                scores,
                None if usage.cost is None else usage.cost / len(each),
                usage.tokens / len(each),
                scores.false_completion_rate.more_needed(max_false_completion_rate) if max_false_completion_rate else 0,
                scores.recall.opposite.more_needed(1 - min_recall) if min_recall else 0,
            )
        )
    pairs = tuple(_pair(each, standings[0]) for each in standings[1:])
    return Comparison(tuple(standings), pairs, max_false_completion_rate, min_recall)


def _pair(one: Standing, first: Standing) -> Pair:
    # For each kind of case, how many groups had so many gained and lost of so many.
    shapes: dict[bool, Counter[tuple[int, int, int]]] = {False: Counter(), True: Counter()}
    for _, rows in groupby(one.results.shared_with(first.results), key=lambda row: row[0]):
        counts = Counter((should, mine - theirs) for _, should, mine, theirs in rows)
        for should, shape in shapes.items():
            gained, lost = counts[should, 1], counts[should, -1]
            shape[gained, lost, gained + lost + counts[should, 0]] += 1
    cases, differences = 0, []
    for shape in shapes.values():
        gains = Rate.of_groups((gained, size) for gained, _, size in shape.elements())
        losses = Rate.of_groups((lost, size) for _, lost, size in shape.elements())
        cases += gains.total
        differences.append(Difference.paired(gains, losses))
    if not cases:
        raise InvalidValueError(f"{one.judge} and {first.judge} have no case in common; run both on the same cases")
    return Pair(one.judge, first.judge, cases, *differences)
