"""Running measurements, each in a fresh process and an empty folder, and keeping their figures."""

import argparse
import compileall
import json
import os
import platform
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
MOST_REPEATS = 5
_TIMEOUT_SECONDS = 900
_PRIVATE = ("GOALAGENT_", "OPENAI_", "ANTHROPIC_", "LANGSMITH_", "LANGCHAIN_", "DBOS", "OTEL_", "LOGFIRE_")


def execute(*command: object, expect: int = 0, **variables: str) -> str:
    """Run a command with none of the user's keys, stores or tracing, and return its output."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_PRIVATE)}
    environment |= {"no_proxy": "127.0.0.1"} | variables
    options = {"cwd": ROOT, "env": environment, "stdin": subprocess.DEVNULL, "timeout": _TIMEOUT_SECONDS}
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    if done.returncode != expect:
        raise RuntimeError(f"{' '.join(map(str, command))[:300]} exited {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout


def in_process(function: str, python: object = sys.executable, /, **arguments: object) -> dict:
    """The figures of `module:function` in this package, with the peak memory of the process that ran it."""
    with tempfile.TemporaryDirectory(prefix="speed-") as folder:
        command = (python, "-m", "evals.speed.child", function, folder, json.dumps(arguments))
        execute(*command, GOALAGENT_HOME=f"{folder}/home")
        return json.loads(Path(folder, "figures.json").read_text())


def repeat(measurements: Mapping[tuple, Callable[[], dict]], seconds_each: float) -> dict:
    """Medians, nested by key. The measurements take turns, so that a change in the machine's load falls on all.

    Each is made once, and again for as long as another try would keep it within `seconds_each`.
    """
    samples, spent = {key: [] for key in measurements}, dict.fromkeys(measurements, 0.0)
    for done in range(MOST_REPEATS):
        for key, measure in measurements.items():
            if done and (len(samples[key]) < done or spent[key] * (done + 1) / done > seconds_each):
                continue
            started = time.perf_counter()
            samples[key].append(measure())
            spent[key] += (seconds := time.perf_counter() - started)
            print(f"{seconds:6.1f} s ", *key, file=sys.stderr)
    medians: dict = {}
    for key, taken in samples.items():
        place = medians
        for part in key:
            place = place.setdefault(str(part), {})
        place |= {name: round(statistics.median(each[name] for each in taken), 6) for name in taken[0]}
        place["repeats"] = len(taken)
    return medians


def machine() -> dict:
    scratch, cpus = Path(tempfile.gettempdir()).resolve(), Path("/proc/cpuinfo")
    mounts = [each for each in psutil.disk_partitions(all=True) if scratch.is_relative_to(each.mountpoint)]
    lines = cpus.read_text().splitlines() if cpus.exists() else []
    return {
        "date": date.today().isoformat(),
        "cpu": next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
        "file_system": max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype,
        "load": round(os.getloadavg()[0], 1),
        "python": platform.python_version(),
        "sqlite": sqlite3.sqlite_version,
    }


def main(
    name: str,
    description: str,
    parts: list[str],
    measure: Callable[[list[str], float], dict],
    render: Callable[[dict], str],
    seconds_each: float,
) -> None:
    """A whole run replaces `evals/results/NAME.json` and its block of the manual. A part is only printed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", action="append", choices=parts, help="print this part, and write nothing")
    parser.add_argument("--seconds", type=float, default=seconds_each, help="the time for one measurement's repeats")
    options, started = parser.parse_args(), time.perf_counter()
    # pip compiles the peers as it installs them. A checkout is not compiled where PYTHONDONTWRITEBYTECODE is set.
    compileall.compile_dir(ROOT / "goalagent", quiet=1)
    results = {"machine": machine()} | measure(options.only or parts, options.seconds)
    text = render(results)
    print(text)
    print(f"Took {time.perf_counter() - started:.0f} s.", file=sys.stderr)
    if not options.only:
        (ROOT / "evals" / "results" / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
        page = ROOT / "docs" / "speed.md"
        page.write_text(with_block(page.read_text(), name, text))


def with_block(page: str, name: str, text: str) -> str:
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    return f"{page[: page.index(begin)]}{begin}\n\n{text}\n\n{page[page.index(end) :]}"
