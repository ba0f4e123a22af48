import asyncio
import threading
from datetime import UTC, datetime, timedelta, timezone

import pytest

from goalagent import (
    AlreadyExistsError,
    Block,
    ConflictError,
    Decision,
    Engine,
    EvaluationError,
    HandlerMismatchError,
    HandlerRef,
    Handlers,
    InvalidValueError,
    Limits,
    NotFoundError,
    Signal,
    StateError,
    Target,
    TooLargeError,
    Usage,
    Wait,
    WorkResult,
)
from tests.continuation.running import CONTROLLER, WORKER, Held, advance, answering, bring_to, create, handlers

pytestmark = pytest.mark.anyio

CONTINUE, WAIT = Decision("continue", "more"), Decision("wait", wait=Wait(signal_key="go"))


async def test_ids_and_time_come_from_the_host_and_times_are_utc(store):
    noon = datetime(2030, 1, 1, 12, tzinfo=timezone(timedelta(hours=2)))
    engine = Engine(store, clock=lambda: noon, new_id=lambda: "made-up")
    run = await create(engine, None)
    assert (run.id, run.revision, run.status, run.phase) == ("made-up", 1, "ready", "work")
    assert (run.created_at.hour, run.created_at.tzinfo, run.limits) == (10, UTC, Limits(max_attempts=25))
    with pytest.raises(AlreadyExistsError):
        await create(engine, "made-up", input="other")
    assert await engine.list() == [run]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *[({"id": id}, InvalidValueError) for id in ("", "-a", "a b", "a\n", "é", "a" * 129, 7)],
        *[({"input": value}, InvalidValueError) for value in (float("inf"), {1}, b"x", "\ud800")],
        ({"controller_state": "x" * 4 * 1024 * 1024}, TooLargeError),
        ({"limits": {"max_attempts": 3}}, InvalidValueError),
        ({"grant": {"read"}}, InvalidValueError),
        ({"pool": object()}, InvalidValueError),
        ({"pool": "missing"}, NotFoundError),
    ],
)
async def test_a_rejected_create_leaves_nothing(options, error):
    engine = Engine(":memory:")
    with pytest.raises(error):
        await create(engine, **options)
    assert await engine.list() == []


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: HandlerRef(" ", "v1"), InvalidValueError),
        (lambda: HandlerRef("worker", 1), InvalidValueError),
        (lambda: Target("é" * 65, "1"), TooLargeError),
        (lambda: Signal("1", ""), InvalidValueError),
        (lambda: Signal("1", "a\0"), InvalidValueError),
        (lambda: Wait(), InvalidValueError),
        (lambda: Wait(datetime(2030, 1, 1)), InvalidValueError),
        (lambda: Block(" "), InvalidValueError),
        (lambda: Limits(None), InvalidValueError),
        (lambda: Limits(max_tokens=0), InvalidValueError),
        (lambda: Limits(max_cost=float("nan")), InvalidValueError),
        (lambda: Limits(max_active_duration=30), InvalidValueError),
        (lambda: Handlers(print, WORKER, print, CONTROLLER), InvalidValueError),
        (lambda: Handlers(WORKER, None, CONTROLLER, print), InvalidValueError),
        (lambda: Engine(":memory:", lease_seconds=None), InvalidValueError),
    ],
)
def test_values_are_checked_when_they_are_made(make, error):
    with pytest.raises(error):
        make()


async def test_mistaken_calls_fail_clearly_and_change_nothing(engine):
    run = await create(engine)
    for call in (
        lambda: engine.get(run),
        lambda: engine.cancel(run),
        lambda: engine.pause("goal", "1"),
        lambda: engine.advance("goal", None, handlers()),
        lambda: engine.advance("goal", 1, print),
        lambda: engine.drive("goal", None, handlers(), 1),
        lambda: engine.drive("goal", 1, handlers(), 0),
        lambda: engine.signal("goal", "go"),
        lambda: engine.list(status="done"),
        lambda: engine.top_up("goal", attempts=30),
    ):
        with pytest.raises(InvalidValueError):
            await call()
    for call in (engine.get, engine.history, engine.pause, engine.delete):
        for id in ("missing", "\0", "\ud800"):
            with pytest.raises(NotFoundError):
                await call(id)
    assert await engine.get("goal") == run


async def test_payloads_come_back_as_they_were_when_given(engine):
    def payload():
        return {"list": [1, 2.5, None, True, 2**70], "text": "a\0'?%s😀"}

    given, result = payload(), payload()
    run = await create(engine, input=given, controller_state=given)
    given["list"].clear()
    assert run.next_input == payload()

    async def work(request):
        request.input.clear()
        return WorkResult(result)

    async def decide(request):
        for seen in (result, request.work.value, request.controller_state):
            seen.clear()
        return Decision("complete")

    run = await advance(engine, work=work, decide=decide)
    assert run.next_input == run.controller_state == run.last_attempt.work.value == payload()


async def test_other_code_may_not_advance_an_execution(engine):
    run = await create(engine)
    for worker, controller in ((HandlerRef("worker", "v2"), CONTROLLER), (WORKER, WORKER)):
        with pytest.raises(HandlerMismatchError):
            await engine.advance("goal", 1, Handlers(worker, print, controller, print))
    assert await engine.get("goal") == run


async def test_of_two_advances_from_one_revision_one_runs(engine):
    await create(engine)
    work = answering(WorkResult())
    both = await asyncio.gather(*(engine.advance("goal", 1, handlers(work)) for _ in "ab"), return_exceptions=True)
    assert (sum(isinstance(each, ConflictError) for each in both), len(work.requests)) == (1, 1)


async def test_a_handler_is_an_object_or_a_function_and_a_sync_one_runs_in_a_thread(engine):
    class Worker:
        async def run(self, request):
            return WorkResult(threading.get_ident())

    await create(engine)
    code = Handlers(WORKER, Worker(), CONTROLLER, lambda request: Decision("complete", output=threading.get_ident()))
    run = await engine.advance("goal", 1, code)
    assert run.last_attempt.work.value == threading.get_ident() != run.output


async def test_a_continue_hands_on_input_and_state(engine):
    await create(engine, input="first", controller_state="old", limits=Limits(3, max_tokens=100))
    work = answering(WorkResult(usage=Usage(10, 5)))
    decide = answering(Decision("continue", state="new", next_input="second", usage=Usage(1)), CONTINUE)
    await advance(engine, work=work, decide=decide)
    run = await advance(engine, work=work, decide=decide)
    first, second = work.requests
    assert (first.attempt, first.input, first.activation.source) == (1, "first", "initial")
    assert (second.attempt, second.input, second.activation) == (2, "second", None)
    assert (second.remaining.tokens, second.remaining.turns) == (84, None)
    assert [request.controller_state for request in decide.requests] + [run.controller_state] == ["old", "new", "new"]


async def test_a_retry_has_the_same_input_activation_and_latest_checkpoint(engine):
    await create(engine)
    await advance(engine, decide=Decision("block", next_input="input", block=Block("question")))
    await engine.resolve_block("goal", {"answer": 42})

    async def breaks(request):
        revision = (await engine.get("goal")).revision
        await request.save_checkpoint(1)
        await request.save_checkpoint({"step": 2})
        await request.report_usage(Usage(30, cost=0.1), turns=1)
        assert (await engine.get("goal")).revision == revision
        raise RuntimeError("broken")

    cut_off = await advance(engine, work=breaks)
    assert (cut_off.reason, cut_off.accounting.usage) == ("RuntimeError: broken", Usage(30, cost=0.1))
    await engine.retry_work("goal")
    work = answering(WorkResult(turns=3, usage=Usage(50, cost=0.3)), WorkResult())
    run = await advance(engine, work=work, decide=CONTINUE)
    assert (run.accounting.attempts, run.accounting.turns, run.accounting.usage) == (2, 3, Usage(50, cost=0.3))
    await advance(engine, work=work)
    retry, following = work.requests
    assert (retry.attempt_id, retry.input, retry.checkpoint) == (cut_off.current_attempt.id, "input", {"step": 2})
    assert (retry.activation.source, retry.activation.payload) == ("block", {"answer": 42})
    assert following.checkpoint is None


@pytest.mark.parametrize("answer", [EvaluationError("cut off", Usage(9)), Decision("nonsense", usage=Usage(9))])
async def test_a_failed_decision_is_paid_for_each_time(engine, answer):
    await create(engine)
    await advance(engine, decide=answer)
    await engine.retry_decision("goal")
    assert (await advance(engine, decide=answer)).accounting.usage == Usage(18)


@pytest.mark.parametrize("turns", range(12))
async def test_a_caller_cancelled_at_any_moment_leaves_nothing_running(engine, turns):
    await create(engine)
    task = asyncio.create_task(engine.advance("goal", 1, handlers(decide=Held())))
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await engine.get("goal")).status in ("ready", "interrupted")


async def test_a_cancelled_caller_stores_interrupted_first(engine):
    await create(engine)
    held = await Held().start(engine)
    held.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await held.task
    assert (await engine.get("goal")).status == "interrupted"


@pytest.mark.parametrize(
    ("work", "decide", "stop", "advances"),
    [
        (WorkResult(), Decision("fail"), "terminal", 1),
        (WorkResult(), WAIT, "waiting", 1),
        (RuntimeError(), CONTINUE, "interrupted", 1),
        (WorkResult(turns=5), CONTINUE, "limited", 2),
        (WorkResult(), CONTINUE, "quantum", 3),
        (WorkResult(progress="unchanged"), CONTINUE, "no_progress", 1),
        (WorkResult(progress="changed"), Decision("continue", progress="unchanged"), "no_progress", 1),
        (WorkResult(progress="unchanged"), Decision("continue", progress="changed"), "quantum", 3),
    ],
)
async def test_drive_says_why_it_stopped(engine, work, decide, stop, advances):
    await create(engine, limits=Limits(max_turns=10))
    driven = await engine.drive("goal", 1, handlers(work, decide), 3)
    assert (driven.stop, driven.advances, driven.execution) == (stop, advances, await engine.get("goal"))


async def test_drive_asks_its_gate_before_each_advance(engine):
    await create(engine)
    driven = await engine.drive("goal", 1, handlers(decide=CONTINUE), 9, gate=lambda run: run.accounting.attempts < 2)
    assert (driven.stop, driven.advances) == ("gate", 2)
    with pytest.raises(ConflictError):
        await engine.drive("goal", 1, handlers(), 9)


async def test_early_signals_are_kept_once_each_and_used_oldest_first(engine):
    await create(engine)
    for id, key, payload in (("z", "go", 1), ("y", "GO", 0), ("z", "go", 0), ("a", "go", 2)):
        assert (await engine.signal("goal", Signal(id, key, payload))).revision == 1
    woken = [(await advance(engine, decide=WAIT)).activation]
    await engine.signal("goal", Signal("b", "go", 3))
    woken += [(await advance(engine, decide=WAIT)).activation for _ in range(2)]
    assert [(each.source, each.signal_id, each.payload) for each in woken] == [
        ("signal", "z", 1),
        ("signal", "a", 2),
        ("signal", "b", 3),
    ]
    assert (await advance(engine, decide=WAIT)).status == "waiting"
    assert (await engine.signal("goal", Signal("z", "go"))).status == "waiting"


async def test_a_signal_sent_during_a_pause_wakes_on_resume(engine):
    await bring_to(engine, "waiting")
    await engine.pause("goal")
    await engine.signal("goal", Signal("1", "go", "news"))
    run = await engine.resume("goal")
    assert (run.status, run.activation.payload) == ("ready", "news")


@pytest.mark.parametrize("phase", ["work", "decision"])
async def test_a_timer_wakes_at_its_time_and_not_before(engine, clock, phase):
    await create(engine)
    await advance(engine, decide=Decision("wait", wait=Wait(clock.now() + timedelta(seconds=60), phase=phase)))
    clock.advance(59)
    with pytest.raises(StateError, match="has not come"):
        await engine.resume_due("goal")
    clock.advance(1)
    run = await engine.resume_due("goal")
    assert (run.status, run.phase, run.activation.source, await engine.due()) == ("ready", phase, "time", [])


async def test_list_filters_and_puts_the_newest_first(engine, clock):
    for id in "abc":
        await create(engine, id)
        clock.advance(1)
    await engine.pause("b")
    assert [run.id for run in await engine.list(status="ready")] == ["c", "a"]
    assert [run.id for run in await engine.list(limit=2)] == ["c", "b"]


async def test_list_leaves_nothing_out_unless_asked():
    engine = Engine(":memory:")
    await asyncio.gather(*(create(engine, None) for _ in range(1001)))
    assert len(await engine.list()) == 1001
