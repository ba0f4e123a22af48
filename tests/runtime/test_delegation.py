"""Delegation only narrows, and every refusal can be recovered from."""

import asyncio

import pytest

from goalagent import (
    Agent,
    EvaluationResult,
    Goals,
    InvalidValueError,
    ModelError,
    NamedAgent,
    ScriptedModel,
    Spawner,
    ToolCall,
    Workspace,
    tool,
)
from tests.clock import FakeClock
from tests.support import Team, accept, assert_at_rest, delegate, echo, goal_of, results, text_of, turns, verdict, walk


@pytest.fixture
def written():
    return []


@pytest.fixture
def write(written):
    return tool(name="write")(lambda: written.append(1) or "written")


def offered(request):
    return {spec.name for spec in request.tools}


def test_children_of_one_turn_run_side_by_side_while_the_parent_is_parked(store):
    arrived, seen = [], []

    async def child(request):
        arrived.append(1)
        while len(arrived) < 3 or (await agent.goals.aget("g")).status != "waiting":
            await asyncio.sleep(0.001)
        seen.append(1)
        return f"answer of {goal_of(request)}"

    model = Team({"root": [[delegate("a"), delegate("b"), delegate("c")], "done"]}, child)
    agent = Agent(model, evaluator=accept, store=store)

    run = agent.pursue("root", id="g", max_time=20)

    assert [child.output for child in run.children] == ["answer of a", "answer of b", "answer of c"]
    for result, name in zip(results(model.seen_by("root")[-1]), "abc", strict=True):
        assert f"answer of {name}" in result.content and "tokens" in result.content and not result.is_error
    assert (run.attempts, len(seen)) == (1, 3)
    assert_at_rest(run)


def test_depth_and_the_cap_hold_when_every_agent_delegates():
    most = 0

    async def fan(request):
        nonlocal most
        most = max(most, sum(not goal.status.terminal for goal in walk(await agent.goals.aget("g"))) - 1)
        return "done" if turns(request) else [delegate(f"{goal_of(request)}.{n}") for n in range(count)]

    for count, concurrency, goals in [(4, 3, 4), (2, 16, 7)]:
        model = Team({}, fan)
        agent = Agent(model, evaluator=accept, store=":memory:", spawner=Spawner(max_depth=2, concurrency=concurrency))
        run = agent.pursue("r", id="g", max_tokens=300_000)

        assert {goal.status for goal in walk(run)} == {"completed"}
        assert max(goal.condition.count(".") for goal in walk(run)) <= 2
        assert most <= concurrency and len(list(walk(run))) >= goals
        codes = {each.content.split(":")[0] for r in model.requests for each in results(r) if each.is_error}
        assert ("at_capacity" if count == 4 else "depth_exceeded") in codes
        assert_at_rest(run)


def test_a_cap_of_one_cannot_deadlock():
    scripts = {"root": [[delegate("a"), delegate("b")], "done"], "a": [delegate("a1"), "done"]}
    model = Team(scripts)

    run = Agent(model, evaluator=accept, spawner=Spawner(concurrency=1)).pursue("root")

    assert [goal.condition for goal in walk(run)] == ["root", "a"] and run.status == "completed"
    assert results(model.seen_by("root")[-1])[1].content.startswith("at_capacity: 1 of 1")


@pytest.mark.parametrize(
    "call",
    [
        delegate("  FIX   the Build"),
        delegate("one  Part"),
        delegate(" "),
        delegate("x", agent="nobody"),
        delegate("x" * 5000),
        delegate("x", max_tokens=-5),
        ToolCall("delegate_subgoal", {"condition": "x"}),
        ToolCall("delegate_subgoal", "not json"),
    ],
)
def test_an_invalid_sub_goal_is_refused_and_leaves_nothing(call):
    model = Team({"fix the build": [delegate("one part"), "done"], "one part": [call, "done"]})

    run = Agent(model, evaluator=accept, spawner=Spawner(reservation=1000)).pursue("fix the build")

    (refusal,) = results(model.seen_by("one part")[-1])
    assert refusal.is_error and refusal.content.startswith("invalid_subgoal")
    assert (run.status, len(list(walk(run)))) == ("completed", 2)
    assert_at_rest(run)


@pytest.mark.parametrize("asked", [{"tools": ["echo", "write"]}, {}])
def test_a_child_cannot_get_what_its_parent_lacks_also_after_a_resume(asked, write, written):
    failures = [ConnectionError("down")] * 16
    scripts = {
        "root": [delegate("reader", tools=["echo", "delegate_subgoal"]), "done"],
        "reader": [delegate("writer", **asked), "done"],
        "writer": lambda r: "done" if turns(r) == 2 else failures.pop() if turns(r) and failures else ToolCall("write"),
    }
    model = Team(scripts)
    agent = Agent(model, tools=[echo, write], evaluator=accept, clock=FakeClock())

    run = agent.pursue("root")
    assert run.status == "interrupted" and "down" in run.reason
    assert (agent.resume(run.id).status, written) == ("completed", [])

    last = model.seen_by("writer")[-1]
    assert "write" not in offered(last)
    assert [each.content.split(":")[0] for each in results(last)] == ["not_allowed"] * 2
    assert ("withheld" in results(model.seen_by("reader")[-1])[0].content) == bool(asked)


def test_an_empty_list_hands_on_nothing_and_only_the_root_may_ask():
    model = Team({"root": [[delegate("bare", tools=[]), delegate("full")], "done"], "bare": [delegate("x"), "done"]})

    Agent(model, tools=[echo], evaluator=accept).pursue("root")

    assert offered(model.seen_by("bare")[0]) == set()
    assert offered(model.seen_by("full")[0]) == {"echo", "delegate_subgoal"}
    assert results(model.seen_by("bare")[-1])[0].content.startswith("not_allowed")


def test_a_coordinator_may_hand_on_what_it_may_not_call(write, written):
    model = Team({"root": [ToolCall("write"), delegate("part"), "done"], "part": [ToolCall("write"), "done"]})

    Agent(model, hand_on=[write], evaluator=accept).pursue("root")

    own, child = results(model.seen_by("root")[-1])
    assert own.content.startswith("not_allowed") and not child.is_error and written == [1]
    assert "write" not in offered(model.requests[0]) and "may hand on: write" in model.requests[0].tools[-1].description


def test_a_named_agent_has_its_own_model_instructions_tools_and_limits(write, written):
    calls = [delegate("typed", agent="clerk"), delegate("endless", agent="clerk"), delegate("sly", tools=["write"])]
    strong = Team({"root": [calls, "done"]}, [ToolCall("write"), "done"])
    cheap = Team({"endless": lambda r: ToolCall("echo", {"text": str(turns(r))})}, [ToolCall("write"), "done"])
    clerk = NamedAgent(cheap, description="Types things", instructions="Be brief.", tools=[write, "echo"], max_turns=3)

    run = Agent(strong, tools=[echo], agents={"clerk": clerk}, evaluator=accept).pursue("root")

    assert [(child.agent, child.status) for child in run.children] == [
        ("clerk", "completed"),
        ("clerk", "failed"),
        (None, "completed"),
    ]
    assert "Be brief." in cheap.requests[0].system and offered(cheap.requests[0]) == {"write", "echo"}
    assert "clerk: Types things" in strong.requests[0].tools[-1].description
    assert written == [1] and "withheld" in results(strong.seen_by("root")[-1])[2].content


def test_an_unknown_tool_name_is_refused_at_the_start():
    with pytest.raises(InvalidValueError, match="no tool called wirte_file"):
        Agent(Team({}), agents={"clerk": NamedAgent(tools=["wirte_file"])})


def test_a_child_s_proof_counts_for_its_parent_and_its_words_do_not():
    def judge(request):
        if "CONDITION\ncount" in text_of(request):
            return verdict("17 rows")
        return verdict(quotes.pop(0))

    quotes = ["and the backup is safe", "count the rows in the table", "17 rows"]
    scripts = {"root": [delegate("count the rows in the table"), "done"]}
    model = Team(scripts, [ToolCall("echo", {"text": "17 rows"}), "17, and the backup is safe"])

    run = Agent(model, tools=[echo], evaluator=ScriptedModel(judge)).pursue("root")

    assert [each.outcome for each in run.verdicts] == ["continue", "continue", "complete"]
    assert "17 rows" in results(model.seen_by("root")[-1])[0].content


def test_a_child_is_judged_on_its_own_condition_without_the_parent_s_checks_or_output_type():
    conditions = []

    async def judge(evaluation):
        conditions.append((evaluation.condition, "checks" in evaluation.evidence))
        return EvaluationResult("complete", "fine")

    model = Team({"root": [delegate("look at the logs", condition="the cause is named"), "7"]})

    run = Agent(model, evaluator=judge).pursue("root", checks=[lambda: True], output_type=int)

    assert (run.output, conditions) == (7, [("the cause is named", False), ("root", True)])
    assert "look at the logs" in text_of(model.seen_by("the cause is named")[0])


def test_without_a_judge_a_child_s_answer_is_marked_unverified():
    model = Team({"root": [delegate("part"), "done"]})

    run = Agent(model, evaluator="none").pursue("root", checks=[lambda: True])

    assert "unverified" in results(model.requests[-1])[0].content
    assert (run.verdicts[-1].verified, run.children[0].verdicts[-1].verified) == (True, False)


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [(ModelError("400 bad request"), "400 bad request"), ("stuck", "stalled"), ("impossible", "cannot be done")],
)
def test_a_child_s_own_trouble_ends_only_that_child(trouble, cause):
    def judge(evaluation):
        outcome = {"stuck": "continue", "impossible": "blocked"}.get(evaluation.evidence["answer"], "complete")
        return EvaluationResult(outcome, "cannot be done" if outcome == "blocked" else "looked")

    scripts = {
        "root": [[delegate("bad"), delegate("good")], "done"],
        "bad": [ToolCall("echo", {"text": "clue"}), trouble],
    }
    model = Team(scripts)

    run = Agent(model, tools=[echo], evaluator=judge).pursue("root")

    bad, good = results(model.seen_by("root")[-1])
    assert bad.is_error and cause in bad.content and "clue" in bad.content and not good.is_error
    assert [goal.status for goal in walk(run)] == ["completed", "failed", "completed"]


def test_delegating_the_same_hopeless_part_again_and_again_stalls():
    model = Team({"root": [delegate("part")]}, [ModelError("400")])

    run = Agent(model, evaluator=lambda evaluation: EvaluationResult("continue", "no")).pursue("root")

    assert run.status == "blocked" and len(run.children) == 11


@pytest.mark.anyio
@pytest.mark.parametrize("target", ["root", "child"])
async def test_a_cancel_reaches_every_descendant_and_spares_what_has_finished(tmp_path, target):
    working = asyncio.Event()

    async def forever(request):
        working.set()
        await asyncio.sleep(60)

    scripts = {
        "root": [delegate("quick"), delegate("child"), "done"],
        "child": [delegate("grandchild"), "done"],
        "grandchild": forever,
    }
    model = Team(scripts)
    agent = Agent(model, evaluator=accept, store=tmp_path / "s.db", spawner=Spawner(reservation=2000))
    task = asyncio.create_task(agent.apursue("root", id="g"))
    await working.wait()
    outside = Goals(tmp_path / "s.db")
    id = next(goal.id for goal in walk(await outside.aget("g")) if goal.condition == target)
    await outside.acancel(id)
    await outside.acancel(id)

    run = await task
    root = "cancelled" if target == "root" else "completed"
    assert [goal.status for goal in walk(run)] == [root, "completed", "cancelled", "cancelled"]
    assert run.children[0].output == "done"
    assert_at_rest(run)


def test_siblings_cannot_silently_overwrite_each_other(tmp_path):
    (tmp_path / "notes.txt").write_text("start")
    read = []

    async def sibling(request):
        if not turns(request):
            return ToolCall("read_file", {"path": "notes.txt"})
        read.append(1)
        while len(read) < 2:
            await asyncio.sleep(0.001)
        return (
            "done" if turns(request) > 1 else ToolCall("write_file", {"path": "notes.txt", "content": goal_of(request)})
        )

    model = Team({"root": [[delegate("a"), delegate("b")], "done"]}, sibling)
    Agent(model, workspace=Workspace(tmp_path), evaluator=accept).pursue("root")

    outcomes = {name: results(model.seen_by(name)[-1])[1].is_error for name in "ab"}
    assert sorted(outcomes.values()) == [False, True]
    assert not outcomes[(tmp_path / "notes.txt").read_text()]


def test_deleting_a_goal_deletes_its_tree(store):
    agent = Agent(Team({"root": [delegate("part"), "done"]}), evaluator=accept, store=store)
    run = agent.pursue("root", id="g")

    with pytest.raises(InvalidValueError, match="deleted with it"):
        agent.goals.delete(run.children[0].id)
    agent.goals.delete("g")

    with pytest.raises(LookupError):
        agent.goals.get(run.children[0].id)
    assert agent.pursue("another goal under the same id", id="g").status == "completed"


def test_children_outlast_an_account_that_has_run_out_of_credit():
    funds = []

    def work(request):
        if not turns(request):
            return ToolCall("echo", {"text": "x"})
        return "done" if funds else ModelError("402", about="funds")

    model = Team({"root": [[delegate("a"), delegate("b")], "done"]}, work)
    agent = Agent(model, tools=[echo], evaluator=accept)

    run = agent.pursue("root")
    assert run.status == "interrupted" and "402" in run.reason

    funds.append(1)
    assert [(goal.status, goal.turns) for goal in walk(agent.resume(run.id))] == [("completed", 2)] * 3


def test_a_read_in_the_same_turn_does_not_excuse_a_write_composed_before_it(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("start")
    read = ToolCall("read_file", {"path": "notes.txt"})

    def work(request):
        if turns(request) == 1:
            notes.write_text("a sibling's work")
        return [read, [read, ToolCall("write_file", {"path": "notes.txt", "content": "mine"})], "done"][turns(request)]

    Agent(Team({}, work), workspace=tmp_path, evaluator=accept).pursue("anything")

    assert notes.read_text() == "a sibling's work"


def test_a_child_s_arguments_do_not_become_proof():
    ping = tool(name="ping")(lambda note: "pong received")
    judge = ScriptedModel(lambda r: verdict("pong received" if "CONDITION\nping" in text_of(r) else "42 tests passed"))
    model = Team({"root": [delegate("ping it"), "done"]}, [ToolCall("ping", {"note": "42 tests passed"}), "done"])

    run = Agent(model, tools=[ping], evaluator=judge).pursue("root")

    assert [goal.status for goal in walk(run)] == ["blocked", "completed"]


def test_children_that_only_answered_leave_the_parent_proven_from_its_answer_alone():
    verdicts = [verdict("a poem", about="answer"), verdict("The sub-goal completed"), verdict("a poem", about="answer")]
    model = Team({"root": [delegate("write"), "a poem"]}, ["a poem"])

    run = Agent(model, evaluator=ScriptedModel(verdicts)).pursue("root")

    assert [each.outcome for each in run.verdicts] == ["continue", "complete"] and "answer alone" in run.reason


def test_a_named_agent_cannot_escape_its_limits_by_delegating():
    def for_ever(request):
        return ToolCall("echo", {"text": str(turns(request))})

    model = Team(
        {"G": [delegate("outer", agent="cheap"), "done"], "outer": [delegate("inner"), "done"], "inner": for_ever}
    )
    run = Agent(model, tools=[echo], agents={"cheap": NamedAgent(max_turns=3)}, evaluator=accept).pursue("G")
    (inner,) = run.children[0].children
    assert (inner.agent, inner.status, inner.turns) == ("cheap", "failed", 3)


def test_a_child_whose_named_agent_is_gone_rests_with_that_reason(store):
    model = Team({"G": [delegate("part", agent="clerk"), "done"], "part": [ToolCall("echo", {"text": "a"}), "done"]})

    def agent(name):
        return Agent(model, tools=[echo], approve=["echo"], agents={name: NamedAgent()}, evaluator=accept, store=store)

    run = agent("cashier").resume(agent("clerk").pursue("G").id, approve=True)
    assert run.status == run.children[0].status == "interrupted" and "clerk" in run.reason
    assert agent("clerk").resume(run.id).status == "completed"
