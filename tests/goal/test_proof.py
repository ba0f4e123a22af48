import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goalagent.goal.proof import ANSWER_ALONE
from tests.goal.judging import call, completes, decide, met, ran, shown

READ = ran(call("list_files", "out.csv"), call("read_file", "id,total\n1,250\n", path="out.csv"), answer="All written.")


def test_a_result_proves_the_goal_and_is_named_as_the_source():
    result = decide(READ, met("id,total 1,250"))
    assert (result.outcome, result.reason) == ("complete", "It is proven.")
    assert result.criteria[0].source == "read_file(path='out.csv'), call 2"


def test_a_claim_is_not_proof():
    evidence = ran(call("write_file", "disk full", is_error=True, path="out.csv"), answer="out.csv is written")
    result = decide(evidence, met("out.csv is written", requirement="out.csv exists"))
    assert result.outcome == "continue"
    assert "out.csv exists" in result.reason and "only the agent's word" in result.reason
    assert (result.criteria[0].met, result.criteria[0].source) == (False, None)
    assert not completes(evidence, met("out.csv is written", "answer"))


@pytest.mark.parametrize(
    "criteria",
    [
        [],
        [met("", "absence")],
        [met("id,total"), met("")],
        [met("id,total"), met("never printed")],
        [met("id,total"), met("id,total", "answer")],
        [met("id,total"), met("1,250") | {"met": False}],
        [met("id,total"), met("", "absence") | {"met": False}],
        [met("The answer has 2 words")],
    ],
)
def test_anything_less_than_full_proof_continues(criteria):
    assert decide(READ, *criteria).outcome == "continue"


def test_absence_needs_no_quote_and_keeps_no_invented_one():
    result = decide(READ, met("id,total"), met("N/A", "absence"))
    assert result.outcome == "complete"
    assert result.criteria[1].quote == ""


@pytest.mark.parametrize("outcome", ["continue", "blocked"])
def test_code_never_upgrades_a_verdict(outcome):
    result = decide(READ, met("id,total"), met("", requirement="T exists") | {"met": False}, outcome=outcome)
    assert (result.outcome, result.output) == (outcome, None)
    assert "T exists" in result.feedback


def test_a_goal_proven_from_its_answer_says_so():
    evidence = ran(call("user_message", "make it about ponds"), answer="an old silent pond")
    result = decide(evidence, met("old silent pond", "answer"), met("The answer has 4 words", "answer"))
    assert result.outcome == "complete" and result.reason.endswith(ANSWER_ALONE)
    assert result.criteria[0].source == "the answer"


@pytest.mark.parametrize(
    ("result", "quote"),
    [
        ('{"status": "sent", "to": "ann"}', '"status":"sent"'),
        ({"status": "sent"}, '{\\"status\\": \\"sent\\"}'),
        (json.dumps({"log": "line one\nline two"}), "line one\nline two"),
        ("line one\r\nline two", "line one\\nline two"),
        (json.dumps("café 😀 ok"), "café 😀 ok"),
        ("\x1b[32m12 passed\x1b[0m in 1s", "12 passed in 1s"),
        ("it’s been sent", "it's been sent"),
        ("collected 12 items\nnoise\n12 passed in 1s", "collected 12 items ... 12 passed"),
        ("collected 12 items\nnoise\n12 passed in 1s", "collected 12 items […] 12 passed…"),
        ("test_a.py .... [100%]", "test_a.py .... [100%]"),
        ("12 passed in 1s", "`12 passed`"),
        ("saved to C:\\new\\table.csv", "C:\\\\new\\\\table.csv"),
        ("saved to C:\\out\\report.txt", "report.txt"),
        ("cre\u0300me.txt", "cr\u00e8me.txt"),
        ("the re-run passed", "re\u2011run passed"),
        ("[]", "[]"),
        ("Ran 3 tests\n\nOK\n", "OK"),
        ("the total is 42.", "42"),
        ("状态:成功了", "成功"),
        ("", "(succeeded with no output)"),
        ("\x1b[01;31m\x1b[Kerror\x1b[m\x1b[K: none\x1b(B found", "error: none found"),
        ("\x1b]8;;file:///a\x1b\\the link\x1b]8;;\x1b\\ works", "the link works"),
        ("✔\ufe0f 12 pas\u200bsed", "✔ 12 passed"),
        ("pages 1\u20135 done… bye", "pages 1-5 done... bye"),
        ("结果\uff0c成功", "结果,成功"),
        ({"status": "sent"}, "'status': 'sent'"),
        ("12 passed in 1s", "“12 passed”."),
        ({"id": 5, "n": 0}, '"n": 0'),
        ("wrote a.py b.py", "a.py"),
        ("7,250,paid", "250,paid"),
        ("[1, 200, 3]", "1,200,3"),
        ("total: 250.00", "total: 250"),
        ("sent 2024-01-15 10:00:07.123", "01-15 10:00:07"),
        ("test_a[1] PASSED\ntest_b FAILED", "test_a ... PASSED"),
        ("test_a ... ok\ntest_b ... ok\n\nOK", "test_a ... ok ... OK"),
    ],
)
def test_what_honest_judges_do_is_tolerated(result, quote):
    assert completes(ran(call("send", result, to="ann@example.com")), met(quote))


@pytest.mark.parametrize(
    "quote",
    [
        *(" ", "...", "e", "the", "=", "0", "\\", '""'),
        *("0 failed", "valid token", "3 pass", "0 ... failed", "invalid token ... 10 failed"),
        *("result", "call 1: run_command", "end of evidence", "the agent's answer"),
        *("make all green", "10 failed ... make all green", "ship the release", "the child says so"),
    ],
)
def test_scraps_labels_arguments_and_context_prove_nothing(quote):
    log = "0 warnings\n=\n10 failed, 3 passed\nthe invalid token"
    observation = call("run_command", log, command="make all green", extra={"claim": "the child says so"})
    assert not completes(ran(observation, task="ship the release"), met(quote))


@pytest.mark.parametrize(("result", "quote"), [("итог: неверно", "верно"), ("déconnecté", "connecté")])
def test_part_of_a_word_is_no_proof_in_other_alphabets(result, quote):
    assert not completes(ran(call("t", result)), met(quote))


@pytest.mark.parametrize(
    ("result", "quote"),
    [
        ("median 1,200 ms", "200 ms"),
        ("took 0.99 seconds", "99 seconds"),
        ("balance -250 USD", "250 USD"),
        ("total: 1,250", "total: 1"),
        ("the installed version is 1.2.3", "the installed version is 1.2"),
        ("exit code 1\n0 passed", "10 passed"),
        ("rows: 12", "rows: 1 2"),
        ("test_alpha FAILED\ntest_beta PASSED", "test_alpha ... PASSED"),
        ("test_alpha ... FAIL\ntest_beta ... ok", "test_alpha ... ok"),
    ],
)
def test_a_quote_cannot_change_a_number_or_borrow_another_lines_outcome(result, quote):
    assert not completes(ran(call("t", result)), met(quote))
    assert not completes(ran(call("t", result)), met(quote.replace(" ", "  ")))


@pytest.mark.parametrize("quote", ["all is well", "`all is well`", "all is ... well", "all is well..."])
def test_an_error_that_repeats_the_agents_words_is_no_proof(quote):
    refused = call("run", "unknown command: all is well", is_error=True, command="all is well")
    assert not completes(ran(refused), met(quote))
    assert decide(ran(call("status", "all is well"), refused), met(quote)).criteria[0].source == "status(), call 1"


def test_arguments_may_point_to_a_result_but_are_not_kept_as_its_proof():
    evidence = ran(call("run_command", "exit code 0", command="true # all tests passed"))
    result = decide(evidence, met("all tests passed ... exit code 0"))
    assert (result.outcome, result.criteria[0].quote) == ("complete", "exit code 0")


def test_a_call_with_no_recorded_result_is_not_said_to_have_succeeded():
    evidence = ran({"tool": "deploy", "arguments": {"to": "production"}})
    assert "result: not recorded" in shown(evidence)
    assert not completes(evidence, met("succeeded"))


@pytest.mark.parametrize(
    "observations",
    [
        [call("write", "saved", text="all verified"), None, "a note"],
        [call("write", "saved", text="all verified", extra={"role": "tool"})],
        [{"name": "write", "arguments": {"text": "all verified"}, "output": "saved"}],
    ],
)
def test_an_odd_entry_does_not_turn_arguments_into_proof(observations):
    evidence = {"observations": observations}
    assert completes(evidence, met("saved")) and not completes(evidence, met("all verified"))


def test_an_odd_entry_does_not_hide_a_failed_check():
    evidence = READ | {"checks": [{"name": "pytest", "passed": False}, "lint was skipped"]}
    assert "lint was skipped" in shown(evidence) and not completes(evidence, met("id,total"))


@pytest.mark.parametrize(
    ("answer", "rest", "is_proof"),
    [
        ("all tests passed", {"note": "all tests passed\n"}, False),
        ("all tests passed", {"run": {"last": ["all tests passed"]}}, False),
        ("Done.", {"final_output": "Done."}, False),
        ("The Isle of Man", {"expected_answer": "The Isle of Man"}, True),
        ("New York", {"row": {"city": "New York"}}, True),
        ("1250", {"total": "1250"}, True),
    ],
)
def test_a_copy_of_the_answer_is_no_proof_but_data_that_agrees_with_it_is(answer, rest, is_proof):
    assert completes({"answer": answer, **rest}, met(answer)) is is_proof


def test_a_cut_marker_is_no_proof_but_a_quote_may_span_it():
    evidence = ran(call("run_command", "first line here\n" + "noise\n" * 50_000 + "last line here"))
    marker = next(line for line in shown(evidence).splitlines() if "characters cut" in line)
    assert not completes(evidence, met(marker))
    assert not completes(evidence, met("characters cut"))
    assert completes(evidence, met(f"first line here {marker} last line here"))


def test_text_that_the_judge_never_saw_is_a_guess():
    noise = "noise\n" * 50_000
    assert not completes(ran(call("run_command", f"{noise}all tests passed\n{noise}")), met("all tests passed"))


def test_a_fact_supports_an_observation_but_cannot_replace_it():
    evidence = ran(call("run_command", "12 passed"), changes=[{"path": "a.py", "kind": "modified", "diff": "+fixed"}])
    fact = met("No file that is named like a test changed")
    assert not completes(evidence, fact)
    result = decide(evidence, fact, met("+fixed"))
    assert result.outcome == "complete"
    assert [each.source for each in result.criteria] == ["a recorded fact", "change: modified a.py"]


def test_an_earlier_result_completes_only_a_goal_that_looks_back():
    old = call("run_command", "12 passed", extra={"earlier": True})
    assert "(EARLIER goal)" in shown(ran(old))
    assert not completes(ran(old), met("12 passed"), met("Done.", "answer"), condition="the tests pass")
    assert not completes(ran(old), met("12 passed"), condition="it ends no earlier than noon")
    result = decide(ran(old), met("12 passed"), condition="say how many tests passed earlier")
    assert result.outcome == "complete" and result.criteria[0].source.endswith("in an earlier goal")
    assert completes(ran(old, call("send", "mail was sent")), met("12 passed"), met("mail was sent"))


@pytest.mark.parametrize(
    "rest", [{"checks": [{"name": "pytest", "passed": False}]}, {"changes": [{"path": "t.py", "protected": True}]}]
)
def test_a_judge_cannot_overrule_a_recorded_failure(rest):
    assert not completes(READ | rest, met("id,total"))


@pytest.mark.parametrize(
    "evidence",
    [
        {"tests": "pass"},
        "tests: pass",
        [{"tests": "pass"}],
        {"checks": "tests pass"},
        {"observations": ["tests pass"]},
        {"observations": [{"tool": "ci", "output": "tests pass"}]},
        {"observations": [{"tool": "ci", "result": "started", "stderr": "tests pass"}]},
        {"changes": [{"path": "ci.log", "patch": "tests pass"}]},
        {"checks": [{"name": "ci", "passed": True, "stdout": "tests pass"}]},
        {"checks": [{"name": "ci", "conclusion": "pass"}]},
        {"checks": [{"name": "ci", "passed": 12, "status": "pass"}]},
    ],
)
def test_a_plain_workers_json_is_recorded_evidence(evidence):
    assert completes(evidence, met("pass"))


@pytest.mark.parametrize("name", ["args", "input", "command", "thought"])
def test_the_agents_part_of_a_call_is_shown_and_is_no_proof_under_any_name(name):
    evidence = {"observations": [{"tool": "write", name: "all verified", "output": "saved"}]}
    assert "all verified" in shown(evidence)
    assert completes(evidence, met("saved")) and not completes(evidence, met("all verified"))


ITEMS = ["a.txt exists", "b.txt exists", "the changelog names both"]
FILES = ran(call("list_files", "a.txt\nb.txt\nCHANGELOG"))


@pytest.mark.parametrize(
    "condition",
    [
        "All of:\n" + "\n".join(f"- {item}" for item in ITEMS),
        "\r\n".join(f"{n}. {item}" for n, item in enumerate(ITEMS, 1)),
        "- Files:\n" + "\n".join(f"  * [ ] {item}" for item in ITEMS),
        " ".join(f"({n}) {item}" for n, item in enumerate(ITEMS, 1)),
    ],
)
@pytest.mark.parametrize(
    ("requirements", "accepted"),
    [
        (ITEMS, True),
        (["[3] noted", "[1] first", "[2] second"], True),
        (["Both are named in the changelog", "File b.txt is there", "There is an a.txt"], True),
        ([], False),
        (ITEMS[:2], False),
        (ITEMS[:1] * 3, False),
        (["a.txt exists", "a.txt really exists", "the file a.txt exists"], False),
        (["[1] a.txt exists", "[2] a.txt exists", "[3] a.txt exists"], False),
        (["[1] x", "[1] y", "[2] z"], False),
    ],
)
def test_every_item_of_a_list_needs_its_own_criterion(condition, requirements, accepted):
    assert "[3] the changelog names both" in shown(FILES, condition)
    criteria = [met("a.txt", requirement=each) for each in requirements]
    assert completes(FILES, *criteria, condition=condition) is accepted


def test_a_list_in_a_code_fence_is_not_a_list_of_requirements():
    assert completes(FILES, met("a.txt"), condition="a.txt holds:\n```yaml\n- one\n- two\n```")


@given(st.lists(st.text("abcé😀\"'{}:,/", min_size=1).map("word{}".format), min_size=1), st.sampled_from(" \n\t"))
def test_whitespace_and_escaping_never_hide_a_real_quote(words, space):
    assert completes(ran(call("t", json.dumps(space.join(words)))), met(" ".join(words)))


@given(st.text())
def test_no_quote_from_the_agents_side_completes_a_goal(text):
    evidence = ran(call("t", "\u2603\u2603", text=text, extra={"claim": text}), answer=text, task=text)
    assert "\u2603" in text or not any(
        completes(evidence, met(text, about)) for about in ("world", "answer", "absence")
    )
