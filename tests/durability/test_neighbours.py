"""Other processes, while a run is live or its runner is frozen."""

import json
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from goalagent import Spawner, StateError, Workspace
from tests.durability.errands import (
    assert_books_closed,
    assert_two_are_admitted,
    call,
    errand,
    family,
    gate,
    make_agent,
    note,
    results,
    sub,
    think,
    until,
)

PURSUE = "-m", "tests.durability.runner", "pursue"


def test_a_live_run_can_be_read_and_paused_but_not_resumed(store_url, log, processes):
    goal = errand("root", sub(errand("child", note("a"), gate("g", repeatable=True))))
    runner = processes.start(*PURSUE, store_url, log.folder, "live", goal)
    agent = make_agent(store_url, log)
    log.reached("g")
    until(lambda: [each.status for each in family(agent.goals.get("live"))] == ["waiting", "running"])
    assert [each.id for each in agent.goals.list()] == ["live"]
    with pytest.raises(StateError, match="another runner is working on live"):
        agent.resume("live")
    agent.goals.pause("live")
    assert runner.communicate()[0] == "paused\n"
    log.open("g")
    assert (agent.resume("live").status, log.lines("did")) == ("completed", ["a"])


def test_a_cancel_from_another_process_reaches_the_whole_tree(store_url, log, processes):
    child = errand("child", sub(errand("grandchild", [think("g"), note("never")])))
    goal = errand("root", [sub(errand("finished")), sub(child), sub(errand("other", gate("h"), note("never")))])
    runner = processes.start(*PURSUE, store_url, log.folder, "tree", goal)
    agent = make_agent(store_url, log)
    log.reached("g", "h")
    until(lambda: agent.goals.get("tree").children[0].status == "completed")
    asked = log.lines("asked")
    agent.goals.cancel("tree")
    assert runner.communicate()[0] == "cancelled\n"
    goals = family(agent.goals.get("tree"))
    assert [each.status for each in goals] == ["cancelled", "completed", "cancelled", "cancelled", "cancelled"]
    assert (goals[1].output, log.lines("asked"), log.lines("did")) == ("finished done", asked, [])
    assert_books_closed(agent, "tree")


@pytest.mark.parametrize("frozen_in", [think("g"), gate("g")], ids=["model", "tool"])
def test_a_runner_that_was_frozen_and_replaced_can_neither_write_nor_start_a_tool(store_url, log, processes, frozen_in):
    goal = errand("root", [frozen_in, note("once")])
    runner = processes.start(*PURSUE, store_url, log.folder, "cold", goal, json.dumps({"lease_seconds": 0.6}))
    agent = make_agent(store_url, log)
    log.reached("g")
    freeze_between_writes(runner, store_url)
    log.open("g")
    run = agent.wait_for("cold")
    assert run.status == "interrupted"
    run = agent.resume("cold")
    stored = run, agent.goals.history("cold"), results(agent, "cold"), log.lines("asked")
    runner.send_signal(signal.SIGCONT)
    runner.communicate()
    assert (run.status, log.lines("did")) == ("completed", ["once"])
    assert (agent.goals.get("cold"), agent.goals.history("cold"), results(agent, "cold"), log.lines("asked")) == stored


def freeze_between_writes(runner, store_url):
    """SQLite has one write lock, which nothing can take from a frozen process."""
    while True:
        runner.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(runner.pid).status() == psutil.STATUS_STOPPED)
        if "://" in store_url:
            return
        try:
            with closing(sqlite3.connect(store_url, timeout=0)) as probe:
                probe.execute("BEGIN IMMEDIATE")
            return
        except sqlite3.OperationalError:
            runner.send_signal(signal.SIGCONT)


def test_a_command_does_not_outlive_its_runner(tmp_path, log, processes):
    (folder := tmp_path / "work").mkdir()
    goal = errand("root", call("run_command", command="echo $$ >> pids; sleep 600"))
    program = (
        "import sys; from goalagent import Workspace; from tests.durability.errands import *\n"
        "store, log, folder, goal = sys.argv[1:]\n"
        "make_agent(store, Log(log), workspace=Workspace(folder, shell=True, unconfined=True)).pursue(goal, id='shell')"
    )
    runner = processes.start("-c", program, tmp_path / "goals.db", log.folder, folder, goal)
    command = psutil.Process(int(until(lambda: (folder / "pids").exists() and (folder / "pids").read_text())))
    runner.kill(), runner.wait()
    until(lambda: not command.is_running() or command.status() == psutil.STATUS_ZOMBIE)
    agent = make_agent(tmp_path / "goals.db", log, workspace=Workspace(folder, shell=True, unconfined=True))
    assert agent.resume("shell").status == "completed"
    assert (folder / "pids").read_text() == f"{command.pid}\n"


def test_twenty_processes_share_one_new_sqlite_file(tmp_path, log, processes):
    program = (
        "import asyncio, multiprocessing, sys; from tests.durability.errands import *\n"
        "store, log, goal = sys.argv[1:]\n"
        "make_agent(':memory:', Log(log))\n"
        "def work():\n"
        "    start.wait()\n"
        "    asyncio.run(make_agent(store, Log(log)).apursue(goal))\n"
        "forking = multiprocessing.get_context('fork'); start = forking.Barrier(20)\n"
        "for each in [forking.Process(target=work) for _ in range(20)]: each.start()"
    )
    goal = errand("root", note("a"), sub(errand("child", note("b"))))
    assert processes.start("-c", program, tmp_path / "goals.db", log.folder, goal).communicate()[0] == ""
    assert [each.status for each in make_agent(tmp_path / "goals.db", log).goals.list()] == ["completed"] * 20
    assert sorted(log.lines("did")) == ["a"] * 20 + ["b"] * 20


def test_eight_children_that_call_at_once_are_admitted_only_as_the_budget_allows(store_url, log):
    """A call's hold is its input and an output cap of 16,384 tokens, so 40,000 has room for two."""
    agent = make_agent(store_url, log, spawner=Spawner(concurrency=8))
    with ThreadPoolExecutor() as threads:
        running = threads.submit(
            agent.map, range(8), lambda n: errand(f"i{n}", think("g")), id="race", max_tokens=40_000
        )
        try:
            assert_two_are_admitted(agent, log)
        finally:
            log.open("g")
    assert running.result().status == "completed"
    assert_books_closed(agent, "race")
