"""A goal's work stage: tell the worker where things stand, and let it work."""

from dataclasses import replace
from typing import cast

from goalagent.agent.assignment import Assignment
from goalagent.agent.entries import FirstChecks, Told
from goalagent.agent.loop import Loop
from goalagent.agent.session import OutsideWorker, Session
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

_FEEDBACK_CHARS = 20_000


async def work(pursuit: Pursuit, request: WorkRequest) -> WorkResult | Park:
    tree, journal = pursuit.tree, pursuit.journal
    settings, meter = tree.settings, pursuit.meter(request.stage)

    async def survey() -> str:
        return digest_of(await shifts.changes(settings), [])

    with pursuit.on(request.stage, meter):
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
            tree.crew.kit(pursuit.agent, settings, request.grant, pursuit.depth < settings.max_depth),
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
            return await Session(assignment, tree.comes_to_rest).run(cast(OutsideWorker, worker))
        return await Loop(assignment, worker).run()


async def _opening(pursuit: Pursuit, given: WorkInput) -> str:
    parts = [prompt("goal", condition=given.condition)]
    if pursuit.task and pursuit.task.strip() != given.condition:
        parts.append(prompt("task", task=pursuit.task))
    if pursuit.checks and pursuit.tree.settings.items is None:
        first = await pursuit.checked(None, []).run_checks(commands_only=True)
        pursuit.journal.add(FirstChecks(tuple(first)))
        if (model := pursuit.role.model) and model.profile.compact:  # A small model takes a traceback for its task.
            first = [replace(each, output=each.output.rstrip().rpartition("\n")[2]) for each in first]
        if first:
            parts += prompt("first_checks", names=", ".join(f"`{each.name}`" for each in first)), failure_report(first)
    if pursuit.output:
        parts.append(prompt("output", schema=encode(pursuit.output.schema)))
    return "\n\n".join(filter(None, parts))
