"""Which files of a workspace count: all but what git ignores, caches and virtualenvs."""

import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path

from goalagent.base.errors import TooLargeError
from goalagent.workspace.folder import IGNORE_CASE, TEMPORARY, Folder
from goalagent.workspace.globs import Globs, parse_ignore_file

MAX_FILES = 500_000

CACHES = frozenset(
    {
        *(".git", ".hg", ".svn", ".jj", ".cache", ".gradle", ".next", ".turbo", "node_modules", "__pycache__"),
        *(".venv", ".tox", ".nox", ".hypothesis", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"),
    }
)
_NODE_MODULES = "node_modules"
_ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta"})
CACHE_MARKERS = _ENVIRONMENT_MARKERS | {"CACHEDIR.TAG"}
"""What gives away a virtualenv or a cache, whatever its name."""
_LITTER = frozenset({".git", ".DS_Store", ".coverage"})
_MAX_IGNORE_BYTES = 1_000_000
# Where git ignores these, they are taken to be made by a build or a test run.
_BUILT = frozenset({"build", "_build", "dist", "target", "out", "obj", "coverage", "htmlcov"})
_BY_PRODUCTS = (".log", ".pyc", ".o", ".obj", ".class", ".swp", ".pid", ".tsbuildinfo")
SMALL_FILE_BYTES, SMALL_TOTAL_BYTES = 10_000_000, 200_000_000
SMALL_FOLDER_FILES, SMALL_TOTAL_FILES = 1_000, 5_000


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

    A scan for `keeping` also takes in the ignored files that are protected and, if it is the first, the small ones.
    """

    def __init__(
        self, folder: Folder, ignores: Ignores | None = None, known: Collection[str] = (), *, keeping: bool = False
    ) -> None:
        self._keeping = keeping
        self._ignored: list[tuple[str, bool]] = []
        self._passed_through: set[str] = set()
        """Folders that are left out, and are entered only to reach what is protected."""
        self._folder = folder
        self._live = ignores is None
        if ignores is None:
            ignores, known = _ask_git(folder.root)
        self.ignores = ignores
        self.empty: list[str] = []
        """Folders with no file of their own that counts."""
        self.uncopied: list[str] = []
        """Of a first scan for keeping: installed packages, and the ignored files and folders too large to copy."""
        self._known = known
        self._skipped = frozenset(ignores.skipped)
        self._chains: dict[str, list[tuple[str, int, Globs]]] = {}

    def files(self, start: str = "") -> Iterator[tuple[str, list[str]]]:
        """The files and links under `start`, hidden ones too, as names after a prefix. Shallow folders come first."""
        found: dict[str, list[str]] = {}
        pending, size, met = deque([start]), 0, 0
        known, own = self._known, self._folder.own_inside
        while pending:
            current = pending.popleft()
            if (entries := self._entries(current, current == start)) is None:
                continue
            names, prefix = [], current and current + "/"
            for name in sorted(entries):
                entry, path = entries[name], prefix + name
                if entry.is_file(follow_symlinks=False) or entry.is_symlink():
                    if path in known and path not in own:
                        met += 1
                    elif self._leaves_out(path, False):
                        continue
                    names.append(name)
                elif entry.is_dir(follow_symlinks=False) and not self._leaves_out(path, True):
                    pending.append(path)
            if (size := size + len(names) + 1) > MAX_FILES:
                advice = "choose a smaller one, or name the bulk in its .gitignore and do not protect it"
                raise TooLargeError(
                    f"the workspace {self._folder.root} holds over {MAX_FILES:,} files and folders: "
                    + (advice if self._live else "move out or delete what has been added")
                )
            if names:
                yield prefix, found.setdefault(prefix, names)
            else:
                self.empty.append(current)
        if others := {*self._small_ignored(), *(known if met < len(known) else ())}:
            others.difference_update(prefix + name for prefix, names in found.items() for name in names)
        prefix, inside_own = start and start + "/", tuple(path + "/" for path in own)
        others = {path for path in others if path.startswith(prefix) and not f"{path}/".startswith(inside_own)}
        yield from by_folder(filter(self._folder.holds, others))

    def _small_ignored(self) -> Iterator[str]:
        """A command can delete an ignored file as easily as any other, and git has no copy of it."""
        files_left, bytes_left = SMALL_TOTAL_FILES, SMALL_TOTAL_BYTES
        for ignored, is_folder in sorted(self._ignored, key=lambda each: each[1]):
            most = min(SMALL_FOLDER_FILES, files_left)
            paths = list(islice(self._inside(ignored), most + 1)) if is_folder else [ignored]
            if len(paths) > most:
                self.uncopied.append(ignored)
                continue
            for path in paths:
                with suppress(OSError):
                    if (size := os.lstat(self._folder.prefix + path).st_size) <= min(SMALL_FILE_BYTES, bytes_left):
                        files_left, bytes_left = files_left - 1, bytes_left - size
                        yield path
                    else:
                        self.uncopied.append(path)

    def _inside(self, ignored: str) -> Iterator[str]:
        for current, folders, files in os.walk(self._folder.prefix + ignored):
            here = current.removeprefix(self._folder.prefix)
            if not CACHE_MARKERS.isdisjoint((*folders, *files)):
                self._note_environment(here)
                folders.clear()
                continue
            self.uncopied += [f"{here}/{name}" for name in folders if name in (".venv", _NODE_MODULES)]
            folders[:] = sorted(name for name in folders if not (_is_cache(name, True) or _is_built(name, True)))
            names = sorted(name for name in files if not (_is_cache(name, False) or _is_built(name, False)))
            yield from (f"{here}/{name}" for name in names)

    def counts(self, path: str, is_folder: bool = False) -> bool:
        """Whether the walk would reach this path."""
        if not path or path in self._known:
            return True
        return self.counts(path.rpartition("/")[0], True) and not self._leaves_out(path, is_folder)

    def _entries(self, path: str, asked_for: bool) -> dict[str, os.DirEntry[str]] | None:
        with suppress(OSError), os.scandir(self._folder.prefix + path) as listing:
            entries = {entry.name: entry for entry in listing}
            # A marker dropped among protected or known files must not hide what is added beside it.
            marked = not asked_for and not entries.keys().isdisjoint(CACHE_MARKERS)
            wanted = not marked or self._folder.protects(path, True) or path in self._known_folders
            if wanted or self._guards(path, True, disposable=True):
                return entries
        if self._live:
            self.ignores.skipped.append(path)
            self._note_environment(path)
        return None

    def _note_environment(self, path: str) -> bool:
        markers = (f"{self._folder.prefix}{path}/{name}" for name in _ENVIRONMENT_MARKERS)
        found = path.rpartition("/")[2] == _NODE_MODULES or any(map(os.path.lexists, markers))
        self.uncopied += [path] * found
        return found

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
        cache = _is_cache(name, is_folder) or (is_folder and path in self._skipped)
        if not (cache or above in self._passed_through or self._is_ignored(path, above, is_folder)):
            return False
        disposable = cache or _is_built(name, is_folder)
        if self._guards(path, is_folder, disposable):
            return False
        if self._keeping and self._live and not (is_folder and self._note_environment(path)) and not disposable:
            self._ignored.append((path, is_folder))
        return True

    def _guards(self, path: str, is_folder: bool, disposable: bool) -> bool:
        """Whether a path that would be left out is protected, or leads to one that is. A cache must be named for it."""
        if not self._keeping or not self._folder.protect:
            return False
        names, ways = _names_and_ways(self._folder.protect)
        name = path.rpartition("/")[2]
        if name == ".git" or (disposable and not names.decide(name, is_folder)):
            return False
        if self._folder.protects(path, is_folder):
            return True
        if is_folder and ways.decide(path, True):
            self._passed_through.add(path)
        return path in self._passed_through

    def _is_ignored(self, path: str, above: str, is_folder: bool) -> bool:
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


def by_folder(paths: Iterable[str]) -> Iterable[tuple[str, list[str]]]:
    """Paths in the form that `Scan.files` gives them."""
    found: dict[str, list[str]] = {}
    for path in sorted(paths):
        cut = path.rfind("/") + 1
        found.setdefault(path[:cut], []).append(path[cut:])
    return found.items()


def _is_cache(name: str, is_folder: bool) -> bool:
    return name in CACHES or name.endswith(".egg-info") if is_folder else name in _LITTER or name.startswith(TEMPORARY)


def _is_built(name: str, is_folder: bool) -> bool:
    return name in _BUILT if is_folder else name.endswith(_BY_PRODUCTS)


@lru_cache(maxsize=32)
def _names_and_ways(patterns: tuple[str, ...]) -> tuple[Globs, Globs]:
    """The names that patterns spell out, and the folders on the way to what they match."""
    split = [each.strip("/").split("/") for each in patterns if not each.startswith("!")]
    names = [name for parts in split for name in parts if name.strip("*")]
    ways = ["/" + "/".join(parts[:end]) for parts in split if parts[0] != "**" for end in range(1, len(parts))]
    return Globs(names, ignore_case=IGNORE_CASE), Globs(ways, ignore_case=IGNORE_CASE)


def unmatched(folder: Folder, patterns: tuple[str, ...]) -> list[str]:
    """The patterns, other than exceptions, that match nothing. A cache is searched only if one of them names it."""
    left = {each: Globs([each], ignore_case=IGNORE_CASE) for each in patterns if not each.startswith("!")}
    names, count = _names_and_ways(patterns)[0], 0
    for current, folders, files in os.walk(folder.prefix):
        prefix = os.path.join(current, "").removeprefix(folder.prefix)
        found = [(prefix + name, True) for name in folders] + [(prefix + name, False) for name in files]
        left = {pattern: globs for pattern, globs in left.items() if not any(globs.decide(*each) for each in found)}
        if not left or (count := count + len(found)) > MAX_FILES:
            return []
        folders[:] = [name for name in folders if not _is_cache(name, True) or names.decide(name, True)]
    return list(left)


def is_untracked(root: str, path: str) -> bool:
    """Whether git tracks other files of the workspace, but not this one."""
    tracked = _ask_git(root)[1]
    return bool(tracked) and path not in tracked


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
