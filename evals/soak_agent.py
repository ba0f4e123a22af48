"""The agent of the soak. Its model is a script, and every call and effect goes to a file that no crash can undo."""

import asyncio
import os
import re

from goalagent import Agent, AssistantMessage, EvaluationResult, Outcome, ScriptedModel, Spawner, ToolCall, tool

FOLDER = os.environ["SOAK_FOLDER"]
LATENCY_SECONDS = float(os.environ.get("SOAK_LATENCY", 0))


def record(file: str, line: str) -> None:
    with open(os.path.join(FOLDER, file), "a") as log:
        log.write(f"{line}\n")


@tool
async def pay(invoice: str) -> str:
    """Pay an invoice, which must not happen twice."""
    record("effects", invoice)
    await asyncio.sleep(LATENCY_SECONDS / 2)
    return f"paid {invoice}"


class Model(ScriptedModel):
    """`plain` goals pay once, `tree` goals also delegate two plain ones, and `endless` ones pay until stopped."""

    def __init__(self) -> None:
        super().__init__(self.reply)

    @staticmethod
    def goal_of(request) -> tuple[str, str]:
        return re.search(r"(plain|tree|endless) goal ([\w.]+) ", request.messages[0].text).groups()

    def reply(self, request):
        kind, name = self.goal_of(request)
        turn = sum(isinstance(each, AssistantMessage) for each in request.messages)
        if turn == 0 or kind == "endless":
            return ToolCall("pay", {"invoice": f"{name}/{turn}"})
        if turn == 1 and kind == "tree":
            return [ToolCall("delegate_subgoal", {"objective": f"plain goal {name}.{n} is paid"}) for n in range(2)]
        return "done"

    async def generate(self, request):
        reply = await super().generate(request)
        record("bills", f"{self.goal_of(request)[1].partition('.')[0]} {reply.usage.tokens}")
        await asyncio.sleep(LATENCY_SECONDS)
        return reply


async def judge(evaluation) -> EvaluationResult:
    return EvaluationResult(Outcome.COMPLETE, "it answered")


agent = Agent(Model(), tools=[pay], evaluator=judge, spawner=Spawner(reservation=2000), name="soak")
