"""What a goal's journal records. These are stored, so a field is never renamed or given another meaning."""

from typing import Literal, TypeAlias

import msgspec

from goalagent.base.values import Json
from goalagent.goal.check_results import CheckResult
from goalagent.goal.evidence import Change, CheckRecord
from goalagent.goal.verdicts import Criterion, Outcome
from goalagent.models.messages import Stop, ToolCall


class _Entry(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="t", tag=str.lower):
    pass


class Primed(_Entry, frozen=True):
    """The model, system prompt and tools from here on, as a digest. Signed reasoning is valid only under its own."""

    digest: str


class Told(_Entry, frozen=True):
    """A message to the model. One that opens an attempt has its number."""

    text: str
    kind: Literal["goal", "feedback", "user", "note"] = "note"
    attempt: int = 0


class Said(_Entry, frozen=True):
    """A model's turn. `tokens` is the conversation's reported size with it. Only a whole turn joins the rest."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    replay: dict[str, Json] | None = None
    tokens: int | None = None
    stop: Stop = Stop.END


class Returned(_Entry, frozen=True):
    """The result of the latest turn's call at `index`.

    The model reads `content`. Where part of that is only somebody's word, the judge gets `proof` and `claim` instead.
    """

    index: int
    content: str
    is_error: bool = False
    notes: dict[str, str] | None = None
    exclusive: bool = False
    """Its notes count at once. Others' count from the next turn, when the model has read the result."""
    proof: str | None = None
    claim: str | None = None
    heard: int | None = None
    """Which of the waiting messages this is, if it answers a question."""


class Resting(_Entry, frozen=True):
    """Whether it is certain that none of the latest turn's unanswered calls has started."""

    resting: bool


class Heard(_Entry, frozen=True):
    """A person's message, which waits for its place in the conversation."""

    text: str


class Asked(_Entry, frozen=True):
    """A person has been shown the call with this key: a question, or a call that now needs their consent."""

    key: str


class Consent(_Entry, frozen=True):
    """A person's answer on one call."""

    key: str
    approved: bool
    message: str = ""


class Moved(_Entry, frozen=True):
    """The workspace changed, although the calls and results were nothing new."""


class Compacted(_Entry, frozen=True):
    """The first `dropped` messages give way to a summary."""

    dropped: int
    summary: str


class Kept(_Entry, frozen=True):
    """Part of an outside worker's own conversation."""

    value: Json


class Inherited(_Entry, frozen=True):
    """An earlier goal's conversation comes first, as the entries that would say it again."""

    entries: tuple[Told | Said | Returned | Kept, ...]


class FirstChecks(_Entry, frozen=True):
    """How the checks stood before any work."""

    results: tuple[CheckResult, ...]


class Baseline(_Entry, frozen=True):
    """The latest results of the checks that keep a state, without their output. It is stored when they change."""

    results: tuple[CheckResult, ...]


class Examined(_Entry, frozen=True):
    """The checks' results and the workspace's changes, as the evaluator was given them. Neither can be had again."""

    checks: tuple[CheckRecord, ...] = ()
    changes: tuple[Change, ...] = ()


class Judged(_Entry, frozen=True):
    """A judge's reply, stored with its settlement so that a crash does not pay for it twice."""

    digest: str
    text: str
    stop: Stop = Stop.END


class Unjudged(_Entry, frozen=True):
    """The judge's replies so far held no verdict."""

    reason: str


class Deferred(_Entry, frozen=True):
    """Since when the checks have said "not yet", as a Unix time."""

    since: float | None


class Decided(_Entry, frozen=True):
    """An attempt's verdict. `world` digests the workspace and checks; `idle` counts attempts without progress."""

    attempt: int
    outcome: Outcome
    reason: str
    criteria: tuple[Criterion, ...] = ()
    verified: bool = True
    world: str = ""
    idle: int = 0
    at: float = 0


class Item(_Entry, frozen=True):
    """One item of a fan-out."""

    condition: str
    task: str


Entry: TypeAlias = (
    Primed
    | Told
    | Said
    | Returned
    | Resting
    | Heard
    | Asked
    | Consent
    | Moved
    | Compacted
    | Inherited
    | FirstChecks
    | Baseline
    | Examined
    | Judged
    | Unjudged
    | Deferred
    | Decided
    | Kept
    | Item
)
