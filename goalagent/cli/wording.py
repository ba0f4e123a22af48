"""How spend, verdicts, calls and trees are put into lines."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from goalagent.agent.events import Verdict
from goalagent.base.text import one_line
from goalagent.base.usage import Usage
from goalagent.cli.screen import Line, Part, line
from goalagent.continuation.records import Status
from goalagent.goal.verdicts import Criterion, Outcome
from goalagent.runtime.run import PendingCall, Run, RunLimits

BRANCHES = {False: ("├─ ", "│  "), True: ("└─ ", "   ")}
"""What leads to a child and what runs below it, by whether it is the last."""

_TELLING_ARGUMENTS = ("command", "pattern", "path", "objective")
_STYLES = {"completed": "green", "failed": "red", "cancelled": "red", "interrupted": "red", "running": "cyan"}
_OUTCOMES = {
    Outcome.COMPLETE: ("proven", "bold green"),
    Outcome.CONTINUE: ("not proven", "bold yellow"),
    Outcome.BLOCKED: ("blocked", "bold red"),
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dollars(amount: float) -> str:
    if amount and amount < 0.0001:
        return "<$0.0001"
    return f"${amount:,.2f}" if amount >= 1 or amount == round(amount, 2) else f"${amount:.4f}"


def moment(when: datetime) -> str:
    return f"{when.astimezone():%Y-%m-%d %H:%M}"


def spend(usage: Usage) -> str:
    return count(usage.tokens, "token") + (f", {dollars(usage.cost)}" if usage.cost else "")


def limits_in_words(limits: RunLimits, *, priced: bool) -> str:
    """A dollar limit is named only where there is a price, since without one it binds nothing."""
    parts = [
        limits.max_tokens and count(limits.max_tokens, "token"),
        priced and limits.max_cost and dollars(limits.max_cost),
        limits.max_attempts and count(limits.max_attempts, "attempt"),
        limits.max_turns and count(limits.max_turns, "turn"),
        limits.max_time and f"{limits.max_time:,.10g} seconds",
    ]
    return ", ".join(part for part in parts if part)


def state(status: Status, width: int = 0) -> tuple[str, str]:
    return status.replace("_", " ").ljust(width), _STYLES.get(status, "yellow")


def tally(statuses: Iterable[Status]) -> str:
    return ", ".join(f"{number:,} {state(status)[0]}" for status, number in Counter(statuses).most_common())


def mark(good: bool, indent: str = "  ") -> Part:
    return (f"{indent}✓ ", "green") if good else (f"{indent}✗ ", "red")


def verdict_lines(verdict: Verdict, who: str = "") -> Iterator[Line]:
    word, style = _OUTCOMES[verdict.outcome] if verdict.verified else ("unverified", "bold yellow")
    reason = one_line(verdict.reason.removeprefix("unverified: ").removeprefix("Not proven: "), 600)
    yield line((f"Attempt {verdict.attempt} {word}: ", style), reason, lead=(who, "dim"))
    for each in verdict.criteria:
        yield line(one_line(each.requirement, 300), lead=mark(each.met, f"{who}  "))


def proof_lines(criteria: Iterable[Criterion]) -> Iterator[Line]:
    for each in criteria:
        yield line(each.requirement, lead=mark(each.met))
        if each.quote:
            yield line((each.quote.strip(), "cyan"), lead=("    quote  ", "dim"))
        if each.source:
            yield line(each.source, lead=("    from   ", "dim"))
        elif each.quote:
            yield line(("not found in the evidence", "red"), lead=("    from   ", "dim"))
        elif each.met and each.about == "absence":
            yield line(("an absence, so there is nothing to quote", "dim"), lead="    ")


def call_in_short(name: str, arguments: Any) -> str:
    """The tool, and the one argument that says most about what it acts on."""
    values = arguments if isinstance(arguments, dict) else {"": arguments}
    shown = next((values[key] for key in (*_TELLING_ARGUMENTS, *values) if key in values), "")
    return one_line(f"{name} {shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)}", 120)


def call_in_full(call: PendingCall) -> Iterator[Line]:
    """All that a person approves. Nothing is cut, and what would be invisible is spelled out."""
    yield line((_visible(call.name), "bold"), (f"  (call {_visible(call.id)})", "dim"), lead="  ")
    arguments = call.arguments if isinstance(call.arguments, dict) else {"arguments": call.arguments}
    for name, value in arguments.items():
        label = (f"{_visible(name)}: ", "dim")
        if isinstance(value, str) and "\n" in value:
            yield line(label, lead="    ")
            yield from (line(_visible(each), lead=("    │ ", "dim"), wrap=False) for each in value.split("\n"))
        else:
            yield line(label, _visible(json.dumps(value, ensure_ascii=False)), lead="    ", wrap=False)


def _visible(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def descendants(run: Run) -> Iterator[Run]:
    for child in run.children:
        yield child
        yield from descendants(child)


def is_unverified(run: Run) -> bool:
    return run.status is Status.COMPLETED and bool(run.verdicts) and not run.verdicts[-1].verified


def tree_lines(run: Run, stem: str = "") -> Iterator[Line]:
    for child in run.children:
        branch, below = BRANCHES[child is run.children[-1]]
        word = ("unverified", "yellow") if is_unverified(child) else state(child.status)
        facts = " · ".join(filter(None, (child.id, child.agent, spend(child.usage))))
        title = one_line(child.task or child.condition, 160)
        under = (stem + below + ("│ " if child.children else "  "), "dim")
        yield line(word, "  ", title, lead=(stem + branch, "dim"), hanging=under)
        yield line((facts, "dim"), lead=under, hanging=under)
        if child.reason and child.status is not Status.COMPLETED:
            yield line(one_line(child.reason, 300), lead=under, hanging=under)
        yield from tree_lines(child, stem + below)
