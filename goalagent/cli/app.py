"""The `goalagent` command. It knows the others by name only, so that `--help` imports none of them."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from goalagent.cli.exits import report_error, stop_on_signals

COMMANDS = {
    "run": "Work until a condition is proven.",
    "resume": "Go on with a goal that has stopped.",
    "show": "Show a goal's state, proof and sub-goals, or what it changed.",
    "list": "List the newest goals.",
    "pause": "Stop a goal, to be resumed later.",
    "cancel": "End a goal for good.",
    "restore": "Undo what a goal changed in its workspace.",
    "delete": "Delete a goal, its sub-goals and its snapshots.",
    "prune": "Delete old goals.",
    "eval": "Measure a judge on labelled cases.",
    "hook": "Keep a coding agent working until a condition is proven.",
    "mcp": "Serve goals to an MCP client.",
    "worker": "Work on the goals that were started with --detach.",
}
"""Each is a module of this package with a click `command`. One whose class has a `report_error(error) -> int` of its
own reports its errors, usage errors included, and chooses the exit status."""


class App(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"goalagent.cli.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A host takes exit status 2 from its hook as an order to go on, so the hook must report misplaced options.
        if "hook" in args and args[0].startswith("-") and args[0] not in ("--version", *ctx.help_option_names):
            at = args.index("hook")
            args = ["hook", *args[:at], *args[at + 1 :]]
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[str | None, Any, list[str]]:
        names = self.list_commands(ctx)
        if args[0] not in names and not ctx.resilient_parsing:
            raise click.UsageError(f"there is no command {args[0]!r:.80}; the commands are {', '.join(names)}")
        return args[0], self.get_command(ctx, args[0]), args[1:]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, COMMANDS[name]) for name in self.list_commands(ctx)])

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        with stop_on_signals():
            try:
                return super().invoke(ctx)
            except (click.exceptions.Exit, click.exceptions.NoArgsIsHelpError, BrokenPipeError):
                raise
            except (Exception, KeyboardInterrupt) as error:
                command = self.get_command(ctx, ctx.invoked_subcommand or "")
                ctx.exit(getattr(command, "report_error", report_error)(error))


@click.group("goalagent", cls=App, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="goalagent", message="%(package)s %(version)s")
def main() -> None:
    """An LLM agent that works until an independent evaluator finds its goal proven by evidence.

    \b
    goalagent run "the tests pass" --check pytest --protect tests/
    """
