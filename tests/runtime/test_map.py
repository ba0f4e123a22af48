import asyncio
import json

import pytest
from pydantic import BaseModel

from goalagent import Agent, EvaluationResult, InvalidValueError, ModelError, Price, Spawner, TooLargeError
from tests.support import Team, accept, assert_at_rest, delegate, goal_of, text_of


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
        Team({}, lambda r: ModelError("401") if errors else "done"), evaluator=accept, spawner=Spawner(concurrency=2)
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
