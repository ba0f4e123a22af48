"""How a whole tree comes to rest, and how it goes on. Each of these is one transaction."""

from goalagent.base.text import as_reason
from goalagent.continuation import tables
from goalagent.continuation.moves import Moves
from goalagent.continuation.records import IN_STAGE, TERMINAL, Activation, Block, Execution, Phase, Status
from goalagent.continuation.transitions import TRANSITIONS
from goalagent.store.transaction import Tx

SUBGOAL = "subgoal"
_WORST_FIRST = (Status.BLOCKED, Status.INTERRUPTED, Status.LIMITED, Status.PAUSED)


def is_active(execution: Execution) -> bool:
    """Whether it will move without anyone's help: it is running, is ready to, or waits for a time."""
    if execution.status is Status.WAITING:
        return bool(execution.wait and execution.wait.not_before)
    return execution.status is Status.READY or execution.status in IN_STAGE


def awaits_resume(execution: Execution) -> bool:
    """Whether its outside worker has left it for another process to go on with."""
    return execution.status is Status.WAITING and bool(execution.wait and execution.wait.signal_key)


def is_under_way(tx: Tx, id: str) -> bool | None:
    """Whether a goal or any descendant is active, or `None` if the goal has ended."""
    goal = tables.load(tx, id)
    if goal.status in TERMINAL:
        return None
    return is_active(goal) or any(is_under_way(tx, child) for child in tables.open_children(tx, id))


def wake_all(moves: Moves, root: Execution) -> None:
    """Make ready every goal that rests. One whose cause still stands parks again, at no cost."""
    for found in tables.tree(moves.tx, root.id, open_only=True):
        goal = moves.load(found.id)  # Resuming an earlier one may have reached it.
        wake(moves, moves.resume(goal) if goal.status is Status.PAUSED else goal)


def wake(moves: Moves, goal: Execution) -> Execution:
    if awaits_resume(goal):
        return moves.wake(goal, Activation("signal", moves.now))
    if goal.status is Status.INTERRUPTED:
        return moves.apply(goal, "retry_work" if goal.phase is Phase.WORK else "retry_decision", reason="")
    if goal.status is Status.LIMITED:
        # A child's own limits cannot be raised. If one is used up as well, its next stage says so, and that ends it.
        return moves.apply(goal, "top_up", reason="") if goal.parent_id else moves.top_up(goal, goal.limits, "")
    return moves.resolve_block(goal, None) if goal.status is Status.BLOCKED else goal


def settle(moves: Moves, root: Execution) -> list[Execution]:
    """Returns the goals that are active. If there are none, the root is left saying why the tree rests."""
    goals = tables.tree(moves.tx, root.id, open_only=True)
    if active := [goal for goal in goals if is_active(goal)]:
        return active
    if root.status is not Status.WAITING or awaits_resume(root):
        return []
    limited = [goal for goal in goals if goal.status is Status.LIMITED]
    if crowded_out := [goal for goal in limited if goal.passing]:
        # Alone, it can borrow every reservation, so it either gets on or stops for another reason.
        return [wake(moves, min(crowded_out, key=lambda goal: goal.created_at))]
    stopped = [goal for goal in goals if goal.status in _WORST_FIRST]
    cause = min(stopped, key=lambda goal: (_WORST_FIRST.index(goal.status), goal.created_at))
    if cause.status is Status.PAUSED:
        moves.pause(root)
    elif cause.status is Status.LIMITED:
        moves.apply(root, "limit", reason=max(limited, key=lambda goal: goal.updated_at).reason)
    else:
        reason = as_reason(f"{cause.reason} (in the sub-goal {cause.id})")
        if cause.status is Status.BLOCKED:
            moves.apply(root, "block", reason=reason, block=Block(SUBGOAL, cause.id))
        else:
            moves.apply(root, "interrupt", reason=reason)
    return []


def halt(moves: Moves, root: Execution, event: str, reason: str) -> None:
    """Mark a tree whose work has been cut off from outside, with the event `limit` or `interrupt`."""
    if (root.status, event) in TRANSITIONS and root.status not in IN_STAGE:
        moves.apply(root, event, reason=reason)
