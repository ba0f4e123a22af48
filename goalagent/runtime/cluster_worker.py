"""A process that works on detached goals, and looks after those that other workers have dropped."""

import asyncio
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from goalagent.agent.events import Event, GoalChanged, Notice
from goalagent.base.calls import finish, in_thread
from goalagent.base.errors import GoalAgentError, StoreError, describe
from goalagent.base.text import as_reason, one_line
from goalagent.base.values import check_count, check_positive, encode
from goalagent.continuation import tables
from goalagent.continuation.records import Execution, Status
from goalagent.goal.checks import commands_of
from goalagent.orchestration.accounts import Hold
from goalagent.orchestration.engine import Engine
from goalagent.orchestration.ledger import Ledger
from goalagent.runtime import cluster, cluster_tables, resting, runs
from goalagent.runtime.agent import Agent
from goalagent.runtime.cluster_offers import BUILT_IN
from goalagent.runtime.cluster_tables import Handover
from goalagent.runtime.recipes import arguments_of
from goalagent.runtime.settings import Settings
from goalagent.runtime.tree import OVERTAKEN, Tree, goal_changed
from goalagent.store.store import StoreLike, as_store
from goalagent.store.transaction import Tx

LEASE_SECONDS = 8.0
DRAIN_SECONDS = 25.0
SWEEP_SECONDS = 1.0
CONCURRENCY = 16
_MOST_AGENTS = 16

_log = logging.getLogger("goalagent.worker")


class _DrainingLedger(Ledger):
    """Stops a goal just before its next model call, where nothing is in flight and so nothing is lost."""

    draining = False

    async def take(self, *args: Any, **options: Any) -> Hold:
        if self.draining:
            raise asyncio.CancelledError
        return await super().take(*args, **options)


def _report(event: Event) -> None:
    if isinstance(event, Notice):
        _log.warning("%s: %s", event.goal_id, one_line(event.text, 1000))
    elif isinstance(event, GoalChanged) and event.status not in (Status.READY, Status.RUNNING, Status.WAITING):
        _log.info("%s is %s: %s", event.goal_id, event.status, one_line(event.reason))


async def _require_programs(settings: Settings) -> None:
    """A check whose program this machine lacks would fail at every attempt, and the agent would be paid to mend it."""
    if workspace := settings.check_workspace:
        for command in commands_of(each.command or each.junit for each in settings.checks):
            await in_thread(workspace.require_program, command)


class ClusterWorker:
    """Works on the goals that were submitted for one agent, or with none given, for the built-in agent.

    `store` defaults to the agent's. `concurrency` is how many goals it works on at once.
    """

    def __init__(
        self,
        agent: Agent | None = None,
        *,
        store: StoreLike = None,
        concurrency: int = CONCURRENCY,
        drain_seconds: float = DRAIN_SECONDS,
    ) -> None:
        check_count(concurrency, "concurrency")
        check_positive(drain_seconds or None, "drain_seconds")
        self.store = agent.store if agent and store is None else as_store(store)
        self.queue = agent.offers.queue if agent else BUILT_IN
        self._agent = None if self.queue == BUILT_IN else agent
        self._built: dict[str, Agent] = {}
        self._lease_seconds = min(LEASE_SECONDS, agent.runtime.lease_seconds) if agent else LEASE_SECONDS
        self._concurrency, self._drain_seconds = concurrency, drain_seconds
        self._engine = Engine(self.store, on_change=lambda goal: _report(goal_changed(goal)))
        self._ledger = _DrainingLedger(self.store)
        self._places = asyncio.Semaphore(concurrency)
        self._tasks: set[asyncio.Task[None]] = set()
        self._tending: set[str] = set()

    async def serve(self) -> None:
        """Work until cancelled, and then drain: finish the calls in flight, and leave each goal to other workers.

        After `drain_seconds`, or when cancelled again, what is still in flight is cut off.
        """
        await cluster.prepare(self.store)
        from goalagent.runtime.cluster_queue import take_jobs

        def announce() -> None:
            _log.info("serving the agent %s from %s, %d at a time", self.queue, self.store.name, self._concurrency)

        self._ledger.draining = False
        sweeping = asyncio.create_task(self._sweep())
        try:
            await take_jobs(cast(Any, self.store.database), self.queue, self._concurrency, self._take, announce)
        finally:
            self._ledger.draining = True
            sweeping.cancel()
            try:
                if self._tasks:
                    _log.info("draining: waiting up to %g s for the calls in flight", self._drain_seconds)
                    await asyncio.wait(self._tasks, timeout=self._drain_seconds)
            finally:
                for task in self._tasks:
                    task.cancel()
                await finish(asyncio.gather(sweeping, *self._tasks, return_exceptions=True))

    def _start(self, id: str, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def done(task: "asyncio.Task[None]") -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):  # A sweep takes it up again.
                _log.warning("%s: %s", id, describe(error), exc_info=not isinstance(error, GoalAgentError) and error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    async def _take(self, id: str) -> None:
        # The lease guards the work, so it goes on if the queue's connection is lost.
        await asyncio.wait([self._start(id, self._advance(id))])

    async def _advance(self, id: str) -> None:
        def find(tx: Tx) -> tuple[Execution, Handover, Settings] | None:
            goal = tables.find(tx, id)
            run = cluster_tables.handover(tx, goal.root_id) if goal and goal.status is Status.READY else None
            if goal and run and run.since is not None and run.queue == self.queue:
                return goal, run, runs.load(tx, run.id).settings
            return None

        async with self._places:
            if found := await self.store.read(find):
                await self._pursue(*found)

    async def _pursue(self, goal: Execution, run: Handover, settings: Settings) -> None:
        """Step a goal for as long as it is ready. Nothing of its tree is kept afterwards, so nothing can go stale."""
        ready = {goal.id: goal}

        def on_change(changed: Execution) -> None:
            ready.pop(changed.id, None)
            if changed.status is Status.READY:
                ready[changed.id] = changed

        left = None if run.deadline is None else run.deadline - time.time()
        try:
            if (left is None or left > 0) and (tree := await self._tree(goal, run, settings, on_change)):
                with suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        while list(ready) == [goal.id] and not self._ledger.draining:
                            await tree.step(ready.pop(goal.id))
        finally:
            # This is the one place where a child, or a parent that it woke, is handed on.
            await finish(asyncio.ensure_future(cluster.tend(self._engine, run.id, ready)))

    async def _tree(
        self, goal: Execution, run: Handover, settings: Settings, on_change: Callable[[Execution], None]
    ) -> Tree | None:
        """`None` if this worker lacks something that the goal needs, which then stops and says so."""
        try:
            await cluster.require_workspace(settings)
            await _require_programs(settings)
            agent = self._agent or self._built_in(run.id, settings)
            code = agent.offers.code(run.id, settings)
            settings = await cluster.open_shift(self.store, run, settings)
        except StoreError:
            raise
        except Exception as error:  # Left ready, the goal would come straight back.
            reason = as_reason(f"the worker on {socket.gethostname()} cannot take it: {describe(error)}")
            with suppress(*OVERTAKEN):
                await self._engine.control(
                    goal.id, partial(resting.halt, event="interrupt", reason=reason), goal.revision
                )
            return None
        runtime = replace(agent.runtime, ledger=self._ledger, lease_seconds=self._lease_seconds)
        tree = runtime.tree(run.id, settings, code, None, on_change)
        tree.emit = _report
        return tree

    def _built_in(self, id: str, settings: Settings) -> Agent:
        key = encode((settings.recipe, settings.workspace))
        if key not in self._built:
            if len(self._built) == _MOST_AGENTS:
                del self._built[next(iter(self._built))]
            self._built[key] = Agent(store=self.store, **arguments_of(id, settings))
        return self._built[key]

    async def _sweep(self) -> None:
        """Find what no job will: lost deliveries, abandoned stages, timers, and trees that rest or are out of time.

        The first two count only when seen twice running. A goal is ready for a moment between its stages, and after an
        outage a worker that is alive needs a moment to renew its leases.
        """

        def survey(tx: Tx) -> tuple[list[str], set[tuple[str, str, int]]]:
            moves, leases = self._engine.moves(tx), cluster_tables.leases(tx, self.queue)
            abandoned = [(root, each.id, -each.fence) for root, each in leases if moves.is_abandoned(each)]
            suspects = {*abandoned, *cluster_tables.jobless(tx, self.queue)}
            return cluster_tables.untended(tx, self.queue, moves.now.timestamp()), suspects

        before: set[tuple[str, str, int]] = set()
        while True:
            try:
                untended, suspects = await self.store.read(survey)
            except StoreError as error:
                _log.warning("%s", error)
                untended, suspects = [], set()
            stuck: dict[str, list[str]] = defaultdict(list, {root: [] for root in untended})
            for root, id, _ in suspects & before:
                stuck[root].append(id)
            before = suspects
            for root in stuck.keys() - self._tending:
                self._tending.add(root)
                self._start(root, self._tend(root, stuck[root]))
            await asyncio.sleep(min(SWEEP_SECONDS, self._lease_seconds / 4))

    async def _tend(self, root: str, stuck: list[str]) -> None:
        try:
            for id in await cluster.tend(self._engine, root, stuck, reclaim=bool(stuck)):
                _log.info("%s lost its worker, and goes to the next that is free", id)
        finally:
            self._tending.remove(root)
