"""All that one stage of work on a goal has to go on."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from goalagent.agent.delegation import Delegation
from goalagent.agent.events import Emit
from goalagent.agent.journal import Journal
from goalagent.agent.tool import Tool
from goalagent.base.schemas import Shape
from goalagent.base.values import Json
from goalagent.continuation.handlers import WorkRequest
from goalagent.models.messages import ToolSpec
from goalagent.models.model import Price
from goalagent.orchestration.meter import Meter, Spare
from goalagent.workspace.workspace import Workspace


@dataclass(frozen=True, slots=True)
class Kit:
    """A system prompt and tools. They stay the same for a whole goal, so provider caches keep hitting.

    `tools` is what there is code for, and `offered` what the model is told of. The grant decides what may be called.
    """

    system: str
    tools: Mapping[str, Tool]
    offered: tuple[ToolSpec, ...]
    digest: str
    size: int
    prices: Mapping[str, Price]
    """What the user gave, for the models of an outside worker."""


@dataclass(frozen=True, slots=True)
class Assignment:
    """`verdict_room` is the budget to leave for judging so many bytes of evidence. `survey` digests the workspace."""

    request: WorkRequest
    kit: Kit
    journal: Journal
    meter: Meter
    delegation: Delegation
    verdict_room: Callable[[int], Spare]
    survey: Callable[[], Awaitable[str]]
    output: Shape | None = None
    context: Json = None
    approve: frozenset[str] = frozenset()
    emit: Emit = None
    workspace: Workspace | None = None

    async def save(self) -> None:
        """Commit the journal now, where no hold or settlement is about to."""
        if self.journal.unsaved:
            await self.request.stage.write(self.journal.flush)
