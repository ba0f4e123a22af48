"""Creating children under limits: of authority, depth, number and budget."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from goalagent.base.clock import Clock, utc_now
from goalagent.base.errors import AlreadyExistsError, InvalidValueError, NotFoundError, SpawnRefusedError, TooLargeError
from goalagent.base.values import check_count, check_label, encode, to_nanodollars
from goalagent.continuation import tables
from goalagent.continuation.moves import Moves
from goalagent.continuation.records import TERMINAL, Execution, Grant, HandlerRef, Limits, Status, as_names, check_kind
from goalagent.goal.state import Setup, prepare
from goalagent.orchestration import accounts, spawns
from goalagent.orchestration.engine import Engine
from goalagent.orchestration.ledger import Amount, Ledger
from goalagent.orchestration.spawns import ChildResult, Spawn, SubGoal
from goalagent.store.store import StoreLike, as_store
from goalagent.store.transaction import Tx

DELEGATE = "delegate_subgoal"
MAX_OBJECTIVE_CHARS = 200_000

_DEFAULT_LIMITS = Limits()
_log = logging.getLogger("goalagent")


@dataclass(frozen=True, slots=True)
class AgentProfile:
    """A kind of child. Refs that are left out are the parent's; `actions` and `max_tokens` are the most it may have."""

    worker: HandlerRef | None = None
    controller: HandlerRef | None = None
    limits: Limits = field(default_factory=Limits)
    actions: frozenset[str] | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, ref in (("worker", self.worker), ("controller", self.controller)):
            if ref is not None:
                check_kind(ref, HandlerRef, name)
        check_kind(self.limits, Limits, "limits")
        check_count(self.max_tokens, "max_tokens")
        if self.actions is not None:
            object.__setattr__(self, "actions", as_names(self.actions, "actions"))


class Spawner:
    """Turns one goal into a tree. All its state is in the store, so it is safe across tasks, processes and restarts.

    A root is at depth 0, and `max_depth` is the deepest allowed. `concurrency` caps a root's unfinished descendants,
    and `None` lifts the cap. `reservation`, in tokens or as an `Amount`, is set aside for each child. An `Agent`
    supplies the store when it is left out.
    """

    def __init__(
        self,
        store: StoreLike = None,
        ledger: Ledger | None = None,
        *,
        agents: Mapping[str, AgentProfile] | None = None,
        max_depth: int = 3,
        concurrency: int | None = 16,
        reservation: int | Amount | None = None,
        clock: Clock | Callable[[], datetime] = utc_now,
    ) -> None:
        if max_depth is None:
            raise InvalidValueError("max_depth must be a whole number; 0 allows no children")
        check_count(max_depth, "max_depth", least=0)
        check_count(concurrency, "concurrency")
        if not isinstance(reservation, Amount | None):
            check_count(reservation, "reservation")
            reservation = Amount(reservation)
        if ledger is not None:
            check_kind(ledger, Ledger, "ledger")
        self.store = as_store(store) if store is not None else ledger.store if ledger else None
        self.ledger = ledger or (Ledger(self.store) if self.store else None)
        self.agents = dict(agents or {})
        self.max_depth, self.concurrency, self.reservation = max_depth, concurrency, reservation
        self._engine = Engine(self.store, clock=clock) if self.store else None
        self._enqueue: Callable[[str], Any] | None = None

    def set_enqueue(self, enqueue: Callable[[str], Any]) -> None:
        """Bind the function that hands a child's id to whatever runs it. It may get an id twice.

        It is called on the event loop, so it can put to an `asyncio.Queue` or start a task, and must not block.
        """
        if not callable(enqueue):
            raise InvalidValueError(f"enqueue must be a function of a child's id, not {enqueue!r:.80}")
        self._enqueue = enqueue

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise InvalidValueError("this Spawner has no store: pass one, or give the spawner to an Agent")
        return self._engine

    async def spawn(self, parent_id: str, goal: SubGoal, *, key: str) -> str:
        """Check, reserve and create a child in one transaction, and return its id. A repeated `key` finds the same one.

        Raises `SpawnRefusedError`, leaving nothing behind, or `AlreadyExistsError` if the key made another sub-goal.
        """
        check_kind(goal, SubGoal, "goal")
        check_label(key, "the key")
        self._bound_enqueue()
        spawn = await self.engine.control(parent_id, lambda moves, parent: self.admit(moves, parent, goal, key))
        await self._deliver(spawn.id)
        return spawn.id

    def _bound_enqueue(self) -> Callable[[str], Any]:
        if self._enqueue is None:
            raise InvalidValueError("call set_enqueue before spawning, or nothing would run the child")
        return self._enqueue

    async def _deliver(self, id: str) -> bool:
        try:
            handed = self._bound_enqueue()(id)
            if inspect.isawaitable(handed) and not asyncio.isfuture(handed):  # A task is the child's own run.
                await handed
        except Exception:
            _log.warning("the child %s exists but was not enqueued; Spawner.recover delivers it", id, exc_info=True)
            return False
        return True

    async def recover(self) -> list[str]:
        """Enqueue every child that is ready to run, and return the ids that were delivered."""
        self._bound_enqueue()
        return [id for id in await self.engine.store.read(tables.ready_children, large=True) if await self._deliver(id)]

    async def poll(self, ids: Iterable[str]) -> tuple[list[ChildResult], bool]:
        """One result for each id, in order, and whether all are terminal. It changes nothing."""
        if isinstance(ids, str):
            raise InvalidValueError(f"poll takes a list of ids, not the one id {ids!r:.140}")
        ids = list(ids)
        results = await self.engine.store.read(lambda tx: [result_of(tx, id) for id in ids], large=len(ids) > 50)
        return results, all(result.status in TERMINAL for result in results)

    async def subgoal(self, id: str) -> SubGoal:
        """What a child was asked to do. Its work input holds the condition, and not the objective."""
        spawn = await self.engine.store.read(lambda tx: spawns.find(tx, id) if tables.could_be_id(id) else None)
        if spawn is None:
            raise NotFoundError(f"there is no sub-goal with the id {id!r:.140} in this store")
        return spawn.goal

    def admit(
        self, moves: Moves, parent: Execution, goal: SubGoal, key: str, *, like: tuple[Limits, Grant] | None = None
    ) -> Spawn:
        """`spawn`, inside a transaction. Nothing is written before the last refusal has been passed.

        `like` gives the limits and grant of a child that the user has asked for, and not its parent.
        """
        tx, id = moves.tx, spawns.child_id(parent, key)
        if known := spawns.find(tx, id):
            if known.goal != goal:
                raise AlreadyExistsError(f"{parent.id} has already used the key {key!r} for another sub-goal")
            return known
        if parent.status in TERMINAL or parent.status is Status.CANCEL_REQUESTED:
            raise SpawnRefusedError("parent_closed", f"the goal {parent.id} is {parent.status}; stop working on it")
        if not parent.grant.allows(DELEGATE):
            raise SpawnRefusedError("not_allowed", f"this goal was not granted {DELEGATE}; do this part yourself")
        lineage = spawns.find(tx, parent.id) if parent.parent_id else None
        profile, setup = self._check_subgoal(tx, parent, goal)
        self._check_room(tx, parent)
        cap = min((each for each in (goal.max_tokens, profile and profile.max_tokens) if each), default=None)
        spender = self._check_budget(tx, parent, goal.max_tokens, cap)

        asked = goal.actions if goal.actions is not None or profile is None else profile.actions
        grant = parent.grant.narrow(asked)
        if profile:
            grant = grant.narrow(profile.actions)
        withheld = tuple(sorted(name for name in asked or () if not grant.allows(name)))
        agent = goal.agent or (lineage.agent if lineage else None)
        limits, grant = like or (self.agents[agent].limits if agent in self.agents else _DEFAULT_LIMITS, grant)
        worker, controller = profile and profile.worker, profile and profile.controller
        moves.create(
            id,
            parent.target,
            worker or parent.worker,
            controller or parent.controller,
            setup.controller_state,
            setup.work_input,
            limits,
            grant,
            parent=parent,
        )
        spawn = Spawn(id, goal, agent, withheld)
        spawns.add(tx, parent.id, spawn)
        if spender:
            accounts.open_share(tx, id, spender, cap, *self._reservation(cap))
        return spawn

    def _check_subgoal(self, tx: Tx, parent: Execution, goal: SubGoal) -> tuple[AgentProfile | None, Setup]:
        try:
            if not isinstance(goal.objective, str) or not goal.objective.strip():
                raise InvalidValueError("the objective is blank; say what the child is to do")
            if len(goal.objective) > MAX_OBJECTIVE_CHARS:
                raise TooLargeError(
                    f"the objective has {len(goal.objective):,} characters and the limit is {MAX_OBJECTIVE_CHARS:,}; "
                    "shorten it"
                )
            if goal.actions is not None:
                as_names(goal.actions, "actions")
            check_count(goal.max_tokens, "max_tokens")
            setup = prepare(goal.objective if goal.condition is None else goal.condition)
            encode((goal.objective, goal.condition, goal.actions))
        except UnicodeEncodeError:
            raise SpawnRefusedError("invalid_subgoal", "the sub-goal is not valid Unicode; write it again") from None
        except (InvalidValueError, TooLargeError) as error:
            raise SpawnRefusedError("invalid_subgoal", str(error)) from None
        if goal.agent is not None and not (isinstance(goal.agent, str) and goal.agent in self.agents):
            choices = f"choose one of {', '.join(self.agents)}, or leave it out" if self.agents else "leave it out"
            details = {"agents": list(self.agents)}
            raise SpawnRefusedError(
                "invalid_subgoal", f"there is no agent called {goal.agent!r:.80}; {choices}", details
            )
        objective, ancestor = _folded(goal.objective), parent
        while True:
            spawn = spawns.find(tx, ancestor.id) if ancestor.parent_id else None
            state = ancestor.controller_state
            condition = state.get("condition") if isinstance(state, dict) else None
            if objective in (_folded(condition), _folded(spawn and spawn.goal.objective)):
                raise SpawnRefusedError(
                    "invalid_subgoal",
                    "that is the objective of this goal or of one above it; "
                    "do the work yourself, or delegate a narrower part",
                    {"ancestor": ancestor.id},
                )
            if ancestor.parent_id is None:
                return self.agents.get(goal.agent or ""), setup
            ancestor = tables.load(tx, ancestor.parent_id)

    def _check_room(self, tx: Tx, parent: Execution) -> None:
        if parent.depth >= self.max_depth:
            raise SpawnRefusedError(
                "depth_exceeded",
                f"a child would be at depth {parent.depth + 1} and the limit is {self.max_depth}; "
                "do this part yourself",
                {"depth": parent.depth + 1, "max_depth": self.max_depth},
            )
        if self.concurrency and (running := tables.count_open_descendants(tx, parent.root_id)) >= self.concurrency:
            raise SpawnRefusedError(
                "at_capacity",
                f"{running} of {self.concurrency} children are running; wait for one or do this part yourself",
                {"running": running, "concurrency": self.concurrency},
                retryable=running > parent.depth,  # Its own ancestors cannot finish before it does.
            )

    def _reservation(self, cap: int | None) -> tuple[int, int]:
        amount = self.reservation
        return (min(amount.tokens, cap or amount.tokens), to_nanodollars(amount.cost)) if amount else (0, 0)

    def _check_budget(self, tx: Tx, parent: Execution, asked: int | None, cap: int | None) -> accounts.Spender | None:
        spender = accounts.spender_of(tx, parent)
        if spender is None:
            if self.reservation or cap:
                raise InvalidValueError("a reservation or a token cap needs a pool: create the root with pool=")
            return None
        tx.lock(spender.scopes[0])
        scopes = [accounts.account(tx, id) for id in spender.scopes]
        left = min((each.max_tokens - each.spent_tokens for each in scopes if each.max_tokens), default=None)
        if left is not None and (asked or 1) > left:
            raise SpawnRefusedError(
                "budget_exhausted",
                f"{max(0, left):,} tokens remain"
                + (f", and max_tokens asks for {asked:,}; ask for less or leave it out" if asked else "; finish up"),
                {"requested": asked, "available": max(0, left)},
            )
        pool, (tokens, cost) = scopes[0], self._reservation(cap)
        for limit, wanted, ceiling, spent, taken in (
            ("max_tokens", tokens, pool.max_tokens, pool.spent_tokens, pool.held_tokens + pool.reserved_tokens),
            ("max_cost", cost, pool.max_cost, pool.spent_cost, pool.held_cost + pool.reserved_cost),
        ):
            if ceiling is not None and (wanted or spent >= ceiling) and spent + taken + max(wanted, 1) > ceiling:
                show: Callable[[int], str] = accounts.dollars if limit == "max_cost" else "{:,} tokens".format
                kept = sum(each[limit == "max_cost"] for each in _reservations_above(tx, parent))
                free, retryable = max(0, ceiling - spent - taken), spent + kept + max(wanted, 1) <= ceiling
                amounts = {"requested": wanted, "available": free, "ceiling": ceiling}
                raise SpawnRefusedError(
                    "budget_exhausted",
                    f"a child needs {show(wanted)} reserved, and {show(free)} of {show(ceiling)} are free; "
                    + ("wait for a child to finish or do this part yourself" if retryable else "do this part yourself"),
                    {name: n / 1e9 if limit == "max_cost" else n for name, n in amounts.items()} | {"limit": limit},
                    retryable,
                )
        return spender


def _reservations_above(tx: Tx, parent: Execution) -> Iterator[tuple[int, int]]:
    """What a would-be child's ancestors have reserved. No sibling's ending frees that."""
    while parent.parent_id:
        yield accounts.reserved_by(tx, parent.id)
        parent = tables.load(tx, parent.parent_id)


def _folded(text: object) -> str | None:
    return "".join(text.casefold().split()).rstrip(".") if isinstance(text, str) else None


def result_of(tx: Tx, id: str) -> ChildResult:
    child, spawn = tables.load(tx, id), spawns.find(tx, id)
    work = next((each.work for each in (child.current_attempt, child.last_attempt) if each and each.work), None)
    return ChildResult(
        id,
        child.status,
        child.reason,
        child.output,
        work and work.value,
        tables.subtree_usage(tx, child),
        child.status in (Status.FAILED, Status.CANCELLED),
        spawn.withheld if spawn else (),
    )
