"""Someone else's agent as the worker. It runs its own loop, and reports to a `Session`."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar
from hashlib import blake2b
from typing import Protocol, runtime_checkable

from goalagent.agent.assignment import Assignment
from goalagent.agent.delegation import delegate_tool
from goalagent.agent.entries import Kept, Returned, Said, Told
from goalagent.agent.events import ToolFinished, ToolStarted
from goalagent.agent.loop import MAX_IDLE_TURNS, answer_problem, clean_calls
from goalagent.agent.turn import MAX_RESULT_CHARS
from goalagent.base.errors import GoalAgentError, LeaseLostError, LimitReachedError, ToolError
from goalagent.base.prompts import prompt
from goalagent.base.text import clip, one_line, scrub
from goalagent.base.usage import Usage
from goalagent.base.values import Json, encode, json_copy
from goalagent.continuation.handlers import Park
from goalagent.continuation.records import Wait, WorkResult
from goalagent.goal.evidence import USER_MESSAGE
from goalagent.models.messages import AssistantMessage, ToolCall, ToolSpec, UserMessage
from goalagent.models.model import Profile
from goalagent.orchestration.accounts import Hold
from goalagent.orchestration.spawner import DELEGATE
from goalagent.orchestration.spawns import child_id

_RECALLED_CALLS = 50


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
        self._turns_left = assignment.request.remaining.turns
        self._delegations: Counter[str] = Counter()
        self._stop: Park | WorkResult | Exception | None = None
        self.loop = asyncio.get_running_loop()
        self.goal_id, self.grant = assignment.request.execution_id, assignment.request.grant
        self.context, self.workspace = json_copy(assignment.context), assignment.workspace
        self.message = ""
        """What to tell the agent: the goal at first, and later the feedback."""

    @property
    def kept(self) -> list[Json]:
        """All that `keep` has been given for this goal, in any process."""
        return self._talk.kept

    def keep(self, value: Json) -> None:
        """Store what is new in the agent's own conversation, for later attempts."""
        self._journal.add(Kept(json.loads(scrub(json.dumps(value, ensure_ascii=False)))))

    @property
    def transcript(self) -> list[UserMessage | AssistantMessage]:
        """What the agent has been told and has answered, for one that remembers nothing."""
        spoken = (each for each in self._talk.messages if isinstance(each, UserMessage | AssistantMessage))
        return [each for each in spoken if not getattr(each, "calls", None)]

    @property
    def delegate_spec(self) -> ToolSpec | None:
        """`delegate_subgoal`, if this goal is offered it."""
        return next((spec for spec in self._job.kit.offered if spec.name == DELEGATE), None)

    def record(self, name: str, arguments: Json, result: str, *, is_error: bool = False) -> None:
        """Add a tool call that really ran to the evidence. It is stored with the next hold, settlement or `save`."""
        self._add_call(name, arguments, Returned(0, clip(scrub(result), MAX_RESULT_CHARS), is_error))

    def _add_call(self, name: str, arguments: Json, result: Returned) -> None:
        given = arguments if isinstance(arguments, dict | str) else encode(arguments)
        (call,) = clean_calls((ToolCall(name, given),), self._talk.length)
        self._journal.add(Said(calls=(call,)))
        self._journal.add(result)
        if emit := self._job.emit:
            emit(ToolStarted(self.goal_id, call.id, call.name, call.arguments))
            emit(ToolFinished(self.goal_id, call.id, call.name, result.content, result.is_error))

    async def save(self) -> None:
        await self._job.save()

    async def hold(self, model: str, profile: Profile, input_bound: int, max_tokens: int) -> Hold:
        """Hold for a model call, which must then be capped at the hold's `output_tokens`, and settled.

        Raises if the work must stop: let that end the agent's loop.
        """
        if self._turns_left == 0:
            self._stop = self._stop or Park(f"max_turns ({self._job.request.limits.max_turns}) is used up")
        if self._talk.idle_turns >= MAX_IDLE_TURNS:
            self._stop = self._stop or WorkResult({"journal": self._talk.length, "stalled": True})
        if self._stop:
            raise WorkStopped("the goal's work has stopped")
        spare = self._job.verdict_room(self._talk.evidence_bytes)
        try:
            return await self._job.meter.hold(model, profile, input_bound, max_tokens, spare=spare)
        except GoalAgentError as error:
            self._stop = error
            raise

    async def settle(self, model: str, hold: Hold, usage: Usage | None, error: BaseException | None = None) -> None:
        """Charge `usage`, or the whole hold if that is unknown. A call that did not fail counts as a turn."""
        if self._turns_left and not error:
            self._turns_left -= 1
        await self._job.meter.settle(model, hold, usage, turns=int(not error), error=error)

    async def delegate(self, arguments: Json) -> tuple[str, bool]:
        """Answer a call to `delegate_subgoal`, and record it. Returns the text, and whether it is a failure."""
        result = await self._delegate(arguments)
        self._add_call(DELEGATE, arguments, result)
        return result.content, result.is_error

    async def _delegate(self, arguments: Json) -> Returned:
        job = self._job
        try:
            parsed = delegate_tool().parse(arguments)
        except ToolError as error:
            return Returned(0, f"invalid_subgoal: {error}", True)
        # The framework's call ids differ when an attempt is run again, so the same words find the same child.
        digest = blake2b(encode(parsed).encode(), digest_size=8).hexdigest()
        self._delegations[digest] += 1
        key = f"{job.request.attempt_id}-{digest}-{self._delegations[digest]}"
        try:
            while not (results := await job.delegation.pursue(job.request.stage, {0: (key, parsed)})):
                if await self._subtree_rests(child_id(job.request.stage.execution, key)):
                    self._stop = self._stop or Park("waiting for sub-goals", wait=Wait(children_below=1))
                    raise WorkStopped("a sub-goal has stopped, and the whole tree rests")
        except (LeaseLostError, LimitReachedError) as error:
            self._stop = error
            raise
        return results[0]

    async def run(self, worker: OutsideWorker) -> WorkResult | Park:
        journal, talk = self._journal, self._talk
        while True:
            while talk.heard:
                journal.add(Told(prompt("user_message", text=talk.heard[0]), "user"))
            if talk.answer is not None:
                if not (problem := answer_problem(talk.answer, self._job.output)):
                    return WorkResult({"journal": talk.length})
                journal.add(Told(prompt("bad_output", problem=problem)))
            if talk.idle_turns >= MAX_IDLE_TURNS:
                return WorkResult({"journal": talk.length, "stalled": True})
            await self.save()
            self.message = self._unanswered()
            token = current_session.set(self)
            try:
                answer = await worker.attempt(self)
            except Exception:
                if self._stop is None:
                    raise
            finally:
                current_session.reset(token)
            if isinstance(self._stop, Exception):
                raise self._stop
            if self._stop:
                return self._stop
            journal.add(Said(clip(scrub(answer), MAX_RESULT_CHARS)))

    def _unanswered(self) -> str:
        """What was said since the agent's last answer, and the calls that it made before an interruption."""
        told, made = [], []
        for message in reversed(self._talk.messages):
            if isinstance(message, UserMessage):
                told.append(message.text)
            elif isinstance(message, AssistantMessage):
                if not message.calls:
                    break
                made.append(message)
        observed = [each for each in self._talk.observations if each["tool"] != USER_MESSAGE]
        recalled = [
            f"- {each['tool']}({one_line(encode(each['arguments']))}): {one_line(each['result'], 500)}"
            for each in (observed[-min(len(made), _RECALLED_CALLS) :] if made else ())
        ]
        note = [prompt("interrupted", calls="\n".join(recalled))] if recalled else []
        return "\n\n".join([*reversed(told), *note])
