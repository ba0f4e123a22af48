"""Running a user's function as a check, so that nothing ambiguous passes."""

import asyncio
import dis
import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from goalagent.base.calls import call
from goalagent.base.errors import EvaluationError, InvalidValueError, LeaseLostError, LimitReachedError, describe
from goalagent.goal.check_results import CheckResult
from goalagent.goal.evidence import as_text
from goalagent.goal.verdicts import Evaluation, EvaluationResult, NotYet, Outcome
from goalagent.models.model import ModelError

_RULE = "a check returns True or False, a (bool, text) pair or an EvaluationResult, or only asserts"


class FunctionCheck:
    """A function, sync or async, of nothing or of the `Evaluation`; or an evaluator."""

    def __init__(self, check: Any) -> None:
        self._function: Callable[..., Any] = getattr(check, "evaluate", check)
        if not callable(self._function):
            raise InvalidValueError(f"a check is a command, a function, a JUnitCheck or a SchemaCheck: {check!r:.80}")
        while isinstance(check, partial):
            check = check.func
        self.name: str = getattr(check, "__name__", type(check).__name__)
        self._takes_evaluation = self._wants_argument()

    def _wants_argument(self) -> bool:
        signature = inspect.signature(self._function)
        # No argument is tried first, or `lambda path=path: ...` would have its default replaced.
        for arguments in ((), (None,)):
            try:
                signature.bind(*arguments)
            except TypeError:
                continue
            return bool(arguments) or next(iter(signature.parameters), "") == "evaluation"
        raise InvalidValueError(f"the check {self.name} must take no argument, or only the Evaluation")

    async def run(self, evaluation: Evaluation, timeout_seconds: float) -> CheckResult:
        """An exception is a failure, since missing work often shows as one. Raises for a value that says nothing."""
        limit = asyncio.timeout(timeout_seconds)
        try:
            async with limit:
                value = await call(self._function, *([evaluation] if self._takes_evaluation else []))
        except NotYet as waiting:
            return CheckResult(self.name, False, str(waiting), not_yet=True)
        except (ModelError, EvaluationError, LimitReachedError, LeaseLostError):
            raise  # The check could not look, which says nothing about the work.
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # pytest's failures, and `sys.exit`, are no `Exception`.
            output = f"stopped after {timeout_seconds:g} seconds" if limit.expired() else _explain(error)
            return CheckResult(self.name, False, output)
        return self._interpret(value)

    def _interpret(self, value: Any) -> CheckResult:
        if isinstance(value, EvaluationResult):
            output = f"{as_text(value.feedback)}\n{value.reason}".strip()
            return CheckResult(self.name, value.outcome == Outcome.COMPLETE, output, usage=value.usage)
        if value is None:
            passed = _only_asserts(self._function)
            return CheckResult(self.name, passed, "" if passed else f"it returned None; {_RULE}")
        flag, text = value if isinstance(value, tuple) and len(value) == 2 else (value, "")
        # NumPy's booleans have these names too.
        if type(flag).__name__ not in ("bool", "bool_") or not isinstance(text, str):
            raise InvalidValueError(f"the check {self.name} returned {value!r:.80}; {_RULE}")
        return CheckResult(self.name, bool(flag), text)


def _explain(error: BaseException) -> str:
    if isinstance(error, AssertionError) and not str(error):
        from traceback import extract_tb

        return f"AssertionError: {extract_tb(error.__traceback__)[-1].line}".removesuffix(": ")
    return describe(error)


def _only_asserts(function: Any) -> bool:
    """Whether `None` means "no assertion failed", rather than a forgotten `return` or a search that found nothing."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return False
    steps = list(dis.get_instructions(code))
    for before, step in pairwise(steps):
        returned = {"RETURN_VALUE": before, "RETURN_CONST": step}.get(step.opname)
        if returned and ("CONST" not in returned.opname or returned.argrepr != "None"):
            return False
        if step.opname == "RETURN_VALUE" and step.is_jump_target:  # Another branch brings a value of its own.
            return False
    return any(
        step.opname == "LOAD_ASSERTION_ERROR"
        or (step.opname == "LOAD_COMMON_CONSTANT" and step.argrepr == "AssertionError")
        for step in steps
    ) or any(name.lower().startswith("assert") for name in code.co_names)
