"""The root of a fan-out. It calls no model: it starts one goal for each item, as slots come free."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from goalagent.agent import journal
from goalagent.agent.entries import Item
from goalagent.base.errors import InvalidValueError, SpawnRefusedError, TooLargeError
from goalagent.base.prompts import prompt
from goalagent.base.schemas import to_text
from goalagent.base.text import scrub
from goalagent.continuation import tables
from goalagent.continuation.handlers import Action, Decision, DecisionRequest, Park, WorkRequest
from goalagent.continuation.records import Grant, Limits, Status, Wait, WorkResult
from goalagent.goal.state import check_condition
from goalagent.orchestration import accounts, spawns
from goalagent.orchestration.spawner import MAX_OBJECTIVE_CHARS, Spawner
from goalagent.orchestration.spawns import SubGoal
from goalagent.store.transaction import Tx

if TYPE_CHECKING:
    from goalagent.runtime.tree import Tree

MAX_ITEMS = 100_000
_ITEMS_PER_COMMIT = 50


def items_of(items: Iterable[Any], condition: str | Callable[[Any], str], task: str | None) -> list[Item]:
    """Every item is checked before any work starts."""
    is_table = hasattr(items, "columns")
    if is_table or isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        advice = "; pass its rows, as from to_dict('records')" if is_table else ""
        raise InvalidValueError(f"items is a list or another iterable of items, not a {type(items).__name__}{advice}")
    found: list[Item] = []
    for number, item in enumerate(items):
        if number == MAX_ITEMS:
            raise TooLargeError(f"a fan-out takes at most {MAX_ITEMS:,} items; split them over several")
        text = to_text(item)
        objective = scrub("\n\n".join(filter(None, (task, prompt("item", item=to_text([item])[1:-1])))))
        try:
            if len(objective) > MAX_OBJECTIVE_CHARS:
                raise TooLargeError(f"it has {len(objective):,} characters and the limit is {MAX_OBJECTIVE_CHARS:,}")
            own = condition(item) if callable(condition) else check_condition(condition).replace("{item}", text)
            found.append(Item(check_condition(own), objective))
        except (InvalidValueError, TooLargeError) as error:
            raise type(error)(f"item {number}: {error}") from None
    return found


async def fan_out(tree: "Tree", request: WorkRequest) -> WorkResult | Park:
    settings, id = tree.settings, request.execution_id
    limits = Limits(settings.item_attempts, settings.item_turns)
    grant = _within(tree.crew.goal_grant(settings), request.grant)
    unreserved = Spawner(max_depth=tree.spawner.max_depth, concurrency=settings.concurrency)

    def wait_for_one(started: int, running: int) -> Park:
        return Park(f"{started} of {settings.items} items started", wait=Wait(children_below=running))

    def start_some(tx: Tx) -> WorkResult | Park | None:
        moves, started = request.stage.moves(tx), spawns.count(tx, id)
        root, items = moves.load(id), journal.read(tx, id, started, _ITEMS_PER_COMMIT)
        running = tables.count_open_children(tx, id, MAX_ITEMS) if items else 0
        most = _affordable(accounts.account(tx, id), started - running, running)
        for number, item in enumerate(items, started):
            assert isinstance(item, Item)
            if running >= most:
                return wait_for_one(number, running)
            # A reservation guards an item against others, so one that is alone goes without rather than not at all.
            spawner = tree.spawner if running else unreserved
            try:
                spawner.admit(moves, root, SubGoal(item.task, item.condition), str(number), like=(limits, grant))
            except SpawnRefusedError as refusal:
                if running:
                    return wait_for_one(number, running)
                return Park(f"{refusal.details.get('limit', 'max_tokens')} is used up before item {number}")
            running += 1
        if items:
            return None
        if tables.count_open_children(tx, id, 1):
            return Park(f"all {settings.items} items started", wait=Wait(children_below=1))
        return WorkResult(tables.count_children(tx, id, Status.COMPLETED))

    while (outcome := await request.stage.write(start_some)) is None:
        pass
    return outcome


def _within(grant: Grant, root: Grant) -> Grant:
    """The agent that resumes a run may have tools that the run did not begin with."""
    allowed = root.hand_on or frozenset()
    return Grant(allowed.intersection(grant.actions or ()), allowed.intersection(grant.hand_on or ()))


def _affordable(pool: accounts.Account, finished: int, running: int) -> float:
    """How many items may be under way, for the budget to finish them at the mean cost so far. At least one."""
    axes = (pool.max_tokens, pool.spent_tokens), (pool.max_cost, pool.spent_cost)
    paid_for = running / 2  # An item that is under way is taken to be half done.
    done = finished + paid_for
    fitting = [(ceiling - spent) * done / spent + paid_for for ceiling, spent in axes if ceiling and spent]
    return max(1, math.floor(min(fitting))) if fitting and finished else math.inf


async def sum_up(tree: "Tree", request: DecisionRequest) -> Decision:
    total, proven = tree.settings.items or 0, request.work.value
    if proven == total:
        return Decision(Action.COMPLETE, f"all {total} items are proven")
    return Decision(Action.FAIL, f"{total - proven} of {total} items were not proven")
