"""Patterns as in `.gitignore`."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from goalagent.base.errors import InvalidValueError

_ESCAPE = re.compile(r"\\(.)")
_TRAILING_SPACE = re.compile(r"(?<!\\) +$")


class Globs:
    """Patterns joined into a few expressions, since every file of a workspace is tried against all of them."""

    def __init__(self, lines: Iterable[str], *, ignore_case: bool = False) -> None:
        self._positive: list[bool] = []
        branches: dict[tuple[bool, bool], list[str]] = {}
        for line in lines:
            pattern = _TRAILING_SPACE.sub("", line).removeprefix("!")
            if line.startswith("#") or not pattern.strip("/"):
                continue
            anchored = "/" in pattern.rstrip("/")
            branch = rf"{_translate(pattern.strip('/'), anchored)}\Z(?P<n{len(self._positive)}>)"
            self._positive.append(not line.startswith("!"))
            for is_folder in (True,) if pattern.endswith("/") else (True, False):
                branches.setdefault((is_folder, anchored), []).append(branch)
        self._matchers: dict[bool, list[tuple[bool, Callable[[str], re.Match[str] | None]]]] = {True: [], False: []}
        for (is_folder, anchored), found in branches.items():
            expression = re.compile("|".join(reversed(found)), re.IGNORECASE if ignore_case else 0)
            self._matchers[is_folder].append((anchored, expression.match))
        self._folders = {"": False}

    def decide(self, path: str, is_folder: bool) -> bool | None:
        """What the last pattern that fits this very path says: false for a `!` pattern, and `None` if none fits."""
        if not self._matchers[is_folder]:
            return None
        text, last = path.replace("\n", "\0").replace("/", "\n"), -1
        for anchored, match in self._matchers[is_folder]:
            if found := match(text if anchored else text[text.rfind("\n") + 1 :]):
                last = max(last, int((found.lastgroup or "")[1:]))
        return None if last < 0 else self._positive[last]

    def fitting(self, prefix: str, names: Iterable[str]) -> list[str]:
        """Those of a folder's files that the patterns take in."""
        if self.covers(prefix[:-1], True):
            return list(names)
        return [name for name in names if self.decide(prefix + name, False)] if self._matchers[False] else []

    def covers(self, path: str, is_folder: bool = False) -> bool:
        """Whether the patterns take in this path, or a folder above it."""
        if is_folder and path in self._folders:
            return self._folders[path]
        covered = self.covers(path.rpartition("/")[0], True) or bool(self.decide(path, is_folder))
        if is_folder:
            self._folders[path] = covered
        return covered


def _translate(pattern: str, anchored: bool) -> str:
    """An expression for a path with newlines for slashes: so `fnmatch`'s wildcards stay within one name."""
    if not anchored:
        return _translate_name(pattern)
    *folders, name = re.sub(r"(?<![^/])(\*\*/)+", "**/", pattern).split("/")
    start = "".join(r"(?:.+\n)*" if folder == "**" else _translate_name(folder) + r"\n" for folder in folders)
    return start + ("(?s:.+)" if name == "**" else _translate_name(name))


def _translate_name(glob: str) -> str:
    plain = _ESCAPE.sub(lambda match: f"[{match[1]}]" if match[1] in "*?[" else match[1], glob.replace("[^", "[!"))
    return fnmatch.translate(plain)[len("(?s:") : -len(r")\Z")]


@lru_cache(maxsize=1024)
def parse_ignore_file(text: str) -> Globs:
    return Globs(text.replace("\r\n", "\n").split("\n"))


def clean_globs(globs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], root: str) -> tuple[str, ...]:
    """Patterns as users type them, rewritten as lines of a `.gitignore` at `root`."""
    cleaned = [_clean(glob, root) for glob in ([globs] if isinstance(globs, str | os.PathLike) else globs)]
    return tuple(each for glob in cleaned for each in (glob, *(t for t in link_target(glob, root) if t not in cleaned)))


def link_target(glob: str, root: str) -> list[str]:
    """A pattern that spells a path through a link means the place where that leads too, if it is in the workspace."""
    literal = re.match(r"[^*?[\\!]*(?=/|$)", glob.strip("/"))
    if not literal or not literal[0]:
        return []
    named, prefix = os.path.join(root, literal[0]), root.rstrip("/") + "/"
    if (real := os.path.realpath(named)) == named or not real.startswith(prefix):
        return []
    return ["/" + re.sub(r"[*?[]", r"[\g<0>]", real.removeprefix(prefix)) + glob.lstrip("/")[literal.end() :]]


def _clean(glob: str | os.PathLike[str], root: str) -> str:
    typed = os.fspath(glob).strip() if isinstance(glob, str | os.PathLike) else ""
    sign, pattern = ("!", typed[1:]) if typed.startswith("!") else ("", typed)
    if not pattern or not pattern.isprintable():
        raise InvalidValueError(f"{glob!r} is not a pattern: write one as in .gitignore, such as tests/ or *.lock")
    pattern = os.path.expanduser(re.sub(r"\\(?=[\w.]|\*\*|$)", "/", pattern))  # Backslashes as typed on Windows.
    end = "/" if pattern.endswith("/") else ""
    if pattern.startswith("/"):
        top = pattern.split("/")[1]
        for full in (os.path.normpath(pattern), os.path.realpath(pattern)):
            if f"{full}/".startswith(root.rstrip("/") + "/"):
                pattern = "./" + os.path.relpath(full, root)
                break
        else:
            # "/build" starts at the workspace, as in .gitignore; a path that exists only outside it is a mistake.
            if pattern.count("/") > 2 and os.path.exists(pattern) and not os.path.lexists(os.path.join(root, top)):
                raise InvalidValueError(f"the pattern {typed} lies outside the workspace {root}")
    anchored = "/" in pattern.rstrip("/") or pattern.startswith("./")
    pattern = os.path.normpath(pattern.lstrip("/"))
    if pattern.split("/")[0] == "..":
        raise InvalidValueError(f"the pattern {typed} lies outside the workspace {root}")
    if pattern == ".":
        return sign + "*"
    if "[" in pattern and os.path.lexists(os.path.join(root, pattern)):  # A real name, such as app/[id].
        pattern = pattern.replace("[", "[[]")
    return sign + ("/" if anchored else "") + re.sub("^#", "[#]", pattern) + end
