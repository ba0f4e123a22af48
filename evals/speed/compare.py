"""Time goalagent beside the durable agent frameworks: `python -m evals.speed.compare`."""

import json
import sys
import time
import venv
from functools import partial
from importlib.metadata import version
from pathlib import Path

from evals.speed import harness, overhead
from evals.speed.compare_report import render
from evals.speed.harness import ROOT, execute, in_process
from evals.speed.server import loopback

TURNS = (20, 200, 1000)
USUAL_TURNS = 200
CHILDREN = 1000
PEERS_VENV = ROOT / ".venv-peers"
PEERS_PYTHON = PEERS_VENV / "bin" / "python"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")

_LANGGRAPH, _DEEPAGENTS, _PYDANTIC, _OPENAI = "LangGraph", "deepagents", "pydantic-ai with DBOS", "OpenAI Agents"
_OURS = {"goalagent `apursue`": "ours:turns", "goalagent `pursue`": "ours:turns_sync"}
_PEERS = {
    _LANGGRAPH: "peers.langgraph:turns",
    _DEEPAGENTS: "peers.deepagents:turns",
    _PYDANTIC: "peers.pydantic_ai:turns",
    _OPENAI: "peers.openai_agents:turns",
}
_FLOOR = {"The floor: two bare commits": "floor:turns"}
_FAN_OUTS = {
    "goalagent `delegate_subgoal`": "ours:fan_out",
    "goalagent `amap`": "ours:fan_out_map",
    _LANGGRAPH: "peers.langgraph:fan_out",
    _OPENAI: "peers.openai_agents:fan_out",
}
_APIS = {"responses": (_LANGGRAPH, _PYDANTIC, _OPENAI), "messages": (_LANGGRAPH, _PYDANTIC)}
_STARTS = {
    "`from goalagent import Agent`": (sys.executable, "-c", "from goalagent import Agent"),
    "`goalagent --help`": (Path(sys.executable).with_name("goalagent"), "--help"),
    _LANGGRAPH: (
        PEERS_PYTHON,
        "-c",
        "from langchain.agents import create_agent; import langgraph.checkpoint.sqlite.aio",
    ),
    _DEEPAGENTS: (
        PEERS_PYTHON,
        "-c",
        "from deepagents import create_deep_agent; import langgraph.checkpoint.sqlite.aio",
    ),
    _PYDANTIC: (PEERS_PYTHON, "-c", "from pydantic_ai import Agent; import pydantic_ai.durable_exec.dbos"),
    _OPENAI: (PEERS_PYTHON, "-c", "from agents import Agent, Runner, SQLiteSession"),
    "The floor: Python alone": (sys.executable, "-c", "pass"),
}


def install_peers() -> dict[str, str]:
    """Returns the version of each requirement."""
    wanted, installed = REQUIREMENTS.read_text(), PEERS_VENV / REQUIREMENTS.name
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing the peers in {PEERS_VENV.name}", file=sys.stderr)
        venv.create(PEERS_VENV, with_pip=True, symlinks=True)
        execute(PEERS_PYTHON, "-m", "pip", "install", "--requirement", REQUIREMENTS)
        installed.write_text(wanted)
    listed = json.loads(execute(PEERS_PYTHON, "-m", "pip", "list", "--format=json", "--disable-pip-version-check"))
    names = {line.partition("==")[0].partition("[")[0] for line in wanted.splitlines()}
    return {each["name"]: each["version"] for each in listed if each["name"].replace("_", "-") in names}


def _contend(contender: str, **options: object) -> partial:
    python = PEERS_PYTHON if contender.startswith("peers.") else sys.executable
    return partial(in_process, "measure:measure", python, contender=contender, **options)


def _start(command: tuple) -> dict:
    started = time.perf_counter()
    execute(*command)
    return {"seconds": time.perf_counter() - started}


def _plan(url: str) -> dict:
    plan = {}
    for turns in TURNS:
        plan |= {("turns", turns, name): _contend(it, turns=turns) for name, it in (_OURS | _PEERS | _FLOOR).items()}
    for name, it in (_OURS | _PEERS).items():
        plan["sync_tool", USUAL_TURNS, name] = _contend(it, turns=USUAL_TURNS, sync_tool=True)
    plan |= {("fan_out", CHILDREN, name): _contend(it, children=CHILDREN) for name, it in _FAN_OUTS.items()}
    for api, peers in _APIS.items():
        for name, it in (_OURS | {name: _PEERS[name] for name in peers}).items():
            plan["sdk", api, USUAL_TURNS, name] = _contend(it, turns=USUAL_TURNS, api=api, url=url)
    return plan | {("start", name): partial(_start, command) for name, command in _STARTS.items()}


def measure(parts: list[str], seconds_each: float) -> dict:
    results = {"versions": {"goalagent": version("goalagent")} | install_peers()}
    if "prompts" in parts:
        sizes = in_process("overhead:count", PEERS_PYTHON, texts=in_process("overhead:texts")["texts"])["sizes"]
        results["prompts"] = {"tokenizer": overhead.TOKENIZER, "sizes": sizes}
    with loopback() as url:
        return results | harness.repeat({key: it for key, it in _plan(url).items() if key[0] in parts}, seconds_each)


if __name__ == "__main__":
    harness.main("speed", __doc__, ["turns", "sync_tool", "fan_out", "sdk", "start", "prompts"], measure, render, 7)
