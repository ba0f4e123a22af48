"""A run's events as lines that stay: all that a log gets, and what scrolls by at a terminal."""

from collections.abc import Iterable, Iterator
from typing import Self

from goalagent.agent.events import ChecksRan, Event, GoalChanged, Notice, ToolFinished, ToolStarted, Verdict
from goalagent.base.text import one_line
from goalagent.cli import wording
from goalagent.cli.screen import Line, Screen, line
from goalagent.continuation.records import Status
from goalagent.runtime.outbox import Started
from goalagent.runtime.run import Run


class Progress:
    """An `on_event` for one stretch of work. `opening` follows the first line, and `run` is how the run began."""

    def __init__(self, screen: Screen, opening: Iterable[str] | None, *, priced: bool) -> None:
        self.screen, self.priced, self._opening = screen, priced, opening
        self.run: Run | None = None
        self._known: set[str] = set()
        self._calls: dict[tuple[str, str], str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __call__(self, event: Event) -> None:
        self.screen.say(self.lines(event))

    def lines(self, event: Event) -> Iterator[Line]:
        who = "" if self.run is None or event.goal_id == self.run.id else f"[{event.goal_id}] "
        match event:
            case Started(run=run):
                self.run, self._known = run, {each.id for each in wording.descendants(run)}
                yield from self._first_lines(run)
            case Notice() if self._opening is not None or not event.text.startswith("Workspace "):
                yield line(one_line(event.text, 600), lead=(who, "dim"))
            case ToolStarted():
                yield line(wording.call_in_short(event.name, event.arguments), lead=(f"{who}  → ", "dim"))
            case ToolFinished(is_error=True):
                yield line(one_line(f"{event.name}: {event.result}", 160), lead=wording.mark(False, f"{who}  "))
            case ChecksRan():
                for each in event.results:
                    lead = (f"{who}  · ", "yellow") if each.not_yet else wording.mark(each.passed, f"{who}  ")
                    yield line(f"check {one_line(each.name, 80)}", (f" ({each.summary})", "dim"), lead=lead)
            case Verdict():
                yield from wording.verdict_lines(event, who)
            case GoalChanged() if who and event.goal_id not in self._known:
                self._known.add(event.goal_id)
                yield line("Sub-goal: ", one_line(event.condition), lead=(who, "dim"))
            case GoalChanged(status=Status.FAILED | Status.CANCELLED) if who:
                yield line(wording.state(event.status), f": {one_line(event.reason, 300)}", lead=(who, "dim"))

    def _first_lines(self, run: Run) -> Iterator[Line]:
        if self._opening is not None:
            yield line(("Goal ", "bold"), (run.id, "bold cyan"), f": {one_line(run.condition)}")
            yield from (line(each) for each in self._opening)
            yield line(f"Limits: {wording.limits_in_words(run.limits, priced=self.priced)}")
