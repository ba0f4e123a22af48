"""The store that users name."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self, TypeAlias, TypeVar

from goalagent.base.errors import InvalidValueError
from goalagent.base.home import home
from goalagent.store.sqlite import MEMORY, Sqlite
from goalagent.store.transaction import Database, Tx

T = TypeVar("T")


class Store:
    """Where goals are kept: a SQLite file, `:memory:`, or a `postgresql://` URL.

    The default is `GOALAGENT_STORE`, or else a file in the user's data folder. One store may be used from many tasks,
    threads and event loops, and one database from many processes. Raises `StoreError` if it cannot be opened.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        if location is None:
            location = os.environ.get("GOALAGENT_STORE") or home() / "goals.db"
        self.database = _open(os.fspath(location))

    @property
    def name(self) -> str:
        """The path or URL, without any password."""
        return self.database.name

    @property
    def files(self) -> tuple[str, ...]:
        """The paths that hold a SQLite store."""
        return tuple(self.name + end for end in ("", "-wal", "-shm", "-journal")) if os.path.isabs(self.name) else ()

    def __repr__(self) -> str:
        return f"Store({self.name!r})"

    def write(self, work: Callable[[Tx], T]) -> Awaitable[T]:
        """Run `work` atomically. It is durable on return, and a cancellation is raised only after it has ended."""
        return self.database.write(work)

    def read(self, work: Callable[[Tx], T], *, large: bool = False) -> Awaitable[T]:
        """Run `work` on a consistent view. `large` keeps a long read off the event loop."""
        return self.database.read(work, large=large)

    def close(self) -> None:
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


StoreLike: TypeAlias = Store | str | os.PathLike[str] | None


def as_store(store: StoreLike) -> Store:
    return store if isinstance(store, Store) else Store(store)


def _open(location: str) -> Database:
    scheme, is_url, _ = location.partition("://")
    if is_url and scheme in ("postgresql", "postgres"):
        from goalagent.store.postgres import Postgres

        return Postgres(location)
    if is_url or not location.strip():
        given = f"a {scheme}:// URL" if is_url else "blank"
        raise InvalidValueError(f"a store is a file's path, :memory: or a postgresql:// URL, but this one is {given}")
    return Sqlite(location if location == MEMORY else str(Path(location).expanduser().absolute()))
