"""The TOML file of named agents."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import click
import msgspec

from goalagent.base.errors import InvalidValueError
from goalagent.cli.inputs import by_name, read_toml
from goalagent.cli.quantities import Count
from goalagent.models.specs import split_spec
from goalagent.runtime.crew import NO_JUDGE, NamedAgent
from goalagent.runtime.settings import NamedRecipe

_COUNTS = ("max_attempts", "max_turns", "max_tokens", "context_window")


@dataclass(frozen=True, slots=True)
class Team:
    """`hand_on` names the tools that the coordinator may give to sub-goals, but not call."""

    agents: dict[str, NamedAgent] = field(default_factory=dict)
    hand_on: tuple[str, ...] = ()


def read_team(path: str, tools: Collection[str]) -> Team:
    """`tools` are the names of the tools that this run has."""
    top = by_name(read_toml(path), ("agents", "hand_on"), f"{path} (each agent is a table [agents.NAME])")
    tables = _convert(top.get("agents", {}), dict[str, Any], f"{path}: agents")
    if not tables:
        raise InvalidValueError(f"{path} names no agent: give each a table [agents.NAME]")
    agents = {name: _agent(table, f"{path}: [agents.{name}]") for name, table in tables.items()}
    hand_on = _convert(top.get("hand_on", ()), tuple[str, ...], f"{path}: hand_on")
    _require_tools(hand_on, tools, f"{path}: hand_on")
    for name, agent in agents.items():
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise InvalidValueError(
                f"{path}: an agent's name is up to 64 letters, digits, _ and -, unlike {name!r:.80}"
            )
        _require_tools(map(str, agent.tools or ()), tools, f"{path}: [agents.{name}] tools")
    return Team(agents, hand_on)


def _require_tools(names: Iterable[str], tools: Collection[str], where: str) -> None:
    for name in names:
        if name not in tools:
            advice = "it needs --allow shell" if name == "run_command" else f"the tools are {', '.join(sorted(tools))}"
            raise InvalidValueError(f"{where}: there is no tool {name!r:.80} in this run; {advice}")


def _agent(table: Any, where: str) -> NamedAgent:
    if isinstance(table, dict) and table.keys() & {"hand_on", "hand-on"}:
        raise InvalidValueError(f"{where}: hand_on belongs at the top of the file, above the first table")
    values = by_name(_convert(table, dict[str, Any], where), NamedRecipe.__struct_fields__, where)
    for key, value in values.items():
        try:
            if key in _COUNTS:
                values[key] = Count().convert(value, None, None)
            elif key in ("model", "judge") and (key, value) != ("judge", NO_JUDGE):
                split_spec(str(value))
        except (click.BadParameter, InvalidValueError) as error:
            raise InvalidValueError(f"{where} {key}: {error}") from None
    return NamedAgent.from_recipe(_convert(values, NamedRecipe, where))


def _convert(value: Any, kind: Any, where: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidValueError(f"{where}: {error}".replace("`$.", "`").replace(" | null", "")) from None
