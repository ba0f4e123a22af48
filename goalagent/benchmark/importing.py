"""Making cases of stored runs and of users' own logs. They come unlabelled: a log does not say what was right."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from goalagent.base.errors import InvalidValueError, TooLargeError
from goalagent.base.values import MAX_AMOUNT, Json
from goalagent.benchmark.cases import fingerprint, read_label
from goalagent.benchmark.files import PathLike, read_records
from goalagent.continuation.records import Status
from goalagent.goal.state import check_condition
from goalagent.goal.transcripts import evidence_from_messages, is_message
from goalagent.runtime.goals import Goals
from goalagent.runtime.run import Run
from goalagent.store.store import StoreLike

_PARTS = ("request", "params", "body", "messages", "input", "response", "choices", "output", "message")


def cases_from_runs(
    ids: Iterable[str] | str | None = None, *, store: StoreLike = None, expected: str | None = None
) -> Iterator[dict[str, Json]]:
    """A case for each stored goal and each of its descendants, by default for the whole store.

    `expected` labels the goals that `ids` names, and none of their descendants. What the run's own judge said is kept
    as `run_status`, and never becomes the label.
    """
    goals, label = Goals(store), read_label(expected)

    def cases(run: Run, group: str, label: str | None) -> Iterator[dict[str, Json]]:
        if run.items is None and (run.turns or run.status is Status.COMPLETED):  # A fan-out's root does no work.
            yield {
                "id": run.id,
                "source": "runs",
                "group": group,
                "expected": label,
                "run_status": run.status.value,
                "condition": run.condition,
                "evidence": goals.evidence(run.id),
            }
        for child in run.children:
            yield from cases(child, group, None)

    named = [each.id for each in goals.list(MAX_AMOUNT)] if ids is None else [ids] if isinstance(ids, str) else ids
    for id in dict.fromkeys(named):
        yield from cases(goals.get(id), id, label)


def cases_from_logs(
    paths: PathLike | Iterable[PathLike], *, condition: str | None = None, expected: str | None = None
) -> Iterator[dict[str, Json]]:
    """A case for each conversation in files of OpenAI or Anthropic messages. Raises `InvalidValueError`.

    A record's own `id`, `group`, `condition` and `expected` are kept. The condition is otherwise `condition`, or else
    the first user message.
    """
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        number = 0
        for number, (place, record) in enumerate(_conversations(path), 1):
            try:
                yield _case(record, Path(path).stem, number, condition, expected)
            except (InvalidValueError, TooLargeError) as error:
                raise type(error)(f"{place}: {error}") from None
        if not number:
            raise InvalidValueError(f"{path} holds no messages")


def _conversations(path: PathLike) -> Iterator[tuple[str, Json]]:
    """A file holds whole conversations, or the messages of a single one among other lines of a log."""
    loose: list[Json] = []
    start, stray = "", None
    for place, value in read_records(path, open_arrays=False):
        several = isinstance(value, list) and not any(map(_is_one_message, value))
        for record in value if several else [value]:
            if _is_one_message(record):
                start = start or place
                loose.append(record)
            elif _messages(record):
                yield place, record
            else:
                stray = stray or place
    if loose:
        yield start, loose
    elif stray:
        raise InvalidValueError(f"{stray}: no messages here; give a list of them, or an object with `messages`")


def _is_one_message(record: Json) -> bool:
    """Session logs wrap each message in an envelope."""
    wrapped = isinstance(record, dict) and record.keys() & _PARTS == {"message"}
    return is_message(record["message"] if wrapped and not is_message(record) else record)


def _messages(record: Json) -> list[Json]:
    """A request's messages, and then those of its response."""
    if is_message(record):
        return [record]
    if isinstance(record, list):
        return [message for each in record for message in _messages(each)]
    if not isinstance(record, dict):
        return []
    found = []
    for part in _PARTS:
        value = record.get(part)
        if part == "input" and isinstance(value, str):
            value = {"role": "user", "content": value}
        elif part in ("response", "output") and isinstance(value, str):
            value = {"role": "assistant", "content": value}
        found += _messages(value[:1] if part == "choices" and isinstance(value, list) else value)
    system = record.get("system") or record.get("instructions")
    return [{"role": "system", "content": system}, *found] if found and system else found


def _case(record: Json, source: str, number: int, condition: str | None, expected: str | None) -> dict[str, Json]:
    own = record if isinstance(record, dict) else {}
    evidence = evidence_from_messages(_messages(record))
    task = evidence.get("task", "")
    if not (goal := own.get("condition") or condition or task):
        raise InvalidValueError("the conversation has no user message to serve as its condition; give --condition")
    try:
        goal = check_condition(goal)
    except TooLargeError:
        raise TooLargeError(
            f"a condition of {len(goal):,} characters is too long; give a shorter --condition"
        ) from None
    if task.strip() == goal:
        del evidence["task"]
    return {
        "id": own.get("id") or f"{source}-{number}-{fingerprint(evidence)[:8]}",
        "source": source,
        "group": own.get("group") or f"task-{fingerprint([goal, task])[:12]}",
        "expected": read_label(own.get("expected") or expected),
        "condition": goal,
        "evidence": evidence,
    }
