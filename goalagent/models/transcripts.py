"""A conversation as the bytes of a request, written once and extended turn by turn."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from hashlib import sha256

import msgspec

from goalagent.base.values import Json
from goalagent.models.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from goalagent.models.replies import valid_text

NOTHING = "(empty)"
"""Stands in for blank text, which providers reject."""

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


class Transcript(ABC):
    """The JSON list of an API's messages, left open so that the next request only appends to it."""

    def __init__(self, adapter: str, id_pattern: str) -> None:
        self.written = bytearray()
        self.closing = b""
        """What closes the last entry, which later messages may still extend."""
        self.replays_from = 0
        """The turns before this position go without their reasoning."""
        self._adapter = adapter
        self._id_pattern = re.compile(id_pattern)
        self._count = 0
        self._last: Message | None = None
        self._used_ids: set[str] = set()
        self._turn_ids: dict[str, str] = {}

    @abstractmethod
    def _user(self, text: str) -> None: ...

    @abstractmethod
    def _assistant(self, parts: list[tuple[str | ToolCall | None, dict[str, Json]]]) -> None:
        """Write a turn from its parts: text, a call, or `None` for an opaque part, each with its extras."""

    @abstractmethod
    def _result(self, call_id: str, content: str, is_error: bool) -> None: ...

    def leads_to(self, messages: Sequence[Message]) -> bool:
        return not self._count or (len(messages) >= self._count and messages[self._count - 1] == self._last)

    def extend(self, messages: Sequence[Message]) -> None:
        """Write those of `messages` that are not written yet."""
        for message in messages[self._count :]:
            if isinstance(message, UserMessage):
                self._user(_or_nothing(message.text))
            elif isinstance(message, ToolResult):
                call_id = self._turn_ids.get(message.call_id, message.call_id)
                self._result(call_id, _or_nothing(message.content), message.is_error)
            elif message.calls or message.text.strip():
                self._turn_ids = {}
                self._assistant(list(self._parts(message)))
            else:
                self._assistant([(NOTHING, {})])
            self._count, self._last = self._count + 1, message

    def _append(self, entry: Json, left_open: bytes = b"") -> None:
        """Close the last entry and add one, short of its ending `left_open`."""
        self.written += self.closing + (b"," if self.written else b"")
        self.written += msgspec.json.encode(entry).removesuffix(left_open)
        self.closing = left_open

    def _parts(self, message: AssistantMessage) -> Iterator[tuple[str | ToolCall | None, dict[str, Json]]]:
        text, calls = valid_text(message.text), [self._acceptable(call) for call in message.calls]
        replay = (message.replay if self._count >= self.replays_from else None) or {}
        layout = replay["parts"] if replay.get("adapter") == self._adapter else []
        kinds = [kind for kind, _, _ in layout]
        if not layout or kinds.count("call") != len(calls) or (text and "text" not in kinds):
            layout = [("text", len(text), {})] * bool(text) + [("call", 0, {})] * len(calls)
        texts_left = sum(kind == "text" for kind, _, _ in layout)
        for kind, length, extra in layout:
            if kind == "text":
                texts_left -= 1
                # The last part takes the rest, in case a secret was scrubbed from the text since.
                piece, text = (text[:length], text[length:]) if texts_left else (text, "")
                yield piece, extra
            else:
                yield calls.pop(0) if kind == "call" else None, extra

    def _acceptable(self, call: ToolCall) -> ToolCall:
        """A call as servers accept it in history, whichever model made it and however badly."""
        wire_id = call.id
        while wire_id in self._used_ids or not self._id_pattern.fullmatch(wire_id):
            wire_id = sha256(f"{self._count}:{wire_id!a}".encode()).hexdigest()[:9]
        self._used_ids.add(wire_id)
        self._turn_ids[call.id] = wire_id
        arguments = call.arguments if isinstance(call.arguments, dict) else {"invalid_json": valid_text(call.arguments)}
        return ToolCall(_NOT_IN_A_NAME.sub("_", call.name)[:64] or "unnamed", arguments, wire_id)


def _or_nothing(text: str) -> str:
    return valid_text(text) if text and not text.isspace() else NOTHING
