"""What a worker shows its evaluator.

Evidence is any JSON value. The agent's has the form of `Evidence`: cumulative over the attempts, oldest first, with
every key optional. Any other JSON counts as recorded, except chat messages, which `transcripts` takes apart.
"""

import json
from typing import Literal, TypedDict

from goalagent.base.values import Json

USER_MESSAGE = "user_message"
"""The `tool` of an observation that holds something which the user said later on."""

_SMALL_CHARS = 200_000
_CHARS_PER_VALUE = 100
_readable = json.JSONEncoder(ensure_ascii=False, default=str)


class Observation(TypedDict, total=False):
    """One tool call, with what came back."""

    tool: str
    arguments: Json
    result: Json
    is_error: bool
    claim: str
    """Somebody's word, such as a child goal's own answer. It is never proof of the world."""
    earlier: bool
    """It comes from an earlier goal's conversation."""
    read_only: bool
    """The tool is known to change nothing."""


class Change(TypedDict, total=False):
    """A file that differs from when the goal began."""

    path: str
    kind: Literal["added", "modified", "deleted"]
    protected: bool
    diff: str


class CheckRecord(TypedDict, total=False):
    """A check that the runtime ran after the work."""

    name: str
    passed: bool
    output: str


class Evidence(TypedDict, total=False):
    observations: list[Observation]
    answer: str
    """The agent's final words."""
    task: str
    """What the user asked for: context, never proof."""
    instructions: str
    """The system prompt of an imported conversation: context, never proof."""
    changes: list[Change]
    checks: list[CheckRecord]


def as_text(value: Json) -> str:
    """Text as it is, nothing for `None`, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else _readable.encode(value)


def protected_paths(evidence: Json) -> list[str]:
    """The protected files that have changed."""
    changes = evidence.get("changes") if isinstance(evidence, dict) else None
    if not isinstance(changes, list):
        return []
    return [as_text(change.get("path")) for change in changes if isinstance(change, dict) and change.get("protected")]


def is_large(evidence: Json) -> bool:
    """Whether reading it could hold up an event loop. The answer itself takes bounded time."""
    left, waiting = _SMALL_CHARS, [evidence]
    while waiting and left > 0:
        value = waiting.pop()
        if isinstance(value, str):
            left -= len(value)
        elif isinstance(value, dict | list | tuple):
            left -= _CHARS_PER_VALUE * len(value)
            if left > 0:
                waiting += value.values() if isinstance(value, dict) else value
    return left <= 0
