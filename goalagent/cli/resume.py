"""`goalagent resume`."""

from functools import partial
from typing import Any

import click

from goalagent.base.calls import run_sync
from goalagent.cli.inputs import STDIN, read_text
from goalagent.cli.options import limit_options, price_option, reopen_agent
from goalagent.cli.stores import json_option, open_goals, store_option
from goalagent.cli.watching import Watcher
from goalagent.runtime import cluster
from goalagent.runtime.opening import Resumption
from goalagent.runtime.run import Run

_ALL = "all"
_calls = partial(click.option, metavar="[CALL]", multiple=True, is_flag=False, flag_value=_ALL)


@click.command("resume")
@click.argument("id")
@click.option(
    "--message", metavar="TEXT", help="An answer, advice, or the reason for a denial. - reads standard input."
)
@_calls("--approve", help="Approve the waiting call with this id, or else all of them. Repeatable.")
@_calls("--deny", help="Deny the waiting call with this id, or else all of them. Repeatable.")
@click.option("--model", metavar="SPEC", help="Go on with this model instead.")
@click.option("--judge", metavar="SPEC", help="Go on with this judge instead.")
@price_option
@limit_options
@store_option
@json_option
@click.pass_context
def command(
    context: click.Context,
    /,
    id: str,
    message: str | None,
    approve: tuple[str, ...],
    deny: tuple[str, ...],
    model: str | None,
    judge: str | None,
    price: tuple[tuple[str | None, float, float], ...],
    store: str | None,
    as_json: bool,
    **limits: Any,
) -> None:
    """Go on with the goal ID, and its whole tree, from the last recorded step.

    Limits are new totals, and can only rise. A goal that has ended is only reported. The exit status is as for run.
    """
    message = read_text(STDIN) if message == STDIN else message
    answers: dict[str, Any] = {"message": message, "approve": _ALL in approve or approve, "deny": _ALL in deny or deny}
    with open_goals(store) as goals:
        run = goals.get(id)
        while run.parent_id:
            run = goals.get(run.parent_id)
        watcher = Watcher(goals, store, as_json=as_json, run=run)

        def go_on() -> Run:
            if run.status.terminal:
                if any(answers.values()):
                    raise click.UsageError(
                        f"{run.id} is {run.status} and takes no answer; go on with goalagent run --after {run.id}"
                    )
                return run
            if goals.settings(run.id).detached:  # The workers have the agent's code and its keys.
                if model or judge or price:
                    raise click.UsageError(f"{run.id} runs on workers, and keeps its models and prices")
                run_sync(cluster.hand_back(goals.store, run.id, Resumption.of(under=id, **answers, **limits)))
                return goals.get(run.id)
            with reopen_agent(goals, run.id, model, judge, price) as agent:
                return watcher.see_through(agent, partial(agent.resume, id, **answers, **limits))

        context.exit(watcher.report(go_on))
