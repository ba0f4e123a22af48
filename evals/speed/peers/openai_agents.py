"""The OpenAI Agents SDK with a `SQLiteSession`, and with tracing off."""

import asyncio
import json
import uuid
from contextlib import ExitStack, asynccontextmanager, closing

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIResponsesModel,
    Runner,
    SQLiteSession,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from evals.speed.workload import ANSWER, KEY, MODELS, Job

_CHILDREN_AT_ONCE = 16  # Each session holds connections of its own, so all at once is slower and far larger.


class Scripted(Model):
    def __init__(self, job: Job, *, judges: bool = False) -> None:
        self.job, self.judges = job, judges

    async def get_response(self, system_instructions, input, *_, **__) -> ModelResponse:
        last = input[-1].get("output") or input[-1]["content"]
        if not self.judges and (number := self.job.next_record(last, len(input))):
            arguments = json.dumps({"number": number})
            item = ResponseFunctionToolCall(
                type="function_call", name="fetch", call_id=f"call_{number}", arguments=arguments
            )
        else:
            text = json.dumps(self.job.judge(last)) if self.judges else ANSWER
            content = [ResponseOutputText(type="output_text", text=text, annotations=[])]
            item = ResponseOutputMessage(
                id=uuid.uuid4().hex, type="message", role="assistant", status="completed", content=content
            )
        return ModelResponse([item], Usage(requests=1), None)

    def stream_response(self, *_, **__):
        raise NotImplementedError


def _worker(job: Job) -> Agent:
    set_tracing_disabled(True)
    if job.api:
        model = OpenAIResponsesModel(MODELS[job.api], AsyncOpenAI(base_url=job.url, api_key=KEY))
    else:
        model = Scripted(job)
    return Agent("worker", model=model, tools=[function_tool(job.tool())])


def _session(job: Job) -> closing[SQLiteSession]:
    return closing(SQLiteSession(uuid.uuid4().hex, job.store))


@asynccontextmanager
async def turns(job: Job):
    worker = _worker(job)

    async def run(_: int) -> str:
        session = sessions.enter_context(_session(job))
        return (await Runner.run(worker, job.prompt, session=session, max_turns=job.turns + 1)).final_output

    with ExitStack() as sessions:
        yield run


@asynccontextmanager
async def fan_out(job: Job):
    """`asyncio.gather` over runs. The verdict joins its child's session; the parent itself is not durable."""
    worker, judge = _worker(job), Agent("judge", model=Scripted(job, judges=True))
    slots = asyncio.Semaphore(_CHILDREN_AT_ONCE)

    async def child() -> str | None:
        async with slots:
            with _session(job) as session:
                result = await Runner.run(worker, job.prompt, session=session)
                verdict = (await Runner.run(judge, json.dumps(result.to_input_list()))).final_output
                await session.add_items([{"role": "user", "content": verdict}])
        return result.final_output if json.loads(verdict)["outcome"] == "complete" else None

    async def run(children: int) -> str:
        return (await asyncio.gather(*(child() for _ in range(children))))[-1]

    with _session(job):  # Closing a file's last connection would checkpoint it each time.
        yield run
