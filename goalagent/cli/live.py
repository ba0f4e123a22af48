"""Progress at a terminal: lines that stay, above an area that shows the present and is erased at the end."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from goalagent.agent import events
from goalagent.base.text import one_line
from goalagent.cli import wording
from goalagent.cli.progress import Goal, Progress
from goalagent.cli.screen import Line, Part, Screen, styled
from goalagent.continuation.records import Status
from goalagent.goal.verdicts import Outcome
from goalagent.runtime.run import Run

_FRAME_SECONDS = 0.1
_TREE_ROWS = 10
_TEXT_ROWS = 4
_TEXT_CHARACTERS = 1200
_BAR_CELLS = 20
_CHILDREN_IN_FULL = 20


def progress_for(screen: Screen, opening: Iterable[str] | None, *, priced: bool) -> Progress:
    live = screen.is_terminal and not screen.console.is_dumb_terminal
    return (LiveProgress if live else Progress)(screen, opening, priced=priced)


class LiveProgress(Progress):
    """An event only changes state. Drawing happens ten times a second, however many events there are."""

    def __init__(self, screen: Screen, opening: Iterable[str] | None, *, priced: bool) -> None:
        super().__init__(screen, opening, priced=priced)
        self._lock, self._over = threading.RLock(), threading.Event()
        self._waiting: list[Line] = []
        self._began = time.monotonic()
        self._spinner = Spinner("dots" if screen.console.encoding.startswith("utf") else "line", style="cyan")
        self._live = Live(console=screen.console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._drawer = threading.Thread(target=self._draw, name="goalagent-live", daemon=True)

    def __enter__(self) -> Self:
        self._drawer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._drawer.join()

    def _draw(self) -> None:
        with suppress(OSError), self._live:  # The terminal may close.
            while not self._over.wait(_FRAME_SECONDS):
                with self._lock:
                    self._live.update(Group(*self._rows()))
                self._flush()
                self._live.refresh()
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            lines, self._waiting = self._waiting, []
        self.screen.say(lines)

    def catch_up(self, top: Run) -> None:
        with self._lock:
            super().catch_up(top)

    def __call__(self, event: events.Event) -> None:
        with self._lock:
            lines = list(self.lines(event))
            if goal := self.goals.get(event.goal_id):
                _note(goal, event)
                if self._stays(goal, event):
                    self._waiting += lines

    def _stays(self, goal: Goal, event: events.Event) -> bool:
        """The tree shows what sub-goals are doing. Once there are many, only their troubles get lines as well."""
        few = len(self.goals) <= _CHILDREN_IN_FULL
        match event:
            case events.ToolStarted(name="delegate_subgoal"):
                return False
            case events.ToolStarted() | events.ToolFinished():
                return goal.parent is None
            case events.Verdict():
                return goal.parent is None or few or event.outcome is not Outcome.COMPLETE
            case events.GoalChanged():
                return few or event.status.terminal
        return True

    def _rows(self) -> Iterator[Text]:
        if self.run is None:
            return
        root, (width, height) = self.goals[self.run.id], self.screen.console.size
        spinner = self._spinner.render(time.monotonic())
        assert isinstance(spinner, Text)
        elapsed = timedelta(seconds=int(time.monotonic() - self._began))
        headline = spinner + styled((f" {elapsed} ", "dim"), (f"Attempt {root.attempt or 1}: ", "bold"), _doing(root))
        text = styled((root.text.strip(), "dim")).wrap(self.screen.console, max(10, width - 2))
        rows = [
            Text(),
            headline,
            *(Text("  ") + row for row in text[-_TEXT_ROWS:] if row),
            *self._tree(root, max(1, min(_TREE_ROWS, height - _TEXT_ROWS - 7)), width),
            *self._bars(root, self.run),
        ]
        for row in rows:
            yield self.screen.fit(_cut(row, width))

    def _tree(self, root: Goal, most: int, width: int) -> Iterator[Text]:
        """Goals that work come first, then those that rest, then the newest that have ended."""
        goals = [goal for goal in self.goals.values() if goal.parent]
        ranked = [
            *(goal for goal in goals if goal.status is Status.RUNNING),
            *(goal for goal in goals if goal.status is not Status.RUNNING and not goal.status.terminal),
            *(goal for goal in reversed(goals) if goal.status.terminal),
        ]
        shown: set[Goal] = set()
        for goal in ranked:
            if len(shown) >= most:
                break
            with_ancestors = shown | {each for each in _lineage(goal) if each.parent}
            shown = with_ancestors if len(with_ancestors) <= most else shown
        yield from _branches(root, shown, "  ", width)
        if len(shown) < len(goals):
            total = wording.count(len(goals), "sub-goal")
            yield styled((f"  {total}: {wording.tally(goal.status for goal in goals)}", "dim"))

    def _bars(self, root: Goal, run: Run) -> Iterator[Text]:
        tokens, cost, limits = root.usage.tokens, root.usage.cost or 0, run.limits
        shares, parts = [], [wording.count(tokens, "token")]
        if limits.max_tokens:
            shares.append(tokens / limits.max_tokens)
            parts = [f"{tokens:,} of {limits.max_tokens:,} tokens"]
        if limits.max_cost and (self.priced or cost):
            shares.append(cost / limits.max_cost)
            parts.append(f"{wording.dollars(cost)} of {wording.dollars(limits.max_cost)}")
        elif cost:
            parts.append(wording.dollars(cost))
        share = min(1, max(shares, default=0))
        full = round(share * _BAR_CELLS)
        bar = ("━" * full, "green" if share < 0.8 else "yellow"), ("─" * (_BAR_CELLS - full), "dim")
        yield styled("  ", *bar, f" {share:.0%}  ", (" · ".join(parts), "dim"))


def _lineage(goal: Goal | None) -> Iterator[Goal]:
    while goal:
        yield goal
        goal = goal.parent


def _note(goal: Goal, event: events.Event) -> None:
    match event:
        case events.Text():
            goal.text = (goal.text + event.text)[-_TEXT_CHARACTERS:]
        case events.ToolStarted():
            goal.calls[event.call_id], goal.text = wording.call_in_short(event.name, event.arguments), ""
        case events.ToolFinished():
            goal.calls.pop(event.call_id, None)
        case events.Verdict() | events.Notice():
            goal.text = ""
        case events.Spent():
            for each in _lineage(goal):
                each.usage += event.usage


def _doing(goal: Goal) -> str:
    if goal.status is Status.WAITING:
        unfinished = sum(not child.status.terminal for child in goal.children)
        return f"waiting for {wording.count(unfinished, 'sub-goal')}" if unfinished else "waiting"
    if goal.status is not Status.RUNNING or not goal.phase:
        return wording.state(goal.status)[0]
    if goal.phase == "decision":
        return "being judged"
    if goal.calls:
        return next(reversed(goal.calls.values()))
    return "writing" if goal.text else "thinking"


def _branches(goal: Goal, shown: set[Goal], stem: str, width: int) -> Iterator[Text]:
    children = [child for child in goal.children if child in shown]
    for child in children:
        branch, below = wording.BRANCHES[child is children[-1]]
        now: list[Part] = [(f" · {_doing(child)}", "dim")] if child.status is Status.RUNNING and child.phase else []
        head = styled((f"{stem}{branch}{child.number} ", "dim"), wording.state(child.status, 9), " ")
        tail = styled((f"  {wording.spend(child.usage)}", "dim"))
        room = max(10, min(width, 120) - head.cell_len - tail.cell_len)
        middle = styled(one_line(child.title, max(10, room * 3 // 5) if now else room), *now)
        yield head + _cut(middle, room, pad=True) + tail
        yield from _branches(child, shown, stem + below, width)


def _cut(text: Text, width: int, *, pad: bool = False) -> Text:
    text.truncate(width, overflow="ellipsis", pad=pad)
    return text
