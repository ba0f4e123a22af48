import asyncio
import threading
from contextlib import suppress

import pytest

from goalagent import Store
from goalagent.runtime.cluster_worker import ClusterWorker
from tests.durability.errands import make_agent
from tests.durability.fixtures import cluster_url, log, own_server, processes  # noqa: F401


class WorkerThread(threading.Thread):
    def __init__(self, worker):
        super().__init__(daemon=True)
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(worker.serve())
        self.start()

    def run(self):
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    def ask_to_stop(self):
        self._loop.call_soon_threadsafe(self._task.cancel)

    def close(self):
        self.ask_to_stop()
        self.join(30)
        assert not self.is_alive()


@pytest.fixture
def shared(cluster_url):  # noqa: F811
    with Store(cluster_url) as store:
        yield store


@pytest.fixture
def new_agent(shared, log):  # noqa: F811
    return lambda **options: make_agent(shared, log, **{"lease_seconds": 2} | options)


@pytest.fixture
def serve(shared):
    """Starts a worker in this process."""
    threads = []

    def start(agent, **options):
        threads.append(WorkerThread(ClusterWorker(agent, **{"drain_seconds": 0} | options)))
        return threads[-1]

    yield start
    for thread in threads:
        thread.close()
