"""The engine that users get: the continuation engine, with every charge and ending reaching the budget."""

from collections.abc import Callable
from datetime import datetime

from goalagent.base.clock import Clock, utc_now
from goalagent.base.usage import Usage
from goalagent.continuation import engine
from goalagent.continuation.moves import Hooks
from goalagent.continuation.records import Execution
from goalagent.orchestration import accounts
from goalagent.store.store import StoreLike
from goalagent.store.transaction import Tx


class BudgetHooks(Hooks):
    def created(self, tx: Tx, execution: Execution) -> None:
        if execution.pool is not None:
            accounts.account(tx, execution.pool)  # A missing pool must not pass for an unlimited one.

    def charged(self, tx: Tx, execution: Execution, usage: Usage) -> None:
        if usage and (spender := accounts.spender_of(tx, execution)):
            accounts.charge(tx, spender, usage)

    def out_of_budget(self, tx: Tx, execution: Execution) -> str | None:
        # An agent's own pool is left to its holds, which stop it in time and can say what the next call needs.
        if execution.pool is None or accounts.has_owner(tx, execution.pool):
            return None
        spender = accounts.spender_of(tx, execution)
        return accounts.used_up(tx, spender) if spender else None

    def released(self, tx: Tx, execution: Execution) -> None:
        if execution.pool is not None:
            for hold in accounts.holds_of(tx, execution.id):
                accounts.settle(tx, hold, hold.whole)

    def ended(self, tx: Tx, execution: Execution) -> None:
        self.released(tx, execution)
        accounts.close_share(tx, execution)


class Engine(engine.Engine):
    __doc__ = engine.Engine.__doc__

    # The hooks hold no state, so any engine in any process releases a child, whichever spawner made it.
    def __init__(
        self,
        store: StoreLike,
        *,
        clock: Clock | Callable[[], datetime] = utc_now,
        new_id: Callable[[], str] = engine.random_id,
        lease_seconds: float = engine.LEASE_SECONDS,
        on_change: Callable[[Execution], None] | None = None,
    ) -> None:
        super().__init__(
            store, clock=clock, new_id=new_id, lease_seconds=lease_seconds, hooks=BudgetHooks(), on_change=on_change
        )
