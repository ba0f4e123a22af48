"""Workers as processes, which are killed, frozen and told to stop, on a server that is restarted."""

import signal
from contextlib import closing

import pytest

from goalagent import Spawner
from goalagent.base.prompts import prompt
from goalagent.runtime.cluster import MAX_TAKEOVERS
from goalagent.store import postgres
from tests.durability.errands import (
    assert_books_closed,
    assert_two_are_admitted,
    errand,
    gate,
    make_agent,
    note,
    results,
    sub,
    think,
    until,
)
from tests.durability.fixtures import Relay


@pytest.fixture
def start_worker(postgres_url, log, processes):
    def start(*options, store=postgres_url, lease=1):
        environment = {"GOALAGENT_STORE": store, "ERRAND_LOG": str(log.folder), "ERRAND_LEASE": str(lease)}
        return processes.goalagent("worker", "tests.cluster.served:agent", *options, env=environment)

    return start


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_another_worker_takes_over(new_agent, start_worker, serve, log, fate):
    agent, first = new_agent(), start_worker()
    children = errand("a", [note("A"), gate("tool"), note("C")]), errand("b", [think("model"), note("D")])
    id = agent.submit(errand("root", [*map(sub, children)])).id
    log.reached("tool", "model")
    first.send_signal(fate)
    log.open("tool"), log.open("model")
    serve(agent)
    run = agent.wait_for(id)
    assert results(agent, run.children[0].id) == ["noted A", prompt("outcome_unknown"), "noted C"]
    asked = log.lines("asked")
    first.send_signal(signal.SIGCONT), first.terminate()
    assert "Traceback" not in first.communicate()[0]
    assert (run.status, sorted(log.lines("did"))) == ("completed", ["A", "C", "D"])
    assert (agent.goals.get(id), log.lines("asked")) == (run, asked)
    assert_books_closed(agent, id)


def test_sigterm_lets_the_call_in_flight_finish_and_leaves_the_rest_to_others(new_agent, start_worker, serve, log):
    agent, first = new_agent(), start_worker(lease=30)
    id = agent.submit(errand("root", gate("g"), note("later"))).id
    log.reached("g")
    first.terminate()
    next(line for line in first.stdout if "draining" in line)
    log.open("g")
    assert first.wait() == 0
    assert (agent.goals.get(id).status, log.lines("asked")) == ("ready", ["root 0"])
    serve(agent)
    assert agent.wait_for(id).status == "completed"
    assert results(agent, id) == ["passed g", "noted later"]
    assert log.lines("asked") == ["root 0", "root 1", "root 2"]


def test_a_second_signal_cuts_the_call_off_and_still_hands_the_goal_on(new_agent, start_worker, log):
    agent, first = new_agent(), start_worker(lease=30)
    id = agent.submit(errand("root", gate("g"))).id
    log.reached("g")
    first.terminate()
    next(line for line in first.stdout if "draining" in line)
    first.terminate()
    assert (first.wait(15), agent.goals.get(id).status) == (0, "ready")


def test_a_step_that_ends_every_worker_is_given_up(new_agent, serve, log):
    agent = new_agent()
    id = agent.submit(errand("root", gate("g", repeatable=True))).id
    for count in range(1, MAX_TAKEOVERS + 1):
        worker = serve(agent)
        log.reached(*["g"] * count)
        worker.close()
    run = agent.wait_for(id)
    assert (run.status, "5 workers in a row stopped" in run.reason) == ("interrupted", True)
    log.open("g"), serve(agent), agent.resume(id)
    assert agent.wait_for(id).status == "completed"


def test_two_processes_admit_calls_only_as_the_budget_allows(new_agent, start_worker, serve, log):
    agent = new_agent(spawner=Spawner(concurrency=8))
    start_worker("--jobs", 4, lease=30), serve(agent, concurrency=4)
    agent.submit(lambda n: errand(f"i{n}", think("g")), items=range(8), id="race", max_tokens=40_000)
    assert_two_are_admitted(agent, log)
    log.open("g")
    assert agent.wait_for("race").status == "completed"
    assert_books_closed(agent, "race")


def test_work_goes_on_through_a_crash_of_the_server(own_server, start_worker, log):
    agent, worker = make_agent(own_server.url, log), start_worker(store=own_server.url, lease=30)
    busy = agent.submit(lambda n: errand(f"i{n}", *(note(f"{n}.{m}") for m in range(4))), items=range(20)).id
    held = agent.submit(errand("root", gate("g"))).id
    log.reached("g")
    until(lambda: log.lines("did"))
    own_server.control("restart")
    log.open("g")
    later = agent.submit(errand("later")).id
    assert [agent.wait_for(id).status for id in (busy, held, later)] == ["completed"] * 3
    assert sorted(log.lines("did")) == sorted(f"{n}.{m}" for n in range(20) for m in range(4))
    assert len(set(log.lines("asked"))) == len(log.lines("asked"))
    assert results(agent, held) == ["passed g"]
    assert_books_closed(agent, busy)
    worker.terminate()
    assert "Traceback" not in worker.communicate()[0]


def test_a_worker_that_lost_the_store_for_too_long_goes_on_by_itself(
    postgres_url, new_agent, serve, log, monkeypatch, caplog
):
    monkeypatch.setattr(postgres, "OUTAGE_SECONDS", 0.1)
    with closing(Relay(postgres_url)) as relay:
        agent = new_agent()
        worker = serve(agent, store=relay.url)
        id = agent.submit(errand("root", note("a"), gate("g"), note("b"))).id
        log.reached("g")
        relay.go_down()
        log.open("g")
        until(lambda: f"{id}: the store" in caplog.text)
        relay.down = False
        assert (agent.wait_for(id).status, log.lines("did"), log.lines("at")) == ("completed", ["a", "b"], ["g"])
        assert_books_closed(agent, id)
        worker.close()
