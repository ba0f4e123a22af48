"""What is particular to one framework."""

import importlib
import sys
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import openai
import pytest

from goalagent import Agent, EvaluationResult, Outcome, Price, Request, Tool, ToolCall, UserMessage
from goalagent.base.errors import InvalidValueError, MissingExtraError
from goalagent.integrations.plain_loop import LoopWorker
from goalagent.integrations.scripted_server import ScriptedServer
from goalagent.models.asking import ask
from goalagent.models.model import Fault, ModelError
from goalagent.models.specs import resolve_model
from tests.integrations import stacks
from tests.integrations.stacks import GPT, STACKS
from tests.support import accept, assert_at_rest, delegate, results, text_of

serve = stacks.serve


def look(what: str) -> str:
    """Look at something."""
    if what == "broken":
        raise OSError("no lens")
    return f"saw {what}"


def pursue(worker, evaluator=accept, **options):
    agent = Agent(worker=worker, evaluator=evaluator, store=":memory:")
    run = agent.pursue("G", **options)
    assert_at_rest(run)
    return run, agent.goals.evidence(run.id)["observations"]


def second_time(evaluation):
    return EvaluationResult(Outcome.COMPLETE if evaluation.evidence["answer"] == "again" else Outcome.CONTINUE, "so")


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("langchain", "langchain.agents.middleware", "langchain"),
        ("openai_agents", "agents", "openai-agents"),
    ],
)
def test_a_missing_extra_gives_the_command(monkeypatch, module, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"goalagent.integrations.{module}", raising=False)

    with pytest.raises(MissingExtraError, match=rf"pip install '\.\[{extra}\]'"):
        importlib.import_module(f"goalagent.integrations.{module}")


@pytest.mark.parametrize("stack", ["loop-chat", "pydantic-responses", "langchain-openai", "agents-responses"])
def test_a_tool_that_raises_is_a_failed_result(serve, stack):
    serve({"G": [ToolCall("look", {"what": "broken"}), "done"]})

    _, observed = pursue(STACKS[stack]([look]))

    assert [(each["tool"], each["is_error"]) for each in observed] == [("look", True)]


@pytest.mark.parametrize("stack", ["loop-chat", "pydantic-responses", "langchain-openai", "agents-responses"])
def test_a_tools_own_model_calls_are_paid_for_once_and_are_no_turns(serve, stack):
    def summarise() -> str:
        """Ask a model through its SDK."""
        for _ in range(11):
            client.chat.completions.create(model=GPT, messages=[{"role": "user", "content": "Goal\nS"}])
        return "short"

    async def consult() -> str:
        """Ask one of goalagent's models."""
        return (await ask(resolve_model(f"openai:{GPT}"), Request([UserMessage("Goal\nS")]))).message.text

    model = serve({"G": [ToolCall("summarise"), ToolCall("consult"), "done"]})
    client = openai.OpenAI()

    run, _ = pursue(STACKS[stack]([summarise, consult]))

    assert (run.status, run.turns, len(model.requests), run.usage.tokens) == ("completed", 3, 15, model.tokens)


def test_a_provider_that_stays_down_rests_the_tree(serve):
    serve({"G": [delegate("A"), "done"], "A": [ModelError("overloaded", Fault.TRANSIENT)]})

    run, _ = pursue(stacks.anthropic_loop([]))

    assert (run.status, run.children[0].status) == ("interrupted", "interrupted")
    assert "HTTP 503" in run.reason


def test_a_later_goal_hears_of_the_one_that_it_follows(monkeypatch):
    with ScriptedServer(["the code is 7", "7"]) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        agent = Agent(worker=stacks.chat_loop([]), evaluator=accept, store=":memory:", instructions="Mind the gap.")
        agent.pursue("H", after=agent.pursue("G").id)

    assert all(words in text_of(server.model.requests[1]) for words in ("Mind the gap.", "the code is 7", "\nH"))


class TestPlainLoop:
    def test_its_definitions_are_those_that_a_provider_accepts(self, serve):
        model, offered = serve({"G": ["done"]}), []

        def loop(messages, tools):
            offered.extend((tools.chat[0]["function"]["parameters"], tools.responses[0]["parameters"]))
            offered.append(tools.anthropic[0]["input_schema"])
            reply = openai.OpenAI().chat.completions.create(model=GPT, messages=messages).choices[0].message
            messages.append(reply)
            return reply.content

        ping = Tool(lambda: "pong", name="ping", schema={"additionalProperties": False})
        assert (pursue(LoopWorker(loop, [ping]))[0].status, len(model.requests)) == ("completed", 1)
        assert offered == [{"type": "object", "properties": {}, "additionalProperties": False}] * 3

    def test_tools_that_the_loop_runs_itself_are_evidence(self, serve):
        serve({"G": [ToolCall("mine", {"x": 1}), ToolCall("look", {"what": "a"}), "done"]})
        client = openai.OpenAI()

        def loop(messages, tools):
            while True:
                messages.append(
                    reply := client.chat.completions.create(model=GPT, messages=messages).choices[0].message
                )
                if not reply.tool_calls:
                    return reply.content
                if (call := reply.tool_calls[0]).function.name == "mine":
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": "my result"})
                else:
                    messages += tools.run([call])

        _, observed = pursue(LoopWorker(loop, [look]))

        assert [(each["tool"], each["result"]) for each in observed] == [("mine", "my result"), ("look", "saw a")]

    def test_a_loop_that_swallows_the_stop_is_limited_all_the_same(self, serve):
        model = serve({})

        def loop(messages, tools):
            try:
                openai.OpenAI().chat.completions.create(model=GPT, messages=messages)
            except Exception:
                messages.append({"role": "assistant", "content": "All done"})
                return "All done"

        assert (pursue(LoopWorker(loop), max_tokens=100)[0].status, model.requests) == ("limited", [])

    def test_a_blocking_client_in_async_code_is_an_error_and_no_deadlock(self, serve):
        serve({})

        async def loop(messages, tools):
            openai.OpenAI().chat.completions.create(model=GPT, messages=messages)

        assert "use the async client" in pursue(LoopWorker(loop))[0].reason

    def test_a_loop_that_keeps_its_messages_to_itself_is_told(self):
        assert "must add each reply" in pursue(LoopWorker(lambda messages, tools: "done"))[0].reason


class TestPydanticAI:
    @pytest.mark.parametrize("streamed", [False, True])
    def test_any_other_model_is_held_for_capped_and_priced(self, streamed):
        pydantic_ai = pytest.importorskip("pydantic_ai")
        from pydantic_ai.models.function import FunctionModel

        from goalagent.integrations.pydantic_ai import PydanticAIWorker

        caps = []

        def reply(messages, info):
            caps.append(info.model_settings["max_tokens"])
            return pydantic_ai.ModelResponse([pydantic_ai.TextPart("done")])

        async def pieces(messages, info):
            yield reply(messages, info).text

        async def drain(_, events):
            async for _ in events:
                pass

        agent = pydantic_ai.Agent(FunctionModel(reply, stream_function=pieces, model_name="mine"))
        worker = PydanticAIWorker(agent, prices={"mine": Price(1, 1)}, event_stream_handler=drain if streamed else None)
        run, _ = pursue(worker, max_tokens=9000, max_cost=1)

        assert (run.output, len(caps)) == ("done", 1), run.reason
        assert run.usage.tokens < 1000 < caps[0] < 9000
        assert run.usage.cost == pytest.approx(run.usage.tokens / 1e6)

    def test_deps_reach_tools_and_typed_output_is_no_evidence(self, serve):
        pydantic_ai = pytest.importorskip("pydantic_ai")
        from goalagent.integrations.pydantic_ai import PydanticAIWorker

        serve({"G": [ToolCall("secret"), ToolCall("final_result", {"response": [1, 2]})]})
        agent = pydantic_ai.Agent("openai-chat:gpt-4.1", output_type=pydantic_ai.ToolOutput(list[int]))

        @agent.tool
        def secret(ctx: pydantic_ai.RunContext[int]) -> dict:
            return {"n": ctx.deps}

        run, observed = pursue(PydanticAIWorker(agent, deps=7), output_type=list[int])

        assert (run.output, [each["result"] for each in observed]) == ([1, 2], ['{"n":7}']), run.reason

    def test_a_results_metadata_need_not_be_json(self, serve):
        pydantic_ai = pytest.importorskip("pydantic_ai")

        def chart():
            """Draw."""
            return pydantic_ai.ToolReturn("drawn", metadata={"figure": object(), "png": b"\x89PNG"})

        model = serve({"G": [ToolCall("chart"), "done", "again"]})
        run, _ = pursue(STACKS["pydantic-responses"]([chart]), second_time)

        assert (run.output, results(model.requests[-1])[0].content) == ("again", "drawn"), run.reason

    def test_tools_found_at_run_time_go_only_to_a_child_that_is_handed_everything(self, serve):
        pydantic_ai = pytest.importorskip("pydantic_ai")
        from goalagent.integrations.pydantic_ai import PydanticAIWorker

        script = [ToolCall("look", {"what": "a"}), "ok"]
        model = serve({"G": [[delegate("all"), delegate("none", tools=[])], "done"]}, default=script)
        agent = pydantic_ai.Agent("openai-chat:gpt-4.1", toolsets=[lambda ctx: pydantic_ai.FunctionToolset([look])])

        pursue(PydanticAIWorker(agent))

        assert results(model.seen_by("all")[-1])[0].content == "saw a"
        assert "not_allowed" in results(model.seen_by("none")[-1])[0].content


class TestLangChain:
    @pytest.fixture(autouse=True)
    def framework(self):
        self.create_agent = pytest.importorskip("langchain.agents").create_agent
        self.ours = importlib.import_module("goalagent.integrations.langchain")

    def other_model(self, caps):
        from langchain_core.language_models import BaseChatModel
        from langchain_core.messages import AIMessage
        from langchain_core.outputs import ChatGeneration, ChatResult

        class Other(BaseChatModel):
            _llm_type = "other"

            def bind_tools(self, tools, **options):
                return self.bind(**options)

            def _generate(self, messages, stop=None, run_manager=None, **options):
                caps.append(options.get("max_tokens"))
                usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
                return ChatResult(generations=[ChatGeneration(message=AIMessage("done", usage_metadata=usage))])

        return Other()

    def test_a_graph_without_the_hooks_is_refused(self):
        with pytest.raises(InvalidValueError, match="GoalMiddleware"):
            self.ours.LangChainWorker(self.create_agent(self.other_model([]), [look]))

    def test_any_other_model_is_held_for_and_capped(self):
        graph = self.create_agent(self.other_model(caps := []), [look], middleware=[self.ours.GoalMiddleware()])

        run, _ = pursue(self.ours.LangChainWorker(graph), max_tokens=9000)

        assert (run.output, run.usage.tokens) == ("done", 15), run.reason
        assert 1000 < caps[0] < 9000

    def test_a_model_that_cannot_be_metered_stops_the_goal(self):
        from langgraph.graph import START, MessagesState, StateGraph

        model, graph = self.other_model([]), StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", self.ours.goal_tool_node([look])).add_edge(START, "model")

        run, _ = pursue(self.ours.LangChainWorker(graph.compile()))

        assert run.status == "interrupted"
        assert "cannot hold for" in run.reason

    def test_a_checkpointer_does_not_double_the_conversation(self, serve):
        from langgraph.checkpoint.memory import InMemorySaver

        model = serve({"G": [ToolCall("look", {"what": "a"}), "done", "again"]})
        middleware = [self.ours.GoalMiddleware()]
        graph = self.create_agent(stacks.chat_model(GPT), [look], middleware=middleware, checkpointer=InMemorySaver())

        run, _ = pursue(self.ours.LangChainWorker(graph), second_time)

        assert (run.output, len(model.requests[-1].messages)) == ("again", 5)

    def test_an_artifact_need_not_be_json(self, serve):
        from langchain_core.tools import tool

        @tool(response_format="content_and_artifact")
        def chart():
            """Draw."""
            return "drawn", {"figure": object(), "png": b"\x89PNG"}

        model = serve({"G": [ToolCall("chart"), "done", "again"]})
        run, _ = pursue(STACKS["langchain-openai"]([chart]), second_time)

        assert (run.output, results(model.requests[-1])[0].content) == ("again", "drawn"), run.reason

    def test_outside_a_goal_the_middleware_changes_nothing(self, serve):
        model = serve({"G": [ToolCall("look", {"what": "a"}), "done"]})
        graph = self.create_agent(stacks.chat_model(GPT), [look], middleware=[self.ours.GoalMiddleware()])

        assert graph.invoke({"messages": "Goal\nG"})["messages"][-2].text == "saw a"
        assert [tool.name for tool in model.requests[0].tools] == ["look"]


class TestOpenAIAgents:
    @pytest.fixture(autouse=True)
    def framework(self):
        self.sdk = pytest.importorskip("agents")
        self.sdk.set_tracing_disabled(True)
        self.worker = importlib.import_module("goalagent.integrations.openai_agents").OpenAIAgentsWorker

    def test_feedback_goes_to_the_agent_that_was_handed_off_to(self, serve):
        model = serve({"G": [ToolCall("transfer_to_expert"), ToolCall("look", {"what": "a"}), "done", "again"]})
        expert = self.sdk.Agent("expert", instructions="Expert.", model=GPT, tools=[self.sdk.function_tool(look)])
        triage = self.sdk.Agent("triage", instructions="Triage.", model=GPT, handoffs=[expert])

        run, observed = pursue(self.worker(triage), second_time)

        assert (run.output, [each["result"] for each in observed]) == ("again", ["saw a"]), run.reason
        assert [request.system for request in model.requests] == ["Triage.", "Expert.", "Expert.", "Expert."]
        assert (run.usage.tokens, triage.handoffs, len(expert.tools)) == (model.tokens, [expert], 1)

    def test_an_agent_used_as_a_tool_is_paid_for_and_its_answer_is_a_claim(self, serve):
        model = serve({"G": [ToolCall("helper", {"input": "Goal\nH"}), "done"], "H": ["all tests pass"]})
        helper = self.sdk.Agent("helper", model=GPT).as_tool("helper", "Helps.")

        run, (observed,) = pursue(self.worker(self.sdk.Agent("main", model=GPT, tools=[helper])))

        assert (observed["claim"], run.usage.tokens) == ("all tests pass", model.tokens)
        assert "tests pass" not in observed["result"]

    def test_a_tool_that_changes_between_turns_is_offered_as_it_now_is(self, serve):
        def step() -> str:
            """First."""
            tool.description = "Second."
            return "stepped"

        model, tool = serve({"G": [ToolCall("step"), "done"]}), self.sdk.function_tool(step)
        pursue(self.worker(self.sdk.Agent("main", model=GPT, tools=[tool])))

        assert [request.tools[0].description for request in model.requests] == ["First.", "Second."]

    def test_a_tool_that_needs_approval_does_not_run(self, serve):
        serve({"G": [ToolCall("look", {"what": "a"})]})
        tools = [self.sdk.function_tool(look, needs_approval=True)]

        run, observed = pursue(self.worker(self.sdk.Agent("main", model=GPT, tools=tools)))

        assert (run.status, observed) == ("interrupted", [])
        assert "approval" in run.reason

    @pytest.mark.parametrize("streamed", [False, True])
    def test_any_other_model_is_held_for_and_capped(self, serve, streamed):
        model = serve({"G": [ToolCall("look", {"what": "a"}), "done"]})
        inner = self.sdk.OpenAIResponsesModel(GPT, openai.AsyncOpenAI())

        class Other(self.sdk.Model):
            get_response, stream_response = inner.get_response, inner.stream_response

        agent = self.sdk.Agent("main", model=Other(), tools=[self.sdk.function_tool(look)])
        run, _ = pursue(self.worker(agent, on_stream=(lambda _: None) if streamed else None), max_tokens=9000)

        assert (run.output, run.usage.tokens) == ("done", model.tokens), run.reason
        assert all(1000 < request.max_tokens < 9000 for request in model.requests)


@pytest.mark.parametrize("reply", ["done", ToolCall("look", {"what": "it"})])
def test_a_loop_whose_calls_escape_the_budget_is_stopped(serve, reply):
    team, client = serve({"G": [reply] * 3}), openai.OpenAI()

    def loop(messages, tools):
        while True:
            asked = older_threads.apply(client.chat.completions.create, kwds={"model": GPT, "messages": messages})
            reply = asked.choices[0].message
            messages += [reply, *tools.run(reply.tool_calls)]
            if not reply.tool_calls:
                return reply.content

    with ThreadPool(1) as older_threads:
        run, observed = pursue(LoopWorker(loop, [look]))

    assert (run.status, len(team.billed), observed) == ("interrupted", 1, [])
    assert "running before the goal" in run.reason


def test_a_loop_that_trims_its_conversation_loses_no_evidence(serve):
    serve({"G": ["unused"] * 9})
    client = openai.OpenAI()

    def loop(messages, tools):
        for id in "abcd":
            client.chat.completions.create(model=GPT, messages=messages[:1])
            call = {"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
            messages += [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": id, "content": id},
            ]
            del messages[1:-4]

    _, observed = pursue(LoopWorker(loop))

    assert [each["result"] for each in observed] == list("abcd")


def test_a_loop_that_retries_every_error_for_ever_still_stops(serve, monkeypatch):
    monkeypatch.setattr("goalagent.agent.session._UNWIND_SECONDS", 0.05)
    team, client = serve({"G": ["done"]}), openai.AsyncOpenAI()

    async def loop(messages, tools):
        while True:
            with suppress(Exception):
                return await client.chat.completions.create(model=GPT, messages=messages)

    run, _ = pursue(LoopWorker(loop), max_tokens=10)

    assert (run.status, team.billed) == ("limited", [])
