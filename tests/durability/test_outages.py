"""A store or a provider that fails gives a stop that names the cause, and loses nothing."""

import os
import resource
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from goalagent import Agent, Store, StoreError, Tool
from goalagent.base.calls import run_sync
from tests.clock import FakeClock
from tests.durability.errands import assert_books_closed, call, errand, make_agent, note
from tests.models import provider as wire

NOBODY = 65534


def set_page_limit(store, pages):
    async def write():
        await store.write(lambda tx: tx.execute(f"PRAGMA max_page_count = {pages}", ()).fetchall())

    run_sync(write())


def test_a_full_disk_stops_the_run_and_nothing_is_done_twice_afterwards(tmp_path, log):
    """At its page limit, SQLite fails exactly as it does when the disk is full."""
    texts = [f"{n}" for n in range(12)]

    def bulky(text: str):
        log.add(f"did {text}")
        return text * 9000

    with Store(tmp_path / "goals.db") as store:
        agent = make_agent(store, log, tools=[Tool(bulky, name="note")])
        set_page_limit(store, 45)
        with pytest.raises(StoreError, match="disk is full") as stop:
            agent.pursue(errand("root", *map(note, texts)), id="full")
        assert "resume('full')" in stop.value.__notes__[0]
        assert 0 < len(log.lines("did")) < len(texts)
        set_page_limit(store, 100_000)
        assert agent.resume("full").status == "completed"
        assert log.lines("did") == texts
        assert_books_closed(agent, "full")


def test_a_file_that_cannot_grow_stops_the_run_and_another_process_goes_on(tmp_path, log, processes):
    path, texts = tmp_path / "goals.db", [str(n) for n in range(30)]
    agent = make_agent(path, log)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    arguments = "pursue", path, log.folder, "big", errand("root", *map(note, texts))
    output = processes.start("-B", "-m", "tests.durability.runner", *arguments, preexec_fn=limit).communicate()[0]
    assert f"StoreError: the store {path} cannot be used: disk I/O error" in output
    assert 0 < len(log.lines("did")) < len(texts)
    assert agent.resume("big").status == "completed"
    assert len(set(log.lines("did"))) == len(log.lines("did")) >= len(texts) - 1
    assert_books_closed(agent, "big")


def blocked_run(path, log):
    with Store(path) as store:
        make_agent(store, log).pursue(errand("root", note("a"), call("ask_user", question="Go on?"), note("b")), id="x")


def test_a_read_only_store_is_named_and_nothing_runs(log, processes):
    program = (
        "import os, sys; from goalagent import StoreError; from tests.durability.errands import *\n"
        "log = Log(sys.argv[2]); make_agent(':memory:', log).pursue(errand('imports'))\n"
        f"os.getuid() or os.setuid({NOBODY})  # No file is read-only to root.\n"
        "try: make_agent(sys.argv[1], log).resume('x', message='yes')\n"
        "except StoreError as error: print(error)"
    )
    with tempfile.TemporaryDirectory() as folder:
        blocked_run(path := Path(folder) / "goals.db", log)
        os.chmod(folder, 0o777), path.chmod(0o444)
        output = processes.start("-c", program, path, log.folder).communicate()[0]
        assert output == f"the store {path} cannot be used: attempt to write a readonly database\n"
        assert log.lines("did") == ["a"]
        for file in Path(folder).iterdir():
            file.chmod(0o600)
        assert make_agent(path, log).resume("x", message="yes").status == "completed"


@pytest.mark.parametrize("damage", ["pages", "record", "journal"])
def test_a_damaged_store_is_named_and_its_backup_goes_on(tmp_path, log, damage):
    blocked_run(path := tmp_path / "goals.db", log)
    shutil.copy(path, tmp_path / "backup.db")
    if damage == "pages":
        path.write_bytes(path.read_bytes()[:8192].ljust(path.stat().st_size, b"\xff"))
    else:
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(
                "UPDATE executions SET record = '{'" if damage == "record" else "UPDATE journal SET entry = '{'"
            )
    try:
        cause = make_agent(path, log).resume("x", message="yes").reason
    except StoreError as error:
        cause = str(error)
    assert "malformed" in cause if damage == "pages" else "the store is damaged" in cause
    assert log.lines("did") == ["a"]
    assert make_agent(tmp_path / "backup.db", log).resume("x", message="yes").status == "completed"
    assert log.lines("did") == ["a", "b"]


API = "openai-chat"
TROUBLES = {
    "hangs": (wire.stream(wire.chunk(content="Do"), then="hang"), "timed out"),
    "drops streams": (wire.stream(wire.chunk(content="Do"), then="cut"), "connection"),
    "rate-limits": (wire.Answer({"error": {"message": "slow down"}}, 429, headers={"retry-after": "40"}), "slow down"),
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_provider_that_stays_down_for_minutes_leaves_a_run_that_can_be_resumed(trouble, log):
    (answer, cause), provider, clock = TROUBLES[trouble], wire.Provider(), FakeClock()

    def note():
        log.add("did it")

    def agent_with(**options):
        return Agent(provider.model(API, **options), tools=[note], evaluator="none", store=store, clock=clock)

    def noted():
        return bool(log.lines("did"))

    try:
        store, began = Store(":memory:"), clock.now()
        provider.answer(wire.calls(API, ("c1", "note", "{}")), answer)
        run = agent_with(timeout_seconds=0.1 if trouble == "hangs" else 30).pursue("it is noted", checks=[noted])
        assert (run.status, run.budget.held.tokens) == ("interrupted", 0)
        assert cause in run.reason
        assert 120 < (clock.now() - began).total_seconds() < 3600
        provider.answer(wire.says(API, "Done."))
        run = agent_with().resume(run.id, checks=[noted])
        assert (run.status, run.output, log.lines("did")) == ("completed", "Done.", ["it"])
    finally:
        provider.stop()
