"""What is stored about an execution."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any, TypeVar

from goalagent.base.errors import InvalidValueError
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import Json, check_count, check_label, check_positive

E = TypeVar("E", bound=StrEnum)

DEFAULT_MAX_ATTEMPTS = 25
RUNNER_STOPPED = "its runner stopped"
STOPPED_MIDWAY = "it was stopped midway"


class Status(StrEnum):
    """Where an execution stands. Only `completed`, `failed` and `cancelled` are terminal."""

    READY = "ready"
    RUNNING = "running"
    WAITING = "waiting"
    BLOCKED = "blocked"
    INTERRUPTED = "interrupted"
    LIMITED = "limited"
    PAUSE_REQUESTED = "pause_requested"
    PAUSED = "paused"
    CANCEL_REQUESTED = "cancel_requested"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def terminal(self) -> bool:
        return self in TERMINAL


TERMINAL = frozenset({Status.COMPLETED, Status.FAILED, Status.CANCELLED})
IN_STAGE = frozenset({Status.RUNNING, Status.PAUSE_REQUESTED, Status.CANCEL_REQUESTED})


class Phase(StrEnum):
    """The two halves of an attempt."""

    WORK = "work"
    DECISION = "decision"


class Progress(StrEnum):
    """Whether an attempt changed anything, where that is known."""

    UNKNOWN = "unknown"
    CHANGED = "changed"
    UNCHANGED = "unchanged"


def as_member(kind: type[E], value: Any, name: str) -> E:
    try:
        return kind(value)
    except ValueError:
        raise InvalidValueError(f"{name} is one of {', '.join(kind)}, not {value!r:.80}") from None


def check_kind(value: object, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise InvalidValueError(f"{name} must be of type {kind.__name__}, not {value!r:.80}")


def as_names(names: Iterable[str], name: str) -> frozenset[str]:
    """The set of action names in any collection of them."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        names = list(names)
        if all(isinstance(each, str) for each in names):
            return frozenset(names)
    raise InvalidValueError(f"{name} must be a set or list of names, not {names!r:.80}")


def _check_signal_label(value: str, name: str) -> None:
    check_label(value, name)
    if "\0" in value:  # PostgreSQL cannot store one.
        raise InvalidValueError(f"{name} cannot hold a NUL character")


def in_utc(moment: datetime, name: str) -> datetime:
    if not isinstance(moment, datetime) or moment.tzinfo is None:
        raise InvalidValueError(f"{name} must be a datetime with a time zone, not {moment!r}")
    return moment.astimezone(UTC)


@dataclass(frozen=True, slots=True)
class HandlerRef:
    """Names the code that works on an execution, or decides on it."""

    kind: str
    version: str

    def __post_init__(self) -> None:
        check_label(self.kind, "a handler's kind")
        check_label(self.version, "a handler's version")


@dataclass(frozen=True, slots=True)
class Target:
    """The application's own label for what an execution is about."""

    kind: str
    id: str

    def __post_init__(self) -> None:
        check_label(self.kind, "a target's kind")
        check_label(self.id, "a target's id")


@dataclass(frozen=True, slots=True, init=False)
class Grant:
    """The actions that a goal may take. The empty default allows nothing.

    `hand_on` is what its children may be given, where that differs from `actions`. Only `Grant.all()` allows
    everything, and its `actions` is `None`.
    """

    actions: frozenset[str] | None = frozenset()
    hand_on: frozenset[str] | None = None

    def __init__(self, actions: Iterable[str] = (), hand_on: Iterable[str] | None = None) -> None:
        object.__setattr__(self, "actions", as_names(actions, "a grant's actions (for everything, use Grant.all())"))
        object.__setattr__(self, "hand_on", None if hand_on is None else as_names(hand_on, "a grant's hand_on"))

    @classmethod
    def all(cls) -> "Grant":
        grant = cls()
        object.__setattr__(grant, "actions", None)
        return grant

    def allows(self, action: str) -> bool:
        return self.actions is None or action in self.actions

    __contains__ = allows

    def narrow(self, requested: Iterable[str] | None) -> "Grant":
        """A child's grant: what it asks for (`None` is all), within what this one may hand on."""
        available = self.actions if self.hand_on is None else self.hand_on
        if requested is None:
            return Grant.all() if available is None else Grant(available)
        names = as_names(requested, "the requested actions")
        return Grant(names if available is None else names & available)


@dataclass(frozen=True, slots=True)
class Wait:
    """What wakes a waiting execution: a time, a signal, or its children ending, whichever comes first.

    `children_below` is met once fewer children than that are unfinished, so 1 waits for them all. The execution wakes
    into `phase`: work, or a new decision on the same work.
    """

    not_before: datetime | None = None
    signal_key: str | None = None
    children_below: int | None = None
    phase: Phase = Phase.WORK

    def __post_init__(self) -> None:
        if self.not_before is None and self.signal_key is None and not self.children_below:
            raise InvalidValueError("a wait needs a time (not_before) or a signal_key")
        if self.not_before is not None:
            object.__setattr__(self, "not_before", in_utc(self.not_before, "not_before"))
        if self.signal_key is not None:
            _check_signal_label(self.signal_key, "a signal's key")
        check_count(self.children_below, "children_below")
        object.__setattr__(self, "phase", as_member(Phase, self.phase, "a phase"))


@dataclass(frozen=True, slots=True)
class Block:
    """What a person must resolve."""

    kind: str
    data: Json = None

    def __post_init__(self) -> None:
        check_label(self.kind, "a block's kind")


@dataclass(frozen=True, slots=True)
class Signal:
    """Wakes an execution that waits for `key`. One whose `id` has been seen does nothing."""

    id: str
    key: str
    payload: Json = None

    def __post_init__(self) -> None:
        _check_signal_label(self.id, "a signal's id")
        _check_signal_label(self.key, "a signal's key")


@dataclass(frozen=True, slots=True)
class Activation:
    """What woke an attempt. `source` is `initial`, `signal`, `time`, `block` or `children`."""

    source: str
    at: datetime
    signal_id: str | None = None
    payload: Json = None


@dataclass(frozen=True, slots=True)
class Accounting:
    """What an execution has used. It only grows."""

    attempts: int = 0
    turns: int = 0
    usage: Usage = NO_USAGE
    active_duration: timedelta = timedelta()


@dataclass(frozen=True, slots=True)
class Remaining:
    """Each limit less its use, never below zero. `None` is unlimited."""

    attempts: int | None = None
    turns: int | None = None
    tokens: int | None = None
    cost: float | None = None
    active_duration: timedelta | None = None
    until_deadline: timedelta | None = None


@dataclass(frozen=True, slots=True)
class Limits:
    """Cumulative ceilings on one execution. `None` is unlimited, and at least one must be set."""

    max_attempts: int | None = DEFAULT_MAX_ATTEMPTS
    max_turns: int | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    max_active_duration: timedelta | None = None
    deadline: datetime | None = None

    def __post_init__(self) -> None:
        check_count(self.max_attempts, "max_attempts")
        check_count(self.max_turns, "max_turns")
        check_count(self.max_tokens, "max_tokens")
        check_positive(self.max_cost, "max_cost")
        duration = self.max_active_duration
        if duration is not None and not (isinstance(duration, timedelta) and duration > timedelta()):
            raise InvalidValueError(f"max_active_duration must be a positive timedelta, not {duration!r}")
        if self.deadline is not None:
            object.__setattr__(self, "deadline", in_utc(self.deadline, "the deadline"))
        if not any(self._ceilings()):
            raise InvalidValueError("at least one limit must be set")

    def _ceilings(self) -> tuple[Any, ...]:
        return (
            self.max_attempts,
            self.max_turns,
            self.max_tokens,
            self.max_cost,
            self.max_active_duration,
            self.deadline,
        )

    def _with_use(self, used: Accounting, now: datetime) -> "zip[tuple[Any, Any]]":
        use = used.attempts, used.turns, used.usage.tokens, used.usage.cost or 0, used.active_duration, now
        return zip(self._ceilings(), use, strict=True)

    def remaining(self, used: Accounting, now: datetime) -> Remaining:
        left: list[Any] = [
            None if limit is None else limit - min(use, limit) for limit, use in self._with_use(used, now)
        ]
        return Remaining(*left)

    def used_up(self, used: Accounting, now: datetime, *, mid_attempt: bool = False) -> str | None:
        """The reason to stop, for the first limit that is used up. An attempt under way has been counted already."""
        for position, (limit, use) in enumerate(self._with_use(used, now)):
            if limit is not None and use >= limit and not (mid_attempt and position == 0):
                return f"{fields(self)[position].name} ({limit}) is used up"
        return None


@dataclass(frozen=True, slots=True)
class WorkResult:
    """What one attempt's work produced. `turns` and `usage` are the attempt's totals."""

    value: Json = None
    turns: int = 0
    usage: Usage = NO_USAGE
    progress: Progress = Progress.UNKNOWN


@dataclass(frozen=True, slots=True)
class Attempt:
    """One round of work and decision. `before` is the accounting when it began."""

    id: str
    number: int
    started_at: datetime
    before: Accounting
    work: WorkResult | None = None
    error: str | None = None


@dataclass(frozen=True)
class Execution:
    """A series of attempts. While it is paused, `paused_from` is the status that it returns to.

    `passing` marks an interruption or a limit that is no trouble of its own, such as a lost runner, and which a host
    may try again unasked.
    """

    id: str
    revision: int
    status: Status
    phase: Phase
    target: Target
    worker: HandlerRef
    controller: HandlerRef
    created_at: datetime
    updated_at: datetime
    limits: Limits
    grant: Grant
    root_id: str
    accounting: Accounting
    controller_state: Json = None
    next_input: Json = None
    activation: Activation | None = None
    wait: Wait | None = None
    block: Block | None = None
    paused_from: Status | None = None
    current_attempt: Attempt | None = None
    last_attempt: Attempt | None = None
    reason: str = ""
    passing: bool = False
    output: Json = None
    parent_id: str | None = None
    depth: int = 0
    pool: str | None = None


def changed(execution: Execution, **changes: Any) -> Execution:
    """`dataclasses.replace`, at a tenth of its cost: every transition makes one of these."""
    new = object.__new__(Execution)
    new.__dict__.update(execution.__dict__, **changes)
    return new


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """One transition. `from_status` is `None` for the first."""

    revision: int
    from_status: Status | None
    to_status: Status
    phase: Phase
    cause: str
    attempt: int
    reason: str
    at: datetime
