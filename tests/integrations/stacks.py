"""The same agent in each framework, as its users would write it. Clients find the server through the environment."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest

from goalagent import UserMessage
from goalagent.integrations.plain_loop import LoopWorker
from goalagent.integrations.scripted_server import ScriptedServer
from tests.support import Team

GPT, CLAUDE = "gpt-6.2-sol", "claude-sonnet-5-6"


def chat_loop(tools, stream=False):
    import openai

    client = openai.OpenAI()

    def loop(messages, tools):
        while True:
            request = {"model": GPT, "messages": messages, "tools": tools.chat}
            if stream:
                with client.chat.completions.stream(**request) as events:
                    reply = events.get_final_completion().choices[0].message
            else:
                reply = client.chat.completions.create(**request).choices[0].message
            messages += [reply, *tools.run(reply.tool_calls)]
            if not reply.tool_calls:
                return reply.content

    return LoopWorker(loop, tools)


def responses_loop(tools, stream=False):
    import openai

    client = openai.AsyncOpenAI()

    async def loop(messages, tools):
        while True:
            request = {"model": GPT, "input": messages, "tools": tools.responses}
            if stream:
                async with client.responses.stream(**request) as events:
                    response = await events.get_final_response()
            else:
                response = await client.responses.create(**request)
            results = await tools.arun(response.output)
            messages += [*response.output, *results]
            if not results:
                return response.output_text

    return LoopWorker(loop, tools)


def anthropic_loop(tools, stream=False):
    import anthropic

    client = anthropic.Anthropic()

    def loop(messages, tools):
        while True:
            request = {"model": CLAUDE, "max_tokens": 8192, "messages": messages, "tools": tools.anthropic}
            if stream:
                with client.messages.stream(**request) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(**request)
            messages += [{"role": "assistant", "content": reply.content}, *tools.run(reply.content)]
            if reply.stop_reason != "tool_use":
                return reply.content[-1].text

    return LoopWorker(loop, tools)


def pydantic_agent(model, tools, stream=False):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from goalagent.integrations.pydantic_ai import PydanticAIWorker

    async def drain(_, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(model, tools=tools, instructions="Be brief.")
    return PydanticAIWorker(agent, **({"event_stream_handler": drain} if stream else {}))


def chat_model(model, stream=False):
    pytest.importorskip("langchain")
    if model == GPT:
        return pytest.importorskip("langchain_openai").ChatOpenAI(model=model, streaming=stream)
    return pytest.importorskip("langchain_anthropic").ChatAnthropic(model=model, streaming=stream, max_tokens=8192)


def langchain_agent(model, tools, stream=False, sync=False):
    model = chat_model(model, stream)
    from langchain.agents import create_agent

    from goalagent.integrations.langchain import GoalMiddleware, LangChainWorker

    return LangChainWorker(create_agent(model, tools, middleware=[GoalMiddleware()]), sync=sync)


def langgraph_graph(tools, stream=False):
    model = chat_model(GPT, stream)
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import tools_condition

    from goalagent.integrations.langchain import LangChainWorker, delegate_subgoal, goal_tool_node

    model = model.bind_tools([*tools, delegate_subgoal])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", goal_tool_node(tools))
    graph.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
    return LangChainWorker(graph.compile())


def sdk_agent(api, tools, stream=False):
    agents = pytest.importorskip("agents")
    import openai

    from goalagent.integrations.openai_agents import OpenAIAgentsWorker

    agents.set_tracing_disabled(True)
    model = (agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel)(
        GPT, openai.AsyncOpenAI()
    )
    agent = agents.Agent("worker", instructions="Be brief.", model=model, tools=[*map(agents.function_tool, tools)])
    return OpenAIAgentsWorker(agent, on_stream=(lambda event: None) if stream else None)


STACKS = {
    "loop-chat": chat_loop,
    "loop-responses": responses_loop,
    "loop-anthropic": anthropic_loop,
    "pydantic-responses": partial(pydantic_agent, f"openai-responses:{GPT}"),
    "pydantic-anthropic": partial(pydantic_agent, f"anthropic:{CLAUDE}"),
    "langchain-openai": partial(langchain_agent, GPT),
    "langchain-anthropic-sync": partial(langchain_agent, CLAUDE, sync=True),
    "langgraph": langgraph_graph,
    "agents-responses": partial(sdk_agent, "responses"),
    "agents-chat": partial(sdk_agent, "chat"),
}


@pytest.fixture
def serve(monkeypatch):
    """Start a server that plays a script for each condition, and point the SDKs at it. Returns its `Team`."""
    with ExitStack() as servers:

        def start(scripts, **options):
            server = servers.enter_context(ScriptedServer(Cast(scripts, **options)))
            for name, value in server.environment.items():
                monkeypatch.setenv(name, value)
            return server.model

        yield start


class Cast(Team):
    """An outside agent hears of its goal after our instructions, in one message."""

    def _play(self, request):
        first, *rest = request.messages
        opening = UserMessage(first.text[max(0, first.text.rfind("Goal, to be proven")) :])
        return super()._play(replace(request, messages=[opening, *rest]))

    @property
    def tokens(self):
        return sum(usage.tokens for usage in self.billed)
