"""The budget is a ceiling, and most of it is usable."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from goalagent import (
    Agent,
    AssistantMessage,
    InvalidValueError,
    ModelEvaluator,
    NamedAgent,
    Price,
    Reply,
    Request,
    ScriptedModel,
    Spawner,
    Stop,
    ToolCall,
    Usage,
    UserMessage,
    ask,
    tool,
)
from tests.support import Team, accept, assert_at_rest, delegate, echo, results, turns, verdict, walk


def busy(count, size=40):
    return lambda r: ToolCall("echo", {"text": f"{turns(r)} ".ljust(size, "x")}) if turns(r) < count else "done"


def test_a_top_up_in_a_new_process_goes_on_with_the_same_goal(tmp_path):
    model = Team({}, busy(12))
    run = Agent(model, tools=[echo], evaluator=accept, store=tmp_path / "s.db").pursue("work", max_tokens=5000)
    assert (run.status, run.limit) == ("limited", "max_tokens") and 0 < run.usage.tokens <= 5000
    assert "next call needs" in run.reason and "raise it" in run.reason

    later, calls = Agent(model, tools=[echo], evaluator=accept, store=tmp_path / "s.db"), len(model.requests)
    again = later.resume(run.id)
    assert (again.status, again.reason, len(model.requests)) == ("limited", run.reason, calls)

    done = later.resume(run.id, max_tokens=25_000)
    assert (done.status, done.limits.max_tokens, len(model.requests)) == ("completed", 25_000, 13)
    assert done.usage.tokens == sum(each.tokens for each in model.billed)
    assert any("5000 to 25000" in entry.reason for entry in later.goals.history(run.id))


def test_the_limit_that_a_stop_names_buys_the_next_call():
    model = Team({}, busy(100))
    agent = Agent(model, tools=[echo], evaluator=accept)
    run = agent.pursue("work", max_tokens=100)
    for _ in range(5):
        calls = len(model.requests)
        run = agent.resume(run.id, max_tokens=int(run.reason.split("raise it to ")[1].split()[0].replace(",", "")))
        assert len(model.requests) > calls


def test_the_default_limits_are_finite():
    limits = Agent(Team({}), evaluator=accept).pursue("anything").limits

    assert (limits.max_tokens, limits.max_cost, limits.max_attempts) == (10_000_000, 10, 25)


@settings(max_examples=25)
@given(
    children=st.integers(0, 12),
    ceiling=st.integers(150_000, 400_000),
    reservation=st.sampled_from([None, 3000, 10_000]),
    in_dollars=st.booleans(),
)
def test_a_tree_never_passes_its_ceiling_and_uses_nine_tenths_of_it(children, ceiling, reservation, in_dollars):
    async def work(request):
        await asyncio.sleep(0)
        return ToolCall("echo", {"text": f"step {turns(request)}"})

    scripts = {"root": [[delegate(f"part {n}") for n in range(children)]]} if children else {}
    model = Team(scripts, work, price=Price(2, 2))
    agent = Agent(model, tools=[echo], store=":memory:", spawner=Spawner(reservation=reservation))

    run = agent.pursue("root", **({"max_cost": ceiling * 2e-6} if in_dollars else {"max_tokens": ceiling}))

    assert (run.status, run.limit) == ("limited", "max_cost" if in_dollars else "max_tokens")
    assert len(model.billed) >= 50
    assert 0.9 * ceiling <= sum(each.tokens for each in model.billed) == run.usage.tokens <= ceiling
    assert_at_rest(run)


def test_twenty_children_that_spend_their_whole_caps_stay_under_the_ceiling(store):
    async def greedy(request):
        await asyncio.sleep(0.001)
        call = ToolCall("echo", {"text": str(turns(request))})
        return Reply(AssistantMessage("", (call,)), Stop.TOOL_CALLS, Usage(10, request.max_tokens))

    model = Team({"root": [[delegate(f"part {n}") for n in range(20)]]}, greedy)
    agent = Agent(model, tools=[echo], evaluator=accept, store=store, spawner=Spawner(concurrency=None))

    run = agent.pursue("root", max_tokens=200_000)

    assert run.status == "limited" and 150_000 < run.usage.tokens <= 200_000


def test_one_top_up_resumes_every_goal_where_it_stood(store):
    model = Team({"root": [[delegate("a"), delegate("b")], "done"], "a": [delegate("a1"), "done"]}, busy(8))
    judge = ScriptedModel(lambda request: verdict("7 ".ljust(40, "x")))
    agent = Agent(model, tools=[echo], evaluator=judge, store=store)

    run = agent.pursue("root", max_tokens=12_000)
    assert run.status == "limited" and not any(goal.status.terminal for goal in walk(run))

    run = agent.resume(run.id, max_tokens=500_000)
    assert [goal.status for goal in walk(run)] == ["completed"] * 4
    assert len(model.requests) == 2 + 2 + 9 + 9
    assert run.usage.tokens > sum(each.tokens for each in model.billed)
    assert_at_rest(run)


def test_a_grandchild_stops_on_the_root_s_budget():
    model = Team({"root": [delegate("child")], "child": [delegate("grandchild")]}, busy(10_000))

    run = Agent(model, tools=[echo], evaluator=accept).pursue("root", max_tokens=10_000)

    assert (run.status, len(list(walk(run)))) == ("limited", 3)
    assert run.usage.tokens == sum(each.tokens for each in model.billed) <= 10_000


def test_the_model_cannot_set_the_budget():
    calls = [delegate("greedy", max_tokens=10**9), delegate("small", max_tokens=5000), delegate("free")]
    model = Team({"root": [calls, "done"], "small": busy(10_000)})

    run = Agent(model, tools=[echo], evaluator=accept).pursue("root", max_tokens=100_000)

    greedy, small, free = results(model.seen_by("root")[-1])
    assert greedy.is_error and greedy.content.startswith("budget_exhausted") and "1,000,000,000" in greedy.content
    assert small.is_error and "max_tokens" in small.content and not free.is_error
    assert [child.status for child in run.children] == ["failed", "completed"]
    assert 0 < run.children[0].usage.tokens <= 5000
    assert (run.status, run.limits.max_tokens) == ("completed", 100_000)


def test_a_verdict_that_does_not_fit_is_the_first_thing_that_a_top_up_buys():
    model, judge = Team({}), ScriptedModel([verdict("done", about="answer")])
    agent = Agent(model, evaluator=judge)

    run = agent.pursue("the answer says done", max_tokens=5000)
    assert (run.status, len(model.requests), judge.requests) == ("limited", 1, [])

    run = agent.resume(run.id, max_tokens=50_000)
    assert (run.status, len(model.requests), judge.requests[0].max_tokens) == ("completed", 1, 4096)


def test_a_model_that_is_hidden_in_an_evaluator_or_a_tool_is_metered():
    helper = ScriptedModel(lambda request: Reply(AssistantMessage("hi"), Stop.END, Usage(700, 0)))
    judge = ScriptedModel(
        [Reply(AssistantMessage('{"criteria":[],"reason":"no","outcome":"blocked"}'), usage=Usage(90, 0))]
    )

    @tool
    async def consult() -> str:
        return (await ask(helper, Request([UserMessage("?")]))).message.text

    async def wrapped(evaluation):
        return await ModelEvaluator(judge).evaluate(evaluation)

    model = Team({}, [[ToolCall("consult"), ToolCall("consult")], "done"])
    run = Agent(model, tools=[consult], evaluator=wrapped).pursue("anything")

    assert run.usage.tokens == sum(each.tokens for each in model.billed) + 1400 + 90
    assert_at_rest(run)


def test_a_dollar_limit_needs_a_price():
    model = Team({})
    with pytest.raises(InvalidValueError, match=r"scripted.*--price"):
        Agent(model, evaluator=accept).pursue("anything", max_cost=1)
    assert not model.requests

    run = Agent(model, evaluator=accept, prices={"scripted": Price(1e3, 1e3)}).pursue("anything", max_cost=100)
    assert run.usage.cost == pytest.approx(run.usage.tokens / 1000)


@pytest.mark.parametrize("name", ["max_tokens", "max_cost", "max_attempts", "max_turns", "max_time"])
@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "5", True])
def test_a_limit_is_a_positive_number(name, value):
    with pytest.raises(InvalidValueError, match=name):
        Agent(Team({}), evaluator=accept, store=":memory:").pursue("anything", **{name: value})


def test_a_capped_child_that_has_finished_gets_its_verdict():
    reads = [ToolCall("echo", {"text": f"{n} word " * 800}) for n in range(2)]
    model = Team({"root": [delegate("read both", max_tokens=25_000), "done"]}, [*reads, "done"])
    judge = ScriptedModel(lambda request: verdict("1 word 1 word"))

    run = Agent(model, tools=[echo], evaluator=judge).pursue("root")

    assert [goal.status for goal in walk(run)] == ["completed"] * 2 and run.children[0].usage.tokens <= 25_000


@pytest.mark.parametrize("reservation", [3000, 9000])
def test_with_reservations_too_the_limit_that_a_stop_names_buys_a_call(reservation):
    model = Team({"root": [[delegate(f"part {n}") for n in range(4)]]}, busy(1000, size=2000))
    agent = Agent(model, tools=[echo], evaluator=accept, spawner=Spawner(reservation=reservation))
    run = agent.pursue("root", max_tokens=40_000)
    for _ in range(8):
        calls = len(model.requests)
        run = agent.resume(run.id, max_tokens=int(run.reason.split("raise it to ")[1].split()[0].replace(",", "")))
        assert len(model.requests) > calls


def test_a_repeated_request_with_a_higher_limit_goes_on_and_a_ceiling_can_be_added():
    agent = Agent(Team({}, busy(12), price=Price(1, 1)), tools=[echo], evaluator=accept)
    first = agent.pursue("work", id="g", max_tokens=3000)

    assert agent.pursue("work", id="g") == agent.pursue("work", id="g", max_tokens=3000) == first
    assert agent.resume("g", max_cost=5).limits.max_cost == 5
    assert agent.pursue("work", id="g", max_tokens=100_000).status == "completed"


def test_a_child_that_the_pool_stopped_in_its_last_turn_does_not_strand_the_tree():
    async def consult() -> str:
        return (await ask(ScriptedModel(["advice"]), Request((UserMessage("?"),), max_tokens=200_000))).message.text

    model = Team({"root": [delegate("part", agent="brief"), "done"]}, [ToolCall("consult")])
    agent = Agent(model, tools=[consult], evaluator=accept, agents={"brief": NamedAgent(max_turns=1)})
    run = agent.pursue("root", max_tokens=100_000)
    assert run.limit == "max_tokens"

    run = agent.resume(run, max_tokens=1_000_000)

    assert [goal.status for goal in walk(run)] == ["completed", "failed"] and "max_turns" in run.children[0].reason
