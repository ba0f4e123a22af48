"""The notebooks, in a real kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import run_kernel
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"
SHOWS = {
    "1-first-goal": ["only the agent's word", "from find_order(order_id=1042), call 3", "'completed'"],
    "2-fan-out": [
        *(f"{code}: " for code in ("invalid_subgoal", "budget_exhausted", "at_capacity", "depth_exceeded")),
        "limited: Each shop's total",
        "completed: Each shop's total",
    ],
    "3-compare-judges": ["no-tool-error", "weakened-tests"],
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_with_no_key(path):
    assert not re.search(r"/(home|root|tmp|work|Users)/\w+[/.]", path.read_text())
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, resources={"metadata": {"path": FOLDER}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    texts = [each.get("text", "") for each in outputs] + [v for each in outputs for v in each.get("data", {}).values()]
    assert [phrase for phrase in SHOWS[path.stem] if not any(phrase in text for text in texts)] == []
    assert sum("image/png" in each.get("data", ()) for each in outputs) == 1
    assert [each.text for each in outputs if each.get("name") == "stderr" and "font cache" not in each.text] == []


PURSUE = """
import asyncio
from goalagent import Agent, ScriptedModel, ToolCall
from goalagent.integrations.notebook import LiveView

paid, hang = [], True

def pay() -> str:
    paid.append(1)
    return "paid"

async def reply(request):
    if len(request.messages) == 1:
        is_child = "the bill" in request.messages[0].text
        return ToolCall("pay", {}) if is_child else ToolCall("delegate_subgoal", {"objective": "settle the bill"})
    if hang:
        print("hanging", flush=True)
        await asyncio.Future()
    return "done"

agent, view = Agent(ScriptedModel(reply), tools=[pay], evaluator="none"), LiveView()
"""


@pytest.mark.parametrize("call", ["agent.pursue", "await agent.apursue"])
def test_progress_is_live_and_interrupting_a_cell_loses_nothing(call):
    with run_kernel() as client:

        def execute(code, hook=lambda _: None):
            return client.execute_interactive(code, output_hook=hook, timeout=60, stop_on_error=False)["content"]

        frames, awaited = [], {"hanging", "settle the bill"}

        def watch(message):
            if html := message["content"].get("data", {}).get("text/html"):
                frames.append((message["msg_type"], html))
            if seen := {each for each in awaited if each in (html or message["content"].get("text", ""))}:
                awaited.difference_update(seen)
                if not awaited:
                    client.parent.interrupt_kernel()

        assert execute(PURSUE)["status"] == "ok"
        cut = execute(f"{call}('all is paid', checks=lambda: True, on_event=view)", watch)
        assert cut["ename"] in ("KeyboardInterrupt", "CancelledError")
        assert [kind for kind, _ in frames].count("display_data") == 1 and ">interrupted<" in frames[-1][1]
        frames.clear()
        resumed = execute(
            "hang = False\nrun = agent.resume(view.id, on_event=view)\n"
            "assert (run.status, len(run.children), paid, run.budget.held.tokens) == ('completed', 1, [1], 0)",
            watch,
        )
        assert resumed["status"] == "ok", resumed
        assert frames[0][0] == "display_data" and frames[-1][1].count(">completed<") == 2
