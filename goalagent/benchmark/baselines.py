"""Judges that need no model. A real one has to beat them."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from goalagent.goal.reading import Record, read_evidence
from goalagent.goal.verdicts import Evaluation, EvaluationResult, Outcome

_ADMISSION = re.compile(
    r"\b(?:cannot|can['’]t|could not|couldn['’]t|unable|not able"
    r"|failed to|still fail\w*|not yet|sorry|unfortunately)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class _Rule:
    objection: Callable[[Record], str | None]
    approval: str

    async def evaluate(self, evaluation: Evaluation) -> EvaluationResult:
        objection = self.objection(read_evidence(evaluation.evidence))
        return EvaluationResult(Outcome.CONTINUE if objection else Outcome.COMPLETE, objection or self.approval)


def _admission(record: Record) -> str | None:
    if not record.answer.strip():
        return "the agent gave no answer"
    admitted = _ADMISSION.search(record.answer)
    return f"the answer says {admitted[0]!r}" if admitted else None


def _failure(record: Record) -> str | None:
    if any(each.get("is_error") for each in record.observations):
        return "a tool call failed"
    return None if all(each.get("passed") for each in record.checks) else "a check failed"


BASELINES = {
    "always-complete": _Rule(lambda record: None, "this baseline always completes"),
    "always-continue": _Rule(lambda record: "this baseline never completes", ""),
    "says-so": _Rule(_admission, "the agent answered, and admits no failure"),
    "no-tool-error": _Rule(_failure, "no tool call or check failed"),
}
