"""Large inputs on disk: a workspace, a command's output, and the evaluator's cases."""

import json
from itertools import cycle
from pathlib import Path

from evals.speed.harness import ROOT
from evals.speed.ours import MAX_TOKENS, proven
from evals.speed.server import loopback
from evals.speed.wide_cases.timing import Times, empty_folder
from evals.speed.workload import ANSWER, CONDITION, KEY, MODELS, payload, require, verdict
from goalagent import Agent, OpenAIResponsesModel, Run, ScriptedModel, ToolCall, Workspace

_FILES_A_FOLDER = 100


def _agent(folder: Path, workspace: Workspace, call: ToolCall) -> Agent:
    """One that makes this call and answers."""

    def reply(request):
        return verdict(request.messages[0].text) if request.schema else ANSWER if request.messages[1:] else call

    return Agent(ScriptedModel(reply), workspace=workspace, store=folder / "store.db")


def workspace(folder: Path, size: int) -> Times:
    times, project = Times(), empty_folder(folder)
    for number in range(size):
        if not number % _FILES_A_FOLDER:
            package = empty_folder(project, f"package_{number}")
        (package / f"module_{number}.py").write_text(f"VALUE = {number}\n" * 20)

    def pursue(name: str, tool: str, **arguments: str) -> tuple[Agent, Run]:
        agent = _agent(folder, Workspace(project, shell=True), ToolCall(tool, arguments))
        return agent, proven(times.call(name, agent.pursue, CONDITION))

    # A write is proven from the workspace's diff alone, so that evidence was really gathered.
    pursue("The first run that writes, with its snapshot", "write_file", path="first.txt", content=payload(1))
    agent, run = pursue("A later run that writes", "write_file", path="second.txt", content=payload(2))
    pursue("A run that searches", "search_files", pattern="fetched record 2")
    pursue("A run with a command", "run_command", command="cat second.txt")
    require("second.txt" in times.call("`diff`", agent.goals.diff, run.id), "the diff is empty")
    times.command("show --diff", "show", run.id, "--diff", "--store", agent.store.name)
    require(times.call("`restore`", agent.goals.restore, run.id).paths, "nothing was restored")
    times.command("restore --undo", "restore", run.id, "--undo", "--store", agent.store.name)
    require((project / "second.txt").exists(), "the restore was not undone")
    times.call("`delete`, with its snapshots", agent.goals.delete, run.id)
    return times


def output(folder: Path, size: int) -> Times:
    times, place = Times(), Workspace(empty_folder(folder), shell=True)
    command = f"yes 'a line of a long log' | head -c {size * 1_000_000} && echo && echo {payload(1)}"
    for name, call, checks in (
        ("`run_command`", command, []),
        ("A check, which runs twice", f"echo {payload(1)}", [command]),
    ):
        agent = _agent(folder, place, ToolCall("run_command", {"command": call}))
        proven(times.call(name, agent.pursue, CONDITION, checks=checks))
    return times


def cases(folder: Path, size: int) -> Times:
    from goalagent.benchmark import compare, export_requests, run_benchmark

    times, path, saved = Times(), folder / "cases.jsonl", folder / "results.json"
    recorded = [json.loads(line) for line in (ROOT / "evals" / "cases" / "coding.jsonl").read_bytes().splitlines()]
    with path.open("w") as file:
        for number, case in zip(range(size), cycle(recorded), strict=False):
            # A condition of its own, or the cache would answer for the copies.
            print(
                json.dumps(case | {"id": f"case-{number}", "condition": f"{case['condition']} ({number})"}), file=file
            )
    with loopback() as url:
        judge = OpenAIResponsesModel(MODELS["responses"], base_url=url, api_key=KEY)
        run_benchmark(path, judge, limit=1, cache=False)  # Finishes the imports.
        results = times.call("`run_benchmark` over loopback", run_benchmark, path, judge, max_tokens=MAX_TOKENS)
        again = times.call("`run_benchmark`, from its cache", run_benchmark, path, judge, max_tokens=MAX_TOKENS)
    require(len(results) == again.cached == size and not results.cached, "cases were left out")
    times.call("`compare`", compare, [results, again])
    times.call("`save_report`", results.save_report, folder / "report.html")
    exported = times.call("`export_requests`", lambda: [*export_requests(path, f"openai:{MODELS['responses']}")])
    require(len(exported) == size, "requests are missing")
    times.command("eval run", "eval", "run", path, "--judge", "says-so", "--out", saved)
    times.command("eval compare", "eval", "compare", saved, saved)
    return times
