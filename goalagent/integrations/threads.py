"""Python gives a new thread, and a job in a thread pool, an empty context. Here they get the purse in force."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial, wraps
from threading import Thread
from types import MethodType
from typing import Any

from goalagent.integrations.hearsay import listeners
from goalagent.integrations.purse import Purse, current_purse, on_loan, paying, purse_in_force, started_by


def follow_threads() -> None:
    """Wrap `Thread.start` and `ThreadPoolExecutor.submit`, once. They act as before where no purse is in force."""
    for owner, name, wrap in ((Thread, "start", _wrap_start), (ThreadPoolExecutor, "submit", _wrap_submit)):
        if not getattr(inner := getattr(owner, name), "is_metered", False):
            wrapper: Any = wraps(inner)(wrap(inner))
            wrapper.is_metered = True
            setattr(owner, name, wrapper)


def _carrying(purse: Purse, loan: Purse | None) -> Callable[..., Any]:
    """What calls a function under `purse`. No context variable of the user's own goes with it."""
    listening, task = listeners.get(), started_by.get()
    with suppress(RuntimeError):
        task = asyncio.current_task()

    def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tokens = current_purse.set(purse), on_loan.set(loan), listeners.set(listening), started_by.set(task)
        try:
            return function(*args, **kwargs)
        finally:
            for token in tokens:
                token.var.reset(token)  # type: ignore[arg-type]

    return run


def _wrap_start(inner: Any) -> Any:
    def start(thread: Thread) -> Any:
        if purse := purse_in_force():
            work = partial(_carrying(purse, loan=purse), thread.run)

            def run(started: Thread) -> None:
                vars(started).pop("run", None)  # Or the thread would keep itself, and the goal, in memory.
                work()

            # A method, because other wrappers of `start`, such as Sentry's, pass the thread to what they find here.
            vars(thread)["run"] = MethodType(run, thread)
        return inner(thread)

    return start


def _wrap_submit(inner: Any) -> Any:
    def submit(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (purse := purse_in_force()) is None:
            return inner(pool, function, *args, **kwargs)
        job = partial(_carrying(purse, loan=None), function)
        with paying(None):  # A thread that the pool starts now will run others' jobs too.
            return inner(pool, job, *args, **kwargs)

    return submit


if hasattr(os, "register_at_fork"):  # A forked process has no copy of the loop that a purse would wait for.
    os.register_at_fork(after_in_child=partial(current_purse.set, None))
