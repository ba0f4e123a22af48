"""Driving a tree in this process, with a task for each goal that is ready."""

import asyncio
from contextlib import suppress
from datetime import datetime
from functools import partial

from goalagent.base.calls import finish
from goalagent.base.errors import LeaseLostError, NotFoundError
from goalagent.continuation import tables
from goalagent.continuation.heartbeat import POLL_SECONDS
from goalagent.continuation.records import IN_STAGE, STOPPED_MIDWAY, Execution, Status
from goalagent.runtime import resting
from goalagent.runtime.claim import Claim
from goalagent.runtime.tree import OVERTAKEN, Tree

_STARTS_PER_TURN = 32  # So that a thousand new children do not hold the event loop.


class Driver:
    """It works for as long as it has the run's claim. `tree` is set before anything moves."""

    tree: Tree

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._ready: dict[str, Execution] = {}
        self._unstarted: dict[str, None] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._timers: dict[str, datetime] = {}
        self._stirred = asyncio.Event()
        self._error: BaseException | None = None

    def on_change(self, execution: Execution) -> None:
        id = execution.id
        self._timers.pop(id, None)
        if execution.status is Status.READY:
            self._ready[id] = execution
            if id not in self._tasks:
                self._unstarted[id] = None
                self._stirred.set()
            return
        self._ready.pop(id, None)
        if execution.status is Status.WAITING and execution.wait and execution.wait.not_before:
            self._timers[id] = execution.wait.not_before

    async def _pursue(self, id: str) -> None:
        try:
            while execution := self._ready.pop(id, None):
                await self.tree.step(execution)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self._error = error
        finally:
            del self._tasks[id]
            if self._error or not self._tasks:
                self._stirred.set()

    async def drive(self) -> None:
        """Go on until the tree has ended or rests. When cancelled, every goal is stopped where it can be resumed."""
        tree = self.tree
        halt = None
        try:
            if not await self._drive():
                halt = "limit", f"max_time ({tree.settings.max_time:g} seconds) is used up"
        except asyncio.CancelledError:
            halt = "interrupt", STOPPED_MIDWAY
            raise
        finally:
            for task in (tasks := list(self._tasks.values())):
                task.cancel()
            try:
                await finish(asyncio.gather(*tasks, return_exceptions=True))
            finally:
                if halt:
                    with suppress(*OVERTAKEN):
                        await tree.engine.control(tree.root_id, partial(resting.halt, event=halt[0], reason=halt[1]))

    async def _drive(self) -> bool:
        """Returns false if time ran out."""
        tree, loop = self.tree, asyncio.get_running_loop()
        max_time = tree.settings.max_time
        while True:
            self._stirred.clear()
            if self._error:
                raise self._error
            if self._claim.lost:
                raise LeaseLostError(f"another runner has taken over {tree.root_id}")
            if not (self._tasks or self._unstarted) and not await self._look_again():
                return True
            left = POLL_SECONDS if max_time is None else max_time - self._claim.elapsed()
            if left <= 0:
                return False
            await self._wake_due()
            await self._start_ready()
            pause = min(POLL_SECONDS, left)
            if self._tasks:
                timer = loop.call_later(pause, self._stirred.set)
                await self._stirred.wait()
                timer.cancel()
            elif not self._stirred.is_set():
                await tree.clock.sleep(pause)

    async def _start_ready(self) -> None:
        waiting, self._unstarted = self._unstarted, {}
        for count, id in enumerate(waiting, 1):
            if id not in self._tasks:
                self._tasks[id] = asyncio.create_task(self._pursue(id))
            if count % _STARTS_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _wake_due(self) -> None:
        now = self.tree.clock.now()
        for id in [id for id, moment in self._timers.items() if moment <= now]:
            self._timers.pop(id, None)
            with suppress(*OVERTAKEN):
                await self.tree.engine.resume_due(id)

    async def _look_again(self) -> bool:
        """With nothing to do here, see what others have changed. Returns whether any goal is still active."""
        tree = self.tree
        try:
            goals = await tree.engine.store.read(partial(tables.tree, root_id=tree.root_id, open_only=True))
            active = [goal for goal in goals if resting.is_active(goal)]
            if not active and any(goal.status is Status.WAITING for goal in goals):
                active = await tree.engine.control(tree.root_id, resting.settle)
        except NotFoundError:
            return False
        for goal in active:
            self.on_change(goal)
        # A runner that was frozen may begin a stage before it finds itself replaced.
        if any(goal.status in IN_STAGE for goal in active) and await self._claim.renew():
            for goal in await tree.engine.recover(tree.root_id):
                await tree.engine.control(goal.id, resting.wake)
        return bool(active)
