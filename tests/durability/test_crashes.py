"""kill -9, at every commit and at random times."""

import os
import random
import signal
import subprocess
import time
from collections import Counter

import pytest

from goalagent import Store
from goalagent.base.prompts import prompt
from tests.durability.errands import (
    Log,
    assert_books_closed,
    call,
    errand,
    family,
    gate,
    make_agent,
    note,
    results,
    sub,
)

RUNNER = "-m", "tests.durability.runner"
UNKNOWN = prompt("outcome_unknown")
TREE = errand(
    "root",
    [note("r1"), note("r2")],
    [sub(errand("a", note("a1"), sub(errand("aa")))), sub(errand("bad", call("refuse")))],
)
NOTES = {"root": ["r1", "r2"], "a": ["a1"]}
ENDINGS = [("completed", "root done"), ("completed", "a done"), ("completed", "aa done"), ("failed", None)]
TURNS = [3, 3, 1, 0]


def name_of(goal):
    return goal.condition.split('"')[1]


def assert_as_if_undisturbed(agent, run, log):
    goals = family(run)
    assert [(each.status, each.output) for each in goals] == ENDINGS
    assert [each.turns for each in goals] == TURNS
    assert {each.attempts for each in goals} == {1}
    assert_books_closed(agent, run.id)
    done = Counter(log.lines("did"))
    for goal in goals:
        for text, result in zip(NOTES.get(name_of(goal), ()), results(agent, goal.id), strict=False):
            assert (result, done[text]) in ((f"noted {text}", 1), (UNKNOWN, 1), (UNKNOWN, 0))


@pytest.mark.parametrize(
    ("store_url", "moment"), [("sqlite", "before"), ("sqlite", "after"), ("postgres", "before")], indirect=["store_url"]
)
def test_a_tree_that_is_killed_at_each_commit_in_turn_ends_as_if_undisturbed(store_url, tmp_path, processes, moment):
    crashes = processes.start(*RUNNER, "crash", store_url, tmp_path, moment, TREE)
    output = crashes.communicate()[0]
    assert crashes.returncode == 0, output
    undisturbed = int(output.split()[-1])
    assert undisturbed > 30
    with Store(store_url) as store:
        for number in range(undisturbed, 0, -1):
            log, id = Log(tmp_path / f"run{number}"), f"run{number}"
            agent, asked = make_agent(store, log), len(log.lines("asked"))
            if (moment, number) == ("before", 1):
                assert id not in [each.id for each in agent.goals.list(1000)] and not asked
                continue
            before = family(agent.goals.get(id))
            run = agent.resume(id)
            assert_as_if_undisturbed(agent, run, log)
            recorded = {f"{name_of(goal)} {turn}" for goal in before for turn in range(goal.turns)}
            recorded |= {"bad 0" for goal in before if "the provider refuses" in goal.reason}
            assert recorded.isdisjoint(log.lines("asked")[asked:]), number
            assert {each.id for each in before} <= {each.id for each in family(run)}
            if number == undisturbed:
                assert (sorted(log.lines("did")), len(log.lines("asked"))) == (["a1", "r1", "r2"], sum(TURNS) + 1)
                least = run.usage.tokens
            # Only a call that was in flight costs more, being charged its whole hold.
            assert run.usage.tokens == pytest.approx(least, rel=0.2) or before[0].budget.held.tokens


def test_a_tree_that_is_killed_again_and_again_at_random_times(store_url, tmp_path, processes):
    runner = processes.start(*RUNNER, "serve", store_url, tmp_path, TREE, stdin=subprocess.PIPE, bufsize=1)
    times, midway = random.Random(9), 0
    with Store(store_url) as store:
        for id in ("one", "two", "three"):
            agent = make_agent(store, log := Log(tmp_path / id))
            for _ in range(4):
                print(id, file=runner.stdin)
                pid, asked = int(runner.stdout.readline()), len(log.lines("asked"))
                deadline = time.monotonic() + 1
                while len(log.lines("asked")) == asked and time.monotonic() < deadline:
                    time.sleep(0.002)
                time.sleep(times.uniform(0, 0.04))
                os.kill(pid, signal.SIGKILL)
                assert runner.stdout.readline() == "ended\n"
                midway += any(each.id == id and each.status == "interrupted" for each in agent.goals.list())
            assert_as_if_undisturbed(agent, agent.pursue(TREE, id=id), log)
    assert midway >= 3


@pytest.mark.parametrize("repeatable", [False, True])
def test_of_a_batch_only_the_call_that_was_cut_off_is_in_doubt(store_url, log, processes, repeatable):
    goal = errand("root", [note("A"), gate("B", repeatable=repeatable), note("C")])
    runner = processes.start(*RUNNER, "pursue", store_url, log.folder, "batch", goal)
    log.reached("B")
    runner.kill(), runner.wait()
    log.open("B")
    agent = make_agent(store_url, log)
    assert agent.goals.get("batch").status == "interrupted"
    assert agent.resume("batch").status == "completed"
    assert results(agent, "batch") == ["noted A", "passed B" if repeatable else UNKNOWN, "noted C"]
    assert (log.lines("did"), log.lines("at")) == (["A", "C"], ["B"] * (1 + repeatable))
    assert log.lines("asked") == ["root 0", "root 1"]


def test_a_parent_finds_the_same_children_after_a_kill(store_url, log, processes):
    midway = errand("midway", note("1"), note("2"), gate("g", repeatable=True))
    goal = errand("root", [sub(errand("finished", note("0"))), sub(midway)])
    runner = processes.start(*RUNNER, "pursue", store_url, log.folder, "tree", goal)
    agent = make_agent(store_url, log)
    log.reached("g")
    while (before := agent.goals.get("tree")).children[0].status != "completed":
        time.sleep(0.01)
    runner.kill(), runner.wait()
    log.open("g")
    run = agent.resume("tree")
    assert [each.id for each in run.children] == [each.id for each in before.children]
    assert (run.status, run.children[0].usage) == ("completed", before.children[0].usage)
    assert sorted(log.lines("did")) == ["0", "1", "2"]
    assert set(Counter(log.lines("asked")).values()) == {1}
    assert run.usage.tokens == pytest.approx(agent.pursue(goal).usage.tokens, rel=0.02)
    assert_books_closed(agent, "tree")
