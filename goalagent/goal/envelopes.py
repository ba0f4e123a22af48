"""Finding the conversations in any JSON value: in requests, responses and log lines, or saved as text."""

from dataclasses import dataclass, field

import msgspec

from goalagent.base.values import Json
from goalagent.goal.evidence import as_text
from goalagent.goal.transcripts import as_plain, evidence_from_messages, is_message

NOTHING = object()
"""What is left of a value that held only messages."""

# Where one conversation goes on, in the order in which it happened.
_PARTS = ("request", "params", "body", "messages", "input", "response", "choices", "output", "message", "payload")
_WRAPPERS = ({"message"}, {"payload"})
_SPEAKERS = {"input": "user", "response": "assistant", "output": "assistant"}
_PROMPTS = ("system", "instructions")
_SETTINGS = {
    *("id", "model", "usage", "stream", "stream_options", "store", "seed", "n", "previous_response_id"),
    *("tools", "functions", "tool_choice", "parallel_tool_calls", "response_format", "output_config"),
    *("temperature", "top_p", "top_k", "stop", "stop_sequences", "thinking", "reasoning", "reasoning_effort"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
}
_NOT_THE_CONVERSATION = ("isSidechain", "isCompactSummary", "isMeta")  # Text that a host put in the user's place.


@dataclass(slots=True)
class Contents:
    """A value's own conversation, any others that it holds, and the `rest`, which may be `NOTHING`."""

    messages: list[Json] = field(default_factory=list)
    others: list[list[Json]] = field(default_factory=list)
    rest: Json = NOTHING
    unknown_roles: list[str] = field(default_factory=list)


def unpack(value: Json) -> Contents:
    contents = Contents()
    contents.rest = _take(value, contents, holds_messages(value))
    return contents


def is_turn(value: Json) -> bool:
    """Whether a value is one message, bare or in a log's line."""
    if is_message(value):
        return True
    return isinstance(value, dict) and value.keys() & _PARTS in _WRAPPERS and any(map(is_message, value.values()))


def has_unknown_role(value: Json) -> bool:
    """Whether a value would be a message, but for its role."""
    shaped = isinstance(value, dict) and isinstance(value.get("role"), str) and "content" in value
    return shaped and not is_message(value) and not _foreign_reply(value)


def holds_messages(value: Json) -> bool:
    """Whether a value is a conversation, or a request or a response with one."""
    value = _opened(value)
    if isinstance(value, list | tuple):
        return any(map(is_turn, value))
    return isinstance(value, dict) and (
        is_message(value) or any(holds_messages(value[part]) for part in _PARTS if part in value)
    )


def _opened(value: Json) -> Json:
    """An SDK's object as a dict, and the JSON or JSON lines in a text that may hold messages."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and '"role"' in value:
        try:
            values = msgspec.json.Decoder().decode_lines(value)
        except (msgspec.DecodeError, UnicodeError):
            return value
        return values[0] if len(values) == 1 else values
    return as_plain(value)


def _take(value: Json, into: Contents, talking: bool) -> Json:
    """Move the messages out of `value`. With `talking`, it is part of an exchange with a model."""
    opened, before = _opened(value), len(into.messages) + len(into.others)
    if message := opened if is_message(opened) else _foreign_reply(opened):
        into.messages.append(message)
        return NOTHING
    if isinstance(opened, list | tuple):
        left: Json = _from_list(opened, into)
    elif isinstance(opened, dict):
        left = _from_dict(opened, into, talking)
    else:
        return value
    if len(into.messages) + len(into.others) > before or len(left) < len(opened):
        return left or NOTHING
    return value if isinstance(value, str) else opened


def _apart(value: Json, into: Contents) -> Json:
    """Conversations are not joined: one agent's prompt to another would pass for a later word from the user."""
    if isinstance(value, int | float | None) or (isinstance(value, str) and '"role"' not in value):
        return value
    inner = unpack(value)
    into.others += filter(None, (*inner.others, inner.messages))
    return inner.rest


def _from_list(items: list[Json] | tuple[Json, ...], into: Contents) -> list[Json]:
    is_conversation, left = any(map(is_turn, items)), []
    for item in map(as_plain, items):
        if is_conversation and has_unknown_role(item):
            into.unknown_roles.append(item["role"])
            item = {"role": "assistant", "content": item["content"]}  # They may be anybody's words, so a claim.
        if not is_turn(item):
            rest = _apart(item, into)
        elif any(item.get(flag) for flag in _NOT_THE_CONVERSATION):
            continue
        else:
            rest = _take(item, into, True)
        # Among messages, bare text and items of an unknown type may be anybody's words.
        if rest is not NOTHING and (not is_conversation or (isinstance(rest, dict) and "type" not in rest)):
            left.append(rest)
    return left


def _from_dict(value: dict[str, Json], into: Contents, talking: bool) -> dict[str, Json]:
    if not talking:
        return {key: rest for key, each in value.items() if (rest := _apart(each, into)) is not NOTHING}
    into.messages += ({"role": "system", "content": value[key]} for key in _PROMPTS if value.get(key))
    left = {}
    for part in _PARTS:
        each = value.get(part)
        if part == "choices" and holds_messages(each) and isinstance(each, list):
            _take(each[:1], into, True)
        elif part in _SPEAKERS and isinstance(each, str) and not holds_messages(each):
            said = evidence_from_messages(into.messages)
            if each.strip() not in (said.get("task", "").strip(), said["answer"].strip()):  # Often only a copy.
                into.messages.append({"role": _SPEAKERS[part], "content": each})
        elif each is not None:
            # A request may have only a prompt, and leave all the messages to its response.
            is_asked = isinstance(each, dict) and not each.keys().isdisjoint(("input", "body", "params"))
            left[part] = _take(each, into, is_asked or holds_messages(each))
    if value.get("object") in ("response", "chat.completion"):
        return {}
    for key, each in value.items():
        if key not in _SETTINGS and key not in _PARTS and key not in _PROMPTS:
            left[key] = _apart(each, into)
    return {key: rest for key, rest in left.items() if rest is not NOTHING}


def _foreign_reply(value: Json) -> Json:
    """A model's turn in a format that `transcripts` does not read. It is still only the model's word."""
    if not isinstance(value, dict) or value.get("role") not in ("assistant", "model"):
        return None
    body = next((value[key] for key in ("content", "text", "parts", "message") if key in value), None)
    parts = body if isinstance(body, list) else [body]
    texts = (as_text(part.get("text") if isinstance(part, dict) else part) for part in parts)
    return None if body is None else {"role": "assistant", "content": "\n".join(filter(None, texts))}
