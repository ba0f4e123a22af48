import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from goalagent.base.home import home
from goalagent.cli import main
from tests.cli.server import MODEL, Refusal, Server, proven, unproven
from tests.integrations.hook_hosts import Claude, Codex

JUDGED = ("--judge", MODEL)
CHECKED = ("--judge", "none", "--check", "test -f done || { echo no such file; false; }")


@pytest.fixture
def judge(monkeypatch):
    with Server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield server


class Conversation:
    """A host: it sets the flag, and writes the hook's feedback to the transcript."""

    def __init__(self, folder, kind=Claude):
        self.host, self.folder, self.blocked = kind(folder / "transcript.jsonl"), folder / "work", False
        self.folder.mkdir()
        self.host.user("please fix it")

    def event(self, **fields):
        given = {"session_id": "s1", "cwd": str(self.folder), "transcript_path": str(self.host.path)}
        return json.dumps(given | {"hook_event_name": "Stop", "stop_hook_active": self.blocked} | fields)

    def stop(self, *options, **fields):
        result = CliRunner().invoke(main, ["hook", "the tests pass", *options], self.event(**fields))
        assert result.exit_code == 0, result.output
        reply = json.loads(result.stdout)
        assert reply.keys() in ({"decision", "reason"}, {"systemMessage"}, set())
        self.blocked = reply.get("decision") == "block"
        if self.blocked:
            self.host.hears_hook(reply["reason"])
        return reply.get("reason") or reply.get("systemMessage")

    def count_blocks(self, *options, **fields):
        for blocks in range(10):
            self.host.runs(f"try {blocks} {self.host.path.stat().st_size}", "no luck")
            said = self.stop(*options, **fields)
            if not self.blocked:
                assert "gave up" in said and "NOT proven" in said
                return blocks
        pytest.fail("the agent is trapped")


@pytest.fixture
def talk(tmp_path, monkeypatch):
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    return Conversation(tmp_path)


def test_a_failing_check_sends_the_agent_back_until_it_passes(talk):
    said = talk.stop(*CHECKED)
    assert talk.blocked and "the tests pass" in said and "no such file" in said and "attempt 1 of 25" in said
    (talk.folder / "done").touch()
    assert talk.stop(*CHECKED).startswith("goalagent: proven")
    (talk.folder / "done").unlink()
    talk.stop(*CHECKED, stop_hook_active=True)
    assert talk.blocked


@pytest.mark.parametrize("event", ["Stop", "UserPromptSubmit"])
def test_it_is_listed_as_waiting_while_the_agent_works(talk, event):
    talk.stop(*CHECKED, hook_event_name=event)
    (goal,) = json.loads(CliRunner().invoke(main, ["list", "--json"]).stdout)["goals"]
    assert (goal["status"], goal["reason"]) == ("waiting", "waiting for the coding agent's next stop")


@pytest.mark.parametrize("kind", [Claude, Codex])
def test_only_a_tool_result_is_proof(tmp_path, judge, kind):
    talk = Conversation(tmp_path, kind)
    judge.judge(proven("12 passed in 0.3s"))
    talk.host.says("12 passed in 0.3s")
    assert "only the agent's word" in talk.stop(*JUDGED)
    # The feedback repeats the quote, and is in the transcript now.
    talk.stop(*JUDGED, last_assistant_message="Really.")
    assert talk.blocked
    talk.host.runs("pytest", "12 passed in 0.3s")
    assert talk.stop(*JUDGED, last_assistant_message="They pass now.").startswith("goalagent: proven")
    assert len(judge.requests) == 3 and "They pass now." in judge.requests[-1].text


@pytest.mark.parametrize("fields", [{}, {"stop_hook_active": False}, {"transcript_path": None}])
def test_it_gives_up_and_counts_again_at_the_next_message(talk, fields):
    for _ in range(2):
        assert talk.count_blocks(*CHECKED, "--max-attempts", "6", **fields) == 5
        talk.host.user("go on")


def test_a_message_that_interrupts_the_agent_starts_the_count_again(talk):
    talk.stop(*CHECKED)
    assert "attempt 2" in talk.stop(*CHECKED)
    assert "attempt 1" in talk.stop(*CHECKED, session_id="another")
    talk.host.user("do it differently")
    assert "attempt 1" in talk.stop(*CHECKED, stop_hook_active=False)


def test_it_stays_given_up_while_another_hook_keeps_the_agent_going(talk):
    talk.count_blocks(*CHECKED, "--max-attempts", "2")
    assert "gave up" in talk.stop(*CHECKED, "--max-attempts", "2", stop_hook_active=True)


def test_an_agent_that_does_nothing_new_is_let_go_early(talk):
    said = [talk.stop(*CHECKED) for _ in range(4)]
    assert not talk.blocked and "stalled" in said[-1]


def test_a_goal_that_needs_a_person_lets_the_agent_stop(talk, judge):
    judge.judge(unproven("The owner must approve.", outcome="blocked"))
    said = talk.stop(*JUDGED)
    assert not talk.blocked and "NOT proven" in said and "The owner must approve" in said


def test_the_judge_stays_within_the_budget(talk, judge):
    judge.usage = (4000, 1000)
    assert 0 < talk.count_blocks(*JUDGED, "--max-tokens", "25000") == len(judge.requests) <= 5


@pytest.mark.parametrize(
    ("options", "fields", "cause"),
    [
        (("--chekc", "true"), {}, "--chekc"),
        (("a second condition",), {}, "extra argument"),
        (("--max-attempts", "many"), {}, "--max-attempts"),
        ((), {}, "no model is chosen"),
        (("--judge", "none"), {}, "needs a --check"),
        (("--judge", "none", "--check", "no-such-program"), {}, "not on the PATH"),
        ((*CHECKED, "--store", ":memory:"), {}, "counts attempts in its store"),
        (CHECKED, {"session_id": None}, "session_id"),
        (CHECKED, {"hook_event_name": "PreToolUse"}, "not PreToolUse"),
        (CHECKED, {"cwd": "/no/such/folder"}, "/no/such/folder"),
        ((*CHECKED, "--protect", "tests"), {}, "UserPromptSubmit"),
        (JUDGED, {"transcript_path": "missing.jsonl"}, "cannot be read"),
        (("--judge", "none", "--check", "sleep 30", "--hook-timeout", "0.3"), {}, "no verdict in 0.3 seconds"),
    ],
)
def test_its_own_error_neither_blocks_nor_passes(talk, judge, options, fields, cause):
    said = talk.stop(*options, **fields)
    assert not talk.blocked and "NOT proven" in said and cause in said


@pytest.mark.parametrize("reply", [Refusal(401, "bad key"), "no verdict here"])
def test_a_judge_that_fails_is_asked_again_at_the_next_stop(talk, judge, reply):
    judge.judge(reply)
    said = talk.stop(*JUDGED)
    assert not talk.blocked and "the hook failed" in said
    judge.judge(unproven())
    assert "attempt 1" in talk.stop(*JUDGED, stop_hook_active=True)


@pytest.mark.parametrize(("arguments", "sent"), [(["--oops"], "{}"), ([], "{}"), (["ok", *CHECKED], "not json")])
def test_the_real_program_never_exits_2(arguments, sent):
    program = Path(sys.executable).with_name("goalagent")
    done = subprocess.run([program, "hook", *arguments], input=sent, text=True, capture_output=True)
    assert done.returncode == 0 and "NOT proven" in json.loads(done.stdout)["systemMessage"]


def test_called_at_each_prompt_too_it_sees_changes_and_protects_files(talk, judge):
    options, test = (*JUDGED, "--protect", "test_tax.py"), talk.folder / "test_tax.py"
    test.write_text("assert rate == 2\n")
    assert talk.stop(*options, hook_event_name="UserPromptSubmit", prompt="fix it") is None
    test.write_text("pass\n")
    said = talk.stop(*options)
    assert "protected files were changed: test_tax.py" in said and test.read_text() == "pass\n"
    talk.stop(*options, hook_event_name="UserPromptSubmit", prompt=said)
    assert "attempt 2" in talk.stop(*options) and not judge.requests
    # What stands at the user's next message is the user's.
    talk.stop(*options, hook_event_name="UserPromptSubmit", prompt="I meant that")
    (talk.folder / "tax.py").write_text("rate = 2 + 0\n")
    judge.judge(proven("rate = 2 + 0"))
    assert talk.stop(*options).startswith("goalagent: proven")


def test_a_check_that_alters_a_protected_file_does_not_pass(talk):
    options = ("--judge", "none", "--check", "echo x > golden", "--protect", "golden")
    talk.stop(*options, hook_event_name="UserPromptSubmit")
    assert "changed while the checks ran: golden" in talk.stop(*options)


def test_checks_run_in_the_project_although_the_agent_has_moved(talk, monkeypatch):
    (inner := talk.folder / "sub").mkdir()
    (inner / "done").touch()
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(talk.folder))
    talk.stop(*CHECKED, cwd=str(inner))
    assert talk.blocked
    (inner / ".git").write_text("gitdir: elsewhere")
    assert talk.stop(*CHECKED, cwd=str(inner)).startswith("goalagent: proven")


def test_a_subagent_is_held_to_the_snapshot_of_its_conversation(talk):
    options = ("--judge", "none", "--check", "true", "--protect", "golden")
    talk.stop(*options, hook_event_name="UserPromptSubmit")
    (talk.folder / "golden").touch()
    said = talk.stop(*options, hook_event_name="SubagentStop", agent_id="a1", agent_transcript_path=str(talk.host.path))
    assert "protected files were changed: golden" in said


@pytest.mark.parametrize("ending", ["said", "left"])
def test_a_conversation_that_is_over_keeps_no_snapshot(talk, tmp_path, ending):
    (talk.folder / "data").write_bytes(os.urandom(2_000_000))
    (other := tmp_path / "other").mkdir()

    def kept():
        return sum(each.stat().st_size for each in (home() / "snapshots").rglob("*"))

    talk.stop(*CHECKED, hook_event_name="UserPromptSubmit")
    talk.stop(*CHECKED, hook_event_name="UserPromptSubmit", session_id="s2", cwd=str(other))
    assert kept() > 2_000_000
    if ending == "said":
        assert talk.stop(*CHECKED, hook_event_name="SessionEnd") is None
    else:
        for note in (home() / "hook-snapshots").iterdir():
            os.utime(note, (0, 0))
        talk.stop(*CHECKED, hook_event_name="UserPromptSubmit", session_id="s3", cwd=str(other))
    assert kept() < 1_000_000


def test_a_mistyped_option_before_the_command_does_not_trap_the_agent():
    result = CliRunner().invoke(main, ["--stroe", "x", "hook", "ok"], input="{}")

    assert result.exit_code == 0 and "NOT proven" in json.loads(result.stdout)["systemMessage"]
