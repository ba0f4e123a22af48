"""Making cases of stored runs and of users' own logs. They come unlabelled: a log does not say what was right."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from goalagent.base.errors import InvalidValueError, TooLargeError
from goalagent.base.values import MAX_AMOUNT, Json
from goalagent.benchmark.cases import fingerprint, read_label
from goalagent.benchmark.files import PathLike, read_records
from goalagent.continuation.records import Status
from goalagent.goal.envelopes import has_unknown_role, holds_messages, is_turn, unpack
from goalagent.goal.state import check_condition
from goalagent.goal.transcripts import evidence_from_messages
from goalagent.runtime.goals import Goals
from goalagent.runtime.run import Run
from goalagent.store.store import StoreLike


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
        run = goals.get(id)
        yield from cases(run, _group(run.condition, run.task), label)


def _group(condition: str, task: str | None) -> str:
    """Repeated tries at one task are not independent."""
    return f"task-{fingerprint([condition, task or condition])[:12]}"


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
        several = isinstance(value, list) and not any(map(is_turn, value))
        for record in value if several else [value]:
            if is_turn(record) or has_unknown_role(record):
                start = start or place
                loose.append(record)
            elif holds_messages(record):
                yield place, record
            else:
                stray = stray or place
    if loose:
        yield start, loose
    elif stray:
        raise InvalidValueError(f"{stray}: no messages here; give a list of them, or an object with `messages`")


def _case(record: Json, source: str, number: int, condition: str | None, expected: str | None) -> dict[str, Json]:
    own = record if isinstance(record, dict) else {}
    contents = unpack(record)
    if contents.unknown_roles:
        raise InvalidValueError(
            f"a message has the role {contents.unknown_roles[0]!r:.40}; make it system, user, assistant or tool"
        )
    evidence = evidence_from_messages(contents.messages)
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
        "group": own.get("group") or _group(goal, task),
        "expected": read_label(own.get("expected") or expected),
        "condition": goal,
        "evidence": evidence,
    }
