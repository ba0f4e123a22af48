"""PostgreSQL. The tables live in a schema of their own, and writers of one tree take turns on an advisory lock."""

import asyncio
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from goalagent.base.calls import in_thread
from goalagent.base.errors import InvalidValueError, MissingExtraError, StoreError
from goalagent.base.text import keep_secret, one_line
from goalagent.store import migrations
from goalagent.store.transaction import Commit, Tx

try:
    import psycopg
    from psycopg_pool import ConnectionPool, PoolTimeout
except ImportError as error:
    raise MissingExtraError("a PostgreSQL store", "postgres") from error

T = TypeVar("T")

SCHEMA = "goalagent"
OUTAGE_SECONDS = 30
_CONNECTIONS = 8
# A runner that freezes inside a transaction must not keep its locks.
_SESSION = f"SET search_path = {SCHEMA}; SET idle_in_transaction_session_timeout = '5s'"


@cache
def _translate(statement: str) -> bytes:
    return statement.replace("?", "%s").encode()


class _Tx(Tx):
    __slots__ = ("_locked",)

    def __init__(self, connection: "psycopg.Connection[Any]") -> None:
        super().__init__(lambda statement, parameters: connection.execute(_translate(statement), parameters))
        self._locked: set[object] = set()

    def lock(self, name: str) -> None:
        self.lock_found("SELECT CAST(? AS TEXT)", (name,))

    def lock_found(self, query: str, parameters: Sequence[Any]) -> None:
        if (key := (query, *parameters)) not in self._locked:
            self._locked.add(key)
            self.execute(f"SELECT pg_advisory_xact_lock(hashtextextended(({query}), 0))", parameters)


class Postgres:
    def __init__(self, url: str) -> None:
        try:
            parts = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            # libpq's message repeats the URL, password and all.
            raise InvalidValueError(
                "the store's URL is not valid; write postgresql://USER:PASSWORD@HOST/NAME"
            ) from None
        if "@" in str(parts.get("host")) or not str(parts.get("port") or 0).replace(",", "").isdigit():
            raise InvalidValueError("the store's URL is not valid; in a password, write @ as %40 and / as %2F")
        self.url = url
        keep_secret(str(parts.get("password") or ""), url if parts.get("password") else None)
        user, port = f"{parts['user']}@" if "user" in parts else "", f":{parts['port']}" if "port" in parts else ""
        host = str(parts.get("host") or "").replace("/", "%2F")
        self.name = f"postgresql://{user}{host}{port}/{parts.get('dbname', '')}"
        options: dict[str, Any] = {"autocommit": True, "connect_timeout": parts.get("connect_timeout", 10)}
        try:
            with psycopg.connect(url, **options) as connection:
                self._prepare(connection)
        except psycopg.Error as error:
            raise self._failure(error) from None
        self._pool = ConnectionPool(
            url, kwargs=options, min_size=1, max_size=_CONNECTIONS, open=True, configure=_configure
        )
        self._turns: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Turns] = weakref.WeakKeyDictionary()
        self._guard = threading.Lock()
        self.close = weakref.finalize(self, self._pool.close, 0)

    def _prepare(self, connection: "psycopg.Connection[Any]") -> None:
        _configure(connection)
        tx = _Tx(connection)
        with connection.transaction():
            tx.lock("goalagent migrations")
            found = tx.execute("SELECT tablename FROM pg_tables WHERE schemaname = ?", (SCHEMA,)).fetchall()
            tables = {name for (name,) in found}
            if not migrations.is_current(tx, tables, self.name):
                tx.execute(f"CREATE SCHEMA IF NOT EXISTS {SCHEMA}", ())
                migrations.migrate(tx, tables, self.name, small="")

    def _failure(self, error: Exception) -> StoreError:
        return StoreError(f"the store {self.name} cannot be used: {one_line(str(error), 400)}")

    def _run(self, work: Callable[[Tx], T], begin: str) -> tuple[T, Tx]:
        """Run work to its commit. Until the commit is sent nothing is in doubt, so an outage is waited out."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            committing = False
            try:
                with self._pool.connection(timeout=1) as connection:
                    connection.execute(begin.encode())
                    try:
                        tx = _Tx(connection)
                        result = work(tx)
                    except BaseException:
                        with suppress(psycopg.Error):
                            connection.rollback()
                        raise
                    committing = True
                    connection.commit()
                    return result, tx
            except psycopg.Error as error:
                passing = (error.sqlstate or "08").startswith(("08", "25P03", "40", "57P")) and isinstance(
                    error, psycopg.OperationalError | psycopg.errors.IdleInTransactionSessionTimeout
                )
                if committing or not passing or self._pool.closed or time.monotonic() > deadline:
                    cause = Exception("the server cannot be reached") if isinstance(error, PoolTimeout) else error
                    raise self._failure(cause) from None
                time.sleep(0.02)

    def _start(self, work: Callable[[Tx], Any], begin: str) -> Commit:
        loop = asyncio.get_running_loop()
        commit = Commit(loop=loop)
        with self._guard:
            turns = self._turns.setdefault(loop, _Turns())

        def done(future: "asyncio.Future[tuple[Any, Tx]]") -> None:
            turns.leave()
            commit.resolve(*((future.exception(), None) if future.exception() else future.result()))

        turns.enter(lambda: in_thread(self._run, work, begin).add_done_callback(done))
        return commit

    def write(self, work: Callable[[Tx], Any]) -> Commit:
        return self._start(work, "BEGIN")

    async def read(self, work: Callable[[Tx], T], *, large: bool) -> T:
        result: T = await self._start(work, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        return result


class _Turns:
    """Starts no more threads than there are connections."""

    def __init__(self) -> None:
        self._running = 0
        self._waiting: deque[Callable[[], object]] = deque()

    def enter(self, start: Callable[[], object]) -> None:
        if self._running < _CONNECTIONS:
            self._running += 1
            start()
        else:
            self._waiting.append(start)

    def leave(self) -> None:
        if self._waiting:
            self._waiting.popleft()()
        else:
            self._running -= 1


def _configure(connection: "psycopg.Connection[Any]") -> None:
    connection.execute(_SESSION.encode())
