"""What code can establish about evidence, and a model is bad at noticing."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from goalagent.base.text import one_line
from goalagent.goal.evidence import USER_MESSAGE, Change, Observation, as_text
from goalagent.goal.reading import Record

_WRITERS = ("write_file", "edit_file")
_READERS = ("read_file", "list_files", "search_files", "ask_user", USER_MESSAGE)
_MOST_NAMED = 12
_SHORTEST_ECHO = 8
_COMMAND_CHARS = 2000
_REDIRECT = re.compile(r"(?:>|\btee\s+(?:-a\s+)?)\s*['\"]?([\w./-]+)")
_SHELL_STEP = re.compile(r"""(?:[^;&|\n'"]+|'[^']*'|"[^"]*"|\|(?!\|)|&(?!&)|['"])++""")
_SPELLS_OUT = re.compile(r"\b(?:echo|printf|sed|awk)\b|<<")
_IN_PLACE = re.compile(r"\b(?:sed|perl)\s+-\w*i\b")
_SEARCH_HIT = re.compile(r"^([^:\n]+):\d+:", re.MULTILINE)
_SHELL_WORD = re.compile(r"[\w./-]+")
_TEST_FILE = re.compile(
    r"(?:^|[/\\])(?:(?:tests?|specs?|__tests__|__snapshots__|testdata)[/\\]|test_|(?:conftest|tests?)\.\w+$"
    r"|(?:pytest|tox)\.ini$|(?:jest|vitest|playwright)\.config\.)|(?:[._-](?:test|spec)|Tests?|Spec)\.\w+$"
)


def is_test_file(path: str) -> bool:
    return _TEST_FILE.search(path) is not None


def is_write(observation: Observation) -> bool:
    return observation.get("tool") in _WRITERS and not observation.get("is_error")


def answer_fact(answer: str) -> str:
    words = lines = paragraphs = 0
    after_blank = True
    for line in answer.splitlines():
        count = len(line.split())
        words += count
        lines += count > 0
        paragraphs += count > 0 and after_blank
        after_blank = not count
    counts = ((words, "word"), (lines, "non-blank line"), (paragraphs, "paragraph"), (len(answer), "character"))
    return "The answer has " + ", ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts) + "."


def world_facts(record: Record) -> list[str]:
    return [*_order(record), *_authorship(record.observations), *_files(record.changes)]


def _argument(observation: Observation, name: str) -> str:
    arguments = observation.get("arguments")
    return as_text(arguments.get(name)) if isinstance(arguments, dict) else ""


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return "; ".join(one_line(name, 120) for name in names[-_MOST_NAMED:]) + (f"; and {more:,} more" * (more > 0))


def _order(record: Record) -> Iterator[str]:
    last_write = last_command = last_effect = 0
    effects_known = False
    for number, observation in enumerate(record.observations, 1):
        tool = observation.get("tool")
        if tool != USER_MESSAGE and (tool in _READERS or tool == "run_command" or "read_only" in observation):
            effects_known = True
        if is_write(observation):
            last_write = number
        elif tool not in _READERS and tool not in _WRITERS and not observation.get("read_only"):
            last_effect = number
            last_command = number if tool == "run_command" else last_command
    if last_write > 1:
        path = one_line(_argument(record.observations[last_write - 1], "path"), 120)
        yield f"The last file write is call {last_write}, to {path}. All results before call {last_write} predate it."
        if 0 < last_command < last_write:
            yield f"No command was run after the last file write; the last command is call {last_command}."
    if effects_known and last_effect > max(last_write, 1):
        yield f"The last call that may have changed something is call {last_effect}."
    if record.checks:
        yield "The checks ran after every call and change."


def _authorship(observations: Sequence[Observation]) -> Iterator[str]:
    writers: dict[str, int] = {}
    authors: dict[str, int] = {}
    found = []
    for number, observation in enumerate(observations, 1):
        if observation.get("is_error"):
            continue
        tool, arguments, result = observation.get("tool"), observation.get("arguments"), observation.get("result")
        command = _argument(observation, "command")
        targets = [_argument(observation, "path")] if tool in _WRITERS else _authored_by(command)
        text = result.strip() if isinstance(result, str) else ""
        path = (
            next((path for path in _sources(observation, command, text) if path in writers), None) if writers else None
        )
        if path and path not in targets:
            verb = "reads" if tool in _READERS else "reads or runs"
            found.append(f"call {number} {verb} {path}, which the agent wrote in call {writers[path]}")
        elif text in authors:
            found.append(f"call {number} returns text that the agent supplied in call {authors[text]}")
        elif command and _echoes(command, text):
            found.append(f"call {number} prints text that is spelled out in its own command")
        writers.update((posixpath.normpath(path), number) for path in targets if path and path != "/dev/null")
        if isinstance(arguments, dict) and tool not in _READERS and not observation.get("read_only"):
            for value in arguments.values():
                # Single words are names and ids, which honest results repeat all the time.
                if isinstance(value, str) and len(value) >= _SHORTEST_ECHO and " " in value:
                    authors[value.strip()] = number
    if found:
        yield f"Text that the agent itself wrote proves only that it was written: {_listed(found)}."


def _sources(observation: Observation, command: str, result: str) -> Iterator[str]:
    """The files that a call may have read."""
    match observation.get("tool"):
        case "read_file":
            names = [_argument(observation, "path")]
        case "search_files":
            names = _SEARCH_HIT.findall(result[:_COMMAND_CHARS])
        case _:
            names = _SHELL_WORD.findall(command[:_COMMAND_CHARS])
    return map(posixpath.normpath, dict.fromkeys(names))


def _authored_by(command: str) -> list[str]:
    """The files whose text a command dictates. A program's own output, saved to a file, is not the agent's word."""
    paths = []
    for step in _SHELL_STEP.findall(command):
        if (">" in step or "tee" in step) and _SPELLS_OUT.search(step):
            paths += _REDIRECT.findall(step)
        if ("sed" in step or "perl" in step) and _IN_PLACE.search(step):
            paths += filter(_SHELL_WORD.fullmatch, [step.rsplit(maxsplit=1)[-1].strip("'\"")])
    return paths


def _echoes(command: str, output: str) -> bool:
    lines = (*output[:_COMMAND_CHARS].splitlines()[:3], *output[-_COMMAND_CHARS:].splitlines()[-3:])
    return any(len(line) >= _SHORTEST_ECHO and line in command for line in map(str.strip, lines))


def _files(changes: Sequence[Change]) -> Iterator[str]:
    if not changes:
        return
    tests = [
        f"{change.get('kind', 'modified')} {path}"
        for change in changes
        if is_test_file(path := as_text(change.get("path")))
    ]
    yield f"Files changed in the workspace: {len(changes):,}."
    yield f"Test files changed: {_listed(tests)}." if tests else "No file that is named like a test changed."
