"""What a goal stores between attempts, and what it hands to its worker."""

from dataclasses import dataclass
from typing import Literal, TypeVar

import msgspec

from goalagent.base.errors import InvalidValueError, TooLargeError
from goalagent.base.text import scrub
from goalagent.base.values import Json, check_reason
from goalagent.goal.verdicts import EvaluationRecord

T = TypeVar("T")

MAX_CONDITION_CHARS = 4000


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
    """What a goal keeps between attempts: its condition, and its latest verdict."""

    version: int = 1
    condition: str
    evaluations: int = 0
    last: EvaluationRecord | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkInput:
    """The goal, the number of verdicts so far, and why the last fell short."""

    kind: Literal["goal"] = "goal"
    condition: str
    evaluation: int = 0
    reason: str = ""
    feedback: Json = None


@dataclass(frozen=True, slots=True)
class Setup:
    """The JSON with which a goal's execution is created."""

    controller_state: Json
    work_input: Json


def check_condition(condition: str) -> str:
    """The condition, stripped. Raises `InvalidValueError` if it is blank, and `TooLargeError` if it is too long."""
    if not isinstance(condition, str):
        raise InvalidValueError(f"the condition must be text, not {type(condition).__name__}")
    condition = scrub(condition.strip())
    if not condition.strip("\ufeff\u200b").strip():
        raise InvalidValueError("the condition is blank; say what must be true when the work is done")
    if len(condition) > MAX_CONDITION_CHARS:
        raise TooLargeError(
            f"the condition has {len(condition):,} characters and the limit is {MAX_CONDITION_CHARS:,}; "
            "move the background into the task"
        )
    return condition


def prepare(condition: str) -> Setup:
    """Check a condition, and build its first state and work input."""
    condition = check_condition(condition)
    return Setup(msgspec.to_builtins(State(condition=condition)), msgspec.to_builtins(WorkInput(condition=condition)))


def _decode(value: Json, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidValueError(f"not a goal's {name}: {error}") from None


def decode_state(value: Json) -> State:
    """Raises `InvalidValueError` for anything that `prepare` or a `Controller` would not have written."""
    state = _decode(value, State, "state")
    if state.version != 1:
        raise InvalidValueError(f"a goal's state has version {state.version}, and only version 1 is known")
    check_condition(state.condition)
    if state.evaluations < 0 or (state.evaluations > 0) != (state.last is not None):
        raise InvalidValueError("a goal's state must count its verdicts, and hold the last exactly when there is one")
    if state.last:
        check_verdict_reason(state.last.reason)
    return state


def decode_work_input(value: Json) -> WorkInput:
    """What a goal's worker finds in `WorkRequest.input`. Raises `InvalidValueError`."""
    work = _decode(value, WorkInput, "work input")
    check_condition(work.condition)
    check_reason(work.reason)
    if work.evaluation < 0:
        raise InvalidValueError(f"a goal's work input cannot count {work.evaluation} verdicts")
    return work


def check_verdict_reason(reason: str) -> None:
    check_reason(reason)
    if not reason.strip():
        raise InvalidValueError("a verdict's reason cannot be blank")
