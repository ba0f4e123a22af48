"""`goalagent restore`."""

from collections.abc import Iterator

import click

from goalagent.base.text import one_line
from goalagent.cli.endings import Commands
from goalagent.cli.exits import FAILED
from goalagent.cli.screen import Line, line, print_json, print_lines
from goalagent.cli.stores import json_option, open_goals, store_option
from goalagent.cli.wording import count
from goalagent.workspace.workspace import Restored


@click.command("restore")
@click.argument("id")
@click.option("--undo", is_flag=True, help="Undo the last restore instead.")
@store_option
@json_option
@click.pass_context
def command(context: click.Context, id: str, undo: bool, store: str | None, as_json: bool) -> None:
    """Undo what the goal ID changed in its workspace.

    A file that you have edited since is left alone and named, and the exit status is then 1.
    """
    with open_goals(store) as goals:
        restored = goals.restore(id, undo=undo)
        way_back = Commands.of(goals.store, store).offer("Undo", "restore", id, *["--undo"] * (not undo))
    if as_json:
        print_json(
            {"id": id, "restored": restored.paths, "skipped": restored.skipped, "earlier": restored.earlier or None}
        )
    else:
        print_lines([*_lines(restored), *(way_back if restored.paths else ())])
    context.exit(FAILED if restored.skipped else 0)


def _lines(restored: Restored) -> Iterator[Line]:
    paths, skipped = restored.paths, restored.skipped
    yield line(f"Restored {count(len(paths), 'path')}:" if paths else "Nothing was restored.")
    yield from (line(one_line(path, 4096), lead="  ", wrap=False) for path in paths)
    if skipped:
        why = "edited since, perhaps not the run's work, without a copy, or not writable"
        yield line((f"Could not undo every change to {count(len(skipped), 'path')} ({why}):", "yellow"))
    yield from (line(one_line(path, 4096), lead="  ", wrap=False) for path in skipped)
    if restored.earlier:
        yield line(f"Their earlier versions are in {restored.earlier}", wrap=False)
