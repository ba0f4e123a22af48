"""What goalagent's own words add to a request."""

import json
import re
from dataclasses import asdict
from pathlib import Path

from evals.speed.workload import ANSWER, CONDITION, MARK, Job, require

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def texts(folder: Path) -> dict:
    """The text of real requests, by label, without the user's condition and tool."""
    from evals.speed import ours
    from goalagent import Agent, ScriptedModel, Spawner, Workspace

    def compact(value: object) -> str:
        return json.dumps(value, separators=(",", ":"))

    def requests(turns: int, **options) -> list:
        job, seen = Job(folder / "store.db", turns), []
        inner = ours.scripted(job)

        async def reply(request):
            seen.append((request, list(request.messages)))
            return await inner.generate(request)

        agent = Agent(ScriptedModel(reply), tools=[job.tool()], store=job.store, **options)
        ours.proven(agent.pursue(CONDITION))
        require(len(seen[-2][1]) == 1 + 2 * turns, "a turn added more than its call and its result")
        return seen

    def turn(**options) -> str:
        request, messages = requests(2, **options)[0]
        tools = "".join(compact(asdict(tool)) for tool in request.tools if tool.name != "fetch")
        return request.system + tools + messages[0].text.replace(CONDITION, "")

    def verdict(turns: int) -> str:
        request, messages = requests(turns)[-1]
        users = rf"{CONDITION}|{ANSWER}|{MARK}\d+: [0-9a-f]+"
        return request.system + compact(request.schema) + re.sub(users, "", messages[0].text)

    (project := folder / "project").mkdir()
    return {
        "texts": {
            "A turn, with `unattended=True` and `max_depth=0`": turn(unattended=True, spawner=Spawner(max_depth=0)),
            "A turn, by default: also `ask_user` and `delegate_subgoal`": turn(),
            "A turn, with a workspace and the shell": turn(workspace=Workspace(project, shell=True)),
            "A verdict on 1 tool call: prompt, schema and labels": verdict(1),
            "A verdict on 20 tool calls": verdict(20),
        }
    }


def count(folder: Path, texts: dict[str, str]) -> dict:
    """Runs in the peers' virtualenv. The tokenizer is downloaded on first use."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json")).compile()
    sizes = {
        name: {"bytes": len(text.encode()), "tokens": len(tokenizer.encode(text).ids)} for name, text in texts.items()
    }
    return {"sizes": sizes}
