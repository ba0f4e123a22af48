import asyncio
from datetime import timedelta

import pytest

from goalagent import Decision, Engine, InvalidValueError, Limits, Usage, WorkResult
from tests.clock import FakeClock
from tests.continuation.running import Held, advance, answering, create

pytestmark = pytest.mark.anyio

START, MINUTE, MOMENT = FakeClock().now(), timedelta(minutes=1), timedelta(milliseconds=30)
# What one attempt of `spending` uses up exactly, and a ceiling with room for more.
LIMITS = {
    "max_attempts": (1, 2),
    "max_turns": (4, 5),
    "max_tokens": (30, 31),
    "max_cost": (0.5, 0.51),
    "max_active_duration": (MINUTE, 2 * MINUTE),
    "deadline": (START + MINUTE, START + 2 * MINUTE),
}


@pytest.fixture
def spending(clock):
    async def work(request):
        clock.advance(60)
        return WorkResult(turns=4, usage=Usage(20, 10, reasoning_tokens=5, cost=0.5))

    return work


@pytest.mark.parametrize("name", LIMITS)
async def test_finished_work_is_judged_whatever_the_limits_say(engine, spending, name):
    await create(engine, limits=Limits(**{name: LIMITS[name][0]}))
    assert (await advance(engine, work=spending)).status == "completed"


@pytest.mark.parametrize("name", LIMITS)
async def test_a_limit_that_is_reached_stops_work_until_it_is_raised(engine, spending, name):
    reached, higher = LIMITS[name]
    await create(engine, limits=Limits(**{name: reached}))
    limited = await advance(engine, work=spending, decide=Decision("continue", next_input="more"))
    assert (limited.status, limited.phase, limited.reason.split()[0]) == ("limited", "work", name)
    assert (await engine.top_up("goal", **{name: reached})).status == "limited"
    raised = await engine.top_up("goal", **{name: higher})
    assert (raised.status, raised.accounting, raised.next_input) == ("ready", limited.accounting, "more")
    with pytest.raises(InvalidValueError, match="can only be raised"):
        await engine.top_up("goal", **{name: reached})
    assert (await advance(engine)).status == "completed"


async def test_the_reason_names_the_first_limit_and_all_must_be_raised(engine, spending):
    await create(engine, limits=Limits(max_turns=1, max_tokens=1))
    assert (await advance(engine, work=spending, decide=Decision("continue"))).reason.startswith("max_turns")
    assert (await engine.top_up("goal", max_turns=9)).status == "limited"
    await engine.pause("goal")
    await engine.resume("goal")
    work = answering(WorkResult())
    run = await advance(engine, work=work)
    assert (run.status, run.reason.split()[0], work.requests, run.accounting.attempts) == (
        "limited",
        "max_tokens",
        [],
        1,
    )


async def test_the_last_attempt_may_be_retried(engine):
    await create(engine, limits=Limits(max_attempts=1))
    await advance(engine, work=RuntimeError())
    await engine.retry_work("goal")
    assert (await advance(engine)).status == "completed"


async def test_only_time_inside_stages_is_active(engine, clock, spending):
    await create(engine)
    for _ in range(2):
        clock.advance(1000)
        run = await advance(engine, work=spending, decide=Decision("continue"))
    assert run.accounting.active_duration == 2 * MINUTE


@pytest.mark.parametrize(("name", "limit"), [("max_active_duration", MOMENT), ("deadline", START + MOMENT)])
async def test_time_stops_running_work_which_goes_on_as_the_same_attempt(engine, name, limit):
    await create(engine, limits=Limits(**{name: limit}))
    run = await advance(engine, work=Held())
    assert (run.status, run.reason.split()[0]) == ("limited", name)
    await engine.top_up("goal", **{name: limit + MINUTE})
    assert (await advance(engine)).accounting.attempts == 1


async def test_work_that_fails_while_time_stops_it_is_limited(engine):
    async def work(request):
        try:
            await asyncio.Event().wait()
        finally:
            raise OSError("the connection was cut")

    await create(engine, limits=Limits(max_active_duration=MOMENT))
    assert (await advance(engine, work=work)).status == "limited"


async def test_time_never_stops_a_decision(engine):
    async def decide(request):
        await asyncio.sleep(2 * MOMENT.total_seconds())
        return Decision("complete")

    await create(engine, limits=Limits(max_active_duration=MOMENT))
    assert (await advance(engine, decide=decide)).status == "completed"


async def test_time_that_is_topped_up_during_work_is_there_to_use(clock):
    engine = Engine(":memory:", clock=clock)

    async def work(request):
        await engine.top_up("goal", max_active_duration=MINUTE)
        await asyncio.sleep(0.25)
        return WorkResult()

    await create(engine, limits=Limits(max_active_duration=timedelta(seconds=0.2)))
    assert (await advance(engine, work=work)).status == "completed"
