"""PostgreSQL. The tables live in a schema of their own, and writers of one tree take turns on an advisory lock."""

import asyncio
import os
import re
import secrets
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

from goalagent.base.calls import in_thread
from goalagent.base.errors import InvalidValueError, MissingExtraError, StoreError
from goalagent.base.text import keep_password, keep_secret, one_line
from goalagent.store import migrations
from goalagent.store.transaction import Commit, Tx

try:
    import psycopg
except ImportError as error:
    raise MissingExtraError("a PostgreSQL store", "postgres") from error

T = TypeVar("T")

SCHEMA = "goalagent"
OUTAGE_SECONDS = 30

_CONNECTIONS = 8
_CLIENT = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 20_000}
# A runner that freezes inside a transaction must not keep its locks, nor have its other connections inherit them one
# after another. Every query has an index, which a plan made while the tables were small would not use.
_SESSION = (
    f"SET search_path = {SCHEMA}; SET idle_in_transaction_session_timeout = '3s'; SET lock_timeout = '1s'; "
    "SET tcp_user_timeout = '10s'; SET enable_seqscan = off; SET jit = off"
).encode()
_BEGIN_READ = b"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = '5min'"
# Each write leaves a receipt in its connection's row, which tells whether a commit that got no answer happened.
_BEGIN_WRITE = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; INSERT INTO receipts VALUES ('{}', '{}', now()) "
    "ON CONFLICT (connection) DO UPDATE SET receipt = excluded.receipt, at = excluded.at"
)
# Being a write, this waits for a transaction that the server has not yet ended.
_FIND_RECEIPT = (
    b"INSERT INTO receipts VALUES (%s, NULL, now()) ON CONFLICT (connection) DO UPDATE SET at = now() RETURNING receipt"
)
_DROP_OLD_RECEIPTS = b"DELETE FROM receipts WHERE at < now() - INTERVAL '1 day'"
# A lost connection, an idle transaction, a deadlock, too many connections, a lock's time-out, a shutdown.
_PASSING = ("08", "25P03", "40", "53300", "55P03", "57P")


@cache
def _translate(statement: str) -> bytes:
    return statement.replace("%", "%%").replace("?", "%s").encode()


class _Connection(psycopg.Connection[Any]):
    name = ""
    """Its row in `receipts`, from its first write on."""


class PostgresTx(Tx):
    __slots__ = ("_locked", "connection")

    def __init__(self, connection: "psycopg.Connection[Any]") -> None:
        super().__init__(lambda statement, parameters: connection.execute(_translate(statement), parameters))
        self.connection = connection
        self._locked: set[object] = set()

    def lock(self, name: str) -> None:
        if name not in self._locked:
            self.lock_found("SELECT CAST(? AS TEXT)", (name,))

    def lock_found(self, query: str, parameters: Sequence[Any]) -> None:
        if (key := (query, *parameters)) not in self._locked and not any("\0" in str(each) for each in parameters):
            locking = f"SELECT name, pg_advisory_xact_lock(hashtextextended(name, 0)) FROM ({query}) AS found (name)"
            if row := self.execute(locking, parameters).fetchone():
                self._locked.update((key, row[0]))


class Postgres:
    def __init__(self, url: str) -> None:
        parts = _parse(url)
        _keep_password_secret(url, parts)
        user, port = f"{parts['user']}@" if "user" in parts else "", f":{parts['port']}" if "port" in parts else ""
        host = str(parts.get("host") or "").replace("/", "%2F")
        self.name = f"postgresql://{user}{host}{port}/{parts.get('dbname', '')}"
        self.options: dict[str, Any] = _CLIENT | parts | {"client_encoding": "UTF8"}
        """How to connect, password and all."""
        # By process, since a forked child must leave its parent's sockets alone.
        self._idle: dict[int, list[_Connection]] = defaultdict(list)
        self._turns: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Turns] = weakref.WeakKeyDictionary()
        self._guard = threading.Lock()
        self.close = weakref.finalize(self, _close, self._idle)
        try:
            with self._connection() as connection:
                self._prepare(connection)
        except psycopg.Error as error:
            raise self._failure("cannot be used", error) from None

    def _prepare(self, connection: _Connection) -> None:
        tx = PostgresTx(connection)

        def tables() -> set[str]:
            found = tx.execute("SELECT tablename FROM pg_tables WHERE schemaname = ?", (SCHEMA,))
            return {name for (name,) in found.fetchall()}

        if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"{self.name} has the encoding {encoding}, which cannot hold all text; it must be UTF8")
        if migrations.is_current(tx, tables(), self.name):
            return
        with connection.transaction():
            tx.execute(f"SET LOCAL lock_timeout = '{OUTAGE_SECONDS}s'", ())
            tx.lock("goalagent migrations")
            # Creating a schema needs a right that a user who was given one may lack, even with IF NOT EXISTS.
            if not tx.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", (SCHEMA,)).fetchone():
                tx.execute(f"CREATE SCHEMA {SCHEMA}", ())
            migrations.migrate(tx, tables(), self.name, small="")

    def _failure(self, what: str, error: psycopg.Error) -> StoreError:
        return StoreError(f"the store {self.name} {what}: {one_line(error.diag.message_primary or str(error), 400)}")

    @contextmanager
    def _connection(self) -> Iterator[_Connection]:
        """Connecting here, unlike in a pool's thread, gives the real cause, and finds a server as it returns."""
        if not self.close.alive:
            raise StoreError(f"the store {self.name} is closed")
        idle = self._idle[os.getpid()]
        try:
            connection, new = idle.pop(), False
        except IndexError:
            connection, new = _Connection.connect(autocommit=True, **self.options), True
        try:
            if new:
                connection.execute(_SESSION)
            yield connection
            new = False
        finally:
            with suppress(psycopg.Error):
                connection.rollback()
            if new or connection.closed or not self.close.alive:
                connection.close()
            else:
                idle.append(connection)

    def _patiently(self, attempt: Callable[[_Connection], T]) -> T:
        """Try until an outage or a contended lock has passed."""
        deadline = None
        while True:
            try:
                with self._connection() as connection:
                    return attempt(connection)
            except psycopg.Error as error:
                state = error.sqlstate or ("08" if isinstance(error, psycopg.OperationalError) else "")
                if not state.startswith(_PASSING):
                    raise self._failure("cannot be used", error) from None
                if deadline is None:
                    deadline = time.monotonic() + OUTAGE_SECONDS
                elif time.monotonic() > deadline:
                    failure = self._failure(f"has been out of reach for {OUTAGE_SECONDS} seconds", error)
                    failure.passing = True
                    raise failure from None
                else:
                    time.sleep(0.1)

    def _write(self, work: Callable[[Tx], T]) -> tuple[T, Tx]:
        """Run work until it has committed exactly once."""
        unanswered: tuple[str, str, tuple[T, Tx]] | None = None

        def attempt(connection: _Connection) -> tuple[T, Tx]:
            nonlocal unanswered
            if unanswered and connection.execute(_FIND_RECEIPT, unanswered[:1]).fetchone() == unanswered[1:2]:
                return unanswered[2]
            unanswered = None
            if not connection.name:
                connection.name = secrets.token_hex(8)
                connection.execute(_DROP_OLD_RECEIPTS)
            receipt, tx = secrets.token_hex(8), PostgresTx(connection)
            connection.execute(_BEGIN_WRITE.format(connection.name, receipt).encode(), prepare=False)
            outcome = work(tx), tx
            unanswered = connection.name, receipt, outcome
            try:
                connection.commit()
            except psycopg.Error:
                connection.close()  # No later write may replace its receipt.
                raise
            return outcome

        return self._patiently(attempt)

    def _read(self, work: Callable[[Tx], T], connection: _Connection) -> tuple[T, Tx]:
        tx = PostgresTx(connection)
        connection.execute(_BEGIN_READ, prepare=False)
        result = work(tx)
        connection.commit()  # A rollback would discard the prepared statements.
        return result, tx

    def _start(self, run: Callable[[], tuple[Any, Tx]]) -> Commit:
        loop = asyncio.get_running_loop()
        commit = Commit(loop=loop)
        with self._guard:
            turns = self._turns.setdefault(loop, _Turns())

        def done(future: "asyncio.Future[tuple[Any, Tx]]") -> None:
            turns.leave()
            commit.resolve(*((future.exception(), None) if future.exception() else future.result()))

        turns.enter(lambda: in_thread(run).add_done_callback(done))
        return commit

    def write(self, work: Callable[[Tx], Any]) -> Commit:
        return self._start(partial(self._write, work))

    async def read(self, work: Callable[[Tx], T], *, large: bool) -> T:
        result: T = await self._start(partial(self._patiently, partial(self._read, work)))
        return result


class _Turns:
    """Keeps one event loop to so many threads, and so to as many connections."""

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


def _close(idle: dict[int, list[_Connection]]) -> None:
    for connection in idle.pop(os.getpid(), ()):
        connection.close()


def _parse(url: str) -> dict[str, Any]:
    """libpq's own messages repeat the URL, and it reads parts of an unescaped password as the host or the name."""
    parts: dict[str, Any] | None = None
    with suppress(psycopg.Error, UnicodeError):
        parts = psycopg.conninfo.conninfo_to_dict(url)
    if (
        parts is None
        or re.search("[@?]", parts.get("host", ""))
        or "@" in parts.get("dbname", "")
        or re.match(r"[^/]*//[^/@]*[?&]password=[^/@]*@", url)
        or not re.fullmatch(r"[\d,]*", parts.get("port", ""))
    ):
        raise InvalidValueError(
            "the store's URL is not valid; write postgresql://USER:PASSWORD@HOST:PORT/NAME, "
            "and in the password write @ as %40, / as %2F, & as %26 and % as %25"
        )
    return parts


def _keep_password_secret(url: str, parts: dict[str, Any]) -> None:
    """A short password could be any word, so it is also known by what stands next to it."""
    for password in filter(None, (parts.get("password"), parts.get("sslpassword"), os.environ.get("PGPASSWORD"))):
        keep_password(password)
        keep_secret(f"PGPASSWORD={password}", f"password={password}")
    if written := re.findall(r"^[^/]*//[^/@:]*:[^/@]+@|[^?]{0,9}[?&]password=[^&]+", url):
        keep_secret(url, *written, *(re.sub("^postgres(ql)?", "", each) for each in written))
