"""The least that a durable turn can cost: one commit for the reply, and one for the result."""

import sqlite3
from contextlib import asynccontextmanager, closing

from evals.speed.workload import ANSWER, Job
from goalagent.store.sqlite import LONE_LOG_PAGES, PAGE_BYTES


@asynccontextmanager
async def turns(job: Job):
    fetch = job.tool()

    def append(entry: str) -> None:
        with connection:
            connection.execute("INSERT INTO journal VALUES (?)", (entry,))

    async def run(_: int) -> str:
        history = [job.prompt]
        while number := job.next_record(history[-1], len(history)):
            history.append(f"fetch({number})")
            append(history[-1])
            history.append(await fetch(number))
            append(history[-1])
        return ANSWER

    with closing(sqlite3.connect(job.store)) as connection:
        connection.executescript(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA wal_autocheckpoint = {LONE_LOG_PAGES}")
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE journal (entry)")
        yield run
