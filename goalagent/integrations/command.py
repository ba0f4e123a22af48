"""Any command-line agent as the worker."""

import asyncio
import os
import threading

from goalagent.agent.session import Session
from goalagent.base.calls import finish, in_thread
from goalagent.base.errors import GoalAgentError, InvalidValueError, LimitReachedError
from goalagent.base.prompts import prompt
from goalagent.base.text import clip, one_line
from goalagent.base.values import check_positive
from goalagent.models.messages import AssistantMessage, UserMessage
from goalagent.runtime.goals import Goals
from goalagent.workspace import commands
from goalagent.workspace.workspace import Workspace

WORKER_COMMAND = "worker_command"
"""The name under which a goal is granted the command."""

_NOT_FOUND_EXIT_CODES = (126, 127)
_TIMEOUT_SECONDS = 3600
_RECALLED_CHARS = 4000
_ERROR_CHARS = 1500


class CommandWorker:
    """Runs a shell command in the workspace for each attempt, with the goal and the feedback on its standard input.

    Its standard output is its answer, and so a claim: the proof is the checks and what changed in the workspace. It is
    the user's own agent, so it runs unconfined and with the provider keys, and its tokens are not metered. Every
    process that it starts ends with it. An exit status other than 0, or a time-out, is a stop that can be resumed.
    Without `timeout_seconds`, it has as long as the run's `max_time` allows, or an hour if there is none.
    """

    tool_names = (WORKER_COMMAND,)

    def __init__(self, command: str, *, timeout_seconds: float | None = None) -> None:
        commands.check_command(command)
        check_positive(timeout_seconds, "the worker's time limit")
        self.source = command
        self._timeout_seconds = timeout_seconds
        self._name = f"the worker `{one_line(command, 120)}`"

    def describe(self) -> str:
        """One line that says what does not hold for this worker."""
        return f"Note: {self._name} runs unconfined with your keys, and its tokens are not metered or limited here"

    def check_workspace(self, workspace: Workspace | None) -> None:
        """Raise `InvalidValueError` if the workspace has a rule that nothing could hold this worker to."""
        if workspace and (workspace.read_only or workspace.hide):
            rule = "a read-only workspace" if workspace.read_only else "hidden paths"
            raise InvalidValueError(
                f"{self._name} runs unconfined, so {rule} cannot be enforced; use that agent's own permissions"
            )

    async def attempt(self, session: Session) -> str:
        self.check_workspace(session.workspace)
        if not session.grant.allows(WORKER_COMMAND):
            raise LimitReachedError(f"this goal was not granted {WORKER_COMMAND}, which is all that its agent has")
        root, stop = session.workspace.folder().root if session.workspace else os.getcwd(), threading.Event()
        max_time = (await Goals(session.store).asettings(session.root_id)).max_time
        seconds = self._timeout_seconds or max_time or _TIMEOUT_SECONDS
        running = in_thread(commands.run_command, self.source, root, [], seconds, _briefing(session), stop, agent=True)
        try:
            await asyncio.wait([running])
        finally:
            stop.set()
            await finish(running)
        done = running.result()
        if done.timed_out:
            advice = "" if self._timeout_seconds else ", with longer if you give a max_time (--max-time)"
            raise LimitReachedError(
                f"{self._name} was stopped after {seconds:g} seconds; its changes are kept, "
                f"and resuming starts it again{advice}"
            )
        if done.exit_code:
            what = "could not be started" if done.exit_code in _NOT_FOUND_EXIT_CODES else "failed"
            said = "\n".join(filter(None, (each.strip()[-_ERROR_CHARS:] for each in (done.output, done.errors))))
            raise GoalAgentError(f"{self._name} {what} (exit status {done.exit_code}): {said or 'it printed nothing'}")
        return done.output.strip()


def _briefing(session: Session) -> str:
    """The goal and all that the user has said since, then the last answer and what has come after it."""
    transcript = session.transcript
    answers = [place for place, each in enumerate(transcript) if isinstance(each, AssistantMessage)]
    goal, from_user = prompt("goal", condition=""), prompt("user_message", text="")
    if not answers or session.message.startswith(goal):
        return session.message + "\n"
    standing: list[str] = []
    for message in transcript[: answers[-1]]:
        if isinstance(message, UserMessage) and message.text.startswith(goal):
            standing = [message.text]
        elif isinstance(message, UserMessage) and message.text.startswith(from_user):
            standing.append(message.text)
    again = prompt("command_again", answer=clip(transcript[answers[-1]].text, _RECALLED_CHARS) or "(none)")
    return "\n\n".join([*standing, again, session.message]) + "\n"
