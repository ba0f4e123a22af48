"""Sorting any JSON value into the parts of `Evidence`, and the rest."""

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
    """A key of `Evidence` that holds something else is plain data. Messages are converted wherever they sit."""
    record, rest = Record(), evidence
    if isinstance(evidence, dict) and not is_message(evidence):
        rest = {}
        for key, value in evidence.items():
            if key == "observations" and _are_records(value, "tool", "result", "claim"):
                record.observations = [_observation(each) for each in value]
            elif key == "changes" and _are_records(value, "path"):
                record.changes = [_whole(each, _CHANGE_KEYS, "diff") for each in value]
            elif key == "checks" and _are_checks(value):
                record.checks = [_whole(each, _CHECK_KEYS, "output") for each in value]
            elif key in _WORDS:
                setattr(record, key, as_text(value))
            elif value is not None or key not in ("observations", "changes", "checks"):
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
    # Frameworks repeat the closing words beside the messages, under names such as `final_output`.
    if conversations:
        rest = _without(rest, {*closing_words, record.answer.strip()} - {""})
    elif record.answer and isinstance(rest, dict):
        rest = {key: value for key, value in rest.items() if value != record.answer} or NOTHING
    record.data = "" if rest is NOTHING else as_text(rest)
    return record


def _are_records(value: Json, *telling: str) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict) and not each.keys().isdisjoint(telling) and "role" not in each for each in value
    )


def _are_checks(value: Json) -> bool:
    """Another program's checks, with a `conclusion` or a count of what `passed`, are data for the judge to read."""
    return _are_records(value, "passed", "name") and (
        not value or any(isinstance(each.get("passed"), bool) for each in value)
    )


def _observation(given: Json) -> Json:
    if given.keys() <= _OBSERVATION_KEYS:
        return given
    left = dict(given)
    for key, names in _AGENTS_PART.items():
        if found := {name: left.pop(name) for name in names if name in left}:
            left[key] = found if len(found) > 1 else found.popitem()[1]
    return _whole(left, _OBSERVATION_KEYS, "result")


def _whole(given: Json, known: frozenset[str], body: str) -> Json:
    """A field of another name, such as `stderr` or `exit_code`, joins the body: it may be the one that decides."""
    if others := {key: value for key, value in given.items() if key not in known}:
        return {**given, body: f"{as_text(given.get(body))}\n{as_text(others)}".lstrip("\n")}
    return given


def _without(value: Json, words: set[str]) -> Json:
    if isinstance(value, dict) and value:
        return {key: left for key, each in value.items() if (left := _without(each, words)) is not NOTHING} or NOTHING
    if isinstance(value, list) and value:
        return [left for each in value if (left := _without(each, words)) is not NOTHING] or NOTHING
    return NOTHING if isinstance(value, str) and value.strip() in words else value
