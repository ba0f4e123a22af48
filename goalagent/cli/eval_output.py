"""What `goalagent eval` shows and writes."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from goalagent.base.errors import InvalidValueError
from goalagent.benchmark.comparison import Comparison
from goalagent.benchmark.files import PathLike
from goalagent.benchmark.results import Results
from goalagent.benchmark.summaries import caveats
from goalagent.cli.screen import Screen, line, print_json, print_lines
from goalagent.cli.wording import spend


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[PathLike | None]) -> None:
    """Find out before the work, and not after it, that a file cannot be written or would replace another."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        target = Path(os.path.realpath(path))
        if str(target) in taken:
            raise InvalidValueError(f"{path} is also another of this command's files; choose a different name")
        if target.is_dir() or not os.access(target if target.exists() else target.parent, os.W_OK):
            raise InvalidValueError(f"cannot write {path}: name a file in a folder that exists and can be written")
        taken.add(str(target))


@contextmanager
def progress_bar(results: Results) -> Iterator[Callable[[Results], None] | None]:
    screen = Screen(sys.stderr)
    if not screen.is_terminal:
        yield None
        return
    from rich import progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), "{task.description}"
    with progress.Progress(*columns, console=screen.console, transient=True) as bar:
        task = bar.add_task("", total=results.offered)
        yield lambda now: bar.update(task, completed=len(now), description=spend(now.spent))


def show(outcome: Results | Comparison, as_json: bool) -> None:
    if as_json:
        print_json(outcome.to_dict())
    else:
        print_lines(line(text, wrap=not text.count("  ")) for text in repr(outcome).split("\n"))


def deliver(results: Results, out: str | None, report: str | None, as_json: bool) -> None:
    show(results, as_json)
    if as_json:
        Screen(sys.stderr).say(map(line, caveats(results)))
    if out and results:
        results.save(out)
    if report and results:
        results.save_report(report)
