"""Paying for the model calls of code that is not ours, from a goal's budget or from a pool."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from goalagent.agent.loop import OUTPUT_TOKENS
from goalagent.agent.session import Session
from goalagent.base.calls import run_sync
from goalagent.base.errors import GoalAgentError, InvalidValueError
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import Json
from goalagent.integrations.bounds import Sizes, size_bound
from goalagent.models.catalog import look_up
from goalagent.models.failures import http_failure
from goalagent.models.messages import Reply, Stop
from goalagent.models.model import ModelError, Price, Profile
from goalagent.orchestration.accounts import Hold
from goalagent.orchestration.meter import Meter, Spare, priced
from goalagent.store.sqlite import MEMORY
from goalagent.store.store import Store

T = TypeVar("T")

_BLOCKED_SECONDS = 5.0


@dataclass(eq=False, slots=True)
class Ticket:
    """A call that has its hold. `wanted` is the output cap that was asked for."""

    model: str
    profile: Profile
    hold: Hold
    wanted: int
    usage: Usage | None = None


class Purse:
    """Holds and settlements for one attempt, or for one `metered` block. Its coroutines go through `on_loop` or `wait`.

    `before_call` runs ahead of each hold. `failure` is how the latest call failed, if it did. `outer` is the purse that
    was in force before this one, and pays as well.
    """

    def __init__(self, payer: Session | Meter, prices: Mapping[str, Price], needs_price: bool, account: object) -> None:
        self.is_closed = self._is_jammed = False
        outer = _still_open(current_purse.get())  # A task that began in a block or a goal may outlive it.
        self.outer: Purse | None = outer
        self._prices: Mapping[str, Price] = {**outer._prices, **prices} if outer else prices
        self._payer, self._needs_price, self.account = payer, needs_price, account
        self._loop = payer.loop if isinstance(payer, Session) else None
        self._open: set[Ticket] = set()
        self.sizes = Sizes()
        self.calls = 0
        self.before_call: Callable[[], None] | None = None
        self.failure: ModelError | None = None

    def charges(self, account: object) -> bool:
        return account == self.account or (self.outer is not None and self.outer.charges(account))

    def profile(self, model: str, known: Profile) -> Profile:
        """A price may be given under the model's name with or without its provider."""
        price = self._prices.get(model) or self._prices.get(model.partition(":")[2])
        return replace(known, price=price) if price else known

    async def hold(self, model: str, profile: Profile, input_bound: int, cap: int | None, choices: int = 1) -> Ticket:
        if self.before_call:
            self.before_call()
        self.calls += 1
        usual = min(OUTPUT_TOKENS, profile.max_output_tokens or OUTPUT_TOKENS, profile.context_window // 4)
        wanted = (cap or usual) * choices
        self._open.add(ticket := Ticket(model, profile, await self._hold(model, profile, input_bound, wanted), wanted))
        return ticket

    async def _hold(self, model: str, profile: Profile, input_bound: int, cap: int) -> Hold:
        if profile.price is None and self._needs_price:
            raise self.stop(
                f"a dollar limit needs a price, and none is known for {model}. Give the worker, or `metered`, "
                f"prices={{{model.partition(':')[2]!r}: Price(input, output)}} in dollars per million tokens, or "
                "limit tokens instead"
            )
        if isinstance(self._payer, Session):
            return await self._payer.hold(model, profile, input_bound, cap)
        return await self._payer.hold(model, profile, input_bound, cap, spare=Spare())

    def stop(self, message: str) -> InvalidValueError:
        """An error to raise, which ends a goal's work even if the agent catches it."""
        error = InvalidValueError(message)
        if isinstance(self._payer, Session):
            self._payer.stop(error)
        return error

    def is_open(self, ticket: Ticket) -> bool:
        return ticket in self._open

    async def settle(self, ticket: Ticket, outcome: Reply | BaseException | None) -> None:
        """Close a call's hold, once. With `None`, it went well and used `ticket.usage`."""
        if ticket not in self._open:
            return
        self._open.discard(ticket)
        reply = outcome if isinstance(outcome, Reply) else None
        error = outcome if isinstance(outcome, BaseException) else None
        usage = reply.usage if reply else ticket.usage
        self.failure = error if isinstance(error, ModelError) else None
        if self.failure:
            usage = self.failure.usage if self.failure.billed or self.failure.usage else NO_USAGE
        if usage is not NO_USAGE:
            usage = priced(usage, ticket.profile)
        payer, hold = self._payer, ticket.hold
        if not isinstance(payer, Session):
            await payer.settle(ticket.model, hold, usage, error=error)
            return
        await payer.settle(ticket.model, hold, usage, error, reply.message.calls if reply else ())
        if reply and reply.stop is Stop.LENGTH and hold.output_tokens < ticket.wanted:
            # The budget cut this reply off. Asking for more room than it had stops the goal as `limited`, where the
            # framework would take half a reply for an answer or for an error.
            with suppress(GoalAgentError):
                probe = await payer.hold(ticket.model, ticket.profile, hold.tokens, 1)
                await payer.settle(ticket.model, probe, NO_USAGE, ModelError("not sent"))

    async def close(self) -> None:
        """Charge the calls that never ended, such as a stream that was left unread."""
        self.is_closed = True
        for ticket in list(self._open):
            await self.settle(ticket, asyncio.CancelledError())

    @asynccontextmanager
    async def direct(self, model: str, request: Json, cap: int | None) -> AsyncIterator[Ticket]:
        """Meter a call that cannot be seen on the wire. Cap it at the ticket's hold, and set the ticket's `usage`."""
        profile = self.profile(model, _profile_of(model.partition(":")[2]))
        ticket = await self.on_loop(self.hold(model, profile, size_bound(request, profile), cap))
        try:
            with paying(self.outer):
                yield ticket
        except BaseException as error:
            status = getattr(error, "status_code", None)
            if not (isinstance(status, int) and status >= 400):
                await self.on_loop(self.settle(ticket, error))
                raise
            failure = http_failure(model, status, getattr(error, "body", None) or str(error), {})
            await self.on_loop(self.settle(ticket, failure))
            raise
        await self.on_loop(self.settle(ticket, None))

    async def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` on the goal's event loop, from any other."""
        if self._loop in (None, asyncio.get_running_loop()):
            return await work
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        watched = asyncio.wrap_future(future)
        try:
            for seconds in self._patience(future):
                await asyncio.wait([watched], timeout=seconds)
            return await watched
        finally:
            watched.cancel()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """`on_loop`, for sync code."""
        if self._loop is None:
            return run_sync(work)
        if asyncio._get_running_loop() is self._loop:
            work.close()
            raise self.stop(
                "async code made a blocking model or tool call, which would hold up every goal: use the async client "
                "or method, or make the function a plain def"
            )
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        for seconds in self._patience(future):
            wait([future], seconds)
        return future.result()

    def _patience(self, future: "Future[Any]") -> Iterator[float]:
        """Spans to wait for `future`. Raises if the task that started this thread blocks the loop to wait for it."""
        while self._loop and (starter := started_by.get()) and not future.done():
            if not self._is_jammed:
                self._loop.call_soon_threadsafe((turned := threading.Event()).set)
                yield _BLOCKED_SECONDS
                if future.done() or turned.is_set() or asyncio.current_task(self._loop) is not starter:
                    continue
            self._is_jammed = True
            future.cancel()
            raise self.stop(
                "async code blocked while a thread of its own called a model, which would hold up every goal: await "
                "the thread, as asyncio.to_thread does, or make the function a plain def"
            )

    def settle_soon(self, ticket: Ticket, outcome: BaseException) -> None:
        """`settle`, for sync code that the garbage collector may be running on any thread."""
        if ticket not in self._open:
            return
        if self._loop is None:
            run_sync(self.settle(ticket, outcome))
        else:
            asyncio.run_coroutine_threadsafe(self.settle(ticket, outcome), self._loop)


current_purse: ContextVar[Purse | None] = ContextVar("goalagent_purse", default=None)
on_loan: ContextVar[Purse | None] = ContextVar("goalagent_on_loan", default=None)
"""The purse under which this thread was started. The thread may go on to serve others, so the loan ends with it."""
started_by: ContextVar["asyncio.Task[Any] | None"] = ContextVar("goalagent_started_by", default=None)
"""The task that started this thread, or gave it this job."""


def purse_in_force() -> Purse | None:
    purse = current_purse.get()
    return _still_open(purse) if purse is on_loan.get() else purse


def _still_open(purse: Purse | None) -> Purse | None:
    while purse and purse.is_closed:
        purse = purse.outer
    return purse


@contextmanager
def paying(purse: Purse | None) -> Iterator[None]:
    # Not reset by token: a generator that is inside this block may be closed from another context.
    before = current_purse.get()
    current_purse.set(purse)
    try:
        yield
    finally:
        current_purse.set(before)


def account_of(store: Store, pool: str) -> object:
    """The same for one pool, however often its store has been opened."""
    return store if store.name == MEMORY else store.name, pool


def check_prices(prices: Mapping[str, Price] | None) -> dict[str, Price]:
    if not isinstance(prices, Mapping | None) or not all(isinstance(each, Price) for each in (prices or {}).values()):
        raise InvalidValueError(f"prices maps a model's name to a Price(input, output), unlike {prices!r:.100}")
    return dict(prices or {})


@lru_cache(maxsize=256)
def _profile_of(model: str) -> Profile:
    return look_up(model, "")
