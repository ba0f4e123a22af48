"""A run whose provider will not take its reasoning back."""

import pytest

from goalagent import Agent, Retry, tool
from tests.models.provider import Answer, message, response, says

REJECTIONS = {
    "anthropic-messages": {"message": "messages.1.content.0: Invalid `signature` in `thinking` block."},
    "openai-responses": {"message": "It could not be verified.", "code": "invalid_encrypted_content"},
}


@tool
def look(n: int) -> int:
    return n


def thinks(api, n):
    if api == "anthropic-messages":
        thought = {"type": "thinking", "thinking": "", "signature": f"signed-{n}"}
        return message(thought, {"type": "tool_use", "id": f"c{n}", "name": "look", "input": {"n": n}}, stop="tool_use")
    thought = {"type": "reasoning", "id": f"rs_{n}", "summary": [], "encrypted_content": f"signed-{n}"}
    call = {"type": "function_call", "id": f"fc_{n}", "call_id": f"c{n}", "name": "look", "arguments": f'{{"n":{n}}}'}
    return response(thought, call)


def pursue(provider, api):
    model, retry = provider.model(api), Retry(first_seconds=0.001)
    agent = Agent(model, tools=[look], evaluator="none", store=":memory:", retry=retry)
    return agent.pursue("it is seen", checks=[lambda: len(provider.bodies) > 1])


@pytest.mark.parametrize("api", REJECTIONS)
def test_it_goes_on_without_that_reasoning_and_keeps_what_comes_after(provider, api):
    provider.answer(thinks(api, 1), Answer({"error": REJECTIONS[api]}, 400), thinks(api, 2), says(api, "seen"))
    run = pursue(provider, api)
    assert (run.status, run.usage.tokens) == ("completed", 3 * 15)
    assert [[n for n in (1, 2) if b"signed-%d" % n in body] for body in provider.bodies] == [[], [1], [], [2]]
    assert b"fc_1" not in provider.bodies[-1]
    assert provider.bodies[-1].count(b'"c1"') == 2


@pytest.mark.parametrize("api", REJECTIONS)
def test_a_rejection_that_outlasts_the_reasoning_stops_it(provider, api):
    provider.answer(thinks(api, 1), Answer({"error": REJECTIONS[api]}, 400))
    run = pursue(provider, api)
    assert (run.status, len(provider.bodies)) == ("interrupted", 3)
    assert "HTTP 400" in run.reason
