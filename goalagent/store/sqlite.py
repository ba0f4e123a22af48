"""SQLite, with group commit.

Writes that are asked for in one turn of the event loop share a transaction, and so one flush to disk. While flushes
are quick and no other writer is in the way, that happens on the loop itself, because a hop to a thread and back costs
as much as the flush. Otherwise it happens in a thread.
"""

import asyncio
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from goalagent.base.calls import in_thread
from goalagent.base.errors import StoreError
from goalagent.store import migrations
from goalagent.store.transaction import Commit, Tx

T = TypeVar("T")
Pending: TypeAlias = list[tuple[Callable[[Tx], Any], Commit]]
Outcomes: TypeAlias = list[tuple[Any, Tx | None]]

MEMORY = ":memory:"
LOCK_TIMEOUT_SECONDS = 60
_QUICK_FLUSH_SECONDS = 0.003
_LARGEST_GROUP = 32
_CLOSE_SECONDS = 5
# A step changes a few short rows, so small pages mean less to flush. Overwriting the log flushes faster than growing
# it, so a lone writer's is kept short. Groups fill it sooner, and would spend their time folding it into the file.
PAGE_BYTES = 1024
LONE_LOG_PAGES = 256
_SHARED_LOG_PAGES = 4096


class Sqlite:
    def __init__(self, path: str) -> None:
        self.name = path
        self._pending: dict[asyncio.AbstractEventLoop, Pending] = {}
        self._flush_seconds, self._shared = 0.0, False
        self._writing, self._closing = threading.Lock(), threading.Event()
        self._reading = self._writing if path == MEMORY else threading.Lock()
        connections: list[tuple[sqlite3.Connection, threading.Lock]] = []
        self.close = weakref.finalize(self, _close, connections, self._closing)
        try:
            if path != MEMORY:
                _create_private(Path(os.path.realpath(path)))
            self._writer = self._reader = self._connect()
            connections.append((self._writer, self._writing))
            self._prepare()
            if path != MEMORY:
                self._reader = self._connect()
                connections.append((self._reader, self._reading))
        except BaseException as error:
            self.close()
            if isinstance(error, sqlite3.Error | OSError):
                raise self._failure(error) from error
            raise

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self.name, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)

    def _prepare(self) -> None:
        writer, tx = self._writer, Tx(self._writer.execute)

        def tables() -> set[str]:
            return {name for (name,) in writer.execute("SELECT name FROM sqlite_master")}

        writer.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        writer.execute(f"PRAGMA wal_autocheckpoint = {LONE_LOG_PAGES}")
        current = migrations.is_current(tx, tables(), self.name)
        writer.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA busy_timeout = 0")
        self._insist("PRAGMA journal_mode = WAL")  # A store that was restored from a backup has lost it.
        if not current:
            self._insist("BEGIN IMMEDIATE")
            migrations.migrate(tx, tables(), self.name, small="WITHOUT ROWID")
            writer.execute("COMMIT")

    def _insist(self, statement: str) -> None:
        """Wait for the write lock. SQLite's own waits grow so long that a busy neighbour would starve this process."""
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while not self._try(statement):
            if self._closing.is_set():
                raise self._closed()
            if time.monotonic() > deadline:
                raise StoreError(f"another process has kept {self.name} locked for {LOCK_TIMEOUT_SECONDS} seconds")
            time.sleep(random.uniform(0.0005, 0.005))

    def _try(self, statement: str) -> bool:
        try:
            self._writer.execute(statement)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
            return False
        return True

    def _closed(self) -> StoreError:
        return StoreError(f"the store {self.name} has been closed")

    def _failure(self, error: BaseException) -> BaseException:
        if not isinstance(error, sqlite3.Error | OSError):
            return error
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            return migrations.not_ours(self.name)
        failure = StoreError(f"the store {self.name} cannot be used: {error}")
        failure.__cause__ = error
        return failure

    def write(self, work: Callable[[Tx], Any]) -> Commit:
        loop = asyncio.get_running_loop()
        commit = Commit(loop=loop)
        if loop not in self._pending:
            self._pending[loop] = []
            loop.call_soon(self._flush, loop)
        self._pending[loop].append((work, commit))
        return commit

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        pending = self._pending[loop]
        if self._flush_seconds < _QUICK_FLUSH_SECONDS:
            group = pending[:_LARGEST_GROUP]
            if (outcomes := self._commit(group, wait=False)) is not None:
                self._resolve(loop, outcomes)
                return
        in_thread(self._commit, pending[:], wait=True).add_done_callback(
            lambda done: self._resolve(loop, done.result() or [])
        )

    def _resolve(self, loop: asyncio.AbstractEventLoop, outcomes: Outcomes) -> None:
        """A thread's group can be of any size, so its callers go on a few at a time, lest they hold the loop."""
        pending, some = self._pending[loop], outcomes[:_LARGEST_GROUP]
        for (_, commit), (outcome, tx) in zip(pending, some, strict=False):
            commit.resolve(outcome, tx)
        del pending[: len(some)]
        if len(outcomes) > _LARGEST_GROUP:
            loop.call_soon(self._resolve, loop, outcomes[_LARGEST_GROUP:])
        elif pending:
            loop.call_soon(self._flush, loop)
        else:
            del self._pending[loop]

    def _commit(self, group: Pending, *, wait: bool) -> Outcomes | None:
        """Run a group in one transaction, or return `None` where that means waiting and `wait` is false."""
        if not self._writing.acquire(blocking=wait):
            return None
        try:
            if self._closing.is_set():
                raise self._closed()
            if not self._begin(wait):
                return None
            try:
                outcomes: Outcomes = [(work(tx := Tx(self._writer.execute)), tx) for work, _ in group]
            except Exception:
                if len(group) == 1:
                    raise
                # A savepoint copies each page that its member changes, so there are none until a member fails.
                self._writer.rollback()
                if not self._begin(wait):
                    return None
                outcomes = [self._apart(work) for work, _ in group]
            if len(group) > 1 and not self._shared:
                self._shared = True
                self._writer.execute(f"PRAGMA wal_autocheckpoint = {_SHARED_LOG_PAGES}")
            started = time.perf_counter()
            self._writer.execute("COMMIT")
            self._flush_seconds += (time.perf_counter() - started - self._flush_seconds) / 8
            return outcomes
        except BaseException as error:  # Ctrl-C too: every caller must get an answer.
            with suppress(sqlite3.Error):
                self._writer.rollback()
            return [(self._failure(error), None)] * len(group)
        finally:
            self._writing.release()

    def _begin(self, wait: bool) -> bool:
        if wait:
            self._insist("BEGIN IMMEDIATE")
        return wait or self._try("BEGIN IMMEDIATE")

    def _apart(self, work: Callable[[Tx], Any]) -> tuple[Any, Tx | None]:
        """Run one member of a group, so that its failure undoes only itself."""
        execute = self._writer.execute
        execute("SAVEPOINT member")
        tx = Tx(execute)
        try:
            outcome: tuple[Any, Tx | None] = work(tx), tx
        except Exception as error:
            if not self._writer.in_transaction:  # A full disk, say, has undone the whole group.
                raise
            execute("ROLLBACK TO member")
            outcome = self._failure(error), None
        execute("RELEASE member")
        return outcome

    async def read(self, work: Callable[[Tx], T], *, large: bool) -> T:
        if not large and self._reading.acquire(blocking=False):
            try:
                return self._read(work)
            finally:
                self._reading.release()

        def patiently() -> T:
            with self._reading:
                return self._read(work)

        return await in_thread(patiently)

    def _read(self, work: Callable[[Tx], T]) -> T:
        if self._closing.is_set():
            raise self._closed()
        try:
            self._reader.execute("BEGIN")
            try:
                return work(Tx(self._reader.execute))
            finally:
                self._reader.rollback()
        except sqlite3.Error as error:
            raise self._failure(error) from error


def _create_private(path: Path) -> None:
    """Create the file for its owner alone. SQLite gives its side files the same mode."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # An existing file is not opened: closing it would drop the locks that SQLite holds for this process.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    size = path.stat().st_size if path.is_file() else None
    if size == 1:  # SQLite would take it for empty, and overwrite it.
        raise migrations.not_ours(str(path))
    if size == 0:
        with suppress(PermissionError):  # Another user has made it, to be shared.
            path.chmod(0o600)


def _close(connections: "list[tuple[sqlite3.Connection, threading.Lock]]", closing: threading.Event) -> None:
    """Let work that has begun end first: closing a connection under another thread can crash the interpreter."""
    closing.set()
    for connection, in_use in reversed(connections):
        if in_use.acquire(timeout=_CLOSE_SECONDS):  # Otherwise it closes once nothing refers to it.
            connection.close()
            in_use.release()
