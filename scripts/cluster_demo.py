"""The agent of `make cluster`, and a fan-out for it. Its model is a script, so it needs no key."""

import logging
import math
import os
import re
import sys
import time
from collections import Counter

from goalagent import Agent, EvaluationResult, Outcome, ScriptedModel, ToolCall, ToolResult, tool


@tool(repeatable=True)
def smallest_factor(number: int) -> str:
    """Find the smallest prime factor of a number."""
    time.sleep(0.5)  # As long as a quick call to a service.
    factor = next((each for each in range(2, math.isqrt(number) + 1) if number % each == 0), number)
    return f"{number} = {factor} x {number // factor}, found by worker {os.getpid()}"


def reply(request):
    last = request.messages[-1]
    if isinstance(last, ToolResult):
        return last.content
    return ToolCall("smallest_factor", {"number": int(re.search(r"factor of (\d+)", last.text)[1])})


def multiplies_out(evaluation):
    number, factor, rest = map(int, re.findall(r"\d+", evaluation.evidence["observations"][-1]["result"])[:3])
    return EvaluationResult(Outcome.COMPLETE if factor * rest == number else Outcome.CONTINUE, f"{factor} x {rest}")


agent = Agent(ScriptedModel(reply), tools=[smallest_factor], evaluator=multiplies_out, name="demo")

if __name__ == "__main__":
    logging.getLogger("goalagent").setLevel(logging.ERROR)  # The workers are still starting, which needs no warning.
    submitted = agent.submit("a factor of {item} is found", items=range(1_000_001, 1_000_049, 2))
    run = agent.wait_for(submitted.id, timeout=120)
    print(f"\n{run.id} is {run.status}: {run.reason}")
    for worker, count in Counter(answer.split()[-1] for answer in run.output if answer).items():
        print(f"  worker {worker} did {count} of the {run.items} items")
    sys.exit(run.status != "completed")
