import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import psutil
import pytest

from goalagent.base.errors import InvalidValueError
from goalagent.base.home import home
from goalagent.workspace import sandbox
from goalagent.workspace.workspace import CommandResult, Workspace
from tests.workspace.trees import contents, make

pytestmark = pytest.mark.anyio
needs_bubblewrap = pytest.mark.skipif(not sandbox.bubblewrap(), reason="bubblewrap does not work here")

KEY = "sk-test-0123456789abcdef"
# A background job, and one in a session of its own where the system has setsid.
LINGERING = "sleep 60 & (setsid sleep 60 &) 2>/dev/null; sleep 0.1; touch started"


@pytest.fixture(
    params=[pytest.param(False, marks=needs_bubblewrap, id="confined"), pytest.param(True, id="unconfined")]
)
def workspace(request, tmp_path):
    return Workspace(tmp_path, unconfined=request.param)


async def run(workspace, command, **options):
    return await workspace.run(command, timeout_seconds=30, **options)


def working_in(workspace):
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == workspace.root]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


async def test_output_is_merged_and_input_is_closed_unless_given(workspace):
    assert await run(workspace, "cat; pwd; echo b >&2; exit 3") == CommandResult(3, f"{workspace.root}\nb\n", False)
    assert (await run(workspace, "wc -c", stdin="x" * 500_000)).output.strip() == "500000"
    assert (await run(workspace, r"printf 'a\377\0'")).output == "a\ufffd\ufffd"
    assert (await run(workspace, "kill -9 $$")).exit_code == 137


async def test_large_output_keeps_head_and_tail_in_bounded_memory(workspace):
    tracemalloc.start()
    try:
        result = await run(workspace, "echo first; yes | head -c 50000000; echo last")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert result.output.startswith("first\n") and result.output.endswith("last\n")
    assert "[... 49,970,011 bytes cut ...]" in result.output


async def test_secrets_reach_neither_the_command_nor_its_output(workspace, monkeypatch):
    for name, value in {
        "OPENAI_API_KEY": KEY,
        "ALIAS": KEY,
        "PGPASSWORD": "pw",
        "GOALAGENT_STORE": "x",
        "A": "1",
    }.items():
        monkeypatch.setenv(name, value)
    assert (await run(workspace, 'echo "$OPENAI_API_KEY$ALIAS$PGPASSWORD$GOALAGENT_STORE$A"')).output == "1\n"
    across_the_cut = "x" * 14_985 + KEY + "x" * 200_000
    assert "sk-test" not in (await run(workspace, "cat", stdin=across_the_cut)).output


async def test_background_processes_end_with_the_command(workspace):
    assert (await run(workspace, LINGERING)).exit_code == 0
    await until(lambda: not working_in(workspace))


async def test_a_time_out_keeps_the_output_and_ends_everything(workspace):
    result = await workspace.run(f"echo so far; trap '' TERM; {LINGERING}; sleep 60", timeout_seconds=0.7)
    assert result == CommandResult(None, "so far\n", True)
    await until(lambda: not working_in(workspace))


async def test_cancellation_ends_everything(workspace, tmp_path):
    task = asyncio.create_task(run(workspace, f"{LINGERING}; sleep 60"))
    await until((tmp_path / "started").exists)
    assert working_in(workspace)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: not working_in(workspace))


def start_runner(workspace, command, **options):
    script = "import asyncio, sys; from goalagent.workspace.workspace import Workspace\n"
    script += f"print(asyncio.run({workspace!r}.run(sys.argv[1], timeout_seconds=60)).output)"
    return subprocess.Popen([sys.executable, "-c", script, command], **options)


async def test_commands_end_with_a_killed_runner(workspace, tmp_path):
    with start_runner(workspace, f"{LINGERING}; sleep 60") as runner:
        await until((tmp_path / "started").exists)
        assert working_in(workspace)
        runner.kill()
    await until(lambda: not working_in(workspace))


async def test_stale_bytecode_cannot_decide_a_check(workspace, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for value in "12":
        os.utime(make(tmp_path, {"m.py": f"x = {value}"}) / "m.py", (1e9, 1e9))
        result = await run(workspace, f"{sys.executable} -c 'import m; print(m.x)'", check=True)
        assert result.output == f"{value}\n"
        assert (tmp_path / "__pycache__").exists()


@needs_bubblewrap
@pytest.mark.parametrize("check", [False, True])
async def test_writes_are_confined(tmp_path, monkeypatch, check):
    monkeypatch.setattr(sandbox, "_WRITABLE", ())  # The test's own folders are all under /tmp.
    monkeypatch.setattr(tempfile, "tempdir", str(make(tmp_path / "temp", {})))
    root = make(tmp_path / "work", {".git/HEAD": "1", "inner/.git/HEAD": "1"})
    before = contents(tmp_path).keys()
    await run(Workspace(root), "touch ok ../temp/ok ../outside .git/x inner/.git/x; mv .git moved", check=check)
    assert contents(tmp_path).keys() - before == {"work/ok", "temp/ok"}


@needs_bubblewrap
async def test_only_checks_write_to_a_read_only_workspace(tmp_path):
    workspace = Workspace(tmp_path, read_only=True)
    await run(workspace, "touch command")
    await run(workspace, "touch check", check=True)
    assert os.listdir(tmp_path) == ["check"]


@needs_bubblewrap
async def test_only_checks_read_hidden_paths(tmp_path):
    secrets = [".env", "ignored/.env", "private/a", "config/prod.yml"]
    make(tmp_path, dict.fromkeys(secrets, "secret\n") | {".gitignore": "ignored/"})
    workspace, before = Workspace(tmp_path, hide=["private/**", "config/prod.yml"]), contents(tmp_path)
    await run(workspace, "mv config elsewhere; mv .env a; ln .env b; rm -rf private; echo x > .env")
    assert contents(tmp_path) == before
    assert "secret" not in (await run(workspace, f"cat {' '.join(secrets)}")).output
    assert (await run(workspace, f"cat {' '.join(secrets)}", check=True)).output == "secret\n" * 4


@needs_bubblewrap
@pytest.mark.parametrize("place", ["above/home", "work/state", "."])
async def test_goalagents_state_is_out_of_reach(tmp_path, monkeypatch, place):
    monkeypatch.setenv("GOALAGENT_HOME", str(tmp_path / place))
    make(home(), {"store": "secret"})
    workspace = Workspace(make(tmp_path / "work", {"runs.db": "secret"}), state=[tmp_path / "work/runs.db"])
    before = contents(tmp_path)
    command = f"cat {home()}/store runs.db; echo x > {home()}/store; echo x > runs.db; mv ../above ../b; echo ran"
    output = (await run(workspace, command, check=True)).output
    assert "secret" not in output and output.endswith("ran\n")
    assert contents(tmp_path) == before


@needs_bubblewrap
def test_the_runners_environment_is_out_of_sight(tmp_path):
    command = "cat /proc/[0-9]*/environ | tr '\\0' '\\n' | grep -c ^OPENAI_API_KEY"
    runner = start_runner(
        Workspace(tmp_path), command, env=os.environ | {"OPENAI_API_KEY": KEY}, stdout=subprocess.PIPE
    )
    assert runner.communicate()[0].split()[-1] == b"0"


async def test_without_a_working_bubblewrap_commands_run_and_the_start_says_so(tmp_path, monkeypatch):
    assert "unconfined, as allowed" in Workspace(tmp_path, unconfined=True).describe()
    make(tmp_path, {"bin/bwrap": "#!/bin/sh\nexit 1\n"}).joinpath("bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    assert "unconfined, because bubblewrap" in Workspace(tmp_path).describe()
    assert (await run(Workspace(tmp_path), "echo hi")).output == "hi\n"


@pytest.mark.parametrize(
    "command",
    [
        *("true", "cd sub && ls", "A=1 B='x y' ls -l", "ls | wc -l", "./later.sh", "bin/later", "{root}/later"),
        *("[ -f a ]", "! grep -q a b", "exit 1", ". env/bin/activate && absent", "PATH=bin absent", "$TOOL x"),
        *("absent || true", "echo '|' absent", "echo 'a | absent'", "if true; then ls; fi", "(ls)", "f() { ls; }; f"),
        *("2>&1 ls", "ls 2>&1 | cat", "cat <<E\nabsent\nE", "# note\nls", "ls # | absent", "test $(ls | wc -l) = 1"),
    ],
)
def test_a_check_that_may_work_is_accepted(tmp_path, command):
    assert Workspace(tmp_path).require_program(command.replace("{root}", str(tmp_path))) is None


@pytest.mark.parametrize(
    ("command", "message"),
    [
        *((each, "needs absent, which is not on the PATH") for each in ("absent -q", "A=1 absent", "ls | absent")),
        *((each, "needs absent") for each in ("cd a && absent", "absent && ls", "'absent' $X", "A=$B absent")),
        ("/no/such/tool", "/no/such/tool, which does not exist"),
        ("check.sh", r"write \./check\.sh"),
        ("echo 'open", "not valid shell"),
        ("  ", "not blank"),
    ],
)
def test_a_check_that_cannot_work_is_refused(tmp_path, command, message):
    with pytest.raises(InvalidValueError, match=message):
        Workspace(make(tmp_path, {"check.sh": ""})).require_program(command)


async def test_a_workspace_that_has_gone_is_named(tmp_path):
    workspace = Workspace(make(tmp_path / "work", {}))
    shutil.rmtree(Path(workspace.root))
    with pytest.raises(InvalidValueError, match="work does not exist"):
        await run(workspace, "true")


async def test_a_link_that_leads_nowhere_stops_no_command(workspace):
    for name, target in {"loop": "loop", "through": "/dev/null/x", "dangling": "nothing"}.items():
        os.symlink(target, os.path.join(workspace.root, name))

    assert (await workspace.run("true", timeout_seconds=30)).exit_code == 0
