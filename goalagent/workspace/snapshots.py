"""Taking, comparing and restoring snapshots of a workspace."""

import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from dulwich.objects import Blob, ObjectID

from goalagent.base.errors import NotFoundError, StoreError, TooLargeError
from goalagent.base.home import home
from goalagent.base.text import clip, keep_environment_secrets, scrub
from goalagent.workspace.changes import Change, Restored, unified_diff
from goalagent.workspace.folder import Folder, locked, shown
from goalagent.workspace.objects import NOT_COPIED, Entry, Files, Repository
from goalagent.workspace.scan import Ignores, Scan

MAX_COPIED_BYTES = 100_000_000
MAX_TOTAL_BYTES = 5_000_000_000
MAX_DIFFED_BYTES = 2_000_000
_MOST_DIFFS = 100
_DIFF_CHARACTERS = 6_000
# A file's times move in steps, so one written again within a step looks unchanged. Old disks step in whole seconds.
_FINE_STEP_NS, _COARSE_STEP_NS = 50_000_000, 2_000_000_000
_TOKEN = re.compile(r"[0-9a-f]{12}(-[0-9a-f]{6})*")


@dataclass(frozen=True, slots=True)
class _State:
    files: Files
    ignores: Ignores
    empty: list[str]


@contextmanager
def _repository(root: str) -> Iterator[Repository]:
    path = _location(root)
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(path), closing(Repository(path)) as repository:
            yield repository
    except OSError as error:
        raise StoreError(f"cannot use the snapshots in {path}: {error.strerror or error}") from error


def _location(root: str) -> Path:
    return home() / "snapshots" / hashlib.sha256(os.fsencode(root)).hexdigest()[:16]


def forget(root: str, tokens: Collection[str]) -> None:
    """Drop these snapshots, and those that `put_back` derived from them. The workspace need not exist any more."""
    if not _location(root).exists():
        return
    with _repository(root) as repository:
        if unwanted := [each for each in repository.tokens() if each in tokens or each.split("-")[0] in tokens]:
            repository.drop(unwanted)


@contextmanager
def open_snapshots(folder: Folder) -> Iterator["Snapshots"]:
    """A workspace's snapshots, for this thread alone."""
    keep_environment_secrets()
    with _repository(folder.root) as repository:
        yield Snapshots(folder, repository)


class Snapshots:
    """`Workspace` gives the contract of each operation."""

    def __init__(self, folder: Folder, repository: Repository) -> None:
        self._folder = folder
        self._repository = repository

    def take(self, since: str | None) -> str:
        return self._save(self._now(self._load(since) if since else None))

    def changes(self, since: str) -> list[Change]:
        before = self._load(since)
        old, new = before.files, self._now(before).files
        paths = _differing(old, new)
        withheld = self._withheld(paths, old, new)
        # Changes to protected files matter most, so they are the last to lose their diffs.
        diffed = set(sorted(paths, key=lambda path: not self._folder.protects(path))[:_MOST_DIFFS]) - withheld
        return [
            Change(
                shown(path),
                "added" if path not in old else "modified" if path in new else "deleted",
                self._folder.protects(path),
                "" if path in withheld or path not in new else f"{new[path][1][:20].decode()}{new[path][0]:o}",
                clip(self._diff(path, old.get(path), new.get(path)), _DIFF_CHARACTERS) if path in diffed else "",
            )
            for path in paths
        ]

    def diff(self, since: str, until: str | None) -> str:
        before = self._load(since)
        old, new = before.files, self._seen_like(before, until) if until else self._now(before).files
        paths = _differing(old, new)
        withheld = self._withheld(paths, old, new)
        return "".join(
            f"File {shown(path)} differs; its content is hidden\n"
            if path in withheld
            else self._diff(path, old.get(path), new.get(path)) or f"Binary or large file {shown(path)} differs\n"
            for path in paths
        )

    def put_back(self, since: str, wanted: Collection[str]) -> str:
        before = self._load(since)
        now = self._now(before)
        paths = _differing(before.files, now.files)
        chosen = {path for path in paths if shown(path) in wanted}
        # A file or link may now stand where a folder was, or a folder where a file was.
        above = {folder for path in chosen for folder in _folders_above(path)}
        paths = [path for path in paths if path in above or not chosen.isdisjoint([path, *_folders_above(path)])]
        undo = self._save(now, f"{since}-{secrets.token_hex(3)}")
        self._revert(paths, before, now.files)
        return undo

    def restore(self, since: str, until: str | None) -> Restored:
        before = self._load(since)
        now = self._now(before)
        after = self._seen_like(before, until) if until else now.files
        paths = [path for path in _differing(before.files, after) if now.files.get(path) != before.files.get(path)]
        undo = self._save(now)
        done = self._revert([path for path in paths if now.files.get(path) == after.get(path)], before, now.files)
        return Restored(undo, tuple(map(shown, sorted(done))), tuple(shown(path) for path in paths if path not in done))

    def _save(self, state: _State, token: str = "") -> str:
        token = token or secrets.token_hex(6)
        self._repository.save(token, state.files, json.dumps([asdict(state.ignores), state.empty]).encode())
        return token

    def _load(self, token: str) -> _State:
        with suppress(FileNotFoundError):
            if _TOKEN.fullmatch(token):
                files, message = self._repository.load(token)
                ignores, empty = json.loads(message)
                return _State(files, Ignores(**ignores), empty)
        raise NotFoundError(f"there is no snapshot {token!r:.60} of {self._folder.root} in {home()}")

    def _seen_like(self, before: _State, until: str) -> Files:
        """The files of `until` under the earlier rules. A file is neither added nor deleted by a change of rules."""
        after = self._load(until)
        earlier, later = (Scan(self._folder, state.ignores, state.files) for state in (before, after))
        files = {path: entry for path, entry in after.files.items() if earlier.counts(path)}
        if unseen := [path for path in before.files if not later.counts(path)]:
            now = self._now(before).files
            files.update((path, now[path]) for path in unseen if path in now)
        return files

    def _now(self, like: _State | None) -> _State:
        """The workspace as it is, with its content stored. Only files whose stamp has changed are read."""
        scan = Scan(self._folder, like.ignores, like.files) if like else Scan(self._folder)
        cache, started = self._repository.read_cache(), time.time_ns()
        files: Files = {}
        fresh, unread, total = {}, [], 0
        for path, _ in scan.files():
            try:
                found = os.lstat(self._folder.prefix + path)
            except OSError:
                continue
            stamp = found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino
            if (row := cache.get(path)) and row[0] == stamp:
                fresh[path], files[path] = row, row[1]
                continue
            unread.append((path, stamp))
            total += found.st_size if found.st_size <= MAX_COPIED_BYTES else 0
            if total > MAX_TOTAL_BYTES:
                raise TooLargeError(
                    f"a snapshot of {self._folder.root} would copy over {MAX_TOTAL_BYTES / 1e9:g} GB: "
                    "choose a smaller workspace, or name the bulk in its .gitignore"
                )
        stored = {row[1][1] for row in cache.values()} if unread else set()
        for path, stamp in unread:
            mode, size, _, changed, _ = stamp
            content = self._read(path, mode) if size <= MAX_COPIED_BYTES else None
            if content is None:
                files[path] = NOT_COPIED, ObjectID(hashlib.sha1(repr(stamp).encode()).hexdigest().encode())
            else:
                files[path] = stat.S_IFLNK if stat.S_ISLNK(mode) else mode, self._repository.add(content, stored)
                settled = changed < started - (_FINE_STEP_NS if changed % 1_000_000 else _COARSE_STEP_NS)
                fresh[path] = stamp if settled else None, files[path]
        if unread or len(fresh) != len(cache):
            self._repository.write_cache(fresh)
        return _State(files, scan.ignores, scan.empty)

    def _read(self, path: str, mode: int) -> bytes | None:
        with suppress(OSError):
            if stat.S_ISLNK(mode):
                return os.fsencode(os.readlink(self._folder.prefix + path))
            with self._folder.open(path) as file:
                return file.read()
        return None

    def _withheld(self, paths: list[str], old: Files, new: Files) -> set[str]:
        """Those of `paths` that are hidden, or a copy of a hidden file."""
        if not paths:
            return set()
        ids = {side[path][1] for side in (old, new) for path in paths if path in side} - {Blob.from_string(b"").id}
        secret = {
            sha for side in (old, new) for path, (_, sha) in side.items() if sha in ids and self._folder.hides(path)
        }
        copies = {path for side in (old, new) for path in paths if path in side and side[path][1] in secret}
        return copies.union(filter(self._folder.hides, paths))

    def _diff(self, path: str, old: Entry | None, new: Entry | None) -> str:
        if any(entry and entry[0] == NOT_COPIED for entry in (old, new)):
            return ""
        sides = [self._repository.read(entry[1]) if entry else None for entry in (old, new)]
        if any(side and (len(side) > MAX_DIFFED_BYTES or b"\0" in side) for side in sides):
            return ""
        name = shown(path) if shown(path).isprintable() else json.dumps(shown(path))[1:-1]
        header = f"diff --git a/{name} b/{name}\n"
        if old and new:
            header += f"old mode {old[0]:o}\nnew mode {new[0]:o}\n" if old[0] != new[0] else ""
        elif entry := old or new:
            header += f"{'deleted' if old else 'new'} file mode {entry[0]:o}\n"
        return scrub(header + (unified_diff(name, *sides) if (sides[0] or b"") != (sides[1] or b"") else ""))

    def _revert(self, paths: Iterable[str], before: _State, now: Files) -> set[str]:
        """Make these paths as they were, and return those that now are. Nothing without a copy is replaced."""
        done: set[str] = set()
        for path in sorted(paths, key=before.files.__contains__):  # Removals first, since they clear the way.
            old = before.files.get(path)
            if any(entry and entry[0] == NOT_COPIED for entry in (old, now.get(path))):
                continue
            with suppress(OSError):
                if old:
                    with self._folder.parent(path, create=True) as (parent, name):
                        _remove_if_hollow(parent, name)
                    self._folder.write(path, self._repository.read(old[1]), old[0])
                else:
                    with self._folder.parent(path) as (parent, name):
                        os.unlink(name, dir_fd=parent)
                done.add(path)
        emptied = {folder for path in done - before.files.keys() for folder in _folders_above(path)}
        for path in sorted(emptied.difference(before.empty), reverse=True):
            with suppress(OSError), self._folder.parent(path) as (parent, name):
                os.rmdir(name, dir_fd=parent)
        return done


def _remove_if_hollow(parent: int, name: str) -> None:
    """Remove a folder that holds nothing but folders."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode) and not any(
            files for _, _, files, _ in os.fwalk(name, dir_fd=parent)
        ):
            shutil.rmtree(name, dir_fd=parent)


def _differing(old: Files, new: Files) -> list[str]:
    return sorted([path for path, entry in new.items() if old.get(path) != entry] + list(old.keys() - new.keys()))


def _folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
