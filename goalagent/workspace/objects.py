"""A bare git repository that holds a workspace's snapshots. It is written with dulwich, so it needs no git program.

Each snapshot is a commit under `refs/tags/TOKEN`. Trees keep a file's full permissions, so that a private file comes
back private. Callers hold the repository's lock.
"""

import hashlib
import io
import marshal
import os
import stat
import struct
import time
import zlib
from binascii import unhexlify
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

from dulwich.object_store import DiskObjectStore
from dulwich.objects import Blob, Commit, ObjectID, ShaFile, Tree, parse_tree
from dulwich.pack import pack_object_header, write_pack_index

Entry: TypeAlias = tuple[int, ObjectID]
"""A file's mode and the id of its content."""
Files: TypeAlias = dict[str, Entry]
Stamps: TypeAlias = dict[str, tuple[int, ...]]
"""By name, what shows whether a file has changed."""
Cached: TypeAlias = tuple[bytes, bytes]
"""A folder's `Stamps` and `Files` when they were last read. They stay packed: most folders are only compared."""

NOT_COPIED = 0o160000
"""The mode of a file too large or unreadable. Its id stands for its identity; git expects no object for it."""
LISTED = stat.S_IFDIR
"""The mode of a folder too large to copy. Its content is a listing. It is never part of a snapshot."""

_BATCH_BYTES = 32_000_000
_BATCH_OBJECTS = 20_000
_MOST_LOOSE = 16


class Repository:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._tags = path / "refs" / "tags"
        if not (path / "HEAD").exists():
            for folder in (self._tags, path / "objects" / "pack"):
                folder.mkdir(parents=True, exist_ok=True)
            (path / "HEAD").write_text("ref: refs/heads/main\n")
        self._store = _open(path)
        self._waiting: dict[ObjectID, tuple[int, bytes]] = {}
        self._waiting_bytes = 0
        # Whoever left one of these held the lock that we hold now, and died.
        for stale in path.glob("*.new"):
            stale.unlink()

    def close(self) -> None:
        self._store.close()

    def read(self, sha: ObjectID) -> bytes:
        return self._store.get_raw(sha)[1]

    def add(self, content: bytes, stored: Container[ObjectID]) -> ObjectID:
        """Store content by the next `flush`, unless its id is among those known to be `stored`."""
        if (sha := _id(Blob, content)) not in stored:
            self._queue(sha, Blob.type_num, content)
        return sha

    def _queue(self, sha: ObjectID, kind: int, content: bytes) -> None:
        self._waiting[sha] = kind, content
        self._waiting_bytes += len(content)
        if self._waiting_bytes > _BATCH_BYTES or len(self._waiting) >= _BATCH_OBJECTS:
            self.flush()

    def flush(self) -> None:
        items, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        if len(items) > _MOST_LOOSE:
            self._write_pack(items)
            return
        for sha, item in items.items():
            Path(self._store.path, sha[:2].decode(), sha[2:].decode() + ".lock").unlink(missing_ok=True)
            self._store.add_object(ShaFile.from_raw_string(*item))

    def _write_pack(self, items: dict[ObjectID, tuple[int, bytes]]) -> None:
        """dulwich's own writer spends several times as long on each small file."""
        pack, index = bytearray(struct.pack(">4sLL", b"PACK", 2, len(items))), io.BytesIO()
        rows = []
        for sha, (kind, content) in items.items():
            record = pack_object_header(kind, None, len(content), self._store.object_format) + zlib.compress(content, 1)
            rows.append((unhexlify(sha), len(pack), zlib.crc32(record)))
            pack += record
        checksum = hashlib.sha1(pack).digest()
        pack += checksum
        write_pack_index(index, sorted(rows), checksum)
        for suffix, data in (("pack", pack), ("idx", index.getvalue())):
            self._replace(Path(self._store.pack_dir, f"pack-{checksum.hex()}.{suffix}"), data)

    def save(self, token: str, files: Files, message: bytes) -> None:
        trees: dict[str, dict[bytes, bytes]] = {"": {}}  # Each row, under the key by which git sorts it.
        for path, (mode, sha) in files.items():
            above, _, name = path.rpartition("/")
            folder = above
            while folder not in trees:
                trees[folder] = {}
                folder = folder.rpartition("/")[0]
            key = os.fsencode(name)
            trees[above][key] = b"%o %s\0%s" % (mode, key, unhexlify(sha))
        commit = Commit()
        for path in sorted(trees, reverse=True):  # A folder sorts after the one that holds it.
            content = b"".join(row for _, row in sorted(trees[path].items()))
            if (sha := _id(Tree, content)) not in self._store:
                self._queue(sha, Tree.type_num, content)
            if path:
                above, _, name = path.rpartition("/")
                key = os.fsencode(name)
                trees[above][key + b"/"] = b"%o %s\0%s" % (stat.S_IFDIR, key, unhexlify(sha))
        commit.tree, commit.message = sha, message
        commit.author = commit.committer = b"goalagent <>"
        commit.author_time = commit.commit_time = int(time.time())
        commit.author_timezone = commit.commit_timezone = 0
        self._queue(commit.id, Commit.type_num, commit.as_raw_string())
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
        cache = self.read_cache()
        for prefix, part in cache.items():
            stamps, files = unpacked(part)
            if len(held := {path: entry for path, entry in files.items() if entry[1] in needed}) < len(files):
                cache[prefix] = packed({name: stamps[name] for name in stamps if prefix + name in held}), packed(held)
        self.write_cache({prefix: part for prefix, part in cache.items() if part[1] != packed({})})
        for pack in self._store.packs:
            if not needed.issuperset(pack):
                for sha in needed.intersection(pack):
                    self._queue(sha, *pack.get_raw(sha))
                self.flush()
                for suffix in (".idx", ".pack"):
                    Path(pack.data.path).with_suffix(suffix).unlink()
        for loose in self.path.glob("objects/??/*"):
            if (loose.parent.name + loose.name).encode() not in needed:
                loose.unlink()

    def read_cache(self) -> dict[str, Cached]:
        """By the prefix of each folder. All content that it speaks of is in the repository."""
        with suppress(OSError, ValueError, EOFError, TypeError):
            return dict(marshal.loads((self.path / "stamps").read_bytes()))
        return {}

    def write_cache(self, cache: dict[str, Cached]) -> None:
        self.flush()
        self._replace(self.path / "stamps", marshal.dumps(cache))

    def _replace(self, path: Path, content: bytes | bytearray) -> None:
        temporary = self.path / "file.new"
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


def _id(kind: type[ShaFile], content: bytes) -> ObjectID:
    digest = hashlib.sha1(b"%s %d\0" % (kind.type_name, len(content)))
    digest.update(content)
    return ObjectID(digest.hexdigest().encode())


def packed(rows: Stamps | Files) -> bytes:
    return marshal.dumps(rows, 2)  # The last version that always writes the same value in the same way.


def unpacked(part: Cached | None) -> tuple[Stamps, Files]:
    return (marshal.loads(part[0]), marshal.loads(part[1])) if part else ({}, {})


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
