"""An MCP server that offers delegation and evaluation, within limits that are set at its start."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from goalagent.agent.builtin import workspace_tools
from goalagent.agent.delegation import delegate_tool, subgoal_of
from goalagent.agent.events import Event
from goalagent.agent.session import Session, WorkStopped
from goalagent.agent.tool import Tool, ToolContext
from goalagent.base.calls import finish, in_thread
from goalagent.base.errors import EvaluationError, GoalAgentError, LimitReachedError, ToolError, describe
from goalagent.base.prompts import prompt
from goalagent.base.text import scrub
from goalagent.base.values import Json, encode
from goalagent.continuation import tables
from goalagent.continuation.records import TERMINAL, Status
from goalagent.goal.checks import Check
from goalagent.goal.evidence import Evidence, Observation
from goalagent.goal.state import check_condition
from goalagent.goal.verdicts import Evaluation
from goalagent.integrations.mcp import require_mcp
from goalagent.integrations.mcp_spells import MAIN, Spells
from goalagent.integrations.onlooker import Onlooker
from goalagent.models.model import ModelError
from goalagent.orchestration import spawns
from goalagent.orchestration.spawns import SubGoal
from goalagent.runtime.agent import Agent
from goalagent.runtime.opening import check_text
from goalagent.store.transaction import Tx

if TYPE_CHECKING:
    from mcp import types
    from mcp.server.context import ServerRequestContext

_PROGRESS_SECONDS = 5
_MOST_FILES = 50


class GoalServer:
    """Serves `delegate_subgoal` and `evaluate_goal`, with the models, tools, workspace and spawner of `agent`.

    The client stands where a root goal would, so what it delegates is at depth 1. `max_tokens`, `max_cost` and
    `max_time` limit all calls of the server's life together; `max_attempts` and `max_turns` each delegated goal.
    `checks` run at each evaluation.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        checks: Iterable[Check] | Check = (),
        check_timeout: float | None = None,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        max_attempts: int = 25,
        max_turns: int | None = None,
        max_time: float | None = None,
        on_event: Callable[[Event], Any] | None = None,
    ) -> None:
        require_mcp()
        self._onlooker = Onlooker(agent, checks, check_timeout)
        self._spells = Spells(agent, max_tokens, max_cost, max_time, max_attempts, max_turns, on_event)
        self._goals, crew, settings = agent.goals, agent.runtime.crew, agent.settings
        self._since: str | None = None
        self._delegated: set[SubGoal] = set()
        self._calls: set[asyncio.Task[str]] = set()
        self._tools: dict[str, tuple[Tool, Callable[[dict[str, Json]], Awaitable[str]]]] = {}
        if settings.max_depth:
            named = tuple((name, role.description) for name, role in crew.named.items())
            self._delegate_tool = delegate_tool((), named)
            self._tools[self._delegate_tool.name] = self._delegate_tool, self._delegate
        self._evaluate_tool = Tool(evaluate_goal, description=prompt("mcp_evaluate"))
        self._tools[self._evaluate_tool.name] = self._evaluate_tool, self._evaluate

    async def serve_stdio(self) -> None:
        """Serve one client on standard input and output, until it closes them."""
        from mcp.server.lowlevel import Server
        from mcp.server.stdio import stdio_server

        server = Server("goalagent", version=version("goalagent"), on_list_tools=self._list, on_call_tool=self._call)
        workspace = self._onlooker.workspace
        self._since = await workspace.snapshot() if workspace else None
        try:
            async with stdio_server(_input_lines()) as (incoming, outgoing):  # type: ignore[arg-type]
                await server.run(incoming, outgoing, server.create_initialization_options())
        finally:
            await finish(asyncio.ensure_future(self._close()))

    async def _close(self) -> None:
        await asyncio.gather(*self._calls, return_exceptions=True)
        if self._onlooker.workspace and self._since:
            await self._onlooker.workspace.forget(self._since)

    async def _list(self, *_: object) -> "types.ListToolsResult":
        from mcp import types

        specs = [tool.spec for tool, _ in self._tools.values()]
        return types.ListToolsResult(
            tools=[types.Tool(name=s.name, description=s.description, input_schema=s.parameters) for s in specs]
        )

    async def _call(
        self, context: "ServerRequestContext[Any]", params: "types.CallToolRequestParams"
    ) -> "types.CallToolResult":
        from mcp import types

        try:
            if params.name not in self._tools:
                raise ToolError(f"there is no tool called {params.name!r:.80}; the tools are {', '.join(self._tools)}")
            # A task of its own can clean up after a cancellation, which the SDK would raise at each of its awaits.
            call = asyncio.ensure_future(self._tools[params.name][1](params.arguments or {}))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
            try:
                for beat in itertools.count(1):
                    if (await asyncio.wait([call], timeout=_PROGRESS_SECONDS))[0]:
                        break
                    await context.session.report_progress(beat * _PROGRESS_SECONDS, message="seconds at work")
            finally:
                call.cancel()
            text, failed = call.result(), False
        except GoalAgentError as error:
            text, failed = describe(error), True
        return types.CallToolResult(content=[types.TextContent(text=scrub(text))], is_error=failed)

    async def _delegate(self, arguments: dict[str, Json]) -> str:
        try:
            arguments = self._delegate_tool.parse(arguments)
        except ToolError as error:
            raise ToolError(f"invalid_subgoal: {error}") from None
        arguments["agent"] = arguments["agent"] or MAIN
        if (goal := subgoal_of(arguments)) in self._delegated:
            raise ToolError("invalid_subgoal: the same call is still running; wait for its result")

        def find_open(tx: Tx, parent_id: str) -> str | None:
            same = (each.id for each in spawns.of_parent(tx, parent_id) if each.goal == goal)
            return next((id for id in same if tables.status_of(tx, id) not in TERMINAL), None)

        async def delegate(session: Session) -> str:
            try:
                text, failed = await session.delegate(arguments)
            except (WorkStopped, asyncio.CancelledError) as error:
                # Nobody is left to resume it, and it would take up a slot.
                id = await self._goals.store.read(lambda tx: find_open(tx, session.goal_id))
                why = await self._goals.store.read(lambda tx: _why_it_rests(tx, id)) if id else ""
                if id:
                    await finish(asyncio.ensure_future(self._goals.acancel(id)))
                if isinstance(error, WorkStopped):
                    raise ToolError(f"{why}\nThe sub-goal {id} was cancelled; what it changed is kept.") from None
                raise
            if failed:
                raise ToolError(text)
            return text

        self._delegated.add(goal)
        try:
            return await self._spells.run(delegate)
        finally:
            self._delegated.remove(goal)

    async def _evaluate(self, arguments: dict[str, Json]) -> str:
        given = self._evaluate_tool.parse(arguments)
        condition, answer = check_condition(given["condition"]), check_text(given["answer"], "the answer") or ""
        evidence = Evidence(observations=await self._read(given["files"] or []), answer=answer)

        async def evaluate(_: Session) -> str:
            try:
                result = await self._onlooker.evaluate(Evaluation(condition, evidence), self._since)
            except LimitReachedError as error:
                raise ToolError(f"budget_exhausted: {error}") from None
            except (EvaluationError, ModelError) as error:
                raise ToolError(f"no_verdict: {error}") from None
            verdict = {"outcome": result.outcome, "reason": result.reason, "feedback": result.feedback}
            return encode(verdict | {"criteria": list(map(asdict, result.criteria)), "tokens": result.usage.tokens})

        return await self._spells.run(evaluate)

    async def _read(self, paths: list[str]) -> list[Observation]:
        workspace = self._onlooker.workspace
        if not paths:
            return []
        if workspace is None or len(paths) > _MOST_FILES:
            raise ToolError(f"files takes up to {_MOST_FILES} paths" if workspace else "this server has no workspace")
        read = next(tool for tool in workspace_tools(workspace) if tool.name == "read_file")
        return [
            Observation(tool=read.name, arguments={"path": path}, result=await read.run({"path": path}, ToolContext()))
            for path in paths
        ]


def evaluate_goal(condition: str, answer: str = "", files: list[str] | None = None) -> None:
    """The server answers this call."""


def _why_it_rests(tx: Tx, id: str) -> str:
    goal = tables.load(tx, id)
    if goal.status is Status.WAITING and (children := tables.open_children(tx, id)):
        return _why_it_rests(tx, children[0])
    return f"{'budget_exhausted' if goal.status is Status.LIMITED else goal.status}: {goal.reason}"


async def _input_lines() -> AsyncIterator[str]:
    """The SDK's own reader cannot be cancelled, so a signal would not stop the server until a line arrived."""
    source = open(os.dup(0), encoding="utf-8", errors="replace")  # noqa: SIM115 (closing waits for a blocked read)
    while line := await in_thread(source.readline):
        yield line
