"""The evidence on a goal, as the runtime recorded it."""

from goalagent.agent.conversation import Conversation
from goalagent.goal.evidence import USER_MESSAGE, Evidence
from goalagent.workspace.workspace import Change

_READ_ONLY = frozenset({"read_file", "list_files", "search_files", "ask_user", USER_MESSAGE})


def may_have_written(talk: Conversation) -> bool:
    return any(each["tool"] not in _READ_ONLY for each in talk.observations)


def evidence_of(talk: Conversation, task: str | None, condition: str, changes: list[Change]) -> Evidence:
    evidence = Evidence(observations=talk.observations[:], answer=talk.answer or "")
    if task and task.strip() != condition:
        evidence["task"] = task
    if changes:
        evidence["changes"] = [
            {"path": each.path, "kind": each.kind, "protected": each.protected, "diff": each.diff} for each in changes
        ]
    return evidence
