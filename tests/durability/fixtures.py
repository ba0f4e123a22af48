import socket
import subprocess
import tempfile

import pytest

from tests.durability.errands import REPO, Log, Processes


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


@pytest.fixture
def processes():
    started = Processes()
    yield started
    started.close()


@pytest.fixture
def cluster_url(postgres_url, postgres_database):
    # Emptying the store for the next test fires Procrastinate's triggers, which do not name their schema.
    postgres_database[1].execute("SET search_path = public, goalagent")
    return postgres_url


class Server:
    """A PostgreSQL that no other test uses."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.folder, self.port = folder, free.getsockname()[1]
        self.url = self.control("start")

    def control(self, action):
        command = [REPO / "scripts/postgres", action, self.folder, str(self.port)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture(scope="module")
def own_server(postgres_database):
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        yield server
        server.control("stop")
