import asyncio
import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goalagent.agent.builtin import workspace_tools
from goalagent.agent.tool import ToolContext
from goalagent.base.errors import ToolError
from goalagent.workspace import files, search
from goalagent.workspace.workspace import Workspace
from tests.workspace.trees import contents, make

pytestmark = pytest.mark.anyio


def goal(root, shared_since=None, **settings):
    """A function that calls the built-in tools as one goal would."""
    tools = {tool.name: tool for tool in workspace_tools(Workspace(root, **settings))}
    context = ToolContext(shared_since=shared_since)

    async def call(name, **arguments):
        return await tools[name].run(tools[name].parse(arguments), context)

    return call


async def refusal(call):
    with pytest.raises(ToolError) as caught:
        await call
    return str(caught.value)


def test_the_settings_choose_the_tools(tmp_path):
    def offered(**settings):
        return {
            tool.name: (tool.repeatable, tool.exclusive) for tool in workspace_tools(Workspace(tmp_path, **settings))
        }

    reading = dict.fromkeys(["read_file", "list_files", "search_files"], (True, False))
    assert offered(read_only=True) == reading
    assert offered() == reading | dict.fromkeys(["write_file", "edit_file"], (False, True))
    assert offered(shell=True) == offered() | {"run_command": (False, True)}


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        *((path, "outside") for path in ("../secret", "{outside}/secret", "out/secret", "link", "../work2/secret")),
        *((path, "hidden") for path in (".env", "a/../.env", "alias", "private/a", "state/store", "sub/.env.new")),
        ("a\0b", "not a valid path"),
    ],
)
async def test_no_tool_reaches_outside_or_hidden_paths(tmp_path, monkeypatch, path, reason):
    make(tmp_path, dict.fromkeys(["secret", "work2/secret", "work/.env", "work/private/a", "work/state/store"], "s3"))
    root = tmp_path / "work"
    monkeypatch.setenv("GOALAGENT_HOME", str(root / "state"))
    for name, target in {"out": "..", "link": "../secret", "alias": ".env"}.items():
        (root / name).symlink_to(target)
    call, path, before = goal(root, hide=["private/"]), path.format(outside=tmp_path), contents(tmp_path)
    tools = {"search_files": {"pattern": "s"}, "write_file": {"content": ""}, "edit_file": {"old": "s", "new": ""}}
    for name, arguments in (tools | {"read_file": {}, "list_files": {}}).items():
        assert reason in await refusal(call(name, path=path, **arguments))
    assert contents(tmp_path) == before
    assert await call("search_files", pattern="s3") == "No matches."
    assert await call("list_files") == "alias\nlink\nout"


@pytest.mark.parametrize("path", ["tests/t", "tests/new/x", "via/t", ".git/config", "sub/.git", ".GIT/hooks/x"])
async def test_protected_paths_and_git_cannot_be_written(tmp_path, path):
    make(tmp_path, {"tests/t": "a", ".git/config": "a"}).joinpath("via").symlink_to("tests")
    call, before = goal(tmp_path, protect=["./tests"]), set(tmp_path.rglob("*"))
    for attempt in (call("write_file", path=path, content="b"), call("edit_file", path=path, old="a", new="b")):
        assert ("inside .git" if "git" in path.lower() else "protected") in await refusal(attempt)
    assert set(tmp_path.rglob("*")) == before
    assert await call("read_file", path="tests/t") == "a"


async def test_what_cannot_be_read_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    make(tmp_path, {"bin": b"\x89PNG\0", "wide": "hi".encode("utf-16"), "huge": "x" * 101, "dir/a": ""})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    reasons = {"bin": "binary", "wide": "UTF-16", "huge": "too large", "dir": "folder", "": "folder", "no": "not exist"}
    for path, reason in (reasons | {"pipe": "not a regular file", "loop": "links", "x" * 999: "too long"}).items():
        for call in (goal(tmp_path)("read_file", path=path), goal(tmp_path)("edit_file", path=path, old="a", new="b")):
            message = await refusal(call)
            assert reason in message and "\n" not in message


async def test_long_files_are_read_in_slices(tmp_path):
    call = goal(
        make(tmp_path, {"a": "".join(f"{n}\n" for n in range(1, 3001)), "wide": "x" * 99_000, "old": b"caf\xe9"})
    )
    assert (await call("read_file", path="a")).endswith("\n2000\n[Lines 1-2000 of 3000. Read on with offset=2001.]")
    assert (await call("read_file", path="a", offset=5, limit=2)).startswith("5\n6\n[")
    assert (await call("read_file", path="a", offset=-1)).startswith("3000\n[")
    assert "only 3,000 lines" in await refusal(call("read_file", path="a", offset=3001))
    assert await call("read_file", path="wide") == "x" * 40_000 + "\n[Line 1 has 99,000 characters, and is cut.]"
    assert (await call("read_file", path="old")).startswith("caf\ufffd\n[The file is not UTF-8")


async def test_write_makes_folders_and_keeps_modes_and_links(tmp_path):
    call = goal(make(tmp_path, {"run": "1", "fixed": "1"}))
    (tmp_path / "run").chmod(0o750)
    (tmp_path / "fixed").chmod(0o444)
    (tmp_path / "link").symlink_to("run")
    assert await call("write_file", path=str(tmp_path / "a/b/c"), content="é") == "Created a/b/c (2 bytes)."
    await call("write_file", path="link", content="2")
    assert contents(tmp_path)["run"] == (0o100750, b"2") and (tmp_path / "link").is_symlink()
    assert "read-only" in await refusal(call("write_file", path="fixed", content="2"))


async def test_a_failed_write_leaves_the_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = contents(make(tmp_path, {"a": "old"}))
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in await refusal(goal(tmp_path)("write_file", path="a", content="new"))
    assert contents(tmp_path) == before


LINES = st.lists(st.text("ab é\t", max_size=4), max_size=3)


@given(above=LINES, below=LINES, end=st.sampled_from(["\n", "\r\n", "\r"]), bom=st.sampled_from(["", "\ufeff"]))
async def test_an_edit_changes_nothing_but_its_match(tmp_path, above, below, end, bom):
    make(tmp_path, {"a": bom + end.join([*above, "X", "Y", *below])}).joinpath("a").chmod(0o755)
    report = await goal(tmp_path)("edit_file", path="a", old="X\nY", new="1\n\\2\n3")
    assert report == f"Edited a at line {len(above) + 1}."
    assert contents(tmp_path) == {"a": (0o100755, (bom + end.join([*above, "1", "\\2", "3", *below])).encode())}


async def test_an_edit_keeps_mixed_line_ends_and_other_encodings(tmp_path):
    call = goal(make(tmp_path, {"a": b"caf\xe9\na\r\nb\n"}))
    await call("edit_file", path="a", old="\nb", new="\nc")
    assert (tmp_path / "a").read_bytes() == b"caf\xe9\na\r\nc\n"
    assert "not UTF-8" in await refusal(call("edit_file", path="a", old="f", new="é"))


async def test_a_failed_edit_says_how_to_mend_it(tmp_path):
    call = goal(make(tmp_path, {"a": "x = 1\n\treturn total\nx = 1\nooo\n"}))
    assert "(line 1, 3)" in await refusal(call("edit_file", path="a", old="x = 1", new=""))
    assert "more than once" in await refusal(call("edit_file", path="a", old="oo", new=""))
    assert "line 2:\n\treturn total" in await refusal(call("edit_file", path="a", old="    return total", new=""))
    assert "empty" in await refusal(call("edit_file", path="a", old="", new="x"))


async def test_siblings_cannot_overwrite_each_other(tmp_path):
    make(tmp_path, {"seen": "1", "older": "1"})
    one, other = goal(tmp_path, time.time()), goal(tmp_path, time.time())
    await one("read_file", path="./seen")
    await other("edit_file", path="seen", old="1", new="1 2")
    await other("write_file", path="new", content="theirs")
    assert "Read it again" in await refusal(one("write_file", path="seen", content="3"))
    assert "Read it again" in await refusal(one("edit_file", path="seen", old="1", new="3"))
    assert "Read it" in await refusal(one("write_file", path="new", content="mine"))
    assert await one("read_file", path="seen") == "1 2"
    for path in ("seen", "seen", "older"):
        assert "Replaced" in await one("write_file", path=path, content="3")
    assert "Replaced" in await goal(tmp_path)("write_file", path="new", content="the root goal's")


async def test_of_racing_writers_exactly_one_wins(tmp_path):
    siblings = [goal(tmp_path, time.time()) for _ in range(20)]
    writes = (call("write_file", path="a", content=str(n)) for n, call in enumerate(siblings))
    results = await asyncio.gather(*writes, return_exceptions=True)
    assert [n for n, each in enumerate(results) if not isinstance(each, ToolError)] == [
        int((tmp_path / "a").read_text())
    ]


async def test_listing_skips_what_is_ignored_and_sums_up_large_folders(tmp_path):
    make(tmp_path, {".gitignore": "out/", "out/a": "", "env/pyvenv.cfg": "", "src/a": "", ".git/HEAD": "", ".env": ""})
    call = goal(tmp_path)
    assert await call("list_files") == ".gitignore\nsrc/a"
    assert await call("list_files", path="out") == "out/a"
    make(tmp_path, {f"data/many/{n}": "" for n in range(400)})
    assert await call("list_files") == ".gitignore\ndata/many/ (400 files)\nsrc/a"
    assert (await call("list_files", path="data")).endswith("[100 more are not shown.]")


async def test_search_gives_lines_and_declares_what_it_left_out(tmp_path):
    make(tmp_path, {"a": "\ufeffone\r\nf(x) f(y)\r\n", "b/c": "x" * 999 + "one", "bin": b"one\0", "many": "m\n" * 101})
    call = goal(tmp_path)
    assert await call("search_files", pattern="^one$", path="a") == "a:1: one"
    assert (await call("search_files", pattern="one")).splitlines() == [
        "a:1: one",
        f"b/c:1: …{'x' * 237}one",
        "[Binary, huge or unreadable files not searched: 1.]",
    ]
    assert (await call("search_files", pattern="f(")).startswith("a:2: f(x) f(y)\n[Searched as plain text")
    assert "many:100: m\n[There are more matches" in await call("search_files", pattern="m")


async def test_a_pathological_pattern_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MATCH_SECONDS", 0.05)
    call = goal(make(tmp_path, {"a": "a" * 100 + "!"}))
    assert "too long" in await refusal(call("search_files", pattern="(a|aa)+$"))
    assert "too large" in await refusal(call("search_files", pattern="((a{999}){999}){999}"))


async def test_a_command_that_fails_is_a_failed_result(tmp_path):
    call = goal(tmp_path, shell=True)
    assert await call("run_command", command="echo hi") == "exit code 0\nhi"
    assert await refusal(call("run_command", command="echo no; exit 2")) == "exit code 2\nno"
    assert await refusal(call("run_command", command="sleep 60", timeout_seconds=1)) == "timed out after 1 s"
    assert "not blank" in await refusal(call("run_command", command=""))
