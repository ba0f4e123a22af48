"""Giving each call of the model's latest turn exactly one result."""

import asyncio
from collections import ChainMap
from functools import cache
from itertools import groupby
from typing import Any

import msgspec

from goalagent.agent.assignment import Assignment
from goalagent.agent.builtin import RUN_COMMAND
from goalagent.agent.entries import Asked, Resting, Returned
from goalagent.agent.events import ToolFinished, ToolStarted
from goalagent.agent.tool import Tool, ToolContext
from goalagent.base.calls import finish
from goalagent.base.errors import LeaseLostError, LimitReachedError, ToolError, describe
from goalagent.base.prompts import prompt
from goalagent.base.text import as_reason, clip, one_line, scrub
from goalagent.base.values import Json, encode, json_copy
from goalagent.continuation.handlers import Park
from goalagent.continuation.records import Block, Execution, Wait
from goalagent.orchestration.spawner import DELEGATE

ASK_USER = "ask_user"
APPROVAL = "approval"
QUESTION = "question"
MAX_RESULT_CHARS = 1_000_000
GRACE_SECONDS = 2
_NO_CONTEXT = ToolContext()


@cache
def ask_user_tool() -> Tool:
    def ask_user(question: str) -> None:
        """A turn answers this call itself."""

    return Tool(ask_user, description=prompt("ask_user"))


def pending_calls(goal: Execution) -> list[dict[str, Json]]:
    """The calls that a goal holds for a person. An evaluator's block may be of the same kind, but ends the attempt."""
    return goal.block.data if goal.block and goal.block.kind == APPROVAL and goal.current_attempt else []


def is_always_held(job: Assignment, name: str) -> bool:
    """Whether every call to this tool waits for a person, whatever its arguments."""
    tool = job.kit.tools.get(name)
    return tool is not None and (tool.approval is True or name in job.approve)


class _Call(msgspec.Struct, frozen=True):
    index: int
    tool: Tool
    arguments: dict[str, Any]


def _groups(calls: list[_Call]) -> list[list[_Call]]:
    """The calls that run code, in the groups in which they start."""
    running = (call for call in calls if call.tool.name not in (DELEGATE, ASK_USER))
    return [list(group) for _, group in groupby(running, lambda call: call.index if call.tool.exclusive else None)]


class Turn:
    """Calls run in groups: an exclusive one alone, and other neighbours side by side. Those that wait go last.

    A group's results are committed before the next group starts. So after a crash, only the first group that lacks a
    result can have started, and no call needs a commit of its own to say that it has.
    """

    def __init__(self, assignment: Assignment, *, resumed: bool) -> None:
        self._job, self._journal, self._talk = assignment, assignment.journal, assignment.journal.talk
        self._calls, self._position = self._talk.calls, self._talk.calls_at
        self._broken_predicates: list[str] = []
        self._in_doubt = resumed and not self._talk.resting

    async def finish(self) -> Park | None:
        try:
            return await self._finish()
        finally:
            if self._talk.calls and not self._in_doubt and not self._talk.resting:
                self._journal.add(Resting(True))

    async def _finish(self) -> Park | None:
        calls = [
            call
            for index in range(len(self._calls))
            if index not in self._talk.results and (call := self._parse(index))
        ]
        if self._in_doubt:
            calls = self._give_up_cut_off(calls)
        if self._talk.asked or self._job.approve or any(call.tool.approval for call in calls):
            if park := await self._seek_consent(calls):
                return park
            calls = [call for call in calls if not self._denied(call)]
        for group in _groups(calls):
            await self._run_group(group)
        if not self._talk.calls:
            return None
        delegations = [call for call in calls if call.tool.name == DELEGATE]
        questions = [call for call in calls if call.tool.name == ASK_USER]
        return await self._delegate(delegations) or self._ask(questions)

    def _give_up_cut_off(self, calls: list[_Call]) -> list[_Call]:
        """Returns the rest. This comes before consent: a rule may be new, and so is no sign that a call never began."""
        groups = _groups(calls)
        unknown = [call.index for call in groups[0] if not call.tool.repeatable] if groups else []
        for index in unknown:
            self._fail(index, prompt("outcome_unknown"))
        self._in_doubt = False
        return [call for call in calls if call.index not in unknown]

    def _key(self, index: int) -> str:
        return f"{self._job.request.attempt_id}-{self._position}-{index}"

    def _record(self, result: Returned) -> None:
        self._journal.add(result)
        if emit := self._job.emit:
            call = self._calls[result.index]
            emit(ToolFinished(self._journal.id, call.id, call.name, result.content, result.is_error))

    def _fail(self, index: int, text: str) -> None:
        self._record(Returned(index, clip(scrub(text), MAX_RESULT_CHARS), True))

    def _announce(self, call: _Call) -> None:
        if emit := self._job.emit:
            made = self._calls[call.index]
            emit(ToolStarted(self._journal.id, made.id, made.name, json_copy(made.arguments)))

    def _parse(self, index: int) -> _Call | None:
        call, kit, grant = self._calls[index], self._job.kit, self._job.request.grant
        tool = kit.tools.get(call.name)
        if tool is None and self._in_doubt and grant.allows(call.name):  # The code has changed since the crash.
            self._fail(index, prompt("outcome_unknown"))
        elif tool is None or not grant.allows(call.name):
            names = ", ".join(spec.name for spec in kit.offered) or "none"
            self._fail(
                index, prompt("unknown_tool" if tool is None else "not_granted", name=call.name[:80], tools=names)
            )
        else:
            try:
                return _Call(index, tool, tool.parse(call.arguments))
            except Exception as error:  # A validator of the user's may raise anything.
                self._fail(index, f"invalid_subgoal: {error}" if call.name == DELEGATE else describe(error))
        return None

    async def _seek_consent(self, calls: list[_Call]) -> Park | None:
        """No call of a turn starts until every one that needs a person's answer has it."""
        unanswered = [call for call in calls if self._key(call.index) not in self._talk.consents]
        pending = [call for call in unanswered if await self._needs_consent(call)]
        if not pending:
            return None
        shown = [
            {"id": self._key(call.index), "name": call.tool.name, "arguments": self._calls[call.index].arguments}
            for call in pending
        ]
        described = ", ".join(f"{each['name']}({one_line(encode(each['arguments']))})" for each in shown)
        reason = "; ".join([f"approval is needed for {described}", *self._broken_predicates])
        return Park(as_reason(reason), block=Block(APPROVAL, shown))

    async def _needs_consent(self, call: _Call) -> bool:
        """Once a call has been held, only a person releases it, whatever its predicate comes to say."""
        key = self._key(call.index)
        if key in self._talk.asked:
            return True
        try:
            needed = is_always_held(self._job, call.tool.name) or (
                bool(call.tool.approval) and await call.tool.needs_approval(call.arguments, self._context(call, {}))
            )
        except Exception as error:  # A predicate that breaks has not said that the call is harmless.
            needed = True
            self._broken_predicates.append(f"the approval predicate of {call.tool.name} raised {describe(error)}")
        if needed:
            self._journal.add(Asked(key))
        return needed

    def _denied(self, call: _Call) -> bool:
        consent = self._talk.consents.get(self._key(call.index))
        if consent is None or consent.approved:
            return False
        self._fail(call.index, prompt("denied", message=consent.message).strip())
        return True

    async def _run_group(self, group: list[_Call]) -> None:
        self._job.request.stage.go_on()
        if self._talk.resting:
            self._journal.add(Resting(False))
        await self._job.save()
        try:
            await (self._run(group[0]) if len(group) == 1 else self._run_together(group))
        finally:
            # The turn's last result clears both its calls and its results.
            self._in_doubt = bool(self._talk.calls) and any(call.index not in self._talk.results for call in group)

    async def _run_together(self, group: list[_Call]) -> None:
        running = {asyncio.create_task(self._run(call)) for call in group}
        try:
            while running:
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    running.remove(task)
                    task.result()
                if running:
                    await self._job.save()
        finally:
            for task in running:
                task.cancel()
            if running:
                await finish(asyncio.gather(*running, return_exceptions=True))

    def _context(self, call: _Call, notes: dict[str, str]) -> ToolContext:
        execution = self._job.request.stage.execution
        shared_since = execution.created_at.timestamp() if execution.parent_id else None
        context, known = json_copy(self._job.context), ChainMap(notes, self._talk.notes)
        return ToolContext(execution.id, self._key(call.index), context, known, shared_since)

    async def _run(self, call: _Call) -> None:
        """A call that cannot be repeated gets a moment to finish when the work stops, so as not to be half done."""
        workspace = self._job.workspace
        is_command = call.tool.name == RUN_COMMAND and workspace is not None and workspace.shell  # It is ended at once.
        if call.tool.repeatable or is_command:
            return await self._invoke(call)
        running = asyncio.create_task(self._invoke(call))
        try:
            await asyncio.sleep(0)  # A call that has ended by now needs no shield, which takes two turns of the loop.
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            timer = running.get_loop().call_later(GRACE_SECONDS, running.cancel)
            await finish(asyncio.gather(running, return_exceptions=True))
            timer.cancel()
            raise

    async def _invoke(self, call: _Call) -> None:
        notes: dict[str, str] = {}
        context = self._context(call, notes) if call.tool.takes_context else _NO_CONTEXT
        self._announce(call)
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        try:
            text, failed = await call.tool.run(call.arguments, context), False
        except (LeaseLostError, LimitReachedError):
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # A TaskGroup with a failed member leaves a cancellation counted, so the count alone does not tell.
            stopped = isinstance(error, asyncio.CancelledError) or self._job.request.stage.stopping
            if stopped and task.cancelling() > cancellations:
                raise asyncio.CancelledError from error
            text, failed = str(error) if isinstance(error, ToolError) else describe(error), True
        kept = notes and {scrub(str(key)): scrub(str(value)) for key, value in notes.items()}
        content = clip(scrub(text), MAX_RESULT_CHARS)
        self._record(Returned(call.index, content, failed, kept or None, exclusive=bool(kept) and call.tool.exclusive))

    async def _delegate(self, calls: list[_Call]) -> Park | None:
        if not calls:
            return None
        self._job.request.stage.go_on()
        await self._job.save()
        if not self._talk.resting:
            for call in calls:
                self._announce(call)
        asked = {call.index: (self._key(call.index), call.arguments) for call in calls}
        results = await self._job.delegation.pursue(self._job.request.stage, asked)
        for result in results:
            self._record(result)
        if unfinished := len(calls) - len(results):
            return Park(f"waiting for {unfinished} sub-goal{'s' * (unfinished > 1)}", wait=Wait(children_below=1))
        return None

    def _ask(self, calls: list[_Call]) -> Park | None:
        if not calls:
            return None
        # Only a message that came after the question was shown can be its answer.
        key = f"{self._key(calls[0].index)}?"
        if key not in self._talk.asked:
            self._journal.add(Asked(key))
        if (position := self._talk.asked[key]) == len(self._talk.heard):
            question = "\n".join(call.arguments["question"] for call in calls)
            return Park(as_reason(f"the agent asks: {question}"), block=Block(QUESTION, question))
        answer = self._talk.heard[position]  # One message answers all the questions that were shown together.
        for call in calls:
            self._record(Returned(call.index, answer, heard=position if call is calls[0] else None))
        return None
