"""A verdict on work that another program did, as a hook or an MCP server gives it."""

from collections.abc import Iterable
from dataclasses import replace

from goalagent.base.text import as_reason
from goalagent.goal.checks import CHECK_TIMEOUT_SECONDS, Check, Checked, commands_of
from goalagent.goal.controller import checked_result
from goalagent.goal.evidence import Evidence
from goalagent.goal.verdicts import Evaluation, EvaluationResult, Outcome
from goalagent.runtime.agent import Agent
from goalagent.runtime.planning import as_checks


class Onlooker:
    """An agent's judge and workspace, with checks. It changes no file: what is done there may be the user's own work.

    Raises `InvalidValueError` for a check that cannot run, or where there is neither a judge nor a check.
    """

    def __init__(self, agent: Agent, checks: Iterable[Check] | Check, check_timeout: float | None) -> None:
        self.workspace = workspace = agent.settings.workspace
        checks, judge = as_checks(checks), agent.runtime.crew.main.evaluator
        self.has_checks, self.has_judge = bool(checks), judge is not None
        seconds = check_timeout or CHECK_TIMEOUT_SECONDS
        self._checked = Checked(checks, judge, workspace=workspace, timeout_seconds=seconds)
        if workspace:
            for command in commands_of(checks):
                workspace.require_program(command)

    async def evaluate(self, evaluation: Evaluation, since: str | None) -> EvaluationResult:
        """What has changed since the snapshot `since` joins the evidence."""
        if not (self.workspace and since):
            return checked_result(await self._checked.evaluate(evaluation))
        changes = Evidence(
            changes=[
                {"path": each.path, "kind": each.kind, "protected": each.protected, "diff": each.diff}
                for each in await self.workspace.changes(since)
            ]
        )
        result = checked_result(
            await self._checked.evaluate(replace(evaluation, evidence=evaluation.evidence | changes))
        )
        # A check runs the agent's code, which may have altered a protected file in order to pass.
        suspect = result.outcome is Outcome.COMPLETE and self.has_checks and self.workspace.protect
        if suspect and (paths := [each.path for each in await self.workspace.changes(since) if each.protected]):
            reason = as_reason(f"protected files were changed while the checks ran: {', '.join(paths)}")
            return EvaluationResult(Outcome.CONTINUE, reason, usage=result.usage)
        return result
