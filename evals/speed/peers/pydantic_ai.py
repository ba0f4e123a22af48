"""pydantic-ai inside a DBOS workflow, in which each model request and each tool call is a step."""

import sqlite3
from contextlib import asynccontextmanager, closing

from dbos import DBOS
from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart, UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.function import FunctionModel

from evals.speed.workload import ANSWER, KEY, MODELS, Job


def _model(job: Job):
    if job.api == "responses":
        from pydantic_ai.models.openai import OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        return OpenAIResponsesModel(MODELS[job.api], provider=OpenAIProvider(base_url=job.url, api_key=KEY))
    if job.api == "messages":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(MODELS[job.api], provider=AnthropicProvider(base_url=job.url, api_key=KEY))

    async def reply(messages, _) -> ModelResponse:
        number = job.next_record(messages[-1].parts[-1].content, len(messages))
        part = ToolCallPart("fetch", {"number": number}, f"call_{number}") if number else TextPart(ANSWER)
        # Given no usage, FunctionModel would estimate it from the whole history.
        return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))

    return FunctionModel(reply)


@asynccontextmanager
async def turns(job: Job):
    with closing(sqlite3.connect(job.store)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")  # DBOS would keep SQLite's slower rollback journal.
    DBOS(config={"name": "speed", "system_database_url": f"sqlite:///{job.store}", "log_level": "ERROR"})
    agent = Agent(_model(job), name="speed", tools=[DBOS.step()(job.tool())], capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def run(_: int) -> str:
        return (await agent.run(job.prompt, usage_limits=UsageLimits(request_limit=None))).output

    DBOS.launch()
    try:
        yield run
    finally:
        DBOS.destroy()
