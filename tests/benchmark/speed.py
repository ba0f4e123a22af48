"""Time and peak memory of `goalagent eval` on generated cases: python -m tests.benchmark.speed [CASES]"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from goalagent import Profile, ScriptedModel
from tests.benchmark.sample import case, verdict

JUDGE = "--judge anthropic:claude-sonnet-5-6"
INSTANT = "--judge tests.benchmark.speed:Instant --max-tokens 100b --cache {0}/cache"
STEPS = {
    "run, baseline": "run {0}/cases.jsonl --judge says-so --out {0}/a.jsonl --report {0}/a.html",
    "run, instant model": f"run {{0}}/cases.jsonl {INSTANT} --out {{0}}/b.jsonl",
    "run, from the cache": f"run {{0}}/cases.jsonl {INSTANT}",
    "compare": "compare {0}/a.jsonl {0}/b.jsonl",
    "export": f"export {{0}}/cases.jsonl {JUDGE}",
    "score": "score {0}/cases.jsonl --replies {0}/replies.jsonl",
}


class Instant:
    name, profile = "instant", Profile()
    generate = ScriptedModel(lambda request: verdict()).generate


def measure(folder, count):
    with open(folder / "cases.jsonl", "w") as file:
        for number in range(count):
            record = case(number // 2, number % 2)
            record["evidence"]["observations"][0]["result"] += "\ntests/test_app.py::test_one ran" * 30
            print(json.dumps(record), file=file)
    print(f"{count:,} cases, {(folder / 'cases.jsonl').stat().st_size / 1e6:.0f} MB")
    for name, arguments in STEPS.items():
        started = time.perf_counter()
        with open(folder / "stdout", "w") as stdout:
            start = [sys.executable, "-c", "from goalagent.cli import main; main()", "eval"]
            process = subprocess.Popen([*start, *(each.format(folder) for each in arguments.split())], stdout=stdout)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, name
        seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(f"{name:20} {seconds:6.1f} s {cpu:6.1f} s of CPU {megabytes:5.0f} MB", flush=True)
        if name == "export":
            with open(folder / "stdout") as lines, open(folder / "replies.jsonl", "w") as replies:
                for line in lines:
                    print(json.dumps({"custom_id": json.loads(line)["custom_id"], "text": verdict()}), file=replies)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
