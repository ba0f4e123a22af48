"""Checking what a caller asks for, before anything is stored or spent."""

import os
from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import Any, TypedDict

import msgspec

from goalagent.agent import journal
from goalagent.agent.entries import Entry, Item
from goalagent.base.calls import in_thread, take_turn
from goalagent.base.errors import InvalidValueError, StateError
from goalagent.base.schemas import Shape, shape_of
from goalagent.base.text import holds_secret, keep_environment_secrets
from goalagent.base.values import Json, check_id, check_positive, copy_payload, encode
from goalagent.continuation import tables
from goalagent.continuation.engine import random_id
from goalagent.continuation.records import DEFAULT_MAX_ATTEMPTS, Grant, Limits
from goalagent.goal.checks import CHECK_TIMEOUT_SECONDS, Check, Checked, commands_of
from goalagent.goal.state import check_condition
from goalagent.orchestration.ledger import check_ceiling
from goalagent.orchestration.meter import no_price
from goalagent.orchestration.spawner import DELEGATE
from goalagent.runtime import runs
from goalagent.runtime.crew import Crew
from goalagent.runtime.fanning import items_of
from goalagent.runtime.opening import NewRun, check_text
from goalagent.runtime.settings import (
    DEFAULT_MAX_COST,
    DEFAULT_MAX_TOKENS,
    Settings,
    StoredCheck,
)
from goalagent.runtime.tree import Code
from goalagent.store.store import Store
from goalagent.store.transaction import Tx
from goalagent.workspace.workspace import Workspace


class GoalOptions(TypedDict, total=False):
    """The keyword arguments of `Agent.pursue`, which describes them."""

    task: str | None
    checks: Iterable[Check] | Check
    check_timeout: float
    output_type: Any
    id: str | None
    context: Json
    after: str | None
    max_tokens: int | None
    max_cost: float | None
    max_attempts: int | None
    max_turns: int | None
    max_time: float | None


def as_checks(checks: Iterable[Check] | Check | None) -> tuple[Check, ...]:
    if checks is None:
        return ()
    return tuple(checks) if isinstance(checks, Iterable) and not isinstance(checks, str) else (checks,)


def output_shape(output_type: Any) -> Shape | None:
    """An answer is text already, so `str` asks for nothing."""
    return None if output_type is None or output_type is str else shape_of(output_type)


def require_prices(crew: Crew) -> None:
    for model in crew.models():
        if model.profile.price is None:
            raise no_price(model.name)


def require_judge(id: str, settings: Settings, crew: Crew) -> None:
    if settings.judged and crew.main.evaluator is None:
        raise InvalidValueError(f"{id} began with a judge, and cannot go on without one")


async def plan(
    crew: Crew, store: Store, base: Settings, condition: Any, options: GoalOptions, items: Iterable[Any] | None = None
) -> tuple[NewRun, Code]:
    """`base` holds the agent's own settings. With `items`, the run is a fan-out."""
    known = GoalOptions.__annotations__
    if unknown := options.keys() - known.keys():
        raise TypeError(f"a goal has no option {min(unknown)!r}; its options are {', '.join(known)}")
    await take_turn()
    keep_environment_secrets()
    given_id, max_attempts = options.get("id"), options.get("max_attempts")
    id = check_id(random_id() if given_id is None else given_id)
    task, checks = check_text(options.get("task"), "the task"), as_checks(options.get("checks"))
    check_timeout = options.get("check_timeout", CHECK_TIMEOUT_SECONDS)
    max_tokens, max_cost, max_time = options.get("max_tokens"), options.get("max_cost"), options.get("max_time")
    check_ceiling(max_tokens, max_cost)
    check_positive(max_time, "max_time")
    limits = Limits(DEFAULT_MAX_ATTEMPTS if max_attempts is None else max_attempts, options.get("max_turns"))
    needs_price = max_cost is not None
    if needs_price:
        require_prices(crew)
    elif max_tokens is None:
        max_tokens, max_cost = DEFAULT_MAX_TOKENS, DEFAULT_MAX_COST
    if max_tokens is None and not any(m.profile.price and m.profile.price.output for m in crew.models()):
        max_tokens = DEFAULT_MAX_TOKENS  # Free models would never reach a dollar limit.
    Checked(checks, crew.main.evaluator, timeout_seconds=check_timeout)  # Refuses checks that cannot be run.
    code = Code(checks, output_shape(options.get("output_type")))
    commands = commands_of(checks)
    context = copy_payload(options.get("context"), "the context")
    for name, text in (("a check's command", " ".join(commands)), ("the context", encode(context))):
        if holds_secret(text):
            raise InvalidValueError(
                f"{name} holds a provider's key or the store's password, and would be stored with it"
            )
    settings = msgspec.structs.replace(
        base,
        task=task,
        checks=tuple(map(StoredCheck.of, checks)),
        check_timeout=check_timeout,
        check_folder=os.getcwd() if commands and base.workspace is None else None,
        output_schema=code.output.schema if code.output else None,
        context=context,
        max_time=max_time,
        needs_price=needs_price,
    )
    entries: list[Entry] = []
    if items is None:
        condition = check_condition(condition)
    else:
        found = await in_thread(items_of, items, condition, task)
        settings, condition = _fan_out(settings, limits, found), _describe_fan_out(condition, len(found))
        limits, entries = Limits(), [*found]
    if (earlier := options.get("after")) is not None:
        after = getattr(earlier, "id", earlier)
        if items is not None:
            raise InvalidValueError("a fan-out cannot follow a conversation: leave out after=")
        entries, context = await store.read(lambda tx: _bequest(tx, after, context, id), large=True)
        settings = msgspec.structs.replace(settings, after=after, context=context)
    if workspace := settings.check_workspace:
        instructions = await in_thread(_look_at, workspace, commands)
        settings = msgspec.structs.replace(settings, project_instructions=instructions if settings.workspace else "")
    grant = crew.goal_grant(settings)
    if items is not None:
        grant = Grant(frozenset({DELEGATE}), grant.hand_on)
    return NewRun(id, condition, settings, limits, grant, max_tokens, max_cost, entries), code


def _look_at(workspace: Workspace, commands: list[str]) -> str:
    for command in commands:
        workspace.require_program(command)
    return workspace.instructions()


def _fan_out(settings: Settings, limits: Limits, items: list[Item]) -> Settings:
    return msgspec.structs.replace(
        settings,
        items=len(items),
        items_digest=blake2b(encode(items).encode(), digest_size=16).hexdigest(),
        item_attempts=limits.max_attempts,
        item_turns=limits.max_turns,
    )


def _describe_fan_out(condition: str | Callable[[Any], str], count: int) -> str:
    each = "its own condition" if callable(condition) else check_condition(condition)
    return f"For each of {count:,} items: {each}"[:4000].strip()


def _bequest(tx: Tx, id: str, context: Json, heir: str) -> tuple[list[Entry], Json]:
    """The earlier goal's conversation, and the context to go on with."""
    if retried := runs.find(tx, heir):  # It has its copy, and the earlier goal may be gone by now.
        return [], retried.settings.context if context is None else context
    earlier = tables.load(tx, id)
    row = runs.load(tx, earlier.root_id)
    if row.claimed:
        raise StateError("follow its conversation", "running", earlier.phase, f"wait for {id} to stop")
    if row.settings.items is not None and not earlier.parent_id:
        raise InvalidValueError(f"{id} is a fan-out, which has no conversation of its own")
    return [journal.replay(tx, id).bequest()], row.settings.context if context is None else context


def code_for(
    id: str, settings: Settings, crew: Crew, checks: tuple[Check, ...], output_type: Any, known: Shape | None
) -> Code:
    """The code with which a stored run goes on. No check that it began with may be missing."""
    functions = [each for each in checks if StoredCheck.of(each).function]
    wanted = [each.function for each in settings.checks if each.function]
    if [StoredCheck.of(each).function for each in functions] != wanted:
        raise InvalidValueError(
            f"{id} began with the function checks {wanted}; resume it from Python, with the same ones in checks="
        )
    if not {repr(StoredCheck.of(each)) for each in checks} <= set(map(repr, settings.checks)):
        raise InvalidValueError(f"{id} keeps the checks that it began with; none can be added")
    require_judge(id, settings, crew)
    given = iter(functions)
    output = known if output_type is None else output_shape(output_type)
    if output and output.schema != settings.output_schema:
        raise InvalidValueError(f"{id} began with another output_type")
    if output is None and settings.output_schema is not None:
        output = shape_of(settings.output_schema)
    return Code(tuple(each.command or each.junit or each.schema or next(given) for each in settings.checks), output)
