import json
import os
import sys

import pytest
from mcp import Client, StdioServerParameters

pytestmark = pytest.mark.anyio


async def test_a_server_that_only_runs_checks_needs_no_model(tmp_path):
    program = os.path.join(os.path.dirname(sys.executable), "goalagent")
    arguments = ["mcp", "--judge", "none", "--check", "test -f done", "--max-depth", "0", "--hide", "secret"]
    async with Client(
        StdioServerParameters(command=program, args=arguments, env={**os.environ}, cwd=tmp_path)
    ) as client:
        for outcome in ("continue", "complete"):
            result = await client.call_tool("evaluate_goal", {"condition": "it is done"})
            assert json.loads(result.content[0].text)["outcome"] == outcome
            (tmp_path / "done").touch()
