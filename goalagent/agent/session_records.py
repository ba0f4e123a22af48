"""What a session stores beside the evidence, so that an outside agent can go on after any interruption."""

import json
from collections.abc import Iterable, Mapping

from goalagent.agent.entries import Kept
from goalagent.agent.journal import Journal
from goalagent.base.prompts import prompt
from goalagent.base.text import clip, one_line, scrub
from goalagent.base.values import Json, encode
from goalagent.models.messages import AssistantMessage, ToolCall, ToolResult, UserMessage

_RECALLED_CALLS = 200
_RECALLED_CHARS = 100_000


class SessionRecords:
    """`own` is the agent's conversation, in its own form. `open` holds the calls that may have begun and have no
    result, by id."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._talk = journal, journal.talk
        self.own: list[Json] = []
        self.open: dict[str, ToolCall] = {}
        self._known = 0
        for record in self._talk.kept:
            self._apply(record)

    def _apply(self, record: Json) -> None:
        match record:
            case {"own": value, "known": known}:
                self.own.append(value)
                self._known = known
            case {"opened": calls}:
                self.open |= {id: ToolCall(name, arguments, id) for id, name, arguments in calls}
            case {"closed": ids}:
                for id in ids:
                    self.open.pop(id, None)

    def _add(self, record: Json) -> None:
        self._journal.add(Kept(record))
        self._apply(record)

    def keep(self, value: Json) -> None:
        storable = json.loads(scrub(json.dumps(value, ensure_ascii=False)), parse_constant=str)
        self._add({"own": storable, "known": len(self._talk.messages)})

    def opened(self, calls: Iterable[ToolCall]) -> None:
        if listed := [[call.id, call.name, call.arguments] for call in calls]:
            self._add({"opened": listed})

    def closed(self, ids: Iterable[str]) -> None:
        if listed := [id for id in ids if id in self.open]:
            self._add({"closed": listed})

    def news(self) -> str:
        """What has been said and done since the agent's last answer, and is not in the conversation that it kept."""
        told: list[str] = []
        made: list[tuple[ToolCall, ToolResult]] = []
        results: dict[str, ToolResult] = {}
        for message in reversed(self._talk.messages[self._known :]):
            if isinstance(message, UserMessage):
                told.append(message.text)
            elif isinstance(message, ToolResult):
                results[message.call_id] = message
            elif isinstance(message, AssistantMessage):
                if not message.calls:
                    break
                made += [(call, results[call.id]) for call in message.calls]
        made = made[:_RECALLED_CALLS]
        lines = [_recall(call, result, _RECALLED_CHARS // len(made)) for call, result in reversed(made)]
        note = [prompt("interrupted", calls="\n".join(lines))] if lines else []
        return "\n\n".join([*reversed(told), *note])


def _recall(call: ToolCall, result: ToolResult, chars: int) -> str:
    # As JSON on one line, a result cannot pass for the words of the message that carries it.
    outcome: Mapping[str, str] = {"error" if result.is_error else "result": clip(result.content, chars)}
    return f"- {one_line(call.name)}({one_line(encode(call.arguments), 500)}): {encode(outcome)}"
