"""The one way to call a model: with retries, each of which passes through the meter in force."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

from goalagent.models.messages import Reply, Request
from goalagent.models.model import Fault, LanguageModel, ModelError

Meter: TypeAlias = Callable[[LanguageModel, Request], Awaitable[Reply]]
"""Makes one call on the asker's behalf, and accounts for it."""


@dataclass(frozen=True, slots=True)
class Retry:
    """How long a transient fault is waited out: pauses double from `first_seconds` up to `longest_seconds`."""

    tries: int | Callable[[], int] = 6
    first_seconds: float = 0.5
    longest_seconds: float = 60
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
    on_wait: Callable[[ModelError, float], None] | None = None


# The runtime sets these around a goal's work and verdict, so a judge is metered however deeply it is wrapped.
current_meter: ContextVar[Meter | None] = ContextVar("goalagent_meter", default=None)
current_retry: ContextVar[Retry] = ContextVar("goalagent_retry", default=Retry())  # noqa: B039 (it is frozen)


async def ask(model: LanguageModel, request: Request, *, meter: Meter | None = None) -> Reply:
    """Call `model`, trying again after transient faults. Raises the last `ModelError`."""
    meter = meter or current_meter.get()

    def once() -> Awaitable[Reply]:
        return meter(model, request) if meter else model.generate(request)

    try:
        return await once()
    except ModelError as error:
        if error.fault is not Fault.TRANSIENT:
            raise
        first = error
    return await _ask_again(once, first, current_retry.get())


async def _ask_again(once: Callable[[], Awaitable[Reply]], first: ModelError, retry: Retry) -> Reply:
    import tenacity

    last = first
    backoff = tenacity.wait_exponential(retry.first_seconds, retry.longest_seconds) + tenacity.wait_random(
        0, retry.first_seconds
    )

    def pause(state: tenacity.RetryCallState) -> float:
        return max(backoff(state), last.retry_after_seconds or 0)

    def announce(state: tenacity.RetryCallState) -> None:
        if retry.on_wait:
            retry.on_wait(last, state.upcoming_sleep)

    def worth_retrying(error: BaseException) -> bool:
        nonlocal last
        if not isinstance(error, ModelError):
            return False
        last = error
        # A wait of many minutes is better spent as a stop that can be resumed.
        return error.fault is Fault.TRANSIENT and (error.retry_after_seconds or 0) <= 5 * retry.longest_seconds

    async for attempt in tenacity.AsyncRetrying(
        stop=tenacity.stop_after_attempt(retry.tries() if callable(retry.tries) else retry.tries),
        wait=pause,
        retry=tenacity.retry_if_exception(worth_retrying),
        before_sleep=announce,
        sleep=retry.sleep,
        reraise=True,
    ):
        with attempt:
            if attempt.retry_state.attempt_number == 1:
                raise first
            return await once()
    raise AssertionError("tenacity reraises the last error")
