import asyncio
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from goalagent.base.errors import NotFoundError, TooLargeError
from goalagent.base.home import home
from goalagent.workspace import scan, snapshots
from goalagent.workspace.workspace import Workspace
from tests.workspace.trees import commit_all, contents, git, make, needs_git

pytestmark = pytest.mark.anyio


async def changed(workspace, since):
    return [(change.path, change.kind) for change in await workspace.changes(since)]


async def test_changes_are_sorted_and_carry_diffs_without_a_git_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    workspace = Workspace(make(tmp_path, {"b": "one\n", "c": "", "same": "x", "tests/t": "1"}), protect=["tests/"])
    start = await workspace.snapshot()
    make(tmp_path, {"a": b"\0\1", "b": "two\n", "same": "x", "tests/t": "2"}).joinpath("c").unlink()
    changes = await workspace.changes(start)
    assert [(each.path, each.kind, each.protected) for each in changes] == [
        ("a", "added", False),
        ("b", "modified", False),
        ("c", "deleted", False),
        ("tests/t", "modified", True),
    ]
    assert changes[0].diff == ""
    assert changes[1].diff.endswith("@@ -1 +1 @@\n-one\n+two\n")
    assert await workspace.changes(start) == changes
    make(tmp_path, {"b": "six\n"})
    assert (await workspace.changes(start))[1].digest != changes[1].digest


async def test_an_edit_that_keeps_size_and_time_is_seen(tmp_path):
    workspace = Workspace(make(tmp_path, {"a": "1"}))
    await asyncio.sleep(0.06)  # Until the stat cache trusts the file.
    start, before = await workspace.snapshot(), (tmp_path / "a").stat()
    make(tmp_path, {"a": "2"})
    os.utime(tmp_path / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert await changed(workspace, start) == [("a", "modified")]


async def test_ignored_files_caches_and_virtualenvs_are_not_changes(tmp_path):
    workspace = Workspace(make(tmp_path, {".gitignore": "*.log\nout/\n"}), protect=["tests/"])
    start = await workspace.snapshot()
    noise = ["tests/a.log", "out/x", "tests/__pycache__/t.pyc", "node_modules/x", "e/pyvenv.cfg", "e/lib/tests/t.py"]
    make(tmp_path, dict.fromkeys(noise, "x"))
    assert await workspace.changes(start) == []


async def test_small_ignored_files_come_back_but_bulk_and_builds_are_not_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "SMALL_FILE_BYTES", 5)
    monkeypatch.setattr(scan, "SMALL_FOLDER_FILES", 2)
    small, rest = ["a.db", "data/sub/x"], ["build/x", "data/env/pyvenv.cfg", "many/1", "many/2", "many/3"]
    make(tmp_path, dict.fromkeys(small + rest, "x") | {".gitignore": "*.db\ndata\nbuild\nmany", "big.db": "x" * 6})
    workspace = Workspace(tmp_path)
    start = await workspace.snapshot()
    for path in (*small, *rest, "big.db"):
        (tmp_path / path).unlink()
    assert list((await workspace.restore(start)).paths) == small


@pytest.mark.parametrize(
    ("protect", "expected"),
    [
        ("tests/", ["tests/new.db"]),
        ("tests/*", ["tests/new.db"]),
        ("*.log", ["tests/a.log"]),
        ("build/sub/check.sh", ["build/sub/check.sh"]),
        ("node_modules/", ["node_modules/x"]),
    ],
)
async def test_what_is_protected_counts_though_ignored_but_not_the_caches_under_it(tmp_path, protect, expected):
    workspace = Workspace(make(tmp_path, {".gitignore": "*.db\n*.log\nbuild/"}), protect=[protect])
    start = await workspace.snapshot()
    added = [
        "tests/new.db",
        "tests/a.log",
        "tests/__pycache__/t.pyc",
        "build/sub/check.sh",
        "build/x",
        "node_modules/x",
    ]
    make(tmp_path, dict.fromkeys(added, "x"))
    assert [change.path for change in await workspace.changes(start)] == expected


@pytest.mark.parametrize(
    "cover",
    [{".gitignore": "*"}, {"src/tests/.gitignore": "*"}, {"src/pyvenv.cfg": ""}, {"src/tests/CACHEDIR.TAG": ""}],
)
async def test_a_protected_change_cannot_be_covered_up(tmp_path, cover):
    workspace = Workspace(make(tmp_path, {"src/tests/t.py": "1"}), protect=["tests/"])
    start = await workspace.snapshot()
    make(tmp_path, cover | {"src/tests/t.py": "2", "src/tests/conftest.py": "skip"})
    protected = {change.path for change in await workspace.changes(start) if change.protected}
    assert protected >= {"src/tests/t.py", "src/tests/conftest.py"}


async def test_a_change_of_ignore_rules_neither_adds_nor_deletes_files(tmp_path):
    workspace = Workspace(make(tmp_path, {".gitignore": "data/", "data/mine": "precious", "a": "1"}))
    before, start = contents(tmp_path), await workspace.snapshot()
    make(tmp_path, {".gitignore": "a", "a": "2"})
    end = await workspace.snapshot()
    diff = await workspace.diff(start, end)
    assert "precious" not in diff and "deleted" not in diff
    assert (await workspace.restore(start, end)).paths == (".gitignore", "a")
    assert contents(tmp_path) == before


async def test_a_closing_snapshot_can_keep_the_opening_rules(tmp_path):
    workspace = Workspace(tmp_path)
    start = await workspace.snapshot()
    make(tmp_path, {".gitignore": "out/", "out/x": "1"})
    await workspace.restore(start, await workspace.snapshot(since=start))
    assert os.listdir(tmp_path) == []


async def test_an_ignored_env_file_comes_back_and_is_never_shown(tmp_path):
    workspace = Workspace(make(tmp_path, {".gitignore": ".env", ".env": "KEY=hunter2\n"}))
    (tmp_path / ".env").chmod(0o600)
    before, start = contents(tmp_path), await workspace.snapshot()
    (tmp_path / ".env").rename(tmp_path / "moved")
    assert await changed(workspace, start) == [(".env", "deleted"), ("moved", "added")]
    assert "hunter2" not in repr(await workspace.changes(start)) + await workspace.diff(start)
    await workspace.restore(start)
    assert contents(tmp_path) == before


@needs_git
async def test_uncommitted_work_is_restored_and_the_repository_is_untouched(tmp_path):
    make(tmp_path, {"a": "1\r\n", "kept.log": "1", "inner/b": "1", ".gitattributes": "* text eol=lf"})
    commit_all(tmp_path / "inner")
    commit_all(tmp_path)
    make(tmp_path, {"a": "mine\r\n", "new": "mine", ".git/info/exclude": "*.log", "junk.log": ""})
    workspace, before = Workspace(tmp_path), contents(tmp_path)
    start = await workspace.snapshot()
    assert contents(tmp_path) == before
    make(tmp_path, {"a": "1", "kept.log": "2", "junk.log": "2", "inner/b": "2"}).joinpath("new").unlink()
    assert (await workspace.restore(start)).paths == ("a", "inner/b", "kept.log", "new")
    assert contents(make(tmp_path, {"junk.log": ""})) == before
    (store,) = (home() / "snapshots").iterdir()
    assert git(store, "--git-dir=.", "show", f"{start}:a") == b"mine\r\n"


@needs_git
@pytest.mark.parametrize(("rules", "expected"), [("/sub/a", ["b"]), ("sub/", ["a", "b"])])
async def test_an_enclosing_repository_has_a_say_unless_it_ignores_the_whole_workspace(tmp_path, rules, expected):
    commit_all(make(tmp_path, {".gitignore": rules}))
    workspace = Workspace(make(tmp_path / "sub", {}))
    start = await workspace.snapshot()
    make(tmp_path / "sub", {"a": "", "b": ""})
    assert [change.path for change in await workspace.changes(start)] == expected


async def test_restore_leaves_later_edits_alone_and_can_be_undone(tmp_path):
    workspace = Workspace(make(tmp_path, {"a": "1", "b": "1", "c": "1"}))
    (tmp_path / "empty").mkdir()
    start = await workspace.snapshot()
    make(tmp_path, {"a": "agent", "b": "agent", "new/deep/x": "agent", "empty/x": "agent"})
    end = await workspace.snapshot()
    latest = contents(make(tmp_path, {"b": "user", "c": "user", "d": "user"}))
    assert "user" not in await workspace.diff(start, end)
    restored = await workspace.restore(start, end)
    assert (restored.paths, restored.skipped) == (("a", "empty/x", "new/deep/x"), ("b",))
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c", "d", "empty"]
    assert [(tmp_path / name).read_text() for name in "abcd"] == ["1", "user", "user", "user"]
    await workspace.restore(restored.undo)
    assert contents(tmp_path) == latest


@pytest.mark.skipif(sys.platform == "darwin", reason="names must be UTF-8 there")
async def test_odd_names_and_pipes(tmp_path):
    workspace = Workspace(tmp_path)
    start = await workspace.snapshot()
    make(tmp_path, {os.fsdecode(b"caf\xe9"): "x", "a\nb": "x"})
    os.mkfifo(tmp_path / "pipe")
    assert await changed(workspace, start) == [("a\nb", "added"), ("caf\\xe9", "added")]
    await workspace.restore(start)
    assert os.listdir(tmp_path) == ["pipe"]


async def test_a_huge_file_is_noted_but_never_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_COPIED_BYTES", 10)
    workspace = Workspace(make(tmp_path, {"big": "x" * 11}))
    start = await workspace.snapshot()
    assert await workspace.changes(start) == []
    latest = contents(make(tmp_path, {"big": "small", "new": "y" * 11}))
    assert (await workspace.restore(start)).skipped == ("big", "new")
    assert contents(tmp_path) == latest


@pytest.mark.parametrize(("module", "limit"), [(scan, "MAX_FILES"), (snapshots, "MAX_TOTAL_BYTES")])
async def test_a_workspace_past_a_limit_is_refused(tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(TooLargeError, match="gitignore"):
        await Workspace(make(tmp_path, dict.fromkeys("abcd", "x"))).snapshot()


async def test_goalagents_own_files_are_not_part_of_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.setenv("GOALAGENT_HOME", str(tmp_path / "state"))
    workspace = Workspace(tmp_path, state=[tmp_path / "runs.db"])
    start = await workspace.snapshot()
    make(tmp_path, {"runs.db": "x", "runs.db-wal": "x"})
    assert await workspace.changes(start) == []


async def test_forget_frees_only_what_no_other_snapshot_holds(tmp_path):
    def size():
        return sum(len(content) for _, content in contents(home()).values())

    workspace = Workspace(make(tmp_path, {f"f{n}": f"{n}" for n in range(50)} | {"big": os.urandom(500_000)}))
    first = await workspace.snapshot()
    (tmp_path / "big").unlink()
    kept, second, twin = contents(tmp_path), await workspace.snapshot(), await workspace.snapshot()
    await workspace.forget([first, twin, "unknown"])
    assert size() < 100_000
    for token in (first, twin, "../HEAD"):
        with pytest.raises(NotFoundError, match="no snapshot"):
            await workspace.changes(token)
    make(tmp_path, dict.fromkeys(kept, "other"))
    await workspace.restore(second)
    assert contents(tmp_path) == kept


async def test_goals_and_processes_share_the_snapshots(tmp_path):
    workspace = Workspace(make(tmp_path, {f"f{n}": f"{n}" for n in range(100)}))
    script = "import asyncio, sys; from goalagent.workspace.workspace import Workspace\n"
    script += "for _ in range(5): print(asyncio.run(Workspace(sys.argv[1]).snapshot()))"
    others = [subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) for _ in range(2)]
    tokens = await asyncio.gather(*(workspace.snapshot() for _ in range(10)))
    tokens += [token for other in others for token in other.communicate()[0].decode().split()]
    make(tmp_path, {"f0": "changed"})
    assert await asyncio.gather(*(changed(workspace, token) for token in tokens)) == [[("f0", "modified")]] * 20


TEXTS = st.lists(st.sampled_from([b"a\n", b"b\n", b"c\r\n", b"\n", b"d", "é\n".encode()]), max_size=12).map(b"".join)
TREES = st.dictionaries(
    st.sampled_from(["a", "b", "a/b", "a/c/d", "a.b", "e/f"]),
    st.tuples(TEXTS, st.sampled_from([0o644, 0o755, 0o600, "link"])),
).map(lambda tree: {path: each for path, each in tree.items() if path.split("/")[0] not in tree.keys() - {path}})


def plant(root, tree):
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for path, (content, mode) in tree.items():
        if mode == "link":
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).symlink_to("nowhere")
        else:
            make(root, {path: content}).joinpath(path).chmod(mode)
    return contents(root)


@settings(max_examples=50)
@given(first=TREES, second=TREES)
async def test_restore_is_exact_and_so_is_its_undo(tmp_path, first, second):
    before, workspace = plant(tmp_path / "work", first), Workspace(tmp_path / "work")
    start = await workspace.snapshot()
    after = plant(tmp_path / "work", second)
    restored = await workspace.restore(start, await workspace.snapshot())
    assert contents(tmp_path / "work") == before
    await workspace.restore(restored.undo)
    assert contents(tmp_path / "work") == after


@needs_git
@settings(max_examples=40)
@given(first=TEXTS, second=TEXTS)
async def test_git_can_apply_the_diff(tmp_path, first, second):
    root = tmp_path / "work"
    plant(root, {"a": (first, 0o644), "gone": (first, 0o644)})
    workspace = Workspace(root)
    start = await workspace.snapshot()
    after = plant(root, {"a": (second, 0o644), "sub/new one": (second, 0o644)})
    diff = await workspace.diff(start)
    await workspace.restore(start)
    git(root, "apply", stdin=diff.encode())
    assert {path: each[1] for path, each in contents(root).items()} == {path: each[1] for path, each in after.items()}
