"""The root of a fan-out. It calls no model: it starts one goal for each item, as slots come free."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from goalagent.agent import journal
from goalagent.agent.entries import Item
from goalagent.base.errors import InvalidValueError, SpawnRefusedError, TooLargeError
from goalagent.base.prompts import prompt
from goalagent.base.schemas import to_text
from goalagent.base.text import as_reason, scrub
from goalagent.continuation import tables
from goalagent.continuation.handlers import Action, Decision, DecisionRequest, Park, WorkRequest
from goalagent.continuation.records import Limits, Status, Wait, WorkResult
from goalagent.goal.state import check_condition
from goalagent.orchestration import spawns
from goalagent.orchestration.spawner import MAX_OBJECTIVE_CHARS
from goalagent.orchestration.spawns import SubGoal
from goalagent.store.transaction import Tx

if TYPE_CHECKING:
    from goalagent.runtime.tree import Tree

MAX_ITEMS = 100_000
_ITEMS_PER_COMMIT = 50


def items_of(items: Iterable[Any], condition: str | Callable[[Any], str], task: str | None) -> list[Item]:
    """Every item is checked before any work starts."""
    if isinstance(items, str | bytes | dict) or not isinstance(items, Iterable):
        raise InvalidValueError(f"items is a list or another iterable of items, not a {type(items).__name__}")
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
    grant = tree.crew.goal_grant(settings)

    def start_some(tx: Tx) -> WorkResult | Park | None:
        moves, started = request.stage.moves(tx), spawns.count(tx, id)
        root, items = moves.load(id), journal.read(tx, id, started, _ITEMS_PER_COMMIT)
        for number, item in enumerate(items, started):
            assert isinstance(item, Item)
            goal = SubGoal(item.task, item.condition)
            try:
                tree.spawner.admit(moves, root, goal, str(number), like=(limits, grant))
            except SpawnRefusedError as refusal:
                if running := tables.count_open_children(tx, id, MAX_ITEMS):
                    return Park(f"{number} of {settings.items} items started", wait=Wait(children_below=running))
                limit = refusal.details.get("limit", "max_tokens")
                return Park(as_reason(f"{limit} is used up before item {number}: {refusal.message.partition(';')[0]}"))
        if items:
            return None
        if tables.count_open_children(tx, id, 1):
            return Park(f"all {settings.items} items started", wait=Wait(children_below=1))
        return WorkResult(tables.count_children(tx, id, Status.COMPLETED))

    while (outcome := await request.stage.write(start_some)) is None:
        pass
    return outcome


async def sum_up(tree: "Tree", request: DecisionRequest) -> Decision:
    total, proven = tree.settings.items or 0, request.work.value
    if proven == total:
        return Decision(Action.COMPLETE, f"all {total} items are proven")
    return Decision(Action.FAIL, f"{total - proven} of {total} items were not proven")
