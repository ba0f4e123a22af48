"""An MCP client's calls, as the work of a root goal, so that every limit of a tree holds for them.

Calls that overlap share one run, a *spell*, which ends with the last of them. So what the user edits between calls is
never taken for a run's work, to be put back or restored. Each spell's pool starts with all that the earlier ones spent.
"""

import asyncio
import contextvars
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from goalagent.agent.events import Event
from goalagent.agent.session import Session
from goalagent.base.calls import finish
from goalagent.base.errors import InvalidValueError, NotFoundError, ToolError
from goalagent.base.usage import Usage
from goalagent.base.values import check_positive
from goalagent.continuation.engine import random_id
from goalagent.continuation.records import Status
from goalagent.goal.verdicts import EvaluationResult, Outcome
from goalagent.orchestration import accounts
from goalagent.orchestration.ledger import check_ceiling
from goalagent.orchestration.spawner import Spawner
from goalagent.runtime.agent import Agent
from goalagent.runtime.crew import NO_JUDGE, NamedAgent, Role
from goalagent.runtime.planning import require_prices
from goalagent.runtime.run import Run

MAIN = "main"
"""The name of the agent that gets a delegated goal, unless the call names another."""

_CONDITION = "The MCP client's calls have been answered"


class _Spell:
    task: "asyncio.Task[Run]"

    def __init__(self) -> None:
        self.id, self.calls, self.over = f"mcp-{random_id()}", 0, asyncio.Event()
        self.deadline = math.inf
        self.opened: asyncio.Future[tuple[Session, contextvars.Context]] = asyncio.Future()


class Spells:
    """It is the root's outside worker, and its attempt is to wait while calls come in."""

    tool_names = ()

    def __init__(
        self,
        agent: Agent,
        max_tokens: int | None,
        max_cost: float | None,
        max_time: float | None,
        max_attempts: int,
        max_turns: int | None,
        on_event: Callable[[Event], Any] | None,
    ) -> None:
        crew, settings = agent.runtime.crew, agent.settings
        check_ceiling(max_tokens, max_cost)
        check_positive(max_time, "max_time")
        if max_cost:
            require_prices(crew)
        if MAIN in crew.named:
            raise InvalidValueError(f"an MCP server keeps the name {MAIN!r} for its own agent; rename that one")

        def named(role: Role, attempts: int, turns: int | None) -> NamedAgent:
            return NamedAgent(
                role.model,
                description=role.description or "the general agent",
                instructions=role.instructions,
                tools=None if role.tools is None else [crew.tools.get(name, name) for name in role.tools],
                evaluator=role.evaluator or NO_JUDGE,
                max_attempts=attempts,
                max_turns=turns,
                max_tokens=role.max_tokens,
                worker=None if role.model else role.worker,  # type: ignore[arg-type]
            )

        agents = {name: named(r, r.limits.max_attempts or 25, r.limits.max_turns) for name, r in crew.named.items()}
        self._agent = Agent(
            worker=self,
            evaluator=lambda _: EvaluationResult(Outcome.COMPLETE, "each call has had its own result"),
            store=agent.store,
            workspace=settings.workspace,
            spawner=Spawner(
                max_depth=settings.max_depth, concurrency=settings.concurrency, reservation=settings.reservation
            ),
            agents={MAIN: named(crew.main, max_attempts, max_turns), **agents},
            hand_on=[tool for name, tool in crew.tools.items() if name in crew.own | crew.hand_on],
            approve=settings.approve,
            retry=agent.runtime.retry,
        )
        self._max_tokens, self._max_cost, self._max_time = max_tokens, max_cost, max_time
        self._spent, self._seconds, self._on_event = Usage(), 0.0, on_event
        self._spell: _Spell | None = None
        self._last_id = ""

    async def run(self, work: Callable[[Session], Coroutine[Any, Any, str]]) -> str:
        """Do one call's work, with its model calls metered. Raises `ToolError` if the spell is stopped first."""
        while (spell := self._spell) and spell.over.is_set():
            await asyncio.wait([spell.task])
        if spell is None:
            spell = self._spell = _Spell()
            spell.task = asyncio.create_task(self._pursue(spell))
        spell.calls += 1
        try:
            await _first(spell.opened, spell.task)
            if not spell.task.done():
                session, context = spell.opened.result()
                call = asyncio.create_task(work(session), context=context.copy())
                try:
                    await _first(call, spell.task)
                finally:
                    call.cancel()
                    await finish(asyncio.gather(call, return_exceptions=True))
                if not call.cancelled():
                    # A call can see its child cut off before the spell has said that time is up.
                    if call.exception() and time.monotonic() >= spell.deadline:
                        raise self._out_of_time()
                    return call.result()
            run = spell.task.result()
            raise self._out_of_time() if run.status is Status.LIMITED else ToolError(f"{run.status}: {run.reason}")
        finally:
            spell.calls -= 1
            if not spell.calls:
                spell.over.set()
                await finish(asyncio.gather(spell.task, return_exceptions=True))

    def _out_of_time(self) -> ToolError:
        return ToolError(f"budget_exhausted: the server's max_time ({self._max_time or 0:g} seconds) is used up")

    async def _pursue(self, spell: _Spell) -> Run:
        began, left = time.monotonic(), None if self._max_time is None else self._max_time - self._seconds
        try:
            if left is not None:
                spell.deadline = began + left
                if left <= 0:
                    raise self._out_of_time()
            await self._count_last_spell()
            run = await self._agent.apursue(
                _CONDITION,
                id=spell.id,
                max_tokens=self._max_tokens,
                max_cost=self._max_cost,
                max_time=left,
                on_event=self._on_event,
            )
            await self._count_last_spell()
            if not run.status.terminal:  # No other process could resume it.
                await self._agent.goals.acancel(run.id)
            return run
        finally:
            spell.over.set()
            self._seconds += time.monotonic() - began
            self._spell = None

    async def _count_last_spell(self) -> None:
        """It is read from the store, since a spell that raised has spent too. What it still holds counts as spent."""
        if self._last_id:
            with suppress(NotFoundError):  # Deleted since, and counted as it ended.
                pool = await self._agent.runtime.ledger.get(self._last_id)
                self._spent = Usage(pool.spent.tokens + pool.held.tokens, cost=pool.spent.cost + pool.held.cost)

    async def attempt(self, session: Session) -> str:
        spell = self._spell
        if spell and not spell.opened.done():
            spender = accounts.Spender("", (spell.id,))
            await self._agent.store.write(lambda tx: accounts.charge(tx, spender, self._spent))
            self._last_id = spell.id
            spell.opened.set_result((session, contextvars.copy_context()))
            await spell.over.wait()
        return ""


async def _first(*futures: "asyncio.Future[Any]") -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
