"""Claude Code's and Codex's transcripts, as evidence. Neither format is promised, so what is unknown is passed over."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from goalagent.base.errors import InvalidValueError
from goalagent.goal.evidence import USER_MESSAGE, Evidence, Observation, as_text
from goalagent.goal.transcripts import evidence_from_messages

SIGNATURE = "[goalagent]"
"""It opens the hook's feedback, which comes back in the transcript as if the user had said it."""

# Hosts put their own notes, other hooks' feedback and sub-agents' reports in the user's place too.
_NOT_THE_USER = re.compile(
    r"\s*(<(?!command-(?:name|message))(?P<tag>[a-z]+[-_][\w-]+)[ >].*</(?P=tag)>|Stop hook feedback"
    r"|# AGENTS\.md instructions|\[Request interrupted)",
    re.DOTALL,
)
_TEXTS = ("text", "input_text")
# Under the built-in tools' names, code can tell the judge which results came before the last edit.
_BUILT_IN = {
    **dict.fromkeys(("Bash", "shell", "shell_command", "exec_command", "local_shell"), "run_command"),
    **dict.fromkeys(("Edit", "MultiEdit", "NotebookEdit", "apply_patch"), "edit_file"),
    "Write": "write_file",
    "Read": "read_file",
    "Glob": "list_files",
    "Grep": "search_files",
}
_ARGUMENTS = {"file_path": "path", "notebook_path": "path", "cmd": "command"}
_SOMEBODYS_WORD = ("Task", "Agent", "TaskOutput", "TodoWrite", "ExitPlanMode", "wait", "wait_agent", "close_agent")
_PATCHED = re.compile(r"^\*\*\* (?:Add|Update|Delete) File: (.+)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Transcript:
    """`heard` grows with each message of the user's own. Calls from before the latest are marked as earlier."""

    evidence: Evidence
    heard: int


def read_transcript(path: str, *, of_subagent: bool = False) -> Transcript:
    """Raises `InvalidValueError` if the file cannot be read, or has no line of a conversation."""
    messages = list(_messages(path, of_subagent))
    if not messages:
        raise InvalidValueError(f"the transcript {path} has no conversation in a form that goalagent knows")
    evidence = evidence_from_messages(messages)
    evidence.pop("instructions", None)
    observations = evidence["observations"]
    later = [place for place, each in enumerate(observations) if each["tool"] == USER_MESSAGE]
    for place, observation in enumerate(observations):
        _translate(observation)
        if later and place < later[-1]:
            observation["earlier"] = True
    said = (block for each in messages if each.get("role") == "user" for block in each["content"])
    return Transcript(evidence, sum(block.get("type") in _TEXTS for block in said))


def _messages(path: str, of_subagent: bool) -> Iterator[dict[str, Any]]:
    seen = set()
    for line in _lines(path):
        kind, message = line.get("type"), line.get("message") or line.get("payload")
        if kind not in ("user", "assistant", "response_item") or not isinstance(message, dict):
            continue
        if line.get("isMeta") or line.get("isCompactSummary") or (line.get("isSidechain") and not of_subagent):
            continue
        if isinstance(uuid := line.get("uuid"), str):  # A resumed conversation may repeat its lines.
            if uuid in seen:
                continue
            seen.add(uuid)
        if kind != "response_item":
            message = {"role": kind, "content": message.get("content")}
        yield message | {"content": _users_own(message.get("content"))} if message.get("role") == "user" else message


def _lines(path: str) -> Iterator[dict[str, Any]]:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig", errors="replace") as file:
            for text in file:
                with suppress(ValueError, RecursionError):  # The host may be halfway through a line.
                    if isinstance(line := json.loads(text), dict):
                        yield line
    except OSError as error:
        raise InvalidValueError(f"the transcript {path} cannot be read: {error.strerror}") from None


def _users_own(content: Any) -> list[Any]:
    def is_own(block: Any) -> bool:
        if not isinstance(block, dict) or block.get("type") not in _TEXTS:
            return isinstance(block, dict)
        text = as_text(block.get("text"))
        return bool(text) and SIGNATURE not in text and not _NOT_THE_USER.match(text)

    return list(filter(is_own, content if isinstance(content, list) else [{"type": "text", "text": content}]))


def _translate(observation: Observation) -> None:
    tool = observation["tool"]
    if tool in _SOMEBODYS_WORD:
        observation["claim"], observation["result"] = observation["result"], ""
    if tool not in _BUILT_IN:
        return
    arguments = {_ARGUMENTS.get(name, name): value for name, value in observation["arguments"].items()}
    if isinstance(command := arguments.get("command"), list):
        wrapped = len(command) == 3 and command[1] in ("-c", "-lc")
        arguments["command"] = command[2] if wrapped else shlex.join(map(as_text, command))
    if tool == "apply_patch":
        arguments["path"] = ", ".join(_PATCHED.findall(as_text(arguments.get("input"))))
    observation["tool"], observation["arguments"] = _BUILT_IN[tool], arguments
