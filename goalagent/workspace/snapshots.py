"""Taking, comparing and restoring snapshots of a workspace."""

import hashlib
import json
import marshal
import os
import re
import secrets
import shutil
import sqlite3
import stat
import time
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from pathlib import Path

from dulwich.objects import Blob, ObjectID

from goalagent.base.errors import NotFoundError, StoreError, TooLargeError
from goalagent.base.home import home
from goalagent.base.text import clip, keep_environment_secrets, scrub
from goalagent.workspace import calls
from goalagent.workspace.changes import Change, Restored, unified_diff
from goalagent.workspace.edits import Author, Edit, Edits
from goalagent.workspace.folder import Folder, in_a_line, is_settled, locked, open_regular, shown
from goalagent.workspace.links import Links, identity, is_bulk
from goalagent.workspace.objects import NOT_COPIED, Entry, Files, Repository, Stamps, packed, unpacked
from goalagent.workspace.scan import Ignores, Scan, by_folder

MAX_COPIED_BYTES = 100_000_000
MAX_TOTAL_BYTES = 5_000_000_000
MAX_DIFFED_BYTES = 2_000_000
_MOST_DIFFS = 100
_DIFF_CHARACTERS = 6_000
_stamp = attrgetter("st_mode", "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")
_TOKEN = re.compile(r"[0-9a-f]{12}")


@dataclass(frozen=True, slots=True)
class State:
    files: Files
    ignores: Ignores
    empty: list[str]
    uncopied: list[str] = field(default_factory=list)
    private: dict[str, int] = field(default_factory=dict)
    """The modes of the folders that not everyone may read."""


@contextmanager
def open_repository(root: str) -> Iterator[Repository]:
    """Where a workspace's snapshots are, for this thread alone."""
    keep_environment_secrets()
    path = _location(root)
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(path), closing(Repository(path)) as repository:
            yield repository
    except OSError as error:
        raise StoreError(f"cannot use the snapshots in {path}: {error.strerror or error}") from error


@contextmanager
def open_edits(repository: Repository) -> Iterator[Edits]:
    try:
        with closing(Edits(repository.path)) as edits:
            yield edits
            edits.commit()
    except sqlite3.Error as error:
        raise StoreError(f"cannot use the snapshots in {repository.path}: {error}") from error


def _location(root: str) -> Path:
    return home() / "snapshots" / hashlib.sha256(os.fsencode(root)).hexdigest()[:16]


def undo_key(run: str) -> str:
    """The name under which the edits of a run's last restore are kept."""
    return f"{run}-undo"


def forget(root: str, tokens: Collection[str]) -> None:
    """Drop these snapshots, and the edits of runs that began with them. The workspace need not exist any more."""
    if not _location(root).exists():
        return
    with open_repository(root) as repository, open_edits(repository) as edits:
        if unwanted := [each for each in repository.tokens() if each in tokens]:
            for token in unwanted:
                edits.forget(token)
                edits.forget(undo_key(token))
                shutil.rmtree(repository.path / "earlier" / token, ignore_errors=True)
                for call in calls.under_way(repository.path, token):
                    call.file.unlink()
            edits.commit()
            Links(repository).release(root, *edits.bulk())
            repository.drop(unwanted, edits.contents())


class Snapshots:
    """`Workspace` gives the contract of each operation that it offers."""

    def __init__(self, folder: Folder, repository: Repository) -> None:
        self._folder = folder
        self._repository = repository
        self._links = Links(repository)

    def take(self, since: str | None) -> str:
        return self._save(self.now(self.load(since) if since else None))

    def changes(self, since: str) -> list[Change]:
        before = self.load(since)
        made = self._between(before.files, self.now(before).files)
        return self.described({path: [edit] for path, edit in made.items()})

    def diff(self, since: str, until: str | None) -> str:
        before = self.load(since)
        made = self._between(before.files, self._seen_like(before, until) if until else self.now(before).files)
        return "".join(self.patch(path, edit) for path, edit in made.items())

    def _between(self, old: Files, new: Files) -> dict[str, Edit]:
        paths = differing(old, new)
        withheld = self.withheld(paths, old, new)
        return {path: Edit(old.get(path), new.get(path), hidden=path in withheld) for path in paths}

    def described(self, made: Mapping[str, list[Edit]]) -> list[Change]:
        """A change for each path. Nothing is told of the content of an edit that is hidden, or may be another run's."""
        # Changes to protected files matter most, so they are the last to lose their diffs.
        diffed, changes = set(sorted(made, key=lambda path: not self._folder.protects(path))[:_MOST_DIFFS]), []
        for path, edits in made.items():
            old, new = edits[0].old, edits[-1].new
            told = [each for each in edits if each.author is Author.AGENT and not each.hidden]
            diff = "".join(self._diff(path, each.old, each.new) for each in told) if path in diffed else ""
            changes.append(
                Change(
                    shown(path),
                    "deleted" if new is None else "modified" if old else "added",
                    self._folder.protects(path),
                    f"{new[1][:20].decode()}{new[0]:o}" if new and not edits[-1].hidden else "",
                    clip(diff, _DIFF_CHARACTERS),
                )
            )
        return changes

    def patch(self, path: str, edit: Edit) -> str:
        if edit.hidden:
            return f"File {in_a_line(path)} differs; its content is hidden\n"
        return self._diff(path, edit.old, edit.new) or f"Binary or large file {in_a_line(path)} differs\n"

    def restore(self, since: str, until: str | None) -> Restored:
        before = self.load(since)
        now = self.now(before)
        after = self._seen_like(before, until) if until else now.files
        paths = [path for path in differing(before.files, after) if now.files.get(path) != before.files.get(path)]
        undo = self._save(now)
        wanted = {path: before.files.get(path) for path in paths if now.files.get(path) == after.get(path)}
        with self.keeping_private(before):
            done = self.revert(wanted, now.files, before)
        return Restored(undo, tuple(map(shown, sorted(done))), tuple(shown(path) for path in paths if path not in done))

    def _save(self, state: State) -> str:
        token = secrets.token_hex(6)
        private, prefixes = {}, {path[: path.rfind("/") + 1] for path in (*state.files, *state.uncopied)}
        for path in {folder for prefix in prefixes for folder in folders_above(prefix)}:
            with suppress(OSError):
                if not (mode := stat.S_IMODE(os.lstat(self._folder.prefix + path).st_mode)) & stat.S_IROTH:
                    private[path] = mode
        message = json.dumps([asdict(state.ignores), state.empty, state.uncopied, private])
        self._repository.save(token, state.files, message.encode())
        return token

    def load(self, token: str) -> State:
        with suppress(FileNotFoundError):
            if _TOKEN.fullmatch(token):
                files, message = self._repository.load(token)
                ignores, *rest = json.loads(message)
                return State(files, Ignores(**ignores), *rest)
        raise NotFoundError(f"there is no snapshot {token!r:.60} of {self._folder.root} in {home()}")

    def _seen_like(self, before: State, until: str) -> Files:
        """The files of `until` under the earlier rules. A file is neither added nor deleted by a change of rules."""
        after = self.load(until)
        earlier, later = (Scan(self._folder, state.ignores, state.files, keeping=True) for state in (before, after))
        files = {path: entry for path, entry in after.files.items() if earlier.counts(path)}
        if unseen := [path for path in before.files if not later.counts(path)]:
            now = self.now(before).files
            files.update((path, now[path]) for path in unseen if path in now)
        return files

    def now(self, like: State | None, also: Collection[str] = (), bulk: Container[Entry] = ()) -> State:
        """The workspace as it is, with its content stored.

        The paths in `also` count whatever the rules say. Files that were taken for `bulk` before are so again.
        """
        if like:
            scan = Scan(self._folder, like.ignores, {*like.files, *also} if also else like.files, keeping=True)
        else:
            scan = Scan(self._folder, keeping=True)
        files = self._stored(scan.files(), bulk, whole=True, first=like is None)
        uncopied = set(scan.uncopied).difference(files)
        outermost = sorted(path for path in uncopied if uncopied.isdisjoint(folders_above(path)))
        return State(files, scan.ignores, scan.empty, outermost)

    def entries(self, paths: Collection[str], bulk: Container[Entry]) -> Files:
        """Those of these files that exist, as they are, with their content stored."""
        return self._stored(by_folder(filter(self._folder.holds, paths)), bulk, whole=False) if paths else {}

    def entry(self, path: str) -> Entry | None:
        """The same for one file, without the cost of the cache."""
        if not self._folder.holds(path):
            return None
        above, slash, name = path.rpartition("/")
        return self._read(above + slash, self._stamps(above + slash, [name]), (), MAX_COPIED_BYTES).get(path)

    def _stored(
        self, listed: Iterable[tuple[str, list[str]]], bulk: Container[Entry], *, whole: bool, first: bool = False
    ) -> Files:
        """Only files whose stamp has changed are read."""
        cache, started = self._repository.read_cache(), time.time_ns()
        folders: dict[str, list[str]] = {}
        for prefix, names in listed:
            folders[prefix] = sorted(folders[prefix] + names) if prefix in folders else names
        files: Files = {}
        fresh, stale, sizes = {} if whole else dict(cache), [], []
        for prefix, names in folders.items():
            stamps = self._stamps(prefix, names)
            if (part := cache.get(prefix)) and part[0] == packed(stamps):
                fresh[prefix] = part
                files.update(marshal.loads(part[1]))
                continue
            known, entries = unpacked(part)
            unread = {name: stamp for name, stamp in stamps.items() if known.get(name) != stamp}
            if bulk:
                left = {name: entry for name in unread if (entry := _not_copied(unread[name])) in bulk}
                entries.update((prefix + name, entry) for name, entry in left.items())
                unread = {name: stamp for name, stamp in unread.items() if name not in left}
            sizes += [stamp[1] for stamp in unread.values() if stamp[1] <= MAX_COPIED_BYTES]
            stale.append((prefix, stamps, known, entries, unread))
        largest = MAX_COPIED_BYTES
        if sum(sizes) > MAX_TOTAL_BYTES:
            if first:
                raise TooLargeError(
                    f"a snapshot of {self._folder.root} would copy over {MAX_TOTAL_BYTES / 1e9:g} GB: "
                    "choose a smaller workspace, or name the bulk in its .gitignore and do not protect it"
                )
            largest = MAX_TOTAL_BYTES // len(sizes)  # To refuse now would leave a run that cannot even be undone.
        for prefix, stamps, known, entries, unread in stale:
            entries |= self._read(prefix, unread, {sha for _, sha in entries.values()}, largest)
            files.update(found := {prefix + name: entries[prefix + name] for name in stamps})
            trusted = {
                name: stamp if is_settled(stamp[3], started) and found[prefix + name][0] != NOT_COPIED else ()
                for name, stamp in stamps.items()
            }
            fresh[prefix] = (packed(trusted), packed(found)) if whole else (packed(known | trusted), packed(entries))
        if fresh != cache:
            self._repository.write_cache(fresh)
        self._repository.flush()
        return files

    def _stamps(self, prefix: str, names: list[str]) -> Stamps:
        stamps: Stamps = {}
        with suppress(OSError), self._folder.parent(prefix) as (parent, _):
            for name in names:
                try:  # noqa: SIM105 - `suppress` would add a fifth to the time of a scan.
                    stamps[name] = _stamp(os.lstat(name, dir_fd=parent))
                except OSError:
                    pass
        return stamps

    def _read(self, prefix: str, stamps: Stamps, stored: Container[ObjectID], largest: int) -> Files:
        files: Files = {}
        with ExitStack() as stack:
            parent = None
            with suppress(OSError):
                parent, _ = stack.enter_context(self._folder.parent(prefix))
            for name, stamp in stamps.items():
                mode, size = stamp[:2]
                if parent is None or size > largest or (content := _content(parent, name, mode)) is None:
                    files[prefix + name] = _not_copied(stamp)
                else:
                    mode = stat.S_IFLNK if stat.S_ISLNK(mode) else mode
                    files[prefix + name] = mode, self._repository.add(content, stored)
        return files

    def withheld(self, paths: list[str], old: Files, new: Files, earlier: Iterable[Edit] = ()) -> set[str]:
        """Of all the `paths` that differ, those that are hidden, or a copy of a file that is or `earlier` was."""
        if not paths:
            return set()
        ids = {side[path][1] for side in (old, new) for path in paths if path in side} - {Blob.from_string(b"").id}
        secret = {sha for path, (_, sha) in old.items() if sha in ids and self._folder.hides(path)}
        secret |= ids & {new[path][1] for path in paths if path in new and self._folder.hides(path)}
        secret |= ids & {entry[1] for each in earlier if each.hidden for entry in (each.old, each.new) if entry}
        copies = {path for side in (old, new) for path in paths if path in side and side[path][1] in secret}
        return copies.union(filter(self._folder.hides, paths))

    def _diff(self, path: str, old: Entry | None, new: Entry | None) -> str:
        if is_bulk(old) or is_bulk(new):
            return self._links.describe(self._folder, path, old, new)
        sides = [self._repository.read(entry[1]) if entry else None for entry in (old, new)]
        if any(side and (len(side) > MAX_DIFFED_BYTES or b"\0" in side) for side in sides):
            return ""
        name = in_a_line(path)
        header = f"diff --git a/{name} b/{name}\n"
        if old and new:
            header += f"old mode {old[0]:o}\nnew mode {new[0]:o}\n" if old[0] != new[0] else ""
        elif entry := old or new:
            header += f"{'deleted' if old else 'new'} file mode {entry[0]:o}\n"
        return scrub(header + (unified_diff(name, *sides) if (sides[0] or b"") != (sides[1] or b"") else ""))

    def copy_out(self, files: Files, root: str) -> None:
        """Write stored files into a folder of goalagent's own."""
        for path, (mode, sha) in files.items():
            if not is_bulk((mode, sha)):
                os.makedirs(root, mode=0o700, exist_ok=True)
                with suppress(NotADirectoryError, IsADirectoryError):  # One path was a file, and later a folder.
                    Folder(root, (), (), ()).write(path, self._repository.read(sha), mode)

    def revert(self, wanted: Mapping[str, Entry | None], now: Files, start: State) -> set[str]:
        """Make these paths as wanted, and return those that now are. Bulk is passed over.

        Folders that this empties are removed, unless they were empty at the `start`.
        """
        done: set[str] = set()
        for path, old in sorted(wanted.items(), key=lambda item: bool(item[1])):  # Removals clear the way.
            if is_bulk(old) or is_bulk(now.get(path)):
                continue
            with suppress(OSError):
                if old:
                    with self._folder.parent(path, create=True) as (parent, name):
                        _remove_if_hollow(parent, name)
                    self._folder.write(path, self._repository.read(old[1]), old[0])
                elif path in now:
                    with self._folder.parent(path) as (parent, name):
                        os.unlink(name, dir_fd=parent)
                done.add(path)
        emptied = {folder for path in done if not wanted[path] for folder in folders_above(path)}
        for path in sorted(emptied.difference(start.empty), reverse=True):
            with suppress(OSError), self._folder.parent(path) as (parent, name):
                os.rmdir(name, dir_fd=parent)
        return done

    @contextmanager
    def keeping_private(self, start: State) -> Iterator[None]:
        """Folders that were private at the `start`, and that come back meanwhile, come back private."""
        missing = [path for path in start.private if not os.path.isdir(self._folder.prefix + path)]
        yield
        for path in missing:
            with suppress(OSError), self._folder.parent(path + "/") as (folder, _):
                os.fchmod(folder, start.private[path])


def _not_copied(stamp: tuple[int, ...]) -> Entry:
    _, size, modified, _, inode = stamp
    return NOT_COPIED, ObjectID(identity(size, modified, inode).encode())


def _content(parent: int, name: str, mode: int) -> bytes | None:
    try:
        if stat.S_ISLNK(mode):
            return os.fsencode(os.readlink(name, dir_fd=parent))
        with open(open_regular(parent, name)[0], "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return None


def _remove_if_hollow(parent: int, name: str) -> None:
    """Remove a folder that holds nothing but folders."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode) and not any(
            files for _, _, files, _ in os.fwalk(name, dir_fd=parent)
        ):
            shutil.rmtree(name, dir_fd=parent)


def differing(old: Files, new: Files) -> list[str]:
    return sorted({path for path, _ in old.items() ^ new.items()})


def folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
