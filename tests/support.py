"""Small scripted pieces that the agent's tests share."""

from goalagent import (
    AssistantMessage,
    EvaluationResult,
    Outcome,
    Reply,
    ScriptedModel,
    Stop,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    tool,
)


async def accept(evaluation):
    return EvaluationResult(Outcome.COMPLETE, "accepted")


async def reject(evaluation):
    return EvaluationResult(Outcome.CONTINUE, "no proof yet")


@tool(repeatable=True)
async def echo(text: str) -> str:
    """Say it back."""
    return text


def verdict(*quotes, outcome="complete", about="world", reason="shown"):
    criteria = [{"requirement": f"part {n}", "about": about, "quote": q, "met": True} for n, q in enumerate(quotes)]
    return {"criteria": criteria, "reason": reason, "outcome": outcome}


def delegate(objective, **options):
    return ToolCall("delegate_subgoal", {"objective": objective, **options})


def goal_of(request):
    """The condition that a worker's request is about."""
    opening = [m.text for m in request.messages if isinstance(m, UserMessage) and m.text.startswith("Goal")]
    return opening[-1].splitlines()[1]


def turns(request):
    return sum(isinstance(message, AssistantMessage) for message in request.messages)


def results(request):
    return [message for message in request.messages if isinstance(message, ToolResult)]


def text_of(request):
    return "\n".join(m.content if isinstance(m, ToolResult) else m.text for m in request.messages)


def costing(tokens, *calls, text=""):
    """A reply with a known usage."""
    return Reply(AssistantMessage(text, calls), Stop.TOOL_CALLS if calls else Stop.END, Usage(0, tokens))


def assert_paired(request):
    """What providers demand: each call is followed by exactly one result, and no result stands alone."""
    expected = []
    for message in request.messages:
        if isinstance(message, ToolResult):
            assert expected and expected.pop(0) == message.call_id
        else:
            assert not expected
            expected = [call.id for call in getattr(message, "calls", ())]
    assert not expected


class Team(ScriptedModel):
    """Plays a list of replies, or a function, for each condition. It keeps every request and what each was billed."""

    def __init__(self, scripts, default=("done",), **options):
        super().__init__(self._play, **options)
        self.scripts, self.default, self.billed = scripts, default, []

    def _play(self, request):
        assert_paired(request)
        self.requests.append(request)
        script = self.scripts.get(goal_of(request), self.default)
        return script(request) if callable(script) else script[min(turns(request), len(script) - 1)]

    async def generate(self, request):
        reply = await super().generate(request)
        self.billed.append(reply.usage)
        return reply

    def seen_by(self, condition):
        return [request for request in self.requests if goal_of(request) == condition]


def walk(run):
    yield run
    for child in run.children:
        yield from walk(child)


def assert_at_rest(run):
    assert (run.budget.held.tokens, run.budget.held.cost) == (0, 0)
    assert run.budget.spent.tokens == run.usage.tokens
    if run.status.terminal:
        assert run.budget.reserved.tokens == 0
        assert all(goal.status.terminal for goal in walk(run))
