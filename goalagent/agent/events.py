"""What a run tells those who watch it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from goalagent.base.usage import Usage
from goalagent.base.values import Json
from goalagent.continuation.records import Status
from goalagent.goal.check_results import CheckResult
from goalagent.goal.verdicts import Criterion, Outcome


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to one goal of the tree, at a Unix time."""

    goal_id: str
    at: float = field(default_factory=time.time, kw_only=True)


@dataclass(frozen=True, slots=True)
class GoalChanged(Event):
    """A goal was created, or has a new status. `phase` is `work` or `decision`."""

    status: Status
    phase: str
    reason: str
    attempt: int
    condition: str
    parent_id: str | None


@dataclass(frozen=True, slots=True)
class Text(Event):
    """Part of the model's reply, as it arrives. A call that is retried starts its text again."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolStarted(Event):
    """A call is about to run."""

    call_id: str
    name: str
    arguments: Json


@dataclass(frozen=True, slots=True)
class ToolFinished(Event):
    """Every call gets one, also a call that was refused before it started."""

    call_id: str
    name: str
    result: str
    is_error: bool


@dataclass(frozen=True, slots=True)
class ChecksRan(Event):
    """The goal's checks have run, before any work or for a verdict."""

    results: tuple[CheckResult, ...]


@dataclass(frozen=True, slots=True)
class Verdict(Event):
    """An attempt was decided. `verified` is false where there was neither a judge nor a check."""

    attempt: int
    outcome: Outcome
    reason: str
    criteria: tuple[Criterion, ...] = ()
    verified: bool = True


@dataclass(frozen=True, slots=True)
class Spent(Event):
    """A model call was settled. `phase` is `work` or `decision`, and `error` names what ended it early."""

    model: str
    usage: Usage
    phase: str
    started_at: float
    max_tokens: int
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Notice(Event):
    """A line for a person: which confinement holds, a retry, a compaction."""

    text: str


Emit: TypeAlias = Callable[[Event], None] | None
"""`None` where nobody is watching, so that no event is built."""
