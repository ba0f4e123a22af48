"""Handing a run to the workers, keeping it moving while they have it, and taking it back when it rests.

No process drives such a run. Whoever has changed it, or finds it stuck, calls `tend`, which is safe at any moment.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec

from goalagent.base.calls import in_thread
from goalagent.base.errors import GoalAgentError, InvalidValueError, NotFoundError
from goalagent.base.values import check_positive
from goalagent.continuation import tables
from goalagent.continuation.moves import Moves
from goalagent.continuation.records import Activation, Execution, Status
from goalagent.orchestration.engine import Engine
from goalagent.runtime import cluster_tables, resting, runs, shifts
from goalagent.runtime.cluster_tables import Handover
from goalagent.runtime.opening import NewRun, Resumption
from goalagent.runtime.runner import AlreadyRunningError
from goalagent.runtime.settings import Settings, Shift
from goalagent.store.store import Store
from goalagent.store.transaction import Tx

MAX_TAKEOVERS = 5

# The workers hold a run's claim together, so all that is refused during a run is refused while they have it.
_WORKERS = "workers:::"
# Trees that have begun are finished before new ones start, and work that was lost goes first of all.
_NEW, _BEGUN, _RECOVERED = range(3)

_log = logging.getLogger("goalagent")


async def prepare(store: Store) -> None:
    """Create the queue's tables on first use. Raises `InvalidValueError` for a store that workers cannot share."""
    if not store.name.startswith("postgresql://"):
        raise InvalidValueError(f"workers need a PostgreSQL store (postgresql://...), and this one is {store.name}")
    await in_thread(cluster_tables.load_queue_library)
    await store.write(cluster_tables.install)


async def submit(store: Store, new: NewRun, queue: str) -> None:
    """Create a run and its first job, in one transaction. An id that was used for the same goal changes nothing."""

    def exists(tx: Tx) -> bool:
        if root := tables.find(tx, new.id):
            new.require_same(root, runs.find(tx, new.id))
        return root is not None

    def create(tx: Tx) -> bool:
        tx.lock(new.id)
        if exists(tx):
            return False
        new.create(Engine(store).moves(tx))
        _hand_over(tx, new.id, queue)
        return True

    await prepare(store)
    if shifts.may_write(new.settings) and await store.read(exists):
        return
    begun = await shifts.begin(new.settings)
    new = replace(new, settings=msgspec.structs.replace(new.settings, detached=True, shift=begun))
    if await store.write(create):
        await _warn_if_unserved(store, queue)


async def hand_back(store: Store, id: str, resumption: Resumption) -> None:
    """Resume a detached run, which takes none of its agent's code. Raises `StateError` while the workers have it."""
    await follow_up(store, id)
    settings = (await store.read(partial(runs.load, id=id))).settings
    begun = None
    with suppress(InvalidValueError):  # Where the workspace is out of reach, the first worker takes the snapshot.
        if not await store.read(partial(_is_claimed, id=id)) and await _has_snapshots(settings):
            begun = await shifts.begin(settings)

    def reopen(moves: Moves, root: Execution) -> str:
        run = cluster_tables.handover(moves.tx, id)
        assert run is not None
        if run.since is not None:
            raise AlreadyRunningError(root)
        used = tables.tree_usage(moves.tx, id)
        if resumption.max_cost and used.tokens and used.cost is None:
            raise InvalidValueError(
                f"a dollar limit needs a price, and the model of {id} has none; limit tokens instead"
            )
        resumption.apply(moves, root)
        if begun:
            runs.amend(moves.tx, id, shift=begun)
        _hand_over(moves.tx, id, run.queue)
        return run.queue

    await _warn_if_unserved(store, await Engine(store).control(id, reopen))


def _hand_over(tx: Tx, id: str, queue: str) -> None:
    row, now = runs.load(tx, id), time.time()
    max_time = row.settings.max_time
    run = Handover(id, queue, now, None if max_time is None else now + max_time - row.elapsed)
    runs.claim(tx, id, _WORKERS, math.inf)
    cluster_tables.save_handover(tx, run)
    cluster_tables.enqueue(tx, run, None, _NEW)


async def _warn_if_unserved(store: Store, queue: str) -> None:
    if not await store.read(partial(cluster_tables.is_served, queue=queue)):
        _log.warning("no worker is serving the agent %s, so its goals wait; start one with `goalagent worker`", queue)


async def follow_up(store: Store, id: str) -> None:
    """Act on what has been done to a run from outside, such as a cancel that woke a parent, if it is detached."""
    row = await store.read(partial(runs.find, id=id))
    if row and row.settings.detached:
        await prepare(store)
        await tend(Engine(store), id, None, reclaim=True)


async def tend(engine: Engine, id: str, ready: Collection[str] | None, *, reclaim: bool = False) -> list[str]:
    """Do all that a run needs in order to go on or to rest, and return the goals that were cut off and now go on.

    The goals in `ready`, or with `None` all that are ready, get a job. `reclaim` takes back abandoned stages.
    """

    def look(tx: Tx) -> tuple[list[str], tuple[Handover, Settings] | None]:
        tx.lock(id)
        run, moves = cluster_tables.handover(tx, id), engine.moves(tx)
        if run is None or run.since is None:
            return [], None
        for lease in tables.leases(tx, id) if reclaim else ():
            if moves.is_abandoned(lease):
                moves.reclaim(lease)
        if run.deadline is not None and run.deadline <= moves.now.timestamp():
            if cluster_tables.is_active(tx, id, in_stage=True):  # Each worker stops its own at the deadline.
                return [], None
            reason = f"max_time ({runs.load(tx, id).settings.max_time:g} seconds) is used up"
            resting.halt(moves, moves.load(id), "limit", reason)
        else:
            revived = _keep_moving(moves, run, ready, _RECOVERED if reclaim else _BEGUN)
            if cluster_tables.is_active(tx, id):
                return revived, None
            if resting.settle(moves, moves.load(id)):
                cluster_tables.enqueue(tx, run, None, _BEGUN)
                return [], None
        row = runs.load(tx, id)
        if row.settings.shift and not row.settings.shift.resting:
            return [], (run, row.settings)
        _take_back(tx, run, row.elapsed)
        return [], None

    revived, closing = await engine.store.write(look)
    if closing:
        await _close_shift(engine.store, *closing)
    return revived


def _keep_moving(moves: Moves, run: Handover, ready: Collection[str] | None, priority: int) -> list[str]:
    tx, due, revived = moves.tx, [], []
    for id in cluster_tables.interrupted_or_due(tx, run.id, moves.now.timestamp()):
        goal = moves.load(id)
        if goal.status is Status.WAITING:
            due.append(moves.wake(goal, Activation("time", moves.now)).id)
        elif goal.passing:
            if cluster_tables.count_takeover(tx, id) < MAX_TAKEOVERS:
                revived.append(resting.wake(moves, goal).id)
            else:
                cluster_tables.forget_takeovers(tx, id)
                reason = f"{MAX_TAKEOVERS} workers in a row stopped at the same step, which may be what ends them"
                moves.save(goal, "interrupt", reason=reason, passing=False)
    cluster_tables.enqueue(tx, run, revived, _RECOVERED)
    cluster_tables.enqueue(tx, run, None if ready is None else [*ready, *due], priority)
    return revived


def _take_back(tx: Tx, run: Handover, elapsed: float) -> None:
    assert run.since is not None
    runs.renew(tx, run.id, _WORKERS, None, elapsed + max(0, min(time.time(), run.deadline or math.inf) - run.since))
    cluster_tables.save_handover(tx, run._replace(since=None, deadline=None))


async def _close_shift(store: Store, run: Handover, settings: Settings) -> None:
    ended = settings.shift
    try:
        await require_workspace(settings)
        ended = await shifts.end(settings, partial(_log.warning, "%s: %s", run.id))
    except (GoalAgentError, OSError) as error:  # The shift stays open, as after a crash.
        _log.warning("%s has stopped, but its workspace could not be looked over: %s", run.id, error)

    def close(tx: Tx) -> None:
        tx.lock(run.id)
        if cluster_tables.handover(tx, run.id) == run:
            runs.amend(tx, run.id, shift=ended)
            _take_back(tx, run, runs.load(tx, run.id).elapsed)

    await store.write(close)


async def open_shift(store: Store, run: Handover, settings: Settings) -> Settings:
    """The settings, with a shift under way. Of several workers that begin one at once, the first counts."""

    def keep(begun: Shift | None, tx: Tx) -> Settings:
        tx.lock(run.id)
        stored = runs.load(tx, run.id).settings
        first = stored.shift == settings.shift and cluster_tables.handover(tx, run.id) == run
        return runs.amend(tx, run.id, shift=begun) if first else stored

    begun = await shifts.begin(settings)
    return settings if begun == settings.shift else await store.write(partial(keep, begun))


async def _has_snapshots(settings: Settings) -> bool:
    if settings.workspace and settings.shift:
        try:
            await settings.workspace.diff(settings.shift.snapshot, settings.shift.snapshot)
        except NotFoundError:
            return False
    return True


async def require_workspace(settings: Settings) -> None:
    """Raises `InvalidValueError` unless this machine has the run's folder, and not merely one of the same name."""
    folder = settings.workspace.root if settings.workspace else settings.check_folder
    if folder and not os.path.isdir(folder):
        raise InvalidValueError(f"it lacks the workspace {folder}; every worker needs that folder, at that path")
    if not await _has_snapshots(settings):
        raise InvalidValueError(
            f"it lacks the run's snapshots of {folder}, so that may be another folder; "
            "every worker must share the workspace, and GOALAGENT_HOME, with the process that submits"
        )


def _is_claimed(tx: Tx, id: str) -> bool:
    return runs.load(tx, tables.load(tx, id).root_id).claimed


async def until_rest(store: Store, id: str, timeout: float | None = None) -> None:
    """Wait until nothing is working on a goal's run, or for `timeout` seconds."""
    check_positive(timeout, "timeout")
    deadline, pause = time.monotonic() + (timeout or math.inf), 0.01
    while await store.read(partial(_is_claimed, id=id)) and (left := deadline - time.monotonic()) > 0:
        await asyncio.sleep(min(pause := min(pause * 1.5, 0.5), left))
