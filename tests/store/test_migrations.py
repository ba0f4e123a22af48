import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from goalagent import Engine, Store, StoreError
from goalagent.store import migrations
from tests.continuation.running import create

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "goals.db"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def assert_refused_unchanged(path, message):
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises(StoreError, match=message):
        Store(path)
    assert (path.read_bytes(), path.stat().st_mode) == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "script",
    [
        "CREATE TABLE customers (name)",
        "PRAGMA journal_mode = WAL; CREATE TABLE executions (id)",
        "CREATE VIEW one AS SELECT 1",
        "CREATE TABLE goalagent_version (version)",
    ],
)
def test_another_programs_database_is_left_alone(path, script):
    run_sql(path, script)
    assert_refused_unchanged(path, "not a goalagent store")


@pytest.mark.parametrize("text", ["x", "my notes\n", "name,total\n" * 1000], ids=len)
def test_a_file_that_is_no_database_is_left_alone(path, text):
    path.write_text(text)
    assert_refused_unchanged(path, "not a goalagent store")


def test_a_newer_store_is_left_alone(path):
    Store(path).close()
    run_sql(path, "UPDATE goalagent_version SET version = version + 1")
    assert_refused_unchanged(path, "upgrade goalagent")


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(StoreError, match="cannot be used"):
        Store(tmp_path)


async def test_an_older_store_gets_only_the_steps_that_it_lacks_and_all_or_none(path, monkeypatch):
    with Store(path) as store:
        await create(Engine(store))
    released, step = migrations.MIGRATIONS, "CREATE TABLE added (id TEXT)"
    monkeypatch.setattr(migrations, "MIGRATIONS", (*released, (step, "NOT SQL")))
    assert_refused_unchanged(path, "syntax error")
    monkeypatch.setattr(migrations, "MIGRATIONS", (*released, (step,)))
    for _ in range(2):
        with Store(path) as store:
            assert (await Engine(store).get("goal")).status == "ready"
            assert await store.read(lambda tx: tx.execute("SELECT * FROM added", ()).fetchall()) == []


@pytest.mark.parametrize("beforehand", [None, lambda path: path.touch(0o644), lambda path: path.symlink_to("real.db")])
async def test_a_new_store_is_its_owners_alone(path, beforehand):
    if beforehand:
        beforehand(path)
    with Store(path) as store:
        await create(Engine(store))
        files = list(path.parent.iterdir())
        assert len(files) >= 3
        assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
        assert set(files) <= set(map(Path, store.files))


async def test_a_restored_backup_is_as_durable_and_as_shareable_as_the_original(path):
    Store(path).close()
    run_sql(path, f"VACUUM INTO '{path}.backup'")
    with Store(f"{path}.backup") as store:
        pragmas = "journal_mode", "synchronous"
        found = await store.write(lambda tx: [tx.execute(f"PRAGMA {name}", ()).fetchone()[0] for name in pragmas])
    assert found == ["wal", 2]


async def test_a_writer_waits_for_another_process_without_holding_up_the_loop(path):
    engine = Engine(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        creating = asyncio.create_task(create(engine))
        assert await engine.list() == []
        assert not creating.done()
    assert (await creating).revision == 1
