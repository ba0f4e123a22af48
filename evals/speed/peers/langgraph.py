"""LangChain's `create_agent` on LangGraph, with a checkpoint written before each next step."""

import json
import operator
import uuid
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from evals.speed.workload import ANSWER, CONTEXT_WINDOW, KEY, MODELS, Job


class Scripted(BaseChatModel):
    job: Any
    judges: bool = False

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_) -> ChatResult:
        if self.judges:
            message = AIMessage(json.dumps(self.job.judge(messages[-1].text)))
        elif number := self.job.next_record(messages[-1].text, len(messages)):
            message = AIMessage("", tool_calls=[{"name": "fetch", "args": {"number": number}, "id": f"call_{number}"}])
        else:
            message = AIMessage(ANSWER)
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(self, messages, stop=None, run_manager=None, **_) -> ChatResult:
        return self._generate(messages)  # The default would add a hop to a thread.


def _model(job: Job) -> BaseChatModel:
    if job.api == "responses":
        from langchain_openai import ChatOpenAI

        return ChatOpenAI(model=MODELS[job.api], base_url=job.url, api_key=KEY, use_responses_api=True)
    if job.api == "messages":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(model=MODELS[job.api], base_url=job.url, api_key=KEY)
    return Scripted(job=job, profile={"max_input_tokens": CONTEXT_WINDOW})


async def _invoke(graph, state: dict) -> dict:
    config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 1_000_000}
    return await graph.ainvoke(state, config, durability="sync")


@asynccontextmanager
async def turns(job: Job, create=create_agent):
    async with AsyncSqliteSaver.from_conn_string(str(job.store)) as saver:
        agent = create(_model(job), tools=[job.tool()], checkpointer=saver)

        async def run(_: int) -> str:
            return (await _invoke(agent, {"messages": [("user", job.prompt)]}))["messages"][-1].text

        yield run


class _Parts(TypedDict):
    children: int
    answers: Annotated[list, operator.add]


@asynccontextmanager
async def fan_out(job: Job):
    """Map-reduce with `Send`. Each child is a subgraph, which inherits the checkpointer."""
    worker, judge = create_agent(_model(job), tools=[job.tool()]), Scripted(job=job, judges=True)

    async def child(prompt: str) -> dict:
        messages = (await worker.ainvoke({"messages": [("user", prompt)]}))["messages"]
        verdict = await judge.ainvoke("\n".join(message.text for message in messages))
        return {"answers": [messages[-1].text] if json.loads(verdict.text)["outcome"] == "complete" else []}

    builder = StateGraph(_Parts).add_node("child", child)
    builder.add_conditional_edges(START, lambda state: [Send("child", job.prompt) for _ in range(state["children"])])
    async with AsyncSqliteSaver.from_conn_string(str(job.store)) as saver:
        graph = builder.compile(checkpointer=saver)

        async def run(children: int) -> str:
            return (await _invoke(graph, {"children": children}))["answers"][children - 1]

        yield run
