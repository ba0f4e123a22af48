"""The queries on the engine's tables."""

from typing import Any, NamedTuple

import msgspec

from goalagent.base.errors import AlreadyExistsError, InvalidValueError, NotFoundError, StoreError
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import Json, encode, to_nanodollars
from goalagent.continuation.records import TERMINAL, Accounting, Execution, HistoryEntry, Signal, Status
from goalagent.store.transaction import Tx

_decode = msgspec.json.Decoder(Execution).decode
_USAGE = "input_tokens, output_tokens, reasoning_tokens, cached_input_tokens, cache_write_tokens, cost"
_SELECT = f"SELECT record, turns, {_USAGE} FROM executions JOIN tallies USING (id)"


class Lease(NamedTuple):
    id: str
    fence: int
    holder: str
    started_at: float
    beat_at: float
    expires_at: float


def _usage(row: Any) -> Usage:
    return Usage(row[0], row[1], row[2], row[3], row[4], None if row[5] is None else row[5] / 1e9)


def _execution(row: Any) -> Execution:
    try:
        execution = _decode(row[0])
    except msgspec.MsgspecError as error:
        raise StoreError(f"the store is damaged: a goal's record cannot be read: {error}") from None
    stored = execution.accounting
    # Turns and usage live in the tally. The record is still private here, so it is completed in place.
    object.__setattr__(
        execution, "accounting", Accounting(stored.attempts, row[1], _usage(row[2:]), stored.active_duration)
    )
    return execution


def could_be_id(id: str) -> bool:
    """Text that no id can be is kept from the database, which may not accept it."""
    if not isinstance(id, str):
        raise InvalidValueError(f"an id is text, not {type(id).__name__}")
    return id.isascii() and id.isprintable()


def lock(tx: Tx, id: str) -> None:
    """Writers of one tree take turns."""
    if could_be_id(id):
        tx.lock_found("SELECT root_id FROM executions WHERE id = ?", (id,))


def find(tx: Tx, id: str) -> Execution | None:
    row = tx.execute(f"{_SELECT} WHERE id = ?", (id,)).fetchone() if could_be_id(id) else None
    return None if row is None else _execution(row)


def load(tx: Tx, id: str) -> Execution:
    if (execution := find(tx, id)) is None:
        raise NotFoundError(f"there is no goal with the id {id!r:.140} in this store")
    return execution


def select(tx: Tx, status: Status | None, parent_id: str | None, limit: int) -> list[Execution]:
    filters = {"status = ?": status and status.value, "parent_id = ?": parent_id}
    given = {test: value for test, value in filters.items() if value is not None}
    query = f"{_SELECT} WHERE {' AND '.join(given) or '1 = 1'} ORDER BY created_at DESC, id LIMIT ?"
    return [_execution(row) for row in tx.execute(query, (*given.values(), limit)).fetchall()]


def tree(tx: Tx, root_id: str, *, open_only: bool = False) -> list[Execution]:
    query = f"{_SELECT} WHERE root_id = ?" + (" AND open = 1" if open_only else "")
    return [_execution(row) for row in tx.execute(query, (root_id,)).fetchall()]


def tree_usage(tx: Tx, root_id: str) -> Usage:
    sums = ", ".join(f"CAST(SUM({column}) AS BIGINT)" for column in _USAGE.split(", "))
    query = f"SELECT {sums} FROM executions JOIN tallies USING (id) WHERE root_id = ?"
    return _usage(tx.execute(query, (root_id,)).fetchone())


def subtree(tx: Tx, top: Execution) -> list[Execution]:
    found = [top]
    for execution in found:
        found += map(_execution, tx.execute(f"{_SELECT} WHERE parent_id = ?", (execution.id,)).fetchall())
    return found


def subtree_usage(tx: Tx, top: Execution) -> Usage:
    return sum((execution.accounting.usage for execution in subtree(tx, top)), NO_USAGE)


def open_children(tx: Tx, id: str) -> list[str]:
    return [id for (id,) in tx.execute("SELECT id FROM executions WHERE parent_id = ? AND open = 1", (id,)).fetchall()]


def count_open_children(tx: Tx, id: str, most: int) -> int:
    query = "SELECT COUNT(*) FROM (SELECT 1 FROM executions WHERE parent_id = ? AND open = 1 LIMIT ?) AS some_rows"
    return int(tx.execute(query, (id, most)).fetchone()[0])


def count_children(tx: Tx, id: str, status: Status) -> int:
    query = "SELECT COUNT(*) FROM executions WHERE parent_id = ? AND status = ?"
    return int(tx.execute(query, (id, status.value)).fetchone()[0])


def count_tree(tx: Tx, root_id: str, most: int) -> int:
    query = "SELECT COUNT(*) FROM (SELECT 1 FROM executions WHERE root_id = ? LIMIT ?) AS some_rows"
    return int(tx.execute(query, (root_id, most)).fetchone()[0])


def count_stopping(tx: Tx, root_id: str) -> int:
    query = "SELECT COUNT(*) FROM executions WHERE root_id = ? AND open = 1 AND status IN (?, ?)"
    return int(tx.execute(query, (root_id, Status.PAUSE_REQUESTED.value, Status.CANCEL_REQUESTED.value)).fetchone()[0])


def count_open_descendants(tx: Tx, root: str) -> int:
    return int(tx.execute("SELECT open_descendants FROM tallies WHERE id = ?", (root,)).fetchone()[0])


def _count_descendant(tx: Tx, execution: Execution, change: int) -> None:
    if execution.parent_id:
        query = "UPDATE tallies SET open_descendants = open_descendants + ? WHERE id = ?"
        tx.execute(query, (change, execution.root_id))


def status_of(tx: Tx, id: str) -> Status | None:
    row = tx.execute("SELECT status FROM executions WHERE id = ?", (id,)).fetchone()
    return None if row is None else Status(row[0])


def ready_children(tx: Tx) -> list[str]:
    query = (
        "SELECT id FROM executions WHERE parent_id IS NOT NULL AND open = 1 AND status = 'ready' ORDER BY created_at"
    )
    return [id for (id,) in tx.execute(query, ()).fetchall()]


def due(tx: Tx, now: float) -> list[str]:
    return [id for (id,) in tx.execute("SELECT id FROM executions WHERE wake_at <= ?", (now,)).fetchall()]


def insert(tx: Tx, new: Execution) -> None:
    added = tx.execute(
        "INSERT INTO executions VALUES (?, ?, ?, ?, 1, NULL, ?, ?) ON CONFLICT DO NOTHING",
        (new.id, new.parent_id, new.root_id, new.status.value, new.created_at.timestamp(), encode(new)),
    )
    if not added.rowcount:
        raise AlreadyExistsError(f"the id {new.id!r} is in use; choose another")
    tx.execute("INSERT INTO tallies (id) VALUES (?)", (new.id,))
    _count_descendant(tx, new, 1)
    _add_history(tx, None, new, "create", new.reason)


def update(tx: Tx, old: Execution, new: Execution, cause: str, note: str) -> None:
    wake_at = None
    if new.status is Status.WAITING and new.wait:
        wake_at = min((at.timestamp() for at in (new.wait.not_before, new.limits.deadline) if at), default=None)
    closing = ", open = 0" if new.status in TERMINAL else ""
    tx.execute(
        f"UPDATE executions SET status = ?, wake_at = ?, record = ?{closing} WHERE id = ?",
        (new.status.value, wake_at, encode(new), new.id),
    )
    if closing:
        _count_descendant(tx, new, -1)
    _add_history(tx, old.status, new, cause, note)


def _add_history(tx: Tx, before: Status | None, new: Execution, cause: str, note: str) -> None:
    entry = before, new.status, new.phase, cause, new.accounting.attempts, note, new.updated_at
    tx.execute("INSERT INTO history VALUES (?, ?, ?)", (new.id, new.revision, encode(entry)))


def history(tx: Tx, id: str) -> list[HistoryEntry]:
    load(tx, id)
    rows = tx.execute("SELECT revision, entry FROM history WHERE id = ? ORDER BY revision", (id,)).fetchall()
    names = HistoryEntry.__match_args__
    return [
        msgspec.convert(dict(zip(names, (revision, *msgspec.json.decode(entry)), strict=True)), HistoryEntry)
        for revision, entry in rows
    ]


def delete_tree(tx: Tx, root_id: str) -> None:
    tx.execute("DELETE FROM executions WHERE root_id = ?", (root_id,))


def add_usage(tx: Tx, id: str, usage: Usage, turns: int = 0) -> None:
    cost = None if usage.cost is None else to_nanodollars(usage.cost)
    tx.execute(
        "UPDATE tallies SET turns = turns + ?, input_tokens = input_tokens + ?, output_tokens = output_tokens + ?, "
        "reasoning_tokens = reasoning_tokens + ?, cached_input_tokens = cached_input_tokens + ?, "
        "cache_write_tokens = cache_write_tokens + ?, cost = COALESCE(cost + ?, cost, ?) WHERE id = ?",
        (
            turns,
            usage.input_tokens,
            usage.output_tokens,
            usage.reasoning_tokens,
            usage.cached_input_tokens,
            usage.cache_write_tokens,
            cost,
            cost,
            id,
        ),
    )


def take_lease(tx: Tx, id: str, holder: str, now: float, expires_at: float) -> int:
    """Returns the fencing token."""
    tx.execute(
        "UPDATE tallies SET fence = fence + 1, holder = ?, stop = 0, started_at = ?, beat_at = ?, expires_at = ? "
        "WHERE id = ?",
        (holder, now, now, expires_at, id),
    )
    return int(tx.execute("SELECT fence FROM tallies WHERE id = ?", (id,)).fetchone()[0])


def renew_lease(tx: Tx, id: str, holder: str, now: float, expires_at: float) -> bool:
    query = "UPDATE tallies SET beat_at = ?, expires_at = ? WHERE id = ? AND holder = ?"
    return bool(tx.execute(query, (now, expires_at, id, holder)).rowcount)


def drop_lease(tx: Tx, id: str) -> None:
    tx.execute("UPDATE tallies SET holder = NULL WHERE id = ?", (id,))


def lease_of(tx: Tx, id: str) -> Lease | None:
    row = tx.execute(f"SELECT {', '.join(Lease._fields)} FROM tallies WHERE id = ? AND holder IS NOT NULL", (id,))
    return next(map(Lease._make, row.fetchall()), None)


def leases(tx: Tx, root_id: str | None) -> list[Lease]:
    query = f"SELECT {', '.join(Lease._fields)} FROM tallies WHERE holder IS NOT NULL"
    if root_id is None:
        return [Lease._make(row) for row in tx.execute(query, ()).fetchall()]
    query += " AND id IN (SELECT id FROM executions WHERE root_id = ? AND open = 1)"
    return [Lease._make(row) for row in tx.execute(query, (root_id,)).fetchall()]


def stop_flag(tx: Tx, id: str, fence: int, holder: str) -> bool | None:
    """Whether the stage has been asked to stop, or `None` if it has lost its lease."""
    row = tx.execute("SELECT stop FROM tallies WHERE id = ? AND fence = ? AND holder = ?", (id, fence, holder))
    found = row.fetchone()
    return None if found is None else bool(found[0])


def request_stop(tx: Tx, id: str) -> None:
    tx.execute("UPDATE tallies SET stop = 1 WHERE id = ?", (id,))


def asked_to_stop(tx: Tx) -> list[str]:
    """The holders of the stages that should stop."""
    return [
        row[0] for row in tx.execute("SELECT holder FROM tallies WHERE holder IS NOT NULL AND stop = 1", ()).fetchall()
    ]


def save_checkpoint(tx: Tx, id: str, value: Json) -> None:
    query = "INSERT INTO checkpoints VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET value = excluded.value"
    tx.execute(query, (id, encode(value)))


def checkpoint(tx: Tx, id: str) -> Json:
    row = tx.execute("SELECT value FROM checkpoints WHERE id = ?", (id,)).fetchone()
    return None if row is None else msgspec.json.decode(row[0])


def clear_checkpoint(tx: Tx, id: str) -> None:
    tx.execute("DELETE FROM checkpoints WHERE id = ?", (id,))


def add_signal(tx: Tx, id: str, signal: Signal) -> None:
    tx.execute(
        "INSERT INTO signals VALUES (?, ?, "
        "(SELECT COALESCE(MAX(position), 0) + 1 FROM signals WHERE id = ? AND key = ? AND used = 0), ?, ?, 0) "
        "ON CONFLICT DO NOTHING",
        (id, signal.id, id, signal.key, signal.key, encode(signal.payload)),
    )


def consume_signal(tx: Tx, id: str, key: str) -> Signal | None:
    query = "SELECT signal_id, payload FROM signals WHERE id = ? AND key = ? AND used = 0 ORDER BY position LIMIT 1"
    if (row := tx.execute(query, (id, key)).fetchone()) is None:
        return None
    tx.execute("UPDATE signals SET used = 1 WHERE id = ? AND signal_id = ?", (id, row[0]))
    return Signal(row[0], key, msgspec.json.decode(row[1]))
