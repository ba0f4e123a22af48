"""A root goal with a pool and a spawner."""

import itertools

from goalagent import Engine, Grant, Ledger, Spawner, SpawnRefusedError, SubGoal, prepare
from tests.continuation.running import create


class Family:
    def __init__(self, store, **options):
        self.engine, self.ledger, self.spawner = Engine(store), Ledger(store), Spawner(store, **options)
        self.enqueued, self._numbers = [], itertools.count()
        self.spawner.set_enqueue(self.enqueued.append)

    async def spawn(self, parent="root", **fields):
        key = str(next(self._numbers))
        return await self.spawner.spawn(parent, SubGoal(**{"objective": f"part {key}"} | fields), key=key)

    async def refusal(self, parent="root", **fields):
        """The refusal of a spawn, which must leave nothing behind."""
        before = await self.engine.list(), await self.ledger.get("pool"), list(self.enqueued)
        try:
            await self.spawn(parent, **fields)
        except SpawnRefusedError as refusal:
            assert (await self.engine.list(), await self.ledger.get("pool"), self.enqueued) == before
            return refusal
        raise AssertionError("the spawn was not refused")

    async def tokens(self):
        """Spent, held and reserved."""
        pool = await self.ledger.get("pool")
        return pool.spent.tokens, pool.held.tokens, pool.reserved.tokens

    async def statuses(self, *ids):
        return [result.status for result in (await self.spawner.poll(ids))[0]]


async def family(store, max_tokens=100, max_cost=None, grant=None, **options):
    made, setup = Family(store, **options), prepare("the whole job")
    await made.ledger.create("pool", max_tokens=max_tokens, max_cost=max_cost)
    await create(made.engine, "root", controller_state=setup.controller_state, grant=grant or Grant.all(), pool="pool")
    return made
