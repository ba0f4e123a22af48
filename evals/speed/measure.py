"""One measurement of one contender, in the process that the harness starts for it."""

import asyncio
import gc
import sqlite3
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from evals.speed.workload import ANSWER, CHILD_TURNS, Job, require

_WAL_AND_FULL = ("wal", 2)


@contextmanager
def _watched_connections() -> Iterator[tuple[list[sqlite3.Connection], list[str]]]:
    """The connections that a contender opens meanwhile, and the statements that it runs on them."""
    connections, statements, connect = [], [], sqlite3.connect

    def watched(*args, **options) -> sqlite3.Connection:
        connections.append(connection := connect(*args, **options | {"check_same_thread": False}))
        connection.set_trace_callback(statements.append)
        return connection

    with patch("sqlite3.connect", watched), patch("sqlite3.dbapi2.connect", watched):
        yield connections, statements
    for connection in connections:
        with suppress(sqlite3.ProgrammingError):  # Closed.
            connection.set_trace_callback(None)


def _durability(connections: list[sqlite3.Connection]) -> Iterator[tuple]:
    for connection in connections:
        with suppress(sqlite3.ProgrammingError):
            yield tuple(connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous"))


async def _measure(contender, job: Job, children: int) -> dict:
    turns, settings, commits = job.turns, set(), []

    def inspect() -> None:
        commits.append(statements.count("COMMIT"))
        settings.update(_durability(connections))

    async with AsyncExitStack() as stack:
        # A short run finishes the lazy imports, and shows how durable the contender really is.
        with _watched_connections() as (connections, statements):
            run = await stack.enter_async_context(contender(job))
            job.turns, job.on_call = CHILD_TURNS, inspect
            await run(1)
        commits_a_turn = (commits[-1] - commits[0]) / (len(commits) - 1)
        require(settings == {_WAL_AND_FULL}, f"journal_mode and synchronous are {settings}")
        require(commits_a_turn >= 1, "it does not commit at every turn")

        job.turns, job.on_call, job.calls, job.verdicts, job.longest_history = turns, None, 0, 0, 0
        gc.collect()
        started = time.perf_counter()
        answer = await run(children)
        seconds = time.perf_counter() - started

    require(answer == ANSWER, f"it answered {answer!r}")
    require(job.calls == turns * (children or 1), f"it made {job.calls} tool calls")
    require(job.verdicts >= children, f"it judged {job.verdicts} children")
    require(job.api or job.longest_history > 2 * turns, f"the model saw only {job.longest_history} messages")
    with closing(sqlite3.connect(job.store)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return {"seconds": seconds, "disk_bytes": job.store.stat().st_size, "commits_a_turn": commits_a_turn}


def measure(folder: Path, contender: str, turns: int = CHILD_TURNS, children: int = 0, **options) -> dict:
    """`contender` names an async context manager of a `Job`, which sets up and yields the function to time."""
    module, name = contender.split(":")
    opened = getattr(import_module(f"evals.speed.{module}"), name)
    return asyncio.run(_measure(opened, Job(folder / "store.db", turns, **options), children))
