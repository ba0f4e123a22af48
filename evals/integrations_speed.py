"""What a goal adds to a turn of each framework: `python -m evals.integrations_speed`.

A turn is one model call over loopback HTTP and one tool call. The same agent runs bare and as a goal's worker, by
turns, and the best of several runs counts. The server is another process.
"""

import argparse
import asyncio
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from goalagent import Agent, EvaluationResult, Outcome, ToolCall, ToolResult
from goalagent.integrations.plain_loop import LoopWorker
from goalagent.integrations.scripted_server import ScriptedServer

GPT, CLAUDE = "gpt-6.2-sol", "claude-sonnet-5-6"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


async def look(n: int) -> str:
    """Look up one record."""
    return f"record {n}: " + "x" * 200


async def accept(evaluation):
    return EvaluationResult(Outcome.COMPLETE, "accepted")


def serve(pipe, turns, latency_seconds):
    def reply(request):
        time.sleep(latency_seconds)
        done = sum(isinstance(message, ToolResult) for message in request.messages)
        return ToolCall("look", {"n": done}) if done < turns - 1 else "done"

    with ScriptedServer(reply) as server:
        pipe.send(server.environment)
        pipe.recv()


def openai_loop():
    import json

    import openai

    client = openai.AsyncOpenAI()

    async def loop(messages, tools=None):
        own = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
        while True:
            asked = client.chat.completions.create(model=GPT, messages=messages, tools=tools.chat if tools else own)
            messages.append(reply := (await asked).choices[0].message)
            if not reply.tool_calls:
                return reply.content
            if tools:
                messages += await tools.arun(reply.tool_calls)
            else:
                result = await look(**json.loads(reply.tool_calls[0].function.arguments))
                messages.append({"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": result})

    return lambda: loop([{"role": "user", "content": "go"}]), LoopWorker(loop, [look])


def anthropic_loop():
    import anthropic

    client = anthropic.AsyncAnthropic()

    async def loop(messages, tools=None):
        offered = tools.anthropic if tools else [{"name": "look", "input_schema": SCHEMA}]
        while True:
            reply = await client.messages.create(model=CLAUDE, max_tokens=4096, messages=messages, tools=offered)
            messages.append({"role": "assistant", "content": reply.content})
            if reply.stop_reason != "tool_use":
                return reply.content[0].text
            if tools:
                messages += await tools.arun(reply.content)
            else:
                call = reply.content[0]
                result = {"type": "tool_result", "tool_use_id": call.id, "content": await look(**call.input)}
                messages.append({"role": "user", "content": [result]})

    return lambda: loop([{"role": "user", "content": "go"}]), LoopWorker(loop, [look])


def pydantic_agent():
    import pydantic_ai

    from goalagent.integrations.pydantic_ai import PydanticAIWorker

    agent = pydantic_ai.Agent(f"openai-responses:{GPT}", tools=[look])
    return partial(agent.run, "go", usage_limits=pydantic_ai.UsageLimits(request_limit=None)), PydanticAIWorker(agent)


def langchain_agent():
    from langchain.agents import create_agent

    from goalagent.integrations.langchain import GoalMiddleware, LangChainWorker

    bare, ours = (create_agent(f"openai:{GPT}", [look], middleware=each) for each in ([], [GoalMiddleware()]))
    return partial(bare.ainvoke, {"messages": "go"}), LangChainWorker(ours)


def sdk_agent():
    import agents

    from goalagent.integrations.openai_agents import OpenAIAgentsWorker

    agents.set_tracing_disabled(True)
    agent = agents.Agent("worker", model=GPT, tools=[agents.function_tool(look)])
    return partial(agents.Runner.run, agent, "go", max_turns=None), OpenAIAgentsWorker(agent)


FRAMEWORKS = {
    "openai loop": openai_loop,
    "anthropic loop": anthropic_loop,
    "pydantic-ai": pydantic_agent,
    "LangChain": langchain_agent,
    "OpenAI Agents SDK": sdk_agent,
}


async def measure(make, store, turns, repeats):
    bare, worker = make()
    agent = Agent(worker=worker, evaluator=accept, store=store)

    async def pursued():
        run = await agent.apursue("go")
        assert (run.status, run.turns) == ("completed", turns), run.reason

    best = [float("inf")] * 2
    for _ in range(repeats + 1):  # The first pays for imports.
        for side, work in enumerate((bare, pursued)):
            began = time.perf_counter()
            await work()
            best[side] = min(best[side], (time.perf_counter() - began) * 1000 / turns)
    return best


async def report(options, store):
    print("| Framework | Bare turn | In a goal | Added |\n|---|---|---|---|")
    for name in options.only or FRAMEWORKS:
        bare, ours = await measure(FRAMEWORKS[name], store, options.turns, options.repeats)
        print(f"| {name} | {bare:.1f} ms | {ours:.1f} ms | {ours - bare:.1f} ms, {ours / bare - 1:.0%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--latency-ms", type=float, default=0, help="how long the model takes to answer")
    parser.add_argument("--store", help="default: a SQLite file in a temporary folder")
    parser.add_argument("--only", action="append", choices=FRAMEWORKS)
    options = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs, options.turns, options.latency_ms / 1000), daemon=True)
    server.start()
    os.environ.update(ours.recv())
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(report(options, options.store or Path(folder, "goals.db")))
    ours.send("stop")
    server.join()


if __name__ == "__main__":
    main()
