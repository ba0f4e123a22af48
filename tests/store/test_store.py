import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar

import pytest

from goalagent import Engine, InvalidValueError, Store, StoreError
from tests.continuation.running import advance, create
from tests.store.neighbours import neighbours, output_of

pytestmark = pytest.mark.anyio


def adding(name, then=None):
    def work(tx):
        tx.execute("INSERT INTO holds VALUES ('', ?, '', '')", (name,))
        return then(tx) if then else name

    return work


def raising(error):
    def work(tx):
        raise error

    return work


async def names(store):
    return await store.read(lambda tx: sorted(name for (name,) in tx.execute("SELECT id FROM holds", ()).fetchall()))


async def test_a_failing_member_of_a_group_undoes_only_itself(store):
    works = adding("a"), adding("b", raising(KeyError("b"))), adding("c", adding("c")), adding("d")
    a, b, c, d = await asyncio.gather(*map(store.write, works), return_exceptions=True)
    assert (a, type(b), type(c), d) == ("a", KeyError, StoreError, "d")
    assert await names(store) == ["a", "d"]


async def test_after_commit_runs_before_the_caller_and_only_for_work_that_stands(store):
    called = []

    def noting(name, fail):
        def work(tx):
            tx.after_commit(lambda: called.append(name))
            if fail:
                raise KeyError(name)

        return work

    with pytest.raises(KeyError):
        await store.write(noting("undone", True))
    await store.write(noting("kept", False))
    assert called == ["kept"]


async def test_after_commit_runs_in_the_context_of_its_own_writer(store):
    writer, seen = ContextVar("writer"), {}

    async def write(name):
        writer.set(name)
        await store.write(lambda tx: tx.after_commit(lambda: seen.update({name: writer.get()})))

    await asyncio.gather(*map(write, "abc"))
    assert seen == {"a": "a", "b": "b", "c": "c"}


async def test_work_that_raises_stop_iteration_still_answers(store):
    with pytest.raises(RuntimeError, match="StopIteration"):
        await store.write(raising(StopIteration()))


async def test_a_cancelled_writer_learns_of_it_only_after_its_write(store):
    committed = []

    async def write():
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        await store.write(adding("a", lambda tx: tx.after_commit(lambda: committed.append(True))))

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(write())
    assert committed == [True]
    assert await names(store) == ["a"]


async def test_a_writer_cancelled_while_the_store_is_locked_still_waits_for_its_write(tmp_path):
    with Store(tmp_path / "goals.db") as store, closing(sqlite3.connect(tmp_path / "goals.db")) as other:
        other.execute("BEGIN IMMEDIATE")

        async def write(name):
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            await store.write(adding(name))

        writers = [asyncio.create_task(write(str(n))) for n in range(100)]
        assert not (await asyncio.wait(writers, timeout=0.05))[0]
        other.rollback()
        await asyncio.wait(writers)
        assert all(writer.cancelled() for writer in writers)
        assert len(await names(store)) == 100


async def test_writes_asked_for_together_share_commits(tmp_path):
    with Store(tmp_path / "goals.db") as store:
        statements = []
        store.database._writer.set_trace_callback(statements.append)
        await asyncio.gather(*(store.write(adding(str(n))) for n in range(200)))
        assert 1 <= statements.count("COMMIT") <= 7
        assert len(await names(store)) == 200


def test_one_store_serves_many_threads_and_loops(store):
    async def pursue(prefix):
        engine = Engine(store)
        await asyncio.gather(*(create(engine, f"{prefix}-{n}") for n in range(5)))
        await asyncio.gather(*(advance(engine, f"{prefix}-{n}") for n in range(5)))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda prefix: asyncio.run(pursue(prefix)), range(8)))
    assert len(asyncio.run(Engine(store).list(status="completed"))) == 40


async def test_a_closed_store_says_so(store):
    store.close()
    store.close()
    for use in (store.write, store.read):
        with pytest.raises(StoreError, match="closed"):
            await use(adding("a"))


@pytest.mark.parametrize("in_memory", [True, False])
def test_closing_lets_a_transaction_that_has_begun_commit(tmp_path, in_memory):
    store, begun, go_on = Store(":memory:" if in_memory else tmp_path / "db"), threading.Event(), threading.Event()

    def slowly(tx):
        begun.set()
        go_on.wait()
        return adding("late")(tx)

    async def write():
        return await store.write(slowly)

    with ThreadPoolExecutor(1) as threads:
        written = threads.submit(asyncio.run, write())
        begun.wait()
        threading.Timer(0.05, go_on.set).start()
        store.close()
        assert written.result() == "late"


def test_closing_or_exiting_under_busy_threads_never_crashes(tmp_path):
    body = """
    slow = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 9999) SELECT SUM(i) FROM n"
    async def keep_busy(use, busy):
        try:
            while True:
                await use(lambda tx: (busy.release(), tx.execute(slow, ()).fetchall()))
        except StoreError:
            pass
    for round in range(21):
        store, busy = Store(url if round % 2 == 0 else ":memory:"), threading.Semaphore(0)
        for use in (store.read, store.write):
            threading.Thread(target=asyncio.run, args=(keep_busy(use, busy),), daemon=True).start()
        busy.acquire(), busy.acquire()
        if round < 20:
            store.close()
    print("alive")
    """
    with neighbours(tmp_path / "goals.db", body) as (process,):
        assert output_of(process) == "alive"


async def test_twenty_processes_create_and_share_one_file(tmp_path):
    body = """
    engine = Engine(Store(url))
    for n in range(5):
        await create(engine, f"{os.getpid()}-{n}")
        await advance(engine, f"{os.getpid()}-{n}")
    """
    with neighbours(tmp_path / "new" / "goals.db", body, 20) as processes:
        assert [output_of(process) for process in processes] == [""] * 20
    assert len(await Engine(tmp_path / "new" / "goals.db").list(status="completed")) == 100


@pytest.mark.parametrize("location", ["", "  ", "mysql://localhost/goals", 5, b"goals.db"])
def test_a_location_that_is_no_store_is_refused(location):
    with pytest.raises(InvalidValueError, match="a store is"):
        Store(location)


@pytest.mark.parametrize("location", ["host=db password=hunter2", "postgresql:/me:hunter2@db/goals"])
def test_a_mistyped_url_is_not_taken_for_a_file(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidValueError, match="postgresql://") as refusal:
        Store(location)
    assert "hunter2" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


def test_a_home_that_cannot_be_a_folder_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GOALAGENT_HOME", str(tmp_path / "file"))
    with pytest.raises(StoreError, match="set GOALAGENT_HOME"):
        Store()


def test_the_default_is_the_variable_or_else_the_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GOALAGENT_HOME", str(tmp_path))
    assert Store().name == str(tmp_path / "goals.db")
    monkeypatch.setenv("GOALAGENT_STORE", str(tmp_path / "other.db"))
    assert Store().name == str(tmp_path / "other.db")
