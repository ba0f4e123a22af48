"""Runs errands in a process that tests can end.

python -m tests.durability.runner pursue STORE LOG ID CONDITION OPTIONS
python -m tests.durability.runner crash STORE FOLDER MOMENT CONDITION
python -m tests.durability.runner serve STORE FOLDER CONDITION
"""

import asyncio
import itertools
import json
import os
import signal
import sys
from pathlib import Path

from goalagent import Spawner, Store
from tests.durability.errands import Log, make_agent

RESERVATION = 3000


def pursue(store, folder, id, condition, options="{}"):
    options = json.loads(options)
    limits = {"max_tokens": options.pop("max_tokens", None)}
    agent = make_agent(store, Log(folder), spawner=Spawner(reservation=RESERVATION), **options)
    print(asyncio.run(agent.apursue(condition, id=id, **limits)).status)


def crash(location, folder, moment, condition):
    """Pursue the goal as `run1`, `run2`... each in a process that is killed at that commit, until one gets through."""
    make_agent(":memory:", Log(Path(folder) / "warm-up"))
    for number in itertools.count(1):
        if not (pid := os.fork()):
            store = Store(location)
            kill_at(store, number, moment)
            pursue(store, Path(folder) / f"run{number}", f"run{number}", condition)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
            print(number)
            sys.exit(status)


def kill_at(store, number, moment):
    write, numbers = store.database.write, itertools.count(1)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def doomed(work, tx):
        tx.after_commit(die)
        result = work(tx)
        if moment == "before":
            die()
        return result

    store.database.write = lambda work: write((lambda tx: doomed(work, tx)) if next(numbers) == number else work)


def serve(location, folder, condition):
    """For each id on standard input, pursue or resume it in a new process, and print that process's id and end."""
    make_agent(":memory:", Log(Path(folder) / "warm-up"))
    for id in map(str.strip, sys.stdin):
        if not (pid := os.fork()):
            agent = make_agent(location, Log(Path(folder) / id), pause_seconds=0.01)
            print(os.getpid(), flush=True)
            asyncio.run(agent.apursue(condition, id=id))
            signal.pause()
        os.waitpid(pid, 0)
        print("ended", flush=True)


if __name__ == "__main__":
    {"pursue": pursue, "crash": crash, "serve": serve}[sys.argv[1]](*sys.argv[2:])
