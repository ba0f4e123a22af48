"""A running stage: its lease, and the writes that the lease fences."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from goalagent.base.errors import LeaseLostError
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import Json
from goalagent.continuation import holders, tables
from goalagent.continuation.moves import Moves
from goalagent.continuation.records import Execution
from goalagent.store.store import Store
from goalagent.store.transaction import Tx

T = TypeVar("T")


class Host:
    """What the caller of `Engine.step` adds to the transactions that begin and end a stage."""

    def look(self, tx: Tx, execution: Execution) -> Any:
        """Read what the handler needs, which it gets as `Stage.found`."""

    def follow(self, moves: Moves, execution: Execution, outcome: object) -> Execution:
        """Make a move of the host's own, given how the stage has left the execution and its handler's outcome."""
        return execution


class Stage:
    """The right to work on one execution, for as long as the lease lasts."""

    execution: Execution
    """As it was when the stage began."""

    def __init__(self, store: Store, moves: Callable[[Tx], Moves], host: Host) -> None:
        self.store, self.moves, self.host = store, moves, host
        self.found: Any = None
        self.loop = asyncio.get_running_loop()
        self.holder = holders.begin(self.stop_soon)
        self.fence = 0
        self.stopped = False
        self.reported = NO_USAGE
        """What has been charged through this stage."""
        self.last_words: list[Callable[[Tx], None]] = []
        """Run inside the transaction that ends the stage, if it still holds the lease."""
        self._task: asyncio.Future[Any] | None = None
        caller = asyncio.current_task()
        assert caller is not None
        self._caller, self._cancellations = caller, caller.cancelling()

    @property
    def stopping(self) -> bool:
        """The handler's own task cannot tell: a user's code may absorb a cancellation, or leave one counted."""
        return self.stopped or self.caller_cancelled

    @property
    def caller_cancelled(self) -> bool:
        return self._caller.cancelling() > self._cancellations

    def go_on(self) -> None:
        """Raise again a cancellation that something has absorbed."""
        if self.stopping:
            raise asyncio.CancelledError

    async def run(self, handler: Callable[[], Awaitable[T]]) -> T:
        """Run the handler as a task of its own, which `stop` cancels."""
        if self.stopped:
            raise asyncio.CancelledError
        self._task = asyncio.ensure_future(handler())
        try:
            result: T = await self._task
        finally:
            self._task = None
        return result

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            if self._task:
                self._task.cancel()

    def stop_soon(self) -> None:
        """`stop`, from any thread."""
        if asyncio._get_running_loop() is self.loop:
            self.stop()
        else:
            with suppress(RuntimeError):  # Its loop has closed.
                self.loop.call_soon_threadsafe(self.stop)

    def holds(self, tx: Tx) -> bool:
        """Whether the lease is still this stage's. A request to stop is noticed on the way."""
        tx.lock(self.execution.root_id)
        asked = tables.stop_flag(tx, self.execution.id, self.fence, self.holder)
        if asked:
            tx.after_commit(self.stop)
        return asked is not None

    def lost(self) -> LeaseLostError:
        return LeaseLostError(f"{self.execution.id} was failed, or taken over by another runner")

    async def write(self, work: Callable[[Tx], T]) -> T:
        """Write, or raise `LeaseLostError`."""

        def fenced(tx: Tx) -> T:
            if not self.holds(tx):
                raise self.lost()
            return work(tx)

        return await self.store.write(fenced)

    async def save_checkpoint(self, value: Json) -> None:
        await self.write(lambda tx: tables.save_checkpoint(tx, self.execution.id, value))

    def note_charged(self, usage: Usage) -> None:
        self.reported += usage

    async def report_usage(self, usage: Usage, turns: int) -> None:
        def charge(tx: Tx) -> bool:
            held = self.holds(tx)
            self.moves(tx).charge(self.execution, usage, turns)
            tx.after_commit(partial(self.note_charged, usage))
            return held

        if not await self.store.write(charge):
            raise self.lost()
