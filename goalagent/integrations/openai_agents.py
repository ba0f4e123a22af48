"""An agent of the OpenAI Agents SDK as a goal's worker."""

import copy
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from goalagent.agent.delegation import delegate_tool
from goalagent.agent.session import Session
from goalagent.base.calls import call
from goalagent.base.errors import InvalidValueError, MissingExtraError, ToolError
from goalagent.base.schemas import to_text
from goalagent.base.usage import Usage
from goalagent.base.values import Json
from goalagent.integrations.hearsay import run_tool
from goalagent.integrations.plain_loop import observations, plain, record_unhandled
from goalagent.integrations.purse import Purse, Ticket
from goalagent.integrations.wire import is_on_the_wire
from goalagent.integrations.worker import FrameworkWorker, History, no_approvals, without
from goalagent.models.model import Price
from goalagent.models.openai_common import flag_error

try:
    import agents
except ImportError as error:
    raise MissingExtraError("an OpenAI Agents SDK worker", "openai-agents") from error


class OpenAIAgentsWorker(FrameworkWorker):
    """`options`, such as `context` and `run_config`, go to each `Runner.run`. The agent itself is left as it is.

    With `on_stream`, the run is streamed, and that function receives each event.
    """

    framework = "OpenAI Agents SDK"

    def __init__(
        self,
        agent: agents.Agent[Any],
        *,
        on_stream: Callable[[agents.StreamEvent], Any] | None = None,
        prices: Mapping[str, Price] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(agent, agents.Agent):
            raise InvalidValueError(f"OpenAIAgentsWorker takes an agents.Agent, not {agent!r:.80}")
        ours = "input", "session", "conversation_id", "previous_response_id", "auto_previous_response_id"
        self._options = {"max_turns": None} | without(options, *ours)
        config = self._options.pop("run_config", None) or {"tool_not_found_behavior": "return_error_to_model"}
        self._config = agents.RunConfig(**config) if isinstance(config, dict) else config
        self._agent, self._on_stream = agent, on_stream
        self._team: dict[str, agents.Agent[Any]] = {}
        waiting: list[Any] = [agent]
        while waiting:
            member = waiting.pop()
            if isinstance(member, agents.Handoff):
                member = member._agent_ref and member._agent_ref()
            if member and member.name not in self._team:
                self._team[member.name] = member
                waiting += member.handoffs
        super().__init__([tool.name for member in self._team.values() for tool in member.tools], prices)

    def dump(self, messages: list[Any]) -> list[Json]:
        return list(plain(messages))

    def load(self, stored: list[Json]) -> list[Any]:
        return list(plain(stored))

    async def converse(self, session: Session, purse: Purse, history: History) -> tuple[str, Sequence[Any]]:
        attempt = _Attempt(session, purse, history, self._config)
        agent = attempt.adapt(self._team.get(history.speaker or "", self._agent))
        items = history.messages + [{"role": "user", "content": history.opening}] * bool(history.opening)
        options: dict[str, Any] = self._options | {"run_config": replace(self._config, model=None)}
        result: Any
        if self._on_stream is None:
            result = await agents.Runner.run(agent, items, **options)
        else:
            result = agents.Runner.run_streamed(agent, items, **options)
            try:
                async for event in result.stream_events():
                    await call(self._on_stream, event)
            finally:
                result.cancel()
        if result.interruptions:
            raise no_approvals(self.framework)
        attempt.record_built_in(items := result.to_input_list(mode="normalized"))
        return to_text(result.final_output), items


class _Attempt:
    """Makes copies of agents whose models and tools report to the session."""

    def __init__(self, session: Session, purse: Purse, history: History, config: agents.RunConfig) -> None:
        self._session, self._purse, self._history, self._config = session, purse, history, config

    def adapt(self, original: agents.Agent[Any]) -> agents.Agent[Any]:
        chosen = self._config.model or original.model
        model = chosen if isinstance(chosen, agents.Model) else self._config.model_provider.get_model(chosen)
        agent: Any = original.clone(model=self._model(model, original.name), handoffs=[])
        agent.handoffs = [self._handoff(each) for each in original.handoffs]
        # It is there even where it is not offered, since a call to an unknown tool can end the run.
        spec = self._session.delegate_spec or delegate_tool().spec
        delegate = agents.FunctionTool(spec.name, spec.description, spec.parameters, self._delegate, False)

        known: list[dict[str, Any]] = []
        adapted: list[Any] = []

        async def get_all_tools(context: Any) -> list[Any]:
            found = await agents.Agent.get_all_tools(agent, context)
            if (fields := [dict(vars(each)) for each in found]) != known:  # A tool's copy checks its schema again.
                known[:] = fields
                adapted[:] = [self._tool(each) if isinstance(each, agents.FunctionTool) else each for each in found]
            return [*adapted, delegate]

        agent.tools = [t for t in agent.tools if isinstance(t, agents.FunctionTool) or self._session.offers(t.name)]
        agent.get_all_tools = get_all_tools
        return agent  # type: ignore[no-any-return]

    def _handoff(self, target: Any) -> Any:
        handoff = target if isinstance(target, agents.Handoff) else agents.handoff(target)

        async def hand_over(context: Any, arguments: str) -> Any:
            return self.adapt(await handoff.on_invoke_handoff(context, arguments))

        return replace(handoff, on_invoke_handoff=hand_over)

    async def _delegate(self, context: Any, arguments: str) -> str:
        return flag_error(*await self._session.delegate(arguments))

    def _tool(self, original: agents.FunctionTool) -> agents.FunctionTool:
        tool = copy.copy(original)
        invoke: Any = tool.on_invoke_tool
        failed: set[str] = set()
        # The SDK turns a tool's exception into ordinary text, and tells only this callback.
        if report := getattr(invoke, "_on_handled_error", None):

            def note(tool: Any, error: Exception, arguments: str, context: Any) -> None:
                failed.add(context.tool_call_id)
                report(tool, error, arguments, context)

            invoke._on_handled_error = note

        async def run(context: Any, arguments: str) -> Any:
            failed.discard(context.tool_call_id)  # Some servers use an id again.

            def read(result: Any) -> tuple[str, bool]:
                return to_text(result), context.tool_call_id in failed

            work = partial(invoke, context, arguments)
            try:
                return await run_tool(self._session, tool.name, arguments, work, read, is_agent=tool._is_agent_tool)
            except ToolError as refusal:
                return flag_error(str(refusal), True)

        tool.on_invoke_tool = run
        return tool

    def record_built_in(self, items: Sequence[Any]) -> None:
        """Record the calls to the SDK's and the provider's own tools, which are not function calls."""
        added = plain(self._history.added(items))
        others = [item for item in added if not str(item.get("type")).startswith("function_call")]
        record_unhandled(self._session, observations(others), Counter())

    def _model(self, original: agents.Model, speaker: str) -> agents.Model:
        model: Any = copy.copy(original)  # Of the same class, which the SDK asks about.
        seen = is_on_the_wire(original)

        @asynccontextmanager
        async def held(request: dict[str, Any]) -> AsyncIterator[Ticket | None]:
            if isinstance(items := request["input"], list):
                self.record_built_in(items)
                self._history.speaker = speaker
                self._history.keep(items)
            request["tools"] = [tool for tool in request["tools"] if self._session.offers(tool.name)]
            if seen:
                yield None
                return
            schema, settings = request["output_schema"], request["model_settings"]
            sent = [
                *(
                    request["system_instructions"],
                    items,
                    schema and not schema.is_plain_text() and schema.json_schema(),
                ),
                [
                    [getattr(t, part, "") for part in ("name", "description", "params_json_schema")]
                    for t in request["tools"]
                ],
                [(each.tool_name, each.tool_description, each.input_json_schema) for each in request["handoffs"]],
            ]
            name = f"agents:{getattr(original, 'model', None) or type(original).__name__}"
            async with self._purse.direct(name, plain(sent), settings.max_tokens) as ticket:
                request["model_settings"] = replace(settings, max_tokens=ticket.hold.output_tokens)
                yield ticket

        async def get_response(*args: Any, **named: Any) -> Any:
            async with held(request := dict(zip(_ARGUMENTS, args, strict=False)) | named) as ticket:
                response = await original.get_response(**request)
                if ticket:
                    ticket.usage = _usage(response.usage)
            return response

        async def stream_response(*args: Any, **named: Any) -> AsyncIterator[Any]:
            last = []
            async with held(request := dict(zip(_ARGUMENTS, args, strict=False)) | named) as ticket:
                async for event in original.stream_response(**request):
                    if ticket and event.type == "response.completed":
                        ticket.usage = _usage(event.response.usage)
                        last.append(event)  # Settled first, as the runner acts on this one.
                    else:
                        yield event
            for event in last:
                yield event

        model.get_response, model.stream_response = get_response, stream_response
        return model  # type: ignore[no-any-return]


_ARGUMENTS = ("system_instructions", "input", "model_settings", "tools", "output_schema", "handoffs", "tracing")


def _usage(used: Any) -> Usage | None:
    if not used or not used.input_tokens:
        return None
    reasoning, cached = used.output_tokens_details.reasoning_tokens, used.input_tokens_details.cached_tokens
    return Usage(used.input_tokens, used.output_tokens, reasoning or 0, cached or 0)
