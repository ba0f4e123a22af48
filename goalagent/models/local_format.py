"""How a conversation is written for a local model, the grammar that its reply must follow, and reading that reply."""

import json
import uuid
from collections.abc import Callable, Sequence

from goalagent.base.prompts import prompt
from goalagent.base.text import scrub
from goalagent.base.values import Json, encode
from goalagent.models.messages import AssistantMessage, Message, Request, ToolCall, ToolResult, UserMessage
from goalagent.models.model import ModelError

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_MOST_CALLS = 8
_JSON_STYLE = {
    "whitespace_flexible": False,  # A small model can loop in free whitespace for ever.
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,  # Skip the keywords that a grammar cannot express.
}
_TOKENS_PER_CRITERION = 400
_CRITERION_FRAME = len('{"requirement": "", "about": "absence", "quote": "", "met": false}, ')
_VERDICT_FRAME = len('{"criteria": [], "reason": "", "outcome": "continue"}') + 1


def chat(request: Request) -> list[dict[str, str]]:
    """The request as plain turns that alternate, which is all that every chat template accepts."""
    system = [request.system]
    if request.tools:
        tools = [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in request.tools
        ]
        system.append(prompt("local_tools", tools=encode(tools)))
    if request.schema is not None:
        system.append(prompt("local_schema", schema=encode(request.schema)))
    turns: list[dict[str, str]] = []
    for role, text in [*(("system", text) for text in system if text), *map(_turn, request.messages)]:
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += f"\n\n{scrub(text)}"
        else:
            turns.append({"role": role, "content": scrub(text)})
    return turns


def _turn(message: Message) -> tuple[str, str]:
    match message:
        case UserMessage(text):
            return "user", text
        case ToolResult(_, name, content, is_error):
            return "user", prompt("local_failure" if is_error else "local_result", name=name, content=content)
        case AssistantMessage(text, calls):
            return "assistant", text + (f"{OPEN}[{', '.join(map(_written, calls))}]{CLOSE}" if calls else "")


def _written(call: ToolCall) -> str:
    # Spaced as the grammar spaces it, so that the reply's own tokens serve as the next prompt's prefix. Nested values
    # stay compact: with spaces, a list of digits would make more tokens than the budget holds for it.
    arguments = encode(call.arguments)
    if isinstance(call.arguments, dict):
        arguments = "{" + ", ".join(f"{encode(key)}: {encode(value)}" for key, value in call.arguments.items()) + "}"
    return f'{{"name": {encode(call.name)}, "arguments": {arguments}}}'


def grammar(request: Request, max_tokens: int, end_token: int, compiles: Callable[[str], bool]) -> str:
    """What the model may say, in llguidance's dialect of Lark; empty where it may say anything.

    `compiles` says whether the engine can follow a rule. Raises `ModelError` for a schema that it cannot.
    """
    if not request.tools and request.schema is None:
        return ""
    tools = () if _is_looping(request.messages) else request.tools
    # llama.cpp lets a grammar end on one token only, and may guess one with which the model never ends a turn.
    rules = ["%llguidance {}", f"start: (answer{' | calls' if tools else ''}) <[{end_token}]>?"]
    if request.schema is not None:
        schema = _bound_verdict(request.schema, max_tokens)
        rules += [f"answer: {_json_rule(encode(schema), 'the reply', compiles)}", f'opening: "{OPEN}"']
    elif tools:
        rules += ["answer: TEXT", f'opening[lazy]: TEXT "{OPEN}"', "TEXT: /(?s:.*)/"]
    else:
        rules += ["answer: PROSE", f"PROSE: /(?s:\\w.*)/ & ~/(?s:.*{OPEN}.*)/"]
    for number, tool in enumerate(tools):
        head = json.dumps(f'{{"name": {encode(tool.name)}, "arguments": ')
        arguments = _json_rule(encode(tool.parameters | {"type": "object"}), f"the tool {tool.name}", compiles)
        rules += [f'call_{number}: {head} arguments_{number} "}}"', f"arguments_{number}: {arguments}"]
    if tools:
        rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(tools))))
        rules.append(f'calls: opening "[" call (", " call){{0,{_MOST_CALLS - 1}}} "]{CLOSE}"')
    return "\n".join(rules)


def _is_looping(messages: Sequence[Message]) -> bool:
    """Whether the last two turns made the same calls and got the same results.

    A small model copies that pattern for ever. Made to answer instead, it has its work checked and gets feedback.
    """
    last = next((back for back, each in enumerate(reversed(messages), 1) if not isinstance(each, ToolResult)), 0)
    turns = [_turn(message) for message in list(messages)[-2 * last :]] if last > 1 else []
    return bool(turns) and turns[:last] == turns[last:]


def _json_rule(schema: str, owner: str, compiles: Callable[[str], bool]) -> str:
    def without_pattern(node: dict[str, Json]) -> dict[str, Json]:
        return {key: value for key, value in node.items() if key != "pattern" or not isinstance(value, str)}

    # A pattern with look-around does not compile. The caller's own validation still applies it.
    for hook in (None, without_pattern):
        rule = "%json " + encode(json.loads(schema, object_hook=hook) | {"x-guidance": _JSON_STYLE})
        if compiles(rule):
            return rule
    raise ModelError(f"a local model cannot follow the schema of {owner}: look for a broken $ref or a contradiction")


def _bound_verdict(schema: dict[str, Json], max_tokens: int) -> dict[str, Json]:
    """Size a verdict's list and strings so that it ends within the cap, even at one character a token.

    Small judges repeat themselves without end, and the start of a quote is still a quote. Any other schema is left as
    it is: there, a bound would pass off part of an answer as the whole.
    """
    fields = list(schema.get("properties", ()))
    if fields not in (["criteria", "reason", "outcome"], ["reason", "outcome"]):
        return schema
    count = max(1, max_tokens // _TOKENS_PER_CRITERION) if "criteria" in fields else 0
    length = max(1, (max_tokens - _VERDICT_FRAME - count * _CRITERION_FRAME) // (2 * count + 1))

    def bound(node: dict[str, Json]) -> dict[str, Json]:
        if node.get("type") == "array":
            return {"maxItems": count} | node
        return {"maxLength": length} | node if node.get("type") == "string" and "enum" not in node else node

    bounded: dict[str, Json] = json.loads(encode(schema), object_hook=bound)
    return bounded


def spoken(text: str, request: Request, *, whole: bool) -> str:
    """The part of a reply that is not tool calls. Unless it is `whole`, an end that may open a call is left out."""
    if not request.tools or (request.schema is not None and not text.startswith("<")):
        return text
    before, opened, _ = text.partition(OPEN)
    start = text.rfind("<")
    return text[:start] if not (opened or whole) and start >= 0 and OPEN.startswith(text[start:]) else before


def read_reply(text: str, request: Request) -> AssistantMessage:
    """Read a reply that the grammar saw to its end."""
    said = spoken(text, request, whole=True)
    calls = json.loads(text[len(said + OPEN) : -len(CLOSE)]) if said != text else []
    return AssistantMessage(
        said, tuple(ToolCall(call["name"], call["arguments"], f"call_{uuid.uuid4().hex[:24]}") for call in calls)
    )
