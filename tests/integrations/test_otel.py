import asyncio
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from goalagent import Agent, MissingExtraError, ModelError, ScriptedModel, StateError, StoreError, ToolCall
from goalagent.integrations.otel import Spans


class Recorder(SimpleSpanProcessor):
    def __init__(self):
        super().__init__(InMemorySpanExporter())
        self.started, self.provider = 0, TracerProvider()
        self.provider.add_span_processor(self)

    def on_start(self, span, parent_context=None):
        self.started += 1

    def named(self, name=""):
        spans = self.span_exporter.get_finished_spans()
        assert len(spans) == self.started, "a span was left open"
        return [each for each in spans if each.name.startswith(name)]


@pytest.fixture
def recorder():
    return Recorder()


def look(place: str) -> str:
    return "private result"


def agent_for(*script, name="anthropic:some-model"):
    return Agent(ScriptedModel(script, name=name), tools=[look], evaluator="none")


DELEGATE = ToolCall("delegate_subgoal", {"objective": "private objective"})
TREE = (DELEGATE, [ToolCall("look", {"place": "private place"}), ToolCall("look", {})], "private", "private")


def test_spans_nest_like_the_goals_under_the_callers_span(recorder):
    with recorder.provider.get_tracer("app").start_as_current_span("request") as request:
        run = agent_for(*TREE).pursue("private goal", checks=lambda: True, on_event=Spans(recorder.provider))
    child, root = recorder.named("invoke_agent")
    assert (root.parent.span_id, child.parent.span_id) == (request.context.span_id, root.context.span_id)
    assert (root.attributes["gen_ai.conversation.id"], root.attributes["goalagent.status"]) == (run.id, "completed")
    assert root.events[-1].attributes["gen_ai.evaluation.score.label"] == "complete"
    chats = recorder.named("chat some-model")
    assert [each.parent.span_id for each in chats] == [each.context.span_id for each in (root, child, child, root)]
    assert {(each.kind, each.attributes["gen_ai.provider.name"]) for each in chats} == {(SpanKind.CLIENT, "anthropic")}
    assert sum(each.attributes["gen_ai.usage.input_tokens"] for each in chats) == run.usage.input_tokens
    assert [each.attributes.get("error.type") for each in recorder.named("execute_tool look")] == ["tool_error", None]
    (delegation,) = recorder.named("execute_tool delegate_subgoal")
    assert root.start_time <= delegation.start_time <= child.start_time <= child.end_time <= delegation.end_time
    assert not any("private" in each.to_json() for each in recorder.named())


def test_content_is_there_when_asked_for(recorder):
    agent_for(*TREE).pursue("private goal", checks=lambda: True, on_event=Spans(recorder.provider, content=True))
    attributes = recorder.named("execute_tool look")[1].attributes
    assert attributes["gen_ai.tool.call.arguments"] == '{"place":"private place"}'
    assert attributes["gen_ai.tool.call.result"] == "private result"
    assert recorder.named("invoke_agent")[1].attributes["goalagent.condition"] == "private goal"


@pytest.mark.parametrize(
    ("script", "options", "status", "error"),
    [
        ([ModelError("private refusal")], {}, "interrupted", True),
        (TREE, {"max_tokens": 10}, "limited", True),
        ([ToolCall("ask_user", {"question": "private?"})], {}, "blocked", False),
    ],
)
def test_every_ending_ends_every_span(recorder, script, options, status, error):
    agent_for(*script).pursue("ok", checks=lambda: True, on_event=Spans(recorder.provider), **options)
    (root,) = recorder.named("invoke_agent")
    assert (root.attributes["goalagent.status"], root.status.status_code is StatusCode.ERROR) == (status, error)
    assert not any("private" in each.to_json() for each in recorder.named())


@pytest.mark.anyio
async def test_a_cancelled_call_ends_its_spans_and_a_resume_has_its_own(recorder):
    hanging = asyncio.Event()

    async def reply(request):
        if "private objective" not in request.messages[0].text:
            return DELEGATE if len(request.messages) == 1 else "done"
        if not hanging.is_set():
            hanging.set()
            await asyncio.Future()
        return "found"

    agent, spans = Agent(ScriptedModel(reply), evaluator="none"), Spans(recorder.provider)
    task = asyncio.create_task(agent.apursue("ok", checks=lambda: True, id="cut", on_event=spans))
    await hanging.wait()
    task.cancel()
    await asyncio.wait([task])
    assert [each.attributes["error.type"] for each in recorder.named("invoke_agent")] == [
        "interrupted",
        "CancelledError",
    ]
    cut = recorder.named("chat")[-1].attributes
    assert cut["error.type"] == "CancelledError" and "gen_ai.usage.input_tokens" not in cut
    await agent.aresume("cut", on_event=spans)
    child, root = recorder.named("invoke_agent")[2:]
    assert (child.parent.span_id, child.attributes["goalagent.status"]) == (root.context.span_id, "completed")


@pytest.mark.anyio
async def test_runs_at_once_keep_to_their_own_traces(recorder):
    agent, spans = Agent(ScriptedModel(lambda _: "done"), evaluator="none"), Spans(recorder.provider)
    await asyncio.gather(*(agent.amap(range(3), "{item} ok", checks=lambda: True, on_event=spans) for _ in range(4)))
    traces = [each.context.trace_id for each in recorder.named()]
    assert [traces.count(each) for each in set(traces)] == [7] * 4


def test_a_call_that_raises_ends_its_spans(recorder):
    def reply(request):
        if "private objective" in request.messages[0].text:
            agent.store.close()
        return DELEGATE

    agent = Agent(ScriptedModel(reply), evaluator="none")
    with pytest.raises(StoreError):
        agent.pursue("ok", checks=lambda: True, on_event=Spans(recorder.provider))
    child, root = recorder.named("invoke_agent")
    assert (child.attributes["error.type"], root.attributes["error.type"]) == ("interrupted", "StoreError")


def test_a_resume_that_is_turned_away_leaves_the_live_spans_alone(recorder):
    def check():
        with pytest.raises(StateError):
            agent.resume("live", on_event=spans)
        return True

    agent, spans = agent_for("done"), Spans(recorder.provider)
    agent.pursue("ok", checks=check, id="live", on_event=spans)
    assert [each.attributes["goalagent.status"] for each in recorder.named("invoke_agent")] == ["completed"]


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(MissingExtraError, match=r"\.\[otel\]"):
        Spans()
