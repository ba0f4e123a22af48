"""Run goals on worker processes while workers are killed and frozen and PostgreSQL crashes; then measure throughput.

    python evals/soak.py [--goals 2000] [--seed 1] [--only soak|throughput] [--output evals/results/soak.json]

It starts a PostgreSQL of its own, with fsync on, and exits 1 if any guarantee was broken.
"""

import argparse
import asyncio
import itertools
import json
import logging
import os
import platform
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

HERE = Path(__file__).parent
TAKEOVER_LIMIT_SECONDS = 15
FREEZE_SECONDS = 14  # Longer than a lease, so that the worker thaws to find itself replaced.
SECONDS_BETWEEN_FAULTS = 1.5, 3.5
FAULTS = "kill", "freeze", "kill", "restart"
PATIENCE_SECONDS = 120
SMALL_BUDGET, LARGE_BUDGET = 5000, 1_000_000
ROUTINE = re.compile(r" is (completed|limited): |lost its worker|serving the agent")


class Cluster:
    def __init__(self, folder: Path, data: Path) -> None:
        self.folder, self.data, self.workers = folder, data, []
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = self.server("start")
        self.query("ALTER SYSTEM SET fsync = on")
        self.query("SELECT pg_reload_conf()")

    def server(self, action: str) -> str:
        command = [HERE.parent / "scripts/postgres", action, self.data, str(self.port)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def query(self, statement: str, *parameters: object) -> list[tuple]:
        with psycopg.connect(self.url, autocommit=True, options="-c search_path=goalagent") as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else []

    def start_worker(self, latency_seconds: float) -> subprocess.Popen:
        command = [sys.executable, "-c", "from goalagent.cli import main; main()", "worker", "soak_agent:agent"]
        with open(self.folder / "workers.log", "a") as log:
            environment = os.environ | {"SOAK_LATENCY": str(latency_seconds)}
            self.workers.append(subprocess.Popen(command, cwd=HERE, env=environment, stderr=log))
        return self.workers[-1]

    def kill(self, worker: subprocess.Popen) -> None:
        worker.kill()
        worker.wait()
        self.workers.remove(worker)

    def stop_workers(self) -> None:
        for worker in self.workers[:]:
            self.kill(worker)

    def unfinished(self) -> int:
        return self.query("SELECT COUNT(*) FROM handovers WHERE since IS NOT NULL")[0][0]

    def busy_workers(self) -> list[subprocess.Popen]:
        holders = self.query("SELECT holder FROM tallies WHERE holder IS NOT NULL")
        return [each for each in self.workers if any(f":{each.pid}:" in holder for (holder,) in holders)]

    def progress(self):
        """Yields until every run is back from the workers, or none has come back for a long time."""
        least, changed_at = None, 0.0
        while left := self.unfinished():
            if left != least:
                least, changed_at = left, time.monotonic()
            elif time.monotonic() - changed_at > PATIENCE_SECONDS:
                return
            yield left

    def lines(self, file: str) -> list[str]:
        return (self.folder / file).read_text().splitlines()


async def in_batches(calls, size: int = 50) -> list:
    results = []
    while batch := list(itertools.islice(calls, size)):
        results += await asyncio.gather(*batch)
    return results


def submit(agent, kinds: dict[str, str]) -> None:
    calls = (
        agent.asubmit(
            f"{kind} goal {id} is paid", id=id, max_tokens=SMALL_BUDGET if kind == "endless" else LARGE_BUDGET
        )
        for id, kind in kinds.items()
    )
    asyncio.run(in_batches(calls))


def disturb(cluster: Cluster, chance: random.Random, latency: float) -> tuple[Counter, list[tuple[str, str, float]]]:
    """Returns the faults, and each goal that a worker held when it was struck."""
    faults, struck, frozen = Counter(), [], {}
    order, next_at = itertools.cycle(FAULTS), time.time() + 4
    for _ in cluster.progress():
        time.sleep(0.2)
        for worker in [each for each, thaw_at in frozen.items() if thaw_at <= time.time()]:
            worker.send_signal(signal.SIGCONT)
            del frozen[worker]
        # A worker that finds no server as it starts says so and exits, so the newest must be at work first.
        if time.time() < next_at or cluster.workers[-1] not in (*frozen, *cluster.busy_workers()):
            continue
        if (fault := next(order)) == "restart":
            cluster.server("restart")
        else:
            if not (busy := [each for each in cluster.busy_workers() if each not in frozen]):
                continue
            worker, now = chance.choice(busy), time.time()
            if fault == "kill":
                cluster.kill(worker)
                cluster.start_worker(latency)
            else:
                worker.send_signal(signal.SIGSTOP)
                frozen[worker] = now + FREEZE_SECONDS
            held = cluster.query("SELECT id FROM tallies WHERE holder LIKE %s", f"%:{worker.pid}:%")
            struck += [(fault, id, now) for (id,) in held]
        faults[fault] += 1
        next_at = time.time() + chance.uniform(*SECONDS_BETWEEN_FAULTS)
    for worker in frozen:
        worker.send_signal(signal.SIGCONT)
    time.sleep(2)  # So that a worker which has just thawed can do its worst.
    return faults, struck


def takeover_seconds(agent, id: str, struck_at: float) -> float:
    """From the fault until a worker next began a stage of the goal, or it stopped at a limit or had just ended."""
    later = [each for each in agent.goals.history(id) if each.at.timestamp() > struck_at]
    taken = next((each for each in later if each.to_status not in ("interrupted", "ready")), None)
    return taken.at.timestamp() - struck_at if taken else float("inf") if later else 0


def soak(cluster: Cluster, agent, goals: int, seed: int) -> dict:
    from goalagent.base.prompts import prompt

    chance, latency = random.Random(seed), 0.2
    kinds = {f"g{n}": chance.choices(("plain", "tree", "endless"), (65, 25, 10))[0] for n in range(goals)}
    submit(agent, kinds)
    began = time.monotonic()
    for _ in range(4):
        cluster.start_worker(latency)
    faults, struck = disturb(cluster, chance, latency)
    seconds, died = time.monotonic() - began, sum(each.poll() is not None for each in cluster.workers)
    cluster.stop_workers()

    runs = asyncio.run(in_batches(map(agent.goals.aget, kinds)))
    everyone = [goal for run in runs for goal in (run, *run.children)]
    evidence = asyncio.run(in_batches(agent.goals.aevidence(goal.id) for goal in everyone))
    payments = [call for each in evidence for call in each["observations"] if call["tool"] == "pay"]
    effects, billed = Counter(cluster.lines("effects")), Counter()
    for id, tokens in map(str.split, cluster.lines("bills")):
        billed[id] += int(tokens)

    def ended_rightly(run) -> bool:
        if kinds[run.id] == "endless":
            return run.limit == "max_tokens"
        return [each.status for each in (run, *run.children)] == ["completed"] * (3 if kinds[run.id] == "tree" else 1)

    takeovers = {
        fault: sorted(takeover_seconds(agent, id, at) for each, id, at in struck if each == fault)
        for fault in ("kill", "freeze")
    }
    unknown = [call for call in payments if call["result"] == prompt("outcome_unknown")]
    return {
        "seed": seed,
        "goals": goals,
        "goals_with_children": len(everyone),
        "workers": 4,
        "seconds": round(seconds, 1),
        "load_average": round(os.getloadavg()[1], 1),
        "faults": dict(faults),
        "effects": len(effects),
        "effects_reported_as_unknown": len(unknown),
        "takeovers": {
            fault: {
                "count": len(each),
                "median_seconds": round(statistics.median(each), 1),
                "longest_seconds": round(each[-1], 1),
            }
            for fault, each in takeovers.items()
            if each
        },
        "broken": {
            "goals_lost": sum(not ended_rightly(run) for run in runs),
            "effects_done_twice": sum(count > 1 for count in effects.values()),
            "effects_claimed_but_not_done": sum(
                call not in unknown and call["arguments"]["invoice"] not in effects for call in payments
            ),
            "ceilings_passed": sum(
                max(billed[run.id], run.budget.spent.tokens) > run.budget.max_tokens for run in runs
            ),
            "calls_not_charged": sum(billed[run.id] > run.budget.spent.tokens for run in runs),
            "holds_or_reservations_left": sum(
                bool(run.budget.held.tokens or run.budget.reserved.tokens) for run in runs
            ),
            "slow_takeovers": sum(each > TAKEOVER_LIMIT_SECONDS for some in takeovers.values() for each in some),
            "workers_that_died_unprompted": died,
        },
    }


def cpu_seconds(processes) -> float:
    return sum(sum(each.cpu_times()[:4]) for each in processes)


def throughput(cluster: Cluster, agent, workers: int, latency: float, goals: int) -> dict:
    """Plain goals from a full queue, counted once every worker has started."""
    prefix = f"t{workers}x{round(latency * 1000)}n"
    submit(agent, {f"{prefix}{n}": "plain" for n in range(goals)})
    started = [psutil.Process(cluster.start_worker(latency).pid) for _ in range(workers)]
    server = psutil.Process(int((cluster.data / "postmaster.pid").read_text().split()[0]))
    marks = []
    for left in cluster.progress():
        if marks or len(cluster.busy_workers()) == workers:
            with suppress(psutil.NoSuchProcess):
                used = cpu_seconds(started), cpu_seconds([server, *server.children()])
                marks.append((time.monotonic(), -left, *used))
        time.sleep(0.5)
    cluster.stop_workers()
    seconds, done, in_workers, in_server = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    return {
        "workers": workers,
        "model_seconds": latency,
        "goals_per_second": round(done / seconds, 1),
        "worker_cpu_ms_per_goal": round(1000 * in_workers / done, 1),
        "postgres_cpu_ms_per_goal": round(1000 * in_server / done, 1),
        "load_average": round(os.getloadavg()[0], 1),
    }


def one_tree(cluster: Cluster, agent, workers: int = 2, items: int = 1000) -> dict:
    """The same goals as the items of one fan-out, whose writers take turns."""
    for _ in range(workers):
        cluster.start_worker(0)
    run = agent.wait_for(agent.submit("plain goal i{item} is paid", items=range(items)).id, timeout=600)
    cluster.stop_workers()
    assert run.status == "completed", run.reason
    seconds = (run.updated_at - run.children[0].created_at).total_seconds()
    return {"workers": workers, "items": items, "goals_per_second": round(items / seconds, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--goals", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=["soak", "throughput"])
    parser.add_argument("--output", type=Path, help="a JSON file to update")
    options = parser.parse_args()
    logging.getLogger("goalagent").setLevel(logging.ERROR)
    results = json.loads(options.output.read_text()) if options.output and options.output.exists() else {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as data:
        cluster = Cluster(Path(folder), Path(data))
        try:
            os.environ.update(SOAK_FOLDER=folder, GOALAGENT_HOME=folder, GOALAGENT_STORE=cluster.url)
            from soak_agent import agent

            results["machine"] = {
                "cores": len(os.sched_getaffinity(0)),
                "architecture": platform.machine(),
                "python": platform.python_version(),
                "postgresql": cluster.query("SHOW server_version")[0][0].split()[0],
            }
            if options.only != "throughput":
                results["soak"] = soak(cluster, agent, options.goals, options.seed)
                troubles = Counter(line[20:] for line in cluster.lines("workers.log") if not ROUTINE.search(line))
                print(*(f"{count} x {line}" for line, count in troubles.most_common(10)), sep="\n", file=sys.stderr)
            if options.only != "soak":
                results["throughput"] = [
                    throughput(cluster, agent, workers, latency, 200 * workers if latency else 2000)
                    for latency in (0, 1)
                    for workers in (1, 2, 4)
                ]
                results["one_tree"] = one_tree(cluster, agent)
        finally:
            cluster.stop_workers()
            cluster.server("stop")
    print(text := json.dumps(results, indent=2))
    if options.output:
        options.output.write_text(f"{text}\n")
    return int(any(results.get("soak", {}).get("broken", {}).values()))


if __name__ == "__main__":
    sys.exit(main())
