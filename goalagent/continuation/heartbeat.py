"""Renewing the leases of running stages, and bringing them requests to stop from other processes."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from goalagent.base.errors import StoreError
from goalagent.continuation import holders, tables
from goalagent.continuation.stages import Stage
from goalagent.store.store import Store
from goalagent.store.transaction import Tx

POLL_SECONDS = 0.5

_heartbeats: dict[tuple[Store, asyncio.AbstractEventLoop, float], "_Heartbeat"] = {}


@contextmanager
def beating(stage: Stage, lease_seconds: float) -> Iterator[None]:
    """Stages of every engine share a heartbeat, so that a service polls its store no more than one goal does."""
    key = stage.store, stage.loop, lease_seconds
    heartbeat = _heartbeats[key] = _heartbeats.get(key) or _Heartbeat(*key)
    heartbeat.stages.add(stage)
    try:
        yield
    finally:
        heartbeat.stages.remove(stage)
        if not heartbeat.stages:
            _heartbeats.pop(key).stop()


class _Heartbeat:
    def __init__(self, store: Store, loop: asyncio.AbstractEventLoop, lease_seconds: float) -> None:
        self._store, self._loop, self._lease_seconds = store, loop, lease_seconds
        self._interval = min(POLL_SECONDS, lease_seconds / 3)
        self.stages: set[Stage] = set()
        self._pending: asyncio.TimerHandle | asyncio.Task[None] = loop.call_later(self._interval, self._start)

    def stop(self) -> None:
        self._pending.cancel()
        del self._pending  # A cancelled task refers back to this, and would leave both to the collector.

    def _start(self) -> None:
        self._pending = self._loop.create_task(self._beat())

    async def _beat(self) -> None:
        renewed = self._loop.time() - self._interval
        while True:
            with suppress(StoreError):  # The stages meet the fault themselves, at their next write.
                for holder in await self._store.read(tables.asked_to_stop):
                    holders.ask_to_stop(holder)
                if self._loop.time() - renewed >= self._lease_seconds / 3 - self._interval:
                    renewed = self._loop.time()
                    await asyncio.gather(*map(self._renew, self.stages))
            await asyncio.sleep(self._interval)

    async def _renew(self, stage: Stage) -> None:
        def renew(tx: Tx) -> bool:
            now = stage.moves(tx).now.timestamp()
            return tables.renew_lease(tx, stage.execution.id, stage.holder, now, now + self._lease_seconds)

        # One engine's faulty clock must not cost the stages of others their leases.
        with suppress(Exception):
            if not await self._store.write(renew):
                stage.stop()
