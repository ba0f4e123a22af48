"""Every version opens the stores that earlier ones wrote."""

import json
import re
import shutil

import pytest

from goalagent import Goals, Store
from goalagent.store.migrations import MIGRATIONS
from tests.durability.errands import Log, assert_books_closed
from tests.store.fixtures.write import HERE, agent_for, describe

FIXTURES = pytest.mark.parametrize("fixture", sorted(HERE.glob("*.db")), ids=lambda path: path.stem)


def test_the_current_format_has_a_fixture():
    assert (HERE / f"format-{len(MIGRATIONS)}.db").exists()


@FIXTURES
def test_it_reads_as_it_did(fixture, tmp_path):
    with Store(shutil.copy(fixture, tmp_path)) as store:
        goals = Goals(store)
        found = {run.id: describe(goals, run.id) for run in goals.list()}
    assert found == json.loads(fixture.with_suffix(".json").read_text())
    states = {goal["status"] for tree in found.values() for goal in tree}
    assert states >= {"completed", "failed", "cancelled", "blocked", "limited", "paused", "interrupted"}


@FIXTURES
def test_its_goals_go_on_from_where_they_stopped(fixture, tmp_path):
    log = Log(tmp_path / "log")
    log.open("paused"), log.open("model")
    answers = {"question": {"message": "This."}, "approval": {"approve": True}, "limited": {"max_tokens": 10**6}}
    with Store(shutil.copy(fixture, tmp_path)) as store:
        agent = agent_for(store, log)
        paid = len(agent.goals.evidence("limited")["observations"])
        for id in ("question", "approval", "limited", "paused", "crashed", "completed"):
            assert agent.resume(id, **answers.get(id, {})).status == "completed", id
            assert_books_closed(agent, id)
        assert log.lines("did") == ["risky", *(f"poor{n}" for n in range(paid, 8)), "after"]
        assert agent.resume("unproven", max_attempts=2).attempts == 2
        agent.goals.delete("completed")


@FIXTURES
def test_it_names_no_folder_of_the_machine_that_wrote_it(fixture):
    assert not re.findall(rb"/(?:tmp|home|root|work|Users|var)/", fixture.read_bytes())
