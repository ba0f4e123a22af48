"""What each way for a stage to end does to the execution."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

from goalagent.base.errors import GoalAgentError, LimitReachedError, describe
from goalagent.base.text import as_reason
from goalagent.continuation import tables
from goalagent.continuation.handlers import Action, Decision, Park
from goalagent.continuation.moves import Moves
from goalagent.continuation.records import STOPPED_MIDWAY, Execution, Phase, WorkResult

_EVENTS = {Action.CANCEL: "abandon"}


def conclude(moves: Moves, execution: Execution, outcome: object, seconds: float) -> Execution:
    """End the running stage with what its handler returned or raised."""
    attempt = execution.current_attempt
    assert attempt is not None
    match outcome:
        case WorkResult():
            tables.clear_checkpoint(moves.tx, execution.id)
            done = replace(attempt, work=outcome, error=None)
            return moves.end_stage(execution, "finish_work", seconds, phase=Phase.DECISION, current_attempt=done)
        case Park(reason, wait, block):
            event = "wait" if wait else "block" if block else "limit"
            return moves.end_stage(execution, event, seconds, reason=reason, wait=wait, block=block)
        case Decision():
            return _decide(moves, execution, outcome, seconds)
        case LimitReachedError():
            return moves.end_stage(execution, "limit", seconds, reason=as_reason(str(outcome)), passing=outcome.passing)
    assert isinstance(outcome, BaseException)
    if isinstance(outcome, Exception):
        error, passing = as_reason(describe(outcome)), isinstance(outcome, GoalAgentError) and outcome.passing
    else:
        error, passing = STOPPED_MIDWAY, True
    failed = replace(attempt, error=error)
    return moves.end_stage(execution, "interrupt", seconds, reason=error, passing=passing, current_attempt=failed)


def _decide(moves: Moves, execution: Execution, decision: Decision, seconds: float) -> Execution:
    changes: dict[str, Any] = {"reason": decision.reason, "wait": decision.wait, "block": decision.block}
    if decision.state is not None:
        changes["controller_state"] = decision.state
    if decision.wait and decision.wait.phase is Phase.DECISION:
        return moves.end_stage(execution, "wait", seconds, **changes)
    attempt = execution.current_attempt
    changes |= {
        "current_attempt": None,
        "last_attempt": replace(attempt, error=None) if attempt and attempt.error else attempt,
    }
    event = _EVENTS.get(decision.action, decision.action.value)
    if decision.action in (Action.COMPLETE, Action.FAIL, Action.CANCEL):
        return moves.end_stage(execution, event, seconds, output=decision.output, **changes)
    changes |= {"phase": Phase.WORK, "next_input": decision.next_input, "activation": None}
    if decision.action is Action.CONTINUE:
        used = execution.accounting
        used = replace(used, active_duration=used.active_duration + timedelta(seconds=seconds))
        if limit := execution.limits.used_up(used, moves.now) or moves.hooks.out_of_budget(moves.tx, execution):
            event = "limit"
            changes["reason"] = as_reason(
                f"{limit}; the last decision: {decision.reason}" if decision.reason else limit
            )
    return moves.end_stage(execution, event, seconds, **changes)
