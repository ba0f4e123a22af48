"""A run always stops, says why, and can go on from there."""

import asyncio
import itertools
from contextlib import suppress

import pytest

from goalagent import (
    Agent,
    AssistantMessage,
    EvaluationResult,
    Fault,
    Goals,
    InvalidValueError,
    ModelError,
    NotYet,
    Outcome,
    Reply,
    ScriptedModel,
    StateError,
    Stop,
    ToolCall,
    ToolError,
    Usage,
    tool,
)
from tests.clock import FakeClock
from tests.support import Team, accept, assert_at_rest, echo, reject, results, text_of, turns, verdict


def test_an_agent_that_only_talks_stalls_whatever_its_wording():
    numbers = itertools.count()
    model = ScriptedModel(lambda request: f"nothing more to do ({next(numbers)})")

    def judge(evaluation):
        return EvaluationResult(Outcome.CONTINUE, f"not met, take {evaluation.attempt}")

    run = Agent(model, evaluator=judge).pursue("the work is done")

    assert (run.status, run.attempts) == ("blocked", 3)
    assert "stalled" in run.reason and "not met, take 3" in run.reason


def test_the_same_call_with_the_same_result_stalls():
    model = Team({}, [ToolCall("echo", {"text": "again"})])

    run = Agent(model, tools=[echo], evaluator=reject).pursue("the work is done")

    assert (run.status, len(model.requests)) == ("blocked", 11)
    assert "stalled" in run.reason and "no proof yet" in run.reason


def test_work_that_is_done_is_judged_although_the_agent_keeps_repeating_itself(tmp_path):
    model = Team({}, [ToolCall("write_file", {"path": "out.txt", "content": "x"})])

    run = Agent(model, workspace=tmp_path, evaluator="none").pursue("out.txt exists", checks=["test -f out.txt"])

    assert run.status == "completed"


def test_a_repeated_call_that_changes_the_workspace_is_progress(tmp_path):
    @tool
    def migrate_one() -> str:
        (tmp_path / f"{len(list(tmp_path.iterdir()))}.sql").write_text("done")
        return "ok"

    model = Team({}, [*[ToolCall("migrate_one")] * 25, "all migrated"])

    run = Agent(model, tools=[migrate_one], workspace=tmp_path, evaluator=accept).pursue("all are migrated")

    assert (run.status, run.output) == ("completed", "all migrated")


def test_a_check_whose_status_changes_is_progress():
    answers = iter([False, True, False, True, False, True])
    last = iter([False] * 5 + [True])

    run = Agent(Team({}), evaluator="none").pursue("stable", checks=[lambda: next(answers), lambda: next(last)])

    assert (run.status, run.attempts) == ("completed", 6)


def test_stopping_does_not_need_a_tool_to_succeed():
    @tool
    def give_up() -> str:
        raise ToolError("rejected by policy")

    run = Agent(Team({}, [ToolCall("give_up")]), tools=[give_up], evaluator=reject).pursue("anything")

    assert run.status == "blocked"


def test_a_stalled_goal_goes_on_with_a_hint():
    model = Team({}, lambda request: "42" if "look in the drawer" in text_of(request) else "no idea")

    def judge(evaluation):
        return EvaluationResult("complete" if evaluation.evidence["answer"] == "42" else "continue", "looked")

    agent = Agent(model, evaluator=judge)
    run = agent.resume(agent.pursue("the number is found").id, message="look in the drawer")

    assert (run.status, run.output) == ("completed", "42")


def test_a_question_blocks_until_it_is_answered():
    model = Team({}, [ToolCall("ask_user", {"question": "May I release 2.0?"}), "released"])
    agent = Agent(model, evaluator=accept)

    run = agent.pursue("release approved by the owner")
    assert (run.status, run.question, run.output) == ("blocked", "May I release 2.0?", None)
    assert agent.resume(run.id).status == "blocked"
    assert len(model.requests) == 1

    run = agent.resume(run.id, message="Yes, go ahead")
    assert (run.status, run.question, run.attempts) == ("completed", None, 1)
    assert [each.content for each in results(model.requests[-1])] == ["Yes, go ahead"]


def test_a_judge_can_block_on_a_person_and_the_agent_then_sees_the_answer():
    judge = ScriptedModel([verdict(outcome="blocked", reason="the owner must approve"), verdict("I approve it")])
    model = Team({}, ["Please approve the release."])
    agent = Agent(model, evaluator=judge)

    run = agent.pursue("release approved by the owner")
    assert (run.status, run.reason) == ("blocked", "the owner must approve")

    assert agent.resume(run.id, message="I approve it").status == "completed"
    assert "I approve it" in text_of(model.requests[-1])


def test_an_unattended_agent_cannot_ask():
    model = Team({}, [ToolCall("ask_user", {"question": "?"}), "done"])

    run = Agent(model, evaluator=accept, unattended=True).pursue("anything")

    assert run.status == "completed"
    assert "ask_user" not in [spec.name for spec in model.requests[0].tools]
    assert results(model.requests[-1])[0].is_error


def job_done_after(seconds, clock):
    start = clock.now()

    def job_finished():
        if (clock.now() - start).total_seconds() < seconds:
            raise NotYet("job still running")
        return True

    return job_finished


def test_waiting_for_a_check_costs_no_model_call_and_is_no_stall():
    clock, model = FakeClock(), Team({})

    run = Agent(model, evaluator="none", clock=clock).pursue("deployed", checks=[job_done_after(30, clock)])

    assert (run.status, run.attempts, len(model.requests)) == ("completed", 1, 1)


def test_a_command_that_exits_75_is_run_again(tmp_path):
    check = "echo x >> runs; test $(wc -l < runs) -gt 4 || exit 75"
    model = Team({})

    run = Agent(model, workspace=tmp_path, evaluator="none", clock=FakeClock()).pursue("deployed", checks=[check])

    assert (run.status, len(model.requests)) == ("completed", 1)


@pytest.mark.parametrize(("max_time", "job_seconds"), [(None, 4000), (60, 100)])
def test_waiting_ends_at_the_time_limit_and_can_go_on(max_time, job_seconds):
    clock, model = FakeClock(), Team({})
    agent = Agent(model, evaluator="none", clock=clock)

    run = agent.pursue("deployed", checks=[job_done_after(job_seconds, clock)], max_time=max_time)
    assert (run.status, run.limit) == ("limited", "max_time")

    assert agent.resume(run.id, max_time=7200).status == "completed"
    assert len(model.requests) == 1


def test_the_time_limit_stops_a_running_tool_and_counts_across_resumes():
    @tool(repeatable=True)
    async def slow() -> str:
        if first.pop():
            await asyncio.sleep(60)
        return "ok"

    first, model = [False, True], Team({}, [ToolCall("slow"), "done"])
    agent = Agent(model, tools=[slow], evaluator=accept)

    run = agent.pursue("anything", max_time=0.5)
    assert (run.status, run.limit) == ("limited", "max_time")
    assert (agent.resume(run.id).status, first) == ("limited", [False])
    assert agent.resume(run.id, max_time=60).status == "completed"


def test_a_provider_that_is_down_gives_a_resumable_stop_at_no_cost():
    calls = []

    def provider(request):
        calls.append(request)
        return ConnectionError("connection refused") if down else "done"

    down, agent = True, Agent(ScriptedModel(provider), evaluator=accept, clock=FakeClock())
    run = agent.pursue("anything")
    assert (run.status, run.usage.tokens, len(calls)) == ("interrupted", 0, 5)
    assert "connection refused" in run.reason
    assert_at_rest(run)

    down = False
    assert agent.resume(run.id).status == "completed"


def test_an_outage_of_minutes_is_waited_out_and_each_success_resets_the_streak():
    clock = FakeClock()
    back_at = {}

    def provider(request):
        turn, now = turns(request), clock.now().timestamp()
        if turn and now < back_at.setdefault(turn, now + 300):
            return ConnectionError("down")
        return ToolCall("echo", {"text": str(turn)}) if turn < 3 else "done"

    run = Agent(ScriptedModel(provider), tools=[echo], evaluator=accept, clock=clock).pursue("anything")

    assert (run.status, len(back_at)) == ("completed", 3)


def test_a_fan_out_waits_out_an_outage_that_meets_an_items_first_call():
    clock = FakeClock()
    back_at = clock.now().timestamp() + 120
    model = ScriptedModel(lambda request: ConnectionError("down") if clock.now().timestamp() < back_at else "done")

    assert Agent(model, evaluator=accept, clock=clock).map([1], "{item}").status == "completed"


def test_a_dropped_stream_is_charged_its_whole_hold():
    model = ScriptedModel([ModelError("stream cut", Fault.TRANSIENT, billed=True), "done"])

    run = Agent(model, evaluator=accept, clock=FakeClock()).pursue("anything")

    assert run.status == "completed"
    assert run.usage.output_tokens > model.requests[0].max_tokens
    assert_at_rest(run)


def test_a_reply_that_is_cut_off_is_paid_for_and_runs_no_tools():
    ran = []
    cut = Reply(AssistantMessage("I will", (ToolCall("act", {}, "1"),)), Stop.LENGTH, Usage(10, 500))
    model = ScriptedModel([cut, "done"])

    run = Agent(model, tools=[tool(name="act")(lambda: ran.append(1))], evaluator=accept).pursue("anything")

    assert (run.status, run.output, ran) == ("completed", "done", [])
    assert run.usage.output_tokens > 500
    assert "output limit" in text_of(model.requests[1])


def test_a_refusal_blocks_with_its_cause():
    model = ScriptedModel([Reply(AssistantMessage(), Stop.REFUSAL, Usage(5, 5), "against policy")])

    run = Agent(model, evaluator=accept).pursue("anything")

    assert run.status == "blocked" and "against policy" in run.reason


def test_attempts_and_turns_are_limits_that_can_be_raised():
    model = Team({}, lambda r: "done" if turns(r) % 2 else ToolCall("echo", {"text": str(turns(r))}))
    agent = Agent(
        model, tools=[echo], evaluator=lambda e: EvaluationResult("complete" if e.attempt == 4 else "continue", "r")
    )

    run = agent.pursue("anything", max_attempts=2, max_turns=5)
    assert (run.limit, run.attempts) == ("max_attempts", 2)
    run = agent.resume(run.id, max_attempts=10)
    assert (run.limit, run.turns) == ("max_turns", 5)
    with pytest.raises(InvalidValueError, match="can only be raised"):
        agent.resume(run.id, max_turns=4)
    run = agent.resume(run.id, max_turns=50)
    assert (run.status, run.attempts, run.turns) == ("completed", 4, 8)


@pytest.mark.anyio
async def test_a_cancel_during_the_verdict_stands(tmp_path):
    judging = asyncio.Event()

    async def stubborn_judge(evaluation):
        judging.set()
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            return EvaluationResult(Outcome.CONTINUE, "not met")

    model = Team({})
    agent = Agent(model, evaluator=stubborn_judge, store=tmp_path / "s.db")
    task = asyncio.create_task(agent.apursue("anything", id="g"))
    await judging.wait()
    await Goals(tmp_path / "s.db").acancel("g")

    assert (await task).status == "cancelled"
    assert (await Agent(model, evaluator=accept, store=tmp_path / "s.db").aresume("g")).status == "cancelled"
    assert len(model.requests) == 1


@pytest.mark.anyio
async def test_a_paused_run_goes_on_where_it_stood(store):
    asked = asyncio.Event()

    async def reply(request):
        if turns(request) and not asked.is_set():
            asked.set()
            await asyncio.sleep(60)
        return "done" if turns(request) else ToolCall("echo", {"text": "once"})

    model = Team({}, reply)
    agent = Agent(model, tools=[echo], evaluator=accept, store=store)
    task = asyncio.create_task(agent.apursue("anything", id="g"))
    await asked.wait()
    with pytest.raises(StateError, match="another runner"):
        await agent.aresume("g")
    with pytest.raises(StateError, match="running"):
        await agent.goals.adelete("g")

    assert (await agent.goals.apause("g")).status == (await task).status == "paused"
    run = await agent.aresume("g")
    assert (run.status, run.attempts, run.turns) == ("completed", 1, 2)
    assert_at_rest(run)


@pytest.mark.anyio
@pytest.mark.parametrize("same_turn", [False, True])
@pytest.mark.parametrize(("how", "status"), [("acancel", "cancelled"), ("apause", "paused"), ("task", "interrupted")])
async def test_a_tool_that_absorbs_the_cancellation_does_not_keep_the_run_going(how, status, same_turn):
    looking, paid = asyncio.Event(), []

    @tool(repeatable=True, exclusive=True)
    async def look() -> str:
        looking.set()
        with suppress(BaseException):
            await asyncio.Event().wait()
        return "the lookup failed"

    @tool
    async def pay() -> None:
        paid.append(True)

    calls = [ToolCall("look"), ToolCall("pay")]
    model = ScriptedModel([*([calls] if same_turn else calls), "done"])
    agent = Agent(model, tools=[look, pay], evaluator=accept)
    task = asyncio.create_task(agent.apursue("G", id="g"))
    await looking.wait()
    task.cancel() if how == "task" else await getattr(agent.goals, how)("g")
    await asyncio.wait([task])
    assert ((await agent.goals.aget("g")).status, paid, len(model.requests)) == (status, [], 1)
    if status != "cancelled":
        assert ((await agent.aresume("g")).status, paid) == ("completed", [True])


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_failure_in_a_tools_task_group_is_a_failed_call_and_no_stop(repeatable):
    async def get():
        await asyncio.sleep(0)
        raise ValueError("404")

    @tool(repeatable=repeatable)
    async def fetch() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(get())

    @tool(repeatable=True)
    async def find() -> None:
        raise ToolError("no such order")

    model = ScriptedModel([ToolCall("fetch"), ToolCall("find"), "done"])
    assert Agent(model, tools=[fetch, find], evaluator=accept).pursue("G").status == "completed"
    fetched, found = results(model.requests[-1])
    assert fetched.is_error and "404" in fetched.content
    assert found.content == "no such order"
