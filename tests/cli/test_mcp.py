import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from goalagent import Goals
from tests.cli.server import HANG, MODEL, Server, call, proven

pytestmark = pytest.mark.anyio
PROGRAM = str(Path(sys.executable).with_name("goalagent"))


@pytest.fixture
def model(monkeypatch):
    with Server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield server


@asynccontextmanager
async def serving(folder, *options):
    arguments = ["mcp", "--model", MODEL, *options]
    async with Client(StdioServerParameters(command=PROGRAM, args=arguments, env={**os.environ}, cwd=folder)) as client:
        yield client


async def ask(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    return result.content[0].text, result.is_error


async def delegate(client, objective, **arguments):
    return await ask(client, "delegate_subgoal", objective=objective, **arguments)


async def verdict(client, condition, **arguments):
    text, failed = await ask(client, "evaluate_goal", condition=condition, **arguments)
    assert not failed, text
    return json.loads(text)


async def test_delegated_work_comes_back_with_its_proof_and_a_call_can_only_narrow(tmp_path, model):
    (tmp_path / "a.txt").write_text("the rate is 19 percent")
    model.script(lambda request: "It is 19." if request.turn else call("read_file", path="a.txt"))
    model.judge(proven("the rate is 19 percent"))
    async with serving(tmp_path, "--read-only", "--max-depth", "1", "--max-tokens", "100000") as client:
        assert [each.name for each in (await client.list_tools()).tools] == ["delegate_subgoal", "evaluate_goal"]
        text, failed = await delegate(client, "find the rate", tools=["read_file", "write_file", "run_command"])
        assert not failed and "the rate is 19 percent" in text and "It is 19." in text
        assert "withheld" in text and model.requests[0].tools == ["read_file"]
        # The same words again are new work, since the world may have changed.
        await delegate(client, "find the rate")
        assert len(model.requests) == 6 and "delegate_subgoal" not in model.requests[3].tools
        refusals = [
            await delegate(client, "more", max_tokens=200_000),
            await delegate(client, " "),
            await delegate(client, "more", agent="nobody"),
            await ask(client, "delegate_subgoal", goal="more"),
            await ask(client, "no_such_tool"),
        ]
        assert all(failed for _, failed in refusals)
        assert refusals[0][0].startswith("budget_exhausted: 99,280 tokens remain")
        assert all(text.startswith("invalid_subgoal") for text, _ in refusals[1:4])
    assert {each.status for each in await Goals().alist()} == {"completed"}


async def test_one_ceiling_holds_over_all_calls(tmp_path, model):
    model.usage = (1500, 500)
    model.judge(proven("Done.", about="answer"))
    async with serving(tmp_path, "--max-tokens", "30000", "--max-depth", "1", "--read-only") as client:
        results = [await delegate(client, "first")]
        results += await asyncio.gather(*(delegate(client, f"part {number}") for number in range(12)))
        results += [await delegate(client, "last"), await ask(client, "evaluate_goal", condition="all is well")]
    assert not results[0][1] and 15_000 < len(model.requests) * 2000 <= 30_000
    refusals = [text for text, failed in results if failed]
    assert results[-1][1] and results[-2][1]
    assert all(
        re.match(r"budget_exhausted: max_tokens \(30,000\) has too little left: [\d,]+ spent", each)
        for each in refusals
    )
    assert sum(each.usage.tokens for each in await Goals().alist()) == len(model.requests) * 2000


async def test_a_cancelled_call_frees_its_slot(tmp_path, model):
    model.script(HANG, "Done.")
    async with serving(tmp_path, "--concurrency", "1", "--judge", "none", "--check", "true") as client:
        first = asyncio.create_task(delegate(client, "slow"))
        await asyncio.to_thread(model.hanging.wait, 60)
        assert (await delegate(client, "second"))[0].startswith("at_capacity: 1 of 1")
        assert "still running" in (await delegate(client, "slow"))[0]
        first.cancel()
        while (result := await delegate(client, "second"))[0].startswith("at_capacity"):
            await asyncio.sleep(0.05)
        assert not result[1] and "unverified" in result[0]


async def test_time_runs_out_for_good(tmp_path, model):
    model.script(HANG)
    async with serving(tmp_path, "--max-time", "1") as client:
        for objective in ("slow", "next"):
            text, failed = await delegate(client, objective)
            assert failed and text == "budget_exhausted: the server's max_time (1 seconds) is used up"


async def test_a_verdict_rests_on_what_the_server_sees_and_the_callers_text_is_a_claim(tmp_path, model):
    (tmp_path / "report.txt").write_text("12 passed in 0.3s")
    (tmp_path / ".env").write_text("SECRET=1")
    (tmp_path / "spec").write_text("as agreed")
    model.judge(proven("12 passed in 0.3s"))
    async with serving(tmp_path, "--check", "test -f done", "--protect", "spec", "--max-depth", "0") as client:
        assert [each.name for each in (await client.list_tools()).tools] == ["evaluate_goal"]
        assert "test -f done failed" in (await verdict(client, "tests pass"))["reason"] and not model.requests
        (tmp_path / "done").touch()
        claimed = await verdict(client, "tests pass", answer="12 passed in 0.3s")
        assert claimed["outcome"] == "continue" and "only the agent's word" in claimed["reason"]
        assert "added done" in model.requests[-1].text
        assert (await verdict(client, "tests pass", files=["report.txt"]))["outcome"] == "complete"
        for arguments in ({"files": [".env"]}, {"files": ["../x"]}, {"evidence": {"checks": []}}, {"condition": ""}):
            assert (await ask(client, "evaluate_goal", **{"condition": "ok"} | arguments))[1]
        model.judge("nonsense")
        assert (await ask(client, "evaluate_goal", condition="ok"))[0].startswith("no_verdict")
        (tmp_path / "spec").write_text("the user's edit")
        assert "protected files were changed: spec" in (await verdict(client, "tests pass"))["reason"]
    assert (tmp_path / "spec").read_text() == "the user's edit"


def test_a_signal_stops_it_while_its_input_is_open(tmp_path, model):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([PROGRAM, "mcp", "--model", MODEL], cwd=tmp_path, bufsize=0, **pipes) as process:
        process.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        assert json.loads(process.stdout.readline())["id"] == 1
        process.terminate()
        assert process.wait(30) == 143


async def test_named_agents_outside_workers_and_other_servers_tools_are_handed_on(tmp_path, model):
    shop = {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "integrations" / "mcp_shop.py")]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"shop": shop}}))
    (tmp_path / "agents.toml").write_text('[agents.clerk]\ndescription = "Looks orders up"\ntools = ["find_order"]\n')
    model.script(call("find_order", order_id=7), "It has shipped.", "Done.")
    model.judge(proven("shipped on Monday"), proven("added greeting.txt"))
    async with serving(tmp_path, "--mcp", "mcp.json", "--agents", "agents.toml") as client:
        assert "clerk: Looks orders up" in (await client.list_tools()).tools[0].description
        assert "shipped on Monday" in (await delegate(client, "find order 7", agent="clerk"))[0]
        assert model.requests[0].tools == ["find_order"]
    async with serving(tmp_path, "--worker", "echo hello > greeting.txt") as client:
        text, failed = await delegate(client, "write a greeting")
        assert not failed and "added greeting.txt" in text
