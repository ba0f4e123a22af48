"""A conversation, in terms that no provider owns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, TypeAlias

import msgspec

from goalagent.base.usage import Usage
from goalagent.base.values import Json


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's call to a tool. `arguments` is the raw text where that was not a JSON object."""

    name: str
    arguments: dict[str, Json] | str = field(default_factory=dict)
    id: str = ""


@dataclass(frozen=True, slots=True)
class UserMessage:
    """What the model is told: by the user, or by the runtime."""

    text: str


@dataclass(frozen=True, slots=True)
class AssistantMessage:
    """One model turn.

    `replay` is whatever the adapter named in it must send back unchanged, such as signed reasoning. The message is
    also valid without it, which is how it goes to another adapter, or after compaction.
    """

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    replay: dict[str, Json] | None = None


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The answer to one call. A turn's results follow it directly, in the order of its calls."""

    call_id: str
    name: str
    content: str
    is_error: bool = False


Message: TypeAlias = UserMessage | AssistantMessage | ToolResult


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as the model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Json]


@dataclass(frozen=True, slots=True)
class Request:
    """One model call.

    `schema` asks for a JSON reply of that shape. `conversation_id` marks a call that later ones will extend, so its
    prompt is worth caching. `memo` is a scratch dict that is the same for all requests whose system prompt and tools
    are equal and whose messages extend one another: a model may keep work on earlier messages in it. `on_text`
    receives the reply's text as it arrives.
    """

    messages: Sequence[Message]
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    max_tokens: int = 16_384
    schema: dict[str, Json] | None = None
    effort: Literal["low", "medium", "high"] | None = None
    conversation_id: str | None = None
    memo: dict[Any, Any] | None = field(default=None, compare=False, repr=False)
    on_text: Callable[[str], None] | None = field(default=None, compare=False, repr=False)


class Stop(StrEnum):
    """Why a reply ended. Only `tool_calls` comes with calls."""

    END = "end"
    TOOL_CALLS = "tool_calls"
    LENGTH = "length"
    REFUSAL = "refusal"


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model said. `usage` is `None` where the server reported none; `detail` explains a refusal."""

    message: AssistantMessage
    stop: Stop = Stop.END
    usage: Usage | None = None
    detail: str = ""


def byte_size(value: object) -> int:
    """The UTF-8 bytes of a message, or any part of a request, as JSON. No tokenizer makes more tokens of it."""
    return len(msgspec.json.encode(value))


def request_size(request: Request) -> int:
    return byte_size((request.system, request.tools, request.schema, list(request.messages)))
