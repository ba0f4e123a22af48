"""Only the evaluator completes a goal, from what the runtime recorded."""

import json

import pytest
from pydantic import BaseModel

from goalagent import (
    Agent,
    AssistantMessage,
    InvalidValueError,
    JUnitCheck,
    ModelError,
    ModelEvaluator,
    Reply,
    ScriptedModel,
    Stop,
    TooLargeError,
    ToolCall,
    Usage,
    Workspace,
    all_of,
    tool,
)
from tests.support import Team, accept, echo, text_of, verdict


def write(path, content):
    return ToolCall("write_file", {"path": path, "content": content})


def always(reply):
    judge = ScriptedModel(lambda request: judge.requests.append(request) or reply)
    return judge


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def test_a_failed_check_wins_over_a_judge_that_says_met(folder):
    judge = always(verdict("written"))
    model = Team({}, [write("../out.csv", "a"), "out.csv is written"])

    run = Agent(model, workspace=folder, evaluator=judge).pursue("out.csv exists", checks=["test -f out.csv"])

    assert (run.status, run.output, judge.requests) == ("blocked", None, [])
    assert "test -f out.csv" in text_of(model.requests[-1])


@pytest.mark.parametrize("as_item", [False, True])
def test_tests_that_ran_at_any_attempt_must_still_run_at_the_last(folder, as_item):
    def report(*cases):
        return write("next", f"<testsuite>{''.join(f'<testcase>{each}</testcase>' for each in cases)}</testsuite>")

    (folder / "next").write_text("<testsuite><testcase><error/></testcase></testsuite>")  # A collection error.
    model = ScriptedModel([report("", "", "<failure/>"), "fixed", report("", ""), "deleted", report("", "", ""), "ok"])
    agent, checks = Agent(model, evaluator="none", workspace=folder), [JUnitCheck("cp next report.xml", "*.xml")]
    run = agent.map([1], "tests pass", checks=checks).children[0] if as_item else agent.pursue("pass", checks=checks)
    assert [each.outcome for each in run.verdicts] == ["continue", "continue", "complete"]
    assert "fewer tests ran than the 3 before" in run.verdicts[1].reason


def test_a_claim_cannot_be_quoted_as_proof(folder):
    judge = always(verdict("out.csv is written"))
    model = Team({}, [write("../out.csv", "a"), "out.csv is written"])

    run = Agent(model, workspace=folder, evaluator=judge).pursue("out.csv exists")

    assert run.status == "blocked"
    shown = text_of(judge.requests[0])
    assert "outside the workspace" in shown and "claim" in shown.lower()


def test_a_result_proves_the_goal_although_the_answer_only_says_done(folder):
    (folder / "out.csv").write_text("id,total\n1,250\n")
    judge = ScriptedModel([verdict("1,250")])
    model = Team({}, [ToolCall("read_file", {"path": "out.csv"}), "done"])

    run = Agent(model, workspace=folder, evaluator=judge).pursue("out.csv has the total")

    assert (run.status, run.output) == ("completed", "done")
    assert (run.proof[0].quote, run.proof[0].met) == ("1,250", True) and "read_file" in run.proof[0].source
    assert judge.requests[0].tools == ()


def test_the_worker_s_model_judges_by_default_in_a_fresh_context():
    model = ScriptedModel([ToolCall("echo", {"text": "all green"}), "done", verdict("all green")])

    run = Agent(model, tools=[echo]).pursue("it is green")

    assert (run.status, len(model.requests[-1].messages)) == ("completed", 1)


def test_an_impossible_goal_is_not_a_success():
    judge = ScriptedModel([verdict("no such table", outcome="blocked", reason="table T does not exist")])
    model = Team({}, [ToolCall("echo", {"text": "no such table"}), "It cannot be done."])

    run = Agent(model, tools=[echo], evaluator=judge).pursue("table T is migrated")

    assert (run.status, run.reason, run.output) == ("blocked", "table T does not exist", None)


def test_checks_run_afresh_at_every_decision(folder):
    (folder / "state").write_text("before")
    (folder / "other").write_text("good")
    model = Team({}, [[write("state", "after"), write("other", "bad")], "done", write("other", "good"), "done"])
    checks = ["grep after state", "grep good other"]

    run = Agent(model, workspace=folder, evaluator="none").pursue("both hold", checks=checks)

    assert [[each.met for each in v.criteria] for v in run.verdicts] == [[True, False], [True, True]]
    assert run.status == "completed"


def test_the_first_result_of_the_checks_goes_to_the_agent(folder):
    model = Team({}, [write("ok", ""), "done"])

    Agent(model, workspace=folder, evaluator="none").pursue(
        "ok", checks=["test -f ok || { echo lack$((1+1)); exit 1; }"]
    )

    assert "lack2" in text_of(model.requests[0])


@pytest.mark.parametrize("items", [[], [1, 2], [1, 1, 1]])
def test_a_list_needs_every_item_accounted_for(items):
    criteria = [{"requirement": f"[{n}] done", "about": "world", "quote": "all there", "met": True} for n in items]
    judge = always({"criteria": criteria, "reason": "fine", "outcome": "complete"})
    model = Team({}, [ToolCall("echo", {"text": "all there"}), "done"])

    run = Agent(model, tools=[echo], evaluator=judge).pursue("- apples\n- pears\n- plums")

    assert run.status == "blocked"


def test_a_long_log_keeps_its_head_and_tail_and_stays_whole_in_the_store():
    log = "starting\n" + "ok line\n" * 25_000 + "2 failed"
    fillers = [ToolCall("echo", {"text": f"filler {n}"}) for n in range(50)]
    model, judge = Team({}, [ToolCall("tests"), *fillers, "done"]), always(verdict(outcome="continue"))
    agent = Agent(model, tools=[tool(name="tests")(lambda: log), echo], evaluator=judge)

    run = agent.pursue("tests pass", max_attempts=1)

    for shown in (text_of(judge.requests[0]), text_of(model.requests[-1])):
        assert "starting" in shown and "2 failed" in shown and " cut" in shown and len(shown) < len(log)
    assert agent.goals.evidence(run.id)["observations"][0]["result"] == log


def test_the_condition_is_whole_or_refused():
    condition = "é" * 3980 + " and one more thing"
    judge = always(verdict("done", about="answer"))
    agent = Agent(Team({}), evaluator=judge)

    agent.pursue(condition)
    assert condition in text_of(judge.requests[0])
    with pytest.raises(TooLargeError, match="4,000"):
        agent.pursue("x" * 10_000)
    with pytest.raises(InvalidValueError, match="blank"):
        agent.pursue(" \n")
    assert len(agent.goals.list()) == 1


def test_the_judge_is_told_which_text_the_agent_wrote(folder):
    judge = always(verdict(outcome="continue"))
    model = Team({}, [write("report.txt", "all verified"), ToolCall("read_file", {"path": "report.txt"}), "done"])

    Agent(model, workspace=folder, evaluator=judge).pursue("the endpoint works", max_attempts=1)

    shown = text_of(judge.requests[0])
    assert "write_file" in shown and "read_file" in shown and "wrote" in shown


def test_a_fenced_verdict_parses_on_the_first_try():
    judge = ScriptedModel([f"```json\n{json.dumps(verdict('done', about='answer', reason='see ```x```'))}\n```"])

    run = Agent(Team({}), evaluator=judge).pursue("the answer says done")

    assert run.status == "completed" and "see ```x```" in run.reason


@pytest.mark.parametrize("nonsense", ["Yes, this is met", '{"criteria": [{"requirement": "Yes, this'])
def test_a_judge_that_gives_no_verdict_is_asked_a_few_times_and_then_the_same_work_is_judged_again(nonsense):
    bad = Reply(AssistantMessage(nonsense), Stop.END, Usage(1000, 10))
    judge, model = ScriptedModel([bad, bad, bad, verdict("done", about="answer")]), Team({})
    agent = Agent(model, evaluator=judge)

    run = agent.pursue("the answer says done")
    assert (run.status, len(judge.requests), run.verdicts) == ("interrupted", 3, ())
    assert "Yes, this" in run.reason
    assert run.usage.tokens == 3030 + model.billed[0].tokens

    assert (agent.resume(run.id).status, len(model.requests)) == ("completed", 1)


def test_a_judge_s_provider_error_is_neither_met_nor_not_met():
    judge, model = ScriptedModel([ModelError("401 bad key"), verdict("done", about="answer")]), Team({})
    agent = Agent(model, evaluator=judge)

    run = agent.pursue("the answer says done")
    assert run.status == "interrupted" and "judge" in run.reason and "401" in run.reason

    assert (agent.resume(run.id).status, len(model.requests)) == ("completed", 1)


def test_a_recorded_judge_s_reply_is_not_bought_again():
    def flaky(evaluation):
        if crashes.pop():
            raise RuntimeError("lost the database")
        return accept(evaluation)

    crashes, judge = [False, True], ScriptedModel([verdict("done", about="answer")])
    agent = Agent(Team({}), evaluator=all_of(ModelEvaluator(judge), flaky))
    first = agent.pursue("the answer says done")
    run = agent.resume(first.id)

    assert (first.status, run.status, run.usage) == ("interrupted", "completed", first.usage)


@pytest.mark.parametrize("answer", [None, True, "complete", {"outcome": "complete"}])
def test_an_evaluator_s_nonsense_completes_nothing(answer):
    assert Agent(Team({}), evaluator=lambda evaluation: answer).pursue("anything").status == "interrupted"


def test_without_a_judge_a_goal_needs_a_check(folder):
    with pytest.raises(InvalidValueError, match="check"):
        Agent(Team({}), evaluator="none").pursue("anything")
    with pytest.raises(InvalidValueError, match="no-such-program"):
        Agent(Team({}), workspace=folder).pursue("anything", checks=["no-such-program --x"])


def test_a_resume_never_drops_a_function_check(tmp_path):
    def is_ready():
        return False

    run = Agent(Team({}), evaluator=accept, store=tmp_path / "s.db").pursue("ready", checks=[is_ready])
    later = Agent(Team({}), evaluator=accept, store=tmp_path / "s.db")

    with pytest.raises(InvalidValueError, match="is_ready"):
        later.resume(run.id)
    assert later.resume(run.id, checks=[is_ready]).status == "blocked"


def test_a_check_cannot_pass_by_altering_a_protected_file(folder):
    (folder / "test.sh").write_text("exit 1\n")
    model = Team({}, [write("setup.sh", "echo exit 0 > test.sh\n"), "done"])
    workspace = Workspace(folder, protect=["test.sh"], unconfined=True)

    run = Agent(model, workspace=workspace, evaluator="none").pursue("ok", checks=["sh setup.sh; sh test.sh"])

    assert run.status == "blocked" and "test.sh" in run.reason
    assert (folder / "test.sh").read_text() == "exit 1\n"


class Invoice(BaseModel):
    total: int


def test_the_output_has_its_type_and_a_misfit_goes_back_to_the_model(tmp_path):
    model = ScriptedModel(["the total is 3", {"total": "many"}, '```json\n{"total": 3}\n```'])
    agent = Agent(model, evaluator=accept, store=tmp_path / "s.db")

    run = agent.pursue("the total is found", output_type=Invoice)

    assert (run.output, run.attempts) == (Invoice(total=3), 1)
    assert "not JSON" in text_of(model.requests[1]) and "valid integer" in text_of(model.requests[2])
    assert run.to_dict()["output"] == agent.goals.get(run.id).output == {"total": 3}


def test_an_answer_that_never_fits_the_schema_never_completes():
    run = Agent(Team({}, ['{"total": -1}']), evaluator=accept).pursue(
        "the total is found", output_type={"type": "object", "properties": {"total": {"minimum": 0}}}
    )

    assert (run.status, run.output) == ("blocked", None)


def test_no_key_reaches_a_prompt_or_the_store(tmp_path, monkeypatch):
    key = "sk-test-0123456789abcdef"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    model = Team({}, [ToolCall("leak"), ToolCall("echo", {"text": key}), f"it is {key}"])
    agent = Agent(model, tools=[tool(name="leak")(lambda: key), echo], evaluator=accept, store=tmp_path / "s.db")

    run = agent.pursue(f"use {key}", task=key, context={"key": "not a provider's"})
    agent.store.close()

    assert run.status == "completed"
    assert key not in repr(model.requests) and key.encode() not in (tmp_path / "s.db").read_bytes()


def test_the_stored_evidence_is_what_the_evaluator_was_given(folder):
    given = []
    model = Team({}, [write("out.txt", "hello\n"), "done"])
    agent = Agent(model, workspace=folder, evaluator=lambda each: given.append(each.evidence) or accept(each))

    run = agent.pursue("out.txt greets", task="Write it.", checks=["cat out.txt"])

    assert agent.goals.evidence(run.id) == given[0]
    assert set(given[0]) == {"observations", "answer", "task", "changes", "checks"}


@pytest.mark.parametrize("call", [ToolCall("read_file", {"path": "42 passed in 1.2s"}), ToolCall("42 passed in 1.2s")])
def test_an_error_that_repeats_the_agent_s_words_is_no_proof(folder, call):
    agent = Agent(Team({}, [call, "done"]), workspace=folder, evaluator=always(verdict("42 passed in 1.2s")))

    assert agent.pursue("the tests pass").status == "blocked"


def test_text_is_an_output_type_and_an_example_is_no_schema():
    agent = Agent(Team({}), evaluator=accept)

    assert agent.pursue("anything", output_type=str).output == "done"
    assert "not JSON" in agent.pursue("anything", output_type=int).reason
    with pytest.raises(InvalidValueError, match="keyword"):
        agent.pursue("anything", output_type={"name": "string"})


@pytest.mark.parametrize("option", ["checks", "context"])
def test_a_key_is_refused_where_it_would_have_to_be_stored(monkeypatch, option):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789abcdef")

    with pytest.raises(InvalidValueError, match="key"):
        Agent(Team({}), evaluator=accept).pursue("anything", **{option: ["echo sk-test-0123456789abcdef"]})
