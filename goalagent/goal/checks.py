"""Evaluators that look for themselves, and that no model can overrule."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from goalagent.base.calls import in_thread
from goalagent.base.errors import EvaluationError, GoalAgentError, InvalidValueError, describe
from goalagent.base.text import as_reason, clip, one_line, scrub
from goalagent.base.usage import NO_USAGE, Usage
from goalagent.base.values import Json, check_positive, check_usage
from goalagent.goal.check_results import NOT_YET_EXIT_CODE, CheckResult
from goalagent.goal.evidence import CheckRecord, protected_paths
from goalagent.goal.function_checks import FunctionCheck
from goalagent.goal.junit import JUnitCheck
from goalagent.goal.schema_check import SchemaCheck
from goalagent.goal.transcripts import is_message
from goalagent.goal.verdicts import (
    Criterion,
    Evaluation,
    EvaluationResult,
    Evaluator,
    EvaluatorLike,
    NotYet,
    Outcome,
    evaluate_with,
)
from goalagent.workspace.workspace import Workspace

__all__ = [
    "CHECK_TIMEOUT_SECONDS",
    "Check",
    "CheckResult",
    "Checked",
    "JUnitCheck",
    "SchemaCheck",
    "all_of",
    "commands_of",
    "failure_report",
]

Check: TypeAlias = str | JUnitCheck | SchemaCheck | Evaluator | Callable[..., Any]
_Ready: TypeAlias = str | JUnitCheck | SchemaCheck | FunctionCheck
_Evaluate: TypeAlias = Callable[[Evaluation], Awaitable[EvaluationResult]]

CHECK_TIMEOUT_SECONDS = 1800.0
_OUTPUT_CHARS = 30_000
_FEEDBACK_CHARS = 12_000
_LEAST_FEEDBACK_CHARS = 500


def all_of(*evaluators: EvaluatorLike) -> Evaluator:
    """Ask each in order, and stop at the first verdict that is not `complete`. Usage and criteria add up."""
    if not evaluators:
        raise InvalidValueError("all_of needs at least one evaluator")
    return _AllOf([evaluate_with(each) for each in evaluators])


class _AllOf:
    def __init__(self, steps: list[_Evaluate]) -> None:
        self._steps = steps

    async def evaluate(self, evaluation: Evaluation) -> EvaluationResult:
        so_far = EvaluationResult(Outcome.COMPLETE, "")
        for step in self._steps:
            result = await _following(so_far, step, evaluation)
            if result.outcome != Outcome.COMPLETE:
                return result
            reason = as_reason("; ".join(filter(None, (so_far.reason.removesuffix("."), result.reason))))
            so_far = replace(result, reason=reason, output=so_far.output if result.output is None else result.output)
        return so_far


async def _following(so_far: EvaluationResult, evaluate: _Evaluate, evaluation: Evaluation) -> EvaluationResult:
    """The next verdict, with the usage and criteria of what came before it."""
    with _keeping(so_far.usage):
        result = await evaluate(evaluation)
        if not isinstance(result, EvaluationResult):
            raise EvaluationError(f"an evaluator returns an EvaluationResult, not {result!r:.80}")
        check_usage(result.usage)
        if not isinstance(result.reason, str) or not result.reason.strip():
            raise EvaluationError("a verdict needs a reason that is not blank", result.usage)
    return replace(result, usage=so_far.usage + result.usage, criteria=(*so_far.criteria, *result.criteria))


@contextmanager
def _keeping(spent: Usage) -> Iterator[None]:
    """Have an error carry what was spent before it, as its `usage`."""
    try:
        yield
    except Exception as error:
        if not spent:
            raise
        if not isinstance(error, GoalAgentError):
            raise EvaluationError(describe(error), spent) from error
        vars(error)["usage"] = spent + (getattr(error, "usage", None) or NO_USAGE)
        raise


class Checked:
    """Runs every check afresh at each decision, and asks `judge` only if all pass and no protected file has changed.

    A check is a command, a function, a `JUnitCheck` or a `SchemaCheck`. Without a judge, passing checks complete the
    goal. `evaluate` raises `NotYet` if a check says so and none has failed. `on_results` hears of every run of the
    checks. `baseline` is the results of their latest run, where another process made it.
    """

    def __init__(
        self,
        checks: Iterable[Check] | Check,
        judge: EvaluatorLike | None = None,
        *,
        workspace: Workspace | None = None,
        timeout_seconds: float = CHECK_TIMEOUT_SECONDS,
        baseline: Iterable[CheckResult] | None = None,
        on_results: Callable[[list[CheckResult]], None] | None = None,
    ) -> None:
        several = checks if isinstance(checks, Iterable) and not isinstance(checks, str) else [checks]
        self._checks = [_ready(check) for check in several]
        if not self._checks and judge is None:
            raise InvalidValueError("without a judge, a goal needs at least one check")
        check_positive(timeout_seconds or 0, "a check's time limit")
        self._judge = None if judge is None else evaluate_with(judge)
        self._workspace = workspace
        self._timeout_seconds = timeout_seconds
        self._states = {result.name: result.state for result in baseline or () if result.state is not None}
        self._on_results = on_results

    async def run_checks(self, evidence: Json = None, *, commands_only: bool = False) -> list[CheckResult]:
        """Run the checks in order, on evidence or an `Evaluation`. `commands_only` leaves out those that read it."""
        evaluation = evidence if isinstance(evidence, Evaluation) else Evaluation("", evidence)
        results, spent = [], NO_USAGE
        for check in self._checks:
            if commands_only and not isinstance(check, str | JUnitCheck):
                continue
            with _keeping(spent):
                result = await self._run(check, evaluation)
            spent += result.usage
            results.append(replace(result, name=scrub(result.name), output=clip(scrub(result.output), _OUTPUT_CHARS)))
        if self._on_results and results:
            self._on_results(results)
        return results

    async def evaluate(self, evaluation: Evaluation) -> EvaluationResult:
        results = await self.run_checks(evaluation)
        usage = sum((result.usage for result in results), NO_USAGE)
        criteria = tuple(Criterion(each.name, quote=each.summary, met=each.passed, source="check") for each in results)
        failed = [result for result in results if not result.passed and not result.not_yet]
        protected = [one_line(path) for path in protected_paths(evaluation.evidence)]
        if failed or protected:
            problems = [result.said("failed") for result in failed]
            feedback = failure_report(failed)
            if protected:
                paths = clip(", ".join(protected), _FEEDBACK_CHARS // 4)
                problems.append(f"protected files were changed: {paths}")
                feedback += f"\n\nPut these protected files back as they were: {paths}"
                criteria += (Criterion("protected files are unchanged", "absence", paths, False, "changes"),)
            reason = as_reason("; ".join(problems))
            return EvaluationResult(Outcome.CONTINUE, reason, scrub(feedback.strip()), usage=usage, criteria=criteria)
        if waiting := [each.said("says not yet") for each in results if each.not_yet]:
            with _keeping(usage):
                raise NotYet(as_reason("; ".join(waiting)))
        names = ", ".join(one_line(result.name) for result in results)
        reason = as_reason(f"the {'check' if len(results) == 1 else 'checks'} passed: {names}")
        passed = EvaluationResult(Outcome.COMPLETE, reason, usage=usage, criteria=criteria)
        if self._judge is None:
            return passed
        evidence = _with_checks(evaluation.evidence, results)
        return await _following(passed, self._judge, replace(evaluation, evidence=evidence))

    async def _run(self, check: _Ready, evaluation: Evaluation) -> CheckResult:
        if isinstance(check, str):
            return await self._run_command(check)
        if isinstance(check, FunctionCheck):
            return await check.run(evaluation, self._timeout_seconds)
        if isinstance(check, SchemaCheck):
            return await in_thread(check.run, evaluation.evidence)
        key = scrub(check.name)
        result = await check.run(self._run_command, Path(self._place().root), self._states.get(key))
        self._states[key] = result.state
        return result

    def _place(self) -> Workspace:
        self._workspace = self._workspace or Workspace(Path.cwd())
        return self._workspace

    async def _run_command(self, command: str) -> CheckResult:
        done = await self._place().run(command, timeout_seconds=self._timeout_seconds, check=True)
        if done.timed_out:
            output = f"{done.output.rstrip()}\nstopped after {self._timeout_seconds:g} seconds"
            return CheckResult(command, False, output.lstrip())
        code = done.exit_code
        return CheckResult(command, code == 0, done.output, code, not_yet=code == NOT_YET_EXIT_CODE)


def commands_of(checks: Iterable[Check | None]) -> list[str]:
    """The commands that these checks run."""
    return [each if isinstance(each, str) else each.command for each in checks if isinstance(each, str | JUnitCheck)]


def failure_report(results: Iterable[CheckResult]) -> str:
    """What the checks that did not pass printed, head and tail, for an agent to read."""
    failed = [result for result in results if not result.passed]
    share = max(_FEEDBACK_CHARS // (len(failed) or 1), _LEAST_FEEDBACK_CHARS)
    reports = []
    for result in failed:
        status = "" if result.exit_code is None else f" (exit status {result.exit_code})"
        output = clip(result.output.strip(), share) or "(no output)"
        reports.append(f"The check `{result.name}` did not pass{status}:\n{output}")
    return "\n\n".join(reports)


def _ready(check: Check) -> _Ready:
    if isinstance(check, str) and not check.strip():
        raise InvalidValueError("a check's command is blank, so it could never fail")
    return check if isinstance(check, str | JUnitCheck | SchemaCheck) else FunctionCheck(check)


def _with_checks(evidence: Json, results: list[CheckResult]) -> Json:
    """Whatever the worker put under `checks` is dropped: only the runtime can produce a check result."""
    if isinstance(evidence, dict) and not is_message(evidence):
        evidence = {key: value for key, value in evidence.items() if key != "checks"}
    elif results:
        evidence = {} if evidence is None else {"value": evidence}
    if results:
        evidence["checks"] = [CheckRecord(name=each.name, passed=each.passed, output=each.output) for each in results]
    return evidence
