"""What takes a real process: signals, a second process, a terminal and a closed pipe."""

import os
import re
import signal

import pytest

from goalagent.runtime.goals import Goals
from tests.cli.driving import finish, reads_and_proves
from tests.cli.server import HANG, call, proven

CHECKED = ["--check", "true", "--judge", "none"]


@pytest.fixture
def hung(cli, server):
    """A process whose run has read a file, and now waits for the model."""
    server.script(call("read_file", path="a.txt"), HANG, "It says hello.")
    server.judge(proven("hello world"))
    process = cli.start("run", "a.txt greets", "--id", "g", "--json")
    assert server.hanging.wait(60)
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_and_another_process_goes_on(cli, server, hung, number):
    hung.send_signal(number)
    stopped = finish(hung)
    assert (stopped.status, stopped.json["status"]) == (128 + number, "interrupted")
    assert "Traceback" not in stopped.err
    assert cli(*stopped.offered("Go on")).out == "It says hello.\n"
    assert len(server.requests) == 4


def test_pause_from_another_process(cli, hung):
    cli("resume", "g").assert_refused("another runner")
    cli("delete", "g").assert_refused("pause or cancel")
    paused = cli("pause", "g")
    stopped = finish(hung)
    assert (paused.status, stopped.status, stopped.json["status"]) == (0, 3, "paused")
    assert cli(*paused.offered("Go on")).status == 0


def test_cancel_from_another_process_ends_the_run_and_its_follower(cli, hung):
    follower = cli.start("show", "g", "--follow", "--json")
    assert follower.stderr.readline().startswith(b"Goal g")
    assert cli("cancel", "g", "--json").json["status"] == "cancelled"
    for result in map(finish, (hung, follower)):
        assert (result.status, result.json["status"]) == (1, "cancelled")


def test_a_closed_pipe_neither_stops_the_run_nor_gives_a_traceback(cli, server):
    reads_and_proves(server)
    reading, writing = os.pipe()
    os.close(reading)
    assert cli.start("run", "a.txt greets", "--id", "g", stdout=writing, stderr=writing).wait(60) == 0
    shown = finish(cli.start("show", "g", stdout=writing))
    os.close(writing)
    assert (shown.status, shown.err, Goals().get("g").status) == (0, "", "completed")


def test_a_locale_without_utf8(cli, server):
    reads_and_proves(server, "héllo 世界")
    cli("run", "a.txt greets", "--id", "g")
    env = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    shown = finish(cli.start("show", "g", env=env))
    assert shown.status == 0 and "+ a.txt greets" in shown.out and "h\\xe9llo \\u4e16\\u754c" in shown.out


def test_a_terminal_asks_in_place(cli, server, folder):
    server.script(
        call("ask_user", question="Which name?"),
        [call("write_file", path=name, content="one\n\x1b]0;title\x07\n") for name in ("yes.txt", "no.txt")],
        "Done.",
    )
    terminal = cli.at_terminal("run", "x", "--id", "g", "--approve", "write_file", *CHECKED)
    terminal.answer("Your answer", "call it yes.txt")
    terminal.answer("Approve?", "y")
    terminal.answer("Approve?", "n")
    terminal.answer("why not", "one is enough")
    assert terminal.finish() == 0
    assert (folder / "yes.txt").exists() and not (folder / "no.txt").exists()
    assert "call it yes.txt" in server.requests[-1].text and "one is enough" in server.requests[-1].text
    diff = cli.at_terminal("show", "g", "--diff")
    assert diff.finish() == 0
    for each in (terminal, diff):
        assert b"\x1b]" not in each.raw and "\\x1b]0;title\\x07" in each.text


def test_the_live_view_is_bounded_and_a_closed_terminal_loses_nothing(cli, server):
    many = [call("delegate_subgoal", objective=f"item {number} " + "long " * 40) for number in range(100)]
    server.script(many, *["Done."] * 60, HANG)
    terminal = cli.at_terminal("run", "x", "--id", "g", "--concurrency", "0", "--max-tokens", "5M", *CHECKED)
    terminal.expect("100 sub-goals: 60 completed, 40 running")
    terminal.expect("7,320 of 5,000,000 tokens")
    frame = terminal.text.rpartition("Attempt 1: waiting")[2].splitlines()
    assert len(frame) <= 13 and max(map(len, frame)) <= 80
    assert re.match(r"  ├─ \d+ running +item \d+ long", frame[1])
    os.close(terminal.master)
    terminal.process.send_signal(signal.SIGHUP)
    assert terminal.process.wait(60) == 129
    server.script("Done.")
    assert cli("resume", "g").status == 0


def test_a_detached_run_is_followed_and_resumed_without_its_password_in_sight(cli, server, postgres_url):
    reads_and_proves(server)
    store = ["--store", f"{postgres_url}{'&' if '?' in postgres_url else '?'}password=hunter2"]
    submitted = cli("run", "a.txt greets", "--id", "g", "--detach", "--max-tokens", "1k", *store)
    assert (submitted.status, submitted.out) == (0, "g\n")
    cli.start("worker", *store)
    limited = cli(*submitted.offered("Follow"))
    assert limited.status == 4
    resumed = cli(*limited.offered("Go on"))
    assert resumed.status == 0
    followed = cli("show", "g", "--follow", "--json", *store)
    assert (followed.status, followed.json["output"]) == (0, "It says hello.")
    assert not any("hunter2" in each.out + each.err for each in (submitted, limited, resumed, followed))
