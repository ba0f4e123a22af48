"""`goalagent pause`."""

import click

from goalagent.cli.endings import print_state
from goalagent.cli.stores import json_option, open_goals, store_option


@click.command("pause")
@click.argument("id")
@store_option
@json_option
def command(id: str, store: str | None, as_json: bool) -> None:
    """Pause the tree that the goal ID belongs to, also one that another process is working on."""
    with open_goals(store) as goals:
        print_state(goals.pause(id), goals.store, store, as_json=as_json)
