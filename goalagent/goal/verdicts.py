"""What an evaluator is given, and what it answers."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Protocol, TypeAlias, runtime_checkable

from goalagent.base.calls import call
from goalagent.base.errors import GoalAgentError, InvalidValueError
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import Json
from goalagent.continuation.records import Accounting, Activation, Block, Limits


class Outcome(StrEnum):
    """What a verdict says of a goal."""

    CONTINUE = "continue"
    COMPLETE = "complete"
    BLOCKED = "blocked"


@dataclass(frozen=True, slots=True)
class Criterion:
    """One part of a condition, with its proof.

    `about` is `world`, `answer` or `absence`. `source` says where code found the quote, and is `None` if it did not.
    """

    requirement: str
    about: str = "world"
    quote: str = ""
    met: bool = False
    source: str | None = None


@dataclass(frozen=True, slots=True)
class EvaluationRecord:
    """All that a goal's state keeps of a verdict."""

    outcome: Outcome
    reason: str


@dataclass(frozen=True, slots=True)
class Evaluation:
    """One question for an evaluator: does this evidence prove this condition?"""

    condition: str
    evidence: Json
    attempt: int = 1
    activation: Activation | None = None
    limits: Limits = field(default_factory=Limits)
    accounting: Accounting = field(default_factory=Accounting)
    previous: EvaluationRecord | None = None


@dataclass(frozen=True, slots=True)
class EvaluationResult:
    """A verdict. `feedback` goes to the worker with the reason; `criteria` is the proof, or what it lacks."""

    outcome: Outcome
    reason: str
    feedback: Json = None
    output: Json = None
    block: Block | None = None
    usage: Usage = NO_USAGE
    criteria: tuple[Criterion, ...] = ()


class NotYet(GoalAgentError):
    """Raise from a check or an evaluator to have the same work decided again later, at no model cost."""


@runtime_checkable
class Evaluator(Protocol):
    """Decides whether evidence proves a condition. A plain function, sync or async, will also do."""

    async def evaluate(self, evaluation: Evaluation) -> EvaluationResult: ...


EvaluatorLike: TypeAlias = Evaluator | Callable[[Evaluation], EvaluationResult | Awaitable[EvaluationResult]]


def evaluate_with(evaluator: EvaluatorLike) -> Callable[[Evaluation], Awaitable[EvaluationResult]]:
    """The async function for an evaluator, or for a plain function, sync or async."""
    function = getattr(evaluator, "evaluate", evaluator)
    if not callable(function):
        raise InvalidValueError(f"an evaluator is a function, or has an evaluate method; {evaluator!r:.80} is neither")
    return partial(call, function)
