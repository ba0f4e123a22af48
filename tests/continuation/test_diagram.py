import re
from pathlib import Path

from goalagent import Status
from goalagent.continuation.transitions import TRANSITIONS

PAGE = Path(__file__).parents[2] / "docs" / "engine.md"


def test_the_manual_shows_exactly_the_moves_of_the_table():
    section = PAGE.read_text(encoding="utf-8").split("## Statuses")[1].split("\n## ")[0]
    shown = [
        (source, event, target)
        for source, target, events in re.findall(r"(\w+) --> (\w+): (.+)", section)
        for event in events.split(", ")
    ]
    for event, sources, target in re.findall(r"\| `(\w+)` \| (.+) \| `(\w+)` \|", section):
        named = re.findall(r"`(\w+)`", sources) or [status for status in Status if not status.terminal]
        shown += [(source, event, target) for source in named]
    assert sorted(shown) == sorted((source, event, target) for (source, event), target in TRANSITIONS.items())
