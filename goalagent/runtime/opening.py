"""The two transactions that set a run going: the one that creates it, and the one that resumes it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from goalagent.agent import journal
from goalagent.agent.entries import Consent, Entry, Heard
from goalagent.agent.turn import pending_calls
from goalagent.base.errors import AlreadyExistsError, InvalidValueError, StateError, TooLargeError
from goalagent.base.text import scrub
from goalagent.base.values import check_positive
from goalagent.continuation import tables
from goalagent.continuation.engine import describe_raise, raise_limits
from goalagent.continuation.moves import Moves
from goalagent.continuation.records import TERMINAL, Execution, Grant, Limits, Target
from goalagent.goal.state import prepare
from goalagent.orchestration import accounts
from goalagent.orchestration.ledger import check_ceiling, raise_ceiling
from goalagent.orchestration.spawner import MAX_OBJECTIVE_CHARS
from goalagent.runtime import resting, runs
from goalagent.runtime.settings import Settings
from goalagent.runtime.tree import CONTROLLER, WORKER

_TARGET = Target("goal", "agent")
_WHAT_MAKES_A_GOAL = ("task", "checks", "output_schema", "context", "after", "items_digest")


@dataclass(frozen=True, slots=True)
class NewRun:
    id: str
    condition: str
    settings: Settings
    limits: Limits
    grant: Grant
    max_tokens: int | None
    max_cost: float | None
    entries: list[Entry]

    def create(self, moves: Moves) -> Execution:
        tx, id, setup = moves.tx, self.id, prepare(self.condition)
        accounts.create_pool(tx, id, self.max_tokens, self.max_cost)
        state, given = setup.controller_state, setup.work_input
        root = moves.create(id, _TARGET, WORKER, CONTROLLER, state, given, self.limits, self.grant, pool=id)
        accounts.give_owner(tx, id, id)
        runs.add(tx, id, moves.now.timestamp(), self.settings)
        if self.entries:
            journal.append(tx, id, self.entries)
        return root

    def require_same(self, root: Execution, row: runs.RunRow | None) -> None:
        """An id may be used again only for the same goal."""
        if row is None or root.controller_state["condition"] != self.condition:
            differing = ["condition"]
        else:
            differing = [
                name for name in _WHAT_MAKES_A_GOAL if getattr(row.settings, name) != getattr(self.settings, name)
            ]
            if getattr(row.settings.workspace, "root", None) != getattr(self.settings.workspace, "root", None):
                differing.append("workspace")
        if differing:
            what = ", ".join(differing).replace("items_digest", "list of items")
            raise AlreadyExistsError(f"the id {self.id!r} is in use for a goal with another {what}; choose another id")


@dataclass(frozen=True, slots=True)
class Resumption:
    """What a person brings to a resting run. `approve` and `deny` hold ids of pending calls, or are true for all.

    "All" is those of the goal `under` and its descendants, or without one the whole tree's.
    `agent` is the settings of the agent that resumes it.
    """

    message: str | None = None
    approve: bool | frozenset[str] = False
    deny: bool | frozenset[str] = False
    max_tokens: int | None = None
    max_cost: float | None = None
    max_attempts: int | None = None
    max_turns: int | None = None
    max_time: float | None = None
    agent: Settings | None = None
    under: str | None = None

    @classmethod
    def of(cls, message: str | None, approve: Any, deny: Any, **rest: Any) -> "Resumption":
        """From what a caller gave. Raises `InvalidValueError`."""
        given = cls(check_text(message, "the message"), _as_ids(approve, "approve"), _as_ids(deny, "deny"), **rest)
        check_ceiling(given.max_tokens, given.max_cost)
        check_positive(given.max_time, "max_time")
        return given

    @property
    def answers(self) -> bool:
        return bool(self.message or self.approve or self.deny)

    def apply(self, moves: Moves, root: Execution) -> None:
        if root.status in TERMINAL:
            raise StateError("resume", root.status, root.phase)
        tx, row = moves.tx, runs.load(moves.tx, root.id)
        settings = row.settings
        notes = [raise_ceiling(tx, root.id, self.max_tokens, self.max_cost, adding=True)]
        amended: dict[str, Any] = _taken_over(settings, self.agent) if self.agent else {}
        if self.max_cost:
            amended["needs_price"] = True
        if self.max_time:
            notes.append(describe_raise({"max_time": (settings.max_time or 0, self.max_time)}))
            amended["max_time"] = self.max_time
        if amended:
            runs.amend(tx, root.id, **amended)
        if settings.items is not None and (self.max_attempts or self.max_turns):
            raise InvalidValueError("a fan-out's max_attempts and max_turns are each item's, and cannot be changed")
        limits, note = raise_limits(root.limits, {"max_attempts": self.max_attempts, "max_turns": self.max_turns})
        self._answer(moves, root, settings)
        if note := "; ".join(filter(None, (*notes, note))):
            root = moves.top_up(root, limits, note)
        resting.wake_all(moves, root)

    def _answer(self, moves: Moves, root: Execution, settings: Settings) -> None:
        waiting = {
            call["id"]: goal.id
            for goal in tables.tree(moves.tx, root.id, open_only=True)
            for call in pending_calls(goal)
        }
        named = {id for ids in (self.approve, self.deny) if not isinstance(ids, bool) for id in ids}
        if unknown := named - waiting.keys():
            raise InvalidValueError(f"no pending call of {root.id} has the id {', '.join(sorted(unknown))}")
        top, every = self.under or root.id, set(waiting)
        if top != root.id:
            subtree = {goal.id for goal in tables.subtree(moves.tx, moves.load(top))}
            every = {id for id, goal_id in waiting.items() if goal_id in subtree}
        if not every and (self.approve is True or self.deny is True):
            raise InvalidValueError(f"no call of {top} is waiting for approval")
        approved, denied = (every - named if ids is True else set(ids or ()) for ids in (self.approve, self.deny))
        if approved & denied:
            raise InvalidValueError("a call cannot be both approved and denied")
        for id in sorted(approved | denied):
            journal.append(moves.tx, waiting[id], [Consent(id, id in approved, (id in denied and self.message) or "")])
        if self.message and not denied:
            if settings.items is not None:
                raise InvalidValueError("a fan-out has no conversation of its own to take a message")
            journal.append(moves.tx, root.id, [Heard(self.message)])


def _taken_over(run: Settings, agent: Settings) -> dict[str, Any]:
    """Of a run's rules and those of the agent that goes on with it, the stricter hold. A new model is remembered."""
    changes: dict[str, Any] = {"approve": run.approve | agent.approve}
    if (old := run.workspace) and (new := agent.workspace) and old != new and old.root == new.root:
        changes["workspace"] = replace(
            old,
            protect=_stricter(old.protect, new.protect),
            hide=_stricter(old.hide, new.hide),
            read_only=old.read_only or new.read_only,
            shell=old.shell and new.shell,
            unconfined=old.unconfined and new.unconfined,
        )
    if run.recipe and agent.recipe and not run.detached:
        changes["recipe"] = agent.recipe
    return {name: value for name, value in changes.items() if value != getattr(run, name)}


def _stricter(old: tuple[str, ...], new: tuple[str, ...]) -> tuple[str, ...]:
    """The patterns of both lists, with only the exceptions (`!`) that both make."""
    kept = (each for each in old if not each.startswith("!") or each in new)
    return (*kept, *(each for each in new if not each.startswith("!") and each not in old))


def check_text(text: str | None, name: str) -> str | None:
    if text is not None and not isinstance(text, str):
        raise InvalidValueError(f"{name} must be text, not {type(text).__name__}")
    if text and len(text) > MAX_OBJECTIVE_CHARS:
        raise TooLargeError(f"{name} has {len(text):,} characters and the limit is {MAX_OBJECTIVE_CHARS:,}")
    return scrub(text.strip()) or None if text else None


def _as_ids(calls: Any, name: str) -> bool | frozenset[str]:
    """One pending call, its id, several of either, or true for all."""
    if calls is None or isinstance(calls, bool):
        return bool(calls)
    several = calls if isinstance(calls, Iterable) and not isinstance(calls, str) else [calls]
    ids: list[Any] = [getattr(each, "id", each) for each in several]
    if not all(isinstance(id, str) for id in ids):
        raise InvalidValueError(f"{name} takes calls from run.pending, their ids, or True for all of them")
    return frozenset(ids)
