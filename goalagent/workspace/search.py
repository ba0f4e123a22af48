"""Listing and searching a workspace for a model."""

import errno
import math
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from goalagent.base.errors import TooLargeError, ToolError
from goalagent.workspace.files import MAX_FILE_BYTES, explained
from goalagent.workspace.folder import Folder, open_regular, shown
from goalagent.workspace.scan import Scan, by_folder

if TYPE_CHECKING:
    from regex import Pattern

MAX_LISTED = 300
MAX_MATCHES = 100
SEARCH_SECONDS = 30
MATCH_SECONDS = 2
_LINE_CHARACTERS = 240


def _visible(folder: Folder, given: str) -> Iterator[tuple[str, list[str]]]:
    start = folder.resolve(given)
    with explained("open", given):
        os.stat(folder.prefix + start)
    if ".git" in start.split("/"):
        raise ToolError(".git is not listed or searched.")
    try:
        for prefix, names in Scan(folder).files(start) if os.path.isdir(folder.prefix + start) else by_folder([start]):
            hidden = folder.hidden_files(prefix, names)
            yield prefix, [name for name in names if name not in hidden]
    except TooLargeError:
        raise ToolError(f"{given} holds too many files. Give a folder within it.") from None


def list_files(folder: Folder, given: str) -> str:
    """Every file under a folder. Where they are too many, the deepest folders are each summed up in a line."""
    paths = sorted(prefix + name for prefix, names in _visible(folder, given) for name in names)
    if not paths:
        return "No files, other than any that are ignored or hidden."
    lines = paths
    if len(paths) > MAX_LISTED:
        shared = os.path.commonpath([paths[0], paths[-1]])
        depth = shared.count("/") + 2 if shared else 1
        lines = _summary(paths, depth)
        while len(deeper := _summary(paths, depth + 1)) <= MAX_LISTED:
            lines, depth = deeper, depth + 1
    if len(lines) > MAX_LISTED:
        lines.sort(key=lambda line: not line.endswith(" files)"))
        lines = [*lines[:MAX_LISTED], f"[{len(lines) - MAX_LISTED:,} more are not shown.]"]
    return "\n".join(map(shown, lines))


def _summary(paths: list[str], depth: int) -> list[str]:
    counts = Counter("/".join(path.split("/", depth)[:depth]) + "/" * (path.count("/") >= depth) for path in paths)
    return [f"{path} ({count:,} files)" if path.endswith("/") else path for path, count in counts.items()]


def search_files(folder: Folder, pattern: str, given: str) -> str:
    """The lines that match, as `path:line: text`. Whatever was not searched is declared."""
    expression, remarks = _compile(pattern)
    deadline, skipped = time.monotonic() + SEARCH_SECONDS, 0
    found: list[str] = []
    for path, text in _texts(folder, given):
        if time.monotonic() > deadline:
            remarks.append(f"Stopped after {SEARCH_SECONDS} seconds, at {shown(path)}. Give a narrower path.")
            break
        if text is None:
            skipped += 1
            continue
        try:
            for number, line in _matches(expression, text):
                if len(found) == MAX_MATCHES:
                    return "\n".join([*found, "[There are more matches. Narrow the pattern or the path.]"])
                found.append(f"{shown(path)}:{number}: {line}")
        except TimeoutError:
            raise ToolError(f"The pattern takes too long on {shown(path)}. Use a simpler one.") from None
    if skipped:
        remarks.append(f"Binary, huge or unreadable files not searched: {skipped:,}.")
    return "\n".join([*(found or ["No matches."]), *(f"[{remark}]" for remark in remarks)])


def _compile(pattern: str) -> tuple["Pattern[str]", list[str]]:
    import regex  # Unlike re, it can time out, and lets other threads run while it matches.

    # It unrolls counted repeats while compiling, which no time-out covers.
    if not 0 < len(pattern) <= 2000 or math.prod(int(n) or 1 for n in re.findall(r"\{\s*(\d+)", pattern)) > 100_000:
        raise ToolError("The pattern is empty, or too large. Use a short one.")
    try:
        return regex.compile(pattern, regex.MULTILINE), []
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        return regex.compile(regex.escape(pattern)), [f"Searched as plain text, since it is no valid regex: {error}."]


def _texts(folder: Folder, given: str) -> Iterator[tuple[str, str | None]]:
    for prefix, names in _visible(folder, given):
        with suppress(OSError), folder.parent(prefix) as (parent, _):
            for name in names:
                yield prefix + name, _text(parent, name)


def _text(parent: int, name: str) -> str | None:
    """`None` for a file that cannot be searched. A link holds no text."""
    try:
        descriptor, size = open_regular(parent, name)
        with open(descriptor, "rb", buffering=0) as file:
            if size > MAX_FILE_BYTES or b"\0" in (content := file.read(8192)):
                return None
            content += file.read() if size > len(content) else b""
    except OSError as error:
        return "" if error.errno == errno.ELOOP else None
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def _matches(expression: "Pattern[str]", text: str) -> Iterator[tuple[int, str]]:
    position, number, deadline = 0, 1, time.monotonic() + MATCH_SECONDS + len(text) / 5e6
    while position < len(text):
        match = expression.search(text, position, concurrent=True, timeout=max(0.001, deadline - time.monotonic()))
        if not match or (match.start() == len(text) and text.endswith("\n")):
            return
        number += text.count("\n", position, match.start())
        start, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.start())
        end = len(text) if end < 0 else end
        left = max(start, min(match.start() - _LINE_CHARACTERS // 3, end - _LINE_CHARACTERS))
        right = min(end, left + _LINE_CHARACTERS)
        yield number, "…" * (left > start) + text[left:right] + "…" * (right < end)
        position, number = end + 1, number + 1
