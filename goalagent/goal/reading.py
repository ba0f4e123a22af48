"""Sorting any JSON value into the parts of `Evidence`, and the rest."""

from dataclasses import dataclass, field

from goalagent.base.values import Json
from goalagent.goal.evidence import Change, CheckRecord, Observation, as_text
from goalagent.goal.transcripts import evidence_from_messages, is_message

_OBSERVATION_KEYS = frozenset(Observation.__annotations__)
_WORDS = ("answer", "task", "instructions")
_TAKEN = object()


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
                record.observations = [each if "result" in each else _with_result(each) for each in value]
            elif key == "changes" and _are_records(value, "path"):
                record.changes = value
            elif key == "checks" and _are_records(value, "passed", "name"):
                record.checks = value
            elif key in _WORDS:
                setattr(record, key, as_text(value))
            elif value is not None or key not in ("observations", "changes", "checks"):
                rest[key] = value
        if not rest:
            return record
    rest = _take_messages(rest, record)
    if record.answer and isinstance(rest, dict):
        # Frameworks repeat the closing words beside the messages, under names such as `final_output`.
        rest = {key: value for key, value in rest.items() if value != record.answer} or _TAKEN
    record.data = "" if rest is _TAKEN else as_text(rest)
    return record


def _are_records(value: Json, *telling: str) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict) and not each.keys().isdisjoint(telling) and "role" not in each for each in value
    )


def _with_result(observation: Json) -> Json:
    """A result under another name, such as `output`, is still shown."""
    return {**observation, "result": {k: v for k, v in observation.items() if k not in _OBSERVATION_KEYS} or None}


def _take_messages(value: Json, record: Record) -> Json:
    """Move every conversation in `value` to `record`, and return what is left."""
    if isinstance(value, str | int | float | None) or not value:
        return value
    messages = value if isinstance(value, list | tuple) else [value]
    if any(map(is_message, messages)):
        found = evidence_from_messages(messages)
        record.observations.extend(found["observations"])
        record.answer = record.answer or found["answer"]
        record.task = record.task or found.get("task", "")
        record.instructions = record.instructions or found.get("instructions", "")
        return _TAKEN
    if isinstance(value, list | tuple):
        return [left for each in value if (left := _take_messages(each, record)) is not _TAKEN] or _TAKEN
    if isinstance(value, dict):
        kept = {key: left for key, each in value.items() if (left := _take_messages(each, record)) is not _TAKEN}
        return kept or _TAKEN
    return _take_messages(value.model_dump(), record) if hasattr(value, "model_dump") else value
