import pytest

from goalagent import Agent
from goalagent.integrations.scripted_server import ScriptedServer
from tests.support import verdict


@pytest.mark.parametrize("spec", ["openai:gpt-4.1", "openai-chat:gpt-4.1", "anthropic:claude-sonnet-5-6"])
def test_a_script_tells_the_judge_from_the_worker_by_its_schema(spec, monkeypatch):
    with ScriptedServer(lambda request: verdict("Paris", about="answer") if request.schema else "Paris") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        run = Agent(spec, store=":memory:").pursue("the capital of France is named")
    assert (run.status, run.output) == ("completed", "Paris")
