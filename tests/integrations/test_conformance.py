"""What holds in every framework, each with its real model classes and SDK over HTTP."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import wraps
from pathlib import Path

import pytest

from goalagent import Agent, AssistantMessage, EvaluationResult, Outcome, Reply, Spawner, Stop, ToolCall, Usage
from goalagent.agent.events import Spent
from goalagent.models.model import Fault, ModelError
from goalagent.runtime.crew import NamedAgent
from tests.integrations import stacks
from tests.integrations.stacks import STACKS
from tests.support import accept, assert_at_rest, delegate, reject, results, text_of, turns

serve = stacks.serve
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(params=STACKS)
def stack(request):
    return request.param


@pytest.fixture
def ran():
    return []


@pytest.fixture
def worker(stack, ran):
    def look(what: str) -> str:
        """Look at something."""
        ran.append(what)
        return f"saw {what}"

    async def wipe() -> str:
        """Delete everything."""
        ran.append("wipe")
        return "wiped"

    @wraps(wipe)
    def blocking():  # LangChain's `invoke` takes no async tool.
        return asyncio.run(wipe())

    return lambda stream=False: STACKS[stack]([look, blocking if stack.endswith("sync") else wipe], stream)


def look(what):
    return ToolCall("look", {"what": what})


def evidence(agent, run):
    return [(each["tool"], each["result"], each["is_error"]) for each in agent.goals.evidence(run.id)["observations"]]


def looks(count):
    """Goes on until it has been shown `count` results, in any form."""
    return lambda request: look(f"n{seen}") if (seen := text_of(request).count("saw n")) < count else "done"


@both_ways
def test_tool_results_are_the_evidence_and_feedback_joins_the_conversation(serve, worker, stream):
    model = serve({"G": [look("a"), "I saw b, honestly", [look("b"), ToolCall("wipe")], "done"]})

    def judge(evaluation):
        if any(each["result"] == "saw b" for each in evaluation.evidence["observations"]):
            return EvaluationResult(Outcome.COMPLETE, "shown")
        return EvaluationResult(Outcome.CONTINUE, "b is unseen")

    agent = Agent(worker=worker(stream), evaluator=judge, store=":memory:")
    run = agent.pursue("G")

    assert (run.status, run.output, run.attempts, run.turns) == ("completed", "done", 2, 4), run.reason
    assert sorted(evidence(agent, run)) == [*(("look", f"saw {x}", False) for x in "ab"), ("wipe", "wiped", False)]
    _, _, result, claim, feedback = model.requests[2].messages
    assert (result.content, claim.text) == ("saw a", "I saw b, honestly")
    assert "b is unseen" in feedback.text
    assert run.usage.tokens == model.tokens
    assert run.usage.cost > 0
    assert_at_rest(run)


@both_ways
def test_each_request_is_capped_at_a_hold_and_a_top_up_goes_on(serve, worker, ran, stream):
    def greedy(request):
        step = looks(5)(request)
        call = ToolCall(step.name, step.arguments, f"c{len(model.requests)}") if step != "done" else None
        message = AssistantMessage(calls=(call,)) if call else AssistantMessage(step)
        return Reply(message, usage=Usage(500, min(request.max_tokens, 6000)))

    model, events = serve({"G": greedy}), []
    agent = Agent(worker=worker(stream), evaluator=accept, store=":memory:")
    run = agent.pursue("G", max_tokens=19_000, on_event=events.append)

    assert (run.status, run.limit) == ("limited", "max_tokens"), run.reason
    assert 12_000 < run.usage.tokens == model.tokens <= 19_000
    caps = [request.max_tokens for request in model.requests]
    assert caps == [event.max_tokens for event in events if isinstance(event, Spent)]
    assert caps[-1] < 6000
    assert len(evidence(agent, run)) == len(ran) == len(caps)

    run = Agent(worker=worker(stream), evaluator=accept, store=agent.store).resume(run.id, max_tokens=200_000)

    assert run.status == "completed", run.reason
    assert ran == [f"n{n}" for n in range(5)]
    assert len(model.requests) == 6
    assert_at_rest(run)


@both_ways
def test_a_reply_that_the_budget_cut_off_is_no_answer(serve, worker, stream):
    serve({"G": lambda request: Reply(AssistantMessage("It is"), Stop.LENGTH, Usage(500, request.max_tokens))})

    run = Agent(worker=worker(stream), evaluator=accept, store=":memory:").pursue("G", max_tokens=8000)

    assert (run.status, run.limit) == ("limited", "max_tokens"), run.reason


def test_the_sdks_own_retries_each_take_a_hold(serve, worker):
    script = iter([ModelError("busy", Fault.TRANSIENT), ModelError("timed out", billed=True), "done"])
    model, events = serve({"G": lambda request: next(script)}), []

    run = Agent(worker=worker(), evaluator=accept, store=":memory:").pursue("G", on_event=events.append)

    turned_away, unknown, answered = (event for event in events if isinstance(event, Spent))
    assert (run.status, run.turns) == ("completed", 1)
    assert turned_away.usage.tokens == 0
    assert unknown.usage.output_tokens == unknown.max_tokens
    assert unknown.usage.input_tokens > answered.usage.input_tokens
    assert answered.usage.tokens == model.tokens
    assert_at_rest(run)


@pytest.mark.anyio
@both_ways
async def test_a_cancelled_call_costs_its_hold_and_ends_the_work(serve, worker, ran, stream):
    asked, release = threading.Event(), threading.Event()

    def hang(request):
        asked.set()
        release.wait(30)
        return look("late")

    model = serve({"G": hang})
    agent = Agent(worker=worker(stream), evaluator=accept, store=":memory:")
    task = asyncio.create_task(agent.apursue("G", id="goal"))
    assert await asyncio.to_thread(asked.wait, 30)
    task.cancel()
    await asyncio.wait([task])
    release.set()
    await asyncio.sleep(0.1)

    run = await agent.goals.aget("goal")
    assert run.status == "interrupted"
    assert run.usage.output_tokens == model.requests[0].max_tokens
    assert (ran, len(model.requests)) == ([], 1)
    assert_at_rest(run)


def test_children_run_side_by_side_and_report_back(serve, worker):
    together = threading.Barrier(2)

    def child(request):
        together.wait(30)
        return "found it"

    model = serve({"G": [[delegate("A"), delegate("B")], "done"], "A": child, "B": child})

    run = Agent(worker=worker(), evaluator=accept, store=":memory:").pursue("G")

    assert [each.status for each in (run, *run.children)] == ["completed"] * 3
    assert ["found it" in each.content for each in results(model.seen_by("G")[-1])] == [True, True]
    assert run.usage.tokens == model.tokens


def test_any_number_of_refusals_leaves_the_run_alive(serve, worker):
    refused = [*(delegate(f"part {n}") for n in range(12)), *(delegate(n) for n in range(3))]
    model = serve({"G": [delegate("A"), "done"], "A": [*refused, "did it myself"]})

    run = Agent(worker=worker(), evaluator=accept, store=":memory:", spawner=Spawner(max_depth=1)).pursue("G")

    assert (run.status, run.children[0].output) == ("completed", "did it myself")
    told = [each.content for each in results(model.seen_by("A")[-1])]
    assert ["depth_exceeded" in text for text in told] == [True] * 12 + [False] * 3
    assert all("invalid_subgoal" in text for text in told[12:])


def test_a_child_cannot_call_what_it_was_not_granted(serve, worker, stack, ran):
    model = serve({"G": [delegate("A", tools=["look"]), "done"], "A": [*[ToolCall("wipe")] * 3, look("a"), "ok"]})
    agent = Agent(worker=worker(), evaluator=accept, store=":memory:")

    run = agent.pursue("G")

    assert (run.status, run.children[0].status, ran) == ("completed", "completed", ["a"])
    last = model.seen_by("A")[-1]
    assert "not_allowed" in results(last)[0].content
    assert [failed for _, _, failed in evidence(agent, run.children[0])] == [True, True, True, False]
    if stack != "langgraph":  # There, the user binds the tools.
        assert [tool.name for tool in last.tools] == ["look"]


def test_a_childs_permanent_error_ends_only_that_child(serve, worker):
    model = serve({"G": [delegate("A"), "done"], "A": [ModelError("no such model")]})

    run = Agent(worker=worker(), evaluator=accept, store=":memory:").pursue("G")

    assert (run.status, run.children[0].status) == ("completed", "failed")
    assert "no such model" in results(model.seen_by("G")[-1])[0].content
    assert run.usage.tokens == model.tokens


def test_a_tree_that_runs_dry_in_a_child_goes_on_with_the_same_child(serve, worker, ran):
    def parent(request):
        return "done" if "child's answer" in text_of(request) else delegate(f"A{len(model.requests)}")

    def child(request):
        if "saw a" in text_of(request):
            return "child's answer"
        return Reply(AssistantMessage(calls=(ToolCall("look", {"what": "a"}, "c"),)), usage=Usage(500, 0) + spend)

    spend = Usage(0, 8000)
    model = serve({"G": parent}, default=child)
    agent = Agent(worker=worker(), evaluator=accept, store=":memory:", spawner=Spawner(reservation=1000))
    run = agent.pursue("G", max_tokens=14_000)
    assert run.status == "limited", run.reason

    run = agent.resume(run.id, max_tokens=100_000)

    assert (run.status, len(run.children), ran, len(model.requests)) == ("completed", 1, ["a"], 4)
    assert_at_rest(run)


def test_only_the_goals_own_turn_limit_ends_long_work(serve, worker, ran):
    serve({"G": looks(1000)})

    run = Agent(worker=worker(), evaluator=accept, store=":memory:").pursue("G", max_turns=52)

    assert (run.status, run.limit, len(ran)) == ("limited", "max_turns", 52)


def test_repeating_a_call_stalls(serve, worker, ran):
    serve({"G": [look("same")]})

    run = Agent(worker=worker(), evaluator=reject, store=":memory:").pursue("G")

    assert (run.status, len(ran)) == ("blocked", 11)
    assert run.reason.startswith("stalled")


CRASH = """
import os, signal, sys
from goalagent import Agent
from tests.integrations.stacks import STACKS
from tests.support import accept

def look(what: str) -> str:
    "Look at something."
    if what == "fatal":
        os.kill(os.getpid(), signal.SIGKILL)
    return f"saw {what}"

Agent(worker=STACKS[sys.argv[1]]([look]), evaluator=accept, store=sys.argv[2]).pursue("G", id="goal")
"""


# Importing a framework takes seconds, so each does this on one API.
@pytest.mark.parametrize("stack", ["loop-chat", "pydantic-responses", "langchain-openai", "langgraph", "agents-chat"])
def test_a_new_process_goes_on_with_the_conversation_after_a_crash(serve, worker, stack, ran, tmp_path):
    def script(request):
        return "done" if "outcome is unknown" in text_of(request) else look(["a", "fatal"][turns(request)])

    model, store = serve({"G": script}), tmp_path / "goals.db"
    agent = Agent(worker=worker(), evaluator=accept, store=store)
    crashed = subprocess.run([sys.executable, "-c", CRASH, stack, store], cwd=Path(__file__).parents[2], env=os.environ)
    assert crashed.returncode == -signal.SIGKILL

    run = agent.resume("goal")

    assert (run.status, ran) == ("completed", []), run.reason
    assert [(name, failed) for name, _, failed in evidence(agent, run)] == [("look", False), ("look", True)]
    assert [each.content for each in results(model.requests[-1])] == ["saw a"]
    assert "fatal" in model.requests[-1].messages[-1].text
    assert run.usage.tokens == model.tokens


def test_one_tree_mixes_every_framework_under_one_ceiling(serve):
    def look(what: str) -> str:
        """Look at something."""
        return f"saw {what}"

    def parent(request):
        return "done" if "sub-goal completed" in text_of(request) else [delegate(name, agent=name) for name in STACKS]

    model = serve({"G": parent}, default=looks(3))
    named = {name: NamedAgent(worker=make([look])) for name, make in STACKS.items()}
    agent = Agent(
        worker=stacks.chat_loop([]), evaluator=accept, agents=named, store=":memory:", spawner=Spawner(reservation=100)
    )

    run = agent.pursue("G", max_tokens=15_000)
    assert run.status == "limited", run.reason
    assert run.usage.tokens == model.tokens <= 15_000

    run = agent.resume(run.id, max_tokens=1_000_000)
    assert [each.status for each in (run, *run.children)] == ["completed"] * (len(STACKS) + 1)
    assert run.usage.tokens == model.tokens
    assert len(model.requests) == 2 + 4 * len(STACKS)
    assert_at_rest(run)


def test_a_tool_that_absorbs_a_pause_buys_no_more_turns(serve, stack):
    started, paused = threading.Event(), threading.Event()

    async def wait() -> str:
        """Wait."""
        started.set()
        with suppress(BaseException):
            await asyncio.to_thread(paused.wait, 30)
        return "gave up"

    @wraps(wait)
    def blocking():
        return asyncio.run(wait())

    model = serve({"G": [ToolCall("wait"), "done"]})
    agent = Agent(worker=STACKS[stack]([blocking if stack.endswith("sync") else wait]), evaluator=accept)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(agent.pursue, "G", id="g")
        assert started.wait(30)
        agent.goals.pause("g")
        paused.set()
        assert (run.result().status, len(model.requests)) == ("paused", 1)
