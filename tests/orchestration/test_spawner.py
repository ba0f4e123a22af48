import asyncio

import pytest

from goalagent import (
    AgentProfile,
    AlreadyExistsError,
    Amount,
    Controller,
    Decision,
    Engine,
    EvaluationResult,
    Grant,
    HandlerRef,
    InvalidValueError,
    Limits,
    NotFoundError,
    Park,
    Spawner,
    SpawnRefusedError,
    StateError,
    Store,
    SubGoal,
    Usage,
    Wait,
    WorkResult,
    decode_work_input,
)
from tests.continuation.running import CONTROLLER, WORKER, Held, advance, create
from tests.orchestration.family import Family, family
from tests.store.neighbours import neighbours, output_of

pytestmark = pytest.mark.anyio

DELEGATE = "delegate_subgoal"
FOR_CHILDREN = Park("waiting for children", wait=Wait(children_below=1))


def test_only_an_explicit_grant_allows_everything():
    assert not Grant().allows("read")
    assert not Grant.all().narrow([]).allows("read")
    assert Grant.all().narrow(None).allows("read")
    assert Grant(["a", "a"]) == Grant({"a"}) == Grant(actions=iter("a")) == Grant(("a", "b")).narrow(["a", "c"])


@pytest.mark.parametrize("actions", [None, "read", 5, [print], [None]])
def test_a_grant_is_a_collection_of_names(actions):
    with pytest.raises(InvalidValueError, match=r"Grant\.all"):
        Grant(actions)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Spawner(max_depth=None),
        lambda: Spawner(concurrency=0),
        lambda: Spawner(reservation=0),
        lambda: Spawner(":memory:", 30),
        lambda: Spawner().set_enqueue([]),
        lambda: AgentProfile(actions="read"),
        lambda: AgentProfile(limits=None),
        lambda: Amount(None),
    ],
)
def test_bad_options_are_rejected(make):
    with pytest.raises(InvalidValueError):
        make()


async def test_a_child_is_an_ordinary_goal_judged_on_its_own_condition(store):
    goals = await family(store)
    plain, exact = await goals.spawn(objective="sum it"), await goals.spawn(objective="count", condition="it is 3")
    child = await goals.engine.get(plain)
    assert (child.parent_id, child.depth, child.pool, child.status) == ("root", 1, "pool", "ready")
    assert (child.worker, child.controller, child.limits) == (WORKER, CONTROLLER, Limits())
    assert decode_work_input(child.next_input).condition == "sum it"
    assert (goals.enqueued, (await goals.spawner.subgoal(exact)).objective) == ([plain, exact], "count")
    judge = Controller(lambda asked: EvaluationResult("complete", asked.condition, output=3, usage=Usage(2)))
    await advance(goals.engine, exact, work=WorkResult("three", usage=Usage(5)), decide=judge.decide)
    (done, ready), all_done = await goals.spawner.poll([exact, plain])
    assert (done.id, done.reason, done.output, done.evidence, done.usage) == (exact, "it is 3", 3, "three", Usage(7))
    assert (done.failed, ready.failed, all_done) == (False, False, False)
    await goals.engine.cancel(plain)
    (_, cancelled), all_done = await goals.spawner.poll([exact, plain])
    assert cancelled.failed and all_done


async def test_mistaken_calls_fail_clearly(store):
    goals = await family(store)
    await create(goals.engine, "poolless", grant=Grant.all())
    for error, message, call in (
        (InvalidValueError, "set_enqueue", lambda: Spawner(store).spawn("root", SubGoal("part"), key="1")),
        (InvalidValueError, "SubGoal", lambda: goals.spawner.spawn("root", "part", key="1")),
        (InvalidValueError, "needs a pool", lambda: Family(store, reservation=30).spawn("poolless")),
        (InvalidValueError, "list of ids", lambda: goals.spawner.poll("root")),
        (InvalidValueError, "no store", lambda: Spawner().poll([])),
        (NotFoundError, "missing", lambda: goals.spawner.poll(["root", "missing"])),
        (NotFoundError, "missing", lambda: goals.spawn("missing")),
        (NotFoundError, "root", lambda: goals.spawner.subgoal("root")),
    ):
        with pytest.raises(error, match=message):
            await call()
    assert len(await goals.engine.list()) == 2


async def test_a_key_makes_one_child_however_often_it_is_replayed(store):
    goals = await family(store, reservation=30, concurrency=1)
    replays = [goals.spawner.spawn("root", SubGoal("part", actions=names), key="call") for names in (["a"], {"a"}) * 2]
    (child,) = set(await asyncio.gather(*replays))
    assert await goals.tokens() == (0, 0, 30)
    with pytest.raises(AlreadyExistsError):
        await goals.spawner.spawn("root", SubGoal("another part"), key="call")
    await goals.engine.cancel("root")
    assert await Family(store).spawner.spawn("root", SubGoal("part", actions=["a"]), key="call") == child


async def test_a_child_that_could_not_be_enqueued_is_delivered_later(store):
    goals = await family(store)
    goals.spawner.set_enqueue(lambda id: 1 / 0)
    stranded, finished = await goals.spawn(), await goals.spawn()
    await advance(goals.engine, finished)
    assert await goals.spawner.recover() == []
    queue = asyncio.Queue()
    goals.spawner.set_enqueue(queue.put)
    assert await goals.spawner.recover() == [queue.get_nowait()] == [stranded]


async def test_enqueue_may_start_a_task_which_the_spawn_does_not_wait_for(store):
    goals, held, tasks = await family(store), Held(WorkResult()), []

    def start(id):
        tasks.append(asyncio.create_task(advance(goals.engine, id, work=held)))
        return tasks[-1]

    goals.spawner.set_enqueue(start)
    await goals.spawn()
    held.released.set()
    assert (await tasks[0]).status == "completed"


@pytest.mark.parametrize(
    ("grant", "asked", "given", "withheld"),
    [
        (Grant({DELEGATE, "read"}), None, Grant({DELEGATE, "read"}), ()),
        (Grant({DELEGATE, "read"}), ["read", "write"], Grant({"read"}), ("write",)),
        (Grant({DELEGATE, "read"}), ["write"], Grant(), ("write",)),
        (Grant.all(), [], Grant(), ()),
        (Grant.all(), None, Grant.all(), ()),
        (Grant({DELEGATE, "read"}, hand_on={"write"}), ["read", "write"], Grant({"write"}), ("read",)),
    ],
)
async def test_a_grant_only_narrows(store, grant, asked, given, withheld):
    goals = await family(store, grant=grant)
    child = await goals.spawn(actions=asked)
    assert (await goals.engine.get(child)).grant == given
    assert (await goals.spawner.poll([child]))[0][0].withheld == withheld


async def test_a_profile_supplies_refs_limits_and_actions_within_the_parents_grant(store):
    profile = AgentProfile(HandlerRef("cheap", "v1"), limits=Limits(3), actions=["read", "write"])
    goals = await family(store, grant=Grant({DELEGATE, "read", "shell"}), agents={"reader": profile})
    for actions in (None, ["read", "shell"]):
        child = await goals.engine.get(await goals.spawn(agent="reader", actions=actions))
        assert (child.worker, child.controller, child.limits) == (profile.worker, CONTROLLER, Limits(3))
        assert child.grant == Grant({"read"})


@pytest.mark.parametrize(
    "fields",
    [
        {"objective": " "},
        {"objective": "x" * 4001},
        {"objective": "x" * 200_001, "condition": "short"},
        {"objective": "\ud800"},
        {"condition": ""},
        {"agent": "nobody"},
        {"agent": ["nobody"]},
        {"actions": "read"},
        {"actions": [1]},
        {"max_tokens": 0},
        {"objective": " The WHOLE job."},
        {"objective": "the middle"},
    ],
)
async def test_an_invalid_subgoal_is_refused(fields):
    goals = await family(Store(":memory:"))
    middle = await goals.spawn(objective="the middle", condition="it is done")
    refusal = await goals.refusal(middle, **fields)
    assert (refusal.code, refusal.retryable) == ("invalid_subgoal", False)


async def test_refusals_come_in_order(store):
    goals = await family(store, max_depth=1, concurrency=3, reservation=30)
    able, unable, closed = await goals.spawn(), await goals.spawn(actions=[]), await goals.spawn(actions=[])
    await goals.engine.cancel(closed)
    await goals.spawn()
    refusals = [await goals.refusal(parent, objective="") for parent in (closed, unable, able)]
    refusals += [await goals.refusal(able), await goals.refusal()]
    goals.spawner.concurrency = None
    refusals.append(await goals.refusal())
    assert [(each.code, each.retryable) for each in refusals] == [
        ("parent_closed", False),
        ("not_allowed", False),
        ("invalid_subgoal", False),
        ("depth_exceeded", False),
        ("at_capacity", True),
        ("budget_exhausted", True),
    ]
    assert refusals[4].message == "3 of 3 children are running; wait for one or do this part yourself"
    assert refusals[5].details == {"requested": 30, "available": 10, "ceiling": 100, "limit": "max_tokens"}


async def test_the_defaults_are_depth_3_and_16_descendants(store):
    goals, deepest = await family(store), "root"
    for _ in range(3):
        deepest = await goals.spawn(deepest)
    assert (await goals.refusal(deepest)).code == "depth_exceeded"
    spawns = await asyncio.gather(*(goals.spawn() for _ in range(20)), return_exceptions=True)
    assert [each.code for each in spawns if isinstance(each, SpawnRefusedError)] == ["at_capacity"] * 7


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"reservation": 60}])
async def test_nobody_is_told_to_wait_for_its_own_end(store, options):
    goals = await family(store, **options)
    assert not (await goals.refusal(await goals.spawn())).retryable


async def test_a_reservation_must_fit_in_dollars_too(store):
    goals = await family(store, max_cost=1, reservation=Amount(1, 0.4))
    await goals.spawn(), await goals.spawn()
    assert (await goals.refusal()).details == {"requested": 0.4, "available": 0.2, "ceiling": 1, "limit": "max_cost"}
    await goals.ledger.top_up("pool", max_cost=1.2)
    await goals.spawn()


@pytest.mark.parametrize("ending", ["complete", "fail", "cancel"])
async def test_only_the_ending_frees_the_slot_and_the_reservation_and_only_once(store, ending):
    goals = await family(store, reservation=30, concurrency=2)
    child, _ = await goals.spawn(), await goals.spawn()
    await advance(goals.engine, child, work=WorkResult(usage=Usage(10)), decide=RuntimeError())
    await goals.engine.pause(child)
    await goals.spawner.poll([child]), await goals.spawner.recover(), await goals.engine.recover()
    assert (await goals.tokens(), (await goals.refusal()).code) == ((10, 0, 50), "at_capacity")
    restarted = Engine(store)
    await restarted.resume(child), await restarted.retry_decision(child)
    await advance(restarted, child, decide=Decision(ending))
    await asyncio.gather(restarted.cancel(child), goals.spawner.poll([child]), return_exceptions=True)
    assert await goals.tokens() == (10, 0, 30)
    await goals.spawn()
    assert (await goals.refusal()).code == "at_capacity"


@pytest.mark.parametrize("ending", ["complete", "fail", "cancel"])
async def test_a_parents_ending_cancels_its_unfinished_descendants(store, ending):
    goals = await family(store, reservation=20)
    finished, child = await goals.spawn(), await goals.spawn()
    grandchild = await goals.spawn(child)
    await advance(goals.engine, finished)
    await advance(goals.engine, child, work=FOR_CHILDREN)
    await advance(goals.engine, "root", decide=Decision(ending))
    assert await goals.statuses(finished, child, grandchild) == ["completed", "cancelled", "cancelled"]
    assert await goals.tokens() == (0, 0, 0)


async def test_the_last_child_wakes_its_parent_even_across_a_pause(store):
    goals = await family(store)
    first, last = await goals.spawn(), await goals.spawn()
    grandchild = await goals.spawn(last)
    await advance(goals.engine, "root", work=FOR_CHILDREN)
    await advance(goals.engine, first)
    await goals.engine.pause("root")
    late = await goals.spawn()
    assert await goals.statuses("root", first, last, grandchild, late) == ["paused", "completed", *["paused"] * 3]
    await goals.engine.resume("root")
    await advance(goals.engine, late)
    assert await goals.statuses("root", last, grandchild) == ["waiting", "ready", "ready"]
    await advance(goals.engine, last)
    root = await goals.engine.get("root")
    assert (root.status, root.activation.source) == ("ready", "children")


async def test_resume_reaches_below_a_child_that_was_resumed_alone(store):
    goals = await family(store)
    child = await goals.spawn()
    grandchild = await goals.spawn(child)
    await goals.engine.pause("root"), await goals.engine.resume(child), await goals.engine.pause(grandchild)
    await goals.engine.resume("root")
    assert await goals.statuses(grandchild) == ["ready"]


async def test_a_cancel_from_another_process_ends_the_working_tree(store_url):
    with Store(store_url) as store:
        goals = await family(store, reservation=20)
        finished, child = await goals.spawn(), await goals.spawn()
        grandchild = await goals.spawn(child)
        await advance(goals.engine, finished, decide=Decision("complete", output="kept"))
        await advance(goals.engine, "root", work=FOR_CHILDREN)
        working = [await Held().start(goals.engine, id) for id in (child, grandchild)]
        await goals.ledger.hold(grandchild, 5)
        with neighbours(store_url, "print((await Engine(url).cancel('root')).status)") as (process,):
            assert await asyncio.to_thread(output_of, process) == "cancelled"
        assert [(await held.task).status for held in working] == ["cancelled"] * 2
        assert ((await goals.engine.get(finished)).output, await goals.tokens()) == ("kept", (5, 0, 0))
        with pytest.raises(StateError):
            await goals.ledger.hold(child, 1)


@pytest.mark.parametrize("turns", range(0, 16, 2))
async def test_no_child_outlives_a_cancel_that_races_it(store, turns):
    goals = await family(store, reservation=20)
    child = await goals.spawn()
    await advance(goals.engine, "root", work=FOR_CHILDREN)
    racing = asyncio.gather(advance(goals.engine, child), goals.spawn(child), return_exceptions=True)
    for _ in range(turns):
        await asyncio.sleep(0)
    *cancels, _ = await asyncio.gather(
        goals.engine.cancel("root"), goals.engine.cancel("root"), goals.spawn(), return_exceptions=True
    )
    await racing
    assert cancels[0] == cancels[1] == await goals.engine.get("root")
    for goal in await goals.engine.list():
        ends = [entry.to_status.terminal for entry in await goals.engine.history(goal.id)]
        assert (sum(ends), ends[-1]) == (1, True)
    assert await goals.tokens() == (0, 0, 0)


async def test_two_processes_share_one_cap(store_url):
    body = """
    spawner = Spawner(url, concurrency=5, reservation=10)
    spawner.set_enqueue(str)
    spawns = [spawner.spawn("root", SubGoal("part"), key=f"{os.getpid()} {n}") for n in range(5)]
    print(sum(isinstance(each, SpawnRefusedError) for each in await asyncio.gather(*spawns, return_exceptions=True)))
    """
    with Store(store_url) as store:
        goals = await family(store)
        with neighbours(store_url, body, 2) as processes:
            assert sum(int(output_of(process)) for process in processes) == 5
        assert await goals.tokens() == (0, 0, 50)


async def test_a_child_is_deleted_with_its_root_and_the_pool_keeps_only_the_spend(store):
    goals = await family(store, reservation=30)
    child = await goals.spawn()
    held = await Held(WorkResult(usage=Usage(4))).start(goals.engine, child, decide=Decision("continue"))
    with pytest.raises(StateError, match="cancel it first"):
        await goals.engine.delete("root")
    await held.finish()
    with pytest.raises(InvalidValueError, match="deleted with it"):
        await goals.engine.delete(child)
    await goals.engine.delete("root")
    assert (await goals.engine.list(), await goals.tokens()) == ([], (4, 0, 0))
