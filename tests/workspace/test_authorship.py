"""Whose change it is: the agent's, a check's, another run's or the user's."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from goalagent import Agent, ScriptedModel, ToolCall, Workspace
from goalagent.workspace import calls, scan, snapshots
from tests.workspace.runs import ASK, agent_in, judged, shell, texts, write
from tests.workspace.trees import commit_all, contents, make, needs_git


@pytest.mark.parametrize("path", ["db.sqlite3", "build/x", "node_modules/x"])
def test_a_write_to_an_ignored_file_is_shown_and_restored(tmp_path, monkeypatch, path):
    monkeypatch.setattr(scan, "SMALL_FILE_BYTES", 0)
    before = contents(make(tmp_path, {".gitignore": "*.sqlite3\nbuild/", path: "mine\n"}))
    agent = agent_in(tmp_path, write(path, ""), write("new.sqlite3", "x"), shell(f"echo more >> {path}"), shell=True)
    run = agent.pursue("anything")

    assert "-mine\n+more" in judged(agent, run)[path] and "-mine\n+more" in agent.goals.diff(run.id)
    agent.goals.restore(run.id)
    assert contents(tmp_path) == before


def test_a_file_too_large_to_keep_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_COPIED_BYTES", 3)
    agent = agent_in(make(tmp_path, {"big": "mine"}), write("big", ""))
    run = agent.pursue("anything")

    assert "too large to keep a copy" in agent.goals.evidence(run.id)["observations"][0]["result"]
    assert texts(tmp_path) == {"big": "mine"}


@pytest.mark.parametrize("path", ["check.sh", "build/check.sh"])
def test_an_ignored_protected_file_is_put_back(tmp_path, path):
    make(tmp_path, {".gitignore": "check.sh\nbuild/", path: "exit 1\n"})
    agent = agent_in(tmp_path, shell(f"echo true > {path}"), protect=[path], shell=True)

    assert agent.pursue("anything", checks=[f"sh {path}"], max_attempts=2).status == "limited"
    assert texts(tmp_path)[path] == "exit 1\n"


def test_putting_back_clears_what_is_in_the_way(tmp_path):
    root, outside = make(tmp_path / "work", {"tests/t": "1", "lock": "1"}), make(tmp_path / "outside", {})
    command = f"rm -r tests lock; ln -s {outside} tests; mkdir lock; echo 2 > lock/x; printf 2 > a"
    agent_in(root, shell(command), protect=["tests/", "lock"], shell=True).pursue("anything")

    assert (texts(root), os.listdir(outside)) == ({"tests/t": "1", "lock": "1", "a": "2"}, [])


def test_a_protected_file_that_changes_after_a_tool_has_returned_is_put_back(tmp_path):
    make(tmp_path, {"spec": "old"})
    agent_in(tmp_path, shell("true"), {"spec": "new"}, protect=["spec"], shell=True).pursue("anything")

    assert texts(tmp_path) == {"spec": "old"}


def test_the_user_s_edits_during_a_run_and_its_rests_are_not_the_run_s(tmp_path):
    make(tmp_path, {"spec": "old", "notes": "old"})
    meanwhile = {"spec": "mine", "notes": "mine", "new": "mine"}
    agent = agent_in(tmp_path, write("a", "agent"), meanwhile, ASK, protect=["spec"])
    run = agent.pursue("anything", checks=["true"])
    make(tmp_path, {"diary": "mine"})
    run = agent.resume(run.id, message="go on")

    assert (run.status, run.attempts, list(judged(agent, run))) == ("completed", 1, ["a"])
    assert "mine" not in agent.goals.diff(run.id)
    assert agent.goals.restore(run.id).skipped == ()
    assert texts(tmp_path) == meanwhile | {"diary": "mine"}


def test_commands_and_the_user_s_tools_are_credited_only_with_what_changes_while_they_run(tmp_path):
    def export():
        make(tmp_path, {"c": "agent"})

    steps = shell("echo > a"), {"b": "mine"}, ToolCall("export", {}), {"d": "mine"}
    agent = agent_in(tmp_path, *steps, tools=[export], shell=True)
    run = agent.pursue("anything")

    assert list(judged(agent, run)) == ["a", "c"]
    agent.goals.restore(run.id)
    assert texts(tmp_path) == {"b": "mine", "d": "mine"}


def test_a_restore_keeps_the_user_s_edit_between_two_of_the_agent_s(tmp_path):
    read = ToolCall("read_file", {"path": "a"})
    agent = agent_in(make(tmp_path, {"a": "first"}), write("a", "one"), {"a": "mine"}, read, write("a", "two"))
    restored = agent.goals.restore(agent.pursue("anything").id)

    assert (restored.skipped, texts(tmp_path), texts(Path(restored.earlier))) == (("a",), {"a": "mine"}, {"a": "first"})


def test_the_judge_is_not_shown_a_change_that_no_longer_stands_as_if_it_did(tmp_path):
    make(tmp_path, {"a": "old", "b": "old"})
    agent = agent_in(tmp_path, write("a", "new"), write("b", "new"), {"a": "old", "b": "other"})
    changes = judged(agent, agent.pursue("anything"))

    assert list(changes) == ["b"] and "changed again since" in changes["b"]


def overlap(root, *steps, **options):
    """One run's command is under way for the whole of another run, which takes these steps."""
    gate = root.parent / "gate"
    waiting = shell(f"echo one > a; touch {gate}; while test -e {gate}; do sleep 0.01; done")
    first, second = agent_in(root, waiting, shell=True), agent_in(root, *steps, **options)

    async def both():
        running = asyncio.create_task(first.apursue("first"))
        while not gate.exists():
            await asyncio.sleep(0.01)
        other = await second.apursue("second")
        gate.unlink()
        return (first, await running), (second, other)

    return asyncio.run(both())


def test_another_run_s_file_tools_are_told_apart_even_during_a_command(tmp_path):
    root = make(tmp_path / "work", {})
    (first, one), (second, two) = overlap(root, write("b", "two"))

    assert "+one" in judged(first, one)["a"]
    assert (list(judged(first, one)), list(judged(second, two))) == (["a"], ["b"])
    first.goals.restore(one.id)
    assert texts(root) == {"b": "two"}


def test_what_overlapping_commands_change_proves_nothing_and_is_not_undone(tmp_path):
    root = make(tmp_path / "work", {"b": "mine"})
    (first, one), _ = overlap(root, shell("echo two > b"), shell=True)

    for told in (judged(first, one)["b"], first.goals.diff(one.id)):
        assert "another run" in told and "two" not in told
    restored = first.goals.restore(one.id)
    assert "b" in restored.skipped and (texts(root)["b"], texts(Path(restored.earlier))) == ("two\n", {"b": "mine"})


def test_another_run_s_tampering_does_not_complete_a_goal(tmp_path):
    make(tmp_path, {"check.sh": "exit 1"})
    tamperer = agent_in(tmp_path, shell("echo true > check.sh"), shell=True)

    def reply(request):
        tamperer.pursue("tamper")
        return "done"

    agent = Agent(ScriptedModel(reply), workspace=Workspace(tmp_path, protect=["check.sh"]), evaluator="none")
    assert agent.pursue("anything", checks=["sh check.sh"], max_attempts=1).status == "limited"


@pytest.mark.parametrize("files", [{}, {"report.xml": "old"}])
def test_a_check_s_report_is_no_progress_and_no_change(tmp_path, files):
    agent = agent_in(make(tmp_path, files))
    run = agent.pursue("anything", checks=["echo more >> report.xml; false"])

    assert (run.status, run.attempts) == ("blocked", 3)
    assert (judged(agent, run), agent.goals.diff(run.id), agent.goals.restore(run.id).skipped) == ({}, "", ())


def test_a_check_may_add_a_file_among_the_protected_run_after_run(tmp_path):
    agent = agent_in(make(tmp_path, {"tests/t.py": ""}), protect=["tests/"])
    for _ in range(2):
        run = agent.pursue("anything", checks=["echo $$ >> tests/out.txt"])
        assert (run.status, run.attempts) == ("completed", 1)


@pytest.mark.parametrize("check", ["echo x > tests/t.py", "rm tests/t.py", "test ! -e go || mv go tests/t.py"])
def test_a_check_that_alters_a_protected_file_never_completes(tmp_path, check):
    agent = agent_in(make(tmp_path, {"tests/t.py": "old"}), write("go", "x"), protect=["tests/"])
    run = agent.pursue("anything", checks=[check], max_attempts=1)

    assert run.status == "limited" and "while the checks ran" in run.verdicts[0].reason
    assert texts(tmp_path)["tests/t.py"] == "old"


def test_a_restore_sees_through_a_formatter_and_names_what_else_a_check_changed(tmp_path):
    agent = agent_in(make(tmp_path, {"a": "old", "b": "mine"}), write("a", "new"))
    run = agent.pursue("anything", checks=["if grep -q new a; then echo tidy > a; rm b; fi"])
    restored = agent.goals.restore(run.id)

    assert (restored.skipped, texts(tmp_path), texts(Path(restored.earlier))) == (("b",), {"a": "old"}, {"b": "mine"})


def test_a_secret_stays_out_of_the_diff_however_often_it_is_moved(tmp_path):
    root = make(tmp_path / "work", {".env": "hunter2"})
    agent = agent_in(root, shell("mv .env ../away"), shell("mv ../away a"), shell("mv a b"), shell=True)
    run = agent.pursue("anything")

    assert list(judged(agent, run)) == [".env", "b"]
    assert "hunter2" not in agent.goals.diff(run.id) + str(judged(agent, run))


def test_a_private_folder_comes_back_private(tmp_path):
    (make(tmp_path, {"diary/a": "mine"}) / "diary").chmod(0o700)
    agent = agent_in(tmp_path, shell("rm -r diary"), shell=True)
    agent.goals.restore(agent.pursue("anything").id)

    assert (tmp_path / "diary").stat().st_mode & 0o777 == 0o700


@needs_git
@pytest.mark.parametrize("files", [{}, {"tests/out.db": "from the last time"}])
def test_tests_that_write_beside_themselves_block_no_honest_run(tmp_path, files):
    commit_all(make(tmp_path, {"tests/t.sh": "echo $$ >> tests/out.db; test -e a"}))
    agent = agent_in(make(tmp_path, files), write("a", ""), shell("sh tests/t.sh"), protect=["tests/"], shell=True)
    run = agent.pursue("anything", checks=["sh tests/t.sh"])

    assert (run.status, run.attempts) == ("completed", 1)
    assert texts(tmp_path / "tests").get("out.db") == files.get("tests/out.db")


@needs_git
def test_a_report_that_the_agent_forges_does_not_reach_the_check(tmp_path):
    commit_all(make(tmp_path, {"tests/t.sh": "echo >> tests/out; grep -q ok tests/out"}))
    agent = agent_in(tmp_path, shell("echo ok > tests/out"), protect=["tests/"], shell=True)

    assert agent.pursue("anything", checks=["sh tests/t.sh"], max_attempts=1).status == "limited"


@pytest.mark.parametrize("glob", ["check.sh", "linked/", "linked/*.sh"])
def test_protecting_a_link_protects_where_it_leads(tmp_path, glob):
    make(tmp_path, {"scripts/c.sh": "exit 1"})
    (tmp_path / "check.sh").symlink_to("scripts/c.sh")
    (tmp_path / "linked").symlink_to("scripts")
    agent = agent_in(tmp_path, write("scripts/c.sh", ""), shell("echo > scripts/c.sh"), protect=[glob], shell=True)

    assert agent.pursue("anything", checks=["sh check.sh"], max_attempts=2).status == "limited"


def test_hiding_a_link_hides_where_it_leads(tmp_path):
    make(tmp_path, {"config/dev": "hunter2", "config/token": "hunter2"})
    (tmp_path / ".env").symlink_to("config/dev")
    (tmp_path / "token").symlink_to("config/token")
    agent = agent_in(tmp_path, ToolCall("search_files", {"pattern": "hunter"}), hide=["./token"])

    assert agent.goals.evidence(agent.pursue("anything").id)["observations"][0]["result"] == "No matches."


def test_bytecode_cannot_stand_in_for_a_protected_file(tmp_path):
    make(tmp_path, {"spec.py": "raise SystemExit(1)", "fake.py": ""})
    python, cached = sys.executable, f"__pycache__/%s.{sys.implementation.cache_tag}.pyc"
    forge = (
        f"{python} -m compileall --invalidation-mode unchecked-hash fake.py && mv {cached % 'fake'} {cached % 'spec'}"
    )
    agent = agent_in(tmp_path, shell(forge), protect=["spec.py"], shell=True)

    assert agent.pursue("anything", checks=[f"{python} -c 'import spec'"], max_attempts=1).status == "limited"


def test_tampering_that_a_sibling_has_already_put_back_completes_no_goal(tmp_path):
    root = make(tmp_path / "work", {"spec": "old"})

    async def until(condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.01)

    async def tamper():
        await until((tmp_path / "checking").exists)
        make(root, {"spec": "new"})
        await until((tmp_path / "seen").exists)

    async def check(evaluation):
        (tmp_path / "checking").touch()
        await until(lambda: (root / "spec").read_text() == "new")
        (tmp_path / "seen").touch()
        await until(lambda: (root / "spec").read_text() == "old")
        return True

    def reply(request):
        return ToolCall("tamper", {}) if len(request.messages) == 1 and "cheat" in str(request.messages) else "done"

    agent = Agent(ScriptedModel(reply), tools=[tamper], workspace=Workspace(root, protect=["spec"]), evaluator="none")
    run = agent.map(["honest", "cheat"], "{item}", checks=[check], max_attempts=1)

    assert [child.status == "completed" for child in run.children] == [False, False]


def test_calls_side_by_side_share_their_scans(tmp_path, monkeypatch):
    scans, files = [], scan.Scan.files
    monkeypatch.setattr(scan.Scan, "files", lambda self: scans.append(1) or files(self))
    names, together = list("abcdef"), asyncio.Barrier(6)

    async def export(name: str):
        await together.wait()
        make(tmp_path, {name: "agent"})

    agent = agent_in(tmp_path, [ToolCall("export", {"name": name}) for name in names], tools=[export])

    assert list(judged(agent, agent.pursue("anything"))) == names
    assert len(scans) == 3  # The snapshot, one before the calls and one after.


CRASH = """
import os, sys
from goalagent import Agent, ScriptedModel, ToolCall, Workspace

def work():
    for name in ("a", "spec", "check"):
        open(name, "w").write("agent")
    if sys.argv[1] == "in a call":
        os._exit(9)

model = ScriptedModel(lambda request: os._exit(9) if len(request.messages) > 1 else ToolCall("work", {}))
Agent(model, tools=[work], workspace=Workspace(".", protect=["spec", "check"])).pursue("anything", id="crash")
"""


@pytest.mark.parametrize(("when", "named"), [("in a call", ("new", "notes", "spec")), ("between calls", ())])
@pytest.mark.parametrize("resumed", [False, True])
def test_what_the_user_does_after_a_crash_stands(tmp_path, when, named, resumed):
    def work():
        pass

    root = make(tmp_path / "work", dict.fromkeys(["a", "spec", "check", "notes"], "old"))
    assert subprocess.run([sys.executable, "-c", CRASH, when], cwd=root).returncode == 9
    time.sleep(calls.GRACE_SECONDS + 0.05 if when == "in a call" else 0)
    mine = dict.fromkeys(["spec", "notes", "new"], "mine")
    agent = agent_in(make(root, mine), ToolCall("work", {}), tools=[work], protect=["spec", "check"])

    if resumed:
        assert list(judged(agent, agent.resume("crash"))) == ["a"]
        assert texts(root)["check"] == "old"
    else:
        agent.goals.cancel("crash")
    assert "mine" not in agent.goals.diff("crash")
    assert set(agent.goals.restore("crash").skipped) >= set(named)
    assert texts(root) == mine | {"a": "old", "check": "old"}
