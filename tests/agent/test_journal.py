"""Long conversations: what is stored, what is sent, and what compaction keeps."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from goalagent import (
    Agent,
    AssistantMessage,
    EvaluationResult,
    Fault,
    ModelError,
    Reply,
    ScriptedModel,
    Stop,
    ToolCall,
    Usage,
    tool,
)
from goalagent.models.messages import request_size
from tests.support import accept, assert_paired, text_of, turns


@tool(repeatable=True)
async def page(size: int = 1024) -> str:
    return os.urandom(size // 2).hex()


def stored_bytes(path, steps):
    model = ScriptedModel(lambda request: ToolCall("page") if turns(request) < steps else "done")
    agent = Agent(model, tools=[page], instructions="Rule. " * 8500, evaluator=accept, store=path)
    assert agent.pursue("read it all", max_tokens=10**9).turns == steps + 1
    agent.store.close()
    return path.stat().st_size


def test_a_step_stores_only_what_is_new(tmp_path):
    short, long = stored_bytes(tmp_path / "a.db", 200), stored_bytes(tmp_path / "b.db", 400)

    assert long <= 2 * short and short <= 2 * 200 * 1024


def test_a_turn_is_two_commits(monkeypatch):
    def commits(steps):
        model = ScriptedModel([*[ToolCall("page")] * steps, "done"])
        agent = Agent(model, tools=[page], evaluator=accept, store=":memory:")
        writes, write = [], agent.store.write
        monkeypatch.setattr(agent.store, "write", lambda work: writes.append(1) or write(work))
        agent.pursue("read it all")
        return len(writes)

    assert commits(30) - commits(10) == 2 * 20


def test_each_request_extends_the_one_before_also_across_feedback_and_a_resume(tmp_path):
    model = ScriptedModel([ToolCall("page"), "first", ToolCall("ask_user", {"question": "?"}), "second"])

    def agent():
        judge = lambda evaluation: EvaluationResult("complete" if evaluation.attempt > 1 else "continue", "more")  # noqa: E731
        return Agent(model, tools=[page], evaluator=judge, store=tmp_path / "s.db")

    assert agent().resume(agent().pursue("read").id, message="yes").status == "completed"
    for before, after in zip(model.requests, model.requests[1:], strict=False):
        assert (after.system, after.tools) == (before.system, before.tools)
        assert after.messages[: len(before.messages)] == before.messages


def test_signed_reasoning_is_replayed_until_the_prompt_changes(tmp_path):
    def thinking():
        call = ToolCall("ask_user", {"question": "?"})
        return Reply(AssistantMessage("", (call,), {"signature": "s"}), Stop.TOOL_CALLS, Usage(10, 10))

    model = ScriptedModel([thinking(), thinking(), "done"])
    agent = Agent(model, evaluator=accept, store=tmp_path / "s.db")
    run = agent.resume(agent.pursue("anything").id, message="a")
    Agent(model, instructions="New rules.", evaluator=accept, store=tmp_path / "s.db").resume(run.id, message="b")

    replays = [[m.replay for m in r.messages if isinstance(m, AssistantMessage)] for r in model.requests]
    assert replays == [[], [{"signature": "s"}], [None, None]]


@settings(max_examples=30)
@given(
    batches=st.lists(st.lists(st.integers(2, 9000), min_size=1, max_size=4), min_size=25, max_size=60),
    real_window=st.sampled_from([8000, 5000]),
    pause_at=st.integers(2, 20),
)
def test_compaction_keeps_the_goal_and_the_feedback_and_never_splits_a_turn(batches, real_window, pause_at):
    script = iter(["too early", *([ToolCall("page", {"size": size}) for size in batch] for batch in batches), "done"])
    accepted, summaries = [], []

    def provider(request):
        assert_paired(request)
        if request_size(request) // 4 > real_window:
            return ModelError("prompt is too long", Fault.CONTEXT)
        if request.conversation_id is None:
            summaries.append(request)
            return "notes so far"
        accepted.append(text_of(request))
        return next(script)

    def judge(evaluation):
        assert evaluation.attempt == 1 or len(evaluation.evidence["observations"]) == sum(map(len, batches))
        return (
            EvaluationResult("complete", "fine") if evaluation.attempt > 1 else EvaluationResult("continue", "read on")
        )

    agent = Agent(ScriptedModel(provider, context_window=8000), tools=[page], evaluator=judge, store=":memory:")
    run = agent.pursue("every page is read, the last one too", task="Take care.", max_turns=pause_at)
    run = agent.resume(run.id, max_turns=100)

    assert run.status == "completed", run.reason
    assert summaries or sum(map(sum, batches)) < 20_000
    for text in accepted[1:]:
        assert text.count("every page is read, the last one too") == 1 and "Take care." in text and "read on" in text


def test_a_goal_that_cannot_fit_stops_with_the_cause():
    model = ScriptedModel(lambda request: ModelError("prompt is too long", Fault.CONTEXT))

    run = Agent(model, evaluator=accept).pursue("anything")

    assert run.status == "interrupted" and "too long" in run.reason


@pytest.mark.parametrize(("text", "stop"), [("", Stop.END), ("I was about", Stop.LENGTH), ("No.", Stop.REFUSAL)])
def test_extracts_stand_in_for_a_summary_that_is_not_whole(text, stop):
    calls, seen = iter([*(ToolCall("page", {"size": size}) for size in range(4001, 4008)), "done"]), []

    def provider(request):
        if request.conversation_id is None:
            return Reply(AssistantMessage(text), stop, Usage(1, 1))
        seen.append(text_of(request))
        return next(calls)

    agent = Agent(ScriptedModel(provider, context_window=8000), tools=[page], evaluator=accept, store=":memory:")
    assert agent.pursue("every page is read").status == "completed"
    extracts = next(each for each in seen if "Earlier turns" in each)
    assert "4001" in extracts and not (text and text in extracts)
