"""goalagent on the workload, with default settings apart from the limits that it would pass."""

import asyncio
from contextlib import asynccontextmanager

from evals.speed.workload import ANSWER, CONDITION, KEY, MODELS, Job, require
from goalagent import (
    Agent,
    AnthropicModel,
    OpenAIChatModel,
    OpenAIResponsesModel,
    Request,
    Run,
    ScriptedModel,
    Spawner,
    ToolCall,
    ToolResult,
)

MAX_TOKENS = 10**12
_ADAPTERS = {"responses": OpenAIResponsesModel, "messages": AnthropicModel, "chat": OpenAIChatModel}
_DELEGATE = "Delegate this many parts: "


def scripted(job: Job) -> ScriptedModel:
    """The worker and, as by default, its own judge: a `ModelEvaluator` verifies each verdict's quote."""

    def reply(request: Request):
        last = request.messages[-1]
        if request.schema:
            return job.judge(last.text)
        if not request.tools:
            return "Records were fetched in order."  # A compaction's summary.
        if isinstance(last, ToolResult) and last.name == "delegate_subgoal":
            return ANSWER
        text = last.content if isinstance(last, ToolResult) else last.text
        if parts := text.partition(_DELEGATE)[2]:
            return [ToolCall("delegate_subgoal", {"objective": f"{CONDITION} of part {n}"}) for n in range(int(parts))]
        number = job.next_record(text, len(request.messages))
        return ToolCall("fetch", {"number": number}) if number else ANSWER

    return ScriptedModel(reply)


def agent_for(job: Job, **options) -> Agent:
    model = _ADAPTERS[job.api](MODELS[job.api], base_url=job.url, api_key=KEY) if job.api else scripted(job)
    return Agent(model, tools=[job.tool()], store=job.store, **options)


def proven(run: Run) -> Run:
    require(run.status == "completed", f"the run is {run.status}: {run.reason}")
    for goal in run.children or [run]:
        require(goal.proof and all(each.source for each in goal.proof), f"{goal.id} has no verified quote")
    return run


@asynccontextmanager
async def turns(job: Job):
    agent = agent_for(job)

    async def run(_: int) -> str:
        return proven(await agent.apursue(job.prompt, max_tokens=MAX_TOKENS)).output

    with agent.store:
        yield run


@asynccontextmanager
async def turns_sync(job: Job):
    agent = agent_for(job)

    async def run(_: int) -> str:
        return proven(await asyncio.to_thread(agent.pursue, job.prompt, max_tokens=MAX_TOKENS)).output

    with agent.store:
        yield run


@asynccontextmanager
async def fan_out(job: Job):
    agent = agent_for(job, spawner=Spawner(concurrency=None))

    async def run(children: int) -> str:
        return proven(await agent.apursue(CONDITION, task=f"{_DELEGATE}{children}", max_tokens=MAX_TOKENS)).output

    with agent.store:
        yield run


@asynccontextmanager
async def fan_out_map(job: Job):
    agent = agent_for(job)

    async def run(children: int) -> str:
        return proven(await agent.amap(range(children), CONDITION + " of part {item}", max_tokens=MAX_TOKENS)).output[
            -1
        ]

    with agent.store:
        yield run
