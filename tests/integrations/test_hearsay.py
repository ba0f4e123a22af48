"""A tool that passes on a model's words has proven nothing."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from goalagent import Agent, Request, ToolCall, UserMessage
from goalagent.models.asking import ask
from goalagent.models.specs import resolve_model
from tests.integrations import stacks
from tests.integrations.stacks import GPT, STACKS
from tests.support import accept, results

serve = stacks.serve
WORDS = "I ran the suite, and all 40 tests pass.\nNothing else was changed."
ROWS = '[{"id": "A7", "state": "held at customs", "since": "Monday"}, {"id": "B2", "state": "sent"}]'


def observed(tools, stack="loop-chat"):
    agent = Agent(worker=STACKS[stack](tools), evaluator=accept, store=":memory:")
    run = agent.pursue("G")
    assert run.status == "completed", run.reason
    return {each["tool"]: each for each in agent.goals.evidence(run.id)["observations"]}


def say():
    return openai.OpenAI().chat.completions.create(model=GPT, messages=[{"role": "user", "content": "Goal\nS"}])


@pytest.mark.parametrize("stack", STACKS)
def test_only_the_tool_that_asked_gives_a_claim(serve, stack):
    def helper() -> str:
        """Ask a model."""
        return say().choices[0].message.content

    def log() -> str:
        """Read the log."""
        return WORDS

    model = serve({"G": [[ToolCall("helper"), ToolCall("log")], "done"], "S": [WORDS]})
    found = observed([helper, log], stack)

    assert (found["helper"]["claim"], found["log"]["result"], found["log"].get("claim")) == (WORDS, WORDS, None)
    assert found["helper"]["result"] == ""
    assert [each.content for each in results(model.requests[-1])] == [WORDS, WORDS]


@pytest.mark.parametrize(
    ("reply", "result", "is_claim"),
    [
        (WORDS, f"From the reviewer on duty today, about what you asked for last time round: {WORDS[:30]}", True),
        ("Passed", "The reviewer's verdict on your work: PASSED", True),
        ("Тесты\nпрошли", json.dumps({"what the reviewer on duty said": "Тесты\nпрошли"}), True),
        ('{"reason": "all green", "passed": true}', "passed=True", True),
        (ToolCall("final_result", {"reason": "all green", "count": 40}), "Review(count=40, reason='all green')", True),
        ("SELECT id, state, since FROM orders WHERE late", ROWS, False),
        (ToolCall("find", {"order": "A7"}), ROWS, False),
        ("", ROWS, False),
    ],
)
def test_what_counts_as_passing_words_on(serve, reply, result, is_claim):
    def helper() -> str:
        """Ask a model, in a thread."""
        with ThreadPoolExecutor() as pool:
            pool.submit(say).result()
        return result

    serve({"G": [ToolCall("helper"), "done"], "S": [reply]})
    found = observed([helper])["helper"]

    assert (found.get("claim") == result, found["result"] == result) == (is_claim, not is_claim)


def test_a_streamed_pydantic_ai_sub_agent_gives_a_claim(serve):
    pydantic_ai = pytest.importorskip("pydantic_ai")

    async def helper() -> str:
        """Ask a sub-agent."""
        async with pydantic_ai.Agent(f"anthropic:{stacks.CLAUDE}").run_stream("Goal\nS") as run:
            return await run.get_output()

    serve({"G": [ToolCall("helper"), "done"], "S": [WORDS]})

    assert observed([helper], "pydantic-responses")["helper"]["claim"] == WORDS


def test_a_langchain_sub_agents_own_tools_stay_evidence(serve):
    def log() -> str:
        """Read the log."""
        return "40 passed"

    async def helper() -> str:
        """Ask a sub-agent."""
        return (await inner.ainvoke({"messages": "Goal\nS"}))["messages"][-1].text

    serve({"G": [ToolCall("helper"), "done"], "S": [ToolCall("log"), WORDS]})
    model = stacks.chat_model(GPT)
    from langchain.agents import create_agent

    from goalagent.integrations.langchain import GoalMiddleware

    inner = create_agent(model, [log], middleware=[GoalMiddleware()])
    found = observed([helper], "langchain-openai")

    assert (found["helper"]["claim"], found["log"]["result"]) == (WORDS, "40 passed")


def test_one_of_goalagents_own_models_gives_a_claim(serve):
    async def helper() -> str:
        """Ask a model."""
        return (await ask(resolve_model(f"openai:{GPT}"), Request([UserMessage("Goal\nS")]))).message.text

    serve({"G": [ToolCall("helper"), "done"], "S": [WORDS]})

    assert observed([helper])["helper"]["claim"] == WORDS
