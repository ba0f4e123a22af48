"""The commands that read and steer stored goals."""

import pytest

from tests.cli.driving import reads_and_proves
from tests.cli.server import call, proven

CHECKED = ["--check", "true", "--judge", "none"]


def test_show_lays_out_the_proof(cli, server):
    reads_and_proves(server)
    ran = cli("run", "a.txt greets", "--json")
    shown = cli(*ran.offered("Proof"))
    assert "Proof\n  ✓ a.txt greets\n    quote  hello world\n    from   read_file(path='a.txt')" in shown.out
    assert "Answer\n  It says hello." in shown.out
    assert cli("show", ran.json["id"], "--json").json == ran.json


def test_show_says_when_only_the_answer_proves_it(cli, server):
    server.script("Roses are red today.")
    server.judge(proven("Roses are red", about="answer"))
    cli("run", "the answer is a verse", "--id", "g")
    assert "Proof (from the answer alone" in cli("show", "g").out


def test_show_says_when_a_quote_was_not_found(cli, server):
    server.judge(proven("12 tests passed"))
    cli("run", "the tests pass", "--id", "g", "--max-attempts", 1)
    shown = cli("show", "g")
    assert "✗ the condition holds\n    quote  12 tests passed\n    from   not found in the evidence" in shown.out
    assert (shown.status, shown.offered("Go on")) == (0, ["resume", "g", "--max-attempts", "2"])


def test_show_draws_the_tree_and_marks_what_is_unverified(cli, server):
    server.script(call("delegate_subgoal", objective="outer"), call("delegate_subgoal", objective="inner"), "Done.")
    ran = cli("run", "top", "--id", "g", "--json", *CHECKED)
    outer = ran.json["children"][0]
    inner = outer["children"][0]["id"]
    assert f"[1.1] Sub-goal {inner}: inner" in ran.err
    assert (
        "Sub-goals: 2 completed\n"
        "  └─ unverified  outer\n"
        f"     │ {outer['id']} · 360 tokens\n"
        "     └─ unverified  inner\n"
        f"          {inner} · 120 tokens\n"
    ) in cli("show", "g").out
    assert "Unverified: no judge" in cli("show", inner).out
    assert cli("resume", inner, "--json").json["id"] == "g"


def test_a_diff_is_exact_and_a_restore_can_be_undone(cli, server, folder):
    server.script(call("write_file", path="b.txt", content="one\r\n\x1b[2J\n"), "Done.")
    diff = cli(*cli("run", "b", "--id", "g", *CHECKED).offered("Changes")).out
    assert diff.endswith("+++ b/b.txt\n@@ -0,0 +1,2 @@\n+one\r\n+\x1b[2J\n")
    assert cli("show", "g", "--diff", "--json").json["diff"] == diff
    restored = cli("restore", "g")
    assert "Restored 1 path:\n  b.txt" in restored.out and not (folder / "b.txt").exists()
    assert cli(*restored.offered("Undo")).status == 0
    assert (folder / "b.txt").read_bytes() == b"one\r\n\x1b[2J\n"


def test_restore_names_a_file_that_was_edited_since(cli, server, folder):
    server.script(call("write_file", path="b.txt", content="theirs"), "Done.")
    cli("run", "b", "--id", "g", *CHECKED)
    (folder / "b.txt").write_text("mine")
    result = cli("restore", "g", "--json")
    assert (result.status, result.json) == (1, {"id": "g", "restored": [], "skipped": ["b.txt"], "earlier": None})
    assert (folder / "b.txt").read_text() == "mine"


def test_list_prune_and_delete(cli):
    def ids(*options):
        return [goal["id"] for goal in cli("list", "--json", *options).json["goals"]]

    assert (cli("list").out, ids()) == ("", [])
    cli("run", "first", "--id", "done", *CHECKED)
    cli("run", "second", "--id", "resting", "--max-tokens", 1)
    cli("run", "third", "--id", "gone", *CHECKED)
    assert cli("delete", "gone").out == "Deleted gone.\n"
    assert [row.split()[:2] for row in cli("list").out.splitlines()[1:]] == [
        ["resting", "limited"],
        ["done", "completed"],
    ]
    assert ids("--limit", 1) == ["resting"] and "older goals" in cli("list", "--limit", 1).err
    cli("prune", "--older-than", "30").assert_refused("30d")
    assert cli("prune", "--older-than", "30d").out == "Deleted 0 goals.\n"
    assert cli("prune", "--older-than", "0.001s", "--json").json == {"deleted": ["done"]}
    assert cli("prune", "--older-than", "0.001s", "--unfinished", "--json").json == {"deleted": ["resting"]}


def test_a_cancelled_goal_stays_so(cli):
    cli("run", "x", "--id", "g", "--max-tokens", 1)
    assert cli("cancel", "g").out == "g: cancelled\n"
    resumed = cli("resume", "g", "--max-tokens", "1M")
    assert resumed.status == 1 and resumed.err.startswith("Cancelled")
    cli("pause", "g").assert_refused("cancelled")


@pytest.mark.parametrize("command", ["resume", "show", "pause", "cancel", "delete", "restore"])
def test_an_unknown_id_gets_one_line(cli, command):
    cli(command, "no\x1b[2J\udcff").assert_refused("no\\x1b[2J")


@pytest.mark.parametrize(
    "command", ["resume g", "show g", "pause g", "cancel g", "delete g", "restore g", "list", "prune --older-than 1d"]
)
def test_a_mistyped_store_is_not_created(cli, folder, command):
    cli(*command.split(), "--store", "typo/goals.db").assert_refused("no store at typo/goals.db")
    assert not (folder / "typo").exists()
