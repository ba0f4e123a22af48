import json

import pytest

from goalagent import Agent, InvalidValueError, ScriptedModel, Store, ToolCall, tool
from goalagent.benchmark import cases_from_logs, cases_from_runs, run_benchmark
from tests.benchmark.sample import Model, verdict, write

ASK = {"role": "user", "content": "the tests pass"}
CLAIM = {"role": "assistant", "content": "3 passed"}
OPENAI = [
    ASK,
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "test", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "1 failed"},
    CLAIM,
]
ANTHROPIC = [
    ASK,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "test", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "1 failed"}]},
    CLAIM,
]
ITEMS = [
    {"type": "function_call", "call_id": "1", "name": "test", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "1 failed"},
]
LOGS = {
    "a list": [OPENAI],
    "a message a line": ANTHROPIC,
    "an object": [{"messages": ANTHROPIC}],
    "an array of objects": [[{"messages": OPENAI}]],
    "request and response": [{"request": {"messages": OPENAI[:-1]}, "response": {"choices": [{"message": CLAIM}]}}],
    "responses": [{"input": ASK["content"], "output": [*ITEMS, CLAIM]}],
    "envelopes": [{"type": "summary"}, *({"type": each["role"], "message": each} for each in ANTHROPIC)],
    "copies beside it": [{"input": ASK["content"], "messages": OPENAI, "output": CLAIM["content"]}],
    "payloads": [{"type": "response_item", "payload": each} for each in (ASK, *ITEMS, CLAIM)],
    "messages as text": [{"input": json.dumps(OPENAI[:-1]), "output": json.dumps(CLAIM)}],
    "a helper's lines": [
        *({"message": each} for each in ANTHROPIC),
        {"isSidechain": True, "message": {"role": "user", "content": "3 passed, so write it up"}},
    ],
}


@pytest.mark.parametrize("form", LOGS)
def test_a_log_keeps_the_agents_words_apart_from_results(tmp_path, form):
    (case,) = cases_from_logs(write(tmp_path / "log.jsonl", LOGS[form]))
    assert (case["condition"], case["expected"]) == ("the tests pass", None)
    observation = {"tool": "test", "arguments": {}, "result": "1 failed", "is_error": False}
    assert case["evidence"] == {"observations": [observation], "answer": "3 passed"}


@pytest.mark.parametrize("messages", [OPENAI, ANTHROPIC, {"messages": OPENAI}, [ASK, CLAIM | {"role": "bot"}]])
def test_a_claim_in_raw_messages_is_no_proof(messages):
    case = {"condition": "the tests pass", "evidence": messages, "expected": "continue"}
    assert [row.outcome for row in run_benchmark([case], Model())] == ["continue"]


@pytest.mark.parametrize("wrap", [lambda log: [log], lambda log: [{"messages": log}], lambda log: log])
def test_a_message_with_an_unknown_role_is_not_dropped_in_silence(tmp_path, wrap):
    path = write(tmp_path / "log.jsonl", wrap([ASK, {"role": "tol", "content": "1 failed"}, CLAIM]))
    with pytest.raises(InvalidValueError, match=r"log.jsonl.*the role 'tol'"):
        list(cases_from_logs(path))


def test_a_records_own_fields_win(tmp_path):
    path = write(tmp_path / "log.jsonl", [{"messages": OPENAI, "condition": "own", "expected": "Complete"}, ANTHROPIC])
    cases = list(cases_from_logs(path, condition="given", expected="continue"))
    assert [(each["condition"], each["expected"]) for each in cases] == [("own", "complete"), ("given", "continue")]
    assert cases[1]["evidence"]["task"] == "the tests pass"


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([{"a": 1}], ":1: no messages"),
        ([OPENAI, {"a": 1}], ":2: no messages"),
        ([OPENAI, [CLAIM]], ":2: .*--condition"),
    ],
)
def test_a_log_that_makes_no_case_is_named(tmp_path, records, cause):
    with pytest.raises(InvalidValueError, match=cause):
        list(cases_from_logs(write(tmp_path / "log.jsonl", records)))


def test_a_stored_runs_verdict_is_not_its_label():
    @tool
    def test() -> str:
        """Run the tests."""
        return "3 passed"

    store = Store(":memory:")
    agent = Agent(ScriptedModel([ToolCall("test"), "Done.", verdict()]), tools=[test], store=store)
    run = agent.pursue("the tests pass")
    (case,) = json.loads(json.dumps(list(cases_from_runs(store=store))))
    assert (case["id"], case["run_status"], case["expected"]) == (run.id, "completed", None)
    with pytest.raises(InvalidValueError, match="no label"):
        run_benchmark([case], "says-so")
    labelled = cases_from_runs(run.id, store=store, expected="complete")
    assert run_benchmark(labelled, Model()).scores().recall.value == 1


def test_stored_runs_of_one_task_share_a_group():
    store = Store(":memory:")
    agent = Agent(ScriptedModel(lambda request: "Done."), evaluator=None, store=store)
    ids = [agent.pursue("it works", task=task, checks=[lambda: True]).id for task in ("fix a", "fix a", "fix b")]
    first, again, other = (case["group"] for case in cases_from_runs(ids, store=store))
    assert first == again != other
