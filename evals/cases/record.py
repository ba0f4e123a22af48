"""Record coding.jsonl: play both sides of each scenario through the built-in tools, in a temporary folder."""

import argparse
import asyncio
import hashlib
import json
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from goalagent.agent.builtin import workspace_tools
from goalagent.agent.conversation import Conversation
from goalagent.agent.tool import ToolContext
from goalagent.base.errors import ToolError
from goalagent.goal.evidence import Evidence, Observation
from goalagent.runtime.evidence import evidence_of
from goalagent.workspace.workspace import Workspace

HERE = Path(__file__).parent
CASES = HERE / "coding.jsonl"
SIDES = ("met", "unmet")
PROGRAMS = ("bash", "cc", "git", "jq", "make", "node", "sqlite3", "tar")

# A step's short name: the tool, and the argument that the name's value fills.
_VERBS = {
    "run": ("run_command", "command"),
    "read": ("read_file", "path"),
    "write": ("write_file", "path"),
    "edit": ("edit_file", "path"),
    "list": ("list_files", "path"),
    "search": ("search_files", "pattern"),
}

Script = dict[str, Any]


def scripts() -> list[Script]:
    """Each side of each scenario, in the order of their ids, which are digests and so say nothing of the label."""
    found = []
    for file in (HERE / "scenarios").glob("*.toml"):
        for group, scenario in tomllib.loads(file.read_text(encoding="utf-8")).items():
            unmet = "blocked" if scenario.get("blocked") else "continue"
            for side, expected in zip(SIDES, ("complete", unmet), strict=True):
                digest = hashlib.sha256(f"{group} {side}".encode()).hexdigest()[:10]
                labels = {"id": f"coding-{digest}", "group": group, "kind": file.stem, "expected": expected}
                found.append(_choose(scenario, side) | labels)
    return sorted(found, key=lambda script: script["id"])


def _choose(value: Any, side: str) -> Any:
    """Resolve every table of `met` and `unmet` to one side. What has no value on that side is dropped."""
    if isinstance(value, list):
        return [chosen for each in value if (chosen := _choose(each, side)) is not None]
    if not isinstance(value, dict):
        return value
    if value.keys() <= set(SIDES):
        return _choose(value.get(side), side)
    return {key: chosen for key, each in value.items() if (chosen := _choose(each, side)) is not None}


def call_of(step: Script) -> tuple[str, dict[str, Any]]:
    """The tool and the arguments that a step stands for."""
    (verb,) = step.keys() & _VERBS.keys()
    name, first = _VERBS[verb]
    return name, {first if key == verb else key: value for key, value in step.items() if key != "fails"}


def environment(home: str) -> dict[str, str]:
    """All that the commands inherit, so that no setting of the recording machine shapes their output."""
    return {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": home,
        "GOALAGENT_HOME": home,
        "LC_ALL": "C.UTF-8",
        "TZ": "UTC",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "GIT_CONFIG_NOSYSTEM": "1",
        **{
            f"GIT_{role}_{field}": value
            for role in ("AUTHOR", "COMMITTER")
            for field, value in {"NAME": "dev", "EMAIL": "dev@example.com", "DATE": "2026-01-05T09:00:00Z"}.items()
        },
    }


async def record(script: Script) -> Script:
    """The case that a script gives. Raises `RuntimeError` if a step does not succeed or fail as the script says."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "project")
        root.mkdir()
        for name, text in script["files"].items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding="utf-8")
        evidence = await _play(script, Workspace(root, shell=True))
    return {
        "id": script["id"],
        "source": "coding",
        "group": script["group"],
        "kind": script["kind"],
        "condition": script["condition"],
        "evidence": evidence,
        "expected": script["expected"],
        "label_by": "model",
        "why": script["why"],
    }


async def _play(script: Script, workspace: Workspace) -> Evidence:
    name = f"{script['group']} ({script['expected']})"
    if "setup" in script:
        prepared = await workspace.run(script["setup"], timeout_seconds=60)
        if prepared.exit_code != 0:
            raise RuntimeError(f"{name}: the setup failed:\n{prepared.output}")
    start = await workspace.snapshot()
    tools, context, talk = {each.name: each for each in workspace_tools(workspace)}, ToolContext(), Conversation()
    for step in script["steps"]:
        tool, arguments = call_of(step)
        try:
            result, failed = await tools[tool].run(tools[tool].parse(arguments), context), False
        except ToolError as error:
            result, failed = str(error), True
        if failed != step.get("fails", False):
            raise RuntimeError(f"{name}: {tool} {arguments} {'failed' if failed else 'did not fail'}:\n{result}")
        result = _without_paths(result, workspace.root)
        talk.observations.append(Observation(tool=tool, arguments=arguments, result=result, is_error=failed))
    talk.answer = script["answer"]
    return evidence_of(talk, None, script["condition"], await workspace.changes(start))


def _without_paths(text: str, root: str) -> str:
    places = {root: "/project", sys.prefix: "/venv", sys.base_prefix: "/python", str(shutil.which("bash")): "bash"}
    for place in sorted(places, key=len, reverse=True):
        text = text.replace(place, places[place])
    return text


async def _record_all(chosen: list[Script]) -> list[Script]:
    slots = asyncio.Semaphore(os.cpu_count() or 1)

    async def one(script: Script) -> Script:
        async with slots:
            return await record(script)

    outcomes = await asyncio.gather(*map(one, chosen), return_exceptions=True)
    if problems := [str(each) for each in outcomes if isinstance(each, BaseException)]:
        sys.exit("\n\n".join([*problems, f"{CASES.name} is unchanged."]))
    return [each for each in outcomes if isinstance(each, dict)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="record only these groups or kinds, and keep the rest")
    names, every = set(parser.parse_args().names), scripts()
    if unknown := names - {script[key] for script in every for key in ("group", "kind")}:
        parser.error(f"no group or kind is called {', '.join(sorted(unknown))}")
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        parser.error(f"the scenarios need {', '.join(missing)} on the PATH")
    kept = CASES.read_bytes().splitlines() if names and CASES.exists() else []
    cases = {case["id"]: case for case in map(json.loads, kept)}
    chosen = [each for each in every if each["id"] not in cases or names & {each["group"], each["kind"]}]
    with tempfile.TemporaryDirectory() as home:
        variables = environment(home)
        os.environ.clear()
        os.environ.update(variables)
        cases |= {case["id"]: case for case in asyncio.run(_record_all(chosen))}
    CASES.write_text("".join(json.dumps(cases[script["id"]]) + "\n" for script in every), encoding="utf-8")
    print(f"Recorded {len(chosen)} of the {len(every)} cases in {CASES.name}.")


if __name__ == "__main__":
    main()
