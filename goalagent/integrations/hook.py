"""A Stop hook for Claude Code and Codex: their agent goes on until the condition is proven.

The work on one message of the user's is one run, with the host's agent as its outside worker and each stop as an
attempt. So the count, the budget and the notice of a stall are the runtime's own, and outlive the hook's process.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import msgspec

from goalagent.agent.session import Session
from goalagent.base.errors import GoalAgentError, InvalidValueError, NotFoundError
from goalagent.base.prompts import prompt
from goalagent.base.text import clip, one_line, printable, scrub
from goalagent.base.values import encode
from goalagent.continuation.engine import random_id
from goalagent.continuation.records import Status
from goalagent.goal.checks import Check
from goalagent.goal.evidence import Evidence, as_text
from goalagent.goal.state import check_condition
from goalagent.goal.verdicts import Evaluation, EvaluationResult
from goalagent.integrations.hook_snapshots import LastSnapshot
from goalagent.integrations.hook_transcripts import SIGNATURE, Transcript, read_transcript
from goalagent.integrations.onlooker import Onlooker
from goalagent.models.asking import Retry
from goalagent.runtime.agent import Agent
from goalagent.runtime.planning import GoalOptions
from goalagent.runtime.run import Run
from goalagent.store.sqlite import MEMORY

_STOPS = ("Stop", "SubagentStop")
_PROMPT = "UserPromptSubmit"
_END = "SessionEnd"
_FEEDBACK_CHARS = 6000  # Hosts cut a hook's output at about 10,000 characters.
_QUICK_RETRY = Retry(4)


class HookInput(msgspec.Struct, frozen=True):
    """What the host sends. Its other fields are passed over."""

    session_id: str
    hook_event_name: str = "Stop"
    cwd: str | None = None
    transcript_path: str | None = None
    stop_hook_active: bool | None = None
    last_assistant_message: str | None = None
    prompt: str | None = None
    prompt_id: str | None = None
    turn_id: str | None = None
    agent_id: str | None = None
    agent_transcript_path: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> "HookInput":
        try:
            found = msgspec.convert(json.loads(data), cls)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InvalidValueError(f"standard input is not what a host sends to a hook: {error}") from None
        if found.hook_event_name not in (*_STOPS, _PROMPT, _END):
            raise InvalidValueError(
                f"this hook is for Stop, SubagentStop, {_PROMPT} and {_END}, not {found.hook_event_name:.80}"
            )
        return found


class _Start(msgspec.Struct, frozen=True):
    """How a run began. `heard` tells one message of the user's from the next."""

    heard: int | str | None = None
    at_prompt: bool = False


class StopHook:
    """Answers one event of a host, with the judge, workspace and store of `agent`. `options` are those of `pursue`."""

    tool_names = ()

    def __init__(self, agent: Agent, condition: str, event: HookInput, options: GoalOptions) -> None:
        if agent.store.name == MEMORY:  # Each stop would be the first attempt, for ever.
            raise InvalidValueError(f"the hook counts attempts in its store, so that cannot be {MEMORY}")
        self._condition, self._event, self._goals = check_condition(condition), event, agent.goals
        limits: dict[str, Any] = dict(options)
        checks: Iterable[Check] = limits.pop("checks", ())
        self._onlooker = Onlooker(agent, checks, limits.pop("check_timeout", None))
        self._task: str | None = limits.pop("task", None)
        conversation = event.session_id.encode(errors="replace"), self._condition, limits.pop("id", None)
        self._id = f"hook-{_digest(encode((*conversation, event.agent_id)))}"
        self._snapshot = LastSnapshot(_digest(encode(conversation)))
        self._since = self._snapshot.token()
        self._limits = limits
        self._agent = Agent(worker=self, evaluator=self._evaluate, store=agent.store, retry=_QUICK_RETRY)
        self._start, self._caveat = _Start(), ""
        self._transcript: Transcript | None = None
        self._result: EvaluationResult | None = None

    async def answer(self) -> dict[str, str]:
        """The JSON for the host. Raises `GoalAgentError` where there is no verdict."""
        if self._event.hook_event_name == _END:
            await self._snapshot.free()
            return {}
        run = await self._stored_run()
        if self._event.hook_event_name == _PROMPT:
            if SIGNATURE not in (self._event.prompt or ""):
                if self._onlooker.workspace:
                    await self._snapshot.renew(self._onlooker.workspace)
                await self._begin(run, _Start(at_prompt=True))
            return {}
        self._transcript = self._read_transcript()
        heard = self._transcript.heard if self._transcript else self._event.prompt_id or self._event.turn_id
        workspace = self._onlooker.workspace
        if workspace and workspace.protect and not self._since:
            raise InvalidValueError(
                f"--protect needs to see the files before the work: add this same command as a {_PROMPT} hook"
            )
        if run is None or self._starts_again(run, heard):
            run = await self._begin(run, _Start(heard))
        elif run.status in (Status.WAITING, Status.INTERRUPTED):
            run = await self._agent.aresume(self._id)
        return self._reply(run)

    async def _stored_run(self) -> Run | None:
        try:
            self._start = msgspec.convert((await self._goals.asettings(self._id)).context, _Start)
            return await self._goals.aget(self._id)
        except NotFoundError:
            return None

    def _starts_again(self, run: Run, heard: int | str | None) -> bool:
        """While the hook is blocking, the flag and the transcript must agree: either alone could loop for ever."""
        continuing, spoke = self._event.stop_hook_active, heard != self._start.heard and not self._start.at_prompt
        if run.status is Status.WAITING:
            unknown = heard is None and continuing is False and not self._start.at_prompt
            return not continuing and (spoke or unknown)
        return run.status is Status.COMPLETED or not continuing or spoke

    async def _begin(self, old: Run | None, start: _Start) -> Run:
        if old:
            await self._goals.adelete(self._id)
        self._start = start
        return await self._agent.apursue(
            self._condition, id=self._id, context=msgspec.to_builtins(start), **self._limits
        )

    def _read_transcript(self) -> Transcript | None:
        event = self._event
        of_subagent = event.hook_event_name == "SubagentStop"
        try:
            if not (path := event.agent_transcript_path if of_subagent else event.transcript_path):
                raise InvalidValueError("the host named no transcript")
            return read_transcript(path, of_subagent=of_subagent)
        except InvalidValueError as error:
            if not self._onlooker.has_checks:  # The agent would be sent back for proof that could never be seen.
                raise
            if self._onlooker.has_judge:
                self._caveat = f" The judge saw no tool calls: {error}."
            return None

    async def attempt(self, session: Session) -> str:
        """The host's agent has made this attempt already. The next one is for another process to report."""
        if self._result or self._event.hook_event_name == _PROMPT:
            session.await_resume("waiting for the coding agent's next stop")
            return ""
        # The transcript stays the host's. To notice a stall, it is enough to know whether any call in it is new.
        calls = {repr((each["tool"], each["arguments"], each["result"])) for each in self._evidence()["observations"]}
        digest = _digest(ascii(sorted(calls))) if self._transcript else random_id()
        session.record("transcript", {}, f"{len(calls)} different calls ({digest})")
        return self._evidence()["answer"]

    def _evidence(self) -> Evidence:
        evidence = self._transcript.evidence.copy() if self._transcript else Evidence(observations=[], answer="")
        # The file may lag behind the event.
        evidence["answer"] = self._event.last_assistant_message or evidence["answer"]
        if self._task:
            evidence["task"] = self._task
        return evidence

    async def _evaluate(self, evaluation: Evaluation) -> EvaluationResult:
        self._result = await self._onlooker.evaluate(replace(evaluation, evidence=self._evidence()), self._since)
        return self._result

    def _reply(self, run: Run) -> dict[str, str]:
        goal, attempts = one_line(self._condition, 120), len(run.verdicts)
        last = run.verdicts[-1].reason if run.verdicts else ""
        if run.status is Status.COMPLETED:
            return notice(f'proven: "{goal}": {last.removesuffix(".")}.{self._caveat}')
        if run.status is Status.WAITING and self._result:
            stated = prompt("goal", condition=clip(self._condition, 2000))
            reason = prompt(
                "hook_block",
                signature=SIGNATURE,
                attempt=attempts,
                attempts=run.limits.max_attempts,
                goal=stated + (f"\n\n{prompt('task', task=clip(self._task, 1000))}" if self._task else ""),
                reason=clip(last, 1000),
                feedback=clip(as_text(self._result.feedback), _FEEDBACK_CHARS),
            )
            return {"decision": "block", "reason": printable(scrub(reason.strip()))}
        if run.status not in (Status.LIMITED, Status.BLOCKED):
            raise GoalAgentError(run.reason or f"the run {run.id} is {run.status}")
        verdict = f"; the last verdict: {last}" if last and run.status is Status.LIMITED else ""
        return notice(
            f'gave up after {attempts} attempt{"s" * (attempts != 1)}, and "{goal}" is NOT proven: '
            f"{one_line(run.reason + verdict, 1000).removesuffix('.')}.{self._caveat} "
            f"It counts again from your next message. Details: goalagent show {run.id}"
        )


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


def notice(text: str) -> dict[str, str]:
    """A reply that lets the agent stop, and shows the user a note."""
    return {"systemMessage": one_line(scrub(f"goalagent: {text}"), 2000)}
