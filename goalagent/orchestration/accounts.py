"""The budget's tables, and the rules that keep `spent + held + reserved` within every ceiling.

An account is a pool, or the share of a child that has a cap or a reservation. A spender's *scopes* are the accounts
that its spend counts against: the pool, then each capped goal from the top down to itself. A pool's `reserved` is the
sum of its children's; a child's is what remains of its own reservation. Money is in nanodollars.
"""

import math
from typing import NamedTuple

import msgspec

from goalagent.base.errors import AlreadyExistsError, LimitReachedError, NotFoundError
from goalagent.base.usage import Usage
from goalagent.base.values import encode, to_nanodollars
from goalagent.continuation import tables
from goalagent.continuation.records import IN_STAGE, Execution, Status
from goalagent.store.transaction import Tx

VERDICT_SHARE = 20  # Workers leave at most one twentieth of a ceiling for the verdict.
HOLD_SECONDS = 6 * 3600  # No call lasts this long, so an older hold has lost its holder.


class Account(NamedTuple):
    id: str
    max_tokens: int | None
    max_cost: int | None
    spent_tokens: int
    spent_cost: int
    held_tokens: int
    held_cost: int
    reserved_tokens: int
    reserved_cost: int


class Spender(msgspec.Struct, frozen=True, array_like=True):
    """Who spends: a goal, or with a blank `id` the pool's owner. `share` is the account with its reservation."""

    id: str
    scopes: tuple[str, ...]
    share: str | None = None


class Need(msgspec.Struct, frozen=True):
    """What a call may consume. Its output may be capped as low as `least_output`. Rates are per token.

    A verdict gives `likely_tokens`, by which it is admitted under a child's cap. Its bound is several times that, and
    a cap cannot be raised, so the bound would throw finished work away. The pool always goes by the bound.
    """

    input_tokens: int
    output_tokens: int = 0
    least_output: int = 0
    input_rate: float = 0
    output_rate: float = 0
    fixed_cost: int = 0
    spare_tokens: int = 0
    spare_cost: int = 0
    likely_tokens: int | None = None

    def cost(self, output_tokens: int) -> int:
        return math.ceil(self.input_tokens * self.input_rate + output_tokens * self.output_rate) + self.fixed_cost


class Hold(msgspec.Struct, frozen=True, array_like=True):
    """Budget set aside for one call. `output_tokens` is the cap that the call must be given."""

    id: str
    spender: Spender
    holder: str
    taken_at: float
    input_tokens: int
    output_tokens: int
    cost: int
    drawn_tokens: int = 0
    drawn_cost: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def whole(self) -> Usage:
        """The charge for a call whose usage never arrives."""
        return Usage(self.input_tokens, self.output_tokens, cost=self.cost / 1e9 if self.cost else None)


class Busy(NamedTuple):
    """The hold does not fit in `scope` until others there have settled."""

    scope: str


class BudgetExhaustedError(LimitReachedError):
    """A call does not fit. `goal_id` names the child whose cap is in the way, and is `None` for the pool.

    It is `passing` where reservations are in the way, which can be borrowed once their goals have parked.
    """

    def __init__(self, message: str, goal_id: str | None, *, passing: bool = False) -> None:
        super().__init__(message)
        self.goal_id, self.passing = goal_id, passing


_SELECT = f"SELECT {', '.join(Account._fields)} FROM accounts"
_decode_hold = msgspec.json.Decoder(Hold).decode


def _share_id(goal_id: str) -> str:
    return f"goal:{goal_id}"  # No pool's id has a colon.


def create_pool(tx: Tx, id: str, max_tokens: int | None, max_cost: float | None, owner: str | None = None) -> None:
    """A pool with an `owner` is deleted with that goal."""
    added = tx.execute(
        "INSERT INTO accounts (id, owner, pool_id, scopes, max_tokens, max_cost) VALUES (?, ?, ?, ?, ?, ?) "
        "ON CONFLICT DO NOTHING",
        (id, owner, id, encode([id]), max_tokens, max_cost and to_nanodollars(max_cost)),
    )
    if not added.rowcount:
        raise AlreadyExistsError(f"the id {id!r} is in use for a budget pool; choose another")


def give_owner(tx: Tx, id: str, owner: str) -> None:
    tx.execute("UPDATE accounts SET owner = ? WHERE id = ?", (owner, id))


def has_owner(tx: Tx, id: str) -> bool:
    return tx.execute("SELECT 1 FROM accounts WHERE id = ? AND owner IS NOT NULL", (id,)).fetchone() is not None


def account(tx: Tx, id: str) -> Account:
    if (row := tx.execute(f"{_SELECT} WHERE id = ?", (id,)).fetchone()) is None:
        raise NotFoundError(f"there is no budget pool with the id {id!r:.140}")
    return Account._make(row)


def set_ceiling(tx: Tx, id: str, max_tokens: int | None, max_cost: int | None) -> None:
    tx.execute("UPDATE accounts SET max_tokens = ?, max_cost = ? WHERE id = ?", (max_tokens, max_cost, id))


def spender_of(tx: Tx, execution: Execution) -> Spender | None:
    if execution.pool is None:
        return None
    if execution.parent_id:
        share = _share_id(execution.id)
        if row := tx.execute("SELECT scopes FROM accounts WHERE id = ?", (share,)).fetchone():
            return Spender(execution.id, tuple(msgspec.json.decode(row[0])), share)
    return Spender(execution.id, (execution.pool,))


def open_share(tx: Tx, child_id: str, parent: Spender, max_tokens: int | None, tokens: int, cost: int) -> None:
    """Give a new child its cap and its reservation, which the caller has found to fit."""
    pool, share = parent.scopes[0], _share_id(child_id)
    scopes = parent.scopes if max_tokens is None else (*parent.scopes, share)
    if len(scopes) > 1 or tokens or cost:
        tx.execute(
            "INSERT INTO accounts (id, owner, pool_id, scopes, max_tokens) VALUES (?, ?, ?, ?, ?)",
            (share, child_id, pool, encode(scopes), max_tokens),
        )
        _shift_reservation(tx, pool, share, tokens, cost)


def close_share(tx: Tx, execution: Execution) -> None:
    """Release what remains of a child's reservation."""
    share = _share_id(execution.id)
    if execution.pool and execution.parent_id:
        tx.lock(execution.pool)
        if (left := _reservation(tx, share)) is not None:
            _shift_reservation(tx, execution.pool, share, -left[0], -left[1])
            tx.execute("UPDATE accounts SET open = 0 WHERE id = ?", (share,))


def reserved_by(tx: Tx, goal_id: str) -> tuple[int, int]:
    return _reservation(tx, _share_id(goal_id)) or (0, 0)


def used_up(tx: Tx, spender: Spender) -> str | None:
    """The reason to stop, for the first of a spender's ceilings that spend has reached."""
    for id in spender.scopes:
        scope = account(tx, id)
        whose = f"the sub-goal {goal_id}" if (goal_id := id.partition(":")[2]) else f"the pool {id}"
        for limit, ceiling, spent, show in (
            ("max_tokens", scope.max_tokens, scope.spent_tokens, _count),
            ("max_cost", scope.max_cost, scope.spent_cost, dollars),
        ):
            if ceiling is not None and spent >= ceiling:
                return f"{limit} ({show(ceiling)}) of {whose} is used up: {show(spent)} spent"
    return None


def _reservation(tx: Tx, share: str | None) -> tuple[int, int] | None:
    query = "SELECT reserved_tokens, reserved_cost FROM accounts WHERE id = ? AND open = 1"
    return tx.execute(query, (share,)).fetchone() if share else None


def _shift_reservation(tx: Tx, pool: str, share: str | None, tokens: int, cost: int) -> None:
    if tokens or cost:
        tx.execute(
            "UPDATE accounts SET reserved_tokens = reserved_tokens + ?, reserved_cost = reserved_cost + ? "
            "WHERE id IN (?, ?)",
            (tokens, cost, pool, share),
        )


def _room(scope: Account, need: Need, reserved: tuple[int, int]) -> tuple[float, str]:
    """The largest output cap that fits in a scope, negative if not even the input does, and the limit that binds."""
    room, limit = math.inf, "max_tokens"
    if scope.max_tokens is not None:
        spare = min(need.spare_tokens, scope.max_tokens // VERDICT_SHARE)
        room = scope.max_tokens - scope.spent_tokens - scope.held_tokens - reserved[0] - spare - need.input_tokens
    if scope.max_cost is not None and need.cost(1):
        spare = min(need.spare_cost, scope.max_cost // VERDICT_SHARE)
        left = scope.max_cost - scope.spent_cost - scope.held_cost - reserved[1] - spare - need.cost(0)
        affordable = -1 if left < 0 else left // need.output_rate if need.output_rate else math.inf
        if affordable < room:
            room, limit = affordable, "max_cost"
    return room, limit


def take_hold(
    tx: Tx, id: str, spender: Spender, need: Need, holder: str, now: float
) -> Hold | Busy | BudgetExhaustedError:
    """Hold what a call may consume. The refusal is returned, not raised, so that it undoes no other work."""
    tx.lock(spender.scopes[0])
    scopes = [account(tx, id) for id in spender.scopes]
    pool = scopes[0]
    own = _reservation(tx, spender.share) or (0, 0)
    others = pool.reserved_tokens - own[0], pool.reserved_cost - own[1]
    output, lenders = need.output_tokens, None
    for scope in scopes:
        reserved = others if scope is pool else (0, 0)
        room, limit = _room(scope, need, reserved)
        if scope is not pool and need.likely_tokens:
            room += need.input_tokens + need.output_tokens - need.likely_tokens
        if room >= need.output_tokens:
            continue
        if scope.held_tokens or scope.held_cost:
            return Busy(scope.id)
        if any(reserved):
            lenders = _parked_reservations(tx, pool.id, spender.share)
            reserved = reserved[0] - sum(each[1] for each in lenders), reserved[1] - sum(each[2] for each in lenders)
            room, limit = _room(scope, need, reserved)
        if room < need.least_output:
            return _exhausted(scope, limit, need, reserved)
        output = int(min(output, room))
    tokens, cost = need.input_tokens + output, need.cost(output)
    if lenders:
        _borrow(tx, pool, lenders, tokens + others[0], cost + others[1])
    hold = Hold(id, spender, holder, now, need.input_tokens, output, cost, min(own[0], tokens), min(own[1], cost))
    _shift_reservation(tx, pool.id, spender.share, -hold.drawn_tokens, -hold.drawn_cost)
    _book(tx, spender, tokens, cost, 0, 0)
    tx.execute("INSERT INTO holds VALUES (?, ?, ?, ?)", (spender.id, id, pool.id, encode(hold)))
    return hold


def _exhausted(scope: Account, limit: str, need: Need, reserved: tuple[int, int]) -> BudgetExhaustedError:
    if limit == "max_tokens":
        ceiling, spent, spare = scope.max_tokens or 0, scope.spent_tokens, need.spare_tokens
        wanted, kept, show = need.input_tokens + need.least_output, reserved[0], _count
    else:
        ceiling, spent, spare = scope.max_cost or 0, scope.spent_cost, need.spare_cost
        wanted, kept, show = need.cost(need.least_output), reserved[1], dollars
    if (goal_id := scope.id.partition(":")[2] or None) and need.likely_tokens:
        wanted = need.likely_tokens
    enough = spent + kept + wanted
    enough += min(spare, enough // (VERDICT_SHARE - 1) + 1)
    advice = f"the cap is that of the sub-goal {goal_id}" if goal_id else f"raise it to {show(enough)} or more to go on"
    aside = f", {show(kept)} reserved for goals at work" if kept else ""
    return BudgetExhaustedError(
        f"{limit} ({show(ceiling)}) has too little left: {show(spent)} spent{aside}, "
        f"and the next call needs {show(wanted)}; {advice}",
        goal_id,
        passing=bool(kept),
    )


def _count(amount: int) -> str:
    return f"{amount:,}"


def dollars(amount: int) -> str:
    return f"${math.ceil(amount / 1e5) / 1e4:,.4f}".removesuffix("00")


def _parked_reservations(tx: Tx, pool: str, but: str | None) -> list[tuple[str, int, int]]:
    rows = tx.execute(
        "SELECT id, reserved_tokens, reserved_cost, owner FROM accounts "
        "WHERE pool_id = ? AND open = 1 AND id <> pool_id AND reserved_tokens + reserved_cost > 0",
        (pool,),
    ).fetchall()
    active = IN_STAGE | {Status.READY}
    return [row[:3] for row in rows if row[0] != but and tables.status_of(tx, row[3]) not in active]


def _borrow(tx: Tx, pool: Account, lenders: list[tuple[str, int, int]], tokens: int, cost: int) -> None:
    """Shrink parked goals' reservations until the pool has room for this much beside what it has spent."""
    short_tokens = 0 if pool.max_tokens is None else max(0, pool.spent_tokens + tokens - pool.max_tokens)
    short_cost = 0 if pool.max_cost is None else max(0, pool.spent_cost + cost - pool.max_cost)
    for share, has_tokens, has_cost in lenders:
        lent_tokens, lent_cost = min(short_tokens, has_tokens), min(short_cost, has_cost)
        _shift_reservation(tx, pool.id, share, -lent_tokens, -lent_cost)
        short_tokens, short_cost = short_tokens - lent_tokens, short_cost - lent_cost


def _book(tx: Tx, spender: Spender, held_tokens: int, held_cost: int, spent_tokens: int, spent_cost: int) -> None:
    for scope in spender.scopes:
        tx.execute(
            "UPDATE accounts SET held_tokens = held_tokens + ?, held_cost = held_cost + ?, "
            "spent_tokens = spent_tokens + ?, spent_cost = spent_cost + ? WHERE id = ?",
            (held_tokens, held_cost, spent_tokens, spent_cost, scope),
        )


def settle(tx: Tx, hold: Hold, usage: Usage, turns: int = 0) -> None:
    """Close a hold and charge what was used, to the spender's goal too.

    A hold that is already closed has been charged whole, so only what goes beyond it is added.
    """
    spender = hold.spender
    tx.lock(spender.scopes[0])
    if tx.execute("DELETE FROM holds WHERE spender = ? AND id = ?", (spender.id, hold.id)).rowcount:
        cost = to_nanodollars(usage.cost or 0)
        _book(tx, spender, -hold.tokens, -hold.cost, usage.tokens, cost)
        if (hold.drawn_tokens or hold.drawn_cost) and _reservation(tx, spender.share) is not None:
            unspent = max(0, hold.drawn_tokens - usage.tokens), max(0, hold.drawn_cost - cost)
            _shift_reservation(tx, spender.scopes[0], spender.share, *unspent)
    else:
        turns = 0  # The reply came too late to be stored.
        over_cost = max(0, to_nanodollars(usage.cost or 0) - hold.cost)
        usage = Usage(max(0, usage.tokens - hold.tokens), cost=over_cost / 1e9 or None)
        _book(tx, spender, 0, 0, usage.tokens, over_cost)
    if spender.id and (usage or turns):
        tables.add_usage(tx, spender.id, usage, turns)


def charge(tx: Tx, spender: Spender, usage: Usage) -> None:
    """Record spend that took no hold. It draws down the spender's reservation first."""
    tx.lock(spender.scopes[0])
    cost = to_nanodollars(usage.cost or 0)
    _book(tx, spender, 0, 0, usage.tokens, cost)
    if own := _reservation(tx, spender.share):
        _shift_reservation(tx, spender.scopes[0], spender.share, -min(own[0], usage.tokens), -min(own[1], cost))


def holds_of(tx: Tx, goal_id: str) -> list[Hold]:
    return [
        _decode_hold(row[0]) for row in tx.execute("SELECT record FROM holds WHERE spender = ?", (goal_id,)).fetchall()
    ]


def holds_in(tx: Tx, pool: str) -> list[Hold]:
    return [
        _decode_hold(row[0]) for row in tx.execute("SELECT record FROM holds WHERE pool_id = ?", (pool,)).fetchall()
    ]
