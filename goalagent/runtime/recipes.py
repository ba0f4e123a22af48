"""From an agent that holds no code of its user's to what is stored of it, and back."""

from collections.abc import Iterable, Mapping
from typing import Any

from goalagent.agent.session import OutsideWorker
from goalagent.agent.tool import Tool
from goalagent.base.errors import InvalidValueError
from goalagent.models.model import Price
from goalagent.runtime.crew import Crew, NamedAgent
from goalagent.runtime.settings import Recipe, Settings


def recipe_of(
    crew: Crew,
    named: Mapping[str, NamedAgent],
    model: object,
    judge: object,
    worker: OutsideWorker | None,
    prices: dict[str, Price],
    context_window: int | None,
) -> Recipe | None:
    """`None` for an agent that holds code of its user's."""
    agents = {name: recipe for name, agent in named.items() if (recipe := agent.recipe())}
    sources = {tool.source for tool in crew.tools.values()}
    worker_source = getattr(worker, "source", None)
    if not (isinstance(model, str | None) and isinstance(judge, str | None)):
        return None
    if len(agents) < len(named) or None in sources or (worker and not worker_source):
        return None
    default = crew.main.model or (crew.main.judge_model if judge is None else None)
    return Recipe(
        default.name if default else model,
        judge,
        crew.main.instructions,
        tuple(sorted(crew.hand_on)),
        agents,
        prices,
        context_window,
        worker_source,
        tuple(sorted(filter(None, sources))),
    )


def arguments_of(
    id: str, settings: Settings, tools: Iterable[Tool] = (), worker: OutsideWorker | None = None
) -> dict[str, Any]:
    """The arguments of the `Agent` that a run began with, but for its store."""
    if (recipe := settings.recipe) is None:
        raise InvalidValueError(
            f"{id} began with a model, tools or an evaluator written in Python; resume it there, with Agent.resume"
        )
    tools = list(tools)
    given = {tool.source for tool in tools} | {getattr(worker, "source", None)}
    if missing := [source for source in (*recipe.tool_sources, recipe.worker) if source and source not in given]:
        raise InvalidValueError(f"{id} began with {', '.join(missing)}, and cannot go on without")
    return {
        "model": recipe.model,
        "tools": tools,
        "worker": worker,
        "evaluator": recipe.judge,
        "instructions": recipe.instructions,
        "workspace": settings.workspace,
        "agents": {name: NamedAgent.from_recipe(each) for name, each in recipe.agents.items()},
        "hand_on": recipe.hand_on,
        "prices": recipe.prices,
        "context_window": recipe.context_window,
    }
