"""Naming who holds a lease, so that a dead holder can be told from a slow one."""

import itertools
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from zlib import crc32

_numbers = itertools.count()
_living: dict[str, Callable[[], None] | None] = {}


@cache
def _machine() -> str:
    """Process ids can be compared only on one host and, with containers, in one namespace."""
    parts = [socket.gethostname()]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        parts += boot.read(), os.readlink("/proc/self/ns/pid")
    return f"{crc32(' '.join(parts).encode()):08x}"


@cache
def _process(pid: int) -> str:
    return f"{_machine()}:{pid}:{time.time():.3f}"


def process() -> str:
    """The name of a holder that lives as long as this process."""
    return f"{_process(os.getpid())}:"


def begin(on_stop: Callable[[], None] | None = None) -> str:
    """A new holder's name. It lives until `end`."""
    name = f"{process()}{next(_numbers)}"
    _living[name] = on_stop
    return name


def end(name: str) -> None:
    _living.pop(name, None)


def ask_to_stop(name: str) -> None:
    """Reach a holder in this process at once. One elsewhere reads the request from the store."""
    if on_stop := _living.get(name):
        on_stop()


def is_dead(name: str) -> bool:
    """True only where that is certain, which needs the holder to be on this machine."""
    if name.startswith(process()):
        return name != process() and name not in _living
    machine, pid, seen_at, _ = name.split(":")
    if machine != _machine():
        return False
    import psutil

    try:
        found = psutil.Process(int(pid))
        # A process that began after the holder was named has only inherited its id.
        return found.status() == psutil.STATUS_ZOMBIE or found.create_time() > float(seen_at) + 2
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False
