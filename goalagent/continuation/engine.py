"""The engine's public calls."""

import asyncio
import builtins
import os
import time
from base64 import b32hexencode
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from goalagent.base.calls import call
from goalagent.base.clock import Clock, utc_now
from goalagent.base.errors import ConflictError, InvalidValueError, StateError
from goalagent.base.values import MAX_AMOUNT, Json, check_count, check_id, check_positive, check_reason, copy_payload
from goalagent.continuation import tables
from goalagent.continuation.advancing import Advancer
from goalagent.continuation.handlers import Action, Decision, Handlers
from goalagent.continuation.moves import Hooks, Moves
from goalagent.continuation.records import (
    IN_STAGE,
    TERMINAL,
    Activation,
    Execution,
    Grant,
    HandlerRef,
    HistoryEntry,
    Limits,
    Phase,
    Progress,
    Signal,
    Status,
    Target,
    as_member,
    check_kind,
    in_utc,
)
from goalagent.continuation.stages import Host
from goalagent.store.store import StoreLike, as_store
from goalagent.store.transaction import Tx

T = TypeVar("T")

LEASE_SECONDS = 30.0


def random_id() -> str:
    """Sixteen characters: the second, then 48 random bits. Goals of one moment thus share the pages of each index."""
    return b32hexencode(int(time.time()).to_bytes(4) + os.urandom(6)).decode().lower()


@dataclass(frozen=True, slots=True)
class Driven:
    """Where `drive` stopped, and why: `terminal`, the resting status, `gate`, `quantum` or `no_progress`."""

    execution: Execution
    stop: str
    advances: int


def raise_limits(limits: Limits, higher: dict[str, Any]) -> tuple[Limits, str]:
    """The limits with those in `higher` raised, and a note of what changed."""
    changes = {name: value for name, value in higher.items() if value is not None}
    if unknown := changes.keys() - {field.name for field in fields(Limits)}:
        raise InvalidValueError(f"there is no limit called {', '.join(sorted(unknown))}")
    raised = replace(limits, **changes)
    return raised, describe_raise({name: (getattr(limits, name), getattr(raised, name)) for name in changes})


def describe_raise(limits: dict[str, tuple[Any, Any]]) -> str:
    """Say how each limit goes from its old value to its new. Raises `InvalidValueError` if one would be lowered."""
    for name, (old, new) in limits.items():
        if old is None or new < old:
            raise InvalidValueError(
                f"{name} is {'unlimited' if old is None else old} and can only be raised, not set to {new}"
            )
    return "; ".join(f"{name} raised from {old} to {new}" for name, (old, new) in limits.items() if new != old)


class Engine:
    """Moves executions through their lifecycle. Nothing runs unless the host calls it.

    Control calls take an optional `revision`, and raise `ConflictError` if the execution has moved on from it.
    `on_change` is called with each execution that this engine has changed, after the commit.
    """

    def __init__(
        self,
        store: StoreLike,
        *,
        clock: Clock | Callable[[], datetime] = utc_now,
        new_id: Callable[[], str] = random_id,
        lease_seconds: float = LEASE_SECONDS,
        hooks: Hooks | None = None,
        on_change: Callable[[Execution], None] | None = None,
    ) -> None:
        check_positive(lease_seconds or 0, "lease_seconds")
        now = clock.now if isinstance(clock, Clock) else clock
        self.store, self.lease_seconds = as_store(store), lease_seconds
        read_clock = now if now is utc_now else lambda: in_utc(now(), "the clock's time")
        self.clock: Callable[[], datetime] = read_clock
        self.new_id: Callable[[], str] = lambda: check_id(new_id())
        hooks = hooks or Hooks()
        self.moves: Callable[[Tx], Moves] = lambda tx: Moves(tx, read_clock(), hooks, on_change)
        self._advancer = Advancer(self.store, self.moves, self.new_id, lease_seconds)

    async def create(
        self,
        *,
        target: Target,
        worker: HandlerRef,
        controller: HandlerRef,
        id: str | None = None,
        controller_state: Json = None,
        input: Json = None,
        limits: Limits | None = None,
        grant: Grant | None = None,
        pool: str | None = None,
    ) -> Execution:
        """Raises `AlreadyExistsError` for an id in use, and `NotFoundError` for a pool that does not exist."""
        new_id = self.new_id() if id is None else check_id(id)
        limits, grant = limits or Limits(), grant or Grant()
        check_kind(target, Target, "target")
        check_kind(worker, HandlerRef, "worker")
        check_kind(controller, HandlerRef, "controller")
        check_kind(limits, Limits, "limits")
        check_kind(grant, Grant, "grant")
        if pool is not None:
            check_id(pool)
        state, input = copy_payload(controller_state, "the controller's state"), copy_payload(input, "the input")
        return await self.store.write(
            lambda tx: self.moves(tx).create(new_id, target, worker, controller, state, input, limits, grant, pool=pool)
        )

    async def get(self, id: str) -> Execution:
        return await self.store.read(lambda tx: tables.load(tx, id))

    async def list(
        self, *, status: Status | None = None, parent_id: str | None = None, limit: int | None = None
    ) -> builtins.list[Execution]:
        """Newest first."""
        check_count(limit, "limit")
        wanted = None if status is None else as_member(Status, status, "a status")
        parent = parent_id and check_id(parent_id)
        return await self.store.read(lambda tx: tables.select(tx, wanted, parent, limit or MAX_AMOUNT), large=True)

    async def history(self, id: str) -> builtins.list[HistoryEntry]:
        return await self.store.read(lambda tx: tables.history(tx, id))

    async def advance(self, id: str, revision: int, handlers: Handlers) -> Execution:
        """Run at most one work stage and its decision. A handler's exception leaves the execution `interrupted`."""
        return (await self.step(id, revision, handlers, Host()))[0]

    async def step(self, id: str, revision: int, handlers: Handlers, host: Host) -> tuple[Execution, object]:
        """`advance`, also giving what the last handler returned or raised."""
        check_kind(revision, int, "revision")
        check_kind(handlers, Handlers, "handlers")
        execution, outcome = await self._advancer.run_stage(id, revision, handlers, host)
        if execution.status is Status.READY and execution.phase is Phase.DECISION:
            try:
                return await self._advancer.run_stage(id, execution.revision, handlers, host)
            except ConflictError:  # It was paused or cancelled between the two stages.
                return await self.get(id), None
        return execution, outcome

    async def drive(
        self,
        id: str,
        revision: int,
        handlers: Handlers,
        max_advances: int,
        gate: Callable[[Execution], Any] | None = None,
    ) -> Driven:
        """Advance repeatedly. `gate` is asked before each advance."""
        check_kind(revision, int, "revision")
        check_count(max_advances, "max_advances")
        execution = await self.get(id)
        if execution.revision != revision:
            raise ConflictError(revision, execution.revision)
        advances, stalled = 0, False
        while execution.status is Status.READY:
            if stalled or advances == max_advances:
                return Driven(execution, "no_progress" if stalled else "quantum", advances)
            if gate and not await call(gate, execution):
                return Driven(execution, "gate", advances)
            execution, outcome = await self.step(id, execution.revision, handlers, Host())
            advances += 1
            if isinstance(outcome, Decision) and outcome.action is Action.CONTINUE:
                work = execution.last_attempt and execution.last_attempt.work
                progress = work.progress if work and outcome.progress is Progress.UNKNOWN else outcome.progress
                stalled = progress is Progress.UNCHANGED
        return Driven(execution, "terminal" if execution.status in TERMINAL else execution.status.value, advances)

    async def control(self, id: str, move: Callable[[Moves, Execution], T], revision: int | None = None) -> T:
        """Apply `move` to an execution, in one transaction."""
        check_count(revision, "revision", least=0)

        def apply(tx: Tx) -> T:
            moves = self.moves(tx)
            return move(moves, moves.load(id, revision))

        return await self.store.write(apply)

    async def pause(self, id: str, revision: int | None = None) -> Execution:
        """Pause an execution and its descendants."""
        return await self.control(id, Moves.pause, revision)

    async def resume(self, id: str, revision: int | None = None) -> Execution:
        """Return a paused execution and its descendants to where they were."""
        return await self.control(id, Moves.resume, revision)

    async def cancel(self, id: str, revision: int | None = None, *, reason: str = "cancelled on request") -> Execution:
        """Cancel an execution and its unfinished descendants."""
        check_reason(reason)
        return await self.control(id, lambda moves, execution: moves.cancel(execution, reason), revision)

    async def fail(self, id: str, reason: str, revision: int | None = None) -> Execution:
        """End an execution now, revoking any lease."""
        check_reason(reason)
        return await self.control(id, lambda moves, execution: moves.fail(execution, reason), revision)

    async def top_up(self, id: str, revision: int | None = None, **new_limits: Any) -> Execution:
        """Raise limits, named as in `Limits`. A `limited` execution with none left used up becomes `ready`."""
        return await self.control(
            id, lambda moves, execution: moves.top_up(execution, *raise_limits(execution.limits, new_limits)), revision
        )

    async def resolve_block(self, id: str, payload: Json = None, revision: int | None = None) -> Execution:
        payload = copy_payload(payload, "the payload")
        return await self.control(id, lambda moves, execution: moves.resolve_block(execution, payload), revision)

    async def retry_work(self, id: str, revision: int | None = None) -> Execution:
        return await self.control(id, lambda moves, execution: moves.apply(execution, "retry_work"), revision)

    async def retry_decision(self, id: str, revision: int | None = None) -> Execution:
        return await self.control(id, lambda moves, execution: moves.apply(execution, "retry_decision"), revision)

    async def signal(self, id: str, signal: Signal, revision: int | None = None) -> Execution:
        """Store a signal, once for each signal id. It wakes the execution now or when that waits for its key."""
        check_kind(signal, Signal, "signal")
        signal = replace(signal, payload=copy_payload(signal.payload, "the signal's payload"))

        def deliver(moves: Moves, execution: Execution) -> Execution:
            if execution.status in TERMINAL:
                raise StateError("signal", execution.status, execution.phase)
            tables.add_signal(moves.tx, id, signal)
            return moves.wake_if_met(execution)

        return await self.control(id, deliver, revision)

    async def due(self) -> builtins.list[str]:
        """The ids of the waiting executions whose time, or deadline, has come."""
        return await self.store.read(lambda tx: tables.due(tx, self.clock().timestamp()))

    async def resume_due(self, id: str, revision: int | None = None) -> Execution:
        """Wake a waiting execution whose time has come, or limit one whose deadline has passed."""

        def wake(moves: Moves, execution: Execution) -> Execution:
            wait, deadline = execution.wait, execution.limits.deadline
            if execution.status is not Status.WAITING or wait is None:
                raise StateError("resume_due", execution.status, execution.phase)
            if deadline and deadline <= moves.now:
                return moves.apply(execution, "limit", reason=f"deadline ({deadline}) is used up")
            if wait.not_before is None or moves.now < wait.not_before:
                raise StateError("resume_due", execution.status, execution.phase, "its time has not come")
            return moves.wake(execution, Activation("time", moves.now))

        return await self.control(id, wake, revision)

    async def recover(self, root_id: str | None = None) -> builtins.list[Execution]:
        """Reclaim the stages, of one tree or of all, whose lease has expired or whose holder is dead."""

        if root_id is not None:
            check_id(root_id)

        def abandoned(tx: Tx) -> builtins.list[str]:
            return [lease.id for lease in tables.leases(tx, root_id) if self.moves(tx).is_abandoned(lease)]

        def reclaim(id: str, tx: Tx) -> Execution | None:
            tables.lock(tx, id)
            moves, lease = self.moves(tx), tables.lease_of(tx, id)
            return moves.reclaim(lease) if lease and moves.is_abandoned(lease) else None

        writes = [self.store.write(partial(reclaim, id)) for id in await self.store.read(abandoned)]
        return [execution for execution in await asyncio.gather(*writes) if execution]

    async def delete(self, id: str) -> None:
        """Delete a root execution with its descendants and all that is stored about them. None may be running."""
        await self.control(id, delete_tree)


def delete_tree(moves: Moves, root: Execution) -> None:
    if root.parent_id:
        raise InvalidValueError(f"{root.id} belongs to the goal {root.root_id}, and is deleted with it")
    for execution in tables.tree(moves.tx, root.id, open_only=True):
        if execution.status in IN_STAGE:
            raise StateError("delete", execution.status, execution.phase, "cancel it first")
    if root.status not in TERMINAL:
        moves.cancel(root, "deleted")  # This returns its reservations to a pool that may outlive it.
    tables.delete_tree(moves.tx, root.id)
