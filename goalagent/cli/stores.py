"""Opening the store that `--store` names, and the options that every command has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import click

from goalagent.base.errors import InvalidValueError, StoreError
from goalagent.runtime.goals import Goals
from goalagent.store.sqlite import MEMORY
from goalagent.store.store import Store

store_option = click.option(
    "--store", metavar="PATH|URL", help="Where goals are kept. Default: GOALAGENT_STORE, or your data folder."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")


def open_store(location: str | None, *, create: bool = True) -> Store:
    path = os.environ.get("GOALAGENT_STORE") if location is None else location
    is_file = path and path != MEMORY and "://" not in path
    if path and is_file and not create and not os.path.exists(os.path.expanduser(path)):
        raise InvalidValueError(f"there is no store at {path:.200}")
    try:
        return Store(location)
    except StoreError as error:
        raise click.UsageError(str(error)) from error


@contextmanager
def open_goals(location: str | None) -> Iterator[Goals]:
    """The goals in a store that exists: a mistyped path must not become a new one."""
    with open_store(location, create=False) as store:
        yield Goals(store)
