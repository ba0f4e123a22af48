"""The options that a run began with. They are stored, so that any process can go on with it."""

import msgspec

from goalagent.base.values import Json
from goalagent.continuation.records import DEFAULT_MAX_ATTEMPTS
from goalagent.goal.checks import CHECK_TIMEOUT_SECONDS, Check, JUnitCheck, SchemaCheck
from goalagent.models.model import Price
from goalagent.orchestration.ledger import Amount
from goalagent.workspace.workspace import Workspace

DEFAULT_MAX_TOKENS = 10_000_000
DEFAULT_MAX_COST = 10.0


class StoredCheck(msgspec.Struct, frozen=True, omit_defaults=True):
    """Exactly one is set. Of a function only the name can be stored, so it must be given again on resume."""

    command: str | None = None
    junit: JUnitCheck | None = None
    schema: SchemaCheck | None = None
    function: str | None = None

    @classmethod
    def of(cls, check: Check) -> "StoredCheck":
        match check:
            case str():
                return cls(command=check)
            case JUnitCheck():
                return cls(junit=check)
            case SchemaCheck():
                return cls(schema=check)
        return cls(function=getattr(check, "__name__", type(check).__name__))


class NamedRecipe(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A `NamedAgent` that holds no code. It is also one table of an agents file."""

    description: str = ""
    model: str | None = None
    instructions: str = ""
    tools: tuple[str, ...] | None = None
    judge: str | None = None
    max_attempts: int = DEFAULT_MAX_ATTEMPTS
    max_turns: int | None = None
    max_tokens: int | None = None
    context_window: int | None = None


class Recipe(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to build again an `Agent` that holds no code of its user's."""

    model: str | None = None
    judge: str | None = None
    instructions: str = ""
    hand_on: tuple[str, ...] = ()
    agents: dict[str, NamedRecipe] = {}
    prices: dict[str, Price] = {}
    context_window: int | None = None
    worker: str | None = None
    """An outside worker's `source`."""
    tool_sources: tuple[str, ...] = ()


class Shift(msgspec.Struct, frozen=True, array_like=True):
    """The snapshot with which a run began, under which its edits are kept, and whether it has laid down its work."""

    snapshot: str
    resting: bool = False


class Settings(msgspec.Struct, frozen=True, omit_defaults=True):
    task: str | None = None
    checks: tuple[StoredCheck, ...] = ()
    check_timeout: float = CHECK_TIMEOUT_SECONDS
    check_folder: str | None = None
    """Where command checks run, if there is no workspace."""
    output_schema: dict[str, Json] | None = None
    context: Json = None
    after: str | None = None
    items: int | None = None
    """How many items a fan-out has. The options for a goal then apply to each item."""
    items_digest: str = ""
    item_attempts: int = DEFAULT_MAX_ATTEMPTS
    item_turns: int | None = None

    judged: bool = True
    approve: frozenset[str] = frozenset()
    unattended: bool = False
    max_time: float | None = None
    needs_price: bool = False
    max_depth: int = 3
    concurrency: int | None = 16
    reservation: Amount | None = None

    workspace: Workspace | None = None
    project_instructions: str = ""
    shift: Shift | None = None
    """One, from when a run that may write has begun."""

    recipe: Recipe | None = None
    detached: bool = False
    """Whether workers drive the tree, and not the process that asked for it."""

    @property
    def check_workspace(self) -> Workspace | None:
        """Where command checks run."""
        return self.workspace or (Workspace(self.check_folder) if self.check_folder else None)
