"""A project's usual options, from `[tool.goalagent]` in its `pyproject.toml`.

Whoever wrote the checkout wrote that table, and so may an earlier agent. So it can only narrow what a run may do or
spend. A key that would widen it is left out, and the user is told.
"""

import os
import shlex
from collections.abc import Mapping
from typing import Any

import click
import msgspec

from goalagent.base.errors import GoalAgentError, InvalidValueError
from goalagent.cli.inputs import MAX_FILE_BYTES, by_name, read_toml
from goalagent.cli.quantities import Count, Dollars, Seconds
from goalagent.continuation.records import Limits
from goalagent.goal.checks import CHECK_TIMEOUT_SECONDS
from goalagent.models.specs import split_spec
from goalagent.runtime.crew import NO_JUDGE
from goalagent.runtime.settings import DEFAULT_MAX_COST, DEFAULT_MAX_TOKENS, Settings

_KINDS: dict[str, Any] = {
    "check": tuple[str, ...],
    "junit": tuple[tuple[str, str], ...],
    "check_timeout": Seconds(),
    "protect": tuple[str, ...],
    "hide": tuple[str, ...],
    "approve": tuple[str, ...],
    "read_only": bool,
    "unattended": bool,
    "model": str,
    "judge": str,
    "instructions": str,
    "max_tokens": Count(),
    "max_cost": Dollars(),
    "max_attempts": Count(),
    "max_turns": Count(),
    "max_time": Seconds(),
    "max_depth": Count(zero=True),
    "concurrency": Count(zero=True),
    "reserve": Count(),
}
_DEFAULT_LIMITS = {
    "check_timeout": CHECK_TIMEOUT_SECONDS,
    "max_tokens": DEFAULT_MAX_TOKENS,
    "max_cost": DEFAULT_MAX_COST,
    "max_attempts": Limits().max_attempts,
    "max_depth": Settings().max_depth,
    "concurrency": Settings().concurrency,
}
_ADDED_TO = ("protect", "hide", "approve")
_NOT_OPTIONS = ("notes", "default_budget", "schema")


def with_project(given: Mapping[str, Any]) -> dict[str, Any]:
    """The command line's values, filled in from the table, with `notes` on what was taken and what was not."""
    path = os.path.normpath(os.path.join(os.path.expanduser(given["workspace"] or "."), "pyproject.toml"))
    where = f"{path}: [tool.goalagent]"
    table = by_name(_read_table(path), [name for name in given if name not in _NOT_OPTIONS], where)
    values, taken, notes = dict(given), [], []
    for name, raw in table.items():
        if _is_overridden(name, given):
            continue
        key = name.replace("_", "-")
        try:
            value = _convert(name, raw) if name in _KINDS else None
            objection = _objection(name, value, given)
        except (click.BadParameter, msgspec.ValidationError, InvalidValueError) as error:
            raise InvalidValueError(f"{where} {key}: {error}") from None
        if objection:
            notes.append(f"Ignored {key} in {path}: {objection}")
        elif value is not False and value != ():
            values[name] = value + given[name] if name in _ADDED_TO else value
            taken += _as_typed(f"--{key}", value)
    # Leaving a check out would weaken the proof, so here the user must choose.
    commands = [*values["check"], *(command for command, _ in values["junit"])]
    if commands and not (given["check"] or given["junit"] or {"shell", "checks"} & set(given["allow"])):
        raise InvalidValueError(
            f"{where} names checks, which run commands ({'; '.join(commands)}): "
            "add --allow checks to run them, or give your own --check, or --no-project"
        )
    return values | {"notes": (*([f"From {path}: {' '.join(taken)}"] if taken else []), *notes)}


def _read_table(path: str) -> dict[str, Any]:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return {}
    try:
        tools = read_toml(path).get("tool")
    except GoalAgentError:
        with open(path, "rb") as file:  # Mending a broken pyproject.toml may be the very goal.
            if b"tool.goalagent" in file.read(MAX_FILE_BYTES).replace(b"\0", b""):
                raise
        return {}
    table = tools.get("goalagent", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise InvalidValueError(f"{path}: tool.goalagent must be a table")
    return table


def _is_overridden(name: str, given: Mapping[str, Any]) -> bool:
    if name in ("check", "junit"):
        return bool(given["check"] or given["junit"])
    if name == "model":
        return bool(_users_model(given))
    return name not in _ADDED_TO and given[name] is not None and given[name] is not False and given[name] != ()


def _users_model(given: Mapping[str, Any]) -> str:
    return given["model"] or os.environ.get("GOALAGENT_MODEL", "").strip()


def _convert(name: str, raw: Any) -> Any:
    kind = _KINDS[name]
    if isinstance(kind, click.ParamType):
        return kind.convert(raw, None, None)
    return msgspec.convert([raw] if isinstance(raw, str) and kind == tuple[str, ...] else raw, kind)


def _objection(name: str, value: Any, given: Mapping[str, Any]) -> str | None:
    if name not in _KINDS:
        return "only the command line can set it"
    if (most := _DEFAULT_LIMITS.get(name)) and (value > most or (name, value) == ("concurrency", 0)):
        return f"only the command line can raise it above {most:,.0f}"
    if name == "hide" and any(glob.strip().startswith("!") for glob in value):
        return "only the command line can make an exception with !"
    if name == "judge" and value.strip().lower() == NO_JUDGE:
        return "only the command line can do without a judge"
    if name in ("model", "judge"):
        provider, chosen = split_spec(value)[0], _users_model(given)
        if provider == "local":
            return "only the command line can load a local: model"
        if chosen and chosen.partition(":")[0].strip().lower() != provider:
            return "it would send the work to another provider than the one you chose"
    return None


def _as_typed(option: str, value: Any) -> list[str]:
    if isinstance(value, tuple):
        return [f"{option} {shlex.join([each] if isinstance(each, str) else each)}" for each in value]
    if isinstance(value, float):
        return [f"{option} {value:g}"]
    return [option if value is True else f"{option} {shlex.quote(str(value))}"]
