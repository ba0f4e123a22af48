"""`goalagent show`."""

import sys
import time

import click

from goalagent.base.calls import run_sync
from goalagent.cli.details import detail_lines, diff_lines
from goalagent.cli.endings import Commands
from goalagent.cli.exits import exit_status, report_error
from goalagent.cli.live import progress_for
from goalagent.cli.screen import Screen, line, print_json, print_lines
from goalagent.cli.stores import json_option, open_goals, store_option
from goalagent.continuation import tables
from goalagent.runtime import runs
from goalagent.runtime.goals import Goals

_POLL_SECONDS = 0.25


@click.command("show")
@click.argument("id")
@click.option("--diff", is_flag=True, help="Print what the run changed in its workspace, as a unified diff.")
@click.option("--follow", is_flag=True, help="Watch until the goal ends or rests, and exit as run would.")
@store_option
@json_option
@click.pass_context
def command(context: click.Context, id: str, diff: bool, follow: bool, store: str | None, as_json: bool) -> None:
    """Show the goal ID: its state, spend and answer, each criterion with its proof, and the tree of its sub-goals."""
    with open_goals(store) as goals:
        status = _follow(goals, id) if follow else 0
        run = goals.get(id)
        if as_json:
            print_json(run.to_dict() | ({"diff": goals.diff(id)} if diff else {}))
        elif diff:
            _print_diff(goals.diff(id))
        else:
            print_lines(detail_lines(run, goals.settings(id), Commands.of(goals.store, store)))
    context.exit(status)


def _follow(goals: Goals, id: str) -> int:
    try:
        with progress_for(Screen(sys.stderr), (), priced=False) as progress:
            while True:
                began = time.monotonic()
                claimed = run_sync(_is_claimed(goals, id))
                progress.catch_up(run := goals.get(id))
                if run.status.terminal or not claimed:
                    return exit_status(run.status)
                time.sleep(max(_POLL_SECONDS, 4 * (time.monotonic() - began)))  # A large tree is slow to read.
    except KeyboardInterrupt as interrupt:
        return report_error(interrupt)


async def _is_claimed(goals: Goals, id: str) -> bool:
    """A status alone cannot tell: workers wake a goal that was interrupted when one of them died."""
    return await goals.store.read(lambda tx: runs.load(tx, tables.load(tx, id).root_id).claimed)


def _print_diff(diff: str) -> None:
    screen = Screen(sys.stdout)
    if not diff:
        Screen(sys.stderr).say([line("The run changed no files.")])
    elif screen.is_terminal:
        screen.say(diff_lines(diff))
    else:
        screen.write(diff.encode(errors="surrogateescape"))  # Exact, so that it applies as a patch.
