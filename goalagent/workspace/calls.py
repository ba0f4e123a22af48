"""Which calls that may write anywhere are under way in a workspace, in any process, and when a dead one last lived.

Each has an empty file beside the snapshots. Its process holds a lock on that file, and keeps its time fresh.
"""

import fcntl
import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_BEAT_SECONDS = 0.1
GRACE_SECONDS = 0.5
"""For how long after its last sign of life a call may still have been writing."""


class Call(NamedTuple):
    """`until` is `None` while its process lives."""

    file: Path
    run: str
    is_check: bool
    since: float
    until: float | None


class Heartbeat:
    """Marks a call as under way, until `stop`. Its file stays until what the call changed is on record."""

    def __init__(self, repository: Path, run: str, is_check: bool) -> None:
        (repository / "calls").mkdir(exist_ok=True)
        self.is_check = is_check
        self.file = repository / "calls" / f"{run}_{is_check:d}_{time.time()}_{secrets.token_hex(4)}"
        descriptor = os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, args=(descriptor,), name="goalagent-heartbeat", daemon=True).start()

    def _beat(self, descriptor: int) -> None:
        while not self._stopped.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(descriptor)
        os.close(descriptor)

    def stop(self) -> None:
        self._stopped.set()


def under_way(repository: Path, of_run: str = "*") -> list[Call]:
    calls = []
    for file in repository.glob(f"calls/{of_run}_*"):
        run, is_check, since, _ = file.name.split("_")
        until = None
        with file.open("rb") as opened, suppress(BlockingIOError):
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
            until = file.stat().st_mtime + GRACE_SECONDS
        calls.append(Call(file, run, is_check == "1", float(since), until))
    return calls
