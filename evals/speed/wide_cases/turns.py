"""Long conversations: resumed, watched, through each adapter, under the command line and in other frameworks."""

import asyncio
import json
from pathlib import Path

from evals.speed.ours import MAX_TOKENS, agent_for, proven, scripted
from evals.speed.server import loopback
from evals.speed.wide_cases.timing import Times, empty_folder
from evals.speed.workload import CONDITION, KEY, MODELS, Job, payload, require
from goalagent import Agent, Run, ToolFinished


def resumed(folder: Path, size: int) -> Times:
    times, job = Times(), Job(folder / "store.db", size)
    agent = agent_for(job)
    run = times.call("`pursue`", agent.pursue, CONDITION, max_tokens=MAX_TOKENS, max_turns=size)
    require(run.limit == "max_turns" and job.calls == size, f"it stopped early: {run.reason}")
    times.call("`get`", agent.goals.get, run.id)
    require(len(times.call("`evidence`", agent.goals.evidence, run.id)["observations"]) == size, "evidence is missing")
    times.command("show", "show", run.id, "--store", job.store)
    proven(times.call("`resume`, to its verdict", agent_for(job).resume, run.id, max_turns=size + 1))
    require(job.calls == size, "work was done twice")
    times.call("`pursue(after=...)`", agent.pursue, "the records are still in", after=run.id, max_turns=1)
    return times


def _time_turns(times: Times, name: str, job: Job, pursue) -> None:
    """Time a run after a short one, which finishes the imports."""
    turns, job.turns = job.turns, 1
    proven(pursue())
    job.turns, job.calls = turns, 0
    proven(times.call(name, pursue))
    require(job.calls == turns, f"{name} made {job.calls} tool calls")


def watched(folder: Path, size: int) -> Times:
    from opentelemetry.sdk.trace import TracerProvider

    from goalagent.integrations.otel import Spans

    times, job, seen = Times(), Job(folder / "store.db", size), []
    agent = agent_for(job)

    async def note(event) -> None:
        seen.append(event)

    async def stream() -> Run:
        async for event in agent.stream(CONDITION, max_tokens=MAX_TOKENS):
            seen.append(event)
        return event.run

    def pursuing(on_event):
        return lambda: agent.pursue(CONDITION, max_tokens=MAX_TOKENS, on_event=on_event)

    _time_turns(times, "With no consumer", job, pursuing(None))
    _time_turns(times, "A sync `on_event`", job, pursuing(seen.append))
    _time_turns(times, "An async `on_event`", job, pursuing(note))
    _time_turns(times, "`stream`", job, lambda: asyncio.run(stream()))
    _time_turns(times, "OpenTelemetry spans", job, pursuing(Spans(TracerProvider())))
    require(sum(isinstance(event, ToolFinished) for event in seen) == 3 * (size + 1), "events were lost")
    return times


def _time_agent(times: Times, name: str, job: Job, agent: Agent) -> None:
    _time_turns(times, name, job, lambda: agent.pursue(job.prompt, max_tokens=MAX_TOKENS))


def served(folder: Path, size: int) -> Times:
    times, project = Times(), empty_folder(folder)
    for number in range(1, size + 1):
        (project / f"{number}.txt").write_text(payload(number))
    with loopback() as url:
        for api, name in {"responses": "Responses", "chat": "Chat Completions", "messages": "Messages"}.items():
            job = Job(folder / "store.db", size, api=api, url=url)
            _time_agent(times, f"`pursue` over {name}", job, agent_for(job))
        common, server = ("--store", job.store, "--json"), {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": KEY}
        goal = (job.prompt, "--model", f"openai:{MODELS['responses']}", "--workspace", project, "--id", "timed")
        limits = ("--max-tokens", MAX_TOKENS, "--max-turns", size)
        times.command("run", "run", *goal, *limits, *common, expect=4, **server)
        ended = times.command("resume", "resume", "timed", "--max-turns", size + 1, *common, **server)
    require(json.loads(ended)["status"] == "completed", "the command did not complete")
    return times


def wrapped(folder: Path, size: int) -> Times:
    """Each framework calls the loopback server with its own client. Most of the time is the framework's."""
    import agents
    import pydantic_ai
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from goalagent.integrations.langchain import GoalMiddleware, LangChainWorker
    from goalagent.integrations.openai_agents import OpenAIAgentsWorker
    from goalagent.integrations.pydantic_ai import PydanticAIWorker

    agents.set_tracing_disabled(True)
    times, job, name = Times(), Job(folder / "store.db", size), MODELS["responses"]
    with loopback() as url:
        server = {"base_url": url, "api_key": KEY}
        chat = ChatOpenAI(model=name, use_responses_api=True, **server)
        typed = OpenAIResponsesModel(name, provider=OpenAIProvider(**server))
        plain = agents.OpenAIResponsesModel(name, AsyncOpenAI(**server))
        for worker in (
            LangChainWorker(create_agent(chat, tools=[job.tool()], middleware=[GoalMiddleware()])),
            PydanticAIWorker(pydantic_ai.Agent(typed, tools=[job.tool()])),
            OpenAIAgentsWorker(agents.Agent("worker", model=plain, tools=[agents.function_tool(job.tool())])),
        ):
            agent = Agent(worker=worker, evaluator=scripted(job), store=job.store)
            _time_agent(times, f"`{type(worker).__name__}`", job, agent)
    return times
