"""`goalagent mcp`."""

from typing import Any

import click

from goalagent.base.calls import run_sync
from goalagent.base.text import printable
from goalagent.cli.options import RunOptions, run_options
from goalagent.integrations.mcp import require_mcp
from goalagent.integrations.mcp_server import GoalServer

_OF_ONE_GOAL = ("task", "task_file", "output_schema", "after", "id")


@click.command("mcp")
@run_options
def command(**values: Any) -> None:
    """Serve delegate_subgoal and evaluate_goal to an MCP client, on standard input and output.

    Tokens, dollars and time limit all calls of the server's life together: by default, 10,000,000 tokens and $10.
    Attempts and turns limit each delegated goal. Checks run at each evaluation. A call can only narrow what is allowed.
    """
    require_mcp()
    options = RunOptions.gather(values)
    judges_only = options.max_depth == 0 and options.agents is None
    with options.open_judge() if judges_only else options.open_agent() as agent:
        limits: dict[str, Any] = dict(options.goal(agent))
        server = GoalServer(agent, **limits)
        crew, workspace = agent.runtime.crew, agent.settings.workspace
        described = [each.describe() for each in (workspace, crew.main.worker) if each and hasattr(each, "describe")]
        for note in (*options.notes, *described):
            click.echo(printable(note), err=True)
        run_sync(server.serve_stdio())


# The client brings the goals.
command.params = [each for each in command.params if each.name not in _OF_ONE_GOAL]
