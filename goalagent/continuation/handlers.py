"""What workers and controllers are given, and what they may answer."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Protocol

from goalagent.base.errors import InvalidValueError
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import Json, check_count, check_reason, check_usage, copy_payload
from goalagent.continuation.records import (
    Accounting,
    Activation,
    Block,
    Grant,
    HandlerRef,
    Limits,
    Progress,
    Remaining,
    Target,
    Wait,
    WorkResult,
    as_member,
    check_kind,
)

if TYPE_CHECKING:
    from goalagent.continuation.stages import Stage


@dataclass(frozen=True, slots=True)
class WorkRequest:
    """One attempt's work. After an interruption it comes again, with the latest `checkpoint`."""

    execution_id: str
    attempt_id: str
    attempt: int
    target: Target
    input: Json
    activation: Activation | None
    limits: Limits
    accounting: Accounting
    remaining: Remaining
    grant: Grant
    checkpoint: Json
    stage: "Stage" = field(repr=False, compare=False)

    async def save_checkpoint(self, value: Json) -> None:
        """Durable on return. Raises `LeaseLostError` if another runner has taken over."""
        await self.stage.save_checkpoint(copy_payload(value, "the checkpoint"))

    async def report_usage(self, usage: Usage, turns: int = 0) -> None:
        """Add what was spent since the last report. It is charged even where `LeaseLostError` is raised."""
        check_usage(usage)
        _check_turns(turns)
        await self.stage.report_usage(usage, turns)


@dataclass(frozen=True, slots=True)
class Park:
    """A worker's answer when it cannot go on yet. No decision is made, and the same attempt goes on when woken.

    With `wait` the execution is `waiting`, with `block` it is `blocked`, and with neither it is `limited`.
    """

    reason: str
    wait: Wait | None = None
    block: Block | None = None


@dataclass(frozen=True, slots=True)
class DecisionRequest:
    """One attempt's stored work, for a controller to decide on."""

    execution_id: str
    attempt_id: str
    attempt: int
    target: Target
    work: WorkResult
    activation: Activation | None
    controller_state: Json
    limits: Limits
    accounting: Accounting
    stage: "Stage | None" = field(default=None, repr=False, compare=False)


class Action(StrEnum):
    """What a decision does to its execution."""

    CONTINUE = "continue"
    WAIT = "wait"
    BLOCK = "block"
    COMPLETE = "complete"
    FAIL = "fail"
    CANCEL = "cancel"


@dataclass(frozen=True, slots=True)
class Decision:
    """What comes next. `state=None` keeps the controller's state."""

    action: Action
    reason: str = ""
    state: Json = None
    next_input: Json = None
    wait: Wait | None = None
    block: Block | None = None
    output: Json = None
    progress: Progress = Progress.UNKNOWN
    usage: Usage = NO_USAGE


class Worker(Protocol):
    """Does one attempt's work. A plain function, sync or async, will also do."""

    async def run(self, request: WorkRequest) -> WorkResult | Park: ...


class Decider(Protocol):
    async def decide(self, request: DecisionRequest) -> Decision: ...


@dataclass(frozen=True, slots=True)
class Handlers:
    """The code for an execution's two refs. A plain function will do for either; a sync one runs in a thread."""

    worker_ref: HandlerRef
    worker: Worker | Callable[[WorkRequest], WorkResult | Park | Awaitable[WorkResult | Park]]
    controller_ref: HandlerRef
    controller: Decider | Callable[[DecisionRequest], Decision | Awaitable[Decision]]

    def __post_init__(self) -> None:
        for name, ref, code, method in (
            ("worker", self.worker_ref, self.worker, "run"),
            ("controller", self.controller_ref, self.controller, "decide"),
        ):
            check_kind(ref, HandlerRef, f"{name}_ref")
            if not callable(getattr(code, method, code)):
                raise InvalidValueError(f"a {name} is a function, or has a {method} method; {code!r:.80} is neither")


def _check_turns(turns: int) -> None:
    check_kind(turns, int, "turns")
    check_count(turns, "turns", least=0)


def _copy_block(block: Block | None) -> Block | None:
    if block is not None:
        check_kind(block, Block, "block")
    return block and Block(block.kind, copy_payload(block.data, "the block's data"))


def checked_work(result: object) -> WorkResult | Park:
    """A private, valid copy of a worker's answer."""
    if isinstance(result, Park):
        check_reason(result.reason)
        if result.wait is not None:
            check_kind(result.wait, Wait, "wait")
        if result.wait and result.block:
            raise InvalidValueError("a worker parks on a wait or on a block, not on both")
        return replace(result, block=_copy_block(result.block))
    if not isinstance(result, WorkResult):
        raise InvalidValueError(f"a worker must return a WorkResult, not {result!r:.80}")
    check_usage(result.usage)
    _check_turns(result.turns)
    progress = as_member(Progress, result.progress, "progress")
    return WorkResult(copy_payload(result.value, "the work's value"), result.turns, result.usage, progress)


def checked_decision(decision: object) -> Decision:
    """A private, valid copy of a controller's answer."""
    if not isinstance(decision, Decision):
        raise InvalidValueError(f"a controller must return a Decision, not {decision!r:.80}")
    action = as_member(Action, decision.action, "an action")
    check_reason(decision.reason)
    check_usage(decision.usage)
    if not (isinstance(decision.wait, Wait) if action is Action.WAIT else decision.wait is None):
        raise InvalidValueError("the action 'wait' needs a Wait, and no other action may carry one")
    if (action is Action.BLOCK) != (decision.block is not None):
        raise InvalidValueError("the action 'block' needs a Block, and no other action may carry one")
    return Decision(
        action,
        decision.reason,
        copy_payload(decision.state, "the controller's state"),
        copy_payload(decision.next_input, "the next input"),
        decision.wait,
        _copy_block(decision.block),
        copy_payload(decision.output, "the output"),
        as_member(Progress, decision.progress, "progress"),
        decision.usage,
    )
