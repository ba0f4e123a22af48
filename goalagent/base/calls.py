"""Crossing between sync and async code."""

import asyncio
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 10
_SIGNAL_SECONDS = 0.2
_CALLERS_PER_TURN = 32
_turnstiles: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakValueDictionary()
_idle: list["queue.SimpleQueue[Callable[[], Callable[[], object]]]"] = []
_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a sync one in a thread."""
    if is_async(function):
        return await function(*args, **kwargs)
    result = await in_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> "asyncio.Future[T]":
    """Run a function in a thread, which is abandoned if the caller is cancelled.

    Unlike an executor's, these threads are daemons and have no fixed number: a tool that blocks can neither hold up
    Ctrl-C nor starve other goals.
    """
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[T] = loop.create_future()

    def deliver(setter: Callable[[Any], None], outcome: Any) -> None:
        if not future.done():
            setter(outcome)

    def job() -> Callable[[], object]:
        try:
            result = context.run(function, *args, **kwargs)
        except BaseException as error:
            # A future cannot carry StopIteration, and SystemExit is meant for the function's own thread.
            fits = not isinstance(error, StopIteration | SystemExit)
            failure = error if fits else RuntimeError(f"the function raised {error!r}")
            return lambda: loop.call_soon_threadsafe(deliver, future.set_exception, failure)
        return lambda: loop.call_soon_threadsafe(deliver, future.set_result, result)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="goalagent-call", daemon=True).start()
    inbox.put(job)
    return future


def _serve(inbox: "queue.SimpleQueue[Callable[[], Callable[[], object]]]") -> None:
    while True:
        try:
            report = inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            with suppress(ValueError):  # Just handed a job.
                _idle.remove(inbox)
                return
            continue
        _idle.append(inbox)
        with suppress(RuntimeError):  # The loop has closed.
            report()
        del report


async def take_turn() -> None:
    """Let only a few callers on in each turn of the event loop, so that hundreds at once do not hold it."""
    async with _turnstiles.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_CALLERS_PER_TURN)):
        await asyncio.sleep(0)


async def finish(future: "asyncio.Future[T]") -> T:
    """Wait for `future` even if cancelled meanwhile; the cancellation is then raised."""
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        if not future.cancelled():
            future.exception()
        raise cancelled
    return future.result()


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end from sync code, also where a loop is already running, as in Jupyter.

    Calls share one background loop, so connections stay open between them. On Ctrl-C the coroutine is cancelled, and
    `KeyboardInterrupt` is raised once it has cleaned up, with any notes that it added to the cancellation.
    """
    shared = _shared_loop()
    # Sync code that is itself running on the shared loop would wait for itself.
    loop = _start_loop() if asyncio._get_running_loop() is shared else shared
    outcome: Future[T] = Future()
    tasks: list[asyncio.Task[None]] = []

    async def run() -> None:
        try:
            outcome.set_result(await coroutine)
        except BaseException as error:
            outcome.set_exception(error)

    try:
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(run())))
        # The kernel may hand a signal to another thread, and its handler runs only once this one wakes.
        while not wait([outcome], _SIGNAL_SECONDS).done:
            pass
        return outcome.result()
    except BaseException as interrupt:
        if not outcome.done():
            # Two hops, so that the task has begun and can report its end.
            loop.call_soon_threadsafe(loop.call_soon, lambda: tasks[0].cancel())
            for note in getattr(outcome.exception(), "__notes__", ()):
                interrupt.add_note(note)
        raise
    finally:
        if loop is not shared:
            loop.call_soon_threadsafe(loop.stop)


def sync(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The sync twin of an `a`-prefixed async function."""

    @wraps(function)
    def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_sync(function(*args, **kwargs))

    twin.__name__ = function.__name__.removeprefix("a")
    return twin


def _shared_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _starting:
        if _loop is None:
            _loop = _start_loop()
        return _loop


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while not loop.is_closed():
            # These two leave the loop when a task raises them. They reach that task's caller, and others go on.
            with suppress(KeyboardInterrupt, SystemExit):
                loop.run_forever()
                loop.close()

    threading.Thread(target=serve, name="goalagent-loop", daemon=True).start()
    return loop


def _forget_threads() -> None:
    global _loop, _starting
    _loop, _starting = None, threading.Lock()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
