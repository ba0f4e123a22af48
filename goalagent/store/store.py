"""The store that users name."""

import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self, TypeAlias, TypeVar

from goalagent.base.errors import InvalidValueError
from goalagent.base.home import home
from goalagent.store.sqlite import MEMORY, Sqlite
from goalagent.store.transaction import Database, Tx

T = TypeVar("T")

_MISTYPED_URL = re.compile(r"^\s*postgres(ql)?:|(^|\s)(password|host|dbname)\s*=", re.IGNORECASE)


class Store:
    """Where goals are kept: a SQLite file, `:memory:`, or a `postgresql://` URL.

    The default is `GOALAGENT_STORE`, or else a file in the user's data folder. One store may be used from many tasks,
    threads and event loops, and one database from many processes. Raises `StoreError` if it cannot be opened.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        if location is None:
            location = os.environ.get("GOALAGENT_STORE") or home() / "goals.db"
        if not isinstance(location, str | os.PathLike):
            raise InvalidValueError(f"a store is a Store, a file's path, :memory: or a URL, not {location!r:.80}")
        self.database = _open(os.fspath(location))

    @property
    def name(self) -> str:
        """The path or URL, without any password."""
        return self.database.name

    @property
    def files(self) -> tuple[str, ...]:
        """The paths that hold a SQLite store."""
        if not os.path.isabs(self.name):
            return ()
        paths = dict.fromkeys((self.name, os.path.realpath(self.name)))  # SQLite follows a link.
        return tuple(path + end for path in paths for end in ("", "-wal", "-shm", "-journal"))

    def __repr__(self) -> str:
        return f"Store({self.name!r})"

    def write(self, work: Callable[[Tx], T]) -> Awaitable[T]:
        """Run `work` atomically. It is durable on return, and a cancellation is raised only after it has ended."""
        return self.database.write(work)

    def read(self, work: Callable[[Tx], T], *, large: bool = False) -> Awaitable[T]:
        """Run `work` on a consistent view. `large` keeps a long read off the event loop."""
        return self.database.read(work, large=large)

    def close(self) -> None:
        """Work that is asked for afterwards raises `StoreError`."""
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
    if not is_url and _MISTYPED_URL.search(location):  # As a file's name, its password would be shown.
        raise InvalidValueError("a store is in PostgreSQL only when written as postgresql://USER:PASSWORD@HOST/NAME")
    if is_url or not location.strip():
        given = f"a {scheme}:// URL" if is_url else "blank"
        raise InvalidValueError(f"a store is a file's path, :memory: or a postgresql:// URL, but this one is {given}")
    return Sqlite(location if location == MEMORY else str(Path(location).expanduser().absolute()))
