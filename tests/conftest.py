import os
import secrets
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from hypothesis import HealthCheck, settings

from goalagent import Engine, Store
from goalagent.base.text import KEY_VARIABLES
from tests.clock import FakeClock

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck])
settings.load_profile("quick")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path_factory, monkeypatch):
    """No test sees the user's keys or store."""
    for name in (*KEY_VARIABLES, "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOALAGENT_MODEL", "GOALAGENT_STORE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GOALAGENT_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session")
def test_data():
    """The folder with `provider-recordings`, `judge-cases` and `junit-reports`."""
    if "GOALAGENT_TEST_DATA" not in os.environ:
        pytest.skip("GOALAGENT_TEST_DATA is not set")
    return Path(os.environ["GOALAGENT_TEST_DATA"])


@pytest.fixture(scope="session")
def postgres_database():
    """The URL of a database that this test process has to itself, and a connection to it."""
    if "GOALAGENT_TEST_POSTGRES" not in os.environ:
        pytest.skip("GOALAGENT_TEST_POSTGRES is not set")
    psycopg = pytest.importorskip("psycopg")
    server, name = os.environ["GOALAGENT_TEST_POSTGRES"], f"goalagent_test_{secrets.token_hex(6)}"
    parts = urlsplit(server)
    url = f"{parts.scheme}://{parts.netloc}/{name}" + (f"?{parts.query}" if parts.query else "")
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("SET search_path = public, goalagent")  # The job queue's triggers name no schema.
        yield url, connection
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def postgres_url(postgres_database):
    """The URL of a PostgreSQL store that holds no goals. A test that changes the schema must drop it afterwards."""
    url, connection = postgres_database
    connection.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
    )
    tables = connection.execute(
        "SELECT tablename FROM pg_tables WHERE schemaname = 'goalagent' AND tablename <> 'goalagent_version'"
    )
    for (table,) in tables.fetchall():
        connection.execute(f"DELETE FROM goalagent.{table}")
    return url


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path_factory):
    """Where several processes can open one empty store."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path_factory.mktemp("store") / "goals.db")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request, tmp_path_factory):
    """An empty store of each kind."""
    if request.param == "postgres":
        location = request.getfixturevalue("postgres_url")
    else:
        location = ":memory:" if request.param == "memory" else tmp_path_factory.mktemp("store") / "goals.db"
    with Store(location) as opened:
        yield opened


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def engine(store, clock):
    return Engine(store, clock=clock)
