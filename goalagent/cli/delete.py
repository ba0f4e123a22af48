"""`goalagent delete`."""

import click

from goalagent.cli.screen import line, print_json, print_lines
from goalagent.cli.stores import json_option, open_goals, store_option


@click.command("delete")
@click.argument("id")
@store_option
@json_option
def command(id: str, store: str | None, as_json: bool) -> None:
    """Delete the goal ID, its sub-goals and its snapshots. The workspace stays as it is, and cannot be restored."""
    with open_goals(store) as goals:
        goals.delete(id)
    if as_json:
        print_json({"deleted": [id]})
    else:
        print_lines([line(f"Deleted {id}.")])
