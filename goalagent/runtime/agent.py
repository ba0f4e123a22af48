"""The agent: the way in for most users."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, Unpack

from goalagent.agent.events import Event
from goalagent.agent.session import OutsideWorker
from goalagent.agent.tool import Tool
from goalagent.base.calls import sync
from goalagent.base.clock import Clock
from goalagent.base.errors import AlreadyExistsError, InvalidValueError, StateError
from goalagent.base.text import keep_environment_secrets
from goalagent.base.values import check_positive
from goalagent.continuation import tables
from goalagent.continuation.engine import LEASE_SECONDS
from goalagent.continuation.records import Execution, Status, check_kind
from goalagent.goal.checks import Check
from goalagent.models.asking import Retry
from goalagent.models.model import LanguageModel, Price
from goalagent.orchestration.ledger import Ledger
from goalagent.orchestration.spawner import Spawner
from goalagent.runtime import cluster, runs
from goalagent.runtime.cluster_offers import Offers
from goalagent.runtime.crew import Crew, JudgeLike, NamedAgent, ToolLike
from goalagent.runtime.goals import Goals
from goalagent.runtime.opening import NewRun, Resumption, check_text
from goalagent.runtime.outbox import events_of, report_finished
from goalagent.runtime.planning import (
    GoalOptions,
    as_checks,
    code_for,
    output_shape,
    plan,
    require_judge,
    require_prices,
)
from goalagent.runtime.recipes import arguments_of, recipe_of
from goalagent.runtime.run import PendingCall, Run
from goalagent.runtime.runner import AlreadyRunningError, Runner, Runtime
from goalagent.runtime.settings import Settings
from goalagent.runtime.tree import Code
from goalagent.store.store import Store, StoreLike, as_store
from goalagent.workspace.workspace import Workspace

OnEvent = Callable[[Event], Any] | None
Calls = bool | str | PendingCall | Iterable[str | PendingCall] | None

_REMEMBERED_RUNS = 100_000
_WATCH_SECONDS = 0.1


class Agent:
    """A model with tools, which works toward a condition until an evaluator finds it proven.

    One agent serves any number of goals at once. Each call has an async twin with the prefix `a`.

    - `model`: a spec such as `"anthropic:claude-sonnet-5-6"`, or a `LanguageModel`.
    - `evaluator`: an `Evaluator` or a function, a judge's model, or `"none"` to rely on checks. By default the same
      model judges, in a fresh context.
    - `workspace`: a folder or a `Workspace`. Without one there are no file tools.
    - `spawner`: the limits on delegation. `agents` are the named sub-agents, and `hand_on` the tools (or names of
      built-in ones) that this agent may give to children but not call.
    - `worker`: an agent of another framework that does the work, from `goalagent.integrations`.
    - `approve`: names of tools whose every call waits for a person. `unattended` withholds `ask_user`.
    - `prices`: by model name, for models whose price is not known.
    - `name` and `offers`, for `submit`: workers take the goals of the agent with that name, and have the function
      checks and output types that it offers.
    """

    def __init__(
        self,
        model: LanguageModel | str | None = None,
        *,
        tools: Iterable[ToolLike] = (),
        evaluator: JudgeLike = None,
        instructions: str = "",
        store: StoreLike = None,
        workspace: Workspace | str | os.PathLike[str] | None = None,
        spawner: Spawner | None = None,
        agents: Mapping[str, NamedAgent] | None = None,
        hand_on: Iterable[ToolLike | str] = (),
        worker: OutsideWorker | None = None,
        approve: Iterable[str] = (),
        unattended: bool = False,
        prices: Mapping[str, Price] | None = None,
        context_window: int | None = None,
        retry: Retry | None = None,
        clock: Clock | None = None,
        lease_seconds: float = LEASE_SECONDS,
        name: str | None = None,
        offers: Iterable[Any] = (),
    ) -> None:
        keep_environment_secrets()
        check_positive(lease_seconds, "lease_seconds")
        spawner, prices = spawner or Spawner(), dict(prices or {})
        for value, kind, what in (
            (spawner, Spawner, "spawner"),
            *((each, Price, "a price") for each in prices.values()),
        ):
            check_kind(value, kind, what)
        named: dict[str, Any] = {**spawner.agents, **(agents or {})}
        instructions = check_text(instructions, "the instructions") or ""
        crew = Crew(model, evaluator, instructions, tools, hand_on, named, prices, context_window, worker)
        if workspace is not None and not isinstance(workspace, Workspace):
            workspace = Workspace(workspace)
        self.store: Store = as_store(spawner.store if store is None else store)
        if workspace and self.store.files:
            workspace = replace(workspace, state=tuple(dict.fromkeys((*workspace.state, *self.store.files))))
        recipe = recipe_of(crew, named, model, evaluator, worker, prices, context_window)
        self.settings = Settings(
            judged=crew.main.evaluator is not None,
            approve=frozenset([approve] if isinstance(approve, str) else approve),
            unattended=unattended,
            max_depth=spawner.max_depth,
            concurrency=spawner.concurrency,
            reservation=spawner.reservation,
            workspace=workspace,
            recipe=recipe,
        )
        crew.goal_grant(self.settings)
        self.runtime = Runtime(crew, Ledger(self.store), clock or Clock(), retry, lease_seconds)
        self.goals = Goals(self.store)
        self.offers = Offers(crew, recipe, name, offers)
        self._code: dict[str, Code] = {}

    @classmethod
    def of_run(
        cls,
        id: str,
        store: StoreLike = None,
        *,
        tools: Iterable[Tool] = (),
        worker: OutsideWorker | None = None,
        model: str | None = None,
        evaluator: str | None = None,
        prices: Mapping[str, Price] | None = None,
    ) -> Self:
        """The agent that a stored run began with. Raises `InvalidValueError` if that held code, which is not stored.

        Where its recipe names the sources of tools or of a worker, pass what those sources give. `model` and
        `evaluator` replace its own, and `prices` add to them.
        """
        goals = Goals(store)
        arguments = arguments_of(id, goals.settings(id), tools, worker)
        if model or evaluator:
            arguments |= {"model": model or arguments["model"], "evaluator": evaluator or arguments["evaluator"]}
            named = (spec for agent in arguments["agents"].values() for spec in (agent.model, agent.evaluator))
            used = {arguments["model"], arguments["evaluator"], *named}
            arguments["prices"] = {spec: price for spec, price in arguments["prices"].items() if spec in used}
        arguments["prices"] = {**arguments["prices"], **(prices or {})}
        return cls(store=goals.store, **arguments)

    async def apursue(self, condition: str, *, on_event: OnEvent = None, **options: Unpack[GoalOptions]) -> Run:
        """Work until `condition` is proven, or something stops the run. The result's `status` and `reason` say which.

        - `task`: what to do, where the condition alone does not say it.
        - `checks`: commands or functions that must pass, each within `check_timeout` seconds.
        - `output_type`: a pydantic type or a JSON Schema for the answer.
        - `id`: with one that was used for the same goal, that run is returned, and no work is done twice.
        - `context`: JSON for tools that declare a `ToolContext`. The model never sees it.
        - `after`: the id of an earlier goal whose conversation this one continues.
        - `max_tokens`, `max_cost` (dollars) and `max_time` (seconds) limit the whole tree; `max_attempts` and
          `max_turns` this goal. With neither of the first two, the limits are 10,000,000 tokens and $10.
        - `on_event`: a function, sync or async, that receives each `Event`.
        """
        planned = await plan(self.runtime.crew, self.store, self.settings, condition, options)
        return await self._start(*planned, on_event, options)

    async def amap(
        self,
        items: Iterable[Any],
        condition: str | Callable[[Any], str],
        *,
        on_event: OnEvent = None,
        **options: Unpack[GoalOptions],
    ) -> Run:
        """Pursue one goal for each item under one budget, starting each as a slot frees.

        `{item}` in the condition stands for the item, or a function gives each item's condition. The result's
        `children` are the items' runs in order, and its `output` their outputs, with `None` for each unproven one.
        """
        if items is None:
            raise InvalidValueError("items is a list or another iterable of items, not None")
        planned = await plan(self.runtime.crew, self.store, self.settings, condition, options, items)
        return await self._start(*planned, on_event, options)

    async def asubmit(
        self,
        condition: str | Callable[[Any], str],
        *,
        items: Iterable[Any] | None = None,
        **options: Unpack[GoalOptions],
    ) -> Run:
        """Hand a goal to this agent's workers (`goalagent worker`), and return at once. The store must be PostgreSQL.

        The options are those of `pursue` or, with `items`, of `map`. `wait_for` gives the result.
        """
        new, code = await plan(self.runtime.crew, self.store, self.settings, condition, options, items)
        self.offers.require(new.settings, code, options.get("output_type"))
        await cluster.submit(self.store, new, self.offers.queue)
        self._remember(new.id, code)
        return await self.runtime.read(new.id, code)

    async def await_for(self, id: str, *, timeout: float | None = None, output_type: Any = None) -> Run:
        """Wait until a run has ended or rests, wherever it is running. After `timeout` seconds, return it as it is."""
        await cluster.until_rest(self.store, id, timeout)
        return await self._read(id, output_type)

    async def _read(self, id: str, output_type: Any, on_event: OnEvent = None) -> Run:
        code = self._code.get(id, Code()) if output_type is None else Code(output=output_shape(output_type))
        run = await self.runtime.read(id, code)
        return await report_finished(run, on_event) if on_event else run

    async def _start(self, new: NewRun, code: Code, on_event: OnEvent, options: GoalOptions) -> Run:
        """Create the run or, if its id is in use, take the request for a repeat of the one that created it."""
        while True:
            root, row = await self.store.read(lambda tx: (tables.find(tx, new.id), runs.find(tx, new.id)))
            if root is None:
                self._remember(new.id, code)
                try:
                    run = await Runner(self.runtime, new.id, new.settings, code, on_event).start(new)
                    return self._forget_ended(run)
                except AlreadyExistsError:
                    if not await self.store.read(lambda tx: tables.find(tx, new.id)):
                        raise
            else:
                new.require_same(root, row)
                assert row is not None
                self._remember(new.id, code)
                if not row.claimed:
                    with suppress(AlreadyRunningError):
                        return self._forget_ended(await self._repeat(root, row, code, on_event, options))
            await asyncio.sleep(_WATCH_SECONDS)  # Another request is at work on it.

    async def _repeat(
        self, root: Execution, row: runs.RunRow, code: Code, on_event: OnEvent, options: GoalOptions
    ) -> Run:
        """Go on with a run that was interrupted, or whose limit this request raises. Any other is returned as it is."""
        run = await self.runtime.read(row.id, code)
        since = await self.store.read(lambda tx: runs.load(tx, row.id))
        if (since.holder, since.elapsed) != (row.holder, row.elapsed):  # Another request took it up meanwhile.
            raise AlreadyRunningError(root)
        higher = _higher_limits(run, options)
        if run.status is not Status.INTERRUPTED and run.limit not in higher:
            return await report_finished(run, on_event) if on_event else run
        resumption = Resumption(agent=self.settings, **higher)
        if row.settings.detached:
            await cluster.hand_back(self.store, row.id, resumption)
            await cluster.until_rest(self.store, row.id)
            return await self._read(row.id, None, on_event)
        require_judge(row.id, row.settings, self.runtime.crew)
        return await Runner(self.runtime, row.id, row.settings, code, on_event).resume(resumption)

    def _remember(self, id: str, code: Code) -> None:
        """So that `resume` need not be given the checks and the output type again, in this process."""
        if code.checks or code.output:
            self._code[id] = code
            if len(self._code) > _REMEMBERED_RUNS:
                self._code.pop(next(iter(self._code)), None)

    def _forget_ended(self, run: Run) -> Run:
        if run.status.terminal:
            self._code.pop(run.id, None)
        return run

    async def aresume(
        self,
        id: str | Run,
        *,
        message: str | None = None,
        approve: Calls = None,
        deny: Calls = None,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        max_attempts: int | None = None,
        max_turns: int | None = None,
        max_time: float | None = None,
        checks: Iterable[Check] | Check | None = None,
        output_type: Any = None,
        on_event: OnEvent = None,
    ) -> Run:
        """Go on with a run, and its whole tree, from the last recorded step. One that has ended is returned as it is.

        `message` answers the agent's question, gives the reason for a denial, or is simply passed on. `approve` and
        `deny` take calls from `run.pending`, their ids, or `True` for all of the goal that `id` names.
        Limits are new totals, and can only rise.
        In a new process, give any function `checks` again, and `output_type` to get that type back.
        A run that was submitted goes back to the workers, and this returns at once.

        Raises `StateError` if another runner is working on it.
        """
        keep_environment_secrets()
        id = id.id if isinstance(id, Run) else id
        limits = {"max_tokens": max_tokens, "max_cost": max_cost, "max_time": max_time}
        limits |= {"max_attempts": max_attempts, "max_turns": max_turns}
        resumption = Resumption.of(message, approve, deny, agent=self.settings, under=id, **limits)
        root = await self.store.read(lambda tx: tables.load(tx, tables.load(tx, id).root_id))
        settings, known = await self.goals.asettings(id), self._code.get(root.id, Code())
        if root.status.terminal:
            if resumption.answers:
                raise StateError("answer", root.status, root.phase, "start a new goal to go on from it")
            return await self._read(root.id, output_type, on_event)
        if max_cost or settings.needs_price:
            require_prices(self.runtime.crew)
        if settings.detached:
            await cluster.hand_back(self.store, root.id, resumption)
            return await self._read(root.id, output_type, on_event)
        given = known.checks if checks is None else as_checks(checks)
        code = code_for(root.id, settings, self.runtime.crew, given, output_type, known.output)
        self._remember(root.id, code)
        if settings.workspace:
            settings.workspace.folder()
        return self._forget_ended(await Runner(self.runtime, root.id, settings, code, on_event).resume(resumption))

    def stream(self, condition: str, **options: Unpack[GoalOptions]) -> AsyncIterator[Event]:
        """`pursue`, as an async iterator of events. The last is `Finished` or `Raised`. Closing it stops the run."""
        return events_of(lambda on_event: self.apursue(condition, on_event=on_event, **options))

    def stream_resume(self, id: str, **options: Any) -> AsyncIterator[Event]:
        """`resume`, as an async iterator of events."""
        return events_of(lambda on_event: self.aresume(id, on_event=on_event, **options))

    pursue = sync(apursue)
    map = sync(amap)
    resume = sync(aresume)
    submit = sync(asubmit)
    wait_for = sync(await_for)


def _higher_limits(run: Run, options: Mapping[str, Any]) -> dict[str, Any]:
    """The limits among the options of a repeated request that are above the run's own."""
    names = ("max_tokens", "max_cost", "max_time", *(("max_attempts", "max_turns") if run.items is None else ()))
    higher = {}
    for name in names:
        asked, own = options.get(name), getattr(run.limits, name)
        # A run with no max_time can still be stopped by one: the default on waiting for a check.
        if asked and (name == run.limit if own is None else asked > own):
            higher[name] = asked
    return higher
