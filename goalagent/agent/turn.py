"""Giving each call of the model's latest turn exactly one result."""

import asyncio
from collections import ChainMap
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

from goalagent.agent.assignment import Assignment
from goalagent.agent.entries import Asked, Resting, Returned
from goalagent.agent.events import ToolFinished, ToolStarted
from goalagent.agent.tool import Tool, ToolContext
from goalagent.base.calls import finish
from goalagent.base.errors import LeaseLostError, LimitReachedError, ToolError, describe
from goalagent.base.prompts import prompt
from goalagent.base.text import as_reason, clip, one_line, scrub
from goalagent.base.values import encode, json_copy
from goalagent.continuation.handlers import Park
from goalagent.continuation.records import Block, Wait
from goalagent.orchestration.spawner import DELEGATE

ASK_USER = "ask_user"
APPROVAL = "approval"
QUESTION = "question"
MAX_RESULT_CHARS = 1_000_000
GRACE_SECONDS = 2


@cache
def ask_user_tool() -> Tool:
    def ask_user(question: str) -> None:
        """A turn answers this call itself."""

    return Tool(ask_user, description=prompt("ask_user"))


@dataclass(frozen=True, slots=True)
class _Call:
    index: int
    tool: Tool
    arguments: dict[str, Any]


class Turn:
    """Calls run in groups: an exclusive one alone, and neighbours that are not side by side. Those that wait go last.

    A group's results are committed before the next group starts. So after a crash, only the first group that lacks a
    result can have started, and no call needs a commit of its own to say that it has.
    """

    def __init__(self, assignment: Assignment, *, resumed: bool) -> None:
        self._job, self._journal, self._talk = assignment, assignment.journal, assignment.journal.talk
        self._calls, self._position = self._talk.calls, self._talk.calls_at
        self._doubts: list[str] = []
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
        if park := await self._seek_consent(calls):
            return park
        calls = [call for call in calls if not self._denied(call)]
        ordinary = [call for call in calls if call.tool.name not in (DELEGATE, ASK_USER)]
        for _, group in groupby(ordinary, lambda call: call.index if call.tool.exclusive else None):
            await self._run_group(list(group))
        self._in_doubt = False
        if len(ordinary) == len(calls):
            return None
        return await self._delegate([c for c in calls if c.tool.name == DELEGATE]) or self._ask(
            [c for c in calls if c.tool.name == ASK_USER]
        )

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
                return _Call(index, tool, tool.parse(json_copy(call.arguments)))
            except Exception as error:  # A validator of the user's may raise anything.
                self._fail(index, f"invalid_subgoal: {error}" if call.name == DELEGATE else describe(error))
        return None

    async def _seek_consent(self, calls: list[_Call]) -> Park | None:
        """No call of a turn starts until every one that needs a person's answer has it."""
        unanswered = [call for call in calls if self._key(call.index) not in self._talk.consents]
        pending = [call for call in unanswered if await self._needs_consent(call)]
        if not pending:
            return None
        # A predicate may say yes now where it said no before a crash. Otherwise, nothing can have started.
        if any(call.tool.approval is True or call.tool.name in self._job.approve for call in pending):
            self._in_doubt = False
        shown = [
            {"id": self._key(call.index), "name": call.tool.name, "arguments": self._calls[call.index].arguments}
            for call in pending
        ]
        described = ", ".join(f"{each['name']}({one_line(encode(each['arguments']))})" for each in shown)
        return Park(
            as_reason("; ".join([f"approval is needed for {described}", *self._doubts])), block=Block(APPROVAL, shown)
        )

    async def _needs_consent(self, call: _Call) -> bool:
        """Once a call has been held, only a person releases it, whatever its predicate comes to say."""
        key = self._key(call.index)
        if key in self._talk.asked:
            return True
        try:
            needed = call.tool.name in self._job.approve or (
                bool(call.tool.approval) and await call.tool.needs_approval(call.arguments, self._context(call, {}))
            )
        except Exception as error:  # A predicate that breaks has not said that the call is harmless.
            needed = True
            self._doubts.append(f"the approval predicate of {call.tool.name} raised {describe(error)}")
        if needed:
            self._journal.add(Asked(key))
        return needed

    def _denied(self, call: _Call) -> bool:
        consent = self._talk.consents.get(self._key(call.index))
        if consent and not consent.approved:
            self._fail(call.index, prompt("denied", message=consent.message).strip())
        return bool(consent and not consent.approved)

    async def _run_group(self, group: list[_Call]) -> None:
        if self._in_doubt:
            for call in group:
                if not call.tool.repeatable:
                    self._fail(call.index, prompt("outcome_unknown"))
            group = [call for call in group if call.tool.repeatable]
            self._in_doubt = False
            if not group:
                return
        if self._talk.resting:
            self._journal.add(Resting(False))
        await self._job.save()
        self._in_doubt = True
        try:
            await (self._run(group[0]) if len(group) == 1 else self._run_together(group))
        finally:
            self._in_doubt = any(call.index not in self._talk.results for call in group) and bool(self._talk.calls)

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
        if call.tool.repeatable or call.tool.name == "run_command":
            return await self._invoke(call)
        running = asyncio.create_task(self._invoke(call))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            timer = running.get_loop().call_later(GRACE_SECONDS, running.cancel)
            await finish(asyncio.gather(running, return_exceptions=True))
            timer.cancel()
            raise

    async def _invoke(self, call: _Call) -> None:
        notes: dict[str, str] = {}
        context = self._context(call, notes)
        self._announce(call)
        try:
            text, failed = await call.tool.run(call.arguments, context), False
        except (LeaseLostError, LimitReachedError):
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from error
            text, failed = str(error) if isinstance(error, ToolError) else describe(error), True
        kept = {scrub(str(key)): scrub(str(value)) for key, value in notes.items()}
        self._record(
            Returned(
                call.index,
                clip(scrub(text), MAX_RESULT_CHARS),
                failed,
                kept or None,
                bool(kept) and call.tool.exclusive,
            )
        )

    async def _delegate(self, calls: list[_Call]) -> Park | None:
        if not calls:
            return None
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
