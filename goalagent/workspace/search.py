"""Listing and searching a workspace for a model."""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from goalagent.base.errors import TooLargeError, ToolError
from goalagent.workspace.files import MAX_FILE_BYTES, explained
from goalagent.workspace.folder import Folder, shown
from goalagent.workspace.scan import Scan

if TYPE_CHECKING:
    from regex import Pattern

MAX_LISTED = 300
MAX_MATCHES = 100
SEARCH_SECONDS = 30
MATCH_SECONDS = 2
_LINE_CHARACTERS = 240


def _visible(folder: Folder, given: str) -> Iterator[tuple[str, bool]]:
    start = folder.resolve(given)
    with explained("open", given):
        os.stat(folder.prefix + start)
    if ".git" in start.split("/"):
        raise ToolError(".git is not listed or searched.")
    try:
        found = Scan(folder).files(start) if os.path.isdir(folder.prefix + start) else [(start, False)]
        yield from ((path, is_link) for path, is_link in found if not folder.hides(path))
    except TooLargeError:
        raise ToolError(f"{given} holds too many files. Give a folder within it.") from None


def list_files(folder: Folder, given: str) -> str:
    """Every file under a folder. Where they are too many, the deepest folders are each summed up in a line."""
    paths = sorted(path for path, _ in _visible(folder, given))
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
    for path, is_link in _visible(folder, given):
        if time.monotonic() > deadline:
            remarks.append(f"Stopped after {SEARCH_SECONDS} seconds, at {shown(path)}. Give a narrower path.")
            break
        if is_link:
            continue
        if (text := _text(folder, path)) is None:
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


def _text(folder: Folder, path: str) -> str | None:
    try:
        with folder.open(path) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES or b"\0" in (head := file.read(8192)):
                return None
            return (head + file.read()).decode("utf-8-sig", errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    except OSError:
        return None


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
