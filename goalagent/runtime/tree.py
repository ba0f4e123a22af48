"""One run's goals: what to do with each that is ready, and what a stop of one means for the rest."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from weakref import WeakMethod

from goalagent.agent import journal
from goalagent.agent.delegation import Delegation
from goalagent.agent.entries import Entry
from goalagent.agent.events import Emit, GoalChanged, Notice
from goalagent.agent.turn import pending_calls
from goalagent.base.clock import Clock
from goalagent.base.errors import ConflictError, GoalAgentError, LeaseLostError, NotFoundError, StateError
from goalagent.base.schemas import Shape
from goalagent.continuation.handlers import Decision, DecisionRequest, Handlers, Park, WorkRequest
from goalagent.continuation.moves import Moves
from goalagent.continuation.records import TERMINAL, Execution, HandlerRef, Status, WorkResult
from goalagent.continuation.stages import Host, Stage
from goalagent.goal.checks import Check
from goalagent.models.asking import Retry
from goalagent.models.model import Fault, ModelError
from goalagent.orchestration.accounts import BudgetExhaustedError
from goalagent.orchestration.engine import Engine
from goalagent.orchestration.ledger import Ledger
from goalagent.orchestration.spawner import Spawner
from goalagent.runtime import fanning, resting
from goalagent.runtime.crew import Crew
from goalagent.runtime.deciding import Deciding
from goalagent.runtime.pursuit import Pursuit
from goalagent.runtime.settings import Settings
from goalagent.runtime.working import work
from goalagent.store.transaction import Tx

WORKER = HandlerRef("goalagent.agent", "1")
CONTROLLER = HandlerRef("goalagent.goal", "1")

_WATCH_SECONDS = 0.2
_QUICK_READ_ENTRIES = 100

OVERTAKEN = (ConflictError, StateError, LeaseLostError, NotFoundError)
"""What a move raises when someone else has moved the goal first."""


@dataclass(frozen=True, slots=True)
class Code:
    """The options of a run that cannot be stored, or only in part."""

    checks: tuple[Check, ...] = ()
    output: Shape | None = None


class Tree(Host):
    """Steps any goal of one run. It schedules nothing: `on_change` tells its driver of each goal that has moved."""

    def __init__(
        self,
        root_id: str,
        settings: Settings,
        code: Code,
        crew: Crew,
        ledger: Ledger,
        *,
        clock: Clock,
        retry: Retry | None,
        lease_seconds: float,
        emit: Emit,
        on_change: Callable[[Execution], None],
    ) -> None:
        self.root_id, self.settings, self.crew, self.ledger = root_id, settings, crew, ledger
        self.checks, self.output = code.checks, code.output
        self.clock, self.retry, self.emit, self._on_change = clock, retry, emit, on_change
        changed = WeakMethod(self._changed)  # Without a cycle, a busy service is spared the collector's pauses.
        self.engine = Engine(
            ledger.store,
            clock=clock.now,
            lease_seconds=lease_seconds,
            on_change=lambda goal: (to := changed()) and to(goal),
        )
        self.spawner = Spawner(
            agents=crew.profiles(),
            max_depth=settings.max_depth + (settings.items is not None),  # An item is as free as a root.
            concurrency=settings.concurrency,
            reservation=settings.reservation,
        )
        self.delegation = Delegation(self.spawner, cache(partial(crew.tools_of, settings=settings)))
        self._pursuits: dict[str, Pursuit] = {}
        self._awaited: dict[str, asyncio.Event] = {}

    def _changed(self, execution: Execution) -> None:
        if execution.status in TERMINAL:
            self._pursuits.pop(execution.id, None)
            if ended := self._awaited.get(execution.id):
                ended.set()
        if self.emit:
            self.emit(goal_changed(execution))
        self._on_change(execution)

    def forget(self) -> None:
        """Drop the conversations of the goals that rest."""
        self._pursuits.clear()

    def notify(self, text: str) -> None:
        if self.emit:
            self.emit(Notice(self.root_id, text))

    async def step(self, execution: Execution) -> None:
        """Advance a ready goal by one attempt, or until it parks."""
        handlers = Handlers(WORKER, self._work, CONTROLLER, self._decide)
        with suppress(*OVERTAKEN):
            try:
                await self.engine.step(execution.id, execution.revision, handlers, self)
            except BaseException:
                self._pursuits.pop(execution.id, None)  # It may hold entries that were never stored.
                raise

    def look(self, tx: Tx, execution: Execution) -> tuple[Pursuit, list[Entry]] | GoalAgentError | None:
        """The goal's pursuit, and the first of the entries that it lacks. An error is for the stage to record."""
        if self._fans_out(execution.id):
            return None
        pursuit = self._pursuits.get(execution.id)
        try:
            if pursuit is None or pursuit.journal.unsaved:
                pursuit = Pursuit(self, execution, tx)
            return pursuit, journal.read(tx, execution.id, pursuit.journal.talk.length, _QUICK_READ_ENTRIES)
        except GoalAgentError as error:
            return error

    def follow(self, moves: Moves, execution: Execution, outcome: object) -> Execution:
        ends = execution.parent_id and self._ends_the_child(execution, outcome)
        return moves.fail(execution, execution.reason) if ends else execution

    def _ends_the_child(self, child: Execution, outcome: object) -> bool:
        """A trouble of the child's own ends it, and its parent hears why. Any other rests the whole tree."""
        if child.status is Status.BLOCKED:
            return not pending_calls(child)
        if child.status is Status.LIMITED:
            return not (isinstance(outcome, BudgetExhaustedError) and outcome.goal_id is None)
        if child.status is Status.INTERRUPTED and isinstance(outcome, ModelError):
            # Funds can be added. And an item has no parent to do its work, so a bad key must not use up the list.
            is_item = self.settings.items is not None and child.depth == 1
            mendable = outcome.about == "funds" or (outcome.about == "access" and is_item)
            return outcome.fault is not Fault.TRANSIENT and not mendable
        return False

    async def comes_to_rest(self, child_id: str) -> bool:
        """Wait until a child has ended (false) or cannot go on (true). An outside worker waits this way."""
        ended = self._awaited[child_id] = asyncio.Event()
        try:
            while under_way := await self.ledger.store.read(partial(resting.is_under_way, id=child_id)):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_WATCH_SECONDS):
                        await ended.wait()
            return under_way is not None
        finally:
            self._awaited.pop(child_id, None)

    async def _pursuit(self, stage: Stage) -> Pursuit:
        if isinstance(stage.found, GoalAgentError):
            raise stage.found
        pursuit: Pursuit = stage.found[0]
        entries, id, talk = stage.found[1], pursuit.id, pursuit.journal.talk
        self._pursuits.pop(id, None)  # If the stage stops, a thread may still be adding to it.
        for entry in entries:
            talk.add(entry)
        if len(entries) == _QUICK_READ_ENTRIES:
            await self.ledger.store.read(lambda tx: journal.replay(tx, id, talk), large=True)
        self._pursuits[id] = pursuit
        return pursuit

    def _fans_out(self, id: str) -> bool:
        return id == self.root_id and self.settings.items is not None

    async def _work(self, request: WorkRequest) -> WorkResult | Park:
        if self._fans_out(request.execution_id):
            return await fanning.fan_out(self, request)
        return await work(await self._pursuit(request.stage), request)

    async def _decide(self, request: DecisionRequest) -> Decision:
        if self._fans_out(request.execution_id):
            return await fanning.sum_up(self, request)
        assert request.stage is not None
        return await Deciding(await self._pursuit(request.stage), request).decide()


def goal_changed(execution: Execution) -> GoalChanged:
    return GoalChanged(
        execution.id,
        execution.status,
        execution.phase,
        execution.reason,
        execution.accounting.attempts,
        execution.controller_state["condition"],
        execution.parent_id,
        at=execution.updated_at.timestamp(),
    )
