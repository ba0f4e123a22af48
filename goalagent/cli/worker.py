"""`goalagent worker`."""

import asyncio
import logging
import os
import pkgutil
import signal
import sys
from contextlib import ExitStack, suppress

import click

from goalagent.base.errors import GoalAgentError, InvalidValueError, describe
from goalagent.base.text import printable, scrub
from goalagent.cli.quantities import Count, Seconds
from goalagent.cli.stores import open_store, store_option
from goalagent.runtime.agent import Agent
from goalagent.runtime.cluster_worker import CONCURRENCY, DRAIN_SECONDS, ClusterWorker


@click.command("worker")
@click.argument("path", metavar="[MODULE:AGENT]", required=False)
@store_option
@click.option("--jobs", type=Count(), default=CONCURRENCY, help=f"Goals to work on at once. Default: {CONCURRENCY}.")
@click.option(
    "--drain",
    type=Seconds(zero=True),
    default=DRAIN_SECONDS,
    help=f"How long calls in flight may go on after SIGTERM or Ctrl-C. Default: {DRAIN_SECONDS:g}s.",
)
def command(path: str | None, store: str | None, jobs: int, drain: float) -> None:
    """Work on the goals that were started with --detach or, with MODULE:AGENT, submitted to that Agent.

    The store is a PostgreSQL URL, by default the agent's own. Run as many workers as you like, on any machines that
    share the workspace.
    """
    agent = None if path is None else _load(path)
    with ExitStack() as stack:
        opened = agent.store if agent and store is None else stack.enter_context(open_store(store))
        worker = ClusterWorker(agent, store=opened, concurrency=jobs, drain_seconds=drain)
        _log_to_stderr(stack)
        asyncio.run(_serve(worker))


async def _serve(worker: ClusterWorker) -> None:
    """A signal drains the worker, and a second cuts that short. One that is ignored, as under nohup, stays so."""
    serving = asyncio.create_task(worker.serve())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    with suppress(asyncio.CancelledError):
        await serving


def _load(path: str) -> Agent:
    module, _, name = path.partition(":")
    if not (module and name):
        raise InvalidValueError(f"name the agent as MODULE:AGENT, such as shop.agents:billing, not {path!r:.100}")
    sys.path.insert(0, os.getcwd())
    try:
        agent = pkgutil.resolve_name(f"{module.removesuffix('.py').removeprefix('./').replace('/', '.')}:{name}")
    except GoalAgentError:
        raise
    except Exception as error:
        raise InvalidValueError(f"{path:.100} cannot be loaded: {describe(error)}") from error
    if not isinstance(agent, Agent):
        raise InvalidValueError(f"{path:.100} is a {type(agent).__name__}, not an Agent")
    return agent


class _Scrubbed(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(scrub(super().format(record)))


def _log_to_stderr(stack: ExitStack) -> None:
    log, handler = logging.getLogger("goalagent"), logging.StreamHandler()
    handler.setFormatter(_Scrubbed("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    stack.callback(log.removeHandler, handler)
    log.setLevel(logging.INFO)
    for library in ("procrastinate", "psycopg"):  # They fill pages in an outage, which the worker reports in one line.
        logging.getLogger(library).setLevel(logging.CRITICAL)
