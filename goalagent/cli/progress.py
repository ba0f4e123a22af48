"""A run's events as lines that stay: all that a log gets, and what scrolls by at a terminal."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from goalagent.agent.events import ChecksRan, Event, GoalChanged, Notice, ToolFinished, ToolStarted, Verdict
from goalagent.base.text import one_line
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.cli import wording
from goalagent.cli.screen import Line, Screen, line
from goalagent.continuation.records import Status
from goalagent.runtime.outbox import Started
from goalagent.runtime.run import Run


@dataclass(slots=True, eq=False)
class Goal:
    """What is known of one goal. `number` is its place in the tree, such as 2.1, and `usage` includes its children."""

    number: str
    title: str
    status: Status
    parent: "Goal | None" = None
    children: list["Goal"] = field(default_factory=list)
    usage: Usage = NO_USAGE
    attempt: int = 0
    phase: str = "work"
    calls: dict[str, str] = field(default_factory=dict)
    text: str = ""


class Progress:
    """An `on_event` for one stretch of work. `run` is how it began.

    `opening` follows the first line. It is `None` where the run goes on after an answer, and needs no introduction.
    """

    def __init__(self, screen: Screen, opening: Iterable[str] | None, *, priced: bool) -> None:
        self.screen, self.priced, self._opening = screen, priced, opening
        self.run: Run | None = None
        self.goals: dict[str, Goal] = {}
        self._checked: set[str] = set()
        self._verdicts_seen: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __call__(self, event: Event) -> None:
        self.screen.say(self.lines(event))

    def lines(self, event: Event) -> Iterator[Line]:
        if isinstance(event, Started):
            self.run = event.run
            self._adopt(event.run)
            yield from self._first_lines(event.run)
        elif isinstance(event, GoalChanged) and event.goal_id not in self.goals and event.parent_id in self.goals:
            goal = self._add(event.goal_id, event.parent_id, event.condition, event.status)
            yield line((f"Sub-goal {event.goal_id}: ", "dim"), goal.title, lead=(f"[{goal.number}] ", "dim"))
        if known := self.goals.get(event.goal_id):
            yield from self._lines_about(known, event)

    def _lines_about(self, goal: Goal, event: Event) -> Iterator[Line]:
        who = f"[{goal.number}] " if goal.parent else ""
        match event:
            case Notice() if self._opening is not None or not event.text.startswith("Workspace "):
                yield line(one_line(event.text, 1000), lead=(who, "dim"))
            case ToolStarted():
                yield line(wording.call_in_short(event.name, event.arguments), lead=(f"{who}  → ", "dim"))
            case ToolFinished(is_error=True):
                yield line(one_line(f"{event.name}: {event.result}", 160), lead=wording.mark(False, f"{who}  "))
            case ChecksRan():
                self._checked.add(event.goal_id)
                for each in event.results:
                    lead = (f"{who}  · ", "yellow") if each.not_yet else wording.mark(each.passed, f"{who}  ")
                    yield line(f"check {one_line(each.name, 80)}", (f" ({each.summary})", "dim"), lead=lead)
            case Verdict():
                if event.goal_id in self._checked:  # Their results have just had lines of their own.
                    self._checked.remove(event.goal_id)
                    event = replace(event, criteria=tuple(each for each in event.criteria if each.source != "check"))
                yield from wording.verdict_lines(event, who)
            case GoalChanged():
                if who and event.status is not goal.status and event.status in (Status.FAILED, Status.CANCELLED):
                    yield line(wording.state(event.status), f": {one_line(event.reason, 300)}", lead=(who, "dim"))
                goal.status, goal.phase, goal.attempt = event.status, event.phase, event.attempt

    def _first_lines(self, run: Run) -> Iterator[Line]:
        if self._opening is not None:
            yield line(("Goal ", "bold"), (run.id, "bold cyan"), f": {one_line(run.condition)}")
            yield from (line(each) for each in self._opening)
            yield line(f"Limits: {wording.limits_in_words(run.limits, priced=self.priced)}")

    def _add(self, id: str, parent_id: str | None, title: str, status: Status) -> Goal:
        parent = self.goals.get(parent_id or "")
        number = f"{parent.number}.{len(parent.children) + 1}".lstrip(".") if parent else ""
        goal = self.goals[id] = Goal(number, one_line(title), status, parent)
        if parent:
            parent.children.append(goal)
        return goal

    def _adopt(self, top: Run) -> None:
        for run in (top, *wording.descendants(top)):
            goal = self.goals.get(run.id) or self._add(run.id, run.parent_id, run.condition, run.status)
            goal.usage, goal.attempt, self._verdicts_seen[run.id] = run.usage, run.attempts, len(run.verdicts)

    def catch_up(self, top: Run) -> None:
        """Report what has changed in a run that another process works on, whose events do not come here."""
        if self.run is None:
            self(Started(top.id, top))
        for run in (top, *wording.descendants(top)):
            self(GoalChanged(run.id, run.status, "", run.reason, run.attempts, run.condition, run.parent_id))
            for verdict in run.verdicts[self._verdicts_seen.get(run.id, 0) :]:
                self(verdict)
        self._adopt(top)
