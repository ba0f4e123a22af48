"""Turning chat messages into evidence, so that what an agent said stays apart from what its tools returned."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from goalagent.base.errors import InvalidValueError
from goalagent.base.values import Json
from goalagent.goal.evidence import USER_MESSAGE, Evidence, Observation, as_text

_ROLES = {
    "assistant": "assistant",
    "ai": "assistant",
    "user": "user",
    "human": "user",
    "tool": "tool",
    "function": "tool",
    "system": "system",
    "developer": "system",
}
_BODIES = ("content", "tool_calls", "function_call")
_TEXTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "image_url", "input_image", "input_audio", "document", "file", "input_file")
CALL_INPUTS = ("arguments", "input", "args", "action", "operation", "code", "queries")


def evidence_from_messages(messages: Iterable[Any]) -> Evidence:
    """Read OpenAI (Chat Completions or Responses) or Anthropic messages, as dicts or SDK objects.

    The first user message is the `task`, and later ones are observations whose `claim` is what the agent had just said.
    The agent's closing words are the `answer`. Its reasoning and its remarks between calls are dropped, as is any item
    of an unknown kind. A call with no result counts as failed. Raises `InvalidValueError` for anything but a sequence.
    """
    if isinstance(messages, str | bytes | dict) or not isinstance(messages, Iterable):
        raise InvalidValueError(f"messages must be a list, not {type(messages).__name__}")
    reader = _Reader()
    for message in map(as_plain, messages):
        if isinstance(message, dict):
            reader.read(message)
    return reader.finish()


def is_message(value: Any) -> bool:
    """Whether a value is one item of a conversation."""
    value = as_plain(value)
    if not isinstance(value, dict):
        return False
    if _role(value):
        return any(key in value for key in _BODIES)
    kind = as_text(value.get("type"))
    if kind.endswith(("_call", "_call_output")):
        return "call_id" in value or kind in ("mcp_call", "web_search_call", "code_interpreter_call")
    return kind == "reasoning" and "summary" in value


def as_plain(value: Any) -> Any:
    """An SDK's object as a dict, and anything else as it is."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _role(message: dict[str, Any]) -> str | None:
    role = message.get("role") or message.get("type")
    return _ROLES.get(role.lower()) if isinstance(role, str) else None


def _blocks(content: Any) -> list[dict[str, Any]]:
    parts = map(as_plain, content if isinstance(content, list | tuple) else [content])
    return [part if isinstance(part, dict) else {"type": "text", "text": part} for part in parts if part is not None]


def _result_text(content: Any) -> str:
    if not isinstance(content, list | tuple) or not all(isinstance(as_plain(part), dict) for part in content):
        return as_text(as_plain(content))
    return "\n".join(map(_block_text, _blocks(content))) if content else "[]"


def _block_text(block: dict[str, Any]) -> str:
    kind = block.get("type")
    if kind in _TEXTS and "text" in block:
        return as_text(block["text"])
    if kind in _MEDIA and any(key in block for key in ("source", "image_url", "file_id", "file_data", "data", kind)):
        return f"[{kind}]"
    return as_text({key: value for key, value in block.items() if key != "encrypted_content"})


class _Reader:
    def __init__(self) -> None:
        self._observations: list[Observation] = []
        # Some servers give every call the same id, or none, so an id stands for a queue.
        self._unanswered: defaultdict[str, deque[Observation]] = defaultdict(deque)
        self._instructions: list[str] = []
        self._task: list[str] = []
        self._words: list[str] = []
        self._answer = ""
        self._begun = False

    def read(self, message: dict[str, Any]) -> None:
        role, kind = _role(message), as_text(message.get("type"))
        if role == "tool":
            failed = message.get("is_error") or message.get("status") == "error"
            self._result(message.get("tool_call_id"), message.get("content"), failed, message.get("name"))
        elif role:
            self._turn(role, message)
        elif kind.endswith("_call_output"):
            self._result(message.get("call_id"), message.get("output"), message.get("status") == "failed")
        elif kind.endswith("_call"):
            identity = message.get("call_id") or message.get("id")
            self._call(identity, message, kind.removesuffix("_call"))
            if "call_id" not in message:  # The provider ran it, and the one item holds the result too.
                outcomes = (message.get(key) for key in ("error", "output", "outputs", "results", "status"))
                failed = message.get("error") or message.get("status") not in (None, "completed")
                self._result(identity, next(filter(None, outcomes), None), failed)

    def _turn(self, role: str, message: dict[str, Any]) -> None:
        said = []
        for block in _blocks(message.get("content")):
            kind = as_text(block.get("type"))
            if kind in _TEXTS or kind == "refusal":
                said.append(as_text(block.get("text") or block.get("refusal")))
            elif kind.endswith("tool_use") and not message.get("tool_calls"):
                said.clear()
                self._call(block.get("id"), block)
            elif kind.endswith("tool_result"):
                content = as_plain(block.get("content"))
                broke = isinstance(content, dict) and as_text(content.get("type")).endswith("_error")
                self._result(block.get("tool_use_id"), content, block.get("is_error") or broke)
        if text := "\n".join(said) or as_text(message.get("refusal")):
            self._say(role, text)
        for call in _blocks(message.get("tool_calls") or message.get("function_call")):
            inner = as_plain(call.get("function") or call.get("custom"))
            self._call(call.get("id"), inner if isinstance(inner, dict) else call)

    def _say(self, role: str, text: str) -> None:
        if role == "system":
            self._instructions.append(text)
        elif role == "assistant":
            self._begun = True
            self._words.append(text)
        elif not self._begun:
            self._task.append(text)
        else:
            observation = Observation(tool=USER_MESSAGE, arguments={}, result=text, is_error=False, read_only=True)
            if self._words:
                self._answer = observation["claim"] = "\n\n".join(self._words)
                self._words = []
            self._observations.append(observation)

    def _call(self, identity: Any, call: dict[str, Any], default_name: str = "tool") -> None:
        arguments: Json = next((call[key] for key in CALL_INPUTS if call.get(key) is not None), {})
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            arguments = {"input": arguments}
        name = as_text(call.get("name")) or default_name
        observation = Observation(tool=name, arguments=arguments, result="", is_error=True)
        self._observations.append(observation)
        self._unanswered[as_text(identity)].append(observation)
        self._begun, self._words, self._answer = True, [], ""

    def _result(self, identity: Any, content: Any, failed: Any, name: Any = None) -> None:
        waiting = self._unanswered[as_text(identity)]
        if not waiting:
            self._call(identity, {"name": name})
        observation = waiting.popleft()
        observation["result"], observation["is_error"] = _result_text(content), bool(failed)

    def finish(self) -> Evidence:
        evidence = Evidence(observations=self._observations, answer="\n\n".join(self._words) or self._answer)
        if self._task:
            evidence["task"] = "\n\n".join(self._task)
        if self._instructions:
            evidence["instructions"] = "\n\n".join(self._instructions)
        return evidence
