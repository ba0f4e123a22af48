"""Whatever happens to a tree, in whatever order, its limits hold."""

import asyncio
import random
from contextlib import suppress
from datetime import timedelta

import pytest

from goalagent import (
    Amount,
    Decision,
    Engine,
    Grant,
    LeaseLostError,
    LimitReachedError,
    Park,
    Spawner,
    SpawnRefusedError,
    StateError,
    Store,
    Usage,
    Wait,
    WorkResult,
)
from tests.continuation.running import Held, advance
from tests.orchestration.family import family

pytestmark = pytest.mark.anyio

ACTIONS, MAX_DEPTH, CONCURRENCY = ["delegate_subgoal", "read", "write", "shell"], 2, 5
ANSWERS = [WorkResult(), WorkResult(), Park("no budget"), Park("children", wait=Wait(children_below=1)), None]


class History:
    """Makes random moves, and keeps its own account of what each goal has spent."""

    def __init__(self, goals, seed):
        self.goals, self.random = goals, random.Random(seed)
        self.holds, self.stages, self.caps, self.spent = [], {}, {}, {}
        self.made = set()

    async def spawn(self, goal):
        actions = self.random.choice([None, None, self.random.sample(ACTIONS, 3), []])
        cap = self.random.choice([None, None, 25, 120])
        self.caps[await self.goals.spawn(goal.id, actions=actions, max_tokens=cap)] = cap

    async def hold(self, goal):
        tokens = self.random.randint(1, 90)
        cost = self.random.randint(0, 90) / 1000
        self.holds.append((goal.id, tokens, cost, await self.goals.ledger.hold(goal.id, tokens, cost, wait=False)))

    async def settle(self, _):
        if self.holds:
            id, tokens, cost, hold = self.holds.pop(self.random.randrange(len(self.holds)))
            used = self.random.choice([None, self.random.randint(0, tokens)])
            await self.goals.ledger.settle(hold, None if used is None else Usage(used, cost=cost / 2))
            self.charge(id, tokens if used is None else used)

    def charge(self, id, tokens):
        self.spent[id] = self.spent.get(id, 0) + tokens

    def forfeit(self, ids):
        for entry in [entry for entry in self.holds if entry[0] in ids]:
            self.holds.remove(entry)
            self.charge(*entry[:2])

    async def start(self, goal):
        if goal.status == "ready" and goal.phase == "work":
            held = Held(self.random.choice(ANSWERS), stubborn=True)
            action = "continue" if goal.id == "root" else self.random.choice(["complete", "fail", "continue"])
            held.task = asyncio.create_task(advance(self.goals.engine, goal.id, work=held, decide=Decision(action)))
            held.task.add_done_callback(lambda _: held.started.set())
            await held.started.wait()
            self.stages[held] = goal.id

    async def finish(self, _):
        if self.stages:
            id = self.stages.pop(held := self.random.choice(list(self.stages)))
            with suppress(LeaseLostError):
                await held.finish()
                if held.answer is None and hasattr(held, "request"):  # It ran, and failed.
                    self.forfeit({id})

    async def cancel(self, goal):
        if goal.parent_id:
            await self.goals.engine.cancel(goal.id)

    async def pause(self, goal):
        await self.goals.engine.pause(goal.id)

    async def wake(self, goal):
        engine = self.goals.engine
        await {"paused": engine.resume, "interrupted": engine.retry_work}.get(goal.status, engine.top_up)(goal.id)

    async def top_up(self, _):
        pool = await self.goals.ledger.get("pool")
        await self.goals.ledger.top_up("pool", max_tokens=pool.max_tokens + 60, max_cost=pool.max_cost + 0.04)

    async def restart(self, _):
        old = self.goals.spawner
        self.goals.spawner = Spawner(
            old.store, max_depth=MAX_DEPTH, concurrency=CONCURRENCY, reservation=old.reservation
        )
        self.goals.spawner.set_enqueue(self.goals.enqueued.append)
        now = self.goals.engine.clock
        self.forfeit({goal.id for goal in await Engine(old.store, clock=lambda: now() + timedelta(hours=1)).recover()})
        await self.goals.spawner.recover()

    async def check(self):
        goals = {goal.id: goal for goal in sorted(await self.goals.engine.list(), key=lambda goal: goal.id)}
        self.forfeit({id for id, goal in goals.items() if goal.status.terminal})
        pool = await self.goals.ledger.get("pool")
        amounts = pool.spent, pool.held, pool.reserved
        assert sum(each.tokens for each in amounts) <= pool.max_tokens
        assert round(sum(each.cost for each in amounts), 9) <= pool.max_cost
        assert (pool.spent.tokens, pool.held.tokens) == (sum(self.spent.values()), sum(each[1] for each in self.holds))
        unfinished = [goal for goal in goals.values() if goal.parent_id and not goal.status.terminal]
        assert len(unfinished) <= CONCURRENCY
        assert pool.reserved.tokens <= 40 * len(unfinished)
        for goal in goals.values():
            assert goal.accounting.usage.tokens == self.spent.get(goal.id, 0)
            if parent := goals.get(goal.parent_id):
                assert goal.grant.actions <= parent.grant.actions
                assert goal.depth == parent.depth + 1 <= MAX_DEPTH
                assert not parent.status.terminal or goal.status.terminal or goal.status == "cancel_requested"
                subtree = [each.id for each in goals.values() if goal.id in (each.id, each.parent_id)]
                assert sum(self.spent.get(id, 0) for id in subtree) <= (self.caps[goal.id] or pool.max_tokens)
        return list(goals.values())

    async def run(self, steps):
        moves = {self.spawn: 5, self.hold: 5, self.settle: 4, self.start: 4, self.finish: 3, self.wake: 3}
        moves |= dict.fromkeys((self.cancel, self.pause, self.top_up, self.restart), 1)
        for move in self.random.choices(list(moves), list(moves.values()), k=steps):
            goals = await self.check()
            with suppress(SpawnRefusedError, LimitReachedError, StateError):
                await move(self.random.choice([goal for goal in goals if not goal.status.terminal]))
                self.made.add(move.__name__)
        await self.goals.engine.cancel("root")
        while self.stages:
            await self.finish(None)
        assert all(goal.status.terminal for goal in await self.check())
        pool = await self.goals.ledger.get("pool")
        assert pool.held == pool.reserved == Amount()
        assert {"spawn", "hold"} <= self.made


async def live_through(store, seed):
    options = {"max_depth": MAX_DEPTH, "concurrency": CONCURRENCY, "reservation": Amount(40, 0.02)}
    await History(await family(store, 300, 0.25, Grant(ACTIONS[:3]), **options), seed).run(150)


@pytest.mark.parametrize("seed", range(40))
async def test_limits_hold_in_any_order(seed):
    await live_through(Store(":memory:"), seed)


@pytest.mark.parametrize("seed", [100, 101])
async def test_limits_hold_on_every_database(store, seed):
    await live_through(store, seed)
