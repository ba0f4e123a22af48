"""`goalagent cancel`."""

import click

from goalagent.cli.endings import print_state
from goalagent.cli.stores import json_option, open_goals, store_option


@click.command("cancel")
@click.argument("id")
@store_option
@json_option
def command(id: str, store: str | None, as_json: bool) -> None:
    """End the goal ID and its unfinished sub-goals for good, also while another process is working on them."""
    with open_goals(store) as goals:
        print_state(goals.cancel(id), goals.store, store, as_json=as_json)
