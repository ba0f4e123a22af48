"""The queries on the cluster's tables: Procrastinate's, which are created on first use, and two of our own.

`handovers` has a row for each detached run, with a `since` for as long as the workers have it. `takeovers` counts how
often a goal has lost its worker at one place in its journal. A job says only that a goal may be ready. So a second one
does no harm, and one that is lost can be told from the goal.
"""

from collections.abc import Collection
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from goalagent.base.errors import MissingExtraError
from goalagent.continuation.records import IN_STAGE
from goalagent.continuation.tables import Lease
from goalagent.store.transaction import Tx

if TYPE_CHECKING:
    from procrastinate import App

    from goalagent.store.postgres import PostgresTx

TASK = "goalagent.advance"

_IN_STAGE = f"status IN ({', '.join(sorted(repr(status.value) for status in IN_STAGE))})"
_ACTIVE = f"(status = 'ready' OR {_IN_STAGE} OR wake_at IS NOT NULL)"
_JOBLESS = (
    "status = 'ready' AND NOT EXISTS "
    "(SELECT 1 FROM procrastinate_jobs AS job WHERE job.queueing_lock = executions.id AND job.status = 'todo')"
)
_UNDER_WAY = "SELECT id FROM handovers WHERE queue = ? AND since IS NOT NULL"


class Handover(NamedTuple):
    """One stretch of a run with the workers. `deadline` is when its `max_time` is used up."""

    id: str
    queue: str
    since: float | None
    deadline: float | None


@cache
def _app() -> "App":
    """It has no connections, since jobs are written on the store's own."""
    try:
        import procrastinate
    except ImportError as error:
        raise MissingExtraError("handing goals to workers", "postgres") from error
    return procrastinate.App(connector=procrastinate.SyncPsycopgConnector())


def _connection(tx: Tx) -> Any:
    return cast("PostgresTx", tx).connection


def install(tx: Tx) -> None:
    query = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'procrastinate_jobs'"
    if not tx.execute(query, ()).fetchone():
        schema = _app().schema_manager.get_schema()
        tx.lock("goalagent migrations")
        if not tx.execute(query, ()).fetchone():
            _connection(tx).execute(schema)


def load_queue_library() -> None:
    """Importing takes too long to be done under a tree's lock."""
    _app()


def handover(tx: Tx, id: str) -> Handover | None:
    row = tx.execute("SELECT id, queue, since, deadline FROM handovers WHERE id = ?", (id,)).fetchone()
    return Handover._make(row) if row else None


def save_handover(tx: Tx, row: Handover) -> None:
    tx.execute(
        "INSERT INTO handovers VALUES (?, ?, ?, ?) "
        "ON CONFLICT (id) DO UPDATE SET since = excluded.since, deadline = excluded.deadline",
        row,
    )


def enqueue(tx: Tx, run: Handover, ids: Collection[str] | None, priority: int) -> None:
    """Give a job to each of these goals, or of all in the tree, that is ready and has none waiting.

    The caller holds the tree's lock, so no one else adds one meanwhile.
    """
    among, given = ("root_id = ? AND open = 1", run.id) if ids is None else ("id = ANY(?)", list(ids))
    if not given:
        return
    rows = tx.execute(f"SELECT id FROM executions WHERE {among} AND {_JOBLESS} ORDER BY created_at", (given,))
    app = _app()
    jobs = [
        app.configure_task(TASK, queue=run.queue, queueing_lock=id, priority=priority).make_new_job(id=id)
        for (id,) in rows.fetchall()
    ]
    if jobs:
        app.job_manager.batch_defer_jobs(jobs, connection=_connection(tx))


def is_active(tx: Tx, root_id: str, *, in_stage: bool = False) -> bool:
    """Whether any goal of a tree will move without help or, with `in_stage`, is being worked on."""
    query = f"SELECT 1 FROM executions WHERE root_id = ? AND open = 1 AND {_IN_STAGE if in_stage else _ACTIVE} LIMIT 1"
    return bool(tx.execute(query, (root_id,)).fetchone())


def interrupted_or_due(tx: Tx, root_id: str, now: float) -> list[str]:
    query = "SELECT id FROM executions WHERE root_id = ? AND open = 1 AND (status = 'interrupted' OR wake_at <= ?)"
    return [id for (id,) in tx.execute(query, (root_id, now)).fetchall()]


def count_takeover(tx: Tx, id: str) -> int:
    """Returns how many there have now been with nothing recorded between them."""
    query = (
        "INSERT INTO takeovers VALUES (?, (SELECT COALESCE(MAX(position), -1) FROM journal WHERE id = ?), 1) "
        "ON CONFLICT (id) DO UPDATE SET position = excluded.position, "
        "count = CASE WHEN takeovers.position = excluded.position THEN takeovers.count + 1 ELSE 1 END RETURNING count"
    )
    return int(tx.execute(query, (id, id)).fetchone()[0])


def forget_takeovers(tx: Tx, id: str) -> None:
    tx.execute("DELETE FROM takeovers WHERE id = ?", (id,))


def untended(tx: Tx, queue: str, now: float) -> list[str]:
    """The runs that are out of time or at rest, or that have a goal which is interrupted or due."""
    goals = "SELECT 1 FROM executions WHERE root_id = handovers.id AND open = 1"
    query = (
        f"{_UNDER_WAY} AND (deadline <= ? OR NOT EXISTS ({goals} AND {_ACTIVE}) "
        f"OR EXISTS ({goals} AND (status = 'interrupted' OR wake_at <= ?)))"
    )
    return [id for (id,) in tx.execute(query, (queue, now, now)).fetchall()]


def jobless(tx: Tx, queue: str) -> list[tuple[str, str, int]]:
    """Each ready goal that has no job waiting: its root, its id, and a number that changes when it is worked on."""
    query = (
        "SELECT root_id, id, fence FROM executions JOIN tallies USING (id) "
        f"WHERE root_id IN ({_UNDER_WAY}) AND open = 1 AND {_JOBLESS}"
    )
    return tx.execute(query, (queue,)).fetchall()


def leases(tx: Tx, queue: str) -> list[tuple[str, Lease]]:
    """Each lease, with its root."""
    query = (
        f"SELECT root_id, {', '.join(Lease._fields)} FROM tallies JOIN executions USING (id) "
        f"WHERE holder IS NOT NULL AND root_id IN ({_UNDER_WAY})"
    )
    return [(row[0], Lease._make(row[1:])) for row in tx.execute(query, (queue,)).fetchall()]


def client_name(queue: str) -> str:
    """What a worker's connections are called on the server."""
    return f"goalagent worker {queue}"


def is_served(tx: Tx, queue: str) -> bool:
    query = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND application_name = ? LIMIT 1"
    return bool(tx.execute(query, (client_name(queue),)).fetchone())
