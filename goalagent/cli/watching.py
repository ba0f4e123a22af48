"""Seeing a run through: its progress, what it asks, and one report of how it ended."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import click

from goalagent.base.errors import GoalAgentError
from goalagent.cli.asking import ask, can_ask
from goalagent.cli.endings import Commands, answer_text, ending_lines, next_steps
from goalagent.cli.exits import exit_status, explain, report_error
from goalagent.cli.live import progress_for
from goalagent.cli.options import has_prices
from goalagent.cli.progress import Progress
from goalagent.cli.screen import Screen, line, print_json, print_lines
from goalagent.cli.wording import state
from goalagent.continuation.records import Status
from goalagent.runtime.agent import Agent
from goalagent.runtime.goals import Goals
from goalagent.runtime.run import Run
from goalagent.runtime.settings import Settings


class Watcher:
    """Progress and endings go to standard error. Standard output gets the proven answer, or one JSON object."""

    def __init__(self, goals: Goals, store_option: str | None, *, as_json: bool, run: Run | None = None) -> None:
        self._goals, self._as_json, self._run = goals, as_json, run
        self._commands = Commands.of(goals.store, store_option)
        self._screen = Screen(sys.stderr)
        self._progress: Progress | None = None

    def see_through(self, agent: Agent, start: Callable[..., Run], notes: Iterable[str] = ()) -> Run:
        """Call `start(on_event=...)`, and go on for as long as a person here gives the run what it waits for."""
        opening: list[str] | None = [*_crew_lines(agent), *notes]
        priced = has_prices(agent)
        while True:
            self._progress = progress_for(self._screen, opening, priced=priced)
            with self._progress:
                run = self._run = start(on_event=self._progress)
            if run.status is not Status.BLOCKED or not can_ask(self._screen) or self._goals.settings(run.id).unattended:
                return run
            if not (answers := ask(self._screen, run)):
                return run
            start, opening = partial(agent.resume, run.id, **answers), None

    def report(self, work: Callable[[], Run]) -> int:
        """Do the work, say how it ended, and return the exit status. An error before there is a run is left to rise."""
        try:
            run = work()
        except (KeyboardInterrupt, GoalAgentError, OSError, click.UsageError) as error:
            begun = self._progress.run if self._progress else None
            if (known := begun or self._run) is None:
                raise
            status = report_error(error)
            run = replace(known, status=Status.INTERRUPTED, reason=explain(error)) if begun else known
            with suppress(GoalAgentError):
                run = self._goals.get(run.id)
            if begun or isinstance(error, KeyboardInterrupt):
                self._end(run)
            if self._as_json:
                print_json(run.to_dict() | {"error": explain(error)})
            return status
        self._end(run)
        if self._as_json:
            print_json(run.to_dict())
        elif run.status is Status.COMPLETED and run.output not in (None, ""):
            out = Screen(sys.stdout)
            out.write("\n" * out.is_terminal + answer_text(run).rstrip("\n") + "\n")
        return exit_status(run.status)

    def report_submitted(self, run: Run, notes: Iterable[str]) -> int:
        """For a run that workers will take up, the result is its id."""
        submitted = line(("Goal ", "bold"), (run.id, "bold cyan"), " is ", state(run.status))
        self._screen.say([submitted, *map(line, notes), *next_steps(run, self._commands)])
        if self._as_json:
            print_json(run.to_dict())
        else:
            print_lines([line(run.id)])
        return exit_status(run.status)

    def _end(self, run: Run) -> None:
        settings: Settings | None = None
        with suppress(GoalAgentError):
            settings = self._goals.settings(run.id)
        self._screen.say(ending_lines(run, settings, self._commands))


def _crew_lines(agent: Agent) -> Iterator[str]:
    crew = agent.runtime.crew
    main, judge = crew.main, crew.main.judge_model
    judged = f"judged by {'the same model' if judge is main.model else judge.name}" if judge else "no judge"
    yield f"Model {main.model.name}, {judged}" if main.model else f"An outside worker, {judged}"
    if describe := getattr(main.worker, "describe", None):
        yield describe()
    if crew.named:
        names = (f"{name} ({role.model.name})" if role.model else name for name, role in crew.named.items())
        yield f"Agents: {', '.join(names)}"
