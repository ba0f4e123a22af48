"""Looking at stored goals and steering them from outside. None of this needs a model."""

import asyncio
import builtins
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

from goalagent.agent import journal
from goalagent.base.calls import sync
from goalagent.base.errors import InvalidValueError, NotFoundError, StateError
from goalagent.base.values import check_count
from goalagent.continuation import tables
from goalagent.continuation.engine import delete_tree
from goalagent.continuation.moves import Moves
from goalagent.continuation.records import TERMINAL, Execution, HistoryEntry
from goalagent.goal.evidence import Evidence
from goalagent.orchestration.engine import Engine
from goalagent.runtime import cluster, runs, shifts
from goalagent.runtime.evidence import evidence_of
from goalagent.runtime.run import Run, RunSummary, read_run, read_summary
from goalagent.runtime.settings import Settings
from goalagent.store.store import StoreLike, as_store
from goalagent.store.transaction import Tx
from goalagent.workspace.workspace import Restored

_STOP_SECONDS = 3
_DELETES_AT_ONCE = 50


class Goals:
    """The goals in a store. Each call has an async twin with the prefix `a`, and works during another process's run.

    An unknown id raises `NotFoundError`.
    """

    def __init__(self, store: StoreLike = None) -> None:
        self.store = as_store(store)
        self._engine = Engine(self.store)

    async def aget(self, id: str) -> Run:
        return await self.store.read(partial(read_run, id=id), large=True)

    async def alist(self, limit: int = 50) -> builtins.list[RunSummary]:
        """The newest root goals first."""
        check_count(limit, "limit")
        return await self.store.read(lambda tx: [read_summary(tx, id) for id in runs.newest(tx, limit)], large=True)

    async def ahistory(self, id: str) -> builtins.list[HistoryEntry]:
        """Every transition of one goal, top-ups among them."""
        return await self._engine.history(id)

    async def aevidence(self, id: str) -> Evidence:
        """One goal's tool calls with their whole results, its latest answer, and the checks and changes last judged."""

        def read(tx: Tx) -> Evidence:
            run = read_run(tx, id)
            talk = journal.replay(tx, id)
            evidence = evidence_of(talk, run.task, run.condition, [])
            evidence["observations"] += talk.unfinished_turn
            if talk.examined.changes:
                evidence["changes"] = [*talk.examined.changes]
            if talk.examined.checks:
                evidence["checks"] = [*talk.examined.checks]
            return evidence

        return await self.store.read(read, large=True)

    async def apause(self, id: str) -> Run:
        """Pause the whole tree that a goal belongs to. `Agent.resume` goes on with it."""
        root_id = (await self._engine.get(id)).root_id
        await self._engine.pause(root_id)
        return await self._once_stopped(root_id, root_id)

    async def acancel(self, id: str) -> Run:
        """End a goal and its unfinished descendants, for good."""
        return await self._once_stopped((await self._engine.cancel(id)).root_id, id)

    async def _once_stopped(self, root_id: str, id: str) -> Run:
        """Wait briefly for the runner to stop. What a dead one left is reclaimed here."""
        deadline = time.monotonic() + _STOP_SECONDS
        while True:
            await self._engine.recover(root_id)
            stopping = await self.store.read(partial(tables.count_stopping, root_id=root_id))
            if not stopping or time.monotonic() > deadline:
                await cluster.follow_up(self.store, root_id)
                return await self.aget(id)
            await asyncio.sleep(0.02)

    async def adelete(self, id: str) -> None:
        """Delete a root goal, its descendants and its snapshots. Raises `StateError` while it is running."""
        await self._engine.recover((await self._engine.get(id)).root_id)
        if settings := await self._engine.control(id, _delete):
            await shifts.forget(settings)

    async def aprune(self, older_than: timedelta, *, unfinished: bool = False) -> builtins.list[str]:
        """Delete the root goals that ended longer ago than this, and return their ids.

        With `unfinished`, also those that have rested that long and could still be resumed.
        """
        if not isinstance(older_than, timedelta) or older_than < timedelta():
            raise InvalidValueError(f"older_than must be a timedelta that is not negative, not {older_than!r}")
        cutoff, pruned = time.time() - older_than.total_seconds(), []

        def delete_if_old(moves: Moves, root: Execution) -> Settings | None:
            old = root.updated_at.timestamp() < cutoff and (unfinished or root.status in TERMINAL)
            return _delete(moves, root) if old else None

        async def prune(id: str) -> None:
            with suppress(NotFoundError, StateError):
                if settings := await self._engine.control(id, delete_if_old):
                    pruned.append(id)
                    await shifts.forget(settings)

        ids = await self.store.read(partial(runs.created_before, moment=cutoff), large=True)
        for start in range(0, len(ids), _DELETES_AT_ONCE):
            await asyncio.gather(*map(prune, ids[start : start + _DELETES_AT_ONCE]))
        return pruned

    async def asettings(self, id: str) -> Settings:
        """The options that a goal's run began with."""
        return await self.store.read(lambda tx: runs.load(tx, tables.load(tx, id).root_id).settings)

    async def adiff(self, id: str) -> str:
        """What a run changed in its workspace, as a unified diff. What the user, its checks and other runs
        changed is left out."""
        return await shifts.diff(await self.asettings(id))

    async def arestore(self, id: str, *, undo: bool = False) -> Restored:
        """Undo what a run changed in its workspace or, with `undo`, undo the last restore.

        Files that have been edited since, or that someone else may have changed, are left alone and named.
        """

        def check(tx: Tx) -> Settings:
            goal = tables.load(tx, id)
            if goal.parent_id:
                raise InvalidValueError(f"{id} shares the workspace of {goal.root_id}; restore that")
            _require_unclaimed(tx, goal, "restore")
            return runs.load(tx, id).settings

        settings = await self.store.read(check)
        if not settings.shift:
            raise InvalidValueError(f"{id} could not write to a workspace")
        if (restored := await shifts.restore(settings, undo)) is None:
            raise InvalidValueError(f"{id} has not been restored")
        return restored

    get = sync(aget)
    list = sync(alist)
    settings = sync(asettings)
    history = sync(ahistory)
    evidence = sync(aevidence)
    pause = sync(apause)
    cancel = sync(acancel)
    delete = sync(adelete)
    prune = sync(aprune)
    diff = sync(adiff)
    restore = sync(arestore)


def _require_unclaimed(tx: Tx, root: Execution, operation: str) -> runs.RunRow | None:
    row = runs.find(tx, root.id)
    if row and row.claimed:
        raise StateError(operation, "running", root.phase, f"pause or cancel {root.id} first")
    return row


def _delete(moves: Moves, root: Execution) -> Settings | None:
    row = _require_unclaimed(moves.tx, root, "delete")
    delete_tree(moves, root)
    return row.settings if row else None
