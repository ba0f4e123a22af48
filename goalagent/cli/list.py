"""`goalagent list`."""

import sys
from collections.abc import Iterator, Sequence

import click

from goalagent.base.text import one_line
from goalagent.base.values import Json
from goalagent.cli import wording
from goalagent.cli.quantities import Count
from goalagent.cli.screen import Line, Screen, line, print_json
from goalagent.cli.stores import json_option, open_goals, store_option
from goalagent.runtime.run import RunSummary


@click.command("list")
@click.option("--limit", type=Count(), default=50, help="How many goals to list. Default: 50.")
@store_option
@json_option
def command(limit: int, store: str | None, as_json: bool) -> None:
    """List goals, the newest first."""
    with open_goals(store) as goals:
        runs = goals.list(limit + 1)
    out, aside = Screen(sys.stdout), Screen(sys.stderr)
    if as_json:
        print_json({"goals": [_as_json(run) for run in runs[:limit]]})
    elif runs:
        out.say(_table(runs[:limit], out.console.width if out.is_terminal else 200))
    else:
        aside.say([line("There are no goals yet.")])
    if len(runs) > limit:
        aside.say([line(("There are older goals; raise --limit to see them.", "dim"))])


def _as_json(run: RunSummary) -> Json:
    usage = run.usage
    return {
        "id": run.id,
        "status": run.status,
        "reason": run.reason,
        "condition": run.condition,
        "usage": {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "cost_usd": usage.cost},
        "created_at": run.created_at.isoformat(),
    }


def _table(runs: Sequence[RunSummary], width: int) -> Iterator[Line]:
    spends = [wording.dollars(run.usage.cost) if run.usage.cost else wording.spend(run.usage) for run in runs]
    ids, states = max(2, *(len(run.id) for run in runs)), max(6, *(len(run.status) for run in runs))
    spent = max(map(len, spends))
    head = f"{'ID':{ids}}  {'STATUS':{states}}  {'STARTED':16}  {'SPENT':>{spent}}  "
    yield line((f"{head}CONDITION", "dim"), wrap=False)
    for run, spend in zip(runs, spends, strict=True):
        rest = f"  {wording.moment(run.created_at)}  {spend:>{spent}}  "
        condition = one_line(run.condition, max(20, width - len(head)))
        yield line(f"{run.id:{ids}}  ", wording.state(run.status, states), rest, condition, wrap=False)
