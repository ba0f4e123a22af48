"""Who works on a tree's goals: the main agent and the named ones, each with its model, tools and evaluator."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache, partial
from hashlib import blake2b
from typing import Any, TypeAlias

from goalagent.agent.assignment import Kit
from goalagent.agent.builtin import workspace_tools
from goalagent.agent.delegation import delegate_tool
from goalagent.agent.session import OutsideWorker
from goalagent.agent.tool import Tool
from goalagent.agent.turn import ASK_USER, ask_user_tool
from goalagent.base.errors import InvalidValueError
from goalagent.base.prompts import prompt
from goalagent.base.text import scrub
from goalagent.base.values import check_count, encode
from goalagent.continuation.records import DEFAULT_MAX_ATTEMPTS, Grant, Limits
from goalagent.goal.judge import ModelEvaluator
from goalagent.goal.verdicts import EvaluatorLike, evaluate_with
from goalagent.models.model import LanguageModel, Price
from goalagent.models.specs import resolve_model
from goalagent.orchestration.spawner import DELEGATE, AgentProfile
from goalagent.runtime.settings import NamedRecipe, Settings

ToolLike: TypeAlias = Tool | Callable[..., Any]
JudgeLike: TypeAlias = EvaluatorLike | LanguageModel | str | None

NO_JUDGE = "none"
_MOST_KITS = 256


@dataclass(frozen=True)
class NamedAgent:
    """A kind of sub-agent that the coordinator can choose by name. `description` tells it when to.

    What is left out is the main agent's: its model or worker, its evaluator, and the tools that it may hand on.
    `tools` holds tools of its own, and names of the main agent's or the built-in ones. The limits apply to each of
    its goals.
    """

    model: LanguageModel | str | None = None
    _: KW_ONLY
    description: str = ""
    instructions: str = ""
    tools: Sequence[ToolLike | str] | None = None
    evaluator: JudgeLike = None
    max_attempts: int = DEFAULT_MAX_ATTEMPTS
    max_turns: int | None = None
    max_tokens: int | None = None
    context_window: int | None = None
    worker: OutsideWorker | None = None

    @classmethod
    def from_recipe(cls, recipe: NamedRecipe) -> "NamedAgent":
        options = {name: getattr(recipe, name) for name in recipe.__struct_fields__}
        return cls(evaluator=options.pop("judge"), **options)

    def recipe(self) -> NamedRecipe | None:
        """`None` if it holds code."""
        options: dict[str, Any] = vars(self) | {
            "judge": self.evaluator,
            "tools": None if self.tools is None else tuple(self.tools),
        }
        if not all(
            isinstance(each, str | None) for each in (self.model, self.evaluator, self.worker, *(self.tools or ()))
        ):
            return None
        return NamedRecipe(**{name: options[name] for name in NamedRecipe.__struct_fields__})


@dataclass(frozen=True, slots=True)
class Role:
    """An agent, with its model and evaluator resolved. `tools` is `None` for all that the main agent may hand on."""

    worker: LanguageModel | OutsideWorker
    evaluator: EvaluatorLike | None
    instructions: str = ""
    tools: frozenset[str] | None = None
    description: str = ""
    limits: Limits = field(default_factory=Limits)
    max_tokens: int | None = None

    @property
    def model(self) -> LanguageModel | None:
        """`None` for an outside worker."""
        return None if hasattr(self.worker, "attempt") else self.worker

    @property
    def judge_model(self) -> LanguageModel | None:
        return self.evaluator.model if isinstance(self.evaluator, ModelEvaluator) else None


class Crew:
    """What an `Agent` is made of, checked once. It holds nothing of any one run."""

    def __init__(
        self,
        model: LanguageModel | str | None,
        evaluator: JudgeLike,
        instructions: str,
        tools: Iterable[ToolLike],
        hand_on: Iterable[ToolLike | str],
        agents: Mapping[str, NamedAgent],
        prices: Mapping[str, Price],
        context_window: int | None,
        worker: OutsideWorker | None,
    ) -> None:
        self._prices = prices
        self._resolved: dict[tuple[str | None, int | None], LanguageModel] = {}
        self._kits: dict[object, Kit] = {}
        self.tools: dict[str, Tool] = {}
        """Every tool of the user's, whoever may call it."""
        self._outside: set[str] = set()
        self.own = self._add(tools, by_name=False) | self._tools_inside(worker)
        if worker and self.tools:
            raise InvalidValueError("an outside worker calls its own tools: give them to it, and leave out tools=")
        self.hand_on = self._add(hand_on)
        # With an outside worker the model is only the default judge, so there may be no need of one.
        self._default = cache(partial(self._model, model, context_window))
        self.main = Role(worker or self._default(), self._evaluator(evaluator, self._default), instructions)
        self.named = {name: self._role(name, agent) for name, agent in agents.items()}
        if not self._outside and (unused := prices.keys() - {each.name for each in self.models()}):
            raise InvalidValueError(f"a price is given for {', '.join(sorted(unused))}, which no agent or judge uses")

    def _tools_inside(self, worker: OutsideWorker | None) -> frozenset[str]:
        if worker is not None and not isinstance(worker, OutsideWorker):
            raise InvalidValueError(f"a worker comes from goalagent.integrations, unlike {worker!r:.80}")
        names = frozenset(worker.tool_names if worker else ()) - {DELEGATE}
        self._outside |= names
        return names

    def _add(self, tools: Iterable[ToolLike | str], *, by_name: bool = True) -> frozenset[str]:
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise InvalidValueError(f"tools are given as a list, not as {tools!r:.80}")
        names = set()
        for each in tools:
            if isinstance(each, str) and by_name:
                names.add(each)
                continue
            tool = each if isinstance(each, Tool) else Tool(each)  # type: ignore[arg-type]
            if tool.name in (ASK_USER, DELEGATE) or self.tools.setdefault(tool.name, tool).function != tool.function:
                raise InvalidValueError(f"two tools are called {tool.name}; give one another name=")
            if (tool.approval, tool.repeatable) != ((known := self.tools[tool.name]).approval, known.repeatable):
                raise InvalidValueError(f"the tool {tool.name} is given twice, with different options")
            names.add(tool.name)
        return frozenset(names)

    def _model(self, model: LanguageModel | str | None, context_window: int | None = None) -> LanguageModel:
        if not isinstance(model, str | None):
            price = self._prices.get(getattr(model, "name", ""))
            return resolve_model(model, price=price, context_window=context_window)
        # One object for each spec, so that an embedded model is loaded once and connections are shared.
        known = next((each for (spec, _), each in self._resolved.items() if spec == model), None)
        if known is None or (context_window and known.profile.context_window != context_window):
            known = resolve_model(model, price=self._prices.get(model or ""), context_window=context_window)
            if model is None and known.name in self._prices:
                known = resolve_model(known.name, price=self._prices[known.name], context_window=context_window)
            self._resolved[known.name, context_window] = known
        return known

    def _evaluator(self, evaluator: JudgeLike, default: Callable[[], LanguageModel]) -> EvaluatorLike | None:
        if evaluator is None:
            return ModelEvaluator(default())
        if isinstance(evaluator, str) and evaluator.strip().lower() == NO_JUDGE:
            return None
        if isinstance(evaluator, str) or hasattr(evaluator, "generate"):
            return ModelEvaluator(self._model(evaluator))  # type: ignore[arg-type]
        evaluate_with(evaluator)
        return evaluator

    def _role(self, name: str, agent: NamedAgent) -> Role:
        if not isinstance(agent, NamedAgent) or not re.fullmatch(r"[\w-]{1,64}", name):
            raise InvalidValueError(
                f"agents maps names of letters, digits, _ and - to NamedAgents, unlike {name!r:.80}"
            )
        check_count(agent.max_tokens, f"max_tokens of {name}")
        worker: LanguageModel | OutsideWorker = agent.worker or self.main.worker
        if agent.worker is None and (model := agent.model or self.main.model):
            worker = self._model(model, agent.context_window)
        tools = None if agent.tools is None else self._add(agent.tools)
        if agent.worker:
            inside = self._tools_inside(agent.worker)
            tools = inside | {DELEGATE} if tools is None else tools
        return Role(
            worker,
            self.main.evaluator if agent.evaluator is None else self._evaluator(agent.evaluator, self._default),
            agent.instructions,
            tools,
            agent.description,
            Limits(agent.max_attempts, agent.max_turns),
            agent.max_tokens,
        )

    def models(self) -> list[LanguageModel]:
        roles = (self.main, *self.named.values())
        return [model for role in roles for model in (role.model, role.judge_model) if model]

    def role(self, name: str | None) -> Role:
        if name is not None and name not in self.named:
            raise InvalidValueError(f"this run has goals for the agent {name!r}, which this Agent lacks")
        return self.main if name is None else self.named[name]

    def profiles(self) -> dict[str, AgentProfile]:
        return {
            name: AgentProfile(limits=role.limits, actions=role.tools, max_tokens=role.max_tokens)
            for name, role in self.named.items()
        }

    def _built_in(self, settings: Settings) -> dict[str, Tool]:
        return {tool.name: tool for tool in workspace_tools(settings.workspace)} if settings.workspace else {}

    def goal_grant(self, settings: Settings) -> Grant:
        """The grant of the root, or of each item. Raises `InvalidValueError` if an option names an unknown tool."""
        built_in = self._built_in(settings).keys()
        if twice := built_in & self.tools.keys():
            raise InvalidValueError(f"{', '.join(sorted(twice))}: a built-in tool has that name; give yours another")
        of_named = frozenset().union(*(role.tools or () for role in self.named.values()))
        known = {*built_in, *self.tools, *self._outside, DELEGATE}
        if unknown := (self.hand_on | of_named | settings.approve) - known:
            raise InvalidValueError(
                f"there is no tool called {', '.join(sorted(unknown))} here; the tools are {', '.join(sorted(known))}"
            )
        if outside := settings.approve & self._outside:
            raise InvalidValueError(f"{', '.join(sorted(outside))}: only its own framework can hold this for approval")
        shared = self.own.union(built_in, [DELEGATE] * (settings.max_depth > 0))
        asking = [ASK_USER] * (not settings.unattended and settings.items is None)
        return Grant((shared - self.hand_on).union(asking), shared | self.hand_on | of_named)

    def tools_of(self, name: str | None, settings: Settings) -> frozenset[str]:
        """The tools for which an agent has code. A named agent's own are for it alone."""
        role = self.role(name)
        return self.own.union(self.hand_on, self._built_in(settings)) if role.tools is None else role.tools

    def kit(self, name: str | None, settings: Settings, grant: Grant, may_delegate: bool) -> Kit:
        key = name, settings.workspace, settings.project_instructions, settings.max_depth, grant, may_delegate
        if (kit := self._kits.get(key)) is None:
            if len(self._kits) >= _MOST_KITS:
                self._kits.clear()
            kit = self._kits[key] = self._build_kit(name, settings, grant, may_delegate)
        return kit

    def _build_kit(self, name: str | None, settings: Settings, grant: Grant, may_delegate: bool) -> Kit:
        role, usable = self.role(name), self.tools_of(name, settings)
        tools = {name: tool for name, tool in (self._built_in(settings) | self.tools).items() if name in usable}
        if grant.allows(ASK_USER):
            tools[ASK_USER] = ask_user_tool()
        if settings.max_depth:
            only_handed_on = sorted(self.hand_on & (grant.hand_on or frozenset()) - (grant.actions or frozenset()))
            agents = tuple((name, role.description) for name, role in self.named.items())
            tools[DELEGATE] = delegate_tool(tuple(only_handed_on), agents)
        offered = tuple(
            tool.spec for tool in tools.values() if grant.allows(tool.name) and (may_delegate or tool.name != DELEGATE)
        )
        project = settings.project_instructions and prompt("project", text=settings.project_instructions)
        base = prompt("worker_compact" if role.model and role.model.profile.compact else "worker")
        system = scrub("\n\n".join(filter(None, (base, role.instructions, project))))
        encoded = encode((role.model and role.model.name, system, offered)).encode()
        return Kit(system, tools, offered, blake2b(encoded, digest_size=8).hexdigest(), len(encoded), self._prices)
