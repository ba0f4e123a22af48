import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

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


class Relay:
    """Stands between a client and the test's server, and can hang up at the next COMMIT."""

    def __init__(self, url):
        parts = urlsplit(url)
        self._server, self._listener = (parts.hostname, parts.port or 5432), socket.create_server(("127.0.0.1", 0))
        account = parts.netloc.rpartition("@")[0]
        place = f"{account}@127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = parts._replace(netloc=place, query="sslmode=disable").geturl()
        self.commit_is, self.down, self._sockets = None, False, []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                if self.down:
                    client.close()
                    continue
                server = socket.create_connection(self._server)
                self._sockets += client, server
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if self.commit_is and b"COMMIT\0" in data:
                    fate, self.commit_is = self.commit_is, None
                    source.shutdown(socket.SHUT_RDWR)
                    time.sleep(0.3 * (fate == "late"))
                    sink.sendall(b"" if fate == "lost" else data)
                    sink.shutdown(socket.SHUT_WR)
                    return
                sink.sendall(data)

    def go_down(self):
        self.down = True
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.go_down()
        for each in (self._listener, *self._sockets):
            each.close()
