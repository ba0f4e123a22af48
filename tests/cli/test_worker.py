import json
import subprocess

import pytest
from click.testing import CliRunner

from goalagent.cli import main
from tests.durability.fixtures import cluster_url, processes  # noqa: F401
from tests.models import provider as wire

API = "openai-chat"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "workers need a PostgreSQL store"),
        (["shop"], "name the agent as MODULE:AGENT"),
        (["no_such_shop:agent"], "No module named 'no_such_shop'"),
        (["json:agent"], "has no attribute 'agent'"),
        (["json:loads"], "json:loads is a function, not an Agent"),
        (["--jobs", "0"], "--jobs"),
    ],
)
def test_a_wrong_call_gets_one_line(arguments, cause, monkeypatch):
    monkeypatch.syspath_prepend(".")
    result = CliRunner().invoke(main, ["worker", *arguments])
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_the_built_in_agent_works_on_a_detached_goal(cluster_url, processes, tmp_path):  # noqa: F811
    provider = wire.Provider()
    write = json.dumps({"path": "hello.txt", "content": "hello"})
    provider.answer(wire.calls(API, ("c1", "write_file", write)), wire.says(API, "Written."))
    (folder := tmp_path / "work").mkdir()
    url = cluster_url if ":" in cluster_url.split("@")[0][12:] else cluster_url.replace("@", ":zq7@")
    environment = {"OPENAI_BASE_URL": provider.url, "GOALAGENT_STORE": url}
    shown = []

    def goalagent(*arguments):
        process = processes.goalagent(*arguments, env=environment, cwd=folder, stderr=subprocess.PIPE)
        shown.extend(process.communicate())
        return process.returncode, json.loads(shown[-2])

    try:
        worker = processes.goalagent("worker", env=environment, cwd=tmp_path)
        options = "--model", f"{API}:m", "--judge", "none", "--check", "test -f hello.txt", "--id", "hello", "--json"
        assert goalagent("run", "hello.txt exists", "--detach", *options)[0] == 0
        status, run = goalagent("show", "hello", "--follow", "--json")
        assert (status, run["status"], run["output"]) == (0, "completed", "Written.")
        worker.terminate()
        log = worker.communicate()[0]
    finally:
        provider.stop()
    assert (worker.returncode, (folder / "hello.txt").read_text()) == (0, "hello")
    assert "serving the agent built-in" in log and "hello is completed" in log
    assert "zq7" not in "".join([log, *shown])
