"""The options of `run`, and the agent and goal that they describe. `hook`, `mcp` and `worker` share them.

@click.command()
@run_options
def command(**values):
    options = RunOptions.gather(values)
    with options.open_agent() as agent:
        agent.pursue(condition, **options.goal(agent))
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self, TypeVar, cast

import click

from goalagent.agent.builtin import workspace_tools
from goalagent.agent.session import OutsideWorker, Session
from goalagent.agent.tool import Tool
from goalagent.base.errors import InvalidValueError
from goalagent.base.values import Json
from goalagent.cli.agents_file import Team, read_team
from goalagent.cli.inputs import STDIN, read_schema, read_text
from goalagent.cli.project import with_project
from goalagent.cli.quantities import Count, Dollars, ParamType, Rates, Seconds
from goalagent.cli.rehearsal import rehearse
from goalagent.cli.stores import open_store, store_option
from goalagent.goal.checks import JUnitCheck
from goalagent.models.model import Price
from goalagent.models.specs import resolve_model, split_spec
from goalagent.orchestration.spawner import DELEGATE, Spawner
from goalagent.runtime.agent import Agent
from goalagent.runtime.crew import NO_JUDGE
from goalagent.runtime.goals import Goals
from goalagent.runtime.planning import GoalOptions
from goalagent.runtime.settings import DEFAULT_MAX_COST, DEFAULT_MAX_TOKENS, Recipe
from goalagent.workspace.workspace import Workspace

F = TypeVar("F", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for each in reversed(decorators):
            function = each(function)
        return function

    return decorate


def _option(name: str, kind: str | ParamType, help: str, **more: Any) -> Callable[[F], F]:
    more["metavar" if isinstance(kind, str) else "type"] = kind
    return click.option(name, help=help, **more)


def _repeated(name: str, kind: str | ParamType, help: str, **more: Any) -> Callable[[F], F]:
    return _option(name, kind, f"{help} Repeatable.", multiple=True, **more)


goal_options = together(
    _option("--task", "TEXT", "What to do, where the condition does not say it. - reads standard input."),
    _option("--task-file", "FILE", "Read the task from a file."),
    _repeated("--check", "CMD", "A command that must exit 0. Exit status 75 means not yet."),
    _repeated("--junit", "CMD GLOB", "A check that is also held to the JUnit reports that it writes.", nargs=2),
    _option("--check-timeout", Seconds(), "The time limit of each check. Default: 30m."),
    _option("--output-schema", "FILE", "A JSON Schema that the answer must fit."),
    _option("--after", "ID", "Continue the conversation of an earlier goal."),
    _option("--id", "ID", "The goal's id. Repeating a command with the same id does no work twice."),
)
limit_options = together(
    _option("--max-tokens", Count(), "Tokens for the whole tree, judges included."),
    _option("--max-cost", Dollars(), "US dollars for the whole tree, judges included."),
    _option("--max-attempts", Count(), "Attempts, each of which ends in a verdict."),
    _option("--max-turns", Count(), "Model turns."),
    _option("--max-time", Seconds(), "Working time, such as 90 (seconds), 10m or 8h."),
)
price_option = _repeated("--price", Rates(), "Dollars per million tokens, for a model whose price is not known.")
agent_options = together(
    _option("--model", "SPEC", "Such as anthropic:NAME. Default: GOALAGENT_MODEL, or the provider whose key is set."),
    _option("--judge", "SPEC|none", "The judge's model, or none to rely on checks. Default: the same model."),
    price_option,
    _option("--context-window", Count(), "The model's window in tokens, where that is not known."),
    _option("--instructions", "TEXT", "Standing instructions for the agent."),
    _option("--workspace", "DIR", "The folder to work in. Default: the current one."),
    _repeated("--protect", "GLOB", "Paths that the agent may not change."),
    _repeated("--hide", "GLOB", "Paths that the agent may not read."),
    click.option("--read-only", is_flag=True, help="Offer no tool that writes."),
    _repeated(
        "--allow",
        click.Choice(["shell", "unconfined", "checks"], case_sensitive=False),
        "shell offers run_command; unconfined lifts the sandbox; checks runs those that pyproject.toml names.",
    ),
    _repeated("--approve", "TOOL", "Hold each call of this tool until a person approves it."),
    click.option("--unattended", is_flag=True, help="Never ask: the agent gets no ask_user tool."),
    _option("--agents", "FILE", "A TOML file of named agents to delegate to."),
    _option("--max-depth", Count(zero=True), "Levels of sub-goals; 0 allows none. Default: 3."),
    _option("--concurrency", Count(zero=True), "Unfinished sub-goals at once; 0 lifts the cap. Default: 16."),
    _option("--reserve", Count(), "Tokens to set aside for each sub-goal."),
    _repeated("--mcp", "FILE", "Offer the tools of the MCP servers in this file."),
    _option("--worker", "CMD", "Have another agent's command do the work. Its tokens are not metered."),
    click.option("--no-project", is_flag=True, help="Ignore [tool.goalagent] in the workspace's pyproject.toml."),
    store_option,
)
run_options = together(goal_options, limit_options, agent_options)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunOptions:
    """One field for each option. `notes` say what was taken from `pyproject.toml`, and are for the user to see."""

    task: str | None = None
    task_file: str | None = None
    check: tuple[str, ...] = ()
    junit: tuple[tuple[str, str], ...] = ()
    check_timeout: float | None = None
    output_schema: str | None = None
    after: str | None = None
    id: str | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    max_attempts: int | None = None
    max_turns: int | None = None
    max_time: float | None = None
    model: str | None = None
    judge: str | None = None
    price: tuple[tuple[str | None, float, float], ...] = ()
    context_window: int | None = None
    instructions: str | None = None
    workspace: str | None = None
    protect: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    read_only: bool = False
    allow: tuple[str, ...] = ()
    approve: tuple[str, ...] = ()
    unattended: bool = False
    agents: str | None = None
    max_depth: int | None = None
    concurrency: int | None = None
    reserve: int | None = None
    mcp: tuple[str, ...] = ()
    worker: str | None = None
    no_project: bool = False
    store: str | None = None
    notes: tuple[str, ...] = ()
    default_budget: bool = True
    """The user set no token or dollar limit, so one from the project must not displace the other's default."""
    schema: Json = None
    """What the file `output_schema` holds."""

    @classmethod
    def gather(cls, values: Mapping[str, Any]) -> Self:
        """From the values of any of these options, and the workspace's `[tool.goalagent]`. Others are passed over."""
        given = {each.name: values.get(each.name, each.default) for each in fields(cls)}
        given["default_budget"] = given["max_tokens"] is None and given["max_cost"] is None
        return cls(**(given if given["no_project"] else with_project(given)))._with_inputs()

    def _with_inputs(self) -> Self:
        """With the task and the schema read from their files, since standard input can be read only once."""
        if self.task is not None and self.task_file is not None:
            raise InvalidValueError("give --task or --task-file, not both")
        source = STDIN if self.task == STDIN else self.task_file
        task = self.task if source is None else read_text(source)
        if task is not None and not task.strip():  # As an unset shell variable leaves it.
            where = {None: "--task", STDIN: "standard input"}.get(source, source)
            raise InvalidValueError(f"the task in {where} is blank")
        schema = None if self.output_schema is None else read_schema(self.output_schema)
        return replace(self, task=task, schema=schema)

    def open_judge(self) -> AbstractContextManager[Agent]:
        """An agent that only decides on others' work, and so needs no model but its judge."""
        bare = replace(self, agents=None, worker=None, mcp=(), approve=())
        if self._unjudged:
            return replace(bare, model=None, price=()).open_agent(_Idle())
        return replace(bare, model=self.judge or self.model).open_agent()

    @contextmanager
    def open_agent(self, worker: OutsideWorker | None = None, *, condition: str | None = None) -> Iterator[Agent]:
        """The agent, with its store and any MCP servers open.

        What is wrong with it, or with a goal of this `condition`, is found before any local model is loaded.
        """
        workspace = Workspace(
            "." if self.workspace is None else self.workspace,
            self.protect,
            self.hide,
            self.read_only,
            shell="shell" in self.allow,
            unconfined="unconfined" in self.allow,
        )
        if self.agents is not None and self.max_depth == 0:
            raise InvalidValueError("the agents of --agents get their work by delegation, which --max-depth 0 forbids")
        limits = _given(max_depth=self.max_depth, reservation=self.reserve)
        if self.concurrency is not None:
            limits["concurrency"] = self.concurrency or None
        worker = worker or command_worker(self.worker, workspace)
        with open_store(self.store) as store, open_tools(self.mcp, workspace) as tools:
            names = {DELEGATE, *(tool.name for tool in (*tools, *workspace_tools(workspace)))}
            team = Team() if self.agents is None else read_team(self.agents, names)
            model = self.model and _normal(self.model)
            judge = self.judge if self.judge is None or self._unjudged else _normal(self.judge)
            build = partial(
                Agent,
                tools=tools,
                instructions=self.instructions or "",
                store=store,
                workspace=workspace,
                spawner=Spawner(**limits),
                hand_on=team.hand_on,
                worker=worker,
                approve=self.approve,
                unattended=self.unattended,
                prices=self.prices(),
                context_window=self.context_window,
            )
            rehearse(build, model, judge, team.agents, condition, self.goal)
            yield build(model, evaluator=judge, agents=team.agents)

    @property
    def _unjudged(self) -> bool:
        return (self.judge or "").strip().lower() == NO_JUDGE

    def prices(self) -> dict[str, Price]:
        return {self._priced(spec): Price(input, output) for spec, input, output in self.price}

    def _priced(self, spec: str | None) -> str:
        """A price with no spec is the main model's. Beside an outside worker, the only model may be the judge."""
        spec = spec or self.model or (self.judge if self.worker and not self._unjudged else None)
        return _normal(spec) if spec else resolve_model(None).name

    def goal(self, agent: Agent) -> GoalOptions:
        """The keyword arguments for `agent.pursue`."""
        if self._unjudged and not (self.check or self.junit):
            raise InvalidValueError("--judge none needs a --check, or nothing could prove the condition")
        max_tokens, max_cost = self.max_tokens, self.max_cost
        if self.default_budget and (max_tokens or max_cost):
            priced = has_prices(agent)
            max_tokens, max_cost = max_tokens or DEFAULT_MAX_TOKENS, max_cost or (DEFAULT_MAX_COST if priced else None)
        options = _given(
            task=self.task,
            checks=[*self.check, *(JUnitCheck(*each) for each in self.junit)],
            check_timeout=self.check_timeout,
            output_type=self.schema,
            id=self.id,
            after=self.after,
            max_tokens=max_tokens,
            max_cost=max_cost,
            max_attempts=self.max_attempts,
            max_turns=self.max_turns,
            max_time=self.max_time,
        )
        return cast(GoalOptions, options)


class _Idle:
    """A worker that is never run saves asking for a model."""

    tool_names = ()

    async def attempt(self, session: Session) -> str:
        raise AssertionError("this agent only gives verdicts")


def has_prices(agent: Agent) -> bool:
    return any(model.profile.price for model in agent.runtime.crew.models())


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _normal(spec: str) -> str:
    """A spec as its model names itself, which is how prices are matched."""
    return ":".join(split_spec(spec))


def command_worker(command: str | None, workspace: Workspace | None) -> OutsideWorker | None:
    if command is None:
        return None
    from goalagent.integrations.command import CommandWorker

    worker = CommandWorker(command)
    worker.check_workspace(workspace)
    return worker


def open_tools(mcp_files: Sequence[str], workspace: Workspace | None) -> AbstractContextManager[list[Tool]]:
    if not mcp_files:
        return nullcontext([])
    from goalagent.integrations.mcp import mcp_tools

    return mcp_tools(*mcp_files, cwd=workspace.root if workspace else None)


@contextmanager
def reopen_agent(
    goals: Goals,
    id: str,
    model: str | None = None,
    judge: str | None = None,
    rates: tuple[tuple[str | None, float, float], ...] = (),
) -> Iterator[Agent]:
    """The agent that a stored run began with, with its MCP servers and its outside worker."""
    settings = goals.settings(id)
    recipe, workspace = settings.recipe or Recipe(), settings.workspace
    with open_tools(recipe.tool_sources, workspace) as tools:
        priced = RunOptions(model=model or recipe.model, judge=judge or recipe.judge, worker=recipe.worker, price=rates)
        worker = command_worker(recipe.worker, workspace)
        yield Agent.of_run(
            id, goals.store, tools=tools, worker=worker, model=model, evaluator=judge, prices=priced.prices()
        )
