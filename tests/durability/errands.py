"""An agent whose goals spell out their own turns, and which writes all that it does to a file that outlives it."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from goalagent import (
    Agent,
    AssistantMessage,
    EvaluationResult,
    ModelError,
    Outcome,
    ScriptedModel,
    Tool,
    ToolCall,
)

REPO = Path(__file__).parents[2]


def errand(name, *turns):
    """A condition. Each turn is a call or a list of them, and after the last the agent answers `NAME done`."""
    return "errand " + json.dumps([name, *(turn if isinstance(turn, list) else [turn] for turn in turns)])


def call(tool, **arguments):
    return {"tool": tool, "arguments": arguments}


def note(text):
    """An effect that must not happen twice."""
    return call("note", text=text)


def gate(name, *, repeatable=False):
    """A call that lasts until `Log.open(name)`."""
    return call("watch" if repeatable else "gate", name=name)


def think(name):
    """Makes the model's call for this turn last until `Log.open(name)`."""
    return call("think", name=name)


def sub(condition, **more):
    return call("delegate_subgoal", objective=condition, **more)


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)
    return found


class Log:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        (self.folder / "log").touch()

    def add(self, line):
        with open(self.folder / "log", "a") as file:
            file.write(f"{line}\n")

    def lines(self, kind):
        """`did` for effects, `at` for gates reached, and `asked` for model calls."""
        lines = (self.folder / "log").read_text().splitlines()
        return [line.partition(" ")[2] for line in lines if line.startswith(f"{kind} ")]

    def reached(self, *gates):
        until(lambda: all(self.lines("at").count(each) >= gates.count(each) for each in gates))

    def open(self, name):
        (self.folder / f"open-{name}").touch()

    async def wait_at(self, name):
        self.add(f"at {name}")
        while not (self.folder / f"open-{name}").exists():
            await asyncio.sleep(0.01)
        return f"passed {name}"


def make_agent(store, log, *, pause_seconds=0, **options):
    async def note(text: str):
        log.add(f"did {text}")
        await asyncio.sleep(pause_seconds)
        return f"noted {text}"

    async def gate(name: str):
        return await log.wait_at(name)

    async def reply(request):
        opening = request.messages[0].text
        name, *turns = json.JSONDecoder().raw_decode(opening, opening.index("errand ") + 7)[0]
        number = sum(isinstance(each, AssistantMessage) for each in request.messages)
        log.add(f"asked {name} {number}")
        await asyncio.sleep(pause_seconds)
        calls = [ToolCall(each["tool"], each["arguments"]) for each in (turns[number] if number < len(turns) else ())]
        if calls and calls[0].name == "think":
            await log.wait_at(calls.pop(0).arguments["name"])
        if calls and calls[0].name == "refuse":
            raise ModelError("the provider refuses this")
        return calls or f"{name} done"

    async def evaluate(evaluation):
        return EvaluationResult(Outcome.COMPLETE, "it answered")

    tools = [
        Tool(note, exclusive=True),
        Tool(gate, exclusive=True),
        Tool(gate, name="watch", exclusive=True, repeatable=True),
    ]
    return Agent(ScriptedModel(reply), store=store, **{"tools": tools, "evaluator": evaluate} | options)


def family(run):
    return [run, *(each for child in run.children for each in family(child))]


def results(agent, id):
    return [each["result"] for each in agent.goals.evidence(id)["observations"]]


def assert_books_closed(agent, id):
    """No hold, reservation or lease is left, and the pool has spent what its goals have."""
    run = agent.goals.get(id)
    assert (run.budget.held.tokens, run.budget.reserved.tokens) == (0, 0)
    assert run.budget.spent.tokens == run.usage.tokens <= run.budget.max_tokens
    assert all(each.status.terminal for each in family(run))


class Processes:
    """Starts Python programs, and ends those that are left."""

    def __init__(self):
        self._started = []

    def start(self, *arguments, env=(), **options):
        environment = os.environ | {"PYTHONPATH": str(REPO)} | dict(env)
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        self._started.append(subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **options))
        return self._started[-1]

    def goalagent(self, *arguments, **options):
        return self.start("-c", "from goalagent.cli import main; main()", *arguments, **options)

    def close(self):
        for process in self._started:
            with process:
                process.kill()


def assert_two_are_admitted(agent, log, id="race"):
    """Of eight goals that all want to call the model, within a budget that has room for two calls."""
    log.reached("g", "g")
    until(lambda: [each.status for each in agent.goals.get(id).children] == ["running"] * 8)
    time.sleep(0.3)  # Long enough for each of the others to have tried.
    pool = agent.goals.get(id).budget
    assert len(log.lines("asked")) == 2
    assert 2 * 16_384 < pool.held.tokens <= pool.max_tokens - pool.spent.tokens - pool.reserved.tokens
