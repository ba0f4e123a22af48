"""Scripted runs in a workspace."""

import os

from goalagent import Agent, ScriptedModel, ToolCall, Workspace
from tests.support import accept
from tests.workspace.trees import contents, make

ASK = ToolCall("ask_user", {"question": "?"})


def write(path, content):
    return ToolCall("write_file", {"path": path, "content": content})


def shell(command):
    return ToolCall("run_command", {"command": command})


def agent_in(root, *steps, evaluator=accept, tools=(), **options):
    """A dict among the steps is what the user saves while the model thinks."""
    pending = list(steps)

    def reply(request):
        while pending and isinstance(pending[0], dict):
            make(root, pending.pop(0))
        return pending.pop(0) if pending else "done"

    workspace = Workspace(root, unconfined=True, **options)
    return Agent(ScriptedModel(reply), workspace=workspace, evaluator=evaluator, tools=tools)


def judged(agent, run):
    return {each["path"]: each["diff"] for each in agent.goals.evidence(run.id).get("changes", ())}


def texts(root):
    return {path: os.fsdecode(content) for path, (_, content) in contents(root).items()}
