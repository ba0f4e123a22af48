"""A LangChain agent or a LangGraph graph as a goal's worker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, cast
from uuid import UUID

from pydantic_core import to_jsonable_python

from goalagent.agent.delegation import delegate_tool
from goalagent.agent.session import Session, current_session
from goalagent.base.calls import in_thread
from goalagent.base.errors import InvalidValueError, MissingExtraError, ToolError
from goalagent.base.schemas import to_text
from goalagent.base.usage import Usage
from goalagent.base.values import MAX_AMOUNT, Json, json_copy
from goalagent.integrations.hearsay import run_tool
from goalagent.integrations.plain_loop import plain
from goalagent.integrations.purse import Purse, current_purse
from goalagent.integrations.wire import is_on_the_wire
from goalagent.integrations.worker import FrameworkWorker, History, no_approvals
from goalagent.models.model import Price
from goalagent.models.openai_common import flag_error
from goalagent.orchestration.spawner import DELEGATE

try:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.messages import HumanMessage, RemoveMessage, ToolMessage, messages_from_dict, messages_to_dict
    from langchain_core.runnables.config import merge_configs
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_function, convert_to_openai_tool
    from langgraph.graph.message import REMOVE_ALL_MESSAGES
    from langgraph.prebuilt import ToolNode
    from langgraph.pregel import Pregel
    from langgraph.types import Command
except ImportError as error:
    raise MissingExtraError("a LangChain worker", "langchain") from error

_CAP_FIELDS = ("max_output_tokens", "max_tokens")
_attempt: ContextVar[tuple[Session, Purse, History] | None] = ContextVar("goalagent_langchain", default=None)


def _in_force() -> tuple[Session, Purse, History] | None:
    attempt = _attempt.get()
    return attempt if attempt and attempt[0] is current_session.get() else None


def _outside_a_goal(**_: Json) -> str:
    return f"Error: {DELEGATE} works only in a goal, and through GoalMiddleware or goal_tool_node."


_SPEC = delegate_tool().spec
delegate_subgoal: BaseTool = StructuredTool(
    name=_SPEC.name, description=_SPEC.description, args_schema=_SPEC.parameters, func=_outside_a_goal
)
"""For `model.bind_tools`, in a graph that you build yourself."""
_DEFINITION = convert_to_openai_function(delegate_subgoal)  # Or LangChain would convert it at each call.


class GoalMiddleware(AgentMiddleware[Any, Any, Any]):
    """Give this to `create_agent`, as its last middleware. Outside a goal it changes nothing."""

    tools = (delegate_subgoal,)

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        if (attempt := _in_force()) is None:
            return await handler(_without_delegation(request))
        session, purse, history = attempt
        if not session.in_tool:
            history.keep(request.state["messages"])
        tools = [tool for tool in request.tools if (name := _name_of(tool)) != DELEGATE and session.offers(name)]
        if spec := session.delegate_spec:
            tools.append(json_copy(_DEFINITION) | {"description": spec.description})
        request, model = request.override(tools=tools), request.model
        if is_on_the_wire(model):
            return await handler(request)
        name = getattr(model, "model_name", None) or getattr(model, "model", None) or type(model).__name__
        # Providers' classes name the cap differently, and take it per call under the same name.
        field = next((each for each in _CAP_FIELDS if each in type(model).model_fields), "max_tokens")
        cap = request.model_settings.get(field) or getattr(model, field, None)
        sent = [request.system_message, _as_json(request.messages), [convert_to_openai_tool(tool) for tool in tools]]
        schema = getattr(request.response_format, "schema", None)
        sent.append(schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema)  # type: ignore[union-attr]
        async with purse.direct(f"langchain:{name}", plain(sent), cap if cap and cap > 0 else None) as ticket:
            settings = {**request.model_settings, field: ticket.hold.output_tokens}
            response = await handler(request.override(model_settings=settings))
            ticket.usage = _usage(getattr(response.result[0], "usage_metadata", None))
        return response

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        if (attempt := _in_force()) is None:
            return await handler(request)
        session, _, history = attempt
        call = request.tool_call
        messages = request.state.get("messages") if isinstance(request.state, dict) else None
        if messages and not session.in_tool:  # A graph that was built by hand has no other hook.
            asking = (at for at in reversed(range(len(messages))) if getattr(messages[at], "tool_calls", None))
            history.keep(messages[: next(asking, None)])
        try:
            if call["name"] != DELEGATE:
                return await run_tool(session, call["name"], call["args"], partial(handler, request), _read)
            text, failed = await session.delegate(call["args"])
        except ToolError as refusal:
            text, failed = str(refusal), True
        status = "error" if failed else "success"
        return ToolMessage(flag_error(text, failed), name=call["name"], tool_call_id=call["id"], status=status)

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        if (attempt := _in_force()) is None:
            return handler(_without_delegation(request))
        return attempt[1].wait(self.awrap_model_call(request, partial(in_thread, handler)))

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        if (attempt := _in_force()) is None:
            return handler(request)
        return attempt[1].wait(self.awrap_tool_call(request, partial(in_thread, handler)))


class _Unmetered(BaseCallbackHandler):
    """Stops the goal once a model has been paid for behind both the wire and the middleware."""

    run_inline = True

    def __init__(self, session: Session, purse: Purse) -> None:
        self._session, self._purse = session, purse
        self._calls_before: dict[UUID, int] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **_: Any) -> None:
        if current_purse.get() is self._purse:
            self._calls_before[run_id] = self._purse.calls

    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        if self._calls_before.pop(run_id, None) != self._purse.calls:
            return
        used = getattr(response.generations[0][0].message, "usage_metadata", None)
        if _usage(used) and cast(Any, used).get("total_cost") != 0:  # A reply from LangChain's cache is free.
            self._session.stop(
                InvalidValueError(
                    "the graph called a model that the budget cannot hold for: one that speaks neither OpenAI's nor "
                    "Anthropic's API must be the model of create_agent(..., middleware=[GoalMiddleware()])"
                )
            )


def goal_tool_node(tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
    """A `ToolNode` for a graph that you build yourself. It also answers `delegate_subgoal`."""
    hooks, own = GoalMiddleware(), [tool for tool in tools if tool is not delegate_subgoal]
    return ToolNode(
        [*own, delegate_subgoal], wrap_tool_call=hooks.wrap_tool_call, awrap_tool_call=hooks.awrap_tool_call, **options
    )


def _name_of(tool: BaseTool | dict[str, Any]) -> str:
    if isinstance(tool, BaseTool):
        return tool.name
    return str(tool.get("function", tool).get("name") or tool.get("type"))


def _without_delegation(request: Any) -> Any:
    return request.override(tools=[tool for tool in request.tools if _name_of(tool) != DELEGATE])


def _as_json(messages: list[Any]) -> list[Json]:
    """A tool's artifact may be any object."""
    return list(to_jsonable_python(messages_to_dict(messages), bytes_mode="base64", fallback=str))


def _read(result: Any) -> tuple[str, bool]:
    if isinstance(result, ToolMessage):
        return result.text or to_text(result.content), result.status == "error"
    if isinstance(result, Command):
        update = result.update
        result = update.get("messages", ()) if isinstance(update, dict) else update
    read = [_read(each) for each in result or () if isinstance(each, ToolMessage | Command)]
    return "\n".join(text for text, _ in read), any(failed for _, failed in read)


def _usage(used: Any) -> Usage | None:
    if not used or not used.get("input_tokens"):
        return None
    cache, output = used.get("input_token_details") or {}, used.get("output_token_details") or {}
    details = output.get("reasoning"), cache.get("cache_read"), cache.get("cache_creation")
    return Usage(used["input_tokens"], used["output_tokens"], *(count or 0 for count in details))


def _tool_nodes(graph: Pregel[Any, Any, Any, Any]) -> Iterator[ToolNode]:
    for each in (graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))):
        yield from (node.bound for node in getattr(each, "nodes", {}).values() if isinstance(node.bound, ToolNode))


class LangChainWorker(FrameworkWorker):
    """`graph` has a `messages` state, and comes from `create_agent(..., middleware=[GoalMiddleware()])` or runs its
    tools in a `goal_tool_node`.

    `state` is its other input. `options`, such as `config` and `context`, go to each `ainvoke` or, with `sync`, to
    `invoke`, for a graph whose middleware or checkpointer has no async form.
    """

    framework = "LangChain"

    def __init__(
        self,
        graph: Pregel[Any, Any, Any, Any],
        *,
        state: Mapping[str, Any] | None = None,
        sync: bool = False,
        prices: Mapping[str, Price] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(graph, Pregel):
            raise InvalidValueError(f"LangChainWorker takes an agent or a compiled graph, not {graph!r:.80}")
        nodes = list(_tool_nodes(graph))
        if not nodes or not all(DELEGATE in node.tools_by_name and node._awrap_tool_call for node in nodes):
            raise InvalidValueError(
                "this graph's tool calls would not be recorded: build it with create_agent(..., "
                "middleware=[GoalMiddleware()]), or use goal_tool_node(tools) for each ToolNode"
            )
        self._graph, self._state, self._sync, self._options = graph, dict(state or {}), sync, options
        super().__init__([name for node in nodes for name in node.tools_by_name], prices)

    def dump(self, messages: list[Any]) -> list[Json]:
        return _as_json(messages)

    def load(self, stored: list[Json]) -> list[Any]:
        return list(messages_from_dict(plain(stored)))

    async def converse(self, session: Session, purse: Purse, history: History) -> tuple[str, Sequence[Any]]:
        messages = history.messages + [HumanMessage(history.opening)] * bool(history.opening)
        config = merge_configs(self._options.get("config"), {"callbacks": [_Unmetered(session, purse)]})
        config.setdefault("recursion_limit", MAX_AMOUNT)
        if self._graph.checkpointer:  # Its thread keeps the rest of the state. The conversation is the goal's.
            config["configurable"] = {**config.get("configurable", {}), "thread_id": session.goal_id}
            messages.insert(0, RemoveMessage(REMOVE_ALL_MESSAGES))
        given, options = self._state | {"messages": messages}, self._options | {"config": config}
        invoke: Any = partial(in_thread, self._graph.invoke) if self._sync else self._graph.ainvoke
        token = _attempt.set((session, purse, history))
        try:
            state = await invoke(given, **options)
        finally:
            _attempt.reset(token)
        if state.get("__interrupt__"):
            raise no_approvals(self.framework)
        structured = state.get("structured_response")
        return str(state["messages"][-1].text) if structured is None else to_text(structured), state["messages"]
