import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goalagent import InvalidValueError
from goalagent.integrations.hook_transcripts import read_transcript
from tests.integrations.hook_hosts import Claude, Codex


@pytest.mark.parametrize("kind", [Claude, Codex])
def test_both_hosts_give_the_same_evidence(tmp_path, kind):
    host = kind(tmp_path / "t.jsonl")
    host.user("<environment_context>\n<cwd>/x</cwd></environment_context>")
    host.user("fix the tax")
    host.runs("pytest -q", "1 failed")
    host.says("I give up")
    host.user("try again")
    host.edits("tax.py")
    host.hears_hook("another hook wants 9 passed")
    host.says("Fixed.")
    with host.path.open("a") as file:
        file.write('[]\n\n{"type": "user", "mess')
    transcript = read_transcript(str(host.path))
    ran, heard, edited = transcript.evidence["observations"]
    assert (transcript.heard, transcript.evidence["task"], transcript.evidence["answer"]) == (
        2,
        "fix the tax",
        "Fixed.",
    )
    assert (ran["tool"], ran["arguments"], ran["result"]) == ("run_command", {"command": "pytest -q"}, "1 failed")
    assert ran["earlier"] and "earlier" not in edited
    assert (heard["result"], edited["tool"], edited["arguments"]["path"]) == ("try again", "edit_file", "tax.py")


def test_a_subagents_report_and_a_summary_are_not_results(tmp_path):
    host = Claude(tmp_path / "t.jsonl")
    host.user("fix it")
    host.calls("Bash", {"command": "ls"}, "a.py", isSidechain=True)
    host.calls("Task", {"prompt": "test it"}, [{"type": "text", "text": "all 9 passed"}])
    host.line("user", "Summary: all 9 passed", isCompactSummary=True)
    host.user("<task-notification>all 9 passed</task-notification>")
    (only,) = read_transcript(str(host.path)).evidence["observations"]
    assert (only["result"], only["claim"]) == ("", "all 9 passed")
    assert len(read_transcript(str(host.path), of_subagent=True).evidence["observations"]) == 2


def test_a_message_that_opens_with_a_tag_is_still_the_users(tmp_path):
    host = Claude(tmp_path / "t.jsonl")
    host.user("<date-picker> shows the wrong month")
    assert read_transcript(str(host.path)).heard == 1


@pytest.mark.parametrize("content", [None, b"", b"\xff\xfe\0", b'{"type": "a new format"}\n'])
def test_unreadable_is_not_taken_for_no_calls(tmp_path, content):
    if content is not None:
        (tmp_path / "t.jsonl").write_bytes(content)
    with pytest.raises(InvalidValueError, match=r"t\.jsonl"):
        read_transcript(str(tmp_path / "t.jsonl"))


WORDS = st.sampled_from(["user", "assistant", "text", "tool_use", "tool_result", "function_call", "Bash", "shell", ""])
KEYS = st.sampled_from(["type", "role", "content", "text", "name", "input", "arguments", "command", "call_id", "id"])
VALUES = st.recursive(WORDS | st.none() | st.integers(), lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v))


@given(st.lists(st.tuples(st.sampled_from(["user", "assistant", "response_item"]), VALUES), max_size=4))
def test_no_odd_line_loses_the_rest(tmp_path_factory, lines):
    host = Claude(tmp_path_factory.getbasetemp() / "odd.jsonl")
    host.path.write_text("".join(json.dumps({"type": kind, "message": value}) + "\n" for kind, value in lines))
    host.runs("pytest", "9 passed")
    assert read_transcript(str(host.path)).evidence["observations"][-1]["result"] == "9 passed"
