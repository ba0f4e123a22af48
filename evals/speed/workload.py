"""The job that every contender does. The peers import it too, so it uses only the standard library.

A scripted model reads only the last message, so its own cost does not grow with the history.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PAYLOAD_BYTES = 1024
CHILD_TURNS = 3
CONTEXT_WINDOW = 1_000_000
CONDITION = "every record is fetched"
ANSWER = "All records are in."
MARK = "fetched record "
KEY = "loopback-key"
MODELS = {"responses": "gpt-6.2-sol", "messages": "claude-sonnet-5-6", "chat": "gpt-6.2-sol"}


def require(holds: object, problem: str) -> None:
    if not holds:
        raise RuntimeError(f"the measurement is void: {problem}")


def payload(number: int) -> str:
    return f"{MARK}{number}: {os.urandom(PAYLOAD_BYTES // 2).hex()}"[:PAYLOAD_BYTES]


def fetched(text: str) -> int:
    """How many records a conversation that ends with `text` has fetched."""
    start = text.rfind(MARK) + len(MARK)
    return int(text[start : text.index(":", start)]) if start >= len(MARK) else 0


def verdict(evidence: str) -> dict:
    """A verdict that quotes the newest record."""
    start = evidence.rfind(MARK)
    quote = evidence[start : evidence.index(":", start) + 1] if start >= 0 else ""
    criterion = {"requirement": CONDITION, "about": "world", "quote": quote, "met": start >= 0}
    return {"criteria": [criterion], "reason": "The last record is in.", "outcome": "complete"}


@dataclass
class Job:
    """What to do, and a count of what was really done. With an `api`, the model is the loopback server at `url`."""

    store: Path
    turns: int
    sync_tool: bool = False
    api: str | None = None
    url: str | None = None
    calls: int = 0
    verdicts: int = 0
    longest_history: int = 0
    on_call: Callable[[], None] | None = None

    def next_record(self, last_message: str, history: int) -> int | None:
        """The model's move: a record to fetch, or `None` to answer."""
        self.longest_history = max(self.longest_history, history)
        done = fetched(last_message)
        return done + 1 if done < self.turns else None

    def judge(self, evidence: str) -> dict:
        self.verdicts += 1
        return verdict(evidence)

    @property
    def prompt(self) -> str:
        """The loopback server learns the number of turns from this."""
        return f"{CONDITION}, up to number {self.turns}."

    def tool(self) -> Callable:
        def fetch(number: int) -> str:
            """Fetch one record."""
            self.calls += 1
            if self.on_call:
                self.on_call()
            return payload(number)

        async def fetch_async(number: int) -> str:
            """Fetch one record."""
            return fetch(number)

        fetch_async.__name__ = "fetch"
        return fetch if self.sync_tool else fetch_async
