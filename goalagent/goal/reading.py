"""Sorting any JSON value into the parts of `Evidence`, and the rest."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from goalagent.base.values import Json
from goalagent.goal.envelopes import NOTHING, unpack
from goalagent.goal.evidence import Change, CheckRecord, Observation, as_text
from goalagent.goal.transcripts import CALL_INPUTS, evidence_from_messages, is_message

_OBSERVATION_KEYS = frozenset(Observation.__annotations__)
_CHANGE_KEYS = frozenset(Change.__annotations__)
_CHECK_KEYS = frozenset(CheckRecord.__annotations__)
_WORDS = ("answer", "task", "instructions")
# What the agent put into a call, under the names that other programs use. None of it is a result.
_AGENTS_PART = {
    "arguments": (*CALL_INPUTS, "tool_input", "parameters", "params", "command"),
    "claim": ("claim", "thought", "thinking", "reasoning"),
}
_CALL_KEYS = ("tool", "result", "claim", "arguments", "args", "tool_input")
_REFERENCE = re.compile("expect|reference|gold|truth|target|correct", re.IGNORECASE)
_OUTPUT = re.compile("answer|output|response|reply|result|summary|final|message|text|content", re.IGNORECASE)


@dataclass(slots=True)
class Record:
    """Evidence in a known form. `data` is what a plain worker recorded, as text."""

    observations: list[Observation] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    checks: list[CheckRecord] = field(default_factory=list)
    answer: str = ""
    task: str = ""
    instructions: str = ""
    data: str = ""


def read_evidence(evidence: Json) -> Record:
    """Whatever does not fit its key of `Evidence` is plain data. Messages are converted wherever they sit."""
    record, rest = Record(), evidence
    if isinstance(evidence, dict) and not is_message(evidence):
        rest = {}
        for key, value in evidence.items():
            if key in _WORDS:
                setattr(record, key, as_text(value))
            elif key in _LISTS and isinstance(value, list | None):
                known, others = _sort(value or [], key)
                setattr(record, key, known)
                if others:
                    rest[key] = others
            else:
                rest[key] = value
        if not rest:
            return record
    contents = unpack(rest)
    rest, closing_words = contents.rest, set()
    conversations = [evidence_from_messages(each) for each in (*contents.others, contents.messages) if each]
    for found in conversations:
        record.observations += found["observations"]
        record.task = record.task or found.get("task", "")
        record.instructions = record.instructions or found.get("instructions", "")
        closing_words.add(found["answer"].strip())
    record.answer = record.answer or next((each["answer"] for each in reversed(conversations) if each["answer"]), "")
    if closing_words := {*closing_words, record.answer.strip()} - {""}:
        rest = _without(rest, closing_words)
    record.data = "" if rest is NOTHING else as_text(rest)
    return record


def _sort(entries: list[Json], key: str) -> tuple[list[Json], list[Json]]:
    """The records in one of the lists of `Evidence`, and its other entries. An odd one leaves the rest as they are."""
    telling, read = _LISTS[key]
    # Another program's checks, with a `conclusion` or a count of what `passed`, are data for the judge to read.
    if key == "checks" and not any(isinstance(each, dict) and isinstance(each.get("passed"), bool) for each in entries):
        return [], entries
    known, others = [], []
    for each in entries:
        if isinstance(each, dict) and not each.keys().isdisjoint(telling) and not _is_talk(each):
            known.append(read(each))
        elif each is not None:
            others.append(each)
    return known, others


def _is_talk(entry: dict[str, Json]) -> bool:
    return "tool" not in entry and ("role" in entry or is_message(entry))


def _observation(given: Json) -> Json:
    if given.keys() <= _OBSERVATION_KEYS:
        return given
    left = dict(given)
    for key, names in _AGENTS_PART.items():
        if found := {name: left.pop(name) for name in names if name in left}:
            left[key] = found if len(found) > 1 else found.popitem()[1]
    if "tool" not in left and "arguments" in left and "name" in left:
        left["tool"] = left.pop("name")
    return _whole(left, _OBSERVATION_KEYS, "result")


def _whole(given: Json, known: frozenset[str], body: str) -> Json:
    """A field of another name, such as `stderr` or `exit_code`, joins the body: it may be the one that decides."""
    if others := {key: value for key, value in given.items() if key not in known}:
        return {**given, body: f"{as_text(given.get(body))}\n{as_text(others)}".lstrip("\n")}
    return given


_LISTS: dict[str, tuple[tuple[str, ...], Callable[[Json], Json]]] = {
    "observations": (_CALL_KEYS, _observation),
    "changes": (("path",), lambda given: _whole(given, _CHANGE_KEYS, "diff")),
    "checks": (("passed", "name"), lambda given: _whole(given, _CHECK_KEYS, "output")),
}


def _without(value: Json, words: set[str], name: str = "output") -> Json:
    """Frameworks repeat the agent's closing words, under names such as `final_output`.

    An expected answer that is the same is no copy, and nor is a word or two that may be a status, a name or a total.
    """
    if _REFERENCE.search(name):
        return value
    if isinstance(value, dict) and value:
        pairs = ((key, _without(each, words, str(key))) for key, each in value.items())
        return {key: left for key, left in pairs if left is not NOTHING} or NOTHING
    if isinstance(value, list) and value:
        return [left for each in value if (left := _without(each, words, name)) is not NOTHING] or NOTHING
    is_same = isinstance(value, str) and value.strip() in words
    return NOTHING if is_same and (len(value.split(maxsplit=2)) > 2 or _OUTPUT.search(name)) else value
