"""The pieces of evidence that a judge is shown, each with its origin, from the most to the least important."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from itertools import chain, islice

from goalagent.base.text import one_line, scrub
from goalagent.goal.evidence import USER_MESSAGE, Change, Observation, as_text
from goalagent.goal.facts import answer_fact, is_test_file, is_write, world_facts
from goalagent.goal.reading import Record

FACT_SOURCE = "a recorded fact"
_NEWEST = 5
_MOST_PER_ROUND = 30


class Origin(Enum):
    """What a quote from an exhibit can prove."""

    WORLD = auto()
    EARLIER = auto()
    FACT = auto()  # About the world, but only in support of something observed.
    ANSWER = auto()
    CONTEXT = auto()  # Nothing.


class Section(IntEnum):
    """The order on the page."""

    CONTEXT = auto()
    CALLS = auto()
    DATA = auto()
    CHANGES = auto()
    CHECKS = auto()
    ANSWER = auto()
    FACTS = auto()


@dataclass(slots=True)
class Exhibit:
    """Only `body` is quotable. `weight` is its share of the room, where not everything fits."""

    section: Section
    number: int
    origin: Origin
    label: str
    body: str
    name: str = ""
    weight: int = 1
    call: Observation | None = None
    arguments: str = ""
    claim: str = ""

    @property
    def source(self) -> str:
        """Where it came from, for a person."""
        if self.call is None:
            return scrub(self.name)
        tool, arguments = as_text(self.call.get("tool")), self.call.get("arguments")
        if tool == USER_MESSAGE:
            what = "a message from the user"
        elif isinstance(arguments, dict):
            pairs = (f"{key}={_brief(value)}" for key, value in islice(arguments.items(), 4))
            what = f"{tool}({', '.join(pairs)}{', …' * (len(arguments) > 4)})"
        else:
            what = f"{tool}({_brief(arguments) if arguments else ''})"
        notes = ", failed" * bool(self.call.get("is_error")) + ", in an earlier goal" * (self.origin is Origin.EARLIER)
        return f"{one_line(scrub(what))}, call {self.number}{notes}"


def _brief(value: object) -> str:
    text = one_line(scrub(as_text(value)), 60)
    return repr(text) if isinstance(value, str) else text


def has_result(observation: Observation) -> bool:
    """A log may hold only what was tried, which says nothing of how it ended."""
    return "result" in observation or "is_error" in observation or "claim" in observation


def was_observed(record: Record) -> bool:
    """Whether a tool or a check ran for this goal, so that there is something better to quote than the answer."""
    return bool(record.checks or record.changes or record.data) or any(
        not each.get("earlier") and each.get("tool") != USER_MESSAGE and (each.get("result") or not each.get("claim"))
        for each in record.observations
    )


def exhibits(record: Record, previous: str) -> Iterator[Exhibit]:
    """Each is built when it is asked for, so what cannot be shown costs next to nothing."""
    if record.answer:
        yield Exhibit(Section.ANSWER, 0, Origin.ANSWER, "the agent's answer (a claim)", record.answer, "the answer", 8)
        label = "facts about the answer, counted by code"
        yield Exhibit(Section.FACTS, 1, Origin.ANSWER, label, answer_fact(record.answer), "the answer, as counted", 8)
    if facts := world_facts(record):
        label = "facts established by code"
        yield Exhibit(Section.FACTS, 0, Origin.FACT, label, "\n".join(facts), FACT_SOURCE, 8)
    if record.data:
        yield Exhibit(Section.DATA, 0, Origin.WORLD, "data recorded by the worker", record.data, "the worker's data", 8)
    for number, check in sorted(enumerate(record.checks), key=lambda pair: pair[1].get("passed") is True):
        name = one_line(as_text(check.get("name")), 300)
        body = f"{name}: {'passed' if check.get('passed') is True else 'FAILED'}\n{as_text(check.get('output'))}"
        yield Exhibit(Section.CHECKS, number, Origin.WORLD, "check", body.rstrip(), f"check: {name}", 2)
    calls, changes = _calls(record.observations), _changes(record.changes)
    yield from islice(calls, _NEWEST)
    for number, (label, text, weight) in enumerate(
        (
            ("the user's task (context, not proof)", record.task, 4),
            ("the agent's instructions (context, not proof)", record.instructions, 1),
            ("the previous verdict (context, not proof)", previous, 1),
        )
    ):
        if text:
            yield Exhibit(Section.CONTEXT, number, Origin.CONTEXT, label, text, weight=weight)
    while turn := [*islice(calls, 3), *islice(changes, 1)]:
        yield from turn


def _calls(observations: list[Observation]) -> Iterator[Exhibit]:
    last = len(observations)
    newest = range(last, 0, -1)
    rounds = (
        newest[:_NEWEST],
        (n for n in newest if observations[n - 1].get("tool") in (USER_MESSAGE, "ask_user")),
        (n for n in newest if observations[n - 1].get("is_error")),
        (n for n in newest if is_write(observations[n - 1])),
    )
    seen = set()
    for number in chain(*(islice(each, _MOST_PER_ROUND) for each in rounds), newest):
        if number not in seen:
            seen.add(number)
            yield _call(number, observations[number - 1], newest=number > last - _NEWEST)


def _call(number: int, observation: Observation, *, newest: bool) -> Exhibit:
    tool, failed = one_line(as_text(observation.get("tool")), 100), observation.get("is_error")
    body, claim = as_text(observation.get("result")), as_text(observation.get("claim"))
    if has_result(observation) and not (failed or claim) and (not body or body.isspace()):
        body = "(succeeded with no output)"
    origin = Origin.EARLIER if observation.get("earlier") else Origin.WORLD
    label = f"call {number}{' (EARLIER goal)' * (origin is Origin.EARLIER)}: {tool}"
    if tool == "delegate_subgoal" and body and not failed:
        label += " (the result is the proof that was verified for the sub-goal)"
    weight = 4 if newest else 2 if failed else 1
    arguments = as_text(observation.get("arguments") or None)
    return Exhibit(Section.CALLS, number, origin, label, body, "", weight, observation, arguments, claim)


def _changes(changes: list[Change]) -> Iterator[Exhibit]:
    def rank(pair: tuple[int, Change]) -> tuple[bool, bool]:
        return not pair[1].get("protected"), not is_test_file(as_text(pair[1].get("path")))

    for number, change in sorted(enumerate(changes), key=rank):
        what = one_line(f"{change.get('kind', 'modified')} {change.get('path')}", 300)
        label = "change to a PROTECTED file" if change.get("protected") else "workspace change"
        body = f"{what}\n{as_text(change.get('diff'))}".rstrip()
        yield Exhibit(Section.CHANGES, number, Origin.WORLD, label, body, f"change: {what}", 2)
