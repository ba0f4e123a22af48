"""Where a goal stands, as users read it."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from goalagent.agent import journal
from goalagent.agent.events import Verdict
from goalagent.agent.turn import QUESTION, pending_calls
from goalagent.base.usage import Usage
from goalagent.base.values import Json
from goalagent.continuation import tables
from goalagent.continuation.records import IN_STAGE, RUNNER_STOPPED, TERMINAL, Execution, Status
from goalagent.goal.verdicts import Criterion
from goalagent.orchestration import accounts, spawns
from goalagent.orchestration.ledger import Pool, pool_of
from goalagent.runtime import resting, runs
from goalagent.runtime.runs import RunRow
from goalagent.store.transaction import Tx

_UNDER_WAY = IN_STAGE | {Status.READY, Status.WAITING}
_LIMITS = ("max_tokens", "max_cost", "max_attempts", "max_turns", "max_time")


@dataclass(frozen=True, slots=True)
class PendingCall:
    """A tool call that waits for a person. Pass its `id` to `resume`, in `approve` or `deny`."""

    id: str
    goal_id: str
    name: str
    arguments: Json


@dataclass(frozen=True, slots=True)
class RunLimits:
    """The limits in force. Tokens, dollars and time are the whole tree's. `None` is unlimited."""

    max_tokens: int | None = None
    max_cost: float | None = None
    max_attempts: int | None = None
    max_turns: int | None = None
    max_time: float | None = None


@dataclass(frozen=True, slots=True)
class RunSummary:
    """One line of a list of runs. `usage` is the whole tree's."""

    id: str
    status: Status
    reason: str
    condition: str
    usage: Usage
    created_at: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """A goal and its descendants, at one moment.

    `output` is the proven answer, so it is `None` unless the goal has completed; a fan-out's is a list with each
    item's. `usage` includes the judge's and the descendants'. `pending` holds the descendants' calls too.
    """

    id: str
    status: Status
    reason: str
    output: Any
    attempts: int
    usage: Usage
    children: tuple["Run", ...] = field(repr=False)
    condition: str = field(repr=False)
    task: str | None = field(repr=False)
    agent: str | None = field(repr=False)
    parent_id: str | None = field(repr=False)
    turns: int = field(repr=False)
    verdicts: tuple[Verdict, ...] = field(repr=False)
    question: str | None = field(repr=False)
    pending: tuple[PendingCall, ...] = field(repr=False)
    withheld: tuple[str, ...] = field(repr=False)
    limits: RunLimits = field(repr=False)
    budget: Pool | None = field(repr=False)
    items: int | None = field(repr=False)
    created_at: datetime = field(repr=False)
    updated_at: datetime = field(repr=False)

    @property
    def proof(self) -> tuple[Criterion, ...]:
        """The criteria of the latest verdict, each with its quote and where that was found."""
        return self.verdicts[-1].criteria if self.verdicts else ()

    @property
    def limit(self) -> str | None:
        """The name of the limit to raise, if the run is `limited`."""
        name = self.reason.partition(" ")[0]
        return name if self.status is Status.LIMITED and name in _LIMITS else None

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with one row for each goal of the tree."""
        from goalagent.integrations.notebook import run_dataframe

        return run_dataframe(self)

    def _repr_html_(self) -> str:
        from goalagent.integrations.notebook import run_html

        return run_html(self)

    def to_dict(self) -> dict[str, Json]:
        """What `--json` prints."""
        from pydantic_core import to_jsonable_python

        usage = self.usage
        waiting = {"question": self.question, "pending": to_jsonable_python(self.pending)}
        return {
            "id": self.id,
            "status": self.status.value,
            "reason": self.reason,
            "output": to_jsonable_python(self.output),
            "attempts": self.attempts,
            "usage": {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "cost_usd": usage.cost},
            "children": [child.to_dict() for child in self.children],
        } | {name: value for name, value in waiting.items() if value}


def _shown_state(goal: Execution, abandoned: bool) -> tuple[Status, str]:
    """Reading changes nothing, so a goal whose runner has died is only shown as interrupted."""
    if abandoned and goal.status in _UNDER_WAY and not resting.awaits_resume(goal):
        return Status.INTERRUPTED, RUNNER_STOPPED
    if goal.status is Status.PAUSED:
        return goal.status, "paused on request"
    return goal.status, goal.reason


def _is_abandoned(row: RunRow | None) -> bool:
    return row is not None and not row.settings.detached and not row.claimed


def _condition(goal: Execution) -> str:
    return str(goal.controller_state.get("condition", "")) if isinstance(goal.controller_state, dict) else ""


def read_summary(tx: Tx, id: str) -> RunSummary:
    root = tables.load(tx, id)
    status, reason = _shown_state(root, root.status in _UNDER_WAY and _is_abandoned(runs.find(tx, id)))
    return RunSummary(id, status, reason, _condition(root), tables.tree_usage(tx, id), root.created_at)


def read_run(tx: Tx, id: str) -> Run:
    top = tables.load(tx, id)
    return _Reader(tx, top).build(top, spawns.find(tx, id))


class _Reader:
    def __init__(self, tx: Tx, top: Execution) -> None:
        row = runs.find(tx, top.root_id)
        self._tx, self._abandoned, self._settings = tx, _is_abandoned(row), row.settings if row else None
        goals = tables.subtree(tx, top) if top.parent_id else tables.tree(tx, top.id)
        self._goals = {goal.id: goal for goal in goals}
        self._parents = {goal.parent_id for goal in self._goals.values()}
        self._pool = pool_of(accounts.account(tx, top.pool)) if top.pool else None

    def build(self, goal: Execution, spawn: spawns.Spawn | None) -> Run:
        tx, pool, settings = self._tx, self._pool, self._settings
        own = spawns.of_parent(tx, goal.id) if goal.id in self._parents else []
        children = tuple(self.build(self._goals[each.id], each) for each in own)
        status, reason = _shown_state(goal, self._abandoned and not (goal.parent_id and goal.status is Status.WAITING))
        block = goal.block if goal.status not in TERMINAL else None
        pending = [PendingCall(goal_id=goal.id, **call) for call in pending_calls(goal)]
        items = settings.items if settings and not goal.parent_id else None
        outputs = [child.output for child in children] + [None] * ((items or 0) - len(children))
        return Run(
            id=goal.id,
            status=status,
            reason=reason,
            output=goal.output if items is None else outputs,
            attempts=goal.accounting.attempts,
            usage=sum((child.usage for child in children), goal.accounting.usage),
            children=children,
            condition=_condition(goal),
            task=spawn.goal.objective if spawn else settings.task if settings else None,
            agent=spawn.agent if spawn else None,
            parent_id=goal.parent_id,
            turns=goal.accounting.turns,
            verdicts=tuple(
                Verdict(goal.id, each.attempt, each.outcome, each.reason, each.criteria, each.verified, at=each.at)
                for each in journal.verdicts(tx, goal.id)
            ),
            question=block.data if block and block.kind == QUESTION else None,
            pending=(*pending, *(call for child in children for call in child.pending)),
            withheld=spawn.withheld if spawn else (),
            limits=RunLimits(
                pool.max_tokens if pool else None,
                pool.max_cost if pool else None,
                goal.limits.max_attempts,
                goal.limits.max_turns,
                settings.max_time if settings else None,
            ),
            budget=pool,
            items=items,
            created_at=goal.created_at,
            updated_at=goal.updated_at,
        )


def with_typed_output(run: Run, validate: Any) -> Run:
    """Turn the stored JSON of a completed goal, or of each completed item, into its output type."""
    if run.items is None:
        return replace(run, output=validate(run.output)) if run.status is Status.COMPLETED else run
    children = tuple(with_typed_output(child, validate) for child in run.children)
    return replace(run, children=children, output=[child.output for child in children] + run.output[len(children) :])
