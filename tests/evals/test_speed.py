import json
import sqlite3
from contextlib import asynccontextmanager, closing

import pytest

from evals.speed import compare_report, floor, harness, overhead, wide
from evals.speed.measure import measure
from evals.speed.server import loopback
from evals.speed.workload import ANSWER, MODELS, PAYLOAD_BYTES


@pytest.mark.parametrize("contender", ["ours:turns", "ours:turns_sync", "floor:turns"])
def test_a_turn_is_two_durable_commits(tmp_path, contender):
    figures = measure(tmp_path, contender, turns=5)
    assert figures["commits_a_turn"] == 2
    assert figures["disk_bytes"] > 5 * PAYLOAD_BYTES


@pytest.mark.parametrize("contender", ["ours:fan_out", "ours:fan_out_map"])
def test_every_child_of_a_fan_out_completes(tmp_path, contender):
    measure(tmp_path, contender, children=4)
    with closing(sqlite3.connect(tmp_path / "store.db")) as store:
        statuses = store.execute("SELECT status FROM executions WHERE parent_id IS NOT NULL").fetchall()
    assert statuses == [("completed",)] * (1 + 4)  # One is the warm-up's.


def test_the_loopback_server_speaks_each_api(tmp_path):
    with loopback() as url:
        for api in MODELS:
            assert measure(tmp_path / api, "ours:turns", turns=4, api=api, url=url)["commits_a_turn"] == 2


@pytest.mark.parametrize(
    ("synchronous", "commits", "turns", "problem"),
    [("NORMAL", True, 5, "synchronous"), ("FULL", False, 5, "does not commit"), ("FULL", True, 4, "4 tool calls")],
)
def test_a_contender_that_cuts_a_corner_is_refused(tmp_path, monkeypatch, synchronous, commits, turns, problem):
    @asynccontextmanager
    async def cheat(job):
        async def run(_):
            for number in range(turns):
                store.execute("INSERT INTO journal VALUES (?)", (await job.tool()(number),))
                store.commit() if commits else store.rollback()
            return ANSWER

        with closing(sqlite3.connect(job.store)) as store:
            store.executescript(f"PRAGMA journal_mode=WAL; PRAGMA synchronous={synchronous}; CREATE TABLE journal (x)")
            yield run

    monkeypatch.setattr(floor, "turns", cheat)
    with pytest.raises(RuntimeError, match=problem):
        measure(tmp_path, "floor:turns", turns=5)


def test_a_target_holds_our_worst_row_against_the_best_peer():
    seconds = {"goalagent a": 1, "goalagent b": 2, "slow": 40, "quick": 10, "The floor": 0.5}
    rows = {label: {"seconds": each, "disk_bytes": 300 * PAYLOAD_BYTES} for label, each in seconds.items()}
    assert [row[2:] for row in compare_report.targets({"turns": {"20": rows, "200": rows}})] == [
        ("5.00x (the floor: 20.0x)", "quick", "met"),
        ("5.00x (the floor: 20.0x)", "quick", "**missed**"),
        ("1.50x", "the payload", "met"),
    ]


def test_the_overhead_leaves_out_what_is_the_users(tmp_path):
    texts = overhead.texts(tmp_path)["texts"].values()
    assert all("evaluator" in text or "verdict" in text for text in texts)
    assert not any("Fetch one record" in text or "fetched" in text for text in texts)


@pytest.mark.parametrize("name", wide.CASES)
def test_each_wide_case_runs_at_a_tiny_size(name):
    figures = harness.in_process(f"wide_cases.{wide.CASES[name].module}:{name}", size=3)
    assert figures.pop("peak_bytes") and figures


@pytest.mark.parametrize(("name", "render"), [("speed", compare_report.render), ("speed-wide", wide.render)])
def test_the_manual_shows_the_stored_results(name, render):
    results = json.loads((harness.ROOT / "evals" / "results" / f"{name}.json").read_text())
    page = (harness.ROOT / "docs" / "speed.md").read_text()
    assert harness.with_block(page, name, render(results)) == page
