"""One agent inside a service: approvals, context, conversations, events and retried requests."""

import asyncio
import contextvars
import gc
import threading
from collections import Counter
from datetime import timedelta

import pytest

from goalagent import (
    Agent,
    AlreadyExistsError,
    Block,
    EvaluationResult,
    Finished,
    InvalidValueError,
    ModelError,
    NotYet,
    ScriptedModel,
    Started,
    StateError,
    Store,
    Text,
    ToolCall,
    ToolContext,
    Workspace,
    tool,
)
from tests.support import Team, accept, assert_paired, delegate, echo, goal_of, results, text_of, turns, verdict


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(approval=lambda amount: amount > 50)
    def refund(amount: int, call: ToolContext) -> str:
        paid.append((amount, call.context))
        return f"refunded {amount}"

    return refund


def pay(amount):
    return ToolCall("refund", {"amount": amount})


def test_a_call_waits_for_approval_which_covers_that_call_alone(store, refund, paid):
    model = Team({}, [pay(10), pay(80), pay(80), "done"])

    def new_process():
        return Agent(model, tools=[refund], evaluator=accept, store=store)

    run = new_process().pursue("refunded", context={"user": 7})
    (first,) = run.pending
    assert (run.status, first.name, first.arguments, paid) == ("blocked", "refund", {"amount": 80}, [(10, {"user": 7})])
    assert new_process().resume(run.id, message="hurry").pending == (first,)

    (second,) = new_process().resume(run.id, approve=first).pending
    assert second.id != first.id and len(paid) == 2
    with pytest.raises(InvalidValueError, match="no pending call"):
        new_process().resume(run.id, approve=first)

    run = new_process().resume(run.id, deny=second.id, message="once is enough")
    denial = results(model.requests[-1])[-1]
    assert (run.status, run.pending, len(paid)) == ("completed", (), 2)
    assert denial.is_error and "once is enough" in denial.content


def test_no_call_of_a_turn_starts_until_all_are_answered(refund, paid):
    agent = Agent(Team({}, [[pay(1), pay(60), pay(70)], "done"]), tools=[refund], evaluator=accept)
    run = agent.pursue("refunded")

    run = agent.resume(run.id, approve=run.pending[0])
    assert ([call.arguments for call in run.pending], paid) == ([{"amount": 70}], [])
    with pytest.raises(InvalidValueError, match="both"):
        agent.resume(run.id, approve=True, deny=True)

    agent.resume(run.id, deny=True)
    assert sorted(amount for amount, _ in paid) == [1, 60]


def test_a_child_cannot_get_round_an_approval_and_inherits_the_context(refund, paid):
    scripts = {"root": [delegate("child"), "done"], "child": [delegate("grandchild"), "done"]}
    model = Team(scripts, [pay(99), "done"])
    agent = Agent(model, tools=[refund], evaluator=accept)

    run = agent.pursue("root", context={"user": "secret-7"})
    assert (run.status, paid) == ("blocked", [])
    assert run.pending[0].goal_id == run.children[0].children[0].id

    assert agent.resume(run.id, approve=True).status == "completed"
    assert paid == [(99, {"user": "secret-7"})] and "secret-7" not in repr(model.requests)


@pytest.mark.parametrize("options", [{"approval": True}, {"approval": lambda: 1 / 0}, {}])
def test_approval_by_flag_by_name_and_when_the_predicate_breaks(options):
    act = tool(name="act", **options)(lambda: "done")
    agent = Agent(
        Team({}, [ToolCall("act"), "done"]), tools=[act], approve=[] if options else ["act"], evaluator=accept
    )

    assert agent.pursue("anything").pending[0].name == "act"


def test_the_model_cannot_set_the_context(refund, paid):
    model = Team({}, [ToolCall("refund", {"amount": 1, "call": {"context": "admin"}}), "done"])

    Agent(model, tools=[refund], evaluator=accept).pursue("refunded")

    assert not paid and list(refund.spec.parameters["properties"]) == ["amount"]


@pytest.mark.anyio
async def test_a_call_s_key_is_its_own_and_the_same_on_replay():
    keys, running = [], asyncio.Event()

    @tool(repeatable=True)
    async def charge(call: ToolContext) -> str:
        keys.append(call.key)
        if not running.is_set():
            running.set()
            await asyncio.sleep(60)
        return str(len(keys))

    agent = Agent(Team({}, [ToolCall("charge"), ToolCall("charge"), "done"]), tools=[charge], evaluator=accept)
    task = asyncio.create_task(agent.apursue("charged", id="g"))
    await running.wait()
    task.cancel()
    await asyncio.wait([task])
    await agent.aresume("g")

    assert keys[0] == keys[1] != keys[2]


def test_a_later_goal_has_the_conversation_but_earlier_results_prove_nothing_new():
    judge = ScriptedModel([verdict("order 5 refunded")] * 2 + [verdict("order 6 refunded")])
    model = ScriptedModel(
        [
            ToolCall("echo", {"text": "order 5 refunded"}),
            "first",
            "so is 6",
            ToolCall("echo", {"text": "order 6 refunded"}),
            "now",
        ]
    )
    agent = Agent(model, tools=[echo], evaluator=judge)
    first = agent.pursue("order 5 is refunded", context={"user": 7})

    second = agent.pursue("order 6 is refunded", after=first.id)
    agent.goals.delete(first.id)

    assert [each.outcome for each in second.verdicts] == ["continue", "complete"]
    assert "order 5 refunded" in text_of(model.requests[2]) and "earlier" in text_of(judge.requests[1]).lower()
    assert [each.get("earlier") for each in agent.goals.evidence(second.id)["observations"]] == [True, None]
    assert agent.goals.settings(second.id).context == {"user": 7}


def test_a_conversation_can_follow_one_that_stopped_in_the_middle_of_a_turn(refund):
    model = Team({"first": [pay(99)]})
    agent = Agent(model, tools=[refund], evaluator=accept)

    assert agent.pursue("second", after=agent.pursue("first").id).status == "completed"


def test_events_tell_the_story_in_order():
    events = []
    model = Team({"root": [ToolCall("echo", {"text": "hi"}), delegate("part"), "done"]})

    run = Agent(model, tools=[echo], evaluator=accept).pursue("root", on_event=events.append)

    kinds = [type(event).__name__ for event in events if event.goal_id == run.id]
    assert [kind for kind in kinds if kind not in ("GoalChanged", "Spent")] == [
        *("Started", "ToolStarted", "ToolFinished", "ToolStarted", "ToolFinished", "Text", "Verdict", "Finished")
    ]
    assert sum(event.usage.tokens for event in events if type(event).__name__ == "Spent") == run.usage.tokens
    assert run.children[0].id in {event.goal_id for event in events} and events[-1].run == run


def test_a_slow_or_failing_consumer_does_not_affect_the_run(monkeypatch):
    monkeypatch.setattr("goalagent.runtime.outbox._DRAIN_SECONDS", 0.01)
    release = threading.Event()
    agent = Agent(Team({}, [ToolCall("echo", {"text": "hi"}), "done"]), tools=[echo], evaluator=accept)

    assert agent.pursue("anything", on_event=lambda event: release.wait(60)).status == "completed"
    release.set()
    assert agent.pursue("anything", on_event=lambda event: 1 / 0).status == "completed"


@pytest.mark.anyio
async def test_events_as_an_async_iterator():
    agent = Agent(Team({}), evaluator=accept)

    events = [event async for event in agent.stream("anything")]

    assert (type(events[0]), type(events[-1]), events[-1].run.status) == (Started, Finished, "completed")
    assert [event.text for event in events if isinstance(event, Text)] == ["done"]
    with pytest.raises(InvalidValueError):
        [event async for event in agent.stream(" ")]


@pytest.mark.anyio
async def test_a_retried_request_does_no_work_twice(store):
    model = Team({}, [ToolCall("echo", {"text": "hi"}), "done"])
    agent = Agent(model, tools=[echo], evaluator=accept, store=store)

    runs = await asyncio.gather(*(agent.apursue("anything", id="request-1", context=1) for _ in range(5)))
    runs.append(await agent.apursue("anything", id="request-1", context=1))

    assert {(run.status, run.output) for run in runs} == {("completed", "done")} and len(model.requests) == 2
    for other in ({"condition": "else", "context": 1}, {"condition": "anything", "context": 2}):
        with pytest.raises(AlreadyExistsError):
            await agent.apursue(id="request-1", **other)
    with pytest.raises(StateError):
        await agent.aresume("request-1", message="and another thing")


@pytest.mark.anyio
async def test_nothing_crosses_between_500_concurrent_goals():
    @tool
    def whoami(call: ToolContext) -> str:
        return call.context

    def reply(request):
        return f"{goal_of(request)} {results(request)[0].content}" if turns(request) else ToolCall("whoami")

    agent = Agent(ScriptedModel(reply), tools=[whoami], evaluator=accept)
    runs = await asyncio.gather(*(agent.apursue(f"g{n}", context=f"u{n}") for n in range(500)))

    assert [run.output for run in runs] == [f"g{n} u{n}" for n in range(500)]


@pytest.mark.anyio
async def test_finished_goals_leave_nothing_in_memory():
    agent = Agent(ScriptedModel(lambda request: "done"), evaluator=accept)

    async def objects_after(count):
        for _ in range(count // 50):
            await asyncio.gather(*(agent.apursue("anything") for _ in range(50)))
        await asyncio.sleep(0.6)  # Cancelled timers leave the loop when they fall due.
        gc.collect()
        kinds = Counter(map(type, gc.get_objects()))
        return sum(
            n for kind, n in kinds.items() if str(kind.__module__).startswith(("goalagent", "asyncio", "_asyncio"))
        )

    before = await objects_after(50)
    assert await objects_after(400) - before < 100


def test_old_goals_are_pruned_by_age(store):
    agent = Agent(Team({"open": [ToolCall("ask_user", {"question": "?"})]}), evaluator=accept, store=store)
    done, resting = agent.pursue("done"), agent.pursue("open")

    assert agent.goals.prune(timedelta(days=1)) == []
    assert agent.goals.prune(timedelta()) == [done.id]
    assert [each.id for each in agent.goals.list()] == [resting.id]
    assert agent.goals.prune(timedelta(), unfinished=True) == [resting.id]


@pytest.mark.parametrize("predicate", [lambda q: "DROP" in q, lambda query, limit=0: limit > 5, lambda *given: True])
def test_a_predicate_that_misnames_an_argument_is_refused(predicate):
    with pytest.raises(InvalidValueError, match="arguments are query"):
        tool(name="sql", approval=predicate)(lambda query: "ran")


def test_a_predicate_can_read_the_context_and_its_error_is_named():
    def over_the_limit(amount, call: ToolContext):
        return amount > call.context["limit"]

    refund = tool(name="refund", approval=over_the_limit)(lambda amount: "paid")
    agent = Agent(Team({}, [pay(80), "done"]), tools=[refund], evaluator=accept)

    assert [agent.pursue("paid", context={"limit": limit}).status for limit in (100, 50)] == ["completed", "blocked"]
    assert "KeyError" in agent.pursue("paid", context={}).reason


def test_only_a_person_releases_a_call_that_was_held(paid):
    verdicts = [True]
    refund = tool(name="refund", approval=lambda: bool(verdicts and verdicts.pop()))(lambda amount: paid.append(amount))
    agent = Agent(Team({}, [pay(80), "done"]), tools=[refund], evaluator=accept)

    run = agent.resume(agent.pursue("paid").id, message="Do not pay this.")

    assert (run.status, len(run.pending), paid) == ("blocked", 1, [])


def test_a_message_does_not_answer_a_question_that_was_not_yet_shown(refund):
    model = Team({}, [[pay(80), ToolCall("ask_user", {"question": "Delete the account too?"})], "done"])
    agent = Agent(model, tools=[refund], evaluator=accept)

    run = agent.resume(agent.pursue("paid").id, approve=True, message="yes, go ahead")
    assert run.question == "Delete the account too?"

    agent.resume(run.id, message="no")
    assert results(model.requests[-1])[1].content == "no" and "yes, go ahead" in model.requests[-1].messages[-1].text


def test_a_message_is_read_before_finished_work_is_judged():
    model, judge = Team({}), ScriptedModel([ModelError("401"), verdict("rename it too")])
    agent = Agent(model, evaluator=judge)

    run = agent.resume(agent.pursue("anything").id, message="rename it too")

    assert run.status == "completed" and "rename it too" in text_of(model.requests[-1])


def test_a_retried_follow_up_needs_the_earlier_goal_no_longer():
    agent = Agent(Team({}), evaluator=accept)
    agent.pursue("first", id="a", context=7)
    second = agent.pursue("second", id="b", after="a")
    agent.goals.delete("a")

    assert agent.pursue("second", id="b", after="a") == second


@pytest.mark.anyio
async def test_a_consumer_may_return_a_coroutine():
    queue = asyncio.Queue()

    await Agent(Team({}), evaluator=accept).apursue("anything", on_event=lambda event: queue.put(event))

    assert isinstance(queue.get_nowait(), Started)


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["transfer", "run_command"])
async def test_a_pause_lets_a_call_that_cannot_be_repeated_finish(name):
    steps, debited = [], asyncio.Event()

    @tool(name=name, exclusive=True)
    async def transfer() -> str:
        steps.append("debit")
        debited.set()
        await asyncio.sleep(0.2)
        steps.append("credit")
        return "moved"

    model = Team({}, [[ToolCall(name), ToolCall(name)], "done"])
    agent = Agent(model, tools=[transfer], evaluator=accept)
    task = asyncio.create_task(agent.apursue("moved", id="g"))
    await debited.wait()
    await agent.goals.apause("g")
    assert ((await task).status, steps) == ("paused", ["debit", "credit"])

    await agent.aresume("g")
    assert [each.content for each in results(model.requests[-1])] == ["moved", "moved"] and len(steps) == 4


@pytest.mark.parametrize("again", ["resume", "pursue"])
def test_stricter_rules_of_the_agent_that_goes_on_hold(tmp_path, paid, again):
    refund = tool(name="refund")(lambda amount: paid.append(amount))
    calls = [
        ToolCall("write_file", {"path": "a", "content": ""}),
        ToolCall("run_command", {"command": "touch b"}),
        pay(1),
    ]
    model = ScriptedModel([ModelError("down"), *calls, "done"])
    options = {"tools": [refund], "evaluator": accept, "store": Store(":memory:")}
    Agent(model, workspace=Workspace(tmp_path, shell=True), **options).pursue("anything", id="g")

    strict = Agent(model, workspace=Workspace(tmp_path, protect=["a"]), approve=["refund"], **options)
    run = strict.resume("g") if again == "resume" else strict.pursue("anything", id="g")

    assert (run.status, paid, list(tmp_path.iterdir())) == ("blocked", [], [])


@pytest.mark.anyio
async def test_a_waiting_run_keeps_its_checks_however_many_others_pass():
    agent = Agent(
        Team({"waits": [ToolCall("ask_user", {"question": "?"}), "done"]}), evaluator=accept, store=":memory:"
    )
    run = await agent.apursue("waits", checks=[lambda: True])
    await asyncio.gather(*(agent.apursue("other", checks=[accept]) for _ in range(1100)))

    assert (await agent.aresume(run, message="yes")).status == "completed"


@pytest.mark.anyio
@pytest.mark.parametrize("rule", ["by name", "by flag", "by predicate"])
async def test_a_rule_added_on_resume_does_not_run_a_cut_off_call_again(paid, rule, monkeypatch):
    monkeypatch.setattr("goalagent.agent.turn.GRACE_SECONDS", 0)
    began = asyncio.Event()

    async def refund(amount: int) -> None:
        paid.append(amount)
        if not began.is_set():
            began.set()
            await asyncio.Event().wait()

    model, options = Team({}, [pay(1), "done"]), {"evaluator": accept, "store": Store(":memory:")}
    first = Agent(model, tools=[refund], **options)
    task = asyncio.create_task(first.apursue("refunded", id="g"))
    await began.wait()
    await first.goals.apause("g")
    await task

    approval = {"by name": False, "by flag": True, "by predicate": lambda: True}[rule]
    strict = Agent(model, tools=[tool(refund, approval=approval)], approve=["refund"] * (not approval), **options)
    run = await strict.aresume("g")

    assert (run.status, run.pending, paid) == ("completed", (), [1])
    assert "unknown" in results(model.requests[-1])[0].content


@pytest.mark.anyio
async def test_a_stop_that_comes_with_the_reply_leaves_its_calls_in_no_doubt(refund, paid):
    def stopped_as_it_replies(request):
        if turns(request):
            return "done"
        asyncio.current_task().cancel()  # As a pause from another process does, which the reply's commit notices.
        return pay(1)

    agent = Agent(Team({}, stopped_as_it_replies), tools=[refund], evaluator=accept)
    run = await agent.apursue("refunded")
    assert (run.status, paid) == ("interrupted", [])

    assert ((await agent.aresume(run)).status, paid) == ("completed", [(1, None)])


@pytest.mark.parametrize("kind", ["approval", "other"])
def test_an_evaluator_may_give_its_block_any_kind(kind):
    verdicts = iter([EvaluationResult("blocked", "ask Finance", block=Block(kind)), EvaluationResult("complete", "ok")])
    agent = Agent(Team({}), evaluator=lambda evaluation: next(verdicts))

    run = agent.pursue("signed off")

    assert (run.status, run.reason, run.pending) == ("blocked", "ask Finance", ())
    assert agent.resume(run).status == "completed"


@pytest.mark.parametrize("exempting", [0, 1])
def test_a_path_that_only_one_of_the_two_agents_exempts_stays_hidden(tmp_path, exempting):
    (tmp_path / "a.key").write_text("private words")
    model = ScriptedModel([ModelError("down"), ToolCall("read_file", {"path": "a.key"}), "done"])
    first, second = (
        Agent(model, evaluator=accept, workspace=Workspace(tmp_path, hide=["*.key", *["!a.key"] * (n == exempting)]))
        for n in range(2)
    )

    second.resume(first.pursue("anything"))

    assert [each.is_error for each in results(model.requests[-1])] == [True]


def test_a_retried_request_cannot_drop_the_judge():
    model, goal = ScriptedModel([ModelError("down"), "done"]), {"id": "g", "checks": [lambda: True]}
    Agent(model, evaluator=accept).pursue("anything", **goal)

    with pytest.raises(InvalidValueError, match="began with a judge"):
        Agent(model, evaluator="none").pursue("anything", **goal)


def test_a_retried_request_can_lift_the_default_hour_of_waiting(clock):
    ready = clock.now() + timedelta(minutes=70)

    def deployed():
        if clock.now() < ready:
            raise NotYet("still rolling out")
        return True

    agent = Agent(Team({}), evaluator=accept, clock=clock, store=":memory:")
    assert agent.pursue("deployed", id="g", checks=[deployed]).limit == "max_time"

    assert agent.pursue("deployed", id="g", checks=[deployed], max_time=7200).status == "completed"


@pytest.mark.anyio
@pytest.mark.parametrize("in_thread", [False, True])
async def test_events_reach_their_consumer_in_the_context_of_its_own_request(store, in_thread):
    user, heard = contextvars.ContextVar("user"), []
    agent = Agent(Team({}, [ToolCall("echo", {"text": "a"}), "done"]), tools=[echo], evaluator=accept, store=store)

    async def request(name):
        def note(event):
            heard.append((name, user.get(None)))

        async def anote(event):
            note(event)

        user.set(name)
        await agent.apursue("G", on_event=note if in_thread else anote)

    await asyncio.gather(*map(request, range(10)))
    assert set(heard) == {(name, name) for name in range(10)}


@pytest.fixture
def payer(paid):
    @tool
    def pay(to: str) -> str:
        """Pay someone."""
        paid.append(to)
        return f"paid {to}"

    return pay


@pytest.mark.parametrize("answer", ["approve", "deny"])
def test_an_answer_for_all_of_one_childs_calls_is_no_answer_for_its_siblings(payer, paid, answer):
    model = Team({name: [ToolCall("pay", {"to": name}), "done"] for name in "abc"})
    agent = Agent(model, tools=[payer], approve=["pay"], evaluator=accept)
    run = agent.map([*"abc"], "{item}")
    run = agent.resume(run.children[1].id, **{answer: True})
    assert [call.arguments["to"] for call in run.pending] == ["a", "c"]
    assert paid == ["b"] * (answer == "approve")
    with pytest.raises(InvalidValueError, match=f"no call of {run.children[1].id} is waiting"):
        agent.resume(run.children[1].id, approve=True)


def test_a_later_goal_and_the_evidence_know_what_ran_of_an_unfinished_turn(payer):
    model = Team({"A": [[ToolCall("pay", {"to": "Zoë"}), ToolCall("ask_user", {"question": "A receipt?"})]]})
    agent = Agent(model, tools=[payer], evaluator=accept)
    first = agent.pursue("A")
    assert [each["result"] for each in agent.goals.evidence(first.id)["observations"]] == ["paid Zoë"]
    assert agent.pursue("B", after=first.id).status == "completed"
    assert_paired(request := model.seen_by("B")[0])
    payment, question = results(request)
    assert (payment.content, payment.is_error, question.is_error) == ("paid Zoë", False, True)
    assert "had no effect" in question.content


@pytest.mark.anyio
async def test_a_retried_request_waits_for_another_that_takes_the_run_up_just_before_it(store, monkeypatch):
    asked, released = asyncio.Event(), asyncio.Event()

    async def slow(request):
        asked.set()
        await released.wait()
        return "done"

    agent = Agent(ScriptedModel(slow), evaluator=accept, store=store)
    first = asyncio.create_task(agent.apursue("G", id="g"))
    await asked.wait()
    first.cancel()
    await asyncio.wait([first])
    asked.clear()
    read, others = store.read, []

    async def overtaken(work, **options):
        found = await read(work, **options)
        if not others:
            others.append(asyncio.create_task(agent.apursue("G", id="g")))
            await asked.wait()
            asyncio.get_running_loop().call_later(0.05, released.set)
        return found

    monkeypatch.setattr(store, "read", overtaken)
    assert (await agent.apursue("G", id="g")).status == (await others[0]).status == "completed"
