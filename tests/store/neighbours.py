"""Other processes that use the same store."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent, indent

_PROGRAM = """
import asyncio, os, sys, threading
from goalagent import Engine, Ledger, LimitReachedError, Spawner, SpawnRefusedError, Store, StoreError, SubGoal, Usage
from tests.continuation.running import advance, create
url = sys.argv[1]
async def main():
{body}
print("ready", flush=True)
sys.stdin.readline()
asyncio.run(main())
"""


@contextmanager
def neighbours(url, body, count=1):
    """Processes that run `body`, the inside of an async function that has the store's `url`, at the same moment."""
    command = [sys.executable, "-c", _PROGRAM.format(body=indent(dedent(body), "    ")), str(url)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = [subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) for _ in range(count)]
    try:
        assert [process.stdout.readline() for process in started] == ["ready\n"] * count
        for process in started:
            print(file=process.stdin, flush=True)
        yield started
    finally:
        for process in started:
            process.kill()
            process.communicate()


def output_of(process):
    output = process.stdout.read()
    assert process.wait() == 0
    return output.strip()
