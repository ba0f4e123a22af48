"""The queries on the table of runs, and the claim that lets one runner at a time drive a tree."""

import time
from typing import Any, NamedTuple

import msgspec

from goalagent.base.errors import NotFoundError, StoreError
from goalagent.base.values import encode
from goalagent.continuation import holders
from goalagent.runtime.settings import Settings
from goalagent.store.transaction import Tx

_decode = msgspec.json.Decoder(Settings).decode


class RunRow(NamedTuple):
    id: str
    holder: str | None
    expires_at: float | None
    elapsed: float
    """The seconds for which runners have driven it."""
    settings: Settings

    @property
    def claimed(self) -> bool:
        return bool(self.holder and (self.expires_at or 0) > time.time() and not holders.is_dead(self.holder))


def find(tx: Tx, id: str) -> RunRow | None:
    row = tx.execute("SELECT holder, expires_at, elapsed, settings FROM runs WHERE id = ?", (id,)).fetchone()
    try:
        return None if row is None else RunRow(id, row[0], row[1], row[2], _decode(row[3]))
    except msgspec.MsgspecError as error:
        raise StoreError(f"the store is damaged: the settings of {id} cannot be read: {error}") from None


def load(tx: Tx, id: str) -> RunRow:
    if (row := find(tx, id)) is None:
        raise NotFoundError(
            f"{id} was created through the Engine, not by an Agent, so only its own handlers can run it"
        )
    return row


def add(tx: Tx, id: str, created_at: float, settings: Settings) -> None:
    tx.execute("INSERT INTO runs (id, created_at, settings) VALUES (?, ?, ?)", (id, created_at, encode(settings)))


def amend(tx: Tx, id: str, **changes: Any) -> Settings:
    tx.lock(id)
    settings = msgspec.structs.replace(load(tx, id).settings, **changes)
    tx.execute("UPDATE runs SET settings = ? WHERE id = ?", (encode(settings), id))
    return settings


def claim(tx: Tx, id: str, holder: str, seconds: float) -> None:
    tx.execute("UPDATE runs SET holder = ?, expires_at = ? WHERE id = ?", (holder, time.time() + seconds, id))


def renew(tx: Tx, id: str, holder: str, seconds: float | None, elapsed: float) -> bool:
    """Keep the claim for so many seconds more or, with `None`, give it up. Returns false if it was lost."""
    tx.lock(id)
    kept = (None, None) if seconds is None else (holder, time.time() + seconds)
    query = "UPDATE runs SET holder = ?, expires_at = ?, elapsed = ? WHERE id = ? AND holder = ?"
    return bool(tx.execute(query, (*kept, elapsed, id, holder)).rowcount)


def newest(tx: Tx, limit: int) -> list[str]:
    return [id for (id,) in tx.execute("SELECT id FROM runs ORDER BY created_at DESC LIMIT ?", (limit,)).fetchall()]


def created_before(tx: Tx, moment: float) -> list[str]:
    return [id for (id,) in tx.execute("SELECT id FROM runs WHERE created_at < ?", (moment,)).fetchall()]
