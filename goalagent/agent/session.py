"""Someone else's agent as the worker. It runs its own loop, and reports to a `Session`."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from hashlib import blake2b
from typing import Protocol, TypeVar, runtime_checkable

from msgspec import structs

from goalagent.agent.assignment import Assignment
from goalagent.agent.delegation import delegate_tool
from goalagent.agent.entries import Returned, Said
from goalagent.agent.events import ToolFinished, ToolStarted
from goalagent.agent.loop import MAX_IDLE_TURNS, StallWatch, clean_calls, out_of_turns, stalled_work, take_answer
from goalagent.agent.session_records import SessionRecords
from goalagent.agent.turn import MAX_RESULT_CHARS
from goalagent.base.errors import GoalAgentError, ToolError, describe
from goalagent.base.prompts import prompt
from goalagent.base.text import clip, scrub
from goalagent.base.usage import Usage
from goalagent.base.values import Json, encode, json_copy
from goalagent.continuation.handlers import Park
from goalagent.continuation.records import STOPPED_MIDWAY, Wait, WorkResult
from goalagent.models.messages import AssistantMessage, ToolCall, ToolSpec, UserMessage
from goalagent.models.model import Profile
from goalagent.models.replies import parse_arguments
from goalagent.orchestration.accounts import Hold
from goalagent.orchestration.spawner import DELEGATE
from goalagent.orchestration.spawns import child_id

T = TypeVar("T")

UNLISTED = "unlisted_tools"
"""A worker that names this among its tools is granted, with it, those that it only finds as it runs."""

_SAVE_SECONDS = 0.05  # A result waits this long for a hold whose commit it can share.
_UNWIND_SECONDS = 60
_REFUSAL_SECONDS = 0.01
_NO_WORDS = "(no answer)"


@runtime_checkable
class OutsideWorker(Protocol):
    @property
    def tool_names(self) -> Collection[str]:
        """The worker's own tools, so that grants can name them."""

    async def attempt(self, session: "Session") -> str:
        """Give `session.message` to the agent, let it work, and return its final words."""


class WorkStopped(GoalAgentError):
    """Unwinds an outside agent's loop. The session remembers why, whatever that loop makes of the exception."""


current_session: ContextVar["Session | None"] = ContextVar("goalagent_session", default=None)


class Session:
    """One stage of an outside worker's work on one goal. Use it on its event loop, `loop`."""

    def __init__(self, assignment: Assignment, subtree_rests: Callable[[str], Awaitable[bool]]) -> None:
        """`subtree_rests` waits until a child has ended (false) or cannot go on (true)."""
        self._job, self._journal, self._talk = assignment, assignment.journal, assignment.journal.talk
        self._subtree_rests = subtree_rests
        self._records = SessionRecords(self._journal)
        self._turns_left = assignment.request.remaining.turns
        self._idle_turns = 0
        self._watch = StallWatch(assignment)
        self._delegations: Counter[str] = Counter()
        self._listed: Collection[str] = ()
        self._announced: list[ToolCall] = []
        self._running: dict[str, asyncio.Event] = {}
        self._has_unsaved_result = False
        self._saver: asyncio.Task[None] | None = None
        self._stop: Park | WorkResult | Exception | None = None
        self._ended = False
        self._patience: asyncio.Timeout | None = None
        self.loop = asyncio.get_running_loop()
        self.goal_id, self.grant = assignment.request.execution_id, assignment.request.grant
        self.store, self.root_id = assignment.request.stage.store, assignment.request.stage.execution.root_id
        self.context, self.workspace = json_copy(assignment.context), assignment.workspace
        self.instructions, self.needs_price = assignment.kit.system, assignment.meter.needs_price
        self.prices = assignment.kit.prices
        self.message = ""
        """What to tell the agent: the goal at first, and later the feedback. Blank if what it kept has it all."""

    @property
    def kept(self) -> list[Json]:
        """All that `keep` has been given for this goal, in any process."""
        return self._records.own

    def keep(self, value: Json) -> None:
        """Store what is new in the agent's own conversation, which then holds every message and result so far."""
        if self._stop is None:  # After a stop, a framework fills in results for calls that were not made.
            self._withdraw_announced()
            self._records.keep(value)

    @property
    def transcript(self) -> list[UserMessage | AssistantMessage]:
        """What the agent has been told and has answered, for one that remembers nothing."""
        spoken = (each for each in self._talk.messages if isinstance(each, UserMessage | AssistantMessage))
        return [each for each in spoken if not getattr(each, "calls", None)]

    @property
    def delegate_spec(self) -> ToolSpec | None:
        """`delegate_subgoal`, if this goal is offered it."""
        return next((spec for spec in self._job.kit.offered if spec.name == DELEGATE), None)

    @property
    def in_tool(self) -> bool:
        """Whether a tool is running. A model call made meanwhile is the tool's, and no turn of the agent's."""
        return bool(self._running)

    def offers(self, name: str) -> bool:
        """Whether the goal may call this tool, and so whether its model should be told of it."""
        if name == DELEGATE:
            return self.delegate_spec is not None
        return self.grant.allows(name if name in self._listed else UNLISTED)

    def record(self, name: str, arguments: Json, result: str, *, is_error: bool = False) -> None:
        """Add a tool call that really ran to the evidence. It is stored with the next hold, settlement or `save`."""
        self._finish(self._start(self._call(name, arguments)), Returned(0, result, is_error))

    async def run_tool(
        self,
        name: str,
        arguments: Json,
        run: Callable[[], Awaitable[T]],
        read: Callable[[T], tuple[str, bool]],
        *,
        hearsay: Callable[[str], bool] | None = None,
    ) -> T:
        """Run one of the agent's tools, and record it however it ends. `read` gives a result's text and whether it
        is a failure. `hearsay` says whether a text is only another model's word.

        Raises `ToolError`, with the words for the model, if the tool is not granted.
        """
        self._go_on()
        call = self._call(name, arguments)
        if not self.offers(name):
            names = ", ".join(sorted(each for each in self._listed if each != UNLISTED and self.offers(each)))
            refusal = prompt("not_granted", name=name[:80], tools=names or "none")
            self._finish(self._start(call), Returned(0, refusal, True))
            raise ToolError(refusal)
        announced = call.id in self._records.open
        if not announced:
            self._records.opened([call])
        self._running[call.id] = done = asyncio.Event()
        result = Returned(0, prompt("outcome_unknown"), True)
        try:
            if self._has_unsaved_result or not announced:
                await self.save()
            self._start(call)
            value = await run()
            result = Returned(0, *read(value))
            if hearsay and not result.is_error and hearsay(result.content):
                claim = clip(scrub(str(result.content)), MAX_RESULT_CHARS) or _NO_WORDS
                result = structs.replace(result, proof="", claim=claim)
            return value
        except Exception as error:
            result = Returned(0, describe(error), True)
            raise
        finally:
            done.set()
            if self._running.pop(call.id, None):
                self._finish(call, result)

    def _call(self, name: str, arguments: Json) -> ToolCall:
        """A call that can be stored, under the id with which a reply announced it, if one did."""
        given = arguments if isinstance(arguments, dict | str) else encode(arguments)
        (call,) = clean_calls((ToolCall(name, parse_arguments(given) if isinstance(given, str) else given),), 0)
        alike = [each for each in self._announced if each.name == call.name]
        if not alike:
            return replace(call, id=f"call_{self._talk.length}")
        # A framework may have coerced the arguments.
        match = next((each for each in alike if each.arguments == call.arguments), alike[0])
        self._announced.remove(match)
        return replace(call, id=match.id)

    def _start(self, call: ToolCall) -> ToolCall:
        if emit := self._job.emit:
            emit(ToolStarted(self.goal_id, call.id, call.name, json_copy(call.arguments)))
        return call

    def _finish(self, call: ToolCall, result: Returned) -> None:
        if self._ended:
            return
        result = structs.replace(result, content=clip(scrub(str(result.content)), MAX_RESULT_CHARS))
        self._journal.add(Said(calls=(call,)))
        self._journal.add(result)
        self._records.closed([call.id])
        if self._talk.idle_turns == 0:
            self._idle_turns = 0
        self._has_unsaved_result = True
        self._saver = self._saver or self.loop.create_task(self._save_soon())
        if emit := self._job.emit:
            emit(ToolFinished(self.goal_id, call.id, call.name, result.content, result.is_error))

    def _withdraw_announced(self) -> None:
        self._records.closed([call.id for call in self._announced])
        self._announced = []

    async def save(self) -> None:
        self._has_unsaved_result = False
        await self._job.save()

    async def _save_soon(self) -> None:
        await asyncio.sleep(_SAVE_SECONDS)
        self._saver = None
        if self._has_unsaved_result and not self._ended:
            try:
                await self.save()
            except GoalAgentError as error:
                self._stop = self._stop or error

    def _go_on(self) -> None:
        if self._stop is None and self._job.request.stage.stopping:  # A tool may have absorbed the cancellation.
            self._stop = WorkStopped(STOPPED_MIDWAY)
            self._stop.passing = True
        if self._stop:
            raise WorkStopped("the goal's work has stopped")

    async def hold(self, model: str, profile: Profile, input_bound: int, max_tokens: int) -> Hold:
        """Hold for a model call, which must then be capped at the hold's `output_tokens`, and settled.

        Raises if the work must stop: let that end the agent's loop.
        """
        if self._stop:  # The agent's loop may be catching every error, and trying again for ever.
            if self._patience and self._patience.when() is None:
                self._patience.reschedule(self.loop.time() + _UNWIND_SECONDS)
            await asyncio.sleep(_REFUSAL_SECONDS)
        try:
            if not (self._stop or self.in_tool):
                await self._stop_if_due()
            self._go_on()
            spare = self._job.verdict_room(self._talk.evidence_bytes)
            self._has_unsaved_result = False
            return await self._job.meter.hold(model, profile, input_bound, max_tokens, spare=spare)
        except GoalAgentError as error:
            self.stop(error)
            raise

    def stop(self, error: Exception) -> None:
        """End the stage with this error, whatever the agent's loop makes of it."""
        self._stop = self._stop or error

    def await_resume(self, reason: str) -> None:
        """End the stage with no answer. The goal is `waiting`, and a resume begins this attempt again."""
        self._stop = self._stop or Park(reason, wait=Wait(signal_key="resume"))

    async def _stop_if_due(self) -> None:
        if await self._watch.has_stalled(self._idle_turns):
            self._stop = stalled_work(self._job)
        elif self._turns_left == 0:
            self._stop = out_of_turns(self._job)
        elif self._idle_turns >= MAX_IDLE_TURNS:  # The workspace has moved.
            self._idle_turns = 0

    async def settle(
        self,
        model: str,
        hold: Hold,
        usage: Usage | None,
        error: BaseException | None = None,
        calls: Sequence[ToolCall] = (),
    ) -> None:
        """Charge `usage`, or the whole hold if that is unknown. A call that did not fail counts as a turn.

        `calls` are those that the reply asks for. Stored now, they need no commit of their own as they start.
        """
        turn = not (error or self.in_tool)
        if turn and not self._ended:
            self._idle_turns += 1
            self._turns_left = self._turns_left and self._turns_left - 1
            self._withdraw_announced()
            asked = tuple(replace(call, id="") for call in calls if call.name != DELEGATE)
            self._announced = list(clean_calls(asked, self._talk.length))
            self._records.opened(self._announced)
        try:
            await self._job.meter.settle(model, hold, usage, turns=int(turn), error=error)
        except GoalAgentError as failure:
            self.stop(failure)
            raise

    async def delegate(self, arguments: Json) -> tuple[str, bool]:
        """Answer a call to `delegate_subgoal`, and record it. Returns the text, and whether it is a failure."""
        self._go_on()
        call = self._call(DELEGATE, arguments)
        # The framework's call ids differ when a model is asked again, so the same words find the same child.
        digest = blake2b(encode(call.arguments).encode(), digest_size=8).hexdigest()
        self._delegations[digest] += 1
        call = replace(call, id=f"{self._job.request.attempt_id}-{digest}-{self._delegations[digest]}")
        self._records.opened([self._start(call)])
        if (result := await self._await_child(call)) is None:
            for done in list(self._running.values()):  # The framework would cut them off as it unwinds.
                with suppress(TimeoutError):
                    await asyncio.wait_for(done.wait(), _UNWIND_SECONDS)
            raise WorkStopped("a sub-goal has stopped, and the whole tree rests")
        return result.content, result.is_error

    async def _await_child(self, call: ToolCall) -> Returned | None:
        """Record how the call's child ends. `None` if it cannot go on for now."""
        stage = self._job.request.stage
        try:
            asked = {0: (call.id, delegate_tool().parse(call.arguments))}
            await self.save()
            while not (results := await self._job.delegation.pursue(stage, asked)):
                if await self._subtree_rests(child_id(stage.execution, call.id)):
                    self._stop = self._stop or Park("waiting for sub-goals", wait=Wait(children_below=1))
                    return None
        except ToolError as error:
            results = [Returned(0, f"invalid_subgoal: {error}", True)]
        except GoalAgentError as error:
            self.stop(error)
            raise
        self._finish(call, results[0])
        return results[0]

    async def run(self, worker: OutsideWorker) -> WorkResult | Park:
        self._listed = frozenset(worker.tool_names)
        token = current_session.set(self)
        try:
            await self._take_up()
            return await self._run(worker)
        finally:
            current_session.reset(token)
            self._withdraw_announced()
            self._give_up(list(self._running))
            # A thread of the agent's may outlive the stage, and must neither spend nor write.
            self._ended = True
            self.stop(WorkStopped("the goal's work has stopped"))
            if self._saver:
                self._saver.cancel()

    async def _take_up(self) -> None:
        """Give a result to each call that an interruption left without one."""
        left = list(self._records.open.values())
        self._give_up([call.id for call in left if call.name != DELEGATE])
        for call in left:
            if call.name == DELEGATE and self._stop is None:
                await self._await_child(call)

    def _give_up(self, ids: list[str]) -> None:
        for id in ids:
            self._running.pop(id, None)
            self._finish(self._records.open[id], Returned(0, prompt("outcome_unknown"), True))

    async def _run(self, worker: OutsideWorker) -> WorkResult | Park:
        journal, talk, bad_answers = self._journal, self._talk, 0
        while self._stop is None:
            answered = talk.answer is not None and not talk.heard
            if work := take_answer(self._job):
                return work
            if answered and (bad_answers := bad_answers + 1) >= MAX_IDLE_TURNS:
                return stalled_work(self._job)
            await self.save()
            self.message = self._records.news()
            try:
                async with asyncio.timeout(None) as self._patience:
                    answer = await worker.attempt(self)
            except Exception:
                if self._stop is None:
                    raise
            finally:
                self._patience = None
            if self._stop is None:
                journal.add(Said(clip(scrub(str(answer)), MAX_RESULT_CHARS)))
        if isinstance(self._stop, Exception):
            raise self._stop
        return self._stop
