"""Reading and changing text files for a model. Every failure is a `ToolError` that says what to do instead."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from difflib import get_close_matches

from goalagent.base.errors import ToolError
from goalagent.workspace.folder import Folder, locked, shown

MAX_FILE_BYTES = 50_000_000
MAX_READ_CHARACTERS = 40_000

_LINE_END = re.compile(rb"\r\n|\r|\n")
_BOM = "\ufeff".encode()


@contextmanager
def explained(action: str, given: str) -> Iterator[None]:
    """Turn the operating system's refusal into a failed tool result."""
    try:
        yield
    except FileNotFoundError:
        raise ToolError(f"{given:.200} does not exist. list_files shows what does.") from None
    except OSError as error:
        raise ToolError(f"Cannot {action} {given or '.':.200}. {error.strerror}.") from None


class Files:
    """One goal's access to files. `notes` holds a digest of each file as this goal last saw it.

    `shared_since` is when the goal began to work beside others, as a Unix time. `write` stands in for `Folder.write`.
    """

    def __init__(
        self,
        folder: Folder,
        notes: MutableMapping[str, str],
        shared_since: float | None,
        write: Callable[[str, bytes, int | None], None] | None = None,
    ) -> None:
        self._write = write or folder.write
        self._folder = folder
        self._notes = notes
        self._shared_since = shared_since

    def read(self, given: str, offset: int, limit: int | None) -> str:
        """Lines from `offset` on, counting from 1, or from the end if it is negative."""
        path = self._folder.resolve(given)
        with explained("read", given), self._folder.open(path) as file:
            content = file.read(MAX_FILE_BYTES + 1)
        self._notes[_key(path)] = _digest(content)
        _require_text(content, given)
        lines = content.removeprefix(_BOM).splitlines(keepends=True)
        start = max(0, len(lines) + offset if offset < 0 else offset - 1)
        if not lines:
            return "[The file is empty.]"
        if start >= len(lines):
            raise ToolError(f"{given} has only {len(lines):,} lines.")
        last = min(len(lines), start + limit) if limit and limit > 0 else len(lines)
        end, size = start + 1, len(lines[start])
        while end < last and (size := size + len(lines[end])) <= MAX_READ_CHARACTERS:
            end += 1
        chosen = b"".join(lines[start:end])
        text, remarks = chosen.decode(errors="replace"), []
        if len(text) > MAX_READ_CHARACTERS:
            remarks.append(f"Line {end} has {len(text):,} characters, and is cut.")
        if not _is_utf8(chosen):
            remarks.append("The file is not UTF-8: \ufffd stands for bytes that cannot be shown.")
        if start or end < len(lines):
            remarks.append(f"Lines {start + 1}-{end} of {len(lines)}.")
        if end < len(lines):
            remarks.append(f"Read on with offset={end + 1}.")
        return text[:MAX_READ_CHARACTERS].removesuffix("\n") + f"\n[{' '.join(remarks)}]" if remarks else text

    def write(self, given: str, text: str) -> str:
        if given.rstrip().endswith("/"):
            raise ToolError(f"{given} names a folder. Give a file's path: its folders are made as needed.")
        path, content = self._folder.resolve(given, write=True), text.encode(errors="replace")
        with explained("write", given), self._folder.parent(path, create=True), self._locked(path):
            mode = None
            with suppress(FileNotFoundError):
                found = self._current(path, given)[1]
                mode, changed = found.st_mode, max(found.st_mtime, found.st_ctime)
                if _key(path) not in self._notes and self._shared_since is not None and changed > self._shared_since:
                    raise ToolError(f"{given} was changed by someone else while you worked. Read it, then write again.")
            self._save(path, content, mode)
        return f"{'Created' if mode is None else 'Replaced'} {shown(path)} ({len(content):,} bytes)."

    def edit(self, given: str, old: str, new: str) -> str:
        """Replace the one place that holds `old`. All other bytes stay, and `new` takes the file's line ends."""
        path = self._folder.resolve(given, write=True)
        with explained("edit", given), self._locked(path):
            content, found = self._current(path, given)
            _require_text(content, given)
            if not (old + new).isascii() and not _is_utf8(content):
                raise ToolError(f"{given} is not UTF-8, so only ASCII text can be edited in it.")
            start, end = _locate(content, old.removeprefix("\ufeff").encode(errors="replace"), given)
            nearest = _LINE_END.search(content, start) or _LINE_END.search(content)
            lines = _LINE_END.split(new.removeprefix("\ufeff").encode(errors="replace"))
            edited = content[:start] + (nearest[0] if nearest else b"\n").join(lines) + content[end:]
            if edited == content:
                raise ToolError("old and new are the same, so nothing changed.")
            self._save(path, edited, found.st_mode)
        return f"Edited {shown(path)} at line {_line_number(content, start)}."

    @contextmanager
    def _locked(self, path: str) -> Iterator[None]:
        with locked(os.path.dirname(self._folder.prefix + path)):
            yield

    def _current(self, path: str, given: str) -> tuple[bytes, os.stat_result]:
        """A file that is about to be replaced, provided that it is as this goal last saw it."""
        with self._folder.open(path) as file:
            content, found = file.read(MAX_FILE_BYTES + 1), os.fstat(file.fileno())
        if not found.st_mode & 0o222:
            raise ToolError(f"{given} is marked read-only.")
        if _key(path) in self._notes and self._notes[_key(path)] != _digest(content):
            raise ToolError(f"{given} has changed since you last saw it. Read it again, then redo your change.")
        return content, found

    def _save(self, path: str, content: bytes, mode: int | None) -> None:
        self._write(path, content, mode)
        self._notes[_key(path)] = _digest(content)


def _key(path: str) -> str:
    return f"file:{shown(path)}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content[: MAX_FILE_BYTES + 1]).hexdigest()[:16]


def _is_utf8(content: bytes) -> bool:
    return content.isascii() or content.decode(errors="replace").encode() == content


def _require_text(content: bytes, given: str) -> None:
    if len(content) > MAX_FILE_BYTES:
        raise ToolError(f"{given} is too large: the limit is {MAX_FILE_BYTES // 1_000_000} MB.")
    if b"\0" in content:
        raise ToolError(f"{given} is binary or UTF-16 ({len(content):,} bytes), not UTF-8 text.")


def _line_number(content: bytes, position: int) -> int:
    return len((content[:position] + b".").splitlines())


def _locate(content: bytes, old: bytes, given: str) -> tuple[int, int]:
    """The span of the only match, where any line end matches any other."""
    if not old:
        raise ToolError("old is empty. Give the exact text to replace, or use write_file.")
    pattern = re.compile(rb"(?>\r\n|\r|(?<!\r)\n)".join(map(re.escape, _LINE_END.split(old))))
    matches: list[re.Match[bytes]] = []
    while len(matches) < 10 and (match := pattern.search(content, matches[-1].start() + 1 if matches else 0)):
        matches.append(match)
    if len(matches) == 1:
        return matches[0].span()
    if matches:
        places = ", ".join(dict.fromkeys(str(_line_number(content, match.start())) for match in matches))
        raise ToolError(f"old occurs more than once in {given} (line {places}). Add nearby text to make it unique.")
    raise ToolError(f"old is not in {given}. It must match exactly, spaces included. {_nearest(content, old)}")


def _nearest(content: bytes, old: bytes) -> str:
    lines, wanted = (side.decode("utf-8-sig", errors="replace").splitlines() for side in (content[:500_000], old))
    stripped = [line.strip()[:200] for line in lines]
    first = next((line.strip()[:200] for line in wanted if line.strip()), "")
    if not first or not (close := get_close_matches(first, set(stripped), n=1)):
        return "Read the file again."
    start = stripped.index(close[0])
    return f"The closest text is at line {start + 1}:\n" + "\n".join(lines[start : start + len(wanted)])[:2000]
