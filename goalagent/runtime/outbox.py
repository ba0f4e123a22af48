"""Handing events to a consumer, who can neither stall nor fail the run."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from goalagent.agent.events import Event
from goalagent.base.calls import finish, in_thread, is_async
from goalagent.runtime.run import Run

MAX_BACKLOG = 100_000
_DRAIN_SECONDS = 2

_log = logging.getLogger("goalagent")
_delivering: set["asyncio.Task[None]"] = set()


@dataclass(frozen=True, slots=True)
class Started(Event):
    """The first event of a call to `pursue`, `map` or `resume`, with the run as it then stands."""

    run: Run


@dataclass(frozen=True, slots=True)
class Finished(Event):
    """The last event, with the run that the call returns."""

    run: Run


@dataclass(frozen=True, slots=True)
class Raised(Event):
    """The last event, in place of `Finished`, of a call that raises or is cancelled. `error` names the exception."""

    error: str


class Outbox:
    """Events go out in order, to a sync consumer in a thread. One that falls far behind misses the oldest."""

    def __init__(self, consumer: Callable[[Event], Any]) -> None:
        self._consumer = consumer
        self._events: deque[Event] = deque(maxlen=MAX_BACKLOG)
        self._task: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._failed = False

    def emit(self, event: Event) -> None:
        self._events.append(event)
        if asyncio._get_running_loop() is self._loop:
            self._start()
        else:  # An embedded model reports its text from a thread.
            self._loop.call_soon_threadsafe(self._start)

    def _start(self) -> None:
        if self._task is None:
            self._task = self._loop.create_task(self._deliver(), context=self._context.copy())
            _delivering.add(self._task)
            self._task.add_done_callback(_delivering.discard)

    async def _deliver(self) -> None:
        while self._events:
            if not is_async(self._consumer):
                await in_thread(self._deliver_in_thread)
                continue
            try:
                await self._consumer(self._events.popleft())
            except Exception:
                self._report()
        self._task = None

    def _deliver_in_thread(self) -> None:
        while self._events:
            try:
                if asyncio.iscoroutine(result := self._consumer(self._events.popleft())):
                    asyncio.run_coroutine_threadsafe(result, self._loop).result()
            except (Exception, SystemExit):
                self._report()

    def _report(self) -> None:
        if not self._failed:
            self._failed = True
            _log.exception("on_event raised; the run goes on, and later errors from it are not logged")

    async def drain(self) -> None:
        """Give the consumer a moment to catch up. After that it goes on in the background."""
        if self._task:
            await asyncio.wait([self._task], timeout=_DRAIN_SECONDS)


async def report_finished(run: Run, on_event: Callable[[Event], Any]) -> Run:
    """The one event of a call that found nothing to do."""
    outbox = Outbox(on_event)
    outbox.emit(Finished(run.id, run))
    await outbox.drain()
    return run


async def events_of(start: Callable[[Callable[[Event], Any]], Awaitable[Run]]) -> AsyncIterator[Event]:
    """Run `start(on_event)`, and yield its events. The run does not wait for the reader."""
    events: deque[Event] = deque(maxlen=MAX_BACKLOG)
    arrived = asyncio.Event()

    async def receive(event: Event) -> None:
        events.append(event)
        arrived.set()

    task = asyncio.ensure_future(start(receive))
    task.add_done_callback(lambda _: arrived.set())
    try:
        while events or not task.done():
            if events:
                yield events.popleft()
            else:
                arrived.clear()
                await arrived.wait()
        task.result()
    finally:
        task.cancel()
        await finish(asyncio.gather(task, return_exceptions=True))
