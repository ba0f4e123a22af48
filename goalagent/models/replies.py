"""What reading a reply has in common across APIs: its parts, its ending and its usage."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import msgspec

from goalagent.base.errors import describe
from goalagent.base.usage import Usage
from goalagent.base.values import MAX_AMOUNT, Json
from goalagent.models.failures import reply_failure, safe_line
from goalagent.models.messages import AssistantMessage, Reply, Stop, ToolCall
from goalagent.models.model import Fault, ModelError, Price

T = TypeVar("T")

_DEEPEST_ARGUMENTS = 100  # Much deeper would parse here, and overflow the stack where it is stored or validated.


@dataclass(slots=True)
class Part:
    """A piece of a reply. `extra` is what must be sent back with it; an `opaque` part is nothing else."""

    kind: Literal["text", "call", "opaque"]
    pieces: list[str] = field(default_factory=list)
    name: str = ""
    id: str = ""
    extra: dict[str, Json] = field(default_factory=dict)

    def add(self, piece: Json) -> None:
        """Append text, or arguments that the server has already parsed."""
        if piece:
            self.pieces.append(piece if isinstance(piece, str) else json.dumps(piece, ensure_ascii=False))

    @property
    def text(self) -> str:
        return valid_text("".join(self.pieces))


class Reader(ABC):
    """Builds one `Reply` from a whole body or from a stream's events. Every method raises only `ModelError`."""

    def __init__(self, name: str, price: Price | None = None) -> None:
        self.name = name
        self.ended = False
        self._price = price
        self._parts: list[Part] = []
        self._usage: Usage | None = None
        self._detail = ""

    @abstractmethod
    def _whole(self, body: Json) -> None: ...

    @abstractmethod
    def _event(self, event: Json) -> str: ...

    @abstractmethod
    def _stop(self) -> Stop | str | None:
        """The ending: a `Stop`, the provider's word for one that gives no usable reply, or `None` if none came."""

    def read_whole(self, body: Json) -> str:
        """Take a reply that was not streamed, and return its text."""
        self._checked(self._whole, body)
        self.ended = True
        return self._text()

    def read_event(self, event: Json) -> str:
        """Take an event, and return the answer text in it."""
        return self._checked(lambda event: valid_text(self._event(event)), event)

    def reply(self) -> Reply:
        return self._checked(self._reply, self._stop())

    def failure(self, what: str, fault: Fault = Fault.TRANSIENT) -> ModelError:
        """The error for a call that the server took on and did not finish well."""
        return ModelError(f"{self.name} {what}", fault, billed=True, usage=self._usage)

    def reported(self, error: Json) -> ModelError:
        """The error for one that the server sent in place of a reply, or within it."""
        return reply_failure(self.name, error, self._usage, begun=bool(self._parts))

    def _checked(self, read: Callable[[Json], T], value: Json) -> T:
        try:
            return read(value)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise self.failure(f"sent a reply in an unexpected form ({safe_line(describe(error))})") from None

    def _count(self, *counts: Json) -> None:
        """Note the usage, given in the order of `Usage`. Counts that make no sense are unknown, never zero."""
        counts = (*counts[:2], *(count or 0 for count in counts[2:]))
        if all(type(count) is int and 0 <= count <= MAX_AMOUNT for count in counts) and counts[0]:
            usage = Usage(*counts)
            self._usage = replace(usage, cost=self._price.cost(usage)) if self._price else usage

    def _text(self) -> str:
        return "".join(part.text for part in self._parts if part.kind == "text")

    def _reply(self, stop: Stop | str | None) -> Reply:
        if stop is None:
            raise self.failure("ended its reply before it was complete")
        if not isinstance(stop, Stop):
            raise self.failure(f"stopped without a usable reply ({safe_line(stop)})")
        text = self._text()
        if stop is not Stop.END:
            return Reply(AssistantMessage(text), stop, self._usage, safe_line(self._detail))
        calls = self._calls()
        # Reasoning that led to nothing is not sent back: providers reject it on its own.
        replay = self._replay() if calls or text.strip() else None
        return Reply(AssistantMessage(text, calls, replay), Stop.TOOL_CALLS if calls else Stop.END, self._usage)

    def _calls(self) -> tuple[ToolCall, ...]:
        calls: dict[str, ToolCall] = {}
        for part in self._parts:
            if part.kind == "call":
                call_id = valid_text(str(part.id or "")).strip()
                while not call_id or call_id in calls:
                    call_id = os.urandom(5).hex()[:9]  # Nine letters and digits suit every server.
                calls[call_id] = ToolCall(valid_text(part.name or ""), parse_arguments(part.text), call_id)
        return tuple(calls.values())

    def _replay(self) -> dict[str, Json] | None:
        """The order of the parts and their extras. Text and calls stand in the message, and are not repeated."""
        if not any(part.extra for part in self._parts):
            return None
        parts = [[part.kind, len(part.text) if part.kind == "text" else 0, part.extra] for part in self._parts]
        storable = json.loads(valid_text(json.dumps(parts, ensure_ascii=False)), parse_constant=lambda _: None)
        return {"adapter": self.name, "parts": storable}


def valid_text(text: str) -> str:
    """Join surrogate pairs that arrived in halves, and replace halves that stayed alone."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parse_arguments(text: str) -> dict[str, Json] | str:
    """A call's arguments, or the text itself where it is not an object of finite, storable JSON."""
    try:
        arguments = msgspec.json.decode(text.strip() or "{}")
    except (msgspec.DecodeError, RecursionError):
        return text
    if not isinstance(arguments, dict):
        return {} if arguments is None else text
    level: list[Json] = [arguments]
    for _ in range(_DEEPEST_ARGUMENTS):
        children = (child for value in level for child in (value.values() if isinstance(value, dict) else value))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return arguments
    return text
