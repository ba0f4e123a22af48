import asyncio
import sys

import psutil
import pytest

from goalagent import Agent, Goals, InvalidValueError, NamedAgent, ScriptedModel, ToolCall, Workspace
from goalagent.integrations.command import CommandWorker


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def agent_for(command, workspace, evaluator="none", **options):
    return Agent(worker=CommandWorker(command, **options), evaluator=evaluator, workspace=workspace)


def test_each_attempt_gets_the_goal_and_only_the_latest_feedback(folder):
    command = "echo x >> count; n=$(wc -l < count); cat > ../input$n; echo answer $n; echo noise >&2"
    check = 'n=$(cat count | wc -l); echo "have $n lines"; [ $n = 3 ]'
    run = agent_for(command, folder).pursue("count has three lines", task="Add a line: é", checks=check)
    assert (run.status, run.attempts, run.output, run.usage.tokens) == ("completed", 3, "answer 3", 0)
    last = (folder.parent / "input3").read_text()
    assert last.count("count has three lines") == 1
    assert "Add a line: é" in last and "answer 2" in last and "have 2 lines" in last
    assert "have 1 lines" not in last


def test_a_message_from_the_user_is_repeated_in_later_attempts(folder):
    agent = agent_for("echo x >> count; cat > ../input", folder)
    run = agent.pursue("three lines", checks="[ $(cat count | wc -l) = 3 ]", max_attempts=1)
    assert agent.resume(run.id, message="use tabs", max_attempts=5).status == "completed"
    assert (folder.parent / "input").read_text().count("use tabs") == 1


def test_what_it_prints_is_no_proof(folder):
    criterion = {"requirement": "tests pass", "about": "world", "quote": "12 passed in 0.3s", "met": True}
    judge = ScriptedModel(lambda _: {"criteria": [criterion], "reason": "they pass", "outcome": "complete"})
    run = agent_for("echo 12 passed in 0.3s", folder, judge).pursue("the tests pass")
    assert run.status == "blocked"
    assert "only the agent's word" in run.reason


def test_a_silent_command_runs_once(folder):
    run = agent_for("echo x >> count", folder).pursue("count exists", checks="test -f count")
    assert (run.status, (folder / "count").read_text()) == ("completed", "x\n")


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ("no-such-agent -p", "interrupted", "could not be started (exit status 127)"),
        ("echo not logged in >&2; exit 3", "interrupted", "failed (exit status 3): not logged in"),
        ("sleep 30", "limited", "stopped after 1 seconds"),
    ],
)
def test_a_failure_is_a_stop_that_can_be_resumed(folder, body, status, said):
    (script := folder.parent / "agent.sh").write_text(body)
    run = agent_for("sh ../agent.sh", folder, timeout_seconds=1).pursue("done exists", checks="test -f done")
    assert run.status == status and said in run.reason
    script.write_text("touch done")
    worker = CommandWorker(Goals().settings(run.id).recipe.worker)
    assert Agent.of_run(run.id, worker=worker).resume(run.id).status == "completed"


def test_it_has_the_keys_but_they_are_not_recorded_and_the_store_is_withheld(folder, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-key-0123456789")
    monkeypatch.setenv("GOALAGENT_STORE", str(folder.parent / "goals.db"))
    command = 'echo "$ANTHROPIC_API_KEY ${GOALAGENT_STORE:-no store}" | tee ../seen'
    run = agent_for(command, folder).pursue("checks have no key", checks='[ -z "$ANTHROPIC_API_KEY" ]')
    assert (folder.parent / "seen").read_text() == "made-up-key-0123456789 no store\n"
    assert run.output == "[redacted] no store"


def test_output_is_bounded_on_both_streams(folder):
    command = f"{sys.executable} -c \"import sys; print('e' * 9**7, file=sys.stderr); print('o' * 9**7 + 'end')\""
    run = agent_for(command, folder).pursue("anything", checks="true")
    assert len(run.output) < 31_000 and run.output.endswith("oend")


def test_a_protected_file_is_put_back(folder):
    (folder / "check.sh").write_text("exit 1")
    run = agent_for("echo true > check.sh", Workspace(folder, protect="check.sh")).pursue("ok", checks="sh check.sh")
    assert (run.status, (folder / "check.sh").read_text()) == ("blocked", "exit 1")


@pytest.mark.parametrize("rule", [{"read_only": True}, {"hide": "secret"}])
def test_a_rule_that_cannot_be_enforced_is_refused(folder, rule):
    run = agent_for("touch ran", Workspace(folder, **rule)).pursue("ok", checks="true")
    assert "cannot be enforced" in run.reason
    assert not (folder / "ran").exists()


def test_a_child_that_was_handed_nothing_does_not_run_it(folder):
    call = ToolCall("delegate_subgoal", {"objective": "write it", "agent": "coder", "tools": []})
    agents = {"coder": NamedAgent(worker=CommandWorker("touch ran"))}
    agent = Agent(ScriptedModel([call, "done"]), evaluator="none", workspace=folder, agents=agents)
    assert agent.pursue("ok", checks="true").children[0].status == "failed"
    assert not (folder / "ran").exists()


@pytest.mark.anyio
async def test_its_processes_end_with_the_runner(folder):
    agent = agent_for("sleep 60 & echo $! > new; mv new pid; wait", folder)
    task = asyncio.create_task(agent.apursue("ok", checks="true", id="cut"))
    while not (folder / "pid").exists():
        await asyncio.sleep(0.02)
    sleeper = psutil.Process(int((folder / "pid").read_text()))
    task.cancel()
    await asyncio.wait([task])
    assert not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE
    assert (await agent.goals.aget("cut")).status == "interrupted"


@pytest.mark.parametrize(("command", "seconds"), [(" ", 1), ("agent", 0), (["agent"], 1)])
def test_bad_arguments_are_refused(command, seconds):
    with pytest.raises(InvalidValueError):
        CommandWorker(command, timeout_seconds=seconds)


def test_a_runs_max_time_takes_the_place_of_the_default_limit(folder, monkeypatch):
    monkeypatch.setattr("goalagent.integrations.command._TIMEOUT_SECONDS", 0.1)
    agent = agent_for("sleep 0.5; touch done", folder)
    run = agent.pursue("done exists", checks="test -f done")
    assert run.status == "limited" and "--max-time" in run.reason
    assert agent.resume(run.id, max_time=60).status == "completed"
