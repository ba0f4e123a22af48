"""Taking jobs from Procrastinate, through any outage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import procrastinate
import psycopg
from procrastinate.exceptions import ConnectorException
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager

from goalagent.base.text import one_line
from goalagent.runtime import cluster_tables
from goalagent.store.postgres import SCHEMA, Postgres

_POLL_SECONDS = 1
_HEARTBEAT_SECONDS = 2
_STALLED_SECONDS = 10
_CONNECT_SECONDS = 2
_FAULTS = (ConnectorException, psycopg.Error)

_log = logging.getLogger("goalagent.worker")


class _Jobs(JobManager):
    async def finish_job(self, job: Job, status: Status, delete_job: bool) -> None:
        # A sweep has removed the job already, or will.
        with suppress(*_FAULTS):
            await super().finish_job(job, status, delete_job)


async def _configure(connection: "psycopg.AsyncConnection[Any]") -> None:
    await connection.set_autocommit(True)  # So that a worker which freezes is in no transaction.
    await connection.execute(f"SET search_path = {SCHEMA}; SET enable_seqscan = off; SET jit = off".encode())


async def take_jobs(
    database: Postgres,
    queue: str,
    concurrency: int,
    advance: Callable[[str], Awaitable[None]],
    on_ready: Callable[[], None],
) -> None:
    """Call `advance` with each job's goal, until cancelled. A call is cancelled when the connection is lost."""

    async def task(id: str) -> None:
        await advance(id)

    connected = False
    while True:
        connector = procrastinate.PsycopgConnector(
            kwargs=database.options | {"application_name": cluster_tables.client_name(queue)},
            configure=_configure,
            min_size=1,
            max_size=3,
            timeout=_CONNECT_SECONDS,
        )
        app = procrastinate.App(connector=connector)
        app.job_manager = _Jobs(connector)
        app.task(name=cluster_tables.TASK)(task)
        try:
            # Alone, the pool would retry at ever longer intervals, and not say why.
            await (await psycopg.AsyncConnection.connect(**database.options)).close()
            await app.open_async()
            connected = True
            on_ready()
            await _work(app, queue, concurrency)
        except _FAULTS as error:
            if connected:
                _log.warning("lost the queue, and will keep trying: %s", one_line(str(error.__cause__ or error)))
            connected = False
        finally:
            await app.close_async()
        if (current := asyncio.current_task()) and current.cancelling():  # A fault on the way out took its place.
            raise asyncio.CancelledError
        await asyncio.sleep(0.25)


async def _work(app: procrastinate.App, queue: str, concurrency: int) -> None:
    """Procrastinate's worker, which ends at the first fault."""
    clearing = asyncio.create_task(_clear_stalled(app.job_manager, queue))
    try:
        await app.run_worker_async(
            queues=[queue],
            concurrency=concurrency,
            fetch_job_polling_interval=_POLL_SECONDS,
            update_heartbeat_interval=_HEARTBEAT_SECONDS,
            shutdown_graceful_timeout=0,
            delete_jobs="always",
            install_signal_handlers=False,
        )
    finally:
        clearing.cancel()


async def _clear_stalled(jobs: JobManager, queue: str) -> None:
    """Remove the jobs of lost workers. Their goals get new ones, which wake a worker where a retried job would not."""
    while True:
        with suppress(*_FAULTS):
            for job in await jobs.get_stalled_jobs(queue=queue, seconds_since_heartbeat=_STALLED_SECONDS):
                await jobs.finish_job(job, Status.ABORTED, True)
        await asyncio.sleep(_HEARTBEAT_SECONDS)
