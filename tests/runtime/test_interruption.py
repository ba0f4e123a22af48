"""Running inside other event loops, and being interrupted."""

import asyncio
import os
import signal
import threading
import time

import psutil
import pytest

from goalagent import Agent, Spawner, ToolCall, tool
from tests.support import Team, accept, assert_at_rest, delegate, echo, results, walk


def interrupt_when(condition):
    def watch():
        while not condition():
            time.sleep(0.005)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def test_one_agent_works_from_sync_code_from_inside_a_loop_and_across_loops():
    agent = Agent(Team({}, [ToolCall("echo", {"text": "hi"}), "done"]), tools=[echo], evaluator=accept)

    async def cell():
        return agent.pursue("sync in a loop"), await agent.apursue("awaited")

    runs = [agent.pursue("first"), *asyncio.run(cell()), *asyncio.run(cell()), agent.pursue("last")]

    assert [run.status for run in runs] == ["completed"] * 6


def test_a_tool_may_run_another_agent():
    inner = Agent(Team({}, ["inner answer"]), evaluator=accept)

    @tool
    async def consult() -> str:
        return inner.pursue("inner").output

    model = Team({}, [ToolCall("consult"), "done"])
    Agent(model, tools=[consult], evaluator=accept).pursue("outer")

    assert results(model.requests[-1])[0].content == "inner answer"


def test_ctrl_c_abandons_a_blocking_tool_and_its_call_gets_exactly_one_result():
    started, release = [], threading.Event()

    @tool
    def send() -> str:
        started.append(1)
        release.wait(60)
        return "sent"

    model = Team({}, [ToolCall("send"), ToolCall("ask_user", {"question": "?"}), "done"])
    agent = Agent(model, tools=[send], evaluator=accept)
    interrupt_when(lambda: started)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        agent.pursue("it is sent")
    release.set()

    (summary,) = agent.goals.list()
    assert (summary.status, len(model.requests)) == ("interrupted", 1)
    assert summary.id in interrupt.value.__notes__[0]

    agent.resume(summary.id)
    assert agent.resume(summary.id, message="yes").status == "completed"
    unknown, _ = results(model.requests[-1])
    assert unknown.is_error and "unknown" in unknown.content and started == [1]


def test_ctrl_c_ends_a_check_s_processes(tmp_path):
    def sleepers():
        found = []
        for process in psutil.Process(os.getpid()).children(recursive=True):
            try:
                found += [process] * (process.cmdline() == ["sleep", "61"])
            except psutil.Error:
                continue
        seen.extend(found)
        return found

    seen, model = [], Team({})
    interrupt_when(sleepers)
    with pytest.raises(KeyboardInterrupt):
        Agent(model, workspace=tmp_path, evaluator="none").pursue("anything", checks=["sleep 61"])

    _, alive = psutil.wait_procs(seen, timeout=5)
    assert not [process for process in alive if process.status() != "zombie"] and not model.requests


def test_ctrl_c_in_a_child_loses_nothing():
    steps = []

    @tool(repeatable=True)
    async def step(number: int) -> str:
        steps.append(number)
        if steps == [1, 2]:
            await asyncio.sleep(60)
        return "ok"

    work = [ToolCall("step", {"number": 1}), ToolCall("step", {"number": 2}), "done"]
    model = Team({"root": [delegate("child"), "done"]}, work)
    agent = Agent(model, tools=[step], evaluator=accept, spawner=Spawner(reservation=5000))
    interrupt_when(lambda: len(steps) == 2)
    with pytest.raises(KeyboardInterrupt):
        agent.pursue("root")

    run = agent.resume(agent.goals.list()[0].id)

    assert [goal.status for goal in walk(run)] == ["completed"] * 2
    assert (steps, len(model.requests)) == ([1, 2, 2], 5)
    assert_at_rest(run)


@pytest.mark.anyio
async def test_of_an_interrupted_turn_the_finished_call_is_kept_and_the_unstarted_one_runs_once():
    ran, reached = [], asyncio.Event()

    @tool(exclusive=True)
    async def append(line: str) -> str:
        ran.append(line)
        if line == "B":
            reached.set()
            await asyncio.sleep(60)
        return f"added {line}"

    model = Team({}, [[ToolCall("append", {"line": line}) for line in "ABC"], "done"])
    agent = Agent(model, tools=[append], evaluator=accept)
    task = asyncio.create_task(agent.apursue("all are added", id="g"))
    await reached.wait()
    task.cancel()
    await asyncio.wait([task])

    await agent.aresume("g")

    assert ran == ["A", "B", "C"]
    assert [each.is_error for each in results(model.requests[-1])] == [False, True, False]


class Abort(BaseException):
    pass


@pytest.mark.parametrize("kind", [Abort, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("place", ["model", "evaluator"])
def test_an_exception_that_is_meant_to_stop_the_program_reaches_the_caller_and_loses_nothing(kind, place):
    once = [kind()]

    def at(here, result):
        if here == place and once:
            raise once.pop()
        return result

    async def evaluator(evaluation):
        return at("evaluator", await accept(evaluation))

    agent = Agent(Team({}, lambda request: at("model", "done")), evaluator=evaluator)
    with pytest.raises(kind):
        agent.pursue("anything", id="g")

    assert agent.goals.get("g").status == "interrupted"
    assert agent.resume("g").status == "completed"
