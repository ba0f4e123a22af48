"""Many goals: in one store, in one tree, and in one process."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import psutil

from evals.speed.ours import MAX_TOKENS, agent_for, proven
from evals.speed.wide_cases.timing import Times
from evals.speed.workload import CHILD_TURNS, CONDITION, Job, require
from goalagent import Agent

AT_ONCE = 500
_TICK_SECONDS = 0.001


def _copy_goal(store: Path, id: str, copies: int) -> None:
    """Repeat the rows of the store's only goal under new ids, since pursuing that many would take minutes."""
    with closing(sqlite3.connect(store)) as db, db:
        db.execute("CREATE TEMP TABLE copies (copy TEXT)")
        db.executemany("INSERT INTO copies VALUES (?)", ((f"copy-{n:07}",) for n in range(copies)))
        for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = db.execute("SELECT name, type FROM pragma_table_info(?)", (table,)).fetchall()
            if any(name == "id" for name, _ in columns):
                values = ", ".join(f"replace({name}, :id, copy)" if kind == "TEXT" else name for name, kind in columns)
                db.execute(f"INSERT INTO {table} SELECT {values} FROM copies, {table}", {"id": id})


def stored(folder: Path, size: int) -> Times:
    times, job = Times(), Job(folder / "store.db", 1)
    with (first := agent_for(job)).store:
        original = proven(first.pursue(CONDITION, id="the-original"))
    _copy_goal(job.store, original.id, size - 1)
    agent, id, where = times.call("`Agent()`", agent_for, job), f"copy-{size // 2:07}", ("--store", job.store)
    goals = agent.goals
    proven(times.call("`pursue`", agent.pursue, CONDITION))
    require(len(times.call("`list`", goals.list)) == min(50, size + 1), "the list is short")
    proven(times.call("`get`", goals.get, id))
    times.call("`history`", goals.history, id)
    require(not times.call("`prune`, with nothing old", goals.prune, timedelta(days=1)), "goals were pruned")
    times.command("list", "list", *where)
    times.command("show", "show", id, *where)
    times.command("prune", "prune", "--older-than", "1d", *where)
    for name in ("pause", "cancel", "delete"):
        times.call(f"`{name}`", getattr(goals, name), _resting(agent))
        times.command(name, name, _resting(agent), *where)
    return times


def _resting(agent: Agent) -> str:
    return agent.pursue(CONDITION, max_turns=1).id


def mapped(folder: Path, size: int) -> Times:
    times, job = Times(), Job(folder / "store.db", CHILD_TURNS)
    agent = agent_for(job)
    run = proven(times.call("`map`", agent.map, range(size), CONDITION + " of part {item}", max_tokens=MAX_TOKENS))
    require(job.verdicts == size and job.calls == size * CHILD_TURNS, "items were left out")
    times.call("`list`", agent.goals.list)
    times.call("`get`", agent.goals.get, run.id)
    times.call("`get` of one item", agent.goals.get, run.children[0].id)
    times.call("`to_dict`", run.to_dict)
    times.call("The notebook's view", run._repr_html_)
    times.command("show", "show", run.id, "--store", job.store)
    shown = times.command("show --json", "show", run.id, "--json", "--store", job.store)
    require(len(json.loads(shown)["children"]) == size, "items are missing")
    times.call("`delete`", agent.goals.delete, run.id)
    return times


def service(folder: Path, size: int) -> Times:
    """One agent serves `AT_ONCE` goals at a time, all started in the same instant, beside a timer."""
    times, job, waiting = Times(), Job(folder / "store.db", CHILD_TURNS), iter(range(size))
    agent, process, resident, delays = agent_for(job), psutil.Process(), [], []

    async def client() -> None:
        for _ in waiting:
            proven(await agent.apursue(CONDITION))
            resident.append(process.memory_info().rss)

    async def tick() -> None:
        while True:
            due = time.perf_counter() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            delays.append(time.perf_counter() - due)

    async def serve() -> None:
        timer = asyncio.create_task(tick())
        await asyncio.gather(*(client() for _ in range(AT_ONCE)))
        await asyncio.sleep(2 * _TICK_SECONDS)  # The last delay is noted too.
        timer.cancel()

    proven(agent.pursue(CONDITION))
    times.call(f"`apursue`, {AT_ONCE} at a time", asyncio.run, serve())
    require(len(times.call("`prune` of all", agent.goals.prune, timedelta())) == size + 1, "goals are missing")
    times["longest_delay"] = max(delays)
    times["early_bytes"], times["late_bytes"] = resident[size // 5], resident[-1]
    return times
