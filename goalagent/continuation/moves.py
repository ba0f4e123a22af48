"""Transitions as they are stored, each with all that follows from it in the same transaction."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from goalagent.base.errors import ConflictError, StateError
from goalagent.base.usage import Usage
from goalagent.continuation import holders, tables
from goalagent.continuation.records import (
    RUNNER_STOPPED,
    TERMINAL,
    Accounting,
    Activation,
    Execution,
    Grant,
    HandlerRef,
    Limits,
    Phase,
    Status,
    Target,
    changed,
)
from goalagent.continuation.transitions import TRANSITIONS, next_status
from goalagent.store.transaction import Tx

_FROM_PAUSE = {
    Status.WAITING: "resume_waiting",
    Status.BLOCKED: "resume_blocked",
    Status.INTERRUPTED: "resume_interrupted",
}


class Hooks:
    """What the layers above add to the engine's transactions."""

    def created(self, tx: Tx, execution: Execution) -> None:
        """A root execution has been created."""

    def charged(self, tx: Tx, execution: Execution, usage: Usage) -> None:
        """A handler has reported usage."""

    def out_of_budget(self, tx: Tx, execution: Execution) -> str | None:
        """The reason to start no more work, if a budget that the execution shares is used up."""
        return None

    def released(self, tx: Tx, execution: Execution) -> None:
        """A stage has failed or been taken away, so its handler can no longer account for anything."""

    def ended(self, tx: Tx, execution: Execution) -> None:
        """The execution has become terminal. This happens exactly once."""


class Moves:
    """The engine, inside one transaction."""

    __slots__ = ("hooks", "now", "on_change", "tx")

    def __init__(self, tx: Tx, now: datetime, hooks: Hooks, on_change: Callable[[Execution], None] | None) -> None:
        self.tx, self.now, self.hooks, self.on_change = tx, now, hooks, on_change

    def load(self, id: str, revision: int | None = None) -> Execution:
        tables.lock(self.tx, id)
        execution = tables.load(self.tx, id)
        if revision is not None and revision != execution.revision:
            raise ConflictError(revision, execution.revision)
        return execution

    def create(
        self,
        id: str,
        target: Target,
        worker: HandlerRef,
        controller: HandlerRef,
        state: Any,
        input: Any,
        limits: Limits,
        grant: Grant,
        *,
        pool: str | None = None,
        parent: Execution | None = None,
    ) -> Execution:
        now = self.now
        new = Execution(
            id=id,
            revision=1,
            status=Status.READY,
            phase=Phase.WORK,
            target=target,
            worker=worker,
            controller=controller,
            created_at=now,
            updated_at=now,
            limits=limits,
            grant=grant,
            root_id=parent.root_id if parent else id,
            accounting=Accounting(),
            controller_state=state,
            next_input=input,
            activation=Activation("initial", now),
            parent_id=parent.id if parent else None,
            depth=parent.depth + 1 if parent else 0,
            pool=parent.pool if parent else pool,
        )
        tables.insert(self.tx, new)
        if parent is None:
            self.hooks.created(self.tx, new)
        elif parent.status in (Status.PAUSE_REQUESTED, Status.PAUSED):
            return self.pause(new)
        self._announce(new)
        return new

    def _announce(self, execution: Execution) -> None:
        if self.on_change:
            self.tx.after_commit(partial(self.on_change, execution))

    def save(self, old: Execution, cause: str, *, note: str | None = None, **changes: Any) -> Execution:
        """Store the next revision. The history gives `note` as its reason, if that is not the execution's own."""
        new = changed(old, revision=old.revision + 1, updated_at=self.now, **changes)
        tables.update(self.tx, old, new, cause, new.reason if note is None else note)
        self._announce(new)
        return new

    def apply(self, old: Execution, event: str, **changes: Any) -> Execution:
        status = next_status(old.status, old.phase, event)
        if status is not Status.PAUSED:
            changes = {"wait": None, "block": None, "paused_from": None, "passing": False} | changes
        new = self.save(old, event, status=status, **changes)
        if status is Status.WAITING:
            return self.wake_if_met(new)
        if status in TERMINAL or status is Status.CANCEL_REQUESTED:
            self._reach_children(new, partial(self.cancel, reason=f"its parent is {status}"))
        if status in TERMINAL:
            self.hooks.ended(self.tx, new)
            if new.parent_id and tables.status_of(self.tx, new.parent_id) is Status.WAITING:
                self.wake_if_met(tables.load(self.tx, new.parent_id))
        return new

    def _reach_children(self, parent: Execution, move: Callable[[Execution], Execution]) -> None:
        for id in tables.open_children(self.tx, parent.id):
            move(tables.load(self.tx, id))

    def wake_if_met(self, execution: Execution) -> Execution:
        """Wake a waiting execution whose signal has come or whose children have ended."""
        wait = execution.wait
        if execution.status is not Status.WAITING or wait is None:
            return execution
        if wait.signal_key and (signal := tables.consume_signal(self.tx, execution.id, wait.signal_key)):
            return self.wake(execution, Activation("signal", self.now, signal.id, signal.payload))
        below = wait.children_below
        if below and tables.count_open_children(self.tx, execution.id, below) < below:
            return self.wake(execution, Activation("children", self.now))
        return execution

    def wake(self, execution: Execution, activation: Activation) -> Execution:
        return self.apply(execution, "wake", activation=activation, reason="")

    def resolve_block(self, execution: Execution, payload: Any) -> Execution:
        return self.apply(
            execution, "resolve_block", activation=Activation("block", self.now, None, payload), reason=""
        )

    def charge(self, execution: Execution, usage: Usage, turns: int = 0) -> None:
        if usage or turns:
            tables.add_usage(self.tx, execution.id, usage, turns)
            self.hooks.charged(self.tx, execution, usage)

    def end_stage(self, execution: Execution, event: str, seconds: float, **changes: Any) -> Execution:
        """End the stage with `event`, unless a pause or a cancel that was asked for meanwhile has the last word."""
        tables.drop_lease(self.tx, execution.id)
        changes["accounting"] = _with_time(execution.accounting, seconds)
        reached = TRANSITIONS[Status.RUNNING, event]
        if execution.status is Status.CANCEL_REQUESTED:
            return self.apply(execution, "stop", accounting=changes["accounting"])
        if execution.status is Status.PAUSE_REQUESTED and reached not in TERMINAL:
            saved = Status.READY if reached is Status.INTERRUPTED else reached
            return self.apply(execution, "stop", paused_from=saved, **changes)
        return self.apply(execution, event, **changes)

    def _stop_stage(self, execution: Execution) -> tables.Lease | None:
        if lease := tables.lease_of(self.tx, execution.id):
            tables.request_stop(self.tx, execution.id)
            self.tx.after_commit(partial(holders.ask_to_stop, lease.holder))
        return lease

    def pause(self, execution: Execution) -> Execution:
        if execution.status not in (Status.PAUSED, Status.PAUSE_REQUESTED):
            running = self._stop_stage(execution)
            execution = self.apply(execution, "pause", paused_from=None if running else execution.status)
        self._reach_children(
            execution, lambda child: child if child.status is Status.CANCEL_REQUESTED else self.pause(child)
        )
        return execution

    def resume(self, execution: Execution) -> Execution:
        event = _FROM_PAUSE.get(execution.paused_from or Status.READY, "resume")
        execution = self.apply(execution, event, wait=execution.wait, block=execution.block, passing=execution.passing)
        self._reach_children(execution, self._resume_descendant)
        return execution

    def _resume_descendant(self, child: Execution) -> Execution:
        if child.status is Status.PAUSE_REQUESTED:
            raise StateError("resume", child.status, child.phase, f"{child.id} has not stopped yet")
        if child.status is Status.PAUSED:
            return self.resume(child)
        self._reach_children(child, self._resume_descendant)
        return child

    def cancel(self, execution: Execution, reason: str) -> Execution:
        if execution.status in (Status.CANCELLED, Status.CANCEL_REQUESTED):
            return execution
        self._stop_stage(execution)
        return self.apply(execution, "cancel", reason=reason)

    def fail(self, execution: Execution, reason: str) -> Execution:
        accounting = execution.accounting
        if lease := self._stop_stage(execution):
            tables.drop_lease(self.tx, execution.id)
            self.hooks.released(self.tx, execution)
            execution = tables.load(self.tx, execution.id)
            accounting = _with_time(execution.accounting, self.now.timestamp() - lease.started_at)
        return self.apply(execution, "fail", reason=reason, accounting=accounting)

    def top_up(self, execution: Execution, limits: Limits, note: str) -> Execution:
        if execution.status in TERMINAL:
            raise StateError("top_up", execution.status, execution.phase)
        if execution.status is Status.LIMITED and not self.limit_in_the_way(execution, limits):
            return self.apply(execution, "top_up", limits=limits, reason="", note=note)
        return self.save(execution, "top_up", limits=limits, note=note) if note else execution

    def limit_in_the_way(self, execution: Execution, limits: Limits) -> str | None:
        """Limits stop work, never judging."""
        if execution.phase is Phase.DECISION:
            return None
        limit = limits.used_up(execution.accounting, self.now, mid_attempt=execution.current_attempt is not None)
        return limit or self.hooks.out_of_budget(self.tx, execution)

    def is_abandoned(self, lease: tables.Lease) -> bool:
        return lease.expires_at <= self.now.timestamp() or holders.is_dead(lease.holder)

    def reclaim(self, lease: tables.Lease) -> Execution:
        """Take a stage from its holder. Its time counts up to the last heartbeat."""
        self.hooks.released(self.tx, tables.load(self.tx, lease.id))
        self.tx.after_commit(partial(holders.ask_to_stop, lease.holder))
        execution = tables.load(self.tx, lease.id)
        seconds = lease.beat_at - lease.started_at
        return self.end_stage(execution, "interrupt", seconds, reason=RUNNER_STOPPED, passing=True)


def _with_time(accounting: Accounting, seconds: float) -> Accounting:
    return replace(accounting, active_duration=accounting.active_duration + timedelta(seconds=max(0, seconds)))
