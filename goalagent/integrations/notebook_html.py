"""A tree of goals as HTML that needs no script or style sheet, and reads on a light page or a dark one."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape

from goalagent.agent.events import Verdict
from goalagent.base.schemas import to_text
from goalagent.base.text import clip, one_line, printable
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.continuation.records import IN_STAGE, Status
from goalagent.goal.verdicts import Criterion
from goalagent.orchestration.ledger import Pool
from goalagent.runtime.run import Run

GREEN, BLUE, AMBER, RED, GREY = "#1a7f37", "#0969da", "#9a6700", "#cf222e", "#6e7781"
COLOURS = {
    "completed": GREEN,
    "complete": GREEN,
    "running": BLUE,
    "continue": BLUE,
    "blocked": AMBER,
    "limited": AMBER,
    "interrupted": AMBER,
    "paused": AMBER,
    "failed": RED,
}

_MOST_GOALS = 200
_MOST_CHILDREN = 30
_MOST_VERDICTS = 10
_TEXT_CHARS = 2000
_QUIET = "opacity:.7"
_INDENT = "margin:.2em 0 .2em .4em;padding-left:1em;border-left:2px solid #8884"


@dataclass(eq=False)
class Node:
    """What is shown of a goal. A live view keeps it up to date from events."""

    id: str
    condition: str
    status: Status
    reason: str = ""
    attempts: int = 0
    usage: Usage = NO_USAGE
    output: object = None
    activity: str = ""
    verdicts: list[Verdict] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list)
    parent: "Node | None" = None

    @classmethod
    def of(cls, run: Run, parent: "Node | None" = None) -> "Node":
        output = run.output if run.items is None else None
        node = cls(run.id, run.condition, run.status, run.reason, run.attempts, run.usage, output, parent=parent)
        node.verdicts, node.children = list(run.verdicts), [cls.of(child, node) for child in run.children]
        return node

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


def tree_text(root: Node) -> str:
    """For a front end that shows no HTML."""
    return f"{root.status}: {one_line(root.condition)} ({root.usage.tokens:,} tokens)"


def tree_html(root: Node, budget: Pool | None) -> str:
    meters = []
    if budget and budget.max_tokens and root.parent is None:
        label = f"{root.usage.tokens:,} of {budget.max_tokens:,} tokens"
        meters.append(_meter(root.usage.tokens / budget.max_tokens, label))
    if budget and budget.max_cost and root.usage.cost:
        meters.append(_meter(root.usage.cost / budget.max_cost, f"${root.usage.cost:,.4f} of ${budget.max_cost:,g}"))
    footer = " · ".join([*meters, f"run {_text(root.id)}"])
    # Without these classes, a notebook would typeset whatever stands between two dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.6;overflow-wrap:anywhere">'
        f'{_goal(root, [_MOST_GOALS])}<div style="{_QUIET};margin-top:.3em">{footer}</div></div>'
    )


def _text(value: str, limit: int = _TEXT_CHARS) -> str:
    return escape(printable(clip(value, limit)))


def _badge(word: str) -> str:
    style = f"background:{COLOURS.get(word, GREY)};color:#fff;border-radius:.6em;padding:.05em .5em;font-size:85%"
    return f'<span style="{style};white-space:nowrap">{_text(word)}</span>'


def _meter(share: float, label: str) -> str:
    filled = f'<span style="display:block;height:100%;width:{min(share, 1):.1%};background:{BLUE}"></span>'
    return f'<span style="display:inline-block;width:8em;height:.6em;background:#8884">{filled}</span> {label}'


def _goal(node: Node, room: list[int]) -> str:
    """`room` counts down the goals that may still be shown."""
    room[0] -= 1
    facts = [f"{node.attempts} attempt{'s' * (node.attempts != 1)}", f"{node.usage.tokens:,} tokens"]
    if node.verdicts and not node.verdicts[-1].verified:
        facts.append("unverified")
    if node.activity and node.status in IN_STAGE:
        facts.append(one_line(node.activity))
    line = f"{_badge(node.status.value)} {_text(one_line(node.condition))} "
    line += f'<span style="{_QUIET}">· {_text(" · ".join(facts))}</span>'
    if node.reason and node.status is not Status.COMPLETED and node.status not in IN_STAGE:
        line += f'<span style="display:block;{_QUIET};margin-left:1.1em">{_text(one_line(node.reason, 400))}</span>'
    details = _details(node)
    if details:
        summary = f'<summary style="display:list-item;cursor:pointer">{line}</summary>'
        line = f'<details{" open" * (node.parent is None)}>{summary}<div style="{_INDENT}">{details}</div></details>'
    else:
        line = f'<div style="margin-left:1.1em">{line}</div>'
    return line + (f'<div style="{_INDENT}">{_children(node.children, room)}</div>' if node.children else "")


def _children(children: list[Node], room: list[int]) -> str:
    """Of many, those that need attention are shown, and the rest counted."""
    ranked = sorted(children, key=lambda child: (child.status is Status.COMPLETED, child.status is Status.READY))
    chosen = set(ranked[: max(0, min(_MOST_CHILDREN, room[0]))])
    parts = [_goal(child, room) for child in children if child in chosen]
    if rest := Counter(child.status for child in children if child not in chosen):
        counts = ", ".join(f"{count:,} {status}" for status, count in rest.most_common())
        parts.append(f'<div style="{_QUIET};margin-left:1.1em">and {rest.total():,} more: {counts}</div>')
    return "".join(parts)


def _details(node: Node) -> str:
    parts = []
    if one_line(node.condition) != node.condition:
        parts.append(f'<div style="white-space:pre-wrap">{_text(node.condition)}</div>')
    if (earlier := len(node.verdicts) - _MOST_VERDICTS) > 0:
        parts.append(f'<div style="{_QUIET}">{earlier:,} earlier verdicts</div>')
    for verdict in node.verdicts[-_MOST_VERDICTS:]:
        parts.append(f"<div>Attempt {verdict.attempt} {_badge(verdict.outcome.value)} {_text(verdict.reason)}</div>")
        parts += map(_criterion, verdict.criteria)
    if node.output is not None:
        parts.append(f'<div style="white-space:pre-wrap"><b>Answer:</b> {_text(to_text(node.output))}</div>')
    return "".join(parts)


def _criterion(criterion: Criterion) -> str:
    mark, colour = ("✓", GREEN) if criterion.met else ("✗", RED)
    line = f'<span style="color:{colour}">{mark}</span> {_text(criterion.requirement, 300)}'
    if criterion.quote:
        source = f"from {criterion.source}" if criterion.source else "not accepted as proof"
        line += f': <code>{_text(criterion.quote, 500)}</code> <span style="{_QUIET}">{_text(source, 300)}</span>'
    return f'<div style="margin-left:1.5em">{line}</div>'
