"""Every error that goalagent raises."""

from collections.abc import Mapping
from typing import Any

from goalagent.base.usage import Usage


class GoalAgentError(Exception):
    """The base of all goalagent errors. A rejected call has changed nothing."""

    passing = False
    """Whether its cause may go away with no one's help."""


class InvalidValueError(GoalAgentError, ValueError):
    """A value breaks a rule other than a size limit."""


class TooLargeError(GoalAgentError, ValueError):
    """A value is over a size limit."""


class NotFoundError(GoalAgentError, LookupError):
    """Nothing is stored under that id."""


class AlreadyExistsError(GoalAgentError):
    """The id or key is in use for something else."""


class ConflictError(GoalAgentError):
    """The execution changed since the caller read it."""

    def __init__(self, expected: int, actual: int) -> None:
        super().__init__(f"expected revision {expected}, but the execution is at {actual}; read it again")
        self.expected = expected
        self.actual = actual


class StateError(GoalAgentError):
    """The operation is not allowed in the execution's status."""

    def __init__(self, operation: str, status: str, phase: str, advice: str = "") -> None:
        super().__init__(f"cannot {operation}: the goal is {status}" + (f"; {advice}" if advice else ""))
        self.operation = operation
        self.status = status
        self.phase = phase


class HandlerMismatchError(GoalAgentError):
    """The code offered for an execution is not the code that it was created for."""


class LeaseLostError(GoalAgentError):
    """Another runner has taken the stage over, or the execution was failed."""


class StoreError(GoalAgentError):
    """The database cannot be opened, read or written."""


class MissingExtraError(GoalAgentError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(
            f"{feature} needs the '{extra}' extra: in the goalagent checkout, run pip install '.[{extra}]'"
        )
        self.extra = extra


class LimitReachedError(GoalAgentError):
    """Work cannot go on within its limits. Raised from a handler, it leaves the execution `limited`."""


class EvaluationError(GoalAgentError):
    """The evaluator gave no verdict. `usage` is what it spent, and `reply` what the judge said, if anything."""

    def __init__(self, message: str, usage: Usage | None = None, reply: str | None = None) -> None:
        super().__init__(message)
        self.usage = usage or Usage()
        self.reply = reply


class ToolError(GoalAgentError):
    """Raise from a tool to give the model exactly this text as a failed result."""


class SpawnRefusedError(GoalAgentError):
    """No child was created. `retryable` says whether another child finishing could change that."""

    def __init__(
        self, code: str, message: str, details: Mapping[str, Any] | None = None, retryable: bool = False
    ) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message
        self.details = dict(details or {})
        self.retryable = retryable


def describe(error: BaseException) -> str:
    """Say what went wrong. Our own messages stand alone; any other needs its class to make sense."""
    if isinstance(error, GoalAgentError):
        return str(error)
    if isinstance(error, BaseExceptionGroup):  # Its own text gives only the number of its members.
        return "; ".join(dict.fromkeys(map(describe, error.exceptions)))
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
