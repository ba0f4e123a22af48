"""What a goal can do locally, done by workers."""

import shutil

import pytest
from pydantic import BaseModel, field_validator

from goalagent import (
    Agent,
    AlreadyExistsError,
    Engine,
    Goals,
    InvalidValueError,
    NotFoundError,
    NotYet,
    ScriptedModel,
    Spawner,
    StateError,
    Workspace,
)
from goalagent.base.calls import run_sync
from goalagent.runtime.cluster import hand_back
from goalagent.runtime.opening import Resumption
from tests.durability.errands import (
    assert_books_closed,
    call,
    errand,
    family,
    gate,
    make_agent,
    note,
    sub,
    until,
)


def sql(store, statement):
    return run_sync(_sql(store, statement))


async def _sql(store, statement):
    return await store.write(lambda tx: tx.execute(statement, ()).fetchall())


def test_a_deep_tree_finishes_on_one_place_since_parked_parents_hold_none(new_agent, serve, log):
    agent = new_agent(spawner=Spawner(reservation=2000))
    deep = errand("root", [sub(errand("a", sub(errand("aa", note("aa"))))), sub(errand("b", note("b")))], note("root"))
    submitted = agent.submit(deep)
    assert (submitted.status, log.lines("asked")) == ("ready", [])
    serve(agent, concurrency=1)
    run = agent.wait_for(submitted.id)
    assert [each.output for each in family(run)] == ["root done", "a done", "aa done", "b done"]
    assert sorted(log.lines("did")) == ["aa", "b", "root"]
    assert len(set(log.lines("asked"))) == len(log.lines("asked"))
    assert_books_closed(agent, run.id)
    until(lambda: not sql(agent.store, "SELECT 1 FROM procrastinate_jobs"))


def test_a_fan_out_is_shared_by_two_workers(new_agent, serve, log):
    agent = new_agent(spawner=Spawner(concurrency=4))
    serve(agent, concurrency=1), serve(agent, concurrency=1)
    id = agent.submit(lambda n: errand(f"i{n}", gate(f"g{n}") if n < 2 else note(str(n))), items=range(9)).id
    log.reached("g0", "g1")
    log.open("g0"), log.open("g1")
    assert agent.wait_for(id).output == [f"i{n} done" for n in range(9)]


def test_a_child_that_fails_is_reported_to_its_parent(new_agent, serve):
    serve(agent := new_agent())
    run = agent.wait_for(agent.submit(errand("root", sub(errand("bad", call("refuse"))))).id)
    assert (run.status, run.children[0].status) == ("completed", "failed")
    assert "the provider refuses this" in run.children[0].reason
    (report,) = agent.goals.evidence(run.id)["observations"]
    assert report["is_error"] and "not achieved" in report["claim"]


def test_submitting_an_id_again_does_no_work_twice(new_agent, serve, log):
    agent, goal = new_agent(), errand("root", note("once"))
    agent.submit(goal, id="same"), agent.submit(goal, id="same")
    with pytest.raises(AlreadyExistsError, match="another condition"):
        agent.submit(errand("other"), id="same")
    serve(agent)
    assert agent.pursue(goal, id="same").status == agent.submit(goal, id="same").status == "completed"
    assert log.lines("did") == ["once"]


def test_an_approval_in_a_child_rests_the_tree_and_resume_hands_it_back(new_agent, serve, log):
    agent = new_agent(approve=["note"])
    worker = serve(agent)
    run = agent.wait_for(agent.submit(errand("root", sub(errand("child", note("risky"))))).id)
    assert (run.status, [each.name for each in run.pending]) == ("blocked", ["note"])
    worker.close()
    assert agent.resume(run.id, approve=True).status == "ready"
    assert log.lines("did") == []
    with pytest.raises(StateError, match="another runner is working"):
        agent.resume(run.id)
    serve(agent)
    assert (agent.wait_for(run.id).status, log.lines("did")) == ("completed", ["risky"])


def test_a_budget_that_runs_dry_is_raised_from_outside(new_agent, serve):
    serve(agent := new_agent())
    run = agent.wait_for(agent.submit(errand("root", *map(note, "abcdefgh")), max_tokens=6000).id)
    assert (run.status, run.limit) == ("limited", "max_tokens")
    with pytest.raises(InvalidValueError, match="a dollar limit needs a price"):
        run_sync(hand_back(agent.store, run.id, Resumption(max_cost=5)))
    agent.resume(run.id, max_tokens=500_000)
    assert agent.wait_for(run.id).status == "completed"


def test_max_time_stops_every_goal_and_workers_see_it_raised(new_agent, serve, log, caplog):
    caplog.set_level("INFO", "goalagent.worker")
    serve(agent := new_agent())
    goal = errand("root", [sub(errand(name, gate("slow", repeatable=True))) for name in "ab"])
    run = agent.wait_for(agent.submit(goal, max_time=1).id)
    assert (run.status, run.reason) == ("limited", "max_time (1 seconds) is used up")
    until(lambda: f"{run.id} is limited: max_time" in caplog.text)
    log.open("slow")
    agent.resume(run.id)
    assert agent.wait_for(run.id).limit == "max_time"
    agent.resume(run.id, max_time=600)
    assert agent.wait_for(run.id).status == "completed"


def test_pause_resume_and_delete(new_agent, serve, log):
    serve(agent := new_agent())
    id = agent.submit(errand("root", sub(errand("child", gate("g", repeatable=True))))).id
    log.reached("g")
    assert agent.wait_for(id, timeout=0.05).status in ("running", "waiting")
    with pytest.raises(StateError, match="pause or cancel"):
        agent.goals.delete(id)
    agent.goals.pause(id)
    assert [each.status for each in family(agent.wait_for(id))] == ["paused", "paused"]
    log.open("g")
    agent.resume(id)
    assert agent.wait_for(id).status == "completed"
    agent.goals.delete(id)
    with pytest.raises(NotFoundError):
        agent.wait_for(id)


def test_a_goal_that_no_worker_took_can_be_cancelled_and_deleted(new_agent, caplog):
    agent = new_agent(name="nobody")
    id = agent.submit(errand("root")).id
    assert "no worker is serving the agent nobody" in caplog.text
    assert agent.goals.cancel(id).status == "cancelled"
    agent.goals.delete(id)
    assert agent.goals.list() == []


@pytest.mark.parametrize("through", ["goals", "engine"])
def test_cancelling_a_child_from_outside_wakes_its_parent(new_agent, serve, through):
    agent = new_agent()
    worker = serve(agent, concurrency=1)
    id = agent.submit(errand("root", sub(errand("child", gate("never"))))).id
    child = until(lambda: [each for each in agent.goals.get(id).children if each.status == "running"])[0]
    worker.close()
    if through == "goals":
        Goals(agent.store).cancel(child.id)
        assert (id,) in sql(agent.store, "SELECT args ->> 'id' FROM procrastinate_jobs WHERE status = 'todo'")
    else:
        run_sync(Engine(agent.store).cancel(child.id))
    serve(agent)
    assert [each.status for each in family(agent.wait_for(id))] == ["completed", "cancelled"]


def test_a_lost_job_is_delivered_again(new_agent, serve):
    agent = new_agent()
    id = agent.submit(errand("root")).id
    assert len(sql(agent.store, "DELETE FROM procrastinate_jobs RETURNING id")) == 1
    serve(agent)
    assert agent.wait_for(id).status == "completed"


def test_the_job_of_a_worker_that_is_gone_is_cleared(new_agent, serve):
    agent = new_agent()
    id = agent.submit(errand("root")).id
    sql(agent.store, "UPDATE procrastinate_jobs SET status = 'doing' RETURNING id")
    serve(agent)
    assert agent.wait_for(id).status == "completed"
    until(lambda: not sql(agent.store, "SELECT 1 FROM procrastinate_jobs"))


looks = []


def not_yet():
    looks.append(1)
    if len(looks) == 1:
        raise NotYet("the job is still running")
    return True


def test_an_offered_check_runs_and_its_timer_wakes_the_goal(new_agent, serve, log):
    looks.clear()
    serve(agent := new_agent(offers=[not_yet]))
    assert agent.wait_for(agent.submit(errand("root"), checks=[not_yet]).id).status == "completed"
    assert (len(looks), log.lines("asked")) == (2, ["root 0"])


def test_a_check_that_workers_would_lack_is_refused_and_never_skipped(new_agent, serve):
    with pytest.raises(InvalidValueError, match=r"offer it with Agent\(offers=\[not_yet\]\)"):
        new_agent().submit(errand("root"), checks=[not_yet])
    agent = new_agent(name="shop", offers=[not_yet])
    assert agent.goals.list() == []
    serve(new_agent(name="shop"))
    run = agent.wait_for(agent.submit(errand("root"), checks=[not_yet]).id)
    assert run.status == "interrupted"
    assert "does not offer the function check not_yet" in run.reason


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def even(cls, number):
        assert number % 2 == 0
        return number


def test_the_validators_of_an_output_type_run_on_workers_or_it_is_refused(new_agent, shared, serve):
    with pytest.raises(InvalidValueError, match="validators of the output type"):
        new_agent().submit(errand("root"), output_type=Even)
    agent = Agent(ScriptedModel([{"number": 3}, {"number": 4}]), evaluator="none", store=shared, offers=[Even])
    serve(agent)
    id = agent.submit("a number is chosen", output_type=Even, checks=["true"]).id
    assert agent.wait_for(id).output == Even(number=4)


@pytest.mark.parametrize("other", [{"name": "other"}, {"instructions": "Be brief."}, {"tools": []}])
def test_a_worker_leaves_the_goals_of_another_agent(new_agent, serve, other):
    mine, theirs = new_agent(), new_agent(**other)
    waiting = theirs.submit(errand("theirs")).id
    serve(mine, concurrency=1)
    assert mine.wait_for(mine.submit(errand("mine")).id).status == "completed"
    assert theirs.goals.get(waiting).status == "ready"


def test_an_outside_worker_that_could_delegate_is_refused(shared, serve):
    class Outside:
        tool_names = ()

        async def attempt(self, session):
            return "done"

    with pytest.raises(InvalidValueError, match="cannot delegate on a cluster"):
        Agent(worker=Outside(), evaluator="none", store=shared).submit("it is done", checks=["true"])
    serve(agent := Agent(worker=Outside(), evaluator="none", store=shared, spawner=Spawner(max_depth=0)))
    assert agent.wait_for(agent.submit("it is done", checks=["true"]).id).output == "done"


def test_a_store_that_workers_cannot_share_is_refused(tmp_path, log):
    agent = make_agent(tmp_path / "goals.db", log)
    with pytest.raises(InvalidValueError, match="need a PostgreSQL store"):
        agent.submit(errand("root"))
    assert agent.goals.list() == []


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "kept.txt").write_text("original\n")
    return folder


def write(path):
    return call("write_file", path=path, content="by the agent\n")


def test_snapshots_leave_out_what_the_user_did_while_the_run_rested(new_agent, serve, folder):
    serve(agent := new_agent(workspace=Workspace(folder, protect=["kept.txt"])))
    id = agent.submit(errand("root", write("one.txt"), call("ask_user", question="More?"), write("two.txt"))).id
    assert agent.wait_for(id).question == "More?"
    (folder / "kept.txt").write_text("by the user\n")
    agent.resume(id, message="yes")
    assert agent.wait_for(id).status == "completed"
    assert "by the user" not in agent.goals.diff(id)
    assert agent.goals.restore(id).paths == ("one.txt", "two.txt")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"kept.txt": "by the user\n"}


@pytest.mark.parametrize("lacking", ["workspace", "run's snapshots"])
def test_a_worker_without_the_workspace_says_so(new_agent, serve, folder, tmp_path, monkeypatch, log, lacking):
    agent = new_agent(workspace=folder)
    id = agent.submit(errand("root", write("one.txt"))).id
    with monkeypatch.context() as elsewhere:
        if lacking == "workspace":
            shutil.move(folder, tmp_path / "away")
        else:
            elsewhere.setenv("GOALAGENT_HOME", str(tmp_path / "another-home"))
        serve(agent)
        run = agent.wait_for(id)
    assert (run.status, log.lines("asked")) == ("interrupted", [])
    assert f"lacks the {lacking}" in run.reason and str(folder) in run.reason
    if lacking == "workspace":
        shutil.move(tmp_path / "away", folder)
    agent.resume(id)
    assert agent.wait_for(id).status == "completed"
    assert "+by the agent" in agent.goals.diff(id)


def test_a_worker_without_a_checks_program_spends_nothing(new_agent, serve, folder, tmp_path, log):
    (program := tmp_path / "verify").write_text("#!/bin/sh\n")
    program.chmod(0o755)
    agent = new_agent(workspace=folder)
    id = agent.submit(errand("root", write("one.txt")), checks=[str(program)]).id
    program.unlink()
    serve(agent)
    run = agent.wait_for(id)
    assert (run.status, log.lines("asked")) == ("interrupted", [])
    assert f"needs {program}" in run.reason
