"""Sub-goals, and the table that records which parent asked for which."""

from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b

import msgspec

from goalagent.base.errors import InvalidValueError
from goalagent.base.usage import Usage
from goalagent.base.values import Json, encode
from goalagent.continuation.records import Execution, Status, as_names
from goalagent.store.transaction import Tx


@dataclass(frozen=True, slots=True)
class SubGoal:
    """What a child is to do.

    It is judged on `condition`, by default the objective. `actions` is what it asks to be granted, by default all that
    its parent may hand on. `agent` names a profile, and `max_tokens` caps its whole subtree.
    """

    objective: str
    condition: str | None = None
    actions: frozenset[str] | None = None
    agent: str | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.actions is not None:
            with suppress(InvalidValueError):  # The spawner refuses it, in words that a model can act on.
                object.__setattr__(self, "actions", as_names(self.actions, "actions"))


@dataclass(frozen=True, slots=True)
class Spawn:
    """A child as it was created. `agent` may be inherited, and `withheld` is what it asked for and was not granted."""

    id: str
    goal: SubGoal
    agent: str | None = None
    withheld: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ChildResult:
    """Where a child stands. `evidence` is its latest work, and `usage` includes its descendants'."""

    id: str
    status: Status
    reason: str
    output: Json
    evidence: Json
    usage: Usage
    failed: bool
    withheld: tuple[str, ...] = ()


_decode = msgspec.json.Decoder(Spawn).decode


def child_id(parent: Execution, key: str) -> str:
    """The same parent and key always give the same id, so a replay finds the same child."""
    digest = blake2b(f"{parent.id} {key}".encode(), digest_size=7).hexdigest()
    return f"{parent.root_id[:113]}.{digest}"


def find(tx: Tx, id: str) -> Spawn | None:
    row = tx.execute("SELECT record FROM spawns WHERE id = ?", (id,)).fetchone()
    return None if row is None else _decode(row[0])


def count(tx: Tx, parent_id: str) -> int:
    last = tx.execute("SELECT MAX(position) FROM spawns WHERE parent_id = ?", (parent_id,)).fetchone()[0]
    return 0 if last is None else int(last) + 1


def add(tx: Tx, parent_id: str, spawn: Spawn) -> None:
    tx.execute("INSERT INTO spawns VALUES (?, ?, ?, ?)", (parent_id, count(tx, parent_id), spawn.id, encode(spawn)))


def of_parent(tx: Tx, parent_id: str) -> list[Spawn]:
    """In the order of their creation."""
    rows = tx.execute("SELECT record FROM spawns WHERE parent_id = ? ORDER BY position", (parent_id,)).fetchall()
    return [_decode(row[0]) for row in rows]
