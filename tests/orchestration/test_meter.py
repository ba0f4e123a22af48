import asyncio
from dataclasses import replace

import pytest

from goalagent import (
    Amount,
    AssistantMessage,
    InvalidValueError,
    LeaseLostError,
    LimitReachedError,
    ModelError,
    Price,
    Reply,
    Request,
    ScriptedModel,
    Usage,
    UserMessage,
    WorkResult,
)
from goalagent.orchestration.meter import Meter, Spare
from tests.continuation.running import Held
from tests.orchestration.family import family

pytestmark = pytest.mark.anyio

REQUEST = Request([UserMessage("hello")], max_tokens=4000)
WORKERS = {"input_bound": 1000, "spare": Spare()}


async def meter_for(goals, id="root", **options):
    return Meter(goals.ledger, await goals.ledger.spender(id), **options)


def using(usage):
    return Reply(AssistantMessage("done"), usage=usage)


async def test_the_hold_covers_the_dearest_call_that_the_request_allows(store):
    goals, text, held = await family(store, 10**6, 10), "😀" * 500, []

    async def dearest(request):
        held.append((await goals.ledger.get("pool")).held)
        size = len(text.encode()) + len(request.system) + 300
        return using(Usage(size, request.max_tokens, cache_write_tokens=size))

    model = ScriptedModel(dearest, price=Price(3, 15, cache_write=3.75))
    model.profile = replace(model.profile, framing_tokens=300)
    await (await meter_for(goals))(model, Request([UserMessage(text)], system="Be brief."))
    spent = (await goals.ledger.get("pool")).spent
    assert spent.tokens <= held[0].tokens < spent.tokens + 100
    assert spent.cost <= held[0].cost < spent.cost * 1.01


@pytest.mark.parametrize(
    ("ceiling", "spare", "cap"),
    [
        ({"max_tokens": 5000}, Spare(), 4000),
        ({"max_tokens": 3000}, Spare(), 2000),
        ({"max_tokens": 2024}, Spare(), 1024),
        ({"max_tokens": 3000}, Spare(100), 1900),
        ({"max_tokens": 3000}, Spare(9000), 1850),
        ({"max_tokens": None, "max_cost": 0.021}, Spare(), 2000),
        ({"max_tokens": None, "max_cost": 0.021}, Spare(cost=1_000_000), 1900),
    ],
)
async def test_a_workers_cap_is_lowered_to_leave_room_for_the_verdict(store, ceiling, spare, cap):
    meter, model = await meter_for(await family(store, **ceiling)), ScriptedModel(["done"], price=Price(1, 10))
    await meter(model, REQUEST, input_bound=1000, spare=spare)
    assert model.requests[0].max_tokens == cap


@pytest.mark.parametrize(
    ("ceiling", "spare", "enough"), [(2023, Spare(), 2024), (2023, Spare(9000), 2131), (4999, None, 5000)]
)
async def test_a_call_that_does_not_fit_is_not_made_and_names_a_budget_that_would_do(store, ceiling, spare, enough):
    goals, model = await family(store, ceiling), ScriptedModel(["done"])
    meter = await meter_for(goals)
    with pytest.raises(LimitReachedError, match=f"raise it to {enough:,}"):
        await meter(model, REQUEST, input_bound=1000, spare=spare)
    assert (model.requests, await goals.tokens()) == ([], (0, 0, 0))
    await goals.ledger.top_up("pool", max_tokens=enough)
    await meter(model, REQUEST, input_bound=1000, spare=spare)


async def test_a_call_borrows_from_parked_goals_before_it_lowers_its_cap(store):
    goals, model = await family(store, 6000, reservation=3000), ScriptedModel([using(None)])
    await goals.engine.pause(await goals.spawn())
    await (await meter_for(goals))(model, REQUEST, **WORKERS)
    assert (model.requests[0].max_tokens, await goals.tokens()) == (4000, (5000, 0, 1000))


async def test_parallel_workers_use_nine_tenths_of_the_budget_and_never_pass_it(store):
    goals = await family(store, 75_000)
    model = ScriptedModel(lambda request: using(Usage(1000, min(500, request.max_tokens))))

    async def work(id):
        meter = await meter_for(goals, id)
        with pytest.raises(LimitReachedError):
            while True:
                await meter(model, Request([]), input_bound=1000, spare=Spare(9000))

    await asyncio.gather(*[work(await goals.spawn()) for _ in range(8)])
    spent, held, _ = await goals.tokens()
    assert (67_500 <= spent <= 71_250, held) == (True, 0)


@pytest.mark.parametrize(
    ("answer", "tokens", "cost"),
    [
        (using(Usage(100, 10)), 110, 0.0002),
        (using(None), 5000, 0.041),
        (using(Usage(-100, cost=0)), 5000, 0.041),
        (ModelError("turned away"), 0, 0),
        (ModelError("the stream dropped", billed=True), 5000, 0.041),
        (ModelError("cut off", billed=True, usage=Usage(100, 10)), 110, 0.0002),
        (RuntimeError("a fault in the adapter"), 5000, 0.041),
    ],
)
async def test_what_each_ending_of_a_call_costs(store, answer, tokens, cost):
    goals, calls = await family(store, 10_000), []
    meter = await meter_for(goals, on_spend=calls.append)
    await asyncio.gather(meter(ScriptedModel([answer], price=Price(1, 10)), REQUEST, **WORKERS), return_exceptions=True)
    pool = await goals.ledger.get("pool")
    assert (pool.spent, pool.held, [call.usage.tokens for call in calls]) == (Amount(tokens, cost), Amount(), [tokens])


async def test_a_cancelled_call_costs_its_whole_hold(store):
    goals, held = await family(store, 10_000), Held()
    task = asyncio.create_task((await meter_for(goals))(ScriptedModel(held), REQUEST, **WORKERS))
    await held.started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await goals.tokens() == (5000, 0, 0)


async def test_a_dollar_limit_needs_a_price(store):
    meter, model = await meter_for(await family(store, None, 1), needs_price=True), ScriptedModel(["done"])
    with pytest.raises(InvalidValueError, match="--price scripted=INPUT,OUTPUT"):
        await meter(model, REQUEST)
    assert model.requests == []


async def test_a_runner_that_lost_its_lease_pays_once_and_starts_no_call(store):
    goals = await family(store, 20_000)
    runner = await Held(WorkResult(usage=Usage(700)), stubborn=True).start(goals.engine, "root")
    meter = await meter_for(goals, stage=runner.request.stage)
    model = ScriptedModel([using(Usage(700))])
    await meter(model, REQUEST)
    await goals.engine.fail("root", "no use")
    for call in (meter(model, REQUEST), runner.finish()):
        with pytest.raises(LeaseLostError):
            await call
    assert (len(model.requests), await goals.tokens()) == (1, (700, 0, 0))


async def test_a_reply_that_comes_after_its_hold_was_forfeited_is_not_a_turn(store):
    goals = await family(store, 10_000)

    async def late(request):
        await goals.engine.cancel("root")
        return "done"

    await (await meter_for(goals))(ScriptedModel(late), REQUEST, turns=1, **WORKERS)
    assert ((await goals.engine.get("root")).accounting.turns, await goals.tokens()) == (0, (5000, 0, 0))
