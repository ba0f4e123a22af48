"""A model that says what it is told to, for tests."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from goalagent.base.errors import InvalidValueError
from goalagent.base.usage import Usage
from goalagent.base.values import Json, encode
from goalagent.models.messages import AssistantMessage, Reply, Request, Stop, ToolCall, byte_size
from goalagent.models.model import Fault, ModelError, Price, Profile

Scripted: TypeAlias = str | dict[str, Json] | ToolCall | list[ToolCall] | Reply | Exception

_BYTES_PER_TOKEN = 4


class ScriptedModel:
    """Replies from a list, or from a function (sync or async) of the `Request`.

    A string is an answer, a dict is an answer in JSON, and a `ToolCall` or a list of them is a tool turn. A `Reply` is
    returned as it is, and an exception is raised. Usage is one token for four bytes, and never more output than the
    request's cap. A list keeps its `requests`, for assertions.
    """

    def __init__(
        self,
        replies: Iterable[Scripted] | Callable[[Request], Any],
        *,
        name: str = "scripted",
        price: Price | None = None,
        context_window: int = 1_000_000,
    ) -> None:
        self.name = name
        self.profile = Profile(context_window, price, framing_tokens=0)
        self.requests: list[Request] = []
        self._reply_to = replies if callable(replies) else self._next
        self._script = iter(() if callable(replies) else [replies] if isinstance(replies, str) else replies)

    def _next(self, request: Request) -> Scripted:
        self.requests.append(request)
        try:
            return next(self._script)
        except StopIteration:
            raise ModelError(f"the script of {self.name} has no reply for call {len(self.requests)}") from None

    async def generate(self, request: Request) -> Reply:
        scripted = self._reply_to(request)
        if inspect.isawaitable(scripted):
            scripted = await scripted
        if isinstance(scripted, ConnectionError):
            raise ModelError(f"{self.name}: {scripted}", Fault.TRANSIENT) from scripted
        if isinstance(scripted, Exception):
            raise scripted
        reply = scripted if isinstance(scripted, Reply) else self._compose(scripted, request)
        if reply.usage and reply.usage.cost is None and self.profile.price:
            reply = replace(reply, usage=replace(reply.usage, cost=self.profile.price.cost(reply.usage)))
        if request.on_text and reply.message.text:
            request.on_text(reply.message.text)
        return reply

    def _compose(self, scripted: object, request: Request) -> Reply:
        if isinstance(scripted, str | dict):
            message = AssistantMessage(scripted if isinstance(scripted, str) else encode(scripted))
        else:
            calls: list[Any] = [*scripted] if isinstance(scripted, list | tuple) else [scripted]
            if not all(isinstance(call, ToolCall) for call in calls):
                raise InvalidValueError(f"a scripted reply is text, a ToolCall or a list of them, not {scripted!r}")
            turn = len(request.messages)
            message = AssistantMessage(
                calls=tuple(ToolCall(c.name, c.arguments, c.id or f"call_{turn}_{n}") for n, c in enumerate(calls))
            )
        input_tokens, output_tokens = _input_size(request) // _BYTES_PER_TOKEN, byte_size(message) // _BYTES_PER_TOKEN
        usage = Usage(input_tokens, min(output_tokens, request.max_tokens))
        return Reply(message, Stop.TOOL_CALLS if message.calls else Stop.END, usage)


def _input_size(request: Request) -> int:
    memo = {} if request.memo is None else request.memo
    counted, size = memo.get(ScriptedModel) or (0, byte_size((request.system, request.tools, request.schema)))
    size += sum(map(byte_size, request.messages[counted:]))
    memo[ScriptedModel] = len(request.messages), size
    return int(size)
