"""A bare git repository that holds a workspace's snapshots. It is written with dulwich, so it needs no git program.

Each snapshot is a commit under `refs/tags/TOKEN`. Trees keep a file's full permissions, so that a private file comes
back private. Callers hold the repository's lock.
"""

import marshal
import os
import stat
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from dulwich.object_store import DiskObjectStore
from dulwich.objects import Blob, Commit, ObjectID, ShaFile, Tree, parse_tree
from dulwich.pack import write_pack

Entry: TypeAlias = tuple[int, ObjectID]
"""A file's mode and the id of its content."""
Files: TypeAlias = dict[str, Entry]

NOT_COPIED = 0o160000
"""The mode of a file too large or unreadable. Its id stands for its size and times; git expects no object for it."""

_BATCH_BYTES = 32_000_000
_BATCH_OBJECTS = 20_000
_MOST_LOOSE = 16
_CACHE_PART_ROWS = 2_000


class Repository:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._tags = path / "refs" / "tags"
        if not (path / "HEAD").exists():
            for folder in (self._tags, path / "objects" / "pack"):
                folder.mkdir(parents=True, exist_ok=True)
            (path / "HEAD").write_text("ref: refs/heads/main\n")
        self._store = _open(path)
        self._waiting: dict[ObjectID, ShaFile] = {}
        self._waiting_bytes = 0
        # Whoever left one of these held the lock that we hold now, and died.
        for stale in (*path.glob("objects/pack/incoming*"), *path.glob("*.new")):
            stale.unlink()

    def close(self) -> None:
        self._store.close()

    def read(self, sha: ObjectID) -> bytes:
        return self._store.get_raw(sha)[1]

    def add(self, content: bytes, stored: Container[ObjectID]) -> ObjectID:
        """Store content by the next `flush`, unless its id is among those known to be `stored`."""
        blob = Blob.from_string(content)
        return blob.id if blob.id in stored else self._queue(blob)

    def _queue(self, item: ShaFile) -> ObjectID:
        self._waiting[item.id] = item
        self._waiting_bytes += item.raw_length()
        if self._waiting_bytes > _BATCH_BYTES or len(self._waiting) >= _BATCH_OBJECTS:
            self.flush()
        return item.id

    def flush(self) -> None:
        items, self._waiting, self._waiting_bytes = list(self._waiting.values()), {}, 0
        if len(items) <= _MOST_LOOSE:
            for item in items:
                Path(self._store.path, item.id[:2].decode(), item.id[2:].decode() + ".lock").unlink(missing_ok=True)
                self._store.add_object(item)
            return
        incoming = os.path.join(self._store.pack_dir, "incoming")
        checksum, _ = write_pack(incoming, items, self._store.object_format, deltify=False, compression_level=1)
        for suffix in (".pack", ".idx"):
            os.replace(incoming + suffix, os.path.join(self._store.pack_dir, f"pack-{checksum.hex()}{suffix}"))

    def save(self, token: str, files: Files, message: bytes) -> None:
        trees: dict[str, Tree] = {"": Tree()}
        for path, entry in files.items():
            above, _, name = path.rpartition("/")
            folder = above
            while folder not in trees:
                trees[folder] = Tree()
                folder = folder.rpartition("/")[0]
            trees[above].add(os.fsencode(name), *entry)
        for path in sorted(trees, reverse=True):  # A folder sorts after the one that holds it.
            tree, (above, _, name) = trees[path], path.rpartition("/")
            if tree.id not in self._store:
                self._queue(tree)
            if path:
                trees[above].add(os.fsencode(name), stat.S_IFDIR, tree.id)
        commit = Commit()
        commit.tree, commit.message = trees[""].id, message
        commit.author = commit.committer = b"goalagent <>"
        commit.author_time = commit.commit_time = int(time.time())
        commit.author_timezone = commit.commit_timezone = 0
        self._queue(commit)
        self.flush()
        self._replace(self._tags / token, commit.id + b"\n")

    def load(self, token: str) -> tuple[Files, bytes]:
        """A snapshot's files, which the caller must not change, and its message. Raises `FileNotFoundError`."""
        commit = self._commit(token)
        return _files(self.path, commit.tree), commit.message

    def _commit(self, token: str) -> Commit:
        return Commit.from_string(self.read(ObjectID((self._tags / token).read_bytes().strip())))

    def tokens(self) -> list[str]:
        return os.listdir(self._tags)

    def drop(self, tokens: Iterable[str], kept: Iterable[ObjectID]) -> None:
        """Remove snapshots, and all content that no other one holds and that is not to be `kept`."""
        for token in tokens:
            (self._tags / token).unlink()
        needed = set(kept)
        for commit in map(self._commit, self.tokens()):
            needed.add(commit.id)
            trees = [commit.tree]
            while trees:
                if (tree := trees.pop()) not in needed:
                    needed.add(tree)
                    for _, mode, sha in _entries(self._store, tree):
                        trees.append(sha) if stat.S_ISDIR(mode) else needed.add(sha)
        self.write_cache({path: row for path, row in self.read_cache().items() if row[1][1] in needed})
        for pack in self._store.packs:
            if not needed.issuperset(pack):
                for sha in needed.intersection(pack):
                    self._queue(pack[sha])
                self.flush()
                for suffix in (".idx", ".pack"):
                    Path(pack.data.path).with_suffix(suffix).unlink()
        for loose in self.path.glob("objects/??/*"):
            if (loose.parent.name + loose.name).encode() not in needed:
                loose.unlink()

    def read_cache(self) -> dict[str, tuple[Any, Entry]]:
        """Each file's stamp and entry when it was last read. The content of every entry is in the repository."""
        with suppress(OSError, ValueError, EOFError, TypeError):
            parts = marshal.loads((self.path / "stat-cache").read_bytes())
            return {path: row for part in parts for path, row in marshal.loads(part).items()}
        return {}

    def write_cache(self, cache: dict[str, tuple[Any, Entry]]) -> None:
        self.flush()
        # In parts, since no other thread can run during one call of marshal.
        rows, parts = iter(cache.items()), []
        while part := dict(islice(rows, _CACHE_PART_ROWS)):
            parts.append(marshal.dumps(part))
        self._replace(self.path / "stat-cache", marshal.dumps(parts))

    def _replace(self, path: Path, content: bytes) -> None:
        temporary = self.path / "file.new"
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


def _open(path: Path) -> DiskObjectStore:
    return DiskObjectStore(path / "objects", loose_compression_level=1, fsync_object_files=True)


def _entries(store: DiskObjectStore, tree: ObjectID) -> Iterator[tuple[str, int, ObjectID]]:
    for name, mode, sha in parse_tree(store.get_raw(tree)[1], store.object_format.oid_length):
        yield os.fsdecode(name), mode, ObjectID(sha)


@lru_cache(maxsize=4)
def _files(repository: Path, top: ObjectID) -> Files:
    files: Files = {}
    store, trees = _open(repository), [("", top)]
    try:
        while trees:
            prefix, tree = trees.pop()
            for name, mode, sha in _entries(store, tree):
                if stat.S_ISDIR(mode):
                    trees.append((f"{prefix}{name}/", sha))
                else:
                    files[prefix + name] = mode, sha
    finally:
        store.close()
    return files
