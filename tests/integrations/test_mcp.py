import asyncio
import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from goalagent import Agent, InvalidValueError, MissingExtraError, ScriptedModel, ToolCall, ToolError
from goalagent.integrations.mcp import mcp_tools
from goalagent.integrations.mcp_config import read_servers

SHOP = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_shop.py"))]}


def call(tools, name, /, **arguments):
    return asyncio.run(next(each for each in tools if each.name == name)(**arguments))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    path = tmp_path_factory.mktemp("mcp") / "mcp.json"
    env = {"SHOP_TOKEN": "${MY_SHOP}", "REGION": "${UNSET_REGION:-north}", "PORT": 80}
    servers = {"shop": SHOP | {"env": env}, "off": {"command": "${UNSET}", "disabled": True}}
    path.write_text(json.dumps({"mcpServers": servers}, indent=1), encoding="utf-8-sig", newline="\r\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_SHOP", "shop-token-0123456789")
        patch.setenv("OPENAI_API_KEY", "made-up-key-0123456789")
        with mcp_tools(path) as tools:
            assert {each.source for each in tools} == {str(path)}
            yield tools


def test_results_and_failures_reach_the_model_and_the_evidence(shop):
    calls = [ToolCall("find_order", {"order_id": each}) for each in (7, 8, "seven")]
    agent = Agent(ScriptedModel([calls, "shipped"]), tools=shop, evaluator="none")
    run = agent.pursue("order 7 is found", checks=lambda: True)
    found, missing, invalid = agent.goals.evidence(run.id)["observations"]
    assert (found["result"], found["is_error"]) == ("order 7 was shipped on Monday", False)
    assert missing["is_error"] and "there is no order 8" in missing["result"]
    assert invalid["is_error"] and "Invalid arguments" in invalid["result"]


def test_a_child_can_call_only_what_it_was_granted(shop):
    delegate = ToolCall("delegate_subgoal", {"objective": "look", "tools": ["picture"]})
    model = ScriptedModel([delegate, ToolCall("find_order", {"order_id": 7}), "no luck", "done"])
    agent = Agent(model, tools=shop, evaluator="none")
    (refused,) = agent.goals.evidence(agent.pursue("ok", checks=lambda: True).children[0].id)["observations"]
    assert refused["is_error"] and "Monday" not in refused["result"]


def test_a_server_gets_only_the_variables_that_its_entry_names(shop):
    seen = [call(shop, "variable", name=name) for name in ("SHOP_TOKEN", "REGION", "PORT", "OPENAI_API_KEY")]
    assert seen == ["shop-token-0123456789", "north", "80", "unset"]


def test_a_servers_credential_is_not_recorded(shop):
    agent = Agent(ScriptedModel([ToolCall("variable", {"name": "SHOP_TOKEN"}), "ok"]), tools=shop, evaluator="none")
    assert agent.goals.evidence(agent.pursue("ok", checks=lambda: True).id)["observations"][0]["result"] == "[redacted]"


def test_awkward_names_become_distinct_legal_ones(shop, tmp_path):
    Agent(ScriptedModel([]), tools=shop, workspace=tmp_path)
    awkward = shop[-4:]
    assert [each.name for each in awkward[:2]] == ["shop_read_file", "shop_orders_list"]
    answers = [call(shop, each.name) for each in awkward]
    assert answers == [f"this is {name}" for name in ("read_file", "orders.list", "orders_list", "x" * 70)]


def test_an_image_is_named(shop):
    assert call(shop, "picture") == "[image: image/png]"


@pytest.mark.anyio
async def test_two_servers_with_the_same_tools_end_with_the_context():
    async with mcp_tools({"mcpServers": {"a": SHOP}}, {"servers": {"b": SHOP | {"trustHints": True}}}) as tools:
        named = {each.name: each for each in tools}
        assert [name for name, each in named.items() if each.repeatable] == ["b_find_order"]
        assert [name for name, each in named.items() if not each.exclusive] == ["a_find_order", "b_find_order"]
        pids = [int(await named[f"{server}_variable"](name="pid")) for server in "ab"]
        # A sync call blocks this loop, as it does in a notebook.
        agent = Agent(ScriptedModel([ToolCall("a_find_order", {"order_id": 7}), "ok"]), tools=tools, evaluator="none")
        assert agent.pursue("ok", checks=lambda: True).status == "completed"
    assert len(set(pids)) == 2 and not any(map(psutil.pid_exists, pids))
    with pytest.raises(ToolError, match="has stopped"):
        await named["a_find_order"](order_id=7)


def test_a_slow_call_and_a_crash_are_failed_results():
    with mcp_tools({"mcpServers": {"shop": SHOP}}, call_seconds=1) as tools:
        with pytest.raises(ToolError, match="did not answer in 1 seconds"):
            call(tools, "slow")
        assert "Monday" in call(tools, "find_order", order_id=7)
        for name in ("crash", "picture"):
            with pytest.raises(ToolError, match="the MCP server 'shop'"):
                call(tools, name)


@pytest.mark.parametrize(("transport", "path", "kind"), [("streamable-http", "mcp", "http"), ("sse", "sse", "sse")])
def test_a_server_at_a_url_gets_its_headers(transport, path, kind):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([SHOP["command"], *SHOP["args"], transport, str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            entry = {"type": kind, "url": f"http://127.0.0.1:{port}/{path}", "headers": {"X-Shop": "north"}}
            with mcp_tools({"mcpServers": {"shop": entry}}) as tools:
                assert call(tools, "header", name="x-shop") == "north"
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"command": "no-such-server"}, "No such file"),
        ({"command": "sh", "args": ["-c", "echo needs a licence >&2"]}, "it said:\nneeds a licence"),
        ({"command": "sh", "args": ["-c", "cat > /dev/null"]}, "did not answer in 1 seconds"),
    ],
)
def test_a_server_that_does_not_start_is_named(entry, said):
    with pytest.raises(InvalidValueError, match="'bad' did not start") as raised:
        mcp_tools({"mcpServers": {"bad": entry}}, start_seconds=1).__enter__()
    assert said in str(raised.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"mcpServers": {,}}', "is not JSON: .*line 1"),
        ("[]", "must have the form"),
        ('{"mcpServers": {}}', "no server"),
        ('{"mcpServers": {"a": {}}}', "'a' .*either"),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', r"'a' .*\$.args"),
        ('{"mcpServers": {"a": {"command": "${env:NOT_SET}"}}}', "NOT_SET.*not set"),
        ('{"mcpServers": {"a": {"command": "x", "type": "ws"}}}', '"type" is'),
    ],
)
def test_a_bad_file_says_what_is_wrong(tmp_path, text, said):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(InvalidValueError, match=said):
        read_servers(tmp_path / "mcp.json")


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(MissingExtraError, match=r"pip install '\.\[mcp\]'"):
        mcp_tools({"mcpServers": {"shop": SHOP}})
