"""What code inside a transaction sees, and what a database must provide."""

import asyncio
import contextvars
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Tx:
    """One atomic piece of work. The SQL, with `?` for parameters, is the same for every database.

    Work may be rolled back and run again, so it changes nothing outside the database but through `after_commit`.
    """

    __slots__ = ("callbacks", "execute")

    def __init__(self, execute: Callable[[str, Sequence[Any]], Rows]) -> None:
        self.execute = execute
        self.callbacks: list[Callable[[], object]] = []

    def lock(self, name: str) -> None:
        """Keep out other writers that lock `name`, until the end. A database with one writer has nothing to do."""

    def lock_found(self, query: str, parameters: Sequence[Any]) -> None:
        """Lock the name that `query` selects, if there is one."""

    def after_commit(self, callback: Callable[[], object]) -> None:
        """Call this on the event loop once the work is durable, before its caller goes on and in its context."""
        self.callbacks.append(callback)


class Commit(asyncio.Future[Any]):
    """The outcome of a write. A caller that is cancelled still waits for it, and so never leaves one in doubt."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop=loop)
        self._writers_context = contextvars.copy_context()  # A group is resolved in that of its first member.

    def cancel(self, msg: Any = None) -> bool:
        return False

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            try:
                yield  # Most writes end in the loop's next turn. Being woken by one would take a turn more.
            except asyncio.CancelledError:
                with suppress(Exception):
                    yield from super().__await__()
                raise
        return (yield from super().__await__())

    def resolve(self, outcome: Any, tx: Tx | None) -> None:
        """`outcome` is the result of the work that committed in `tx` or, with no `tx`, its error."""
        if tx is None:
            # A future cannot carry StopIteration, and its caller would wait for ever.
            self.set_exception(RuntimeError(repr(outcome)) if isinstance(outcome, StopIteration) else outcome)
            return
        self.set_result(outcome)
        for callback in tx.callbacks:
            try:
                self._writers_context.run(callback)
            except Exception as error:
                self.get_loop().call_exception_handler({"message": "after_commit failed", "exception": error})


class Database(Protocol):
    name: str

    def write(self, work: Callable[[Tx], Any]) -> Commit: ...
    async def read(self, work: Callable[[Tx], T], *, large: bool) -> T: ...
    @property
    def close(self) -> Callable[[], object]: ...
