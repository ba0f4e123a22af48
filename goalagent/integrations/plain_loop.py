"""Your own loop over the openai or anthropic SDK as a goal's worker."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from uuid import uuid4

from pydantic_core import to_jsonable_python

from goalagent.agent.session import Session, WorkStopped
from goalagent.agent.tool import Tool, ToolContext
from goalagent.base.calls import call
from goalagent.base.errors import InvalidValueError, ToolError, describe
from goalagent.base.prompts import prompt
from goalagent.base.schemas import to_text
from goalagent.base.values import Json, json_copy
from goalagent.goal.evidence import USER_MESSAGE, Observation
from goalagent.goal.transcripts import evidence_from_messages
from goalagent.integrations.hearsay import run_tool
from goalagent.integrations.purse import Purse
from goalagent.integrations.worker import FrameworkWorker, History
from goalagent.models.model import Price
from goalagent.models.openai_common import flag_error, function
from goalagent.models.replies import parse_arguments
from goalagent.models.tool_schemas import acceptable
from goalagent.orchestration.spawner import DELEGATE


def plain(value: Any) -> Json:
    """An SDK's objects as the JSON that it would send for them."""

    def dump(each: Any) -> Json:
        if each is None or isinstance(each, str | int | float):
            return each
        if hasattr(each, "model_dump"):
            hidden = getattr(each, "__api_exclude__", None)
            return each.model_dump(mode="json", exclude_unset=True, by_alias=True, exclude=hidden, warnings=False)
        if isinstance(each, Mapping):
            return {key: dump(part) for key, part in each.items()}
        return [dump(part) for part in each] if isinstance(each, list | tuple) else each

    return to_jsonable_python(dump(value), fallback=str)


class LoopTools:
    """The tools that a goal may call, `delegate_subgoal` among them, and the handler for calls to them."""

    def __init__(self, session: Session, purse: Purse, tools: Mapping[str, Tool]) -> None:
        self._session, self._purse, self._tools = session, purse, tools
        own = (tool.spec for tool in tools.values() if session.offers(tool.name))
        self._specs = [acceptable(spec) for spec in (*own, session.delegate_spec) if spec]
        self.handled: Counter[str] = Counter()
        self.context = session.context

    @property
    def chat(self) -> list[Any]:
        """The definitions for `chat.completions.create(tools=...)`."""
        return [{"type": "function", "function": function(spec)} for spec in self._specs]

    @property
    def responses(self) -> list[Any]:
        """The definitions for `responses.create(tools=...)`."""
        return [{"type": "function", **function(spec), "strict": False} for spec in self._specs]

    @property
    def anthropic(self) -> list[Any]:
        """The definitions for `messages.create(tools=...)`."""
        return [{"name": s.name, "description": s.description, "input_schema": s.parameters} for s in self._specs]

    def run(self, calls: Iterable[Any] | None) -> list[Any]:
        """Answer the calls in `message.tool_calls`, `response.output` or `response.content`.

        Returns the messages to add to the conversation, and none if there was no call. A tool that raises or is
        refused gives a failed result.
        """
        return self._purse.wait(self._run(calls))

    async def arun(self, calls: Iterable[Any] | None) -> list[Any]:
        return await self._purse.on_loop(self._run(calls))

    async def _run(self, given: Iterable[Any] | None) -> list[Any]:
        items = plain(given or [])
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise InvalidValueError("tools.run takes a list: message.tool_calls, response.output or response.content")
        calls = [item for item in items if "function" in item or item.get("type") in ("function_call", "tool_use")]
        named = [_name_and_arguments(each) for each in calls]
        if calls:
            _require_metered(self._purse)
        self.handled.update(name for name, _ in named)
        # Tools run in the order given, as in the loop that this stands in for. Then sub-goals run side by side.
        results = {index: await self._one(*each) for index, each in enumerate(named) if each[0] != DELEGATE}
        children = {index: self._session.delegate(each[1]) for index, each in enumerate(named) if each[0] == DELEGATE}
        ended = await asyncio.gather(*children.values(), return_exceptions=True) if children else ()
        for index, result in zip(children, ended, strict=True):
            if isinstance(result, BaseException):
                raise result
            results[index] = result
        answers = [_answer(each, *results[index]) for index, each in enumerate(calls)]
        return [{"role": "user", "content": answers}] if calls and calls[0].get("type") == "tool_use" else answers

    async def _one(self, name: str, arguments: Json) -> tuple[str, bool]:
        session = self._session
        if (tool := self._tools.get(name)) is None:
            text = prompt("unknown_tool", name=name[:80], tools=", ".join(spec.name for spec in self._specs) or "none")
            session.record(name, arguments, text, is_error=True)
            return text, True

        async def run() -> str:
            context = ToolContext(session.goal_id, uuid4().hex, json_copy(self.context))
            return await tool.run(tool.parse(arguments), context)

        try:
            return await run_tool(session, name, arguments, run, lambda text: (text, False)), False
        except WorkStopped:
            raise
        except Exception as error:
            return str(error) if isinstance(error, ToolError) else describe(error), True


def _require_metered(purse: Purse) -> None:
    """Without a hold there is no ceiling, and nothing counts the turns."""
    if not purse.calls:
        raise purse.stop(
            "the loop got a reply with no model call that the budget could hold for: call Chat Completions, Responses "
            "or Messages through httpx, as the openai and anthropic SDKs do, and not from another process or from "
            "a thread that was running before the goal"
        )


def _name_and_arguments(item: Json) -> tuple[str, Json]:
    inner = item.get("function") or item
    arguments = inner.get("arguments", inner.get("input")) or {}
    return inner["name"], parse_arguments(arguments) if isinstance(arguments, str) else arguments


def _answer(item: Json, text: str, failed: bool) -> Json:
    if item.get("type") == "tool_use":
        return {"type": "tool_result", "tool_use_id": item["id"], "content": text, "is_error": failed}
    if item.get("type") == "function_call":
        return {"type": "function_call_output", "call_id": item["call_id"], "output": flag_error(text, failed)}
    return {"role": "tool", "tool_call_id": item["id"], "content": flag_error(text, failed)}


class LoopWorker(FrameworkWorker):
    """`loop(messages, tools)`, sync or async, calls the model until it answers, and returns the answer.

    It adds each reply and result to `messages` in place. `tools` is a `LoopTools`, made of the functions or `Tool`s
    given here. Calls that the loop answers itself are read from `messages` as evidence, but are outside the grants.
    """

    framework = "a plain loop"

    def __init__(
        self,
        loop: Callable[[list[Any], LoopTools], Any],
        tools: Iterable[Tool | Callable[..., Any]] = (),
        *,
        prices: Mapping[str, Price] | None = None,
    ) -> None:
        if not callable(loop):
            raise InvalidValueError(f"a loop is a function of (messages, tools), not {loop!r:.80}")
        self._loop = loop
        self._tools: dict[str, Tool] = {}
        for tool in (each if isinstance(each, Tool) else Tool(each) for each in tools):
            if tool.name == DELEGATE or self._tools.setdefault(tool.name, tool) is not tool:
                raise InvalidValueError(f"two tools are called {tool.name}; give one another name=")
            if tool.approval:
                raise InvalidValueError(f"{tool.name} needs approval, for which a plain loop cannot wait")
        super().__init__(self._tools, prices)

    def dump(self, messages: list[Any]) -> list[Json]:
        return list(plain(messages))

    def load(self, stored: list[Json]) -> list[Any]:
        return list(plain(stored))

    async def converse(self, session: Session, purse: Purse, history: History) -> tuple[str, Sequence[Any]]:
        tools = LoopTools(session, purse, self._tools)
        messages = history.messages + [{"role": "user", "content": history.opening}] * bool(history.opening)
        opening, read = list(messages), list(history.messages)

        def catch_up(keep: bool = True) -> None:
            nonlocal read
            if session.in_tool:
                return
            observed = observations(plain(_added(read, messages)))
            # A tool that the loop runs itself may call a model while its own call has no result yet.
            if not any(each["is_error"] and not each["result"] for each in observed):
                record_unhandled(session, observed, tools.handled)
                read = list(messages)
                if keep:
                    history.keep(messages)

        purse.before_call = catch_up
        try:
            answer = await call(self._loop, messages, tools)
        finally:
            purse.before_call = None
        if messages == opening:
            raise InvalidValueError("the loop must add each reply and result to the `messages` that it is given")
        _require_metered(purse)
        catch_up(keep=False)
        return "" if answer is None else to_text(answer), messages


def _added(read: list[Any], messages: list[Any]) -> list[Any]:
    """What follows the last message read, which has moved if the loop trims or prefixes its conversation."""
    ends = (place for place in range(len(messages), 0, -1) if messages[place - 1] is read[-1])
    return messages[next(ends, len(read)) :] if read else messages


def observations(messages: Iterable[Json]) -> list[Observation]:
    return evidence_from_messages(messages)["observations"]


def record_unhandled(session: Session, observed: Iterable[Observation], handled: Counter[str]) -> None:
    """Record the calls beyond those in `handled`, which is then emptied."""
    for each in observed:
        handled[each["tool"]] -= 1
        if handled[each["tool"]] < 0 and each["tool"] != USER_MESSAGE:
            session.record(each["tool"], each["arguments"], each["result"], is_error=each["is_error"])
    handled.clear()
