"""What the wide cases share."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from evals.speed.harness import execute

T = TypeVar("T")


class Times(dict[str, float]):
    """Seconds, by the name of what was done."""

    def call(self, name: str, function: Callable[..., T], /, *args: object, **options: object) -> T:
        started = time.perf_counter()
        result = function(*args, **options)
        self[name] = time.perf_counter() - started
        return result

    def command(self, name: str, *arguments: object, **options) -> str:
        """Time `goalagent ARGUMENTS` as a whole process."""
        options["GOALAGENT_HOME"] = os.environ["GOALAGENT_HOME"]
        return self.call(f"`goalagent {name}`", execute, sys.executable, "-m", "goalagent", *arguments, **options)


def empty_folder(parent: Path, name: str = "project") -> Path:
    (folder := parent / name).mkdir()
    return folder
