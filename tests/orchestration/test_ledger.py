import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from goalagent import (
    AlreadyExistsError,
    Decision,
    InvalidValueError,
    Ledger,
    LimitReachedError,
    NotFoundError,
    Store,
    Usage,
    WorkResult,
)
from tests.continuation.running import advance, answering, handlers
from tests.orchestration.family import family
from tests.store.neighbours import neighbours, output_of

pytestmark = pytest.mark.anyio


async def admitted(ledger, id):
    try:
        await ledger.hold(id, 400, wait=False)
    except LimitReachedError:
        return False
    return True


@pytest.mark.parametrize("threads", [False, True])
async def test_of_eight_calls_of_400_at_once_two_fit_in_1000(store, threads):
    goals = await family(store, 1000)
    tries = [admitted(goals.ledger, await goals.spawn()) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(asyncio.run, tries) if threads else await asyncio.gather(*tries)) == 2
    assert await goals.tokens() == (0, 800, 0)


async def test_two_processes_cannot_overdraw_and_the_holds_of_the_dead_are_charged_whole(store_url):
    body = """
    ledger, children = Ledger(url), await Engine(url).list(parent_id="root")
    holds = await asyncio.gather(*(ledger.hold(each.id, 400, wait=False) for each in children), return_exceptions=True)
    print(sum(isinstance(each, LimitReachedError) for each in holds))
    """
    with Store(store_url) as store:
        goals = await family(store, 1000)
        await asyncio.gather(*(goals.spawn() for _ in range(4)))
        with neighbours(store_url, body, 2) as processes:
            assert sum(int(output_of(process)) for process in processes) == 6
        assert await goals.tokens() == (0, 800, 0)
        with pytest.raises(LimitReachedError, match="800 spent"):
            await goals.ledger.hold("root", 400)
        assert await goals.tokens() == (800, 0, 0)


async def test_calls_wait_for_room_and_use_all_of_it(store):
    goals, most = await family(store, 1000), []

    async def call(id):
        hold = await goals.ledger.hold(id, 400)
        most.append(sum(await goals.tokens()))
        await goals.ledger.settle(hold, Usage(100))

    outcomes = await asyncio.gather(*[call(await goals.spawn()) for _ in range(8)], return_exceptions=True)
    assert [isinstance(each, LimitReachedError) for each in outcomes if each] == [True]
    assert (max(most), await goals.tokens()) == (1000, (700, 0, 0))


@pytest.mark.parametrize(("usage", "tokens"), [(Usage(3, 4), 7), (Usage(), 0), (None, 40), (Usage(150), 150)])
async def test_a_settlement_charges_the_real_figure_or_else_the_whole_hold(store, usage, tokens):
    goals = await family(store)
    await goals.ledger.settle(await goals.ledger.hold("root", 40), usage)
    assert await goals.tokens() == (tokens, 0, 0)
    assert (await goals.engine.get("root")).accounting.usage.tokens == tokens


@pytest.mark.parametrize(("late", "tokens"), [(10, 40), (55, 55)])
async def test_a_hold_that_was_charged_whole_is_not_charged_again(store, late, tokens):
    goals = await family(store)
    hold = await goals.ledger.hold("root", 40)
    await goals.engine.cancel("root")
    await goals.ledger.settle(hold, Usage(late))
    assert await goals.tokens() == (tokens, 0, 0)


@pytest.mark.parametrize("turns", range(6))
async def test_a_cancelled_caller_leaves_nothing_held(store, turns):
    goals = await family(store)
    task = asyncio.create_task(goals.ledger.hold("root", 40))
    for _ in range(turns):
        await asyncio.sleep(0)
    cancelled = task.cancel()
    await asyncio.wait([task])
    assert await goals.tokens() == (0, 0 if cancelled else 40, 0)


async def test_a_handler_that_fails_leaves_no_hold_for_others_to_wait_on(store):
    goals = await family(store)

    async def work(request):
        await goals.ledger.hold("root", 40)
        raise OSError("the disk is full")

    run = await advance(goals.engine, "root", work=work)
    assert (run.status, run.accounting.usage.tokens, await goals.tokens()) == ("interrupted", 40, (40, 0, 0))


async def test_dollars_add_up_exactly(store):
    ledger = Ledger(store)
    await ledger.create("pool", max_cost=0.3)
    for _ in range(3):
        await ledger.settle(await ledger.hold("pool", 1, 0.1), Usage(1, cost=0.1))
    with pytest.raises(LimitReachedError, match=r"max_cost \(\$0.30\).*raise it to \$0.40"):
        await ledger.hold("pool", 1, 0.1)
    assert (await ledger.top_up("pool", max_cost=0.4)).spent.cost == 0.3
    await ledger.hold("pool", 1, 0.1)


async def test_mistaken_calls_fail_clearly_and_change_nothing(store):
    ledger = Ledger(store)
    pool = await ledger.create("pool", max_tokens=100)
    for error, call in (
        (AlreadyExistsError, lambda: ledger.create("pool", max_tokens=5)),
        (InvalidValueError, lambda: ledger.create("other")),
        (InvalidValueError, lambda: ledger.create("other", max_tokens=0)),
        (InvalidValueError, lambda: ledger.top_up("pool", max_tokens=99)),
        (InvalidValueError, lambda: ledger.top_up("pool", max_tokens=200, max_cost=1)),
        (InvalidValueError, lambda: ledger.hold("pool", -1)),
        (InvalidValueError, lambda: ledger.hold("pool", 1, None)),
        (InvalidValueError, lambda: ledger.get(pool)),
        (InvalidValueError, lambda: ledger.settle("pool", Usage(1))),
        (NotFoundError, lambda: ledger.hold("other", 1)),
    ):
        with pytest.raises(error):
            await call()
    assert await ledger.get("pool") == pool


async def test_spend_draws_on_the_reservation_and_then_on_what_is_free(store):
    goals = await family(store, reservation=30)
    child, _ = await goals.spawn(), await goals.spawn()
    hold = await goals.ledger.hold(child, 25)
    assert await goals.tokens() == (0, 25, 35)
    await goals.ledger.settle(hold, Usage(10))
    assert await goals.tokens() == (10, 0, 50)
    await goals.ledger.settle(await goals.ledger.hold(child, 60), None)
    assert await goals.tokens() == (70, 0, 30)
    with pytest.raises(LimitReachedError):
        await goals.ledger.hold(child, 1)


async def test_only_what_is_lacking_is_borrowed_and_only_from_parked_goals(store):
    goals = await family(store, reservation=40)
    parked, _ = await goals.spawn(), await goals.spawn()
    await goals.engine.pause(parked)
    with pytest.raises(LimitReachedError):
        await goals.ledger.hold("root", 61)
    await goals.ledger.hold("root", 50)
    assert await goals.tokens() == (0, 50, 50)


async def test_a_childs_cap_covers_its_whole_subtree(store):
    goals = await family(store)
    child = await goals.spawn(max_tokens=50)
    grandchild = await goals.spawn(child)
    await goals.ledger.settle(await goals.ledger.hold(grandchild, 40), None)
    with pytest.raises(LimitReachedError, match=child):
        await goals.ledger.hold(child, 11)
    assert (await goals.refusal(child, max_tokens=11)).code == "budget_exhausted"
    assert (await goals.spawner.poll([child]))[0][0].usage.tokens == 40
    await goals.ledger.hold("root", 60)


@pytest.mark.parametrize(("cap", "spent", "whose"), [(None, 100, "the pool"), (40, 40, "the sub-goal")])
async def test_a_worker_that_only_reports_its_spend_stops_on_the_trees_budget(store, cap, spent, whose):
    goals = await family(store)
    child = await goals.spawn(max_tokens=cap)
    grandchild = await goals.spawn(child)
    endless = handlers(WorkResult(usage=Usage(15)), Decision("continue", usage=Usage(5)))
    driven = await goals.engine.drive(grandchild, 1, endless, 25)
    assert (driven.stop, await goals.tokens()) == ("limited", (spent, 0, 0))
    assert whose in driven.execution.reason
    work = answering(WorkResult())
    assert ((await advance(goals.engine, child, work=work)).status, work.requests) == ("limited", [])
    assert (await goals.engine.top_up(grandchild)).status == "limited"
    await goals.ledger.top_up("pool", max_tokens=200)
    assert (await goals.engine.top_up(grandchild)).status == ("limited" if cap else "ready")


async def test_a_spawn_a_hold_and_an_ending_take_no_more_steps_in_a_large_tree():
    store = Store(":memory:")
    goals = await family(store, 10**9, concurrency=10**6, reservation=10)

    async def steps():
        taken = []
        store.database._writer.set_progress_handler(lambda: taken.append(1), 1)
        child = await goals.spawn(max_tokens=1000)
        await goals.ledger.settle(await goals.ledger.hold(child, 50), Usage(20))
        await advance(goals.engine, child)
        store.database._writer.set_progress_handler(None, 1)
        return len(taken)

    async def grow(count):
        children = await asyncio.gather(*(goals.spawn() for _ in range(count)))
        await asyncio.gather(
            *map(goals.engine.cancel, children[::2]), *(goals.ledger.hold(id, 5) for id in children[1::2])
        )

    await grow(4), await steps()
    small = await steps()
    await grow(600)
    assert 100 < await steps() <= small * 1.05
