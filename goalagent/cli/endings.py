"""Why a run stopped, and the command that goes on from there."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from goalagent.base.text import printable
from goalagent.cli import wording
from goalagent.cli.screen import Line, line, print_json, print_lines
from goalagent.continuation.records import Status
from goalagent.runtime.deciding import NOT_YET_SECONDS
from goalagent.runtime.run import Run
from goalagent.runtime.settings import Settings
from goalagent.store.sqlite import MEMORY
from goalagent.store.store import Store

AT_REST = frozenset({Status.BLOCKED, Status.INTERRUPTED, Status.LIMITED, Status.PAUSED})
_CALLS_TO_SPARE = 4


@dataclass(frozen=True, slots=True)
class Commands:
    """Writes commands to paste. `store` is what follows `--store` in them, and never holds a password."""

    store: str | None = None

    @classmethod
    def of(cls, store: Store, option: str | None) -> "Commands":
        return cls(store.name if option is not None or store.name == MEMORY else None)

    def offer(self, purpose: str, *words: str) -> Iterator[Line]:
        if self.store != MEMORY:  # That store ends with this process.
            command = shlex.join(["goalagent", *words, *(["--store", self.store] if self.store else [])])
            yield line((command, "bold"), lead=(f"{purpose}:".ljust(9) + " ", "dim"), wrap=False)


def answer_text(run: Run) -> str:
    output = run.output
    return printable(output if isinstance(output, str) else json.dumps(output, indent=2, ensure_ascii=False))


def totals(run: Run, settings: Settings | None) -> str:
    children = sum(1 for _ in wording.descendants(run))
    parts = [wording.count(run.attempts, "attempt"), *[wording.count(children, "sub-goal")] * bool(children)]
    outside = settings and settings.recipe and settings.recipe.worker
    return ", ".join([*parts, wording.spend(run.usage)]) + (" (the worker's own are not metered)" if outside else "")


def ending_lines(run: Run, settings: Settings | None, commands: Commands) -> Iterator[Line]:
    word, style = wording.state(run.status)
    # A question is its own reason, and is shown in full below.
    reason = "the agent has a question" if run.question else run.reason
    yield line((word.capitalize(), f"bold {style}"), f": {reason}" if reason else "")
    yield line((totals(run, settings), "dim"))
    yield from waiting_lines(run)
    yield from next_steps(run, commands, settings)
    if run.status.terminal:
        yield from commands.offer("Proof" if run.status is Status.COMPLETED else "Details", "show", run.id)
        if settings and settings.shift:
            yield from commands.offer("Changes", "show", run.id, "--diff")
    elif commands.store == MEMORY:
        yield line("It was kept in memory only, so it cannot be resumed.")


def print_state(run: Run, store: Store, store_option: str | None, *, as_json: bool) -> None:
    """Where a goal stands after it was steered from outside."""
    if as_json:
        print_json(run.to_dict())
    else:
        steps = next_steps(run, Commands.of(store, store_option))
        print_lines([line(f"{run.id}: ", wording.state(run.status)), *steps])


def waiting_lines(run: Run) -> Iterator[Line]:
    if run.question:
        yield line(run.question, lead=("Question: ", "bold"))
    if run.pending:
        yield line(("Waiting for approval:", "bold"))
    for call in run.pending:
        yield from wording.call_in_full(call)


def next_steps(run: Run, commands: Commands, settings: Settings | None = None) -> Iterator[Line]:
    resume = ("resume", run.id)
    if run.status.terminal or run.status is Status.CANCEL_REQUESTED:
        return
    if settings and settings.recipe is None and not settings.detached and run.status in AT_REST:
        yield line("Only the program that began it can go on with it.")
    elif run.pending and run.status in AT_REST:
        # Naming the calls keeps a command that is pasted later from approving others.
        for purpose in ("Approve", "Deny"):
            calls = [f"--{purpose.lower()}={call.id}" for call in run.pending]
            yield from commands.offer(purpose, *resume, *calls)
    elif run.limit:
        yield from commands.offer("Go on", *resume, f"--{run.limit.replace('_', '-')}", _higher_limit(run, run.limit))
    elif run.question:
        yield from commands.offer("Answer", *resume, "--message", "YOUR ANSWER")
    elif run.status is Status.BLOCKED and run.items is None:
        yield from commands.offer("Go on", *resume, "--message", "YOUR ADVICE")
    elif run.status in AT_REST or run.status is Status.PAUSE_REQUESTED:
        yield from commands.offer("Go on", *resume)
    else:
        yield from commands.offer("Follow", "show", run.id, "--follow")


def _higher_limit(run: Run, name: str) -> str:
    """Twice the limit, or more if that would not buy a few calls like the next, rounded up to two digits."""
    wanted: float = 2 * (getattr(run.limits, name) or NOT_YET_SECONDS)
    if found := re.search(r"next call needs \$?([\d,.]+); raise it to \$?([\d,.]+)", run.reason):
        next_call, least = (float(each.replace(",", "")) for each in found.groups())
        wanted = max(wanted, least + _CALLS_TO_SPARE * next_call)
    step = 10.0 ** (math.floor(math.log10(wanted)) - 1)
    higher = round(math.ceil(round(wanted / step, 6)) * step, 9)
    return f"{higher:.9f}".rstrip("0").rstrip(".") if name == "max_cost" else str(math.ceil(higher))
