"""A benchmark's model calls: answered from the cache, or else bought within the budget."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias
from weakref import WeakValueDictionary

from goalagent.base.errors import InvalidValueError, LimitReachedError
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.benchmark.cache import Answer, ReplyCache, request_key
from goalagent.benchmark.judges import Candidate
from goalagent.models.messages import Reply, Request
from goalagent.models.model import Fault, LanguageModel, ModelError, Price, Profile
from goalagent.models.specs import resolve_model
from goalagent.orchestration import accounts
from goalagent.orchestration.ledger import Ledger, check_ceiling
from goalagent.orchestration.meter import Call, Meter
from goalagent.runtime.settings import DEFAULT_MAX_COST, DEFAULT_MAX_TOKENS
from goalagent.store.store import Store

Prices: TypeAlias = Price | Mapping[str, Price] | None
"""One price for every model, or a price for each model's spec."""

_POOL = "benchmark"


def price_of(prices: Prices, model: str) -> Price | None:
    return prices.get(model) if isinstance(prices, Mapping) else prices


def check_prices(prices: Prices, model: str | None) -> None:
    given = prices.values() if isinstance(prices, Mapping) else [] if prices is None else [prices]
    if not all(isinstance(price, Price) for price in given):
        raise InvalidValueError(f"a price is a Price, such as Price(input=2, output=10), not {prices!r:.100}")
    if model and prices and price_of(prices, model) is None:
        raise InvalidValueError(f"the judge is {model}, and none of the prices given is for it")


@dataclass(frozen=True, slots=True)
class _Watched:
    """Reports a call the moment that it ends, timed without the wait for the budget."""

    model: LanguageModel
    report: Callable[[Answer], None]

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def profile(self) -> Profile:
        return self.model.profile

    async def generate(self, request: Request) -> Reply:
        started = time.perf_counter()
        try:
            reply = await self.model.generate(request)
        except ModelError as error:
            if error.fault is Fault.CONTEXT:
                self.report(Answer(None, time.perf_counter() - started, str(error)))
            raise
        self.report(Answer(reply, time.perf_counter() - started))
        return reply


class Purse:
    """One run's budget and cache. It is used between `open` and `close`."""

    def __init__(
        self, judge: Candidate, cache: ReplyCache | None, prices: Prices, max_tokens: int | None, max_cost: float | None
    ) -> None:
        check_ceiling(max_tokens, max_cost)
        check_prices(prices, judge.model.name if judge.model else None)
        self.prices, self.spent = prices, NO_USAGE
        self._judge, self._cache, self._needs_price = judge, cache, max_cost is not None
        unset = max_tokens is None and max_cost is None
        self._max_tokens, self._max_cost = (DEFAULT_MAX_TOKENS, DEFAULT_MAX_COST) if unset else (max_tokens, max_cost)
        self._asking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def open(self) -> None:
        self._ledger = Ledger(Store(":memory:"))
        await self._ledger.create(_POOL, max_tokens=self._max_tokens, max_cost=self._max_cost)
        self._spender = await self._ledger.spender(_POOL)
        self._meter = Meter(self._ledger, self._spender, needs_price=self._needs_price, on_spend=self._count)

    def close(self) -> None:
        self._ledger.store.close()

    def _count(self, call: Call) -> None:
        self.spent += call.usage

    async def answer(self, model: LanguageModel, request: Request, key: str | None) -> tuple[Answer, bool]:
        """The answer, and whether it was already known."""
        if self._cache is None or key is None:
            return await self._buy(model, request, lambda answer: None), False
        cache = self._cache
        async with self._asking.setdefault(key, asyncio.Lock()):  # Copies of a case are bought once.
            if known := cache.get(key):
                return known, True
            cache.make_room(key)
            return await self._buy(model, request, lambda answer: cache.put(key, answer)), False

    async def _buy(self, model: LanguageModel, request: Request, keep: Callable[[Answer], None]) -> Answer:
        if self._judge.refusal and model is self._judge.model:
            raise self._judge.refusal
        answers: list[Answer] = []

        def report(answer: Answer) -> None:
            answers.append(answer)
            keep(answer)

        try:
            await self._meter(_Watched(resolve_model(model, price=price_of(self.prices, model.name)), report), request)
        except ModelError as error:
            if error.fault is not Fault.CONTEXT:
                raise
        return answers[0]

    async def charge(self, usage: Usage) -> None:
        """Count what an evaluator reports that it spent by other means. Raises `LimitReachedError` at a ceiling."""
        self.spent += usage
        await self._ledger.store.write(lambda tx: accounts.charge(tx, self._spender, usage))
        pool = await self._ledger.get(_POOL)
        ceilings = {"max_tokens": (pool.spent.tokens, pool.max_tokens), "max_cost": (pool.spent.cost, pool.max_cost)}
        for name, (spent, ceiling) in ceilings.items():
            if ceiling is not None and spent >= ceiling:
                raise LimitReachedError(f"{name} ({ceiling:,}) is used up by what the evaluator reports; raise it")


class Tab:
    """The calls for one case. It is a `models.asking.Meter`.

    `failure` is the error of the latest call, which counts even if the evaluator swallows it.
    """

    def __init__(self, purse: Purse) -> None:
        self._purse = purse
        self._asked: Counter[str] = Counter()
        self.usage, self.seconds, self.calls, self.bought = NO_USAGE, 0.0, 0, 0
        self.reported = True
        self.failure: Exception | None = None

    async def __call__(self, model: LanguageModel, request: Request) -> Reply:
        key = request_key(model, request)
        if key:
            self._asked[key] += 1  # An evaluator that asks the same twice wants two opinions.
        try:
            answer, known = await self._purse.answer(model, request, key and f"{key}-{self._asked[key]}")
        except Exception as error:
            self.failure = error
            if key:
                self._asked[key] -= 1
            raise
        if isinstance(self.failure, ModelError) and self.failure.fault is Fault.TRANSIENT:
            self.failure = None
        self.seconds, self.calls, self.bought = self.seconds + answer.seconds, self.calls + 1, self.bought + (not known)
        if (reply := answer.reply) is None:
            raise ModelError(answer.overflow, Fault.CONTEXT)
        if reply.usage is None:
            self.reported = False
            return reply
        price = price_of(self._purse.prices, model.name)
        if price or (price := model.profile.price if reply.usage.cost is None else None):
            reply = replace(reply, usage=replace(reply.usage, cost=price.cost(reply.usage)))
        self.usage += reply.usage or NO_USAGE
        return reply
