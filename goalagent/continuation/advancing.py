"""Running one stage, from taking its lease to storing how it ended."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from goalagent.base.calls import call
from goalagent.base.errors import HandlerMismatchError, LimitReachedError, StoreError
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import Json, check_usage
from goalagent.continuation import holders, tables
from goalagent.continuation.handlers import DecisionRequest, Handlers, WorkRequest, checked_decision, checked_work
from goalagent.continuation.heartbeat import beating
from goalagent.continuation.moves import Moves
from goalagent.continuation.outcomes import conclude
from goalagent.continuation.records import Attempt, Execution, Limits, Phase, WorkResult
from goalagent.continuation.stages import Host, Stage
from goalagent.continuation.transitions import next_status
from goalagent.store.store import Store
from goalagent.store.transaction import Tx


class Advancer:
    def __init__(
        self, store: Store, moves: Callable[[Tx], Moves], new_id: Callable[[], str], lease_seconds: float
    ) -> None:
        self._store, self._moves, self._new_id, self._lease_seconds = store, moves, new_id, lease_seconds

    async def run_stage(self, id: str, revision: int, handlers: Handlers, host: Host) -> tuple[Execution, object]:
        """Returns the execution afterwards, and what the handler returned or raised (`None` if it did not run)."""
        stage = Stage(self._store, self._moves, host)
        began: list[Execution] = []
        try:
            try:
                execution, checkpoint = await self._store.write(
                    partial(self._begin, id, revision, handlers, stage, began)
                )
            except asyncio.CancelledError as error:
                if began:
                    await self._store.write(partial(self._end, stage, error, NO_USAGE))
                raise
            if not began:
                return execution, None
            return await self._run(stage, handlers, checkpoint)
        finally:
            holders.end(stage.holder)

    def _begin(
        self, id: str, revision: int, handlers: Handlers, stage: Stage, began: list[Execution], tx: Tx
    ) -> tuple[Execution, Json]:
        moves = self._moves(tx)
        execution = moves.load(id, revision)
        next_status(execution.status, execution.phase, "advance")
        if (execution.worker, execution.controller) != (handlers.worker_ref, handlers.controller_ref):
            raise HandlerMismatchError(
                f"{id} needs {execution.worker} and {execution.controller}, "
                f"but was given {handlers.worker_ref} and {handlers.controller_ref}"
            )
        if limit := moves.limit_in_the_way(execution, execution.limits):
            limited = moves.apply(execution, "limit", reason=limit)
            return stage.host.follow(moves, limited, None), None
        checkpoint, changes = None, {}
        if execution.current_attempt is None:
            used = execution.accounting
            attempt = Attempt(self._new_id(), used.attempts + 1, moves.now, used)
            changes = {"current_attempt": attempt, "accounting": replace(used, attempts=attempt.number)}
        elif execution.phase is Phase.WORK:
            checkpoint = tables.checkpoint(tx, id)
        now = moves.now.timestamp()
        stage.fence = tables.take_lease(tx, id, stage.holder, now, now + self._lease_seconds)
        stage.execution = moves.apply(execution, "advance", reason="", **changes)
        stage.found = stage.host.look(tx, stage.execution)
        tx.after_commit(partial(began.append, stage.execution))
        return stage.execution, checkpoint

    async def _run(self, stage: Stage, handlers: Handlers, checkpoint: Json) -> tuple[Execution, object]:
        working = stage.execution.phase is Phase.WORK
        handler, check = (
            (_work(stage, handlers, checkpoint), checked_work)
            if working
            else (_decide(stage, handlers), checked_decision)
        )
        limits = stage.execution.limits
        timed = working and (limits.max_active_duration or limits.deadline)
        timer = asyncio.create_task(self._stop_in_time(stage, stage.loop.time())) if timed else None
        answer: object = None
        try:
            with beating(stage, self._lease_seconds):
                answer = await stage.run(handler)
            outcome: object = check(answer)
        except (Exception, asyncio.CancelledError) as error:
            answer = error if answer is None else answer
            outcome = timer.result() if timer and timer.done() and not timer.cancelled() else error
        finally:
            if timer:
                timer.cancel()
        ended = await self._store.write(partial(self._end, stage, outcome, _usage_of(answer)))
        if stage.caller_cancelled:
            raise outcome if isinstance(outcome, asyncio.CancelledError) else asyncio.CancelledError()
        if ended is None:
            raise stage.lost()
        return ended, outcome

    async def _stop_in_time(self, stage: Stage, started: float) -> LimitReachedError:
        """Stop work whose time has run out, by the limits as they then stand: they may be raised meanwhile."""
        execution, limits, waited_out = stage.execution, stage.execution.limits, None
        while (time_limit := _time_limit(execution, limits)) != waited_out:
            waited_out = time_limit
            await asyncio.sleep(started + time_limit[0] - stage.loop.time())
            with suppress(StoreError):
                limits = (await self._store.read(partial(tables.find, id=execution.id)) or execution).limits
        stage.stop()
        return LimitReachedError(time_limit[1])

    def _end(self, stage: Stage, outcome: object, usage: Usage, tx: Tx) -> Execution | None:
        """Charge what has not been reported and, if the lease still holds, store the outcome."""
        moves, began = self._moves(tx), stage.execution
        held = stage.holds(tx)
        if held:
            for write in stage.last_words:
                write(tx)
            if isinstance(outcome, BaseException):  # It may have left a hold open, which others would wait for.
                moves.hooks.released(tx, began)
        execution = tables.find(tx, began.id)
        if execution is None:
            return None
        assert began.current_attempt is not None
        before = began.current_attempt.before if began.phase is Phase.WORK else began.accounting
        used = execution.accounting
        # Once the lease is lost, the execution's usage also holds that of the runner that took over.
        charged = used.usage if held else began.accounting.usage + stage.reported
        turns = max(0, outcome.turns - (used.turns - before.turns)) if isinstance(outcome, WorkResult) else 0
        unreported = usage.beyond(charged.beyond(before.usage)) if usage else usage
        if unreported or turns:
            moves.charge(execution, unreported, turns)
            execution = tables.load(tx, began.id)
        if not held:
            return None
        execution = conclude(moves, execution, outcome, (moves.now - began.updated_at).total_seconds())
        return stage.host.follow(moves, execution, outcome)


def _work(stage: Stage, handlers: Handlers, checkpoint: Json) -> Callable[[], Any]:
    execution = stage.execution
    assert execution.current_attempt is not None
    request = WorkRequest(
        execution.id,
        execution.current_attempt.id,
        execution.current_attempt.number,
        execution.target,
        execution.next_input,
        execution.activation,
        execution.limits,
        execution.accounting,
        execution.limits.remaining(execution.accounting, execution.updated_at),
        execution.grant,
        checkpoint,
        stage,
    )
    worker: Any = handlers.worker
    return partial(call, getattr(worker, "run", worker), request)


def _decide(stage: Stage, handlers: Handlers) -> Callable[[], Any]:
    execution = stage.execution
    assert execution.current_attempt is not None and execution.current_attempt.work is not None
    request = DecisionRequest(
        execution.id,
        execution.current_attempt.id,
        execution.current_attempt.number,
        execution.target,
        execution.current_attempt.work,
        execution.activation,
        execution.controller_state,
        execution.limits,
        execution.accounting,
        stage,
    )
    controller: Any = handlers.controller
    return partial(call, getattr(controller, "decide", controller), request)


def _time_limit(execution: Execution, limits: Limits) -> tuple[float, str]:
    """The seconds from a stage's start until its time runs out, and the reason to give then."""
    left = limits.remaining(execution.accounting, execution.updated_at)
    times = {"max_active_duration": left.active_duration, "deadline": left.until_deadline}
    return min(
        (time.total_seconds(), f"{name} ({getattr(limits, name)}) is used up")
        for name, time in times.items()
        if time is not None
    )


def _usage_of(outcome: object) -> Usage:
    """What a result, even an invalid one, or an error says was spent."""
    usage = getattr(outcome, "usage", None)
    if not isinstance(usage, Usage) or not usage:
        return NO_USAGE
    try:
        check_usage(usage)
    except (TypeError, ValueError):
        return NO_USAGE
    return usage
