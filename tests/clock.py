"""A clock that tests set by hand."""

import asyncio
from datetime import UTC, datetime, timedelta

from goalagent import Clock


class FakeClock(Clock):
    """Stands still until it is advanced. Sleeping advances it, and takes no real time."""

    def __init__(self, start=datetime(2030, 1, 1, tzinfo=UTC)):
        self._now = start

    def now(self):
        return self._now

    def advance(self, seconds):
        self._now += timedelta(seconds=seconds)

    async def sleep(self, seconds):
        self.advance(seconds)
        await asyncio.sleep(0)
