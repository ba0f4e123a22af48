"""The lifecycle's table, written out here a second time so that the engine's own can be wrong."""

import asyncio
from datetime import timedelta

import pytest

from goalagent import (
    Block,
    ConflictError,
    Decision,
    Engine,
    LeaseLostError,
    LimitReachedError,
    Limits,
    Park,
    Signal,
    StateError,
    Status,
    Usage,
    Wait,
    WorkResult,
)
from tests.continuation.running import Held, advance, answering, bring_to, create

pytestmark = pytest.mark.anyio

RESTING = ["ready", "waiting", "blocked", "interrupted", "limited"]
OPEN = [*RESTING, "running", "pause_requested", "paused", "cancel_requested"]
UNMOVED = {status: status for status in OPEN}
CALLS = {
    "advance": (advance, {"ready": "completed"}),
    "pause": (
        lambda engine: engine.pause("goal"),
        dict.fromkeys([*RESTING, "paused"], "paused")
        | dict.fromkeys(["running", "pause_requested"], "pause_requested"),
    ),
    "resume": (lambda engine: engine.resume("goal"), {"paused": "ready"}),
    "cancel": (
        lambda engine: engine.cancel("goal"),
        dict.fromkeys([*RESTING, "paused", "cancelled"], "cancelled")
        | dict.fromkeys(["running", "pause_requested", "cancel_requested"], "cancel_requested"),
    ),
    "fail": (lambda engine: engine.fail("goal", "no use"), dict.fromkeys(OPEN, "failed")),
    "top_up": (lambda engine: engine.top_up("goal", max_attempts=9), UNMOVED | {"limited": "ready"}),
    "signal": (lambda engine: engine.signal("goal", Signal("1", "go")), UNMOVED | {"waiting": "ready"}),
    "resume_due": (lambda engine: engine.resume_due("goal"), {"waiting": "ready"}),
    "resolve_block": (lambda engine: engine.resolve_block("goal", "yes"), {"blocked": "ready"}),
    "retry_work": (lambda engine: engine.retry_work("goal"), {"interrupted": "ready"}),
    "retry_decision": (lambda engine: engine.retry_decision("goal"), {}),
}


@pytest.mark.parametrize("status", Status)
@pytest.mark.parametrize("name", CALLS)
async def test_every_call_in_every_status(clock, name, status):
    engine, (call, moves) = Engine(":memory:", clock=clock), CALLS[name]
    held = await bring_to(engine, status)
    before = await engine.get("goal")
    if status in moves:
        after = await call(engine)
        assert after.status == moves[status]
        assert after == await engine.get("goal")
        if after.status == status and name != "top_up":
            assert after == before
    else:
        with pytest.raises(StateError) as refusal:
            await call(engine)
        assert (refusal.value.operation, refusal.value.status, refusal.value.phase) == (name, status, before.phase)
        assert await engine.get("goal") == before
    if held:
        await asyncio.gather(held.finish(), return_exceptions=True)


async def test_each_transition_adds_a_revision_and_a_history_entry(engine, clock):
    await create(engine)
    assert (await advance(engine)).revision == 5
    history = await engine.history("goal")
    assert [(e.revision, e.from_status, e.to_status, e.phase, e.attempt, e.reason) for e in history] == [
        (1, None, "ready", "work", 0, ""),
        (2, "ready", "running", "work", 1, ""),
        (3, "running", "ready", "decision", 1, ""),
        (4, "ready", "running", "decision", 1, ""),
        (5, "running", "completed", "decision", 1, "proven"),
    ]
    assert all(entry.cause and entry.at == clock.now() for entry in history)


DECISIONS = {
    "ready": Decision("continue", "why"),
    "waiting": Decision("wait", "why", wait=Wait(signal_key="go")),
    "blocked": Decision("block", "why", block=Block("question", {"ask": "which?"})),
    "completed": Decision("complete", "why", output=[1]),
    "failed": Decision("fail", "why"),
    "cancelled": Decision("cancel", "why"),
}


@pytest.mark.parametrize("status", DECISIONS)
@pytest.mark.parametrize("paused", [False, True])
async def test_a_finished_decision_is_applied_even_under_a_pause(engine, status, paused):
    await create(engine)
    decision = DECISIONS[status]
    held = await Held(decision, stubborn=True).start(engine, phase="decide")
    if paused:
        await engine.pause("goal")
    run = await held.finish()
    if paused and not Status(status).terminal:
        assert run.status == "paused"
        run = await engine.resume("goal")
    assert (run.status, run.reason, run.output) == (status, "why", decision.output)
    assert (run.wait, run.block) == (decision.wait, decision.block)
    assert (run.current_attempt, run.last_attempt.work.value) == (None, "done")


@pytest.mark.parametrize("status", ["waiting", "blocked", "limited"])
async def test_a_parked_worker_goes_on_as_the_same_attempt_with_no_decision(engine, status):
    await bring_to(engine, status)
    parked = await engine.get("goal")
    assert {entry.phase for entry in await engine.history("goal")} == {"work"}
    await CALLS[{"waiting": "signal", "blocked": "resolve_block", "limited": "top_up"}[status]][0](engine)
    run = await advance(engine)
    assert (run.accounting.attempts, run.last_attempt.id) == (1, parked.current_attempt.id)


@pytest.mark.parametrize("status", RESTING)
async def test_resume_returns_what_pause_saved(engine, status):
    await bring_to(engine, status)
    before = await engine.get("goal")
    await engine.pause("goal")
    after = await engine.resume("goal")
    assert after.status == ("ready" if status == "limited" else status)
    assert (after.phase, after.wait, after.block) == (before.phase, before.wait, before.block)


class Ambiguous:
    def __bool__(self):
        raise ValueError("an array has no truth value")


@pytest.mark.parametrize(
    "answer",
    [
        RuntimeError("broken"),
        None,
        Ambiguous(),
        WorkResult({1, 2}),
        WorkResult(float("nan")),
        WorkResult("x" * 4 * 1024 * 1024),
        WorkResult(turns=-1),
        WorkResult(turns=None),
        WorkResult(usage=Usage(-1)),
        WorkResult(usage=Usage(1, cost="free")),
        WorkResult(progress="some"),
        Park("later", wait="tomorrow"),
        Park("both", Wait(signal_key="go"), Block("question")),
    ],
)
async def test_a_worker_that_raises_or_answers_nonsense_is_interrupted(answer):
    engine = Engine(":memory:")
    await create(engine)
    run = await advance(engine, work=answer)
    assert (run.status, run.phase, run.accounting.usage) == ("interrupted", "work", Usage())
    assert run.current_attempt.error == run.reason != ""


@pytest.mark.parametrize(
    "answer",
    [
        RuntimeError("broken"),
        "complete",
        Decision("finish"),
        Decision("wait"),
        Decision("block"),
        Decision("continue", wait=Wait(signal_key="go")),
        Decision("complete", block=Block("question")),
        Decision("complete", "é" * 2049),
        Decision("complete", state="new", output=object()),
    ],
)
async def test_a_decision_that_fails_is_retried_without_repeating_the_work(engine, answer):
    await create(engine, controller_state="old")
    work = answering(WorkResult("done"))
    run = await advance(engine, work=work, decide=answer)
    assert (run.status, run.phase, run.controller_state) == ("interrupted", "decision", "old")
    with pytest.raises(StateError, match="decision phase"):
        await engine.retry_work("goal")
    await engine.retry_decision("goal")
    run = await advance(engine, work=work)
    assert (run.status, len(work.requests), run.last_attempt.error) == ("completed", 1, None)


async def test_a_verdict_that_does_not_fit_is_the_first_thing_a_top_up_buys(engine):
    await create(engine, limits=Limits(max_attempts=1))
    work = answering(WorkResult())
    run = await advance(engine, work=work, decide=LimitReachedError("no room"))
    assert (run.status, run.phase, run.reason) == ("limited", "decision", "no room")
    await engine.top_up("goal")
    assert ((await advance(engine, work=work)).status, len(work.requests)) == ("completed", 1)


async def test_a_wait_is_limited_once_the_deadline_passes(engine, clock):
    await create(engine, limits=Limits(deadline=clock.now() + timedelta(hours=1)))
    await advance(engine, decide=DECISIONS["waiting"])
    assert await engine.due() == []
    clock.advance(3600)
    assert await engine.due() == ["goal"]
    run = await engine.resume_due("goal")
    assert (run.status, run.reason.split()[0]) == ("limited", "deadline")


@pytest.mark.parametrize("phase", ["work", "decide"])
@pytest.mark.parametrize(("call", "status"), [("pause", "paused"), ("cancel", "cancelled")])
async def test_pause_and_cancel_stop_the_handler_at_once(engine, phase, call, status):
    await create(engine)
    held = await Held().start(engine, phase=phase)
    assert (await getattr(engine, call)("goal")).status == f"{call}_requested"
    run = await held.task
    assert (run.status, run.phase) == (status, "work" if phase == "work" else "decision")
    if call == "pause":
        assert (await engine.resume("goal")).status == "ready"
        assert (await advance(engine)).accounting.attempts == 1


async def test_work_that_finishes_under_a_pause_is_kept_and_judged_later(engine):
    await create(engine)
    held = await Held(WorkResult("kept"), stubborn=True).start(engine)
    await engine.pause("goal")
    assert (await held.finish()).status == "paused"
    await engine.resume("goal")
    assert (await advance(engine)).last_attempt.work.value == "kept"


@pytest.mark.parametrize("calls", [["cancel"], ["pause", "cancel"]])
async def test_cancel_wins_over_a_verdict_whose_spend_is_still_charged(engine, calls):
    await create(engine)
    held = await Held(Decision("complete", output=1, usage=Usage(7)), stubborn=True).start(engine, phase="decide")
    for call in calls:
        await getattr(engine, call)("goal")
    run = await held.finish()
    assert (run.status, run.output, run.accounting.usage) == ("cancelled", None, Usage(7))


async def test_fail_revokes_the_lease(engine):
    held = await bring_to(engine, "running")
    await engine.fail("goal", "no use")
    await held.asked_to_stop.wait()
    with pytest.raises(LeaseLostError):
        await held.finish()
    run = await engine.get("goal")
    assert (run.status, run.reason) == ("failed", "no use")


@pytest.mark.parametrize("name", ["pause", "resume", "cancel", "top_up", "resolve_block", "retry_work", "resume_due"])
async def test_a_stale_revision_is_a_conflict(engine, name):
    await create(engine)
    await engine.pause("goal", 1)
    with pytest.raises(ConflictError) as conflict:
        await getattr(engine, name)("goal", revision=1)
    assert (conflict.value.expected, conflict.value.actual) == (1, 2)
