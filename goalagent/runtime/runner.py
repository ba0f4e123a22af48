"""One stretch of work on a run in this process: claim it, drive it, and let it go."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from goalagent.agent.events import Event, Notice
from goalagent.base.calls import finish, in_thread
from goalagent.base.clock import Clock
from goalagent.base.errors import GoalAgentError, InvalidValueError, StateError
from goalagent.continuation import tables
from goalagent.continuation.moves import Moves
from goalagent.continuation.records import Execution
from goalagent.models.asking import Retry
from goalagent.orchestration.ledger import Ledger
from goalagent.runtime import runs, shifts
from goalagent.runtime.claim import Claim
from goalagent.runtime.crew import Crew
from goalagent.runtime.driver import Driver
from goalagent.runtime.opening import NewRun, Resumption
from goalagent.runtime.outbox import Finished, Outbox, Raised, Started
from goalagent.runtime.run import Run, read_run, with_typed_output
from goalagent.runtime.settings import Settings
from goalagent.runtime.tree import Code, Tree
from goalagent.store.transaction import Tx

_QUICK_READ_GOALS = 20


@dataclass(frozen=True, slots=True)
class Runtime:
    """What all the runs of one `Agent` share."""

    crew: Crew
    ledger: Ledger
    clock: Clock
    retry: Retry | None
    lease_seconds: float

    def tree(
        self, id: str, settings: Settings, code: Code, outbox: Outbox | None, on_change: Callable[[Execution], None]
    ) -> Tree:
        return Tree(
            id,
            settings,
            code,
            self.crew,
            self.ledger,
            clock=self.clock,
            retry=self.retry,
            lease_seconds=self.lease_seconds,
            emit=outbox.emit if outbox else None,
            on_change=on_change,
        )

    async def read(self, id: str, code: Code) -> Run:
        store = self.ledger.store
        large = await store.read(partial(tables.count_tree, root_id=id, most=_QUICK_READ_GOALS)) == _QUICK_READ_GOALS
        run = await store.read(partial(read_run, id=id), large=large)
        if code.output:
            with suppress(InvalidValueError):  # An evaluator gave an output of its own.
                return with_typed_output(run, code.output.validate)
        return run


class AlreadyRunningError(StateError):
    def __init__(self, root: Execution) -> None:
        super().__init__("resume", "running", root.phase, f"another runner is working on {root.id}")


class Runner:
    def __init__(
        self, runtime: Runtime, id: str, settings: Settings, code: Code, on_event: Callable[[Event], Any] | None
    ) -> None:
        self._runtime, self._id, self._code, self._store = runtime, id, code, runtime.ledger.store
        self._outbox = Outbox(on_event) if on_event else None
        self._claim = Claim(self._store, id, runtime.clock, runtime.lease_seconds)
        self._driver = Driver(self._claim)
        self._tree = self._driver.tree = runtime.tree(id, settings, code, self._outbox, self._driver.on_change)

    async def start(self, new: NewRun) -> Run:
        def create(tx: Tx) -> None:
            new.create(self._tree.engine.moves(tx))
            self._take(tx)

        return await self._run(lambda: self._store.write(create))

    async def resume(self, resumption: Resumption) -> Run:
        engine = self._tree.engine

        def reopen(moves: Moves, root: Execution) -> None:
            if runs.load(moves.tx, root.id).claimed:
                raise AlreadyRunningError(root)
            for lease in tables.leases(moves.tx, root.id):
                # With the claim gone, every stage is the old runner's, which is dead or will find itself fenced.
                moves.reclaim(lease)
            root = moves.load(root.id)
            if not root.status.terminal:
                resumption.apply(moves, root)
            self._take(moves.tx)

        return await self._run(lambda: engine.control(self._id, reopen))

    def _take(self, tx: Tx) -> None:
        row = self._claim.take(tx)
        tx.after_commit(partial(setattr, self._tree, "settings", row.settings))

    async def _run(self, begin: Callable[[], Any]) -> Run:
        outbox, tree = self._outbox, self._tree
        emit, tree.emit = tree.emit, None  # `Started` comes first, and holds all that the opening changed.
        try:
            try:
                await begin()
                tree.emit = emit
                if emit:
                    emit(Started(self._id, await self._runtime.read(self._id, self._code)))
                    if tree.settings.workspace:
                        emit(Notice(self._id, await in_thread(tree.settings.workspace.describe)))
                await self._amend_shift(shifts.begin)
                await self._driver.drive()
            finally:
                await finish(asyncio.ensure_future(self._release()))
            run = await self._runtime.read(self._id, self._code)
            if emit:
                emit(Finished(self._id, run))
            return run
        except BaseException as error:
            if emit and tree.emit:  # A call that was turned away must not seem to end another runner's work.
                emit(Raised(self._id, type(error).__name__))
            if self._claim.taken and isinstance(error, asyncio.CancelledError | GoalAgentError):
                error.add_note(f"The goal {self._id} is stored, and resume({self._id!r}) goes on with it.")
            raise
        finally:
            tree.forget()
            del self._driver.tree
            if outbox:
                await outbox.drain()

    async def _amend_shift(self, change: Callable[[Settings], Any]) -> None:
        settings = self._tree.settings
        if shifts.may_write(settings) and (changed := await change(settings)) != settings.shift:
            self._tree.settings = await self._store.write(partial(runs.amend, id=self._id, shift=changed))

    async def _release(self) -> None:
        try:
            if self._claim.taken and shifts.may_write(self._tree.settings) and await self._claim.renew():
                await self._amend_shift(partial(shifts.end, notify=self._tree.notify))
        finally:
            await self._claim.release()
