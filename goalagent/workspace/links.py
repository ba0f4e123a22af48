"""Hard links that make it safe to delete what is too large to copy, such as a virtualenv or a dataset.

Such a file's entry has the file's `identity` for its id. A folder's has that of a stored listing of all that it holds.
Links are kept under `links/` beside the snapshots, each named by an identity. A link shares its content with the file,
so it is no help against a write in place; the identity shows that there has been one.
"""

import heapq
import json
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import TypeAlias

from dulwich.objects import ObjectID

from goalagent.workspace.folder import TEMPORARY, Folder, in_a_line, is_settled
from goalagent.workspace.objects import LISTED, NOT_COPIED, Entry, Files, Repository

MAX_LISTED_FILES = 200_000
MAX_WITNESSES = 5_000

Witnesses: TypeAlias = dict[str, str | int]
"""What stays the same for as long as a folder's listing does."""
_Rows: TypeAlias = dict[str, str | int]
"""By path, the identity of a file or the mode of a folder."""

_UNLISTED: Entry = NOT_COPIED, ObjectID(b"0" * 40)
_INODE = slice(24, None)


def identity(size: int, modified_ns: int, inode: int) -> str:
    """The time of the last change of status is no part of it, since a link moves that."""
    return f"{modified_ns % 2**64:016x}{size % 2**32:08x}{inode % 2**64:016x}"


def is_bulk(entry: Entry | None) -> bool:
    return entry is not None and entry[0] in (NOT_COPIED, LISTED)


class Links:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._prefix = f"{repository.path}/links/"

    def survey(self, folder: Folder, path: str, apart: Callable[[str], bool]) -> tuple[Entry | None, Witnesses]:
        """What is at a path, less the files that are recorded `apart`. A folder with no others is as good as gone."""
        try:
            with folder.parent(path) as (parent, name):
                found = os.lstat(name, dir_fd=parent)
        except OSError:
            return None, {}
        if not stat.S_ISDIR(found.st_mode):
            return (NOT_COPIED, ObjectID(_identity(found).encode())), {}
        started = time.time_ns()
        most = MAX_LISTED_FILES if found.st_dev == self._repository.path.stat().st_dev else 0
        folders, files, empty = _walk(folder, path, found, apart, most)
        entry: Entry | None = None
        if len(files) > most:
            entry, files = _UNLISTED, {}
        elif files:
            rows: _Rows = {each: name for each, (_, name) in files.items()}
            for each in {*empty, *(file.rpartition("/")[0] for file in files)}:
                while each in folders and each not in rows:
                    rows[each], each = stat.S_IMODE(folders[each].st_mode), each.rpartition("/")[0]
            entry = self._listing(rows)
        if not all(is_settled(each.st_ctime_ns, started) for each in folders.values()):
            return entry, {}
        largest: Witnesses = {each: files[each][1] for each in heapq.nlargest(MAX_WITNESSES, files, files.__getitem__)}
        return entry, largest | {each: found.st_ctime_ns for each, found in folders.items()}

    def keep(self, folder: Folder, files: Files) -> bool:
        """Link what is bulk among these, as far as the file system allows. Says whether any of it was new."""
        new = False
        for path, entry in files.items():
            if not is_bulk(entry) or os.path.lexists(mark := self._prefix + _mark(entry)):
                continue
            new = True
            os.makedirs(self._prefix, exist_ok=True)
            for each, name in self._files(path, entry).items():
                with suppress(OSError):
                    os.link(folder.prefix + each, self._prefix + name, follow_symlinks=False)
            if entry[0] == LISTED:
                open(mark, "x").close()
        return new

    def intact(self, path: str, entry: Entry | None) -> bool:
        """Whether any bulk in this entry can be had as it was."""
        return entry != _UNLISTED and all(self._held(name) == name for name in self._files(path, entry).values())

    def clear(self, folder: Folder, path: str, now: Entry | None, wanted: Entry | None) -> bool:
        """Remove the bulk that is not wanted, if it and all that is wanted are linked and unchanged. Says if so."""
        if _UNLISTED in (now, wanted):
            return False
        have, want = self._rows(path, now), self._rows(path, wanted)
        extra = {each: row for each, row in have.items() if want.get(each) != row}
        needed = (*extra.values(), *(row for each, row in want.items() if have.get(each) != row))
        if not all(self._held(row) == row for row in needed if isinstance(row, str)):
            return False
        for each in sorted(extra, reverse=True):
            with suppress(OSError), folder.parent(each) as (parent, name):
                if isinstance(extra[each], int):
                    shutil.rmtree(f"{name}/__pycache__", ignore_errors=True, dir_fd=parent)
                    os.rmdir(name, dir_fd=parent)
                elif _identity(os.lstat(name, dir_fd=parent)) == extra[each]:
                    os.unlink(name, dir_fd=parent)
        return True

    def bring_back(self, folder: Folder, path: str, now: Entry | None, wanted: Entry | None) -> None:
        """Put in what is wanted and missing. Nothing is replaced."""
        have = self._rows(path, now)
        missing = {each: row for each, row in self._rows(path, wanted).items() if have.get(each) != row}
        self._place(folder, missing)

    def separate(self, folder: Folder, wanted: Files, now: Files, spared: Collection[str]) -> None:
        """A file that came back may only have been moved, to where no scan looks. What is there becomes a copy.

        Or a write to either would change both. The `spared` files and folders have the user's own links.
        """
        back: dict[str, str] = {}
        for path, entry in wanted.items():
            had = self._files(path, now.get(path))
            back |= {each: name for each, name in self._files(path, entry).items() if had.get(each) != name}
        shared = {}
        for each, name in back.items():
            with suppress(OSError):
                found = os.lstat(folder.prefix + each)
                if _identity(found)[_INODE] == name[_INODE] and found.st_nlink > 2 and stat.S_ISREG(found.st_mode):
                    shared[found.st_ino] = found
        if not shared:
            return
        own = {each for path, entry in wanted.items() for each in self._files(path, entry)}
        for path in list(_names(folder, shared, {*spared, *own, *folder.own_inside})):
            temporary = os.path.join(os.path.dirname(path), TEMPORARY + secrets.token_hex(8))
            with suppress(OSError):
                try:
                    open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)).close()
                    found = os.lstat(path)
                    with suppress(OSError):  # Only root may give a file away.
                        os.chown(temporary, found.st_uid, found.st_gid)
                    shutil.copy2(path, temporary)
                    os.rename(temporary, path)
                finally:
                    os.unlink(temporary)

    def without(self, path: str, entries: list[Entry | None], file: str) -> list[Entry | None] | None:
        """A folder's listings once a file in it is recorded apart, or `None` if they differ on that file."""
        listings = [self._rows(path, entry) for entry in entries]
        if len({rows.get(file) for rows in listings}) > 1:
            return None
        found = list(entries)
        for place, rows in enumerate(listings):
            if isinstance(rows.get(path), int):
                each = file
                while each and not any(other.startswith(f"{each}/") for other in rows):
                    rows.pop(each, None)
                    each = each.rpartition("/")[0]
                found[place] = self._listing(rows) if any(isinstance(row, str) for row in rows.values()) else None
        return found

    def _listing(self, rows: _Rows) -> Entry:
        entry = LISTED, self._repository.add(json.dumps(rows, sort_keys=True).encode(), ())
        self._repository.flush()
        return entry

    def copy_out(self, files: Files, now: Files, root: str) -> None:
        """Put the linked files that are not among those there `now` into a folder of goalagent's own."""
        for path, entry in files.items():
            present = _inodes(self._files(path, now.get(path)).values())
            names = self._files(path, entry).items()
            if gone := {each: name for each, name in names if name[_INODE] not in present and self._held(name)}:
                os.makedirs(root, mode=0o700, exist_ok=True)
                self._place(Folder(root, (), (), ()), dict(gone))

    def _place(self, folder: Folder, rows: _Rows) -> None:
        for each, row in sorted(rows.items()):
            if isinstance(row, int) or self._held(row):
                with suppress(OSError), folder.parent(each, create=True) as (parent, name):
                    if isinstance(row, int):
                        os.mkdir(name, 0o700, dir_fd=parent)
                    else:
                        os.link(self._prefix + row, name, dst_dir_fd=parent, follow_symlinks=False)
        for each, row in sorted(rows.items(), reverse=True):  # Last, since a folder may be read-only.
            if isinstance(row, int):
                with suppress(OSError), folder.parent(each + "/") as (parent, _):
                    os.fchmod(parent, row)

    def describe(self, folder: Folder, path: str, old: Entry | None, new: Entry | None) -> str:
        """A line on a change to bulk, which says what of it cannot be undone."""
        was, now = self._files(path, old), self._files(path, new)
        kind = "added" if old is None else "deleted" if new is None else "changed"
        told = f"{in_a_line(path)} was {kind}"
        if all(entry is None or entry[0] == LISTED for entry in (old, new)):
            counts = {
                "deleted": len(was.keys() - now.keys()),
                "changed": sum(now.get(each, name) != name for each, name in was.items()),
                "added": len(now.keys() - was.keys()),
            }
            told += f" (files: {', '.join(f'{count:,} {how}' for how, count in counts.items() if count) or 'the same'})"
        gone = [(each, name) for each, name in was.items() if now.get(each) != name]
        lost = sum(name not in (self._held(name), _identity_at(folder.prefix + each)) for each, name in gone)
        if old == _UNLISTED or lost == len(was) > 0:
            return f"{told}, and there is no copy of it as it was\n"
        return f"{told}, and there is no copy of {lost:,} as before\n" if lost else f"{told}\n"

    def release(self, root: str, watched: Collection[Entry], edits: Iterable[tuple[str, Entry, Entry | None]]) -> None:
        """Drop all links but those to files that are `watched`, or that an edit took from a path and are not back."""
        if not os.path.isdir(self._prefix) or not (names := os.listdir(self._prefix)):
            return
        is_real = cache(lambda above: os.path.realpath(above) == above)
        marks, needed = set(map(_mark, watched)), {n[_INODE] for e in watched for n in self._files("", e).values()}
        unsure = _inodes(names) - needed
        for path, old, new in edits:
            left = self._files(path, new)
            for each, name in self._files(path, old).items():
                if (inode := name[_INODE]) in unsure and left.get(each, "")[_INODE] != inode:
                    full = os.path.join(root, each)
                    if (_identity_at(full) or "")[_INODE] != inode or not is_real(os.path.dirname(full)):
                        needed.add(inode)
        for name in sorted(names):  # Marks sort first, so a crash leaves none without its links.
            if name not in marks and name[_INODE] not in needed:
                os.unlink(self._prefix + name)

    def _held(self, name: str) -> str | None:
        """The present identity of the file that was linked under this name."""
        found = _identity_at(self._prefix + name)
        return found if found and found[_INODE] == name[_INODE] else None

    def _rows(self, path: str, entry: Entry | None) -> _Rows:
        if entry is None or entry == _UNLISTED or not is_bulk(entry):
            return {}
        return json.loads(self._repository.read(entry[1])) if entry[0] == LISTED else {path: entry[1].decode()}

    def _files(self, path: str, entry: Entry | None) -> dict[str, str]:
        return {each: row for each, row in self._rows(path, entry).items() if isinstance(row, str)}


def still_hold(folder: Folder, witnesses: Witnesses) -> bool:
    try:
        for path, was in witnesses.items():
            found = os.lstat(folder.prefix + path)
            if was != (found.st_ctime_ns if isinstance(was, int) else _identity(found)):
                return False
    except OSError:
        return False
    return bool(witnesses)


def _walk(
    folder: Folder, top: str, found: os.stat_result, apart: Callable[[str], bool], most: int
) -> tuple[dict[str, os.stat_result], dict[str, tuple[int, str]], list[str]]:
    """The folders, each file's size and identity, and the empty folders. It stops once there are over `most` files."""
    folders, files, empty, pending = {top: found}, {}, [], [top]
    while pending:
        current, entries = pending.pop(), None
        with suppress(OSError), os.scandir(folder.prefix + current) as listing:
            entries = list(listing)
        empty += [current] * (entries == [])
        for entry in entries or ():
            path = f"{current}/{entry.name}"
            if entry.name == "__pycache__" or path in folder.own_inside:
                continue
            with suppress(OSError):
                if stat.S_ISDIR((found := entry.stat(follow_symlinks=False)).st_mode):
                    folders[path] = found
                    pending.append(path)
                elif (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)) and not apart(path):
                    files[path] = found.st_size, _identity(found)
            if len(files) > most:
                return folders, files, empty
    return folders, files, empty


def _names(folder: Folder, files: dict[int, os.stat_result], spared: set[str]) -> Iterator[str]:
    """The full paths in a workspace of these files, which are given by inode."""
    pending = [""]
    while pending:
        with suppress(OSError), os.scandir(folder.prefix + (prefix := pending.pop())) as listing:
            for entry in listing:
                if prefix + entry.name in spared:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{prefix}{entry.name}/")
                elif entry.inode() in files and os.path.samestat(os.lstat(entry), files[entry.inode()]):
                    yield entry.path


def _mark(entry: Entry) -> str:
    """The name whose presence says that an entry is linked."""
    return "-" * (entry[0] == LISTED) + entry[1].decode()


def _identity(found: os.stat_result) -> str:
    return identity(found.st_size, found.st_mtime_ns, found.st_ino)


def _identity_at(path: str) -> str | None:
    try:
        return _identity(os.lstat(path))
    except OSError:
        return None


def _inodes(names: Iterable[str]) -> set[str]:
    return {name[_INODE] for name in names}
