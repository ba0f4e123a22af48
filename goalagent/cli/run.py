"""`goalagent run`."""

from functools import partial
from typing import Any

import click

from goalagent.cli.inputs import STDIN, read_text
from goalagent.cli.options import RunOptions, run_options
from goalagent.cli.stores import json_option
from goalagent.cli.watching import Watcher
from goalagent.goal.state import check_condition


@click.command("run")
@click.argument("condition", required=False)
@click.option("--condition-file", metavar="FILE", help="Read the condition from a file.")
@run_options
@click.option("--detach", is_flag=True, help="Hand the goal to `goalagent worker` processes, and print its id.")
@json_option
@click.pass_context
def command(
    context: click.Context,
    /,
    condition: str | None,
    condition_file: str | None,
    detach: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Work until CONDITION is proven. With -, it is read from standard input.

    Unless you limit tokens or dollars, the limits are 10,000,000 tokens and $10. The default is 25 attempts.

    Exit status: 0 completed; 1 failed, cancelled or an error; 2 wrong call; 3 blocked or paused; 4 limited; 130 Ctrl-C.
    """
    inputs = (values[name] for name in ("task", "task_file", "output_schema", "agents"))
    if [condition, condition_file, *inputs].count(STDIN) > 1:
        raise click.UsageError("only one thing can be read from standard input")
    condition = check_condition(_read_condition(condition, condition_file))
    options = RunOptions.gather(values)
    if detach and (options.mcp or options.worker):
        raise click.UsageError("workers cannot start MCP servers or a --worker command: leave out --detach")
    with options.open_agent(condition=condition) as agent:
        watcher = Watcher(agent.goals, options.store, as_json=as_json)
        goal = options.goal(agent)
        if detach:
            context.exit(watcher.report_submitted(agent.submit(condition, **goal), options.notes))
        pursue = partial(agent.pursue, condition, **goal)
        context.exit(watcher.report(lambda: watcher.see_through(agent, pursue, options.notes)))


def _read_condition(typed: str | None, file: str | None) -> str:
    if (typed is None) == (file is None):
        raise click.UsageError('give one condition, as in goalagent run "the tests pass", or with --condition-file')
    source = STDIN if typed == STDIN else file
    return typed or "" if source is None else read_text(source)
