"""Which files of a workspace count: all but what git ignores, caches and virtualenvs."""

import os
import stat
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from goalagent.base.errors import TooLargeError
from goalagent.workspace.folder import TEMPORARY, Folder
from goalagent.workspace.globs import Globs, parse_ignore_file

MAX_FILES = 500_000

CACHES = frozenset(
    {
        *(".git", ".hg", ".svn", ".jj", ".cache", ".gradle", ".next", ".turbo", "node_modules", "__pycache__"),
        *(".venv", ".tox", ".nox", ".hypothesis", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"),
    }
)
CACHE_MARKERS = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"})
"""What gives away a virtualenv or a cache, whatever its name."""
_LITTER = frozenset({".git", ".DS_Store", ".coverage"})
_MAX_IGNORE_BYTES = 1_000_000


@dataclass(slots=True)
class Ignores:
    """What a scan left out. A later scan that is given these is blind to the same paths, and to no others."""

    outer: list[tuple[str, str]] = field(default_factory=list)
    """Ignore files from outside the tree, weakest first, each with the root's path from where its patterns start."""
    inner: dict[str, str] = field(default_factory=dict)
    """The `.gitignore` of each folder."""
    skipped: list[str] = field(default_factory=list)
    """Virtualenvs, caches and unreadable folders."""


class Scan:
    """A walk over the files that count. Those in `known` count whatever the rules say, as tracked files do in git.

    With `ignores`, the ignore files now on disk are not read: editing one cannot hide a change.
    """

    def __init__(self, folder: Folder, ignores: Ignores | None = None, known: Collection[str] = ()) -> None:
        self._folder = folder
        self._live = ignores is None
        if ignores is None:
            ignores, known = _ask_git(folder.root)
        self.ignores = ignores
        self.empty: list[str] = []
        """Folders with no file of their own that counts."""
        self._known = known
        self._skipped = frozenset(ignores.skipped)
        self._chains: dict[str, list[tuple[str, int, Globs]]] = {}

    def files(self, start: str = "") -> Iterator[tuple[str, bool]]:
        """Each file or link under `start`, shallowest first, and whether it is a link. Hidden ones are among them."""
        seen: set[str] = set()
        entered: set[str] = set()
        pending = deque([start])
        while pending:
            current = pending.popleft()
            if (entries := self._entries(current, current == start)) is None:
                continue
            entered.add(current)
            before, prefix = len(seen), current and current + "/"
            for entry in entries:
                path = prefix + entry.name
                if entry.is_dir(follow_symlinks=False):
                    if not self._leaves_out(path, True):
                        pending.append(path)
                elif (entry.is_symlink() or entry.is_file()) and not self._leaves_out(path, False):
                    seen.add(path)
                    yield path, entry.is_symlink()
            if len(seen) == before:
                self.empty.append(current)
            if len(seen) + len(entered) > MAX_FILES:
                raise TooLargeError(
                    f"the workspace {self._folder.root} holds over {MAX_FILES:,} files and folders: "
                    "choose a smaller one, or name the bulk in its .gitignore"
                )
        prefix = start and start + "/"
        own = tuple(path + "/" for path in self._folder.own_inside)
        for path in sorted(path for path in self._known if path not in seen and path.startswith(prefix)):
            with suppress(OSError), self._folder.parent(path) as (parent, name):
                mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
                if (stat.S_ISREG(mode) or stat.S_ISLNK(mode)) and not f"{path}/".startswith(own):
                    yield path, stat.S_ISLNK(mode)

    def counts(self, path: str, is_folder: bool = False) -> bool:
        """Whether the walk would reach this path."""
        if not path or path in self._known:
            return True
        return self.counts(path.rpartition("/")[0], True) and not self._leaves_out(path, is_folder)

    def _entries(self, path: str, asked_for: bool) -> list[os.DirEntry[str]] | None:
        with suppress(OSError), os.scandir(self._folder.prefix + path) as listing:
            entries = {entry.name: entry for entry in listing}
            # A marker dropped among protected or known files must not hide what is added beside it.
            marked = not asked_for and not CACHE_MARKERS.isdisjoint(entries)
            if not marked or self._folder.protects(path, True) or path in self._known_folders:
                return [entries[name] for name in sorted(entries)]
        if self._live:
            self.ignores.skipped.append(path)
        return None

    @cached_property
    def _known_folders(self) -> set[str]:
        folders: set[str] = set()
        for path in self._known:
            while (path := path.rpartition("/")[0]) and path not in folders:
                folders.add(path)
        return folders

    def _leaves_out(self, path: str, is_folder: bool) -> bool:
        above, _, name = path.rpartition("/")
        if path in self._folder.own_inside:
            return True
        if is_folder:
            if name in CACHES or name.endswith(".egg-info") or path in self._skipped:
                return True
        elif name in _LITTER or name.startswith(TEMPORARY):
            return True
        for prefix, cut, globs in self._chain(above):
            if (ignored := globs.decide(prefix + path[cut:], is_folder)) is not None:
                # An ignored .env has no other copy, so it is kept in snapshots.
                return ignored and (is_folder or not self._folder.hides(path))
        return False

    def _chain(self, path: str) -> list[tuple[str, int, Globs]]:
        """The ignore files that apply in a folder, strongest first, with how to make a path relative to each."""
        if path not in self._chains:
            if path:
                chain = self._chain(path.rpartition("/")[0])
            else:
                chain = [(prefix, 0, parse_ignore_file(text)) for prefix, text in reversed(self.ignores.outer)]
            prefix = path and path + "/"
            if self._live:
                with suppress(OSError), self._folder.open(prefix + ".gitignore") as file:
                    self.ignores.inner[path] = os.fsdecode(file.read(_MAX_IGNORE_BYTES)).removeprefix("\ufeff")
            if path in self.ignores.inner:
                chain = [("", len(prefix), parse_ignore_file(self.ignores.inner[path])), *chain]
            self._chains[path] = chain
        return self._chains[path]


def _ask_git(root: str) -> tuple[Ignores, Collection[str]]:
    """The outer ignore files and the tracked files of the repository that holds `root`. Nothing of it is run."""
    top = next((each for each in (Path(root), *Path(root).parents) if os.path.lexists(each / ".git")), None)
    if top is None:
        return Ignores(), ()
    from dulwich.config import StackedConfig
    from dulwich.ignore import default_user_ignore_filter_path

    control = top / (_read(top / ".git").removeprefix("gitdir:").strip() or ".git")
    common = control / _read(control / "commondir").strip()
    sources = [(top, common / "info" / "exclude")]
    with suppress(OSError, ValueError):
        sources.insert(0, (top, Path(default_user_ignore_filter_path(StackedConfig.default())).expanduser()))
    sources += [(each, each / ".gitignore") for each in reversed(Path(root).parents) if each.is_relative_to(top)]
    outer = [(_prefix(root, base), text) for base, source in sources if (text := _read(source))]
    if any(prefix and parse_ignore_file(text).covers(prefix[:-1], True) for prefix, text in outer):
        return Ignores(), ()  # The repository ignores the whole workspace, so it has no say in it.
    try:
        index = (control / "index").stat()
    except OSError:
        return Ignores(outer), ()
    return Ignores(outer), _tracked(control / "index", _prefix(root, top), (index.st_ino, index.st_ctime_ns))


def _prefix(root: str, base: Path) -> str:
    return "".join(part + "/" for part in Path(root).relative_to(base).parts)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).removeprefix("\ufeff") if path.is_file() else ""
    except OSError:
        return ""


@lru_cache(maxsize=4)
def _tracked(index: Path, prefix: str, version: object) -> frozenset[str]:
    from dulwich.index import read_index

    try:
        with index.open("rb") as file:
            paths = [os.fsdecode(entry.name) for entry in read_index(file)]
    except Exception:  # An index that dulwich cannot read, for whatever reason, only costs the force-added files.
        return frozenset()
    inside = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
    return frozenset(path for path in inside if {"", "..", ".git"}.isdisjoint(path.split("/")))
