"""The `delegate_subgoal` tool: a model's call becomes a child, and the child's ending becomes the call's result."""

from collections.abc import Callable, Container, Mapping
from functools import lru_cache, partial
from itertools import islice
from typing import Annotated, Any

from goalagent.agent import journal
from goalagent.agent.entries import Decided, Returned
from goalagent.agent.tool import Tool
from goalagent.base.errors import SpawnRefusedError
from goalagent.base.prompts import prompt
from goalagent.base.text import clip, one_line
from goalagent.base.values import encode
from goalagent.continuation import tables
from goalagent.continuation.records import TERMINAL, Execution, Status
from goalagent.continuation.stages import Stage
from goalagent.goal.evidence import as_text
from goalagent.goal.exhibits import FACT_SOURCE
from goalagent.orchestration.spawner import DELEGATE, Spawner
from goalagent.orchestration.spawns import Spawn, SubGoal
from goalagent.store.transaction import Tx

_CALLS_PER_COMMIT = 50
_ANSWER_CHARS = 20_000
_QUOTE_CHARS = 1000
_LAST_RESULTS = 3


@lru_cache(maxsize=64)
def delegate_tool(tools: tuple[str, ...] = (), agents: tuple[tuple[str, str], ...] = ()) -> Tool:
    """The tool as a model sees it.

    `tools` is what it may hand on but not call; `agents` is names and descriptions.
    """
    from pydantic import Field

    def delegate_subgoal(
        objective: Annotated[str, Field(description="What to do, with all that the sub-agent must know")],
        condition: Annotated[
            str | None, Field(description="What must be true at the end; default: the objective")
        ] = None,
        tools: Annotated[list[str] | None, Field(description="Tool names to hand on; default: all")] = None,
        agent: str | None = None,
        max_tokens: Annotated[int | None, Field(description="A cap on its spend; usually left out")] = None,
    ) -> None:
        """`Delegation` answers this call."""

    description = prompt("delegate")
    if tools:
        description += "\n" + prompt("delegate_tools", tools=", ".join(tools))
    if agents:
        description += "\n" + prompt(
            "delegate_agents", agents="\n".join(f"- {name}: {about}" for name, about in agents)
        )
    return Tool(delegate_subgoal, description=description)


def subgoal_of(arguments: Mapping[str, Any]) -> SubGoal:
    """Models often send a blank or a zero for an argument that they mean to leave out."""
    tools = arguments.get("tools")
    return SubGoal(
        arguments["objective"],
        (arguments.get("condition") or "").strip() or None,
        None if tools is None else frozenset(tools),
        arguments.get("agent") or None,
        arguments.get("max_tokens") or None,
    )


class Delegation:
    """`tools_of` gives the tools for which an agent, or with `None` the main one, has code."""

    def __init__(self, spawner: Spawner, tools_of: Callable[[str | None], Container[str]]) -> None:
        self._spawner, self._tools_of = spawner, tools_of

    async def pursue(self, stage: Stage, calls: Mapping[int, tuple[str, Mapping[str, Any]]]) -> list[Returned]:
        """Find or create the child of each call, given by its key and arguments. Returns the results that there are."""
        results, waiting = [], iter(calls.items())
        while some := list(islice(waiting, _CALLS_PER_COMMIT)):
            results += await stage.write(partial(self._pursue, stage, some))
        return results

    def _pursue(self, stage: Stage, calls: list[tuple[int, tuple[str, Mapping[str, Any]]]], tx: Tx) -> list[Returned]:
        moves = stage.moves(tx)
        parent, results = moves.load(stage.execution.id), []
        for index, (key, arguments) in calls:
            try:
                spawn = self._spawner.admit(moves, parent, subgoal_of(arguments), key)
            except SpawnRefusedError as refusal:
                results.append(Returned(index, str(refusal), True))
                continue
            if tables.status_of(tx, spawn.id) in TERMINAL:
                results.append(self._report(tx, index, spawn))
        return results

    def _report(self, tx: Tx, index: int, spawn: Spawn) -> Returned:
        child = tables.load(tx, spawn.id)
        proof = ""
        if done := child.status is Status.COMPLETED:
            standing, proof = _proof(child, next(reversed(journal.verdicts(tx, child.id)), None))
            lines = [standing, f"Its answer:\n{clip(as_text(child.output), _ANSWER_CHARS)}"]
        else:
            lines = [f"The sub-goal was not achieved; it is {child.status}.", _findings(tx, child)]
        claim = "\n".join(lines)
        usage = tables.subtree_usage(tx, child)
        lines.append(f"It spent {usage.tokens:,} tokens" + (f" (${usage.cost:.4f})." if usage.cost else "."))
        usable = self._tools_of(spawn.agent)
        lacking = {name for name in spawn.goal.actions or () if name not in usable and name != DELEGATE}
        if withheld := sorted(lacking.union(spawn.withheld)):
            lines.append(f"Tools withheld, since they are not yours to hand to it: {', '.join(withheld)}.")
        return Returned(index, "\n".join(lines), not done, proof=proof, claim=claim)


def _proof(child: Execution, verdict: Decided | None) -> tuple[str, str]:
    """How a completed child stands, in words, and what of that the parent's judge may quote.

    Only what was observed may be quoted. A source repeats its call's arguments, which a model wrote.
    """
    if verdict is None or not verdict.verified:
        return "The sub-goal completed, but is unverified: no judge or check has looked at it.", ""
    if not verdict.criteria:
        return f"The sub-goal completed. Its evaluator found: {child.reason}", child.reason
    quotes = [
        (each.source, clip(each.quote, _QUOTE_CHARS))
        for each in verdict.criteria
        if each.about == "world" and each.source not in (None, FACT_SOURCE)
    ]
    if not quotes:
        return "The sub-goal completed, proven from its answer alone.", ""
    cited = (f"- from {source}: {quote}" for source, quote in quotes)
    return "\n".join(["The sub-goal completed, proven by:", *cited]), "\n".join(quote for _, quote in quotes)


def _findings(tx: Tx, child: Execution) -> str:
    talk = journal.replay(tx, child.id)
    lines = [f"Why: {child.reason}"]
    if talk.last_words:
        lines.append(f"Its last words, unproven: {clip(talk.last_words, _ANSWER_CHARS // 4)}")
    lines += [
        f"It called {each['tool']}({one_line(encode(each['arguments']))}): {clip(each['result'], _QUOTE_CHARS)}"
        for each in talk.observations[-_LAST_RESULTS:]
    ]
    return "\n".join(lines)
