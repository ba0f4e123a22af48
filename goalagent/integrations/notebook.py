"""Runs in a notebook: as a tree, live, as a DataFrame and as a plot."""

import contextvars
import threading
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from goalagent.agent.events import Event, GoalChanged, Notice, Spent, ToolFinished, ToolStarted, Verdict
from goalagent.base.errors import MissingExtraError
from goalagent.base.usage import Usage
from goalagent.continuation.records import Status
from goalagent.integrations.notebook_html import Node, tree_html, tree_text
from goalagent.runtime.goals import Goals
from goalagent.runtime.outbox import Finished, Raised, Started
from goalagent.runtime.run import Run
from goalagent.store.store import StoreLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_REDRAW_SECONDS = 0.2


def _require(module: str, feature: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(feature, "notebook") from error


def run_html(run: Run) -> str:
    """A run as a tree of goals, each with its verdicts. It has no scripts, and all text in it is escaped."""
    return tree_html(Node.of(run), run.budget)


def run_dataframe(run: Run) -> "DataFrame":
    """One row for each goal, parents first. Tokens and cost leave out the children's, so they can be summed."""
    pandas = _require("pandas", "A DataFrame")
    rows = []
    for depth, goal in _walk(run):
        own = _own_usage(goal)
        rows.append(
            {
                "id": goal.id,
                "parent_id": goal.parent_id,
                "depth": depth,
                "agent": goal.agent,
                "condition": goal.condition,
                "status": goal.status.value,
                "reason": goal.reason,
                "output": goal.output,
                "attempts": goal.attempts,
                "turns": goal.turns,
                "input_tokens": own.input_tokens,
                "output_tokens": own.output_tokens,
                "cost_usd": own.cost,
                "created_at": goal.created_at,
                "updated_at": goal.updated_at,
            }
        )
    frame: DataFrame = pandas.DataFrame(rows).astype({"cost_usd": float})
    return frame


def _walk(run: Run, depth: int = 0) -> list[tuple[int, Run]]:
    return [(depth, run), *(each for child in run.children for each in _walk(child, depth + 1))]


def _own_usage(run: Run) -> Usage:
    return run.usage.beyond(sum((child.usage for child in run.children), Usage()))


def plot_run(run: Run | str, store: StoreLike = None, *, view: "LiveView | None" = None) -> "Figure":
    """Plot each goal's timeline, and below it the tree's spend against its ceiling.

    The store keeps each goal's total, but not when each call was made. So spend is drawn call by call only with the
    `view` that watched the run, and otherwise a goal's whole spend is placed at its last change.
    """
    _require("matplotlib.pyplot", "A plot")
    from goalagent.integrations.notebook_plot import Lane, draw

    goals = Goals(store)
    stored = goals.get(run if isinstance(run, str) else run.id)
    watched = view.spent[:] if view else []
    lanes = []
    for depth, goal in _walk(stored):
        lanes.append(Lane(goal, depth, _own_usage(goal), goals.history(goal.id)))
    return draw(lanes, watched)


@dataclass(eq=False)
class LiveView:
    """Pass one as `on_event`, and the cell shows the tree as it works. It can watch `resume` in a later cell too.

    `id` is the run's, also after an interruption. `spent` is every model call that it has seen, for `plot_run`.
    """

    id: str | None = field(default=None, init=False)
    spent: list[Spent] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        self._display = _require("IPython.display", "A live view").display
        self._lock = threading.Lock()
        self._nodes: dict[str, Node] = {}
        self._handle: Any = None
        self._timer: threading.Timer | None = None

    def __call__(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Started | Finished):
                if isinstance(event, Started):
                    self._handle = None  # Each call shows itself in its own cell.
                self.id, self._budget = event.run.id, event.run.budget
                self._nodes = {node.id: node for node in Node.of(event.run).walk()}
                self._draw()
                if isinstance(event, Finished):
                    self._handle = None
            elif isinstance(event, Raised) and event.goal_id == self.id:
                root = self._nodes[event.goal_id]
                if not root.status.terminal and root.status is not Status.INTERRUPTED:
                    root.status, root.reason = Status.INTERRUPTED, f"it was stopped by {event.error}"
                self._draw()
            elif self.id and self._apply(event) and self._timer is None:
                # The kernel finds the cell that an update belongs to through the context.
                self._timer = threading.Timer(_REDRAW_SECONDS, contextvars.copy_context().run, [self._redraw])
                self._timer.daemon = True
                self._timer.start()

    def _apply(self, event: Event) -> bool:
        """Returns whether there is anything new to show."""
        node = self._nodes.get(event.goal_id)
        if node is None and isinstance(event, GoalChanged) and (parent := self._nodes.get(event.parent_id or "")):
            node = self._nodes[event.goal_id] = Node(event.goal_id, event.condition, event.status, parent=parent)
            parent.children.append(node)
        if node is None:
            return False
        match event:
            case GoalChanged():
                node.status, node.reason, node.attempts = event.status, event.reason, event.attempt
                node.activity = "being judged" if event.phase == "decision" else ""
            case ToolStarted():
                node.activity = f"calling {event.name}"
            case ToolFinished():
                node.activity = ""
            case Notice():
                node.activity = event.text
            case Verdict():
                node.verdicts.append(event)
            case Spent():
                self.spent.append(event)
                while node:
                    node.usage, node = node.usage + event.usage, node.parent
            case _:
                return False
        return True

    def _redraw(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():
                self._draw()

    def _draw(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        root = self._nodes[self.id or ""]
        shown = {"text/html": tree_html(root, self._budget), "text/plain": tree_text(root)}
        if self._handle:
            self._handle.update(shown, raw=True)
        else:
            self._handle = self._display(shown, raw=True, display_id=True)
