"""`goalagent prune`."""

from datetime import timedelta

import click

from goalagent.cli.quantities import Age
from goalagent.cli.screen import line, print_json, print_lines
from goalagent.cli.stores import json_option, open_goals, store_option
from goalagent.cli.wording import count


@click.command("prune")
@click.option("--older-than", type=Age(), required=True, help="How long ago a goal ended, such as 30d or 12h.")
@click.option("--unfinished", is_flag=True, help="Also delete goals that have rested that long, and could be resumed.")
@store_option
@json_option
def command(older_than: float, unfinished: bool, store: str | None, as_json: bool) -> None:
    """Delete the goals that ended long ago, with their sub-goals and snapshots."""
    with open_goals(store) as goals:
        deleted = goals.prune(timedelta(seconds=older_than), unfinished=unfinished)
    if as_json:
        print_json({"deleted": deleted})
    else:
        print_lines([line(f"Deleted {count(len(deleted), 'goal')}.")])
