"""Drawing a run's timeline and its spend. Importing this imports matplotlib."""

import re
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from goalagent.agent.events import Spent
from goalagent.base.text import one_line
from goalagent.base.usage import Usage
from goalagent.continuation.records import IN_STAGE, HistoryEntry, Phase, Status
from goalagent.integrations.notebook_html import AMBER, BLUE, COLOURS, GREY, RED
from goalagent.runtime.run import Run

_MOST_LABELS = 40
_RESTING = (Status.BLOCKED, Status.LIMITED, Status.INTERRUPTED, Status.PAUSED)
_KINDS = {"working": BLUE, "being judged": "#8250df", "waiting": "#d0d7de", "stopped": "#eac54f"}
_RAISED = re.compile(r"(max_tokens|max_cost) raised from (\S+) to ([^\s;]+)")


class Lane(NamedTuple):
    """One goal. `usage` leaves out its children's."""

    goal: Run
    depth: int
    usage: Usage
    history: list[HistoryEntry]


def draw(lanes: list[Lane], watched: list[Spent]) -> Figure:
    rests = [(a.at.timestamp(), b.at.timestamp()) for a, b in pairwise(lanes[0].history) if a.to_status in _RESTING]
    origin = lanes[0].goal.created_at.timestamp()

    def seconds(moment: float) -> float:
        """A night's wait for a top-up would otherwise squeeze the work into a line."""
        return moment - origin - sum(min(moment, end) - start for start, end in rests if start < moment)

    height = 0.8 + 0.25 * min(len(lanes), _MOST_LABELS)
    figure, (above, below) = pyplot.subplots(
        2, sharex=True, figsize=(9.5, height + 2.6), height_ratios=(height, 2.4), layout="constrained"
    )
    pyplot.close(figure)  # A notebook would show it twice: as an open figure, and as the cell's value.
    end = max(seconds(lane.goal.updated_at.timestamp()) for lane in lanes)
    _timeline(above, lanes, seconds, end)
    _spend(below, lanes, watched, seconds, end)
    for axes in (above, below):
        axes.spines[["top", "right"]].set_visible(False)
        for start, _ in rests:
            axes.axvline(seconds(start), color=AMBER, linestyle=":", linewidth=1)
    below.set_xlabel("seconds" + " (dotted: the run rested, and that time is left out)" * bool(rests))
    return figure


def _kind(entry: HistoryEntry) -> str:
    if entry.to_status in IN_STAGE:
        return "working" if entry.phase is Phase.WORK else "being judged"
    return "stopped" if entry.to_status in _RESTING else "waiting"


def _timeline(axes: Axes, lanes: list[Lane], seconds: Callable[[float], float], end: float) -> None:
    bars: defaultdict[str, list[tuple[int, float, float]]] = defaultdict(list)
    for row, lane in enumerate(lanes):
        times = [seconds(entry.at.timestamp()) for entry in lane.history]
        for entry, (start, stop) in zip(lane.history, pairwise([*times, end]), strict=True):
            if not entry.to_status.terminal:
                bars[_kind(entry)].append((row, start, stop))
    labelled = len(lanes) <= _MOST_LABELS
    for kind, spans in bars.items():
        rows, starts, stops = zip(*spans, strict=True)
        width = 10 * min(1, _MOST_LABELS / len(lanes))
        axes.hlines(rows, starts, stops, _KINDS[kind], linewidth=max(width, 0.5), label=kind)
    if labelled:
        labels = [f"{'· ' * lane.depth}{one_line(lane.goal.condition, 44)}" for lane in lanes]
        axes.set_yticks(range(len(lanes)), labels, parse_math=False, fontsize=9)
        for row, lane in enumerate(lanes):
            colour, place = COLOURS.get(lane.goal.status, GREY), axes.get_yaxis_transform()
            axes.text(1.005, row, lane.goal.status, color=colour, fontsize=9, va="center", transform=place)
    else:
        axes.set_ylabel("goal")
    axes.set_ylim(len(lanes) - 0.4, -0.6)
    key = [Patch(color=colour, label=kind) for kind, colour in _KINDS.items() if kind in bars]
    axes.legend(handles=key, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=9)


def _spend(axes: Axes, lanes: list[Lane], watched: list[Spent], seconds: Callable[[float], float], end: float) -> None:
    """In tokens or in dollars, whichever is nearer its ceiling."""
    root = lanes[0].goal
    tokens, cost = root.limits.max_tokens, root.limits.max_cost
    in_dollars = bool(cost and (not tokens or (root.usage.cost or 0) / cost > root.usage.tokens / tokens))
    name, ceiling = ("max_cost", cost) if in_dollars else ("max_tokens", tokens)

    unseen = {lane.goal.id: lane.usage for lane in lanes}
    charges = [(each.at, each.usage) for each in watched if each.goal_id in unseen]
    for each in watched:
        if each.goal_id in unseen:
            unseen[each.goal_id] = unseen[each.goal_id].beyond(each.usage)
    lumps = [(lane.goal.updated_at.timestamp(), unseen[lane.goal.id]) for lane in lanes if unseen[lane.goal.id].tokens]
    charges = sorted(charges + lumps, key=lambda charge: charge[0])
    totals = [0, *accumulate((usage.cost or 0) if in_dollars else usage.tokens for _, usage in charges)]
    times = [0, *(min(seconds(at), end) for at, _ in charges), end]
    label = "spent (unwatched calls are placed at their goal's last change)" if lumps else "spent"
    axes.step(times, [*totals, totals[-1]], where="post", color=BLUE, label=label)

    raises = [
        (seconds(entry.at.timestamp()), float(old))
        for entry in lanes[0].history
        if entry.cause == "top_up"
        for limit, old, _ in _RAISED.findall(entry.reason)
        if limit == name
    ]
    if ceiling:
        levels = [*(old for _, old in raises), ceiling, ceiling]
        shown = f"\\${ceiling:,g}" if in_dollars else f"{ceiling:,}"
        # A ceiling far above the spend would flatten it, so it is only named.
        far = ceiling > 20 * totals[-1] > 0
        label = f"ceiling{', raised to' if raises else ':'} {shown}" + " (above the plot)" * far
        axes.step([0, *(at for at, _ in raises), end], levels, where="post", color=RED, linestyle="--", label=label)
        axes.set_ylim(0, 1.35 * (totals[-1] if far else max(ceiling, totals[-1])))
    axes.set_ylabel("US dollars" if in_dollars else "tokens")
    axes.yaxis.set_major_formatter("{x:,g}" if in_dollars else "{x:,.0f}")
    axes.legend(loc="upper left", frameon=False, fontsize=9, ncols=2)
