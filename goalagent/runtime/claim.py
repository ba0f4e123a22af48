"""A runner's claim on a run. A parked root holds no lease, so this is what keeps a second runner out."""

import asyncio
from contextlib import suppress
from functools import partial

from goalagent.base.clock import Clock
from goalagent.base.errors import StoreError
from goalagent.continuation import holders
from goalagent.runtime import runs
from goalagent.store.store import Store
from goalagent.store.transaction import Tx


class Claim:
    """Once taken it renews itself, and keeps count of the time for which the run has been driven."""

    def __init__(self, store: Store, id: str, clock: Clock, seconds: float) -> None:
        self._store, self._id, self._clock, self._seconds = store, id, clock, seconds
        self._holder = holders.begin()
        self._keeper: asyncio.Task[None] | None = None
        self._began = 0.0
        self.taken = self.lost = False

    def take(self, tx: Tx) -> runs.RunRow:
        runs.claim(tx, self._id, self._holder, self._seconds)
        row = runs.load(tx, self._id)
        tx.after_commit(partial(self._taken, row.elapsed))
        return row

    def _taken(self, elapsed: float) -> None:
        self.taken, self._began = True, self._clock.now().timestamp() - elapsed
        self._keeper = asyncio.get_running_loop().create_task(self._keep())

    def elapsed(self) -> float:
        return self._clock.now().timestamp() - self._began

    async def _keep(self) -> None:
        while not self.lost:
            await asyncio.sleep(self._seconds / 6)
            with suppress(StoreError):  # The work meets the fault itself, at its next write.
                await self.renew()

    async def renew(self) -> bool:
        """Returns whether the claim is still held."""
        self.lost = not await self._write(self._seconds)
        return not self.lost

    async def release(self) -> None:
        try:
            if self._keeper:
                self._keeper.cancel()
                self._keeper = None
                await self._write(None)
        finally:
            holders.end(self._holder)

    async def _write(self, seconds: float | None) -> bool:
        elapsed = self.elapsed()
        return await self._store.write(lambda tx: runs.renew(tx, self._id, self._holder, seconds, elapsed))
