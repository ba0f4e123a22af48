import asyncio
import json

import pytest
from pydantic import BaseModel

from goalagent import Agent, EvaluationResult, InvalidValueError, ModelError, Price, Spawner, TooLargeError, ToolCall
from tests.support import Team, accept, assert_at_rest, delegate, echo, goal_of, text_of, turns


class Square(BaseModel):
    value: int


def square(request):
    return json.dumps({"value": int(goal_of(request).split()[0]) ** 2})


def test_results_come_in_order_and_each_starts_as_a_slot_frees(store):
    running, most, started = set(), [], []

    async def work(request):
        number = int(goal_of(request).split()[0])
        running.add(number)
        started.append(number)
        most.append(len(running))
        while number == 0 and len(started) < 10:  # The first holds its slot until all the others have passed.
            await asyncio.sleep(0.001)
        running.remove(number)
        return square(request)

    agent = Agent(Team({}, work), evaluator=accept, store=store, spawner=Spawner(concurrency=3))
    run = agent.map(range(10), "{item} is squared", output_type=Square, max_time=30)

    assert (run.status, run.output) == ("completed", [Square(value=n * n) for n in range(10)])
    assert max(most) <= 3 and [child.condition for child in run.children][:2] == ["0 is squared", "1 is squared"]
    assert_at_rest(run)


@pytest.mark.parametrize("reservation", [None, 3000])
def test_finished_results_are_there_when_the_budget_runs_out(reservation):
    model = Team({}, square, price=Price(10, 10))
    agent = Agent(model, evaluator=accept, spawner=Spawner(concurrency=4, reservation=reservation))

    run = agent.map(range(60), lambda n: f"{n} is squared", output_type=Square, max_cost=0.2)
    done = [each for each in run.output if each]
    assert (run.status, run.limit, len(run.output)) == ("limited", "max_cost", 60)
    assert 10 < len(done) < 60 and run.usage.cost <= 0.2

    run = agent.resume(run.id, max_cost=5)
    assert [each.value for each in run.output] == [n * n for n in range(60)]
    assert len(model.requests) == 60


def test_an_unproven_item_is_none_and_the_run_is_no_success():
    def judge(evaluation):
        return EvaluationResult("blocked" if "b" in evaluation.condition else "complete", "looked")

    run = Agent(Team({}), evaluator=judge).map(["a", "b", "c"], "{item}")

    assert (run.status, run.output) == ("failed", ["done", None, "done"])
    assert "1 of 3" in run.reason


def test_an_expired_key_does_not_use_up_the_list():
    errors = True
    agent = Agent(
        Team({}, lambda r: ModelError("401", about="access") if errors else "done"),
        evaluator=accept,
        spawner=Spawner(concurrency=2),
    )

    run = agent.map(range(6), "item {item}")
    assert (run.status, len(run.children)) == ("interrupted", 2)

    errors = False
    assert agent.resume(run.id).output == ["done"] * 6


def test_each_item_gets_itself_the_checks_and_the_whole_depth():
    model = Team({"it is filed": [delegate("a part"), "done"]})
    checked = []
    agent = Agent(model, evaluator=accept, spawner=Spawner(max_depth=1))

    run = agent.map([{"name": "{item}"}], "it is filed", task="File it.", checks=[lambda: checked.append(1) or True])

    assert '{"name":"{item}"}' in text_of(model.requests[0]) and "File it." in text_of(model.requests[0])
    assert (run.status, len(run.children[0].children), checked) == ("completed", 1, [1])


def test_repeated_items_an_empty_list_and_no_delegation():
    agent = Agent(Team({}), evaluator=accept, spawner=Spawner(max_depth=0))

    assert agent.map(["same", "same"], "{item}").output == ["done", "done"]
    assert (agent.map([], "{item}").status, agent.map(iter(()), "{item}").output) == ("completed", [])


def test_bad_items_are_refused_before_any_work():
    model = Team({})
    agent = Agent(model, evaluator=accept)

    with pytest.raises(InvalidValueError, match="not a str"):
        agent.map("abc", "{item}")
    with pytest.raises(TooLargeError, match="item 1"):
        agent.map(["short", "x" * 5000], "{item} is done")
    assert not model.requests


def test_an_item_that_the_provider_rejects_does_not_hold_up_the_rest():
    model = Team({}, lambda request: ModelError("400 policy") if "bad" in goal_of(request) else "done")

    run = Agent(model, evaluator=accept, spawner=Spawner(concurrency=2)).map(["a", "bad1", "bad2", "b"], "{item}")

    assert run.output == ["done", None, None, "done"]


@pytest.mark.parametrize("max_tokens", [100_000, 300_000])
def test_a_tight_budget_finishes_some_items_rather_than_part_of_each(max_tokens):
    async def work(request):
        await asyncio.sleep(0.001)
        return ToolCall("echo", {"text": str(turns(request)) * 1000}) if turns(request) < 9 else "done"

    def finished(concurrency):
        agent = Agent(Team({}, work), tools=[echo], evaluator=accept, spawner=Spawner(concurrency=concurrency))
        return agent.map(range(40), "item {item}", max_tokens=max_tokens).output.count("done")

    assert finished(16) >= finished(1) // 2 > 0


def test_a_reservation_does_not_strand_the_end_of_the_budget():
    agent = Agent(Team({}), evaluator=accept, spawner=Spawner(reservation=20_000))

    run = agent.map(range(200), "item {item}", max_tokens=60_000)

    assert run.usage.tokens > 54_000 and "raise it to" in run.reason


def test_a_table_is_not_taken_for_its_column_names():
    table = pytest.importorskip("pandas").DataFrame({"name": ["a"]})

    with pytest.raises(InvalidValueError, match="rows"):
        Agent(Team({}), evaluator=accept).map(table, "{item}")


def test_items_that_start_after_a_resume_get_no_tool_that_the_run_began_without():
    model = Team({"item 0": [ModelError("no credit", about="funds")]})
    options = {"evaluator": accept, "spawner": Spawner(concurrency=1)}
    run = Agent(model, **options).map(range(2), "item {item}")
    model.scripts = {}

    assert Agent(model, tools=[echo], **options).resume(run).status == "completed"
    assert [spec.name for spec in model.seen_by("item 1")[0].tools] == ["delegate_subgoal"]
