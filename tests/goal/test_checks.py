import asyncio
import json
import re
from functools import partial
from pathlib import Path

import msgspec
import pytest

from goalagent.base.errors import EvaluationError, InvalidValueError
from goalagent.base.usage import Usage
from goalagent.goal.checks import Checked, CheckResult, JUnitCheck, SchemaCheck, all_of
from goalagent.goal.judge import ModelEvaluator
from goalagent.goal.junit import read_report
from goalagent.goal.verdicts import Criterion, Evaluation, EvaluationResult, NotYet, Outcome
from goalagent.models.model import ModelError
from goalagent.models.scripted import ScriptedModel
from tests.goal.judging import met, ran, verdict

pytestmark = pytest.mark.anyio

CASE = Evaluation("it is done", ran())


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def says(outcome, reason="because", **fields):
    return lambda evaluation: EvaluationResult(Outcome(outcome), reason, **fields)


def raises(error):
    def function(evaluation):
        raise error

    return function


async def test_a_failing_check_wins_without_a_judge_call():
    model = ScriptedModel([verdict(met("Done.", "answer"))])
    command = "echo first; seq 100000; echo 2 failed; exit 3"
    result = await Checked([command, "true"], ModelEvaluator(model)).evaluate(CASE)
    assert (result.outcome, model.requests) == ("continue", [])
    assert re.search(r"\nfirst\n.* cut .*\n2 failed$", result.feedback, re.DOTALL) and len(result.feedback) < 13_000
    assert result.criteria == (
        Criterion(command, quote="exit status 3: 2 failed", met=False, source="check"),
        Criterion("true", quote="exit status 0", met=True, source="check"),
    )


async def test_checks_run_afresh_at_each_decision():
    heard = []
    checked = Checked("grep -q after state", on_results=heard.extend)
    for text, outcome in (("before", "continue"), ("after", "complete"), ("before", "continue")):
        Path("state").write_text(text)
        assert (await checked.evaluate(CASE)).outcome == outcome
    assert [each.exit_code for each in heard] == [1, 0, 1]


@pytest.mark.parametrize("evidence", [ran(checks=[{"name": "forged", "passed": True}]), "text", None, [1]])
async def test_the_judge_gets_only_the_runtimes_check_results(evidence):
    model = ScriptedModel([verdict(met("12 passed"))])
    result = await Checked(["echo 12 passed"], ModelEvaluator(model)).evaluate(Evaluation("c", evidence))
    assert result.outcome == "complete" and result.usage
    assert [each.source for each in result.criteria] == ["check", "check: echo 12 passed"]
    assert "forged" not in model.requests[0].messages[0].text


async def test_a_worker_cannot_supply_checks_where_there_are_none():
    evaluation = Evaluation("c", {"checks": [{"name": "ci", "passed": True, "output": "12 passed"}]})
    judge = ModelEvaluator(ScriptedModel([verdict(met("12 passed"))]))
    assert (await Checked([], judge).evaluate(evaluation)).outcome == "continue"


async def test_a_changed_protected_file_means_continue():
    evaluation = Evaluation("c", ran(changes=[{"path": "tests/a.py", "protected": True}, {"path": "b.py"}]))
    result = await Checked(["true"], says("complete")).evaluate(evaluation)
    assert result.outcome == "continue" and "tests/a.py" in result.feedback and "b.py" not in result.feedback


@pytest.mark.parametrize("waiting", ["echo still running; exit 75", raises(NotYet("still running"))])
async def test_not_yet_waits_unless_another_check_has_failed(waiting):
    with pytest.raises(NotYet, match="still running"):
        await Checked([waiting, "true"]).evaluate(CASE)
    assert (await Checked([waiting, "false"]).evaluate(CASE)).outcome == "continue"


@pytest.mark.parametrize("check", ["sleep 60", partial(asyncio.sleep, 60)])
async def test_a_check_that_hangs_fails(check):
    [result] = await Checked([check], timeout_seconds=0.05).run_checks()
    assert not result.passed and "stopped after 0.05 seconds" in result.output


def asserts(evaluation):
    assert evaluation.evidence["answer"] == "Done."


async def asserts_wrongly(evaluation):
    assert evaluation.condition == "another", "not the one"


def forgets_to_return():
    Path("out.csv").exists()


def falls_through(evaluation):
    assert evaluation
    return True if evaluation.attempt > 1 else None


@pytest.mark.parametrize(
    ("check", "passed", "output"),
    [
        (lambda: True, True, ""),
        (lambda: False, False, ""),
        (lambda: (False, "3 rows short"), False, "3 rows short"),
        (lambda wanted=1: wanted == 1, True, ""),
        (lambda evaluation=None: evaluation is not None, True, ""),
        (says("complete"), True, "because"),
        (says("blocked"), False, "because"),
        (asserts, True, ""),
        (asserts_wrongly, False, "not the one"),
        (forgets_to_return, False, "returned None"),
        (falls_through, False, "returned None"),
        (lambda: re.search("a", "b"), False, "returned None"),
        (lambda: Path("out.csv").read_text() == "", False, "FileNotFoundError"),
        (lambda: pytest.fail("two rows short"), False, "two rows short"),
    ],
)
async def test_what_a_function_means(check, passed, output):
    [result] = await Checked([check]).run_checks(CASE)
    assert result.passed is passed and output in result.output


async def test_a_reason_names_each_failed_check_once():
    result = await Checked([lambda: False, lambda: (False, "3 short"), "false"]).evaluate(CASE)
    assert result.reason.split("; ") == [
        "the check <lambda> failed",
        "the check <lambda> failed (3 short)",
        "the check false failed (exit status 1)",
    ]


@pytest.mark.parametrize("value", ["2 failed", 1, 0, [], ("no", "why"), (True, False)])
async def test_an_ambiguous_value_is_an_error(value):
    with pytest.raises(InvalidValueError, match="returns True or False"):
        await Checked([lambda: value]).evaluate(CASE)


@pytest.mark.parametrize("checks", [[], [" "], [3], [lambda a, b: True]])
def test_checks_that_could_decide_nothing_are_refused(checks):
    with pytest.raises(InvalidValueError):
        Checked(checks)


async def test_commands_can_be_run_alone():
    results = await Checked([raises(ModelError("unwanted")), "false"]).run_checks(commands_only=True)
    assert results == [CheckResult("false", False, "", 1)]


async def test_all_of_stops_at_the_first_shortfall_and_adds_up():
    first = says("complete", "one", usage=Usage(1, 2), criteria=(Criterion("a"),), output=7)
    second = partial(says, reason="two", usage=Usage(10, 20), criteria=(Criterion("b"),))
    result = await all_of(first, second("complete")).evaluate(CASE)
    both = (Criterion("a"), Criterion("b"))
    assert result == EvaluationResult(Outcome.COMPLETE, "one; two", output=7, usage=Usage(11, 22), criteria=both)
    result = await all_of(first, second("blocked"), raises(AssertionError())).evaluate(CASE)
    assert result == EvaluationResult(Outcome.BLOCKED, "two", usage=Usage(11, 22), criteria=both)


@pytest.mark.parametrize(
    ("second", "kind", "tokens"),
    [
        (raises(EvaluationError("garbled", Usage(5))), EvaluationError, 6),
        (raises(ModelError("401")), ModelError, 1),
        (raises(NotYet()), NotYet, 1),
        (raises(KeyError("x")), EvaluationError, 1),
        (lambda evaluation: True, EvaluationError, 1),
    ],
)
async def test_all_of_keeps_known_usage_on_an_error(second, kind, tokens):
    with pytest.raises(kind) as raised:
        await all_of(says("complete", usage=Usage(1)), second).evaluate(CASE)
    assert raised.value.usage.tokens == tokens


SCHEMA = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ('```json\n{"n": 1}\n```', None),
        ({"n": 1}, None),
        ('{"n": "1"}', "$.n"),
        ('{"n": NaN}', "must be JSON"),
        ("", "there is no answer"),
    ],
)
async def test_a_schema_check_reads_the_answer(answer, problem):
    [result] = await Checked([SchemaCheck(SCHEMA)]).run_checks({"answer": answer})
    assert result.passed if problem is None else not result.passed and problem in result.output


def test_a_bad_schema_is_refused_at_once():
    with pytest.raises(InvalidValueError, match="not a valid JSON Schema"):
        SchemaCheck({"type": "thing"})


@pytest.mark.parametrize("check", [SchemaCheck(SCHEMA), JUnitCheck("pytest", "*.xml")])
def test_checks_can_be_stored(check):
    assert msgspec.json.decode(msgspec.json.encode(check), type=type(check)) == check


PASS, FAIL, SKIP = (
    f'<testcase name="t">{inner}</testcase>' for inner in ("", '<failure message="1 != 2"/>', "<skipped/>")
)
COPY = JUnitCheck("cp next report.xml", "**/*.xml")


def next_run(*cases):
    Path("next").write_text(f'<testsuite tests="99" failures="0">{"".join(cases)}</testsuite>')


@pytest.mark.parametrize(
    ("check", "cases", "passed", "output"),
    [
        (COPY, [PASS, SKIP], True, "1 passed, 0 failed, 1 skipped"),
        (COPY, [PASS, FAIL], False, "t: 1 != 2"),
        (COPY, [], False, "no test ran"),
        (COPY, [SKIP], False, "no test ran"),
        (COPY, ["<"], False, "not a readable JUnit report"),
        (JUnitCheck("true", "*.xml"), [], False, "stale"),
        (JUnitCheck("true", "*.junit"), [], False, "wrote no report"),
        (JUnitCheck("cp next report.xml; false", "*.xml"), [PASS], False, "1 passed"),
    ],
)
async def test_only_a_fresh_report_of_passing_tests_is_a_pass(check, cases, passed, output):
    Path("old.xml").write_text(f"<testsuite>{PASS}</testsuite>")
    next_run(*cases)
    [result] = await Checked([check]).run_checks()
    assert result.passed is passed and output in result.output


async def test_fewer_tests_than_at_first_is_no_pass_even_after_a_resume():
    next_run(PASS, FAIL)
    first = Checked([COPY])
    stored = msgspec.json.encode(await first.run_checks())
    for checked in (first, Checked([COPY], baseline=msgspec.json.decode(stored, type=list[CheckResult]))):
        for cases in ([PASS], [PASS, SKIP]):
            next_run(*cases)
            assert "fewer tests ran than the 2 before" in (await checked.evaluate(CASE)).reason
        next_run(PASS, PASS)
        assert (await checked.evaluate(CASE)).outcome == "complete"


def test_real_reports_read_to_their_counts(test_data):
    folder = test_data / "junit-reports"
    reports = {path.name: read_report(path) for path in folder.glob("*.xml")}
    counts = {name: {"tests": r.tests, "failed": r.failed, "skipped": r.skipped} for name, r in reports.items()}
    assert counts == json.loads((folder / "expected.json").read_text())
