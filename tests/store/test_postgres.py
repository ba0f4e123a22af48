"""What is particular to PostgreSQL: outages, frozen clients, and the password."""

import asyncio
import os
import threading
import traceback
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest

from goalagent import InvalidValueError, Store, StoreError, Workspace
from goalagent.base import text
from goalagent.store import postgres
from tests.durability.fixtures import Relay

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    monkeypatch.setattr(text, "_secrets", ())


@pytest.fixture
def relay(postgres_url):
    with closing(Relay(postgres_url)) as relay:
        yield relay


def add_one(tx):
    tx.execute(
        "INSERT INTO holds VALUES ('counter', '', '', 'x') "
        "ON CONFLICT (spender, id) DO UPDATE SET record = holds.record || 'x'",
        (),
    )


def count(tx):
    return tx.execute("SELECT COALESCE(SUM(LENGTH(record)), 0) FROM holds", ()).fetchone()[0]


@pytest.mark.parametrize("fate", ["lost", "unanswered", "late"])
async def test_a_commit_whose_outcome_is_unknown_happens_exactly_once(relay, fate):
    called = []

    def work(tx):
        add_one(tx)
        tx.after_commit(lambda: called.append(1))
        return count(tx)

    with Store(relay.url) as store:
        await store.write(add_one)
        relay.commit_is = fate
        assert await store.write(work) == 2
        assert (relay.commit_is, await store.read(count), called) == (None, 2, [1])


async def test_a_short_outage_is_waited_out_and_a_long_one_is_named(relay, monkeypatch):
    with Store(relay.url) as store:
        relay.go_down()
        asyncio.get_running_loop().call_later(0.2, setattr, relay, "down", False)
        await store.write(add_one)
        relay.go_down()
        monkeypatch.setattr(postgres, "OUTAGE_SECONDS", 0.2)
        with pytest.raises(StoreError, match=r"has been out of reach for 0\.2 seconds: connection failed"):
            await store.write(add_one)
        relay.down = False
        assert await store.read(count) == 1


async def test_a_client_that_freezes_in_its_transactions_loses_their_lock(postgres_url):
    thaw, locked, turns = threading.Event(), threading.Event(), []

    def freeze(tx):
        tx.lock("tree")
        turns.append(1)
        locked.set()
        thaw.wait()
        add_one(tx)

    def hang_on(tx):
        """A frozen client does not try again when its wait for the lock ends."""
        try:
            freeze(tx)
        finally:
            thaw.wait()

    def live(tx):
        tx.lock("tree")
        return len(turns), count(tx)

    with Store(postgres_url) as frozen, Store(postgres_url) as other:
        writes = [frozen.write(hang_on) for _ in range(4)]
        await asyncio.to_thread(locked.wait)
        try:
            assert await other.write(live) == (1, 0)
        finally:
            thaw.set()
        await asyncio.gather(*writes)
        assert await other.read(count) == 4


async def test_a_database_that_is_read_only_says_so(postgres_url, postgres_database):
    Store(postgres_url).close()
    read_only = f"{postgres_url}{'&' if '?' in postgres_url else '?'}options=-cdefault_transaction_read_only%3Don"
    with Store(read_only) as store:
        assert await store.read(count) == 0
        with pytest.raises(StoreError, match="read-only transaction"):
            await store.write(add_one)


async def test_several_can_create_the_tables_at_once_and_others_are_left_alone(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("DROP SCHEMA IF EXISTS goalagent CASCADE; CREATE TABLE public.holds (mine TEXT)")
        for store in await asyncio.gather(*(asyncio.to_thread(Store, postgres_url) for _ in range(6))):
            with store:
                await store.write(add_one)
        assert connection.execute("SELECT LENGTH(record) FROM goalagent.holds").fetchall() == [(6,)]
        assert connection.execute("SELECT * FROM public.holds").fetchall() == []
        connection.execute("DROP TABLE public.holds")


@pytest.mark.filterwarnings("ignore:.*fork")
async def test_a_forked_process_does_not_share_its_parents_connections(postgres_url):
    def backend(tx):
        return tx.execute("SELECT pg_backend_pid()", ()).fetchone()[0]

    async def differs():
        return await store.read(backend) != mine

    with Store(postgres_url) as store:
        mine = await store.read(backend)
        if not (pid := os.fork()):
            try:
                os._exit(not asyncio.run(differs()))
            finally:
                os._exit(2)
        assert (os.waitpid(pid, 0)[1], await store.read(backend)) == (0, mine)


def with_password(url, where, password, monkeypatch):
    parts = urlsplit(url)
    if parts.password:
        pytest.skip("the test server checks passwords")
    if where == "PGPASSWORD":
        monkeypatch.setenv("PGPASSWORD", password)
        return url
    if where == "query":
        return parts._replace(query=f"password={password}").geturl()
    return parts._replace(netloc=parts.netloc.replace("@", f":{password}@")).geturl()


@pytest.mark.parametrize("password", ["zq7", "zq7-a-much-longer-one", "zq7%40%2F"])
@pytest.mark.parametrize("where", ["account", "query", "PGPASSWORD"])
async def test_the_password_is_shown_nowhere(postgres_url, where, password, monkeypatch, tmp_path, caplog):
    caplog.set_level("DEBUG")
    url = with_password(postgres_url, where, password, monkeypatch)
    monkeypatch.setenv("DATABASE_URL", url)
    monkeypatch.setenv("ANOTHER_URL", url.replace("postgresql", "postgres") + "&application_name=shop")
    monkeypatch.setenv("DB_PASSWORD", password if where == "PGPASSWORD" else password.replace("%40%2F", "@/"))
    (tmp_path / "start.sh").write_text(f"PGPASSWORD={password}" if where == "PGPASSWORD" else f"--store {url}")
    with pytest.raises(StoreError, match="does not exist") as missing:
        Store(url.replace("/goalagent_test_", "/missing_"))
    with Store(url) as store:
        with pytest.raises(StoreError) as failed:
            await store.write(lambda tx: tx.execute("nonsense", ()))
        # The output is scrubbed, so the environment is looked at in a file.
        command = await Workspace(tmp_path, unconfined=True).run("env > env.txt; cat start.sh", timeout_seconds=30)
        shown = [store.name, repr(store), repr(store.database), command.output, (tmp_path / "env.txt").read_text()]
    shown += [*traceback.format_exception(missing.value), *traceback.format_exception(failed.value), caplog.text]
    assert [line for each in shown for line in each.splitlines() if "zq7" in line and "PYTEST" not in line] == []


@pytest.mark.parametrize(
    "rest",
    [
        "u:zq7@zq7@{}/db",
        "u:zq7/zq7@{}/db",
        "u:7/zq7@{}/db",
        "u:zq7%zz@{}/db",
        "{}/db?password=a&zq7",
        "{}?password=zq7@a",
    ],
)
def test_a_url_with_an_unescaped_password_is_refused_without_repeating_it(rest, monkeypatch):
    monkeypatch.setattr(psycopg.Connection, "connect", lambda **_: pytest.fail("it tried to connect"))
    with pytest.raises(InvalidValueError, match="write @ as %40") as refused:
        Store("postgresql://" + rest.format("127.0.0.1:1"))
    assert "zq7" not in str(refused.value) and refused.value.__context__ is None
