"""What is too large to copy can still be brought back."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from goalagent import ToolCall
from goalagent.base.home import home
from goalagent.workspace import links, scan, snapshots
from tests.workspace.runs import ASK, agent_in, judged, shell, texts, write
from tests.workspace.trees import commit_all, contents, make, needs_git

BULK = {
    ".gitignore": "*.db\ndata/\nnode_modules/\n.venv/\n",
    "a.db": "a database",
    "huge": "not ignored, but too large to copy " * 3,
    "data/1": "one",
    "data/sub/2": "two",
    "data/sub/3": "three",
    ".venv/pyvenv.cfg": "home",
    ".venv/lib/pkg-1/code.py": "old",
    "node_modules/x/index.js": "code",
}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(scan, "SMALL_FILE_BYTES", 5)
    monkeypatch.setattr(scan, "SMALL_FOLDER_FILES", 1)
    monkeypatch.setattr(snapshots, "MAX_COPIED_BYTES", 100)


@pytest.fixture
def root(tmp_path):
    root = make(tmp_path / "work", BULK)
    (root / ".venv/python").symlink_to("/bin/sh")
    (root / "data/empty").mkdir(0o700)
    return root


def exactly(root):
    return contents(root), {str(path): path.stat().st_mode for path in root.rglob("*") if path.is_dir()}


def linked(root):
    return sorted(path for path in contents(root) if (root / path).lstat().st_nlink > 1)


def kept():
    return sorted(text for folder in home().glob("snapshots/*/links") for text in texts(folder).values())


def pursued(root, *steps, checks=(), **options):
    agent = agent_in(root, *steps, shell=True, **options)
    return agent, agent.pursue("anything", checks=checks)


@needs_git
def test_git_clean_can_be_undone_and_so_can_that(root):
    commit_all(root)
    before = contents(root)
    agent, run = pursued(root, shell("git clean -fdxq; rm huge"))
    after = contents(root)

    assert judged(agent, run)["data"] == "data was deleted (files: 3 deleted)\n"
    for _ in range(2):
        restored = agent.goals.restore(run.id)
        assert (restored.paths, restored.skipped) == ((".venv", "a.db", "data", "huge", "node_modules"), ())
        assert (contents(root), linked(root)) == (before, [])
        assert "no copy" not in agent.goals.diff(run.id)
        agent.goals.restore(run.id, undo=True)
        assert contents(root) == after


COMMANDS = st.sampled_from(
    [
        *map(shell, ["rm -r data", "rm data/sub/*", "rmdir data/empty", "rm a.db huge", "rm -r .venv"]),
        *map(shell, ["mv data/1 data/sub/2", "mv data/sub moved", "mv a.db huge", "mv huge a.db", "mv .venv env"]),
        *map(shell, ["mkdir -p data/new; echo > data/new/x", "sed -i s/o/0/ data/1 a.db huge", "chmod 700 data/sub"]),
        shell("rm -r data; echo > data"),
        shell("rm huge; mkdir huge; echo > huge/x"),
        shell("cd .venv/lib && rm -r pkg-1 && mkdir -p pkg-2/__pycache__ && touch pkg-2/code.py pkg-2/__pycache__/x"),
        shell("seq 100 > grown"),
        write("data/written", "new"),
        write("a.db", "new"),
    ]
)


@settings(max_examples=20)
@given(steps=st.lists(COMMANDS, min_size=1, max_size=5))
def test_no_file_is_lost_whatever_is_deleted_moved_or_replaced(tmp_path, steps):
    shutil.rmtree(root := tmp_path / "work", ignore_errors=True)
    shutil.rmtree(home() / "snapshots", ignore_errors=True)
    (make(root, BULK) / "data/empty").mkdir()
    before = texts(root)
    agent, run = pursued(root, *steps)
    after = texts(root)
    restored = agent.goals.restore(run.id)

    assert restored.skipped == () and texts(root).items() >= before.items()
    if restored.paths:
        agent.goals.restore(run.id, undo=True)
        assert texts(root).items() >= {path: text for path, text in after.items() if "pycache" not in path}.items()
    agent.goals.delete(run.id)
    assert kept() == []


def test_an_upgraded_package_is_taken_out_again(root):
    before = exactly(root)
    upgrade = "cd .venv/lib; rm -r pkg-1; mkdir -p pkg-2/__pycache__; touch pkg-2/code.py pkg-2/__pycache__/x"
    agent, run = pursued(root, shell(upgrade), shell("rm -r data"))

    assert judged(agent, run)[".venv"] == ".venv was changed (files: 1 deleted, 1 added)\n"
    agent.goals.restore(run.id)
    assert exactly(root) == before


def test_a_run_that_rests_holds_only_what_it_took_away_until_it_is_deleted(root):
    agent, run = pursued(root, shell("rm data/1; echo > data/new"), ASK)

    assert (kept(), linked(root)) == (["one"], [])
    agent.goals.cancel(run.id)
    agent.goals.delete(run.id)
    assert kept() == []


@pytest.mark.parametrize(
    "move", ["mv a.db b.db", "mv .venv env", "mv data/sub x.db", "mv data/1 data/4; echo >> data/sub/2"]
)
def test_a_file_that_was_moved_comes_back_as_a_file_of_its_own(root, move):
    agent, run = pursued(root, shell(move))
    after = contents(root)
    agent.goals.restore(run.id)

    assert contents(root).items() >= after.items() and contents(root).keys() >= BULK.keys()
    agent.goals.delete(run.id)
    assert all((root / path).is_symlink() for path in linked(root))  # One of those cannot be written to.


def test_the_user_s_own_hard_links_come_back_as_links(root):
    os.link(root / "data/1", root / "node_modules/x/same")
    agent, run = pursued(root, shell("rm -r data"))

    assert agent.goals.restore(run.id).skipped == () and (root / "data/1").samefile(root / "node_modules/x/same")


def test_a_file_that_was_renamed_outlasts_the_deletion_of_its_new_name(root):
    agent, run = pursued(root, shell("mv data/1 data/junk"))
    (root / "data/junk").unlink()

    assert texts(Path(agent.goals.restore(run.id).earlier)) == {"data/1": "one"}


def test_a_folder_that_was_moved_and_left_a_symbolic_link_comes_back(root):
    before = texts(root)
    agent, run = pursued(root, shell("mv data x.db; ln -s x.db data"))

    assert agent.goals.restore(run.id).skipped == () and texts(root).items() >= before.items()


def test_a_later_run_leaves_no_links_to_what_has_been_restored(root):
    agent, run = pursued(root, shell("rm -r data a.db"))
    agent.goals.restore(run.id)
    pursued(root, shell("true"))

    assert linked(root) == []


@pytest.mark.parametrize("path", ["data/1", "data/sub/3", "data/empty/new", "data/made/new"])
def test_a_file_tool_s_write_in_a_folder_does_not_keep_a_command_s_change_from_being_undone(root, path):
    before = contents(root)
    agent, run = pursued(root, shell("rm data/sub/2; mkdir data/made"), write(path, "new"), shell("echo > data/x"))

    assert (agent.goals.restore(run.id).skipped, contents(root)) == ((), before)


def test_a_run_does_not_pile_up_the_versions_of_a_file(root):
    def look():
        return str([text for text in kept() if "version" in text])

    steps = [shell(f"rm a.db data/1; printf version{number} | tee a.db > data/1") for number in range(3)]
    agent, run = pursued(root, *steps, ToolCall("look", {}), tools=[look])

    assert agent.goals.evidence(run.id)["observations"][-1]["result"] == "['version2', 'version2']"
    assert agent.goals.restore(run.id).skipped == () and texts(root)["a.db"] == BULK["a.db"]


def test_one_run_s_end_leaves_another_its_links(root):
    def other():
        agent, run = pursued(root, shell("true"))
        agent.goals.delete(run.id)
        shutil.rmtree(root / "data")

    agent = agent_in(root, ToolCall("other", {}), tools=[other])
    restored = agent.goals.restore(agent.pursue("anything").id)

    assert texts(Path(restored.earlier) / "data") == {"1": "one", "sub/2": "two", "sub/3": "three"}


def test_nothing_is_linked_for_the_user_s_own_check(root):
    agent = agent_in(root, evaluator="none")

    assert agent.pursue("anything", checks=['test -z "$(find . -type f -links +1)"']).status == "completed"


def test_what_a_check_deletes_is_handed_over(root):
    agent, run = pursued(root, write("go", ""), checks=["test ! -e go || rm a.db"])
    restored = agent.goals.restore(run.id)

    assert (restored.skipped, texts(Path(restored.earlier))) == (("a.db",), {"a.db": "a database"})


def test_the_user_s_own_changes_stand(root):
    agent, run = pursued(root, shell("true"), ASK, shell("rm data/1"))
    (root / "a.db").unlink()
    make(root, {"data/1": "newer"})
    agent.resume(run.id, message="go on")
    make(root, {"data/later": "mine"})
    restored = agent.goals.restore(run.id)

    assert (restored.paths, restored.skipped) == ((), ("data",))
    assert texts(Path(restored.earlier)) == {"data/1": "newer"} and (root / "data/later").exists()


@pytest.mark.parametrize("path", ["a.db", "huge", "data/1"])
@pytest.mark.parametrize("then", ["true", "rm"])
def test_a_write_in_place_is_named_and_its_result_is_kept(root, path, then):
    time.sleep(0.06)  # Until a folder's times are trusted.
    agent, run = pursued(root, shell(f"printf ! >> {path}"), shell(f"{then} {path}"))

    assert "there is no copy" in agent.goals.diff(run.id)
    assert agent.goals.restore(run.id).skipped == (path.split("/")[0],)
    assert texts(root)[path] == BULK[path] + "!"


@pytest.mark.parametrize("why", ["no links", "too many files"])
def test_a_loss_that_cannot_be_undone_is_named(root, monkeypatch, why):
    def link(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(*((os, "link", link) if why == "no links" else (links, "MAX_LISTED_FILES", 2)))
    agent, run = pursued(root, shell("rm -r data/*; seq 100 > grown"))

    assert "there is no copy" in judged(agent, run)["data"]
    assert agent.goals.restore(run.id).skipped == (("data", "grown") if why == "no links" else ("data",))


def test_a_protected_file_too_large_to_copy_is_put_back(root):
    _, run = pursued(root, shell("sed -i s/not/now/ huge"), protect=["huge"])

    assert run.status == "completed" and texts(root)["huge"] == BULK["huge"]
    assert [path.read_text()[:3] for path in home().glob("replaced/*/huge")] == ["now"]


def test_a_protected_file_that_cannot_be_put_back_is_said_to_be_still_altered(root):
    _, run = pursued(root, shell("echo >> huge"), protect=["huge"])

    assert run.status != "completed" and "huge (which failed: it is still altered)" in run.verdicts[0].reason
    assert linked(root) == []


def test_a_run_may_make_more_than_a_snapshot_could_copy(root, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_TOTAL_BYTES", 200)
    before = contents(root)
    agent, run = pursued(root, shell("for n in 1 2 3; do seq 30 > $n; done; echo small > 4"), shell("rm 1"))

    assert run.status == "completed" and "+small" in judged(agent, run)["4"]
    assert (agent.goals.restore(run.id).paths, contents(root)) == (("2", "3", "4"), before)


def test_goalagent_s_home_may_lie_inside_the_bulk(root, monkeypatch):
    monkeypatch.setenv("GOALAGENT_HOME", str(root / "data/state"))
    agent, run = pursued(root, shell("true"), shell("rm data/1"))

    assert judged(agent, run) == {"data": "data was changed (files: 1 deleted)\n"}


CRASH = """
import os, shutil
from goalagent import Agent, ScriptedModel, ToolCall

def work():
    shutil.rmtree(".venv")
    os._exit(9)

Agent(ScriptedModel([ToolCall("work", {})]), tools=[work], workspace=".").pursue("anything", id="crash")
"""


def test_a_deletion_that_a_crash_cut_off_is_undone(root):
    before, goals = exactly(root), agent_in(root).goals
    assert subprocess.run([sys.executable, "-c", CRASH], cwd=root).returncode == 9
    goals.cancel("crash")

    assert (goals.restore("crash").paths, exactly(root)) == ((".venv",), before)
