import asyncio
from datetime import timedelta

import pytest

from goalagent import Engine, InvalidValueError, LeaseLostError, Store, Usage, WorkResult
from goalagent.continuation import tables
from tests.continuation.running import Held, advance, answering, bring_to, create
from tests.store.neighbours import neighbours, output_of

pytestmark = pytest.mark.anyio


async def test_reads_never_disturb_a_stage_and_recover_waits_for_the_lease(engine, store, clock):
    held = await bring_to(engine, "running")
    other, running = Engine(store, clock=clock), await engine.get("goal")
    clock.advance(29)
    assert await other.recover() == []
    clock.advance(1000)
    assert (await other.list(), len(await other.history("goal")), await other.get("goal")) == ([running], 2, running)
    assert (await held.finish()).status == "completed"


@pytest.mark.parametrize(
    ("status", "recovered"),
    [("running", "interrupted"), ("pause_requested", "paused"), ("cancel_requested", "cancelled")],
)
async def test_an_expired_stage_is_recovered_and_timed_to_its_last_heartbeat(engine, clock, status, recovered):
    held = await bring_to(engine, status)
    clock.advance(30)
    (run,) = await engine.recover()
    assert (run.status, run.phase, run.accounting.active_duration) == (recovered, "work", timedelta())
    assert await engine.recover() == []
    with pytest.raises(LeaseLostError):
        await held.finish()
    assert await engine.get("goal") == run


async def test_a_replaced_runner_can_write_nothing_but_its_usage(engine, clock):
    await create(engine)
    old = await Held(WorkResult("stale", usage=Usage(12)), stubborn=True).start(engine)
    await old.request.save_checkpoint("before")
    clock.advance(30)
    await engine.recover()
    await engine.retry_work("goal")
    with pytest.raises(LeaseLostError):
        await old.request.report_usage(Usage(5))
    new = await Held(WorkResult("fresh")).start(engine)
    with pytest.raises(LeaseLostError):
        await old.request.save_checkpoint("after")
    await new.request.report_usage(Usage(100))
    await new.finish()
    with pytest.raises(LeaseLostError):
        await old.finish()
    run = await engine.get("goal")
    assert (new.request.checkpoint, run.last_attempt.work.value, run.accounting.usage) == (
        "before",
        "fresh",
        Usage(112),
    )


async def test_heartbeats_keep_a_lease_and_leave_the_revision_alone(store, clock):
    engine = Engine(store, clock=clock, lease_seconds=0.03)
    held = await bring_to(engine, "running")
    clock.advance(100)
    query = "SELECT beat_at FROM tallies"
    while await store.read(lambda tx: tx.execute(query, ()).fetchone()[0]) < clock.now().timestamp():
        await asyncio.sleep(0.005)
    assert (await engine.recover(), (await engine.get("goal")).revision) == ([], 2)
    (run,) = await Engine(store, clock=lambda: clock.now() + timedelta(hours=1)).recover()
    assert run.accounting.active_duration == timedelta(seconds=100)
    await asyncio.gather(held.finish(), return_exceptions=True)


WORKING = """
async def work(request):
    await request.save_checkpoint("half way")
    await request.report_usage(Usage(40))
    print("working", flush=True)
    await asyncio.Event().wait()
print((await advance(Engine(url, lease_seconds={lease}), work=work)).status)
"""


async def test_a_killed_runner_is_replaced_at_once_and_nothing_is_lost(store_url):
    with Store(store_url) as store:
        engine = Engine(store)
        await create(engine)
        with neighbours(store_url, WORKING.format(lease=3600)) as (process,):
            assert process.stdout.readline() == "working\n"
            assert await engine.recover() == []
        assert [run.status for run in await engine.recover()] == ["interrupted"]
        await engine.retry_work("goal")
        work = answering(WorkResult())
        run = await advance(engine, work=work)
        assert (work.requests[0].checkpoint, run.accounting.attempts, run.accounting.usage) == (
            "half way",
            1,
            Usage(40),
        )


async def test_a_pause_reaches_a_runner_in_another_process(store_url):
    with Store(store_url) as store:
        await create(Engine(store))
        with neighbours(store_url, WORKING.format(lease=0.3)) as (process,):
            process.stdout.readline()
            await Engine(store).pause("goal")
            assert output_of(process) == "paused"


async def test_engines_on_one_store_each_keep_their_leases_whatever_the_clock_of_another(store, clock):
    broken = []
    faulty = Engine(store, clock=lambda: 1 / 0 if broken else clock.now(), lease_seconds=0.03)
    sound = Engine(store, clock=clock, lease_seconds=0.03)
    first, second = await bring_to(faulty, "running", "first"), await bring_to(sound, "running", "second")
    broken.append(True)
    clock.advance(5)
    while (await store.read(lambda tx: tables.lease_of(tx, "second"))).beat_at < clock.now().timestamp():
        await asyncio.sleep(0.01)
    broken.clear()
    assert [(await held.finish()).status for held in (first, second)] == ["completed"] * 2


async def test_only_a_lost_runner_is_a_passing_interruption_whatever_an_error_says(engine, clock):
    held = await bring_to(engine, "running")
    clock.advance(30)
    (lost,) = await engine.recover()
    assert lost.passing
    with pytest.raises(LeaseLostError):
        await held.finish()
    await engine.pause("goal")
    assert (await engine.resume("goal")).passing
    assert not (await engine.retry_work("goal")).passing
    failed = await advance(engine, work=InvalidValueError(lost.reason))
    assert (failed.status, failed.reason, failed.passing) == ("interrupted", lost.reason, False)
