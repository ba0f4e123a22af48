"""Where a goal's work stands: what its journal's entries add up to. Adding one costs the same at any length."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

from goalagent.agent.entries import (
    Asked,
    Baseline,
    Compacted,
    Consent,
    Decided,
    Deferred,
    Entry,
    Examined,
    FirstChecks,
    Heard,
    Inherited,
    Judged,
    Kept,
    Moved,
    Primed,
    Resting,
    Returned,
    Said,
    Told,
    Unjudged,
)
from goalagent.base.prompts import prompt
from goalagent.base.text import clip
from goalagent.base.values import Json, encode
from goalagent.goal.check_results import CheckResult
from goalagent.goal.evidence import USER_MESSAGE, Observation
from goalagent.models.messages import AssistantMessage, Message, Stop, ToolCall, ToolResult, UserMessage, byte_size
from goalagent.orchestration.spawner import DELEGATE

MAX_SHOWN_CHARS = 50_000


def _observation(call: ToolCall, result: Returned) -> Observation:
    recorded = result.content if result.proof is None else result.proof
    observation = Observation(tool=call.name, arguments=call.arguments, result=recorded, is_error=result.is_error)
    if result.claim:
        observation["claim"] = result.claim
    return observation


class Conversation:
    """`shown_chars` is how much of one tool result the model reads. The evidence keeps all that was stored."""

    def __init__(self, shown_chars: int = MAX_SHOWN_CHARS) -> None:
        self.shown_chars = shown_chars
        self.length = 0
        self.primed = ""
        self.attempt = 0

        self.messages: list[Message] = []
        self.sizes: list[int] = []
        self.memo: dict[Any, Any] = {}
        self.reported_tokens: int | None = None
        """The size that the provider last gave for the conversation, if that still describes its beginning."""
        self.unreported_bytes = 0
        self._goal: UserMessage | None = None
        self._feedback: UserMessage | None = None
        self._from_user: list[UserMessage] = []

        self.answer: str | None = None
        """The model's last words, if nothing has come after them."""
        self.last_words = ""
        self.calls: tuple[ToolCall, ...] = ()
        """The latest turn's calls, until each has its result."""
        self.calls_at = 0
        self.results: dict[int, Returned] = {}
        self.resting = False
        self.heard: list[str] = []
        self.asked: dict[str, int] = {}
        """The calls that a person has been shown, each with the number of messages that had come before."""
        self.consents: dict[str, Consent] = {}
        self.notes: dict[str, str] = {}
        self.kept: list[Json] = []

        self.observations: list[Observation] = []
        self.evidence_bytes = 0
        self._seen: set[int] = set()
        self.idle_turns = 0
        self.progressed = False
        """Whether anything new has happened since the last verdict."""

        self.first_checks: tuple[CheckResult, ...] | None = None
        self.baseline: tuple[CheckResult, ...] = ()
        self.examined = Examined()
        self.judged: dict[str, Judged] = {}
        self.deferred_since: float | None = None
        self.verdict: Decided | None = None

    def add(self, entry: Entry) -> None:
        match entry:
            case Said():
                self._said(entry)
            case Returned():
                self._returned(entry)
            case Told():
                self._told(entry)
            case Primed(digest):
                self.primed = digest
                self._rewrite(self.messages)
            case Compacted(dropped, summary):
                self._compact(dropped, summary)
            case Inherited(entries):
                self._inherit(entries)
            case Resting(resting):
                self.resting = resting
            case Heard(text):
                self.heard.append(text)
            case Asked(key):
                self.asked[key] = len(self.heard)
            case Consent(key):
                self.consents[key] = entry
            case Kept(value):
                self.kept.append(value)
            case Moved():
                self._progress()
            case FirstChecks(results):
                self.first_checks = results
            case Baseline(results):
                self.baseline = results
            case Examined():
                self.examined = entry
            case Judged(digest):
                self.judged[digest] = entry
            case Unjudged():
                self.judged = {}
            case Deferred(since):
                self.deferred_since = since
            case Decided():
                self.verdict, self.judged, self.deferred_since, self.progressed = entry, {}, None, False
        self.length += 1

    def _append(self, message: Message) -> int:
        size = byte_size(message)
        self.messages.append(message)
        self.sizes.append(size)
        self.unreported_bytes += size
        return size

    def _progress(self) -> None:
        self.idle_turns, self.progressed = 0, True

    def _told(self, entry: Told) -> None:
        message = UserMessage(entry.text)
        self._append(message)
        self.answer = None
        if entry.attempt:
            self.attempt, self.idle_turns = entry.attempt, 0
        if entry.kind == "goal":
            self._goal = message
        elif entry.kind == "feedback":
            self._feedback = message
        elif entry.kind == "user":
            self._from_user.append(message)
            self.observations.append({"tool": USER_MESSAGE, "arguments": {}, "result": self.heard.pop(0)})
            self._progress()

    def _said(self, entry: Said) -> None:
        self.idle_turns += 1
        if entry.stop is not Stop.END:
            return
        self.evidence_bytes += self._append(AssistantMessage(entry.text, entry.calls, entry.replay))
        if entry.tokens is not None:
            self.reported_tokens, self.unreported_bytes = entry.tokens, 0
        self.last_words = entry.text or self.last_words
        self.answer = None if entry.calls else entry.text
        self.calls, self.calls_at, self.results, self.resting = entry.calls, self.length, {}, False

    def _returned(self, entry: Returned) -> None:
        self.results[entry.index] = entry
        if entry.exclusive:
            self.notes.update(entry.notes or ())
        if entry.heard is not None:
            self._from_user.append(UserMessage(prompt("user_message", text=self.heard.pop(entry.heard))))
        if len(self.results) < len(self.calls):
            return
        for noting in sorted(
            (each for each in self.results.values() if each.notes), key=attrgetter("exclusive", "index")
        ):
            self.notes.update(noting.notes or ())
        # A turn's results join the conversation together and in the order of its calls, however they arrived.
        for index, call in enumerate(self.calls):
            result = self.results[index]
            shown = clip(result.content, self.shown_chars)
            self.evidence_bytes += self._append(ToolResult(call.id, call.name, shown, result.is_error))
            self.observations.append(observation := _observation(call, result))
            recorded = observation["result"]
            # A child's words and spend differ every time, so its proof is what tells one result from another.
            if (digest := hash((call.name, encode(call.arguments), recorded, result.is_error))) not in self._seen:
                self._seen.add(digest)
                self._progress()
        self.calls, self.results, self.asked, self.consents = (), {}, {}, {}

    def _rewrite(self, messages: list[Message]) -> None:
        """Start afresh from these messages. Their reasoning was signed under what came before, so it must go."""
        self.messages, self.sizes, self.memo, self.reported_tokens, self.unreported_bytes = [], [], {}, None, 0
        for message in messages:
            self._append(replace(message, replay=None) if isinstance(message, AssistantMessage) else message)

    def _compact(self, dropped: int, summary: str) -> None:
        kept = self.messages[dropped:]
        present = set(map(id, kept))
        pinned = [each for each in (self._goal, *self._from_user, self._feedback) if each and id(each) not in present]
        self._rewrite([*pinned, UserMessage(prompt("compacted", summary=summary)), *kept])

    def _inherit(self, entries: tuple[Told | Said | Returned | Kept, ...]) -> None:
        length = self.length
        for entry in entries:
            self.add(entry)
        for observation in self.observations:
            observation["earlier"] = True
        self.length, self.last_words, self.progressed = length, "", False
        self._seen.clear()

    @property
    def unfinished_turn(self) -> list[Observation]:
        """The calls that have their results while others of their turn have none."""
        return [_observation(self.calls[index], result) for index, result in sorted(self.results.items())]

    def bequest(self) -> Inherited:
        """The conversation as the model last had it, for a later goal. This first closes an unfinished turn."""
        for index in [index for index in range(len(self.calls)) if index not in self.results]:
            unstarted = self.resting and self.calls[index].name != DELEGATE
            self._returned(Returned(index, prompt("not_made" if unstarted else "outcome_unknown"), True))
        entries: list[Told | Said | Returned | Kept] = [*map(Kept, self.kept)]
        # The latest observations of tools are those of the results that compaction has kept.
        count = sum(isinstance(message, ToolResult) for message in self.messages)
        of_tools = [each for each in self.observations if each["tool"] != USER_MESSAGE]
        observed, index = iter(of_tools[len(of_tools) - count :]), 0
        for message in self.messages:
            match message:
                case UserMessage(text):
                    entries.append(Told(text))
                case AssistantMessage(text, calls):
                    entries.append(Said(text, calls))
                    index = 0
                case ToolResult(content=content, is_error=is_error):
                    seen = next(observed)
                    proof = seen["result"] if "claim" in seen else None
                    entries.append(Returned(index, content, is_error, proof=proof, claim=seen.get("claim")))
                    index += 1
        return Inherited(tuple(entries))
