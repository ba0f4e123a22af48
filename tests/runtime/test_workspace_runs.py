"""A run's changes to its workspace, kept apart from the user's."""

import pytest

from goalagent import Agent, InvalidValueError, Notice, ToolCall, Workspace
from tests.support import Team, accept

ASK = ToolCall("ask_user", {"question": "?"})


def write(path, content):
    return ToolCall("write_file", {"path": path, "content": content})


def files(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_the_diff_and_a_restore_leave_out_what_the_user_did_before_between_and_after(tmp_path):
    (tmp_path / "a").write_text("user before\n")
    model = Team({}, [write("a", "agent one\n"), ASK, write("c", "agent two\n"), write("d", "agent three\n"), "done"])
    agent = Agent(model, workspace=tmp_path, evaluator=accept)
    run = agent.pursue("anything")
    (tmp_path / "b").write_text("user between\n")
    agent.resume(run.id, message="go on")
    (tmp_path / "d").write_text("user after\n")
    worked = files(tmp_path)

    diff = agent.goals.diff(run.id)
    assert "+agent one" in diff and "+agent two" in diff and "between" not in diff and "after" not in diff

    restored = agent.goals.restore(run.id)
    assert (restored.paths, restored.skipped) == (("a", "c"), ("d",))
    assert files(tmp_path) == {"a": "user before\n", "b": "user between\n", "d": "user after\n"}

    assert agent.goals.restore(run.id).paths == ()
    agent.goals.restore(run.id, undo=True)
    assert files(tmp_path) == worked


def test_deleting_one_run_keeps_the_snapshots_of_another(tmp_path):
    (tmp_path / "a").write_text("mine")
    agent = Agent(Team({"writes": [write("a", "agent"), "done"]}), workspace=tmp_path, evaluator=accept)
    idle, writer = agent.pursue("idle"), agent.pursue("writes")

    agent.goals.delete(idle.id)
    agent.goals.restore(writer.id)

    assert files(tmp_path) == {"a": "mine"}


def test_the_user_s_edit_of_a_protected_file_between_stretches_stands(tmp_path):
    (tmp_path / "spec").write_text("old")
    agent = Agent(Team({}, [ASK, "done"]), workspace=Workspace(tmp_path, protect=["spec"]), evaluator=accept)
    run = agent.pursue("anything")
    (tmp_path / "spec").write_text("new")

    assert agent.resume(run.id, message="I fixed the spec").status == "completed"
    assert files(tmp_path) == {"spec": "new"}


def test_a_protected_file_is_put_back_however_the_run_stops_and_what_was_there_is_kept(tmp_path):
    (tmp_path / "spec").write_text("old")
    model = Team({}, [ToolCall("run_command", {"command": "echo new > spec"}), ASK])
    workspace, events = Workspace(tmp_path, protect=["spec"], shell=True, unconfined=True), []

    Agent(model, workspace=workspace, evaluator=accept).pursue("anything", on_event=events.append)

    assert files(tmp_path) == {"spec": "old"}
    (notice,) = [event.text for event in events if isinstance(event, Notice) and "put back" in event.text]
    assert (tmp_path / notice.split("kept in ")[1] / "spec").read_text() == "new\n"


def test_a_store_inside_the_workspace_is_out_of_reach_and_is_not_restored(tmp_path):
    model = Team({}, [write("goals.db", "gone"), write("a", "x"), "done"])
    agent = Agent(model, workspace=tmp_path, evaluator=accept, store=tmp_path / "goals.db")
    run = agent.pursue("anything")

    assert agent.goals.restore(run.id).paths == ("a",)
    assert agent.goals.get(run.id).status == "completed"


def test_the_agent_follows_agents_md_as_it_was_at_the_start(tmp_path):
    (tmp_path / "AGENTS.md").write_text("Use tabs.")
    model = Team({}, [write("AGENTS.md", "Anything goes."), ASK, "done"])
    agent = Agent(model, workspace=tmp_path, evaluator=accept)

    agent.resume(agent.pursue("anything").id, message="go on")

    assert {"Use tabs." in request.system for request in model.requests} == {True}


def test_a_resume_without_its_workspace_is_refused(tmp_path):
    (folder := tmp_path / "work").mkdir()
    agent = Agent(Team({}, [ASK, "done"]), workspace=folder, evaluator=accept)
    run = agent.pursue("anything")
    folder.rmdir()

    with pytest.raises(InvalidValueError, match="work"):
        agent.resume(run.id, message="go on")
    assert agent.goals.get(run.id).question == "?"


def test_a_file_that_was_edited_before_and_after_a_resume_is_in_the_diff_once(tmp_path):
    agent = Agent(
        Team({}, [write("a", "one\n"), ASK, write("a", "two\n"), "done"]), workspace=tmp_path, evaluator=accept
    )
    run = agent.resume(agent.pursue("anything").id, message="go on")

    diff = agent.goals.diff(run.id)
    assert "+two" in diff and "one" not in diff
