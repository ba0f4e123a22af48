"""A goal's work stage: tell the worker where things stand, and let it work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from goalagent.agent.assignment import Assignment, Kit
from goalagent.agent.builtin import RUN_COMMAND, current_author
from goalagent.agent.entries import FirstChecks, Told
from goalagent.agent.loop import Loop
from goalagent.agent.session import OutsideWorker, Session
from goalagent.agent.tool import Tool, ToolContext
from goalagent.base.prompts import prompt
from goalagent.base.text import clip, scrub
from goalagent.base.values import encode
from goalagent.continuation.handlers import Park, WorkRequest
from goalagent.continuation.records import WorkResult
from goalagent.goal.checks import failure_report
from goalagent.goal.evidence import as_text
from goalagent.goal.state import WorkInput, decode_work_input
from goalagent.runtime import shifts
from goalagent.runtime.pursuit import Pursuit, digest_of
from goalagent.runtime.settings import Settings

_FEEDBACK_CHARS = 20_000


async def work(pursuit: Pursuit, request: WorkRequest) -> WorkResult | Park:
    tree, journal = pursuit.tree, pursuit.journal
    settings, meter = tree.settings, pursuit.meter(request.stage)

    async def survey() -> str:
        return digest_of(await shifts.changes(settings), [])

    with pursuit.on(request.stage, meter), _as_author(settings):
        if journal.talk.attempt < request.attempt:
            given = decode_work_input(request.input)
            if journal.talk.attempt:
                feedback = clip(as_text(given.feedback), min(_FEEDBACK_CHARS, journal.talk.shown_chars))
                text = prompt("feedback", reason=given.reason, feedback=feedback)
                journal.add(Told(scrub(text), "feedback", request.attempt))
            else:
                journal.add(Told(scrub(await _opening(pursuit, given)), "goal", request.attempt))
        assignment = Assignment(
            request,
            _watched(
                pursuit, tree.crew.kit(pursuit.agent, settings, request.grant, pursuit.depth < settings.max_depth)
            ),
            journal,
            meter,
            tree.delegation,
            pursuit.verdict_room,
            survey,
            pursuit.output,
            settings.context,
            settings.approve,
            tree.emit,
            settings.workspace,
        )
        worker = pursuit.role.worker
        if hasattr(worker, "attempt"):
            async with shifts.watching(settings):
                return await Session(assignment, tree.comes_to_rest).run(cast(OutsideWorker, worker))
        return await Loop(assignment, worker).run()


@contextmanager
def _as_author(settings: Settings) -> Iterator[None]:
    workspace = settings.workspace
    token = current_author.set((workspace.root, settings.shift.snapshot) if workspace and settings.shift else None)
    try:
        yield
    finally:
        current_author.reset(token)


def _watched(pursuit: Pursuit, kit: Kit) -> Kit:
    """A command or a tool of the user's may write anywhere in the workspace."""
    settings = pursuit.tree.settings
    if not settings.shift:
        return kit
    names = kit.tools.keys() & {RUN_COMMAND, *pursuit.tree.crew.tools}
    return replace(kit, tools={**kit.tools, **{name: _WatchedTool(kit.tools[name], settings) for name in names}})


class _WatchedTool(Tool):
    def __init__(self, tool: Tool, settings: Settings) -> None:
        vars(self).update(vars(tool))
        self._tool, self._settings = tool, settings

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> str:
        async with shifts.watching(self._settings):
            return await self._tool.run(arguments, context)


async def _opening(pursuit: Pursuit, given: WorkInput) -> str:
    parts = [prompt("goal", condition=given.condition)]
    if pursuit.task and pursuit.task.strip() != given.condition:
        parts.append(prompt("task", task=pursuit.task))
    if pursuit.checks and pursuit.tree.settings.items is None:
        async with shifts.watching(pursuit.tree.settings, check=True):
            first = await pursuit.checked(None, []).run_checks(commands_only=True)
        await shifts.put_back_protected(pursuit.tree.settings, pursuit.tree.notify)
        pursuit.journal.add(FirstChecks(tuple(first)))
        if (model := pursuit.role.model) and model.profile.compact:  # A small model takes a traceback for its task.
            first = [replace(each, output=each.output.rstrip().rpartition("\n")[2]) for each in first]
        if first:
            parts += prompt("first_checks", names=", ".join(f"`{each.name}`" for each in first)), failure_report(first)
    if pursuit.output:
        parts.append(prompt("output", schema=encode(pursuit.output.schema)))
    return "\n\n".join(filter(None, parts))
