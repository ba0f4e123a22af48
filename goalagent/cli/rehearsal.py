"""Finding a wrong call before a local model is downloaded and loaded, which can take minutes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from goalagent.base.calls import run_sync
from goalagent.models.messages import Reply, Request
from goalagent.models.model import Profile
from goalagent.models.specs import split_spec
from goalagent.runtime.agent import Agent
from goalagent.runtime.crew import NamedAgent
from goalagent.runtime.planning import GoalOptions, plan


@dataclass(frozen=True, slots=True)
class _Unloaded:
    name: str
    profile: Profile = field(default_factory=Profile)

    async def generate(self, request: Request) -> Reply:
        raise AssertionError("a rehearsal asks no model")


def rehearse(
    build: Callable[..., Agent],
    model: str | None,
    judge: str | None,
    agents: Mapping[str, NamedAgent],
    condition: str | None,
    goal: Callable[[Agent], GoalOptions],
) -> None:
    """Build the agent with stand-ins for its local models, if it has any, and plan its goal. Nothing is stored."""
    stand_ins: list[_Unloaded] = []

    def unloaded(spec: Any) -> Any:
        if not isinstance(spec, str) or spec.partition(":")[0].strip().lower() != "local":
            return spec
        stand_ins.append(_Unloaded(":".join(split_spec(spec))))
        return stand_ins[-1]

    main = unloaded(model or os.environ.get("GOALAGENT_MODEL"))
    evaluator = unloaded(judge)
    named = {name: replace(a, model=unloaded(a.model), evaluator=unloaded(a.evaluator)) for name, a in agents.items()}
    if stand_ins:
        agent = build(main if isinstance(main, _Unloaded) else model, evaluator=evaluator, agents=named)
        if condition is not None:
            run_sync(plan(agent.runtime.crew, agent.store, agent.settings, condition, goal(agent)))
