"""A pydantic-ai agent as a goal's worker."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from goalagent.agent.delegation import delegate_tool
from goalagent.agent.session import Session
from goalagent.base.errors import InvalidValueError, MissingExtraError, ToolError
from goalagent.base.schemas import to_text
from goalagent.base.usage import Usage
from goalagent.base.values import Json, encode
from goalagent.integrations.hearsay import run_tool
from goalagent.integrations.purse import Purse, Ticket
from goalagent.integrations.wire import is_on_the_wire
from goalagent.integrations.worker import FrameworkWorker, History, no_approvals, without
from goalagent.models.model import Price
from goalagent.orchestration.spawner import DELEGATE

try:
    import pydantic_ai
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.messages import ModelMessagesTypeAdapter
    from pydantic_ai.models import Model, ModelRequestContext
    from pydantic_ai.models.wrapper import WrapperModel
except ImportError as error:
    raise MissingExtraError("a pydantic-ai worker", "pydantic-ai") from error


class PydanticAIWorker(FrameworkWorker):
    """`options`, such as `deps`, go to each `agent.run`. The agent itself is left as it is."""

    framework = "pydantic-ai"

    def __init__(
        self, agent: AbstractAgent[Any, Any], *, prices: Mapping[str, Price] | None = None, **options: Any
    ) -> None:
        if not isinstance(agent, AbstractAgent):
            raise InvalidValueError(f"PydanticAIWorker takes a pydantic_ai.Agent, not {agent!r:.80}")
        self._agent = agent
        self._options: dict[str, Any] = {"usage_limits": pydantic_ai.UsageLimits(request_limit=None)} | without(
            options, "user_prompt", "message_history", "conversation"
        )
        toolsets = [*agent.toolsets, *(options.get("toolsets") or ())]
        listed = [each.tools for each in toolsets if isinstance(each, pydantic_ai.FunctionToolset)]
        super().__init__([name for tools in listed for name in tools], prices)

    def dump(self, messages: list[Any]) -> list[Json]:
        return _as_json(messages)

    def load(self, stored: list[Json]) -> list[Any]:
        return list(ModelMessagesTypeAdapter.validate_json(encode(stored)))

    async def converse(self, session: Session, purse: Purse, history: History) -> tuple[str, Sequence[Any]]:
        capabilities = [*(self._options.get("capabilities") or ()), _Goal(session, purse, history)]
        options: dict[str, Any] = self._options | {"capabilities": capabilities}
        result = await self._agent.run(history.opening or None, message_history=list(history.messages), **options)
        if isinstance(result.output, pydantic_ai.DeferredToolRequests):
            raise no_approvals(self.framework)
        return to_text(result.output), result.all_messages()


class _Goal(AbstractCapability[Any]):
    def __init__(self, session: Session, purse: Purse, history: History) -> None:
        self._session, self._purse, self._history = session, purse, history

    def get_toolset(self) -> pydantic_ai.FunctionToolset[Any]:
        async def delegate(**arguments: Json) -> str:
            text, failed = await self._session.delegate(arguments)
            if failed:
                raise pydantic_ai.ToolFailed(text)
            return text

        # It is there even where it is not offered, since a call to an unknown tool uses up the agent's retries.
        spec = self._session.delegate_spec or delegate_tool().spec
        tool = pydantic_ai.Tool.from_schema(delegate, spec.name, spec.description, spec.parameters, strict=False)
        return pydantic_ai.FunctionToolset([tool])

    async def prepare_model_request(self, ctx: Any, request_context: ModelRequestContext) -> ModelRequestContext:
        self._history.keep(ctx.messages)
        given, offers = request_context.model_request_parameters, self._session.offers
        offered = replace(
            given,
            function_tools=[tool for tool in given.function_tools if offers(tool.name)],
            native_tools=[tool for tool in given.native_tools if offers(tool.kind)],
        )
        return replace(request_context, model_request_parameters=offered)

    def get_wrapper_model(self, model: Model) -> Model | None:
        return None if _is_on_the_wire(model) else _Metered(model, self._purse)

    async def wrap_tool_execute(self, ctx: Any, *, call: Any, tool_def: Any, args: Any, handler: Any) -> Any:
        if call.tool_name == DELEGATE:
            return await handler(args)
        try:
            return await run_tool(self._session, call.tool_name, call.args or {}, lambda: handler(args), _read)
        except ToolError as refusal:
            raise pydantic_ai.ToolFailed(str(refusal)) from None


def _as_json(messages: list[Any]) -> list[Json]:
    """A result's metadata may be any object."""
    return list(ModelMessagesTypeAdapter.dump_python(messages, mode="json", fallback=str))


def _read(result: Any) -> tuple[str, bool]:
    value = result.return_value if isinstance(result, pydantic_ai.ToolReturn) else result
    return pydantic_ai.ToolReturnPart("", value).model_response_str(), False


def _is_on_the_wire(model: Model) -> bool:
    inner = [model.wrapped] if isinstance(model, WrapperModel) else getattr(model, "models", None)
    return all(map(_is_on_the_wire, inner)) if inner else is_on_the_wire(model)


class _Metered(WrapperModel):
    def __init__(self, wrapped: Model, purse: Purse) -> None:
        super().__init__(wrapped)
        self._purse = purse

    @asynccontextmanager
    async def _held(self, messages: list[Any], settings: Any, parameters: Any) -> AsyncIterator[tuple[Ticket, Any]]:
        request = _as_json(messages), to_text(parameters)
        cap = {**(self.settings or {}), **(settings or {})}.get("max_tokens")
        async with self._purse.direct(f"{self.system}:{self.model_name}", request, cap) as ticket:
            yield ticket, {**(settings or {}), "max_tokens": ticket.hold.output_tokens}

    async def request(self, messages: list[Any], model_settings: Any, model_request_parameters: Any) -> Any:
        async with self._held(messages, model_settings, model_request_parameters) as (ticket, settings):
            response = await self.wrapped.request(messages, settings, model_request_parameters)
            ticket.usage = _usage(response.usage)
        return response

    @asynccontextmanager
    async def request_stream(
        self, messages: list[Any], model_settings: Any, model_request_parameters: Any, run_context: Any = None
    ) -> AsyncIterator[Any]:
        async with self._held(messages, model_settings, model_request_parameters) as (ticket, settings):
            async with self.wrapped.request_stream(messages, settings, model_request_parameters, run_context) as stream:
                yield stream
            response = stream.get()
            ticket.usage = _usage(response.usage) if response.state == "complete" else None


def _usage(used: Any) -> Usage | None:
    usage = Usage(used.input_tokens, used.output_tokens, 0, used.cache_read_tokens, used.cache_write_tokens)
    return usage if usage.input_tokens else None
