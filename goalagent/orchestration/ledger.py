"""The budget ledger: pools of tokens and dollars, and the holds that keep spend within them."""

import asyncio
import itertools
import time
from bisect import insort
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from goalagent.base.errors import InvalidValueError, StateError
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import check_count, check_id, check_positive, check_usage, to_nanodollars
from goalagent.continuation import holders, tables
from goalagent.continuation.engine import describe_raise
from goalagent.continuation.records import TERMINAL, check_kind
from goalagent.orchestration import accounts
from goalagent.orchestration.accounts import Account, BudgetExhaustedError, Busy, Hold, Need, Spender
from goalagent.store.store import StoreLike, as_store
from goalagent.store.transaction import Tx

_POLL_SECONDS = 0.1  # How soon a settlement in another process or thread is noticed.
_numbers = itertools.count()


@dataclass(frozen=True, slots=True)
class Amount:
    """Tokens and US dollars."""

    tokens: int = 0
    cost: float = 0.0

    def __post_init__(self) -> None:
        check_kind(self.tokens, int, "tokens")
        check_count(self.tokens, "tokens", least=0)
        if self.cost != 0:
            check_positive(self.cost or 0, "cost")


@dataclass(frozen=True, slots=True)
class Pool:
    """A budget. No hold or reservation is admitted that takes `spent + held + reserved` past a ceiling."""

    id: str
    max_tokens: int | None
    max_cost: float | None
    spent: Amount
    held: Amount
    reserved: Amount


def pool_of(row: Account) -> Pool:
    return Pool(
        row.id,
        row.max_tokens,
        None if row.max_cost is None else row.max_cost / 1e9,
        Amount(row.spent_tokens, row.spent_cost / 1e9),
        Amount(row.held_tokens, row.held_cost / 1e9),
        Amount(row.reserved_tokens, row.reserved_cost / 1e9),
    )


def check_ceiling(max_tokens: int | None, max_cost: float | None) -> None:
    check_count(max_tokens, "max_tokens")
    check_positive(max_cost, "max_cost")


def raise_ceiling(tx: Tx, id: str, max_tokens: int | None, max_cost: float | None, *, adding: bool = False) -> str:
    """Returns a note of what changed. `adding` allows a ceiling where there was none, if that much is not yet taken."""
    tx.lock(id)
    pool = pool_of(accounts.account(tx, id))
    taken = pool.spent, pool.held, pool.reserved
    asked = {
        "max_tokens": (pool.max_tokens or (sum(each.tokens for each in taken) if adding else None), max_tokens),
        "max_cost": (pool.max_cost or (round(sum(each.cost for each in taken), 9) if adding else None), max_cost),
    }
    note = describe_raise({name: pair for name, pair in asked.items() if pair[1] is not None})
    cost = max_cost or pool.max_cost
    accounts.set_ceiling(tx, id, max_tokens or pool.max_tokens, None if cost is None else to_nanodollars(cost))
    return note


@dataclass
class _Line:
    """The calls that wait for room in one scope, by rank. Only the first tries, so a settlement wakes just one."""

    places: list[tuple[float, int, asyncio.Event]] = field(default_factory=list)

    def wake_first(self) -> None:
        if self.places:
            self.places[0][2].set()


class Ledger:
    """Pools and holds in a store. It is safe across tasks, threads and processes."""

    def __init__(self, store: StoreLike) -> None:
        self.store = as_store(store)
        self._lines: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], _Line] = WeakValueDictionary()

    async def create(self, id: str, *, max_tokens: int | None = None, max_cost: float | None = None) -> Pool:
        """Create a pool. Executions join it through `Engine.create(pool=id)`, and their children with them."""
        check_id(id)
        check_ceiling(max_tokens, max_cost)
        if max_tokens is None and max_cost is None:
            raise InvalidValueError("a pool needs max_tokens, max_cost or both")
        await self.store.write(lambda tx: accounts.create_pool(tx, id, max_tokens, max_cost))
        return await self.get(id)

    async def get(self, id: str) -> Pool:
        check_id(id)
        return pool_of(await self.store.read(lambda tx: accounts.account(tx, id)))

    async def top_up(self, id: str, *, max_tokens: int | None = None, max_cost: float | None = None) -> Pool:
        """Set higher ceilings. Lower ones are rejected, and what was spent stays spent."""
        check_id(id)
        check_ceiling(max_tokens, max_cost)
        await self.store.write(lambda tx: raise_ceiling(tx, id, max_tokens, max_cost))
        return await self.get(id)

    async def hold(self, id: str, tokens: int, cost: float = 0.0, *, wait: bool = True) -> Hold:
        """Set aside the most that a call can use, for the goal or the pool with this id. Then `settle` it.

        Where other holds are in the way it waits for them, unless `wait` is false. Raises `LimitReachedError` if it
        does not fit.
        """
        amount = Amount(tokens, cost)
        spender = await self.spender(check_id(id))

        def still_open(tx: Tx) -> None:
            if spender.id:
                tables.lock(tx, id)
                if (goal := tables.load(tx, id)).status in TERMINAL:
                    raise StateError("hold", goal.status, goal.phase)

        return await self.take(spender, Need(amount.tokens, fixed_cost=to_nanodollars(amount.cost)), still_open, wait)

    async def spender(self, id: str) -> Spender:
        def find(tx: Tx) -> Spender:
            goal = tables.find(tx, id)
            return (goal and accounts.spender_of(tx, goal)) or Spender("", (accounts.account(tx, id).id,))

        return await self.store.read(find)

    async def take(
        self,
        spender: Spender,
        need: Need,
        first: Callable[[Tx], None] | None = None,
        wait: bool = True,
        rank: float = 0,
    ) -> Hold:
        """`hold`, for any `Need`. `first` runs at the start of each transaction that tries.

        Where room is short the lowest `rank` is served first, so that a budget finishes some goals and not part of
        each.
        """
        holder = holders.process()
        id = f"{holder}{next(_numbers):x}"
        taken: list[Hold] = []

        def attempt(tx: Tx) -> Hold | Busy | BudgetExhaustedError:
            if first:
                first(tx)
            outcome = accounts.take_hold(tx, id, spender, need, holder, time.time())
            if isinstance(outcome, Hold):
                tx.after_commit(partial(taken.append, outcome))
            return outcome

        pool = spender.scopes[0]
        outcome: Hold | Busy | BudgetExhaustedError
        try:
            if wait and first and self._is_outranked(pool, rank):
                await self.store.write(first)  # What it stores must not wait for its turn.
                outcome = Busy(pool)
            else:
                outcome = await self.store.write(attempt)
            while isinstance(outcome, Busy):
                if not wait:
                    raise BudgetExhaustedError("the budget has no room until other holds settle", None)
                outcome = await self._wait_in_line(outcome, pool, rank, attempt)
        except asyncio.CancelledError:
            if taken:
                await self.close(taken[0], NO_USAGE)
            raise
        if isinstance(outcome, BudgetExhaustedError):
            raise outcome
        return outcome

    def _is_outranked(self, scope: str, rank: float) -> bool:
        line = self._lines.get((asyncio.get_running_loop(), scope)) if self._lines else None
        return bool(line and line.places and line.places[0][0] < rank)

    async def _wait_in_line(
        self, busy: Busy, pool: str, rank: float, attempt: Callable[[Tx], Hold | Busy | BudgetExhaustedError]
    ) -> Hold | Busy | BudgetExhaustedError:
        line = self._lines.setdefault((asyncio.get_running_loop(), busy.scope), _Line())
        place = rank, next(_numbers), asyncio.Event()
        insort(line.places, place)
        woken, idle_polls = place[2], 0
        try:
            while True:
                woken.clear()
                if line.places[0] is not place:
                    await woken.wait()
                    continue
                if (outcome := await self.store.write(attempt)) != busy:
                    return outcome
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await woken.wait()
                if not woken.is_set() and (idle_polls := idle_polls + 1) % 10 == 0:
                    await self.store.write(partial(_forfeit_abandoned, pool))
        finally:
            line.places.remove(place)
            line.wake_first()

    async def settle(self, hold: Hold, usage: Usage | None) -> None:
        """Close a hold with what the call used, even if that is more. Unknown usage, `None`, costs the whole hold."""
        check_kind(hold, Hold, "hold")
        check_usage(usage := hold.whole if usage is None else usage)
        await self.close(hold, usage)

    async def close(self, hold: Hold, usage: Usage, turns: int = 0, first: Callable[[Tx], None] | None = None) -> None:
        """`settle`, in one transaction with `first`, which must lock the goal's tree."""

        def close(tx: Tx) -> None:
            if first:
                first(tx)
            else:
                tables.lock(tx, hold.spender.id)  # Always the tree before the pool, or two writers could deadlock.
            accounts.settle(tx, hold, usage, turns)
            if self._lines:
                tx.after_commit(partial(self._wake, hold.spender.scopes))

        await self.store.write(close)

    def _wake(self, scopes: tuple[str, ...]) -> None:
        for scope in scopes:
            if line := self._lines.get((asyncio.get_running_loop(), scope)):
                line.wake_first()


def _forfeit_abandoned(pool: str, tx: Tx) -> None:
    tx.lock(pool)
    for hold in accounts.holds_in(tx, pool):
        if time.time() - hold.taken_at > accounts.HOLD_SECONDS or holders.is_dead(hold.holder):
            accounts.settle(tx, hold, hold.whole)
