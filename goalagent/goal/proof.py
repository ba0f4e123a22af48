"""Code's last word on a judge's verdict: `complete` stands only where its proof is really in the evidence."""

from collections.abc import Iterator, Sequence

from goalagent.base.text import as_reason, one_line
from goalagent.base.usage import Usage
from goalagent.goal.conditions import list_items, looks_back, unaccounted
from goalagent.goal.evidence import as_text, protected_paths
from goalagent.goal.exhibits import Exhibit, Origin, Section, was_observed
from goalagent.goal.quotes import Found, Quotable
from goalagent.goal.reading import Record
from goalagent.goal.verdicts import Criterion, EvaluationResult, Outcome

ANSWER_ALONE = "Proven from the answer alone."
"""Ends the reason of a goal that was completed with nothing observed in the world."""


def verify(
    condition: str,
    record: Record,
    shown: Sequence[Exhibit],
    claimed: Sequence[Criterion],
    outcome: Outcome,
    reason: str,
    usage: Usage,
) -> EvaluationResult:
    """A criterion stays met only if its quote is found in the right place, which then becomes its `source`."""
    places = _Places(shown)
    criteria, origins, gaps = [], set(), []
    for each in claimed:
        found = places.find(each)
        proven = each.met and (found is not None or each.about == "absence")
        if not proven:
            gaps.append(f"{one_line(each.requirement)} ({places.explain(each)})")
        if found is None:
            criteria.append(Criterion(each.requirement, each.about, each.quote * (each.about != "absence"), proven))
            continue
        origins.add(origin := found.exhibit.origin)
        about = "answer" if origin is Origin.ANSWER and each.about == "world" else each.about
        criteria.append(Criterion(each.requirement, about, found.quote, proven, found.exhibit.source))
    if outcome is not Outcome.COMPLETE:
        feedback = "Not yet proven:\n" + "\n".join(f"- {gap}" for gap in gaps) if gaps else None
        return EvaluationResult(outcome, as_reason(reason), feedback, usage=usage, criteria=tuple(criteria))

    missing = unaccounted(list_items(condition), claimed)
    criteria += map(Criterion, missing)
    gaps += (f"{one_line(item)} (the verdict does not account for it)" for item in missing)
    gaps = [*_vetoes(record), *gaps] or [*_lack_of_ground(condition, record, origins)]
    if gaps:
        outcome, reason = Outcome.CONTINUE, f"Not proven: {'; '.join(gaps)}."
    elif origins == {Origin.ANSWER}:
        reason = f"{reason[:1000].removesuffix('.')}. {ANSWER_ALONE}"
    return EvaluationResult(outcome, as_reason(reason), usage=usage, criteria=tuple(criteria))


def _vetoes(record: Record) -> Iterator[str]:
    for check in record.checks:
        if check.get("passed") is not True:
            yield f"the check {one_line(as_text(check.get('name')))} failed"
    for path in protected_paths({"changes": record.changes}):
        yield f"the protected file {one_line(path)} was changed"


def _lack_of_ground(condition: str, record: Record, origins: set[Origin]) -> Iterator[str]:
    if Origin.WORLD in origins:
        return
    if Origin.EARLIER in origins:
        if not looks_back(condition):
            yield "the only results quoted are from an earlier goal, so look again to show that they still hold"
    elif was_observed(record):
        yield "no tool result, check or workspace change was quoted, so show the outcome with a tool"
    elif Origin.ANSWER not in origins:
        yield "the verdict quotes no proof"


class _Places:
    def __init__(self, shown: Sequence[Exhibit]) -> None:
        def having(origin: Origin) -> Quotable:
            return Quotable(exhibit for exhibit in reversed(shown) if exhibit.origin is origin)

        # Of two places that hold a quote, the newer is named, and a result before a diff.
        world = [exhibit for exhibit in reversed(shown) if exhibit.origin is Origin.WORLD]
        world.sort(key=lambda exhibit: exhibit.section is Section.CHANGES)
        counts = Quotable(each for each in shown if each.origin is Origin.ANSWER and each.section is Section.FACTS)
        self._answer = Quotable((each for each in shown if each.origin is Origin.ANSWER), marks_count=True)
        self._world = Quotable(world), having(Origin.EARLIER), having(Origin.FACT), counts

    def find(self, criterion: Criterion) -> Found | None:
        places = {"world": self._world, "answer": (self._answer,), "absence": (*self._world, self._answer)}
        for place in places[criterion.about]:
            if found := place.find(criterion.quote):
                return found
        return None

    def explain(self, criterion: Criterion) -> str:
        if not criterion.met:
            return "not met"
        if not criterion.quote.strip():
            return "no proof was quoted"
        quote = repr(one_line(criterion.quote, 100))
        if criterion.about == "answer":
            return f"{quote} is not in the answer, or is too short to be proof"
        if self._answer.find(criterion.quote):
            return f"{quote} is only the agent's word"
        return f"{quote} is in no recorded result, or is too short to be proof"
