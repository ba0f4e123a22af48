"""`goalagent hook`."""

import asyncio
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from goalagent.base.calls import run_sync
from goalagent.base.errors import GoalAgentError
from goalagent.cli.exits import FAILED, explain
from goalagent.cli.options import RunOptions, run_options
from goalagent.cli.quantities import Seconds
from goalagent.goal.checks import SchemaCheck
from goalagent.integrations.hook import HookInput, StopHook, notice
from goalagent.runtime.planning import as_checks


class Hook(click.Command):
    def report_error(self, error: BaseException) -> int:
        """Exit status 2 would send the agent back for ever, and with any other but 0 a host may hide the cause."""
        reply = notice(f"the goal is NOT proven, because the hook failed: {explain(error)}")
        click.echo(reply["systemMessage"], err=True)
        if _at_terminal():
            return FAILED
        click.echo(json.dumps(reply))
        return 0


def _at_terminal() -> bool:
    return sys.stdin is None or sys.stdin.isatty()


@click.command("hook", cls=Hook)
@click.argument("condition")
@click.option(
    "--hook-timeout",
    type=Seconds(),
    default=570,
    help="Stop with an error after this long. Keep it below the host's timeout for the hook. Default: 570 seconds.",
)
@run_options
def command(condition: str, hook_timeout: float, **values: Any) -> None:
    """Keep Claude Code or Codex working until CONDITION is proven. Install this command as its Stop hook.

    Limits apply to the judge's work on each message of yours. Options that shape goalagent's own agent have no effect.
    When the hook gives up or fails, the agent stops and you are told that the goal is not proven.
    """
    if _at_terminal():
        raise click.UsageError("this is for Claude Code or Codex to call, with its JSON on standard input")
    event = HookInput.parse(sys.stdin.buffer.read())
    folder = _project_folder(event.cwd) / os.path.expanduser(values["workspace"] or "")
    options = replace(RunOptions.gather(values | {"workspace": str(folder)}), after=None, read_only=False)
    with options.open_judge() as agent:
        goal = options.goal(agent)
        if schema := goal.pop("output_type", None):
            goal["checks"] = [*as_checks(goal["checks"]), SchemaCheck(schema)]
        click.echo(json.dumps(run_sync(_answer(StopHook(agent, condition, event, goal), hook_timeout))))


async def _answer(hook: StopHook, seconds: float) -> dict[str, str]:
    """A hook that its host has to kill cannot say that nothing was proven."""
    try:
        return await asyncio.wait_for(hook.answer(), seconds)
    except TimeoutError:
        raise GoalAgentError(f"it had no verdict in {seconds:g} seconds; raise --hook-timeout") from None


def _project_folder(cwd: str | None) -> Path:
    """Claude Code's `cwd` follows its agent into subfolders, where a check might run only a part of the tests."""
    here, project = Path(cwd or ".").resolve(), os.environ.get("CLAUDE_PROJECT_DIR")
    if not project or not here.is_relative_to(top := Path(project).resolve()):
        return here
    return next(each for each in (here, *here.parents) if each == top or (each / ".git").is_file())  # A worktree.
