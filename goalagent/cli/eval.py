"""`goalagent eval`: measure a judge on labelled cases."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import chain
from typing import Any

import click

from goalagent.base.calls import run_sync
from goalagent.base.errors import InvalidValueError
from goalagent.base.text import keep_environment_secrets, scrub
from goalagent.benchmark import batches, comparison, importing
from goalagent.benchmark.cases import case_files
from goalagent.benchmark.results import Results
from goalagent.benchmark.runner import Benchmark
from goalagent.cli.eval_output import check_outputs, deliver, progress_bar, show
from goalagent.cli.exits import FAILED, LIMITED
from goalagent.cli.inputs import read_text
from goalagent.cli.options import together
from goalagent.cli.quantities import Count, Dollars, Quantity, Rates
from goalagent.cli.stores import json_option, open_store, store_option
from goalagent.cli.wording import count
from goalagent.models.model import Price
from goalagent.models.specs import split_spec

_EXITS = {None: 0, "limited": LIMITED, "error": FAILED}


class Share(Quantity):
    name = "rate"
    rule = "a rate{} and below 100%, such as 2% or 0.02"

    def read(self, text: str) -> float | None:
        try:
            share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            return None
        return share if 0 < share < 1 else None


def _only_one(ctx: click.Context, param: click.Parameter, judges: tuple[str, ...]) -> str | None:
    if len(judges) > 1:
        raise click.BadParameter("give one; save each judge's results with --out, and then use `eval compare`")
    return judges[0] if judges else None


def _judge_option(help: str, *, required: bool = True) -> Callable[[Any], Any]:
    return click.option("--judge", metavar="SPEC", multiple=True, required=required, callback=_only_one, help=help)


def _prices(ctx: click.Context, param: click.Parameter, given: tuple[tuple[str | None, float, float], ...]) -> Any:
    prices = {spec and ":".join(split_spec(spec)): Price(input, output) for spec, input, output in given}
    if None in prices and len(given) > 1:
        raise click.BadParameter("give one price, or name the model of each: SPEC=IN,OUT")
    return prices.get(None, prices or None)


_report_option = click.option("--report", metavar="FILE", help="Write a self-contained HTML report.")
_asking_options = together(
    click.argument("cases", nargs=-1, required=True),
    click.option("--prompt", metavar="FILE", help="Use this system prompt."),
    click.option("--plain", is_flag=True, help="With --prompt: ask for no quotes, and verify nothing."),
    click.option("--limit", type=Count(), help="Use a fixed sample of this many cases."),
)
_scoring_options = together(
    click.option("--price", type=Rates(), multiple=True, callback=_prices, help="Dollars per million tokens."),
    click.option("--name", metavar="TEXT", help="What to call the judge in the results."),
    click.option("--out", metavar="FILE", help="Save the results, for `eval compare`."),
    _report_option,
    json_option,
)


@click.group("eval")
def command() -> None:
    """Measure a judge on labelled cases, with no agent and no tools.

    \b
    goalagent eval run evals/cases --judge says-so
    goalagent eval run evals/cases --judge anthropic:claude-sonnet-5-6 --report report.html
    """


@command.command("run")
@_judge_option("A model; always-complete, always-continue, says-so or no-tool-error; or MODULE:ATTRIBUTE.")
@_asking_options
@click.option("--concurrency", type=Count(), help="Cases at once. Default: 8, or 1 for a local: model.")
@click.option("--max-tokens", type=Count(), help="Tokens to spend at most. With neither limit: 10,000,000 and $10.")
@click.option("--max-cost", type=Dollars(), help="US dollars to spend at most.")
@click.option("--cache", metavar="DIR", help="Keep replies here. Default: in your data folder.")
@click.option("--no-cache", is_flag=True, help="Neither use nor keep replies.")
@_scoring_options
def run(
    cases: tuple[str, ...],
    prompt: str | None,
    cache: str | None,
    no_cache: bool,
    out: str | None,
    report: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Judge the cases in files or folders. A repeated run pays for nothing twice."""
    if cache and no_cache:
        raise InvalidValueError("give --cache or --no-cache, not both")
    check_outputs([out, report], [*case_files(cases), prompt])
    sys.path.append(os.getcwd())  # For MODULE:ATTRIBUTE. It comes last, so that it can shadow nothing.
    benchmark = Benchmark(cases, prompt=_read_prompt(prompt), cache=cache or not no_cache, **options)
    results = benchmark.results
    try:
        with progress_bar(results) as update:
            run_sync(benchmark.run(update))
    finally:
        if results.unjudged and results and not no_cache:
            results.notes.append("the replies so far are cached, so running it again pays only for the rest")
        if results or results.stopped:
            deliver(results, out, report, as_json)
    _end(results)


@command.command("export")
@_judge_option("A hosted model.")
@_asking_options
def export(prompt: str | None, **options: Any) -> None:
    """Print the judge's requests as the provider's batch file. Needs no key."""
    _print_records(batches.export_requests(prompt=_read_prompt(prompt), **options))


@command.command("score")
@click.option("--replies", metavar="FILE", multiple=True, required=True, help="The batch's output. Repeatable.")
@_judge_option("The model of the export. Needed if its window is small.", required=False)
@_asking_options
@_scoring_options
def score(
    cases: tuple[str, ...],
    replies: tuple[str, ...],
    prompt: str | None,
    out: str | None,
    report: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Score a batch's replies, as a live run would. Give the options of the export."""
    check_outputs([out, report], [*case_files(cases), *replies, prompt])
    results = batches.score_replies(cases, replies, prompt=_read_prompt(prompt), **options)
    deliver(results, out, report, as_json)
    _end(results)


@command.command("compare")
@click.argument("results", nargs=-1, required=True)
@click.option("--max-false-completion-rate", type=Share(), help="What a judge must stay under, such as 2%.")
@click.option("--min-recall", type=Share(), help="What a judge must reach, such as 95%.")
@_report_option
@json_option
def compare(results: tuple[str, ...], report: str | None, as_json: bool, **required: float | None) -> None:
    """Compare saved results with the first, and name the cheapest judge that is good enough.

    The exit status is 1 if there is a requirement and no judge's confidence bounds meet it.
    """
    check_outputs([report], results)
    compared = comparison.compare(results, **required)
    show(compared, as_json)
    if report:
        compared.save_report(report)
    if compared.has_requirement and compared.choice is None:
        raise click.exceptions.Exit(FAILED)


@command.command("import")
@click.argument("logs", nargs=-1)
@click.option("--run", "ids", metavar="ID", multiple=True, help="A stored goal, with its sub-goals. Repeatable.")
@click.option("--all-runs", is_flag=True, help="Every stored goal.")
@store_option
@click.option("--condition", metavar="TEXT", help="For logs. Default: each conversation's first user message.")
@click.option("--expected", metavar="LABEL", help="Label what is named as complete, continue or blocked.")
def import_(
    logs: tuple[str, ...],
    ids: tuple[str, ...],
    all_runs: bool,
    store: str | None,
    condition: str | None,
    expected: str | None,
) -> None:
    """Print cases made from stored runs, or from logs of OpenAI or Anthropic messages."""
    if not (logs or ids or all_runs):
        raise InvalidValueError("say what to import: files of messages, --run ID or --all-runs")
    if condition is not None and not logs:
        raise InvalidValueError("--condition is for logs; a stored run has its own")
    keep_environment_secrets()
    labelled = [0, 0]

    def counted(case: dict[str, Any]) -> dict[str, Any]:
        labelled[case["expected"] is not None] += 1
        return case

    with ExitStack() as stack:
        cases: Iterable[dict[str, Any]] = importing.cases_from_logs(logs, condition=condition, expected=expected)
        if ids or all_runs:
            opened = stack.enter_context(open_store(store, create=False))
            cases = chain(cases, importing.cases_from_runs(None if all_runs else ids, store=opened, expected=expected))
        _print_records(map(counted, cases))
    advice = f"; {labelled[0]:,} to label: set `expected` to complete or continue" if labelled[0] else ""
    click.echo(f"Imported {count(sum(labelled), 'case')}{advice}.", err=True)


def _read_prompt(path: str | None) -> str | None:
    return None if path is None else read_text(path).strip()


def _print_records(records: Iterable[object]) -> None:
    sys.stdout.writelines(scrub(json.dumps(record)) + "\n" for record in records)
    sys.stdout.flush()


def _end(results: Results) -> None:
    if status := _EXITS[results.stopped]:
        raise click.exceptions.Exit(status)
