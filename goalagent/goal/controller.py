"""A goal as the engine's controller: one piece of evidence in, one decision out."""

from dataclasses import replace
from datetime import datetime, timedelta

import msgspec

from goalagent.base.clock import utc_now
from goalagent.base.errors import EvaluationError, InvalidValueError, TooLargeError
from goalagent.base.text import as_reason
from goalagent.base.usage import Usage
from goalagent.base.values import Json, check_usage
from goalagent.continuation.handlers import Action, Decision, DecisionRequest, checked_decision
from goalagent.continuation.records import Block, Phase, Wait, as_member
from goalagent.goal.state import State, WorkInput, check_verdict_reason, decode_state
from goalagent.goal.verdicts import (
    Evaluation,
    EvaluationRecord,
    EvaluationResult,
    EvaluatorLike,
    NotYet,
    Outcome,
    evaluate_with,
)

NOT_YET_SECONDS = 10

_FORBIDDEN = {
    Outcome.CONTINUE: ("output", "block"),
    Outcome.COMPLETE: ("feedback", "block"),
    Outcome.BLOCKED: ("output",),
}


class Controller:
    """Decides by asking an evaluator. If that fails or answers nonsense, the goal's state stays as it was."""

    def __init__(self, evaluator: EvaluatorLike) -> None:
        self._evaluate = evaluate_with(evaluator)

    async def decide(self, request: DecisionRequest) -> Decision:
        state = decode_state(request.controller_state)
        try:
            result = await self._evaluate(evaluation_for(request, state, request.work.value))
        except NotYet as not_yet:
            now = request.stage.execution.updated_at if request.stage else utc_now()
            return decide_later(not_yet, now + timedelta(seconds=NOT_YET_SECONDS))
        decision = decision_for(state, checked_result(result))
        try:
            return checked_decision(decision)
        except (InvalidValueError, TooLargeError) as error:
            raise _not_valid(error, decision.usage) from error


def evaluation_for(request: DecisionRequest, state: State, evidence: Json) -> Evaluation:
    return Evaluation(
        state.condition, evidence, request.attempt, request.activation, request.limits, request.accounting, state.last
    )


def decide_later(not_yet: NotYet, when: datetime) -> Decision:
    return Decision(Action.WAIT, as_reason(str(not_yet) or "not yet"), wait=Wait(when, phase=Phase.DECISION))


def _not_valid(error: Exception, usage: Usage) -> EvaluationError:
    return EvaluationError(f"the evaluator's verdict is not valid: {error}", usage)


def checked_result(result: object) -> EvaluationResult:
    """Raises `EvaluationError`, with any usage that is known, for anything but a valid verdict."""
    if not isinstance(result, EvaluationResult):
        raise EvaluationError(f"an evaluator must return an EvaluationResult, not {result!r:.80}")
    usage = Usage()
    try:
        check_usage(result.usage)
        usage = result.usage
        outcome = as_member(Outcome, result.outcome, "an outcome")
        check_verdict_reason(result.reason)
        for name in _FORBIDDEN[outcome]:
            if getattr(result, name) is not None:
                raise InvalidValueError(f"a verdict of '{outcome}' cannot carry {name}")
    except (InvalidValueError, TooLargeError) as error:
        raise _not_valid(error, usage) from error
    return result if outcome is result.outcome else replace(result, outcome=outcome)


def decision_for(state: State, result: EvaluationResult) -> Decision:
    """What a valid verdict means for the execution."""
    condition, count, reason = state.condition, state.evaluations + 1, result.reason
    last = EvaluationRecord(result.outcome, reason)
    after = msgspec.to_builtins(State(condition=condition, evaluations=count, last=last))
    summary = {"condition": condition, "evaluations": count, "outcome": result.outcome.value, "reason": reason}
    if result.outcome is Outcome.COMPLETE:
        output = summary if result.output is None else result.output
        return Decision(Action.COMPLETE, reason, after, output=output, usage=result.usage)
    work = msgspec.to_builtins(WorkInput(condition=condition, evaluation=count, reason=reason))
    work["feedback"] = result.feedback
    if result.outcome is Outcome.CONTINUE:
        return Decision(Action.CONTINUE, reason, after, work, usage=result.usage)
    return Decision(Action.BLOCK, reason, after, work, block=result.block or Block("goal", summary), usage=result.usage)
