"""The model that decides whether evidence proves a condition."""

import json
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import msgspec

from goalagent.base import prompts
from goalagent.base.calls import in_thread
from goalagent.base.errors import EvaluationError, InvalidValueError
from goalagent.base.text import as_reason, one_line, scrub, unwrap_json
from goalagent.base.usage import NO_USAGE
from goalagent.base.values import Json, check_count
from goalagent.goal.conditions import list_items
from goalagent.goal.evidence import is_large
from goalagent.goal.layout import Layout, lay_out
from goalagent.goal.proof import verify
from goalagent.goal.reading import Record, read_evidence
from goalagent.goal.verdicts import Criterion, Evaluation, EvaluationResult, Outcome
from goalagent.models.asking import ask
from goalagent.models.messages import Reply, Request, Stop, UserMessage
from goalagent.models.model import Fault, LanguageModel, ModelError, Profile

MAX_EVIDENCE_BYTES = 100_000
"""How much evidence a judge is sent by default, however large its window."""

_BYTES_PER_TOKEN = 2.5  # Logs and JSON are denser than prose. Denser text still is refitted when the model refuses it.
_MOST_REFITS_KEPT = 256
_ABOUT = ("world", "answer", "absence")
_lenient = json.JSONDecoder(strict=False)  # Judges copy line ends into a quote as they are.


def _object(**properties: Json) -> dict[str, Json]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_TEXT = {"type": "string"}
_OUTCOME = {"type": "string", "enum": [outcome.value for outcome in Outcome]}
_CRITERION = _object(
    requirement=_TEXT, about={"type": "string", "enum": list(_ABOUT)}, quote=_TEXT, met={"type": "boolean"}
)
VERDICT_SCHEMA = _object(criteria={"type": "array", "items": _CRITERION}, reason=_TEXT, outcome=_OUTCOME)
PLAIN_SCHEMA = _object(reason=_TEXT, outcome=_OUTCOME)


class _Claim(msgspec.Struct):
    requirement: str
    met: bool
    about: str = "world"
    quote: str | None = None


class _Verdict(msgspec.Struct):
    reason: str
    outcome: str
    criteria: list[_Claim] | None = None


@dataclass(frozen=True, slots=True)
class Hearing:
    """One evaluation as a judge is given it."""

    condition: str
    record: Record
    layout: Layout
    request: Request
    plain: bool

    def verdict(self, reply: Reply) -> EvaluationResult:
        """Verify a reply to `request`. Raises `EvaluationError` if it holds no verdict."""
        usage = reply.usage or NO_USAGE
        try:
            criteria, outcome, reason = _parse(reply, self.request.max_tokens)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            problem = one_line(scrub(str(error)), 400)
            raise EvaluationError(f"the judge gave no verdict: {problem}", usage, scrub(reply.message.text)) from None
        if self.plain:
            return EvaluationResult(outcome, as_reason(reason), usage=usage)
        return verify(self.condition, self.record, self.layout.shown, criteria, outcome, reason, usage)


@dataclass(frozen=True, slots=True)
class Judge:
    """The two pure halves of a verdict, which need no model: what to ask, and what a reply means.

    `prompt` replaces the system prompt. `plain` asks only for a reason and an outcome and takes the model's word for
    them: it exists to measure what verification is worth, and proves nothing.
    """

    profile: Profile = field(default_factory=Profile)
    _: KW_ONLY
    max_tokens: int = 4096
    prompt: str | None = None
    max_evidence_bytes: int = MAX_EVIDENCE_BYTES
    plain: bool = False

    def __post_init__(self) -> None:
        check_count(self.max_tokens or 0, "max_tokens")
        check_count(self.max_evidence_bytes or 0, "max_evidence_bytes")
        if self.prompt is not None and not (isinstance(self.prompt, str) and self.prompt.strip()):
            raise InvalidValueError("the judge's prompt must be text that is not blank")
        if self.plain and self.prompt is None:
            raise InvalidValueError("a plain judge needs a prompt of its own, since the default one asks for quotes")

    def request(self, evaluation: Evaluation) -> Request:
        """The same evaluation always gives the same request."""
        return self.hear(evaluation).request

    def verdict(self, evaluation: Evaluation, reply: Reply) -> EvaluationResult:
        """Verify a reply to `request(evaluation)`. Raises `EvaluationError` if it holds no verdict."""
        return self.hear(evaluation).verdict(reply)

    def hear(self, evaluation: Evaluation) -> Hearing:
        """Lay the evidence out once, for both the request and the verdict."""
        profile = self.profile
        system = self.prompt or prompts.prompt("judge_compact" if profile.compact else "judge")
        question = f"CONDITION\n{evaluation.condition}"
        if not self.plain and (items := list_items(evaluation.condition)):
            listed = "\n".join(f"[{number}] {one_line(item, 80)}" for number, item in enumerate(items, 1))
            question += "\n\n" + prompts.prompt("judge_items", items=listed)
        question = scrub(question)
        max_tokens = min(self.max_tokens, profile.max_output_tokens or self.max_tokens)
        free_tokens = profile.context_window - profile.framing_tokens - min(max_tokens, profile.context_window // 2)
        room = int(free_tokens * _BYTES_PER_TOKEN) - len(system) - len(question.encode())
        previous = evaluation.previous
        try:
            record = read_evidence(evaluation.evidence)
            earlier_verdict = f"{previous.outcome}: {previous.reason}" if previous else ""
            layout = lay_out(record, earlier_verdict, min(room, self.max_evidence_bytes))
        except RecursionError:
            raise InvalidValueError("the evidence is nested too deeply, or holds itself") from None
        request = Request(
            (UserMessage(f"{question}\n\n{layout.text}\n\n{prompts.prompt('judge_closing')}"),),
            system,
            max_tokens=max_tokens,
            schema=PLAIN_SCHEMA if self.plain else VERDICT_SCHEMA,
            effort="low",
        )
        return Hearing(evaluation.condition, record, layout, request, self.plain)


def _parse(reply: Reply, max_tokens: int) -> tuple[list[Criterion], Outcome, str]:
    if reply.stop is Stop.LENGTH:
        raise ValueError(f"its reply was cut off at {max_tokens:,} tokens; give the evaluator a larger max_tokens")
    if reply.stop is not Stop.END:
        raise ValueError(f"it refused: {reply.detail}" if reply.stop is Stop.REFUSAL else "it called a tool")
    try:
        value = _lenient.decode(unwrap_json(reply.message.text))
    except json.JSONDecodeError:
        raise ValueError(f"its reply is not JSON: {scrub(reply.message.text)[:200]!r}") from None
    verdict = msgspec.convert(value, _Verdict, strict=False)
    criteria = [
        Criterion(scrub(each.requirement), each.about.strip().lower(), scrub(each.quote or ""), each.met)
        for each in verdict.criteria or ()
    ]
    if any(each.about not in _ABOUT for each in criteria):
        raise ValueError(f"a criterion's `about` is none of {', '.join(_ABOUT)}")
    if not verdict.reason.strip():
        raise ValueError("its reason is blank")
    return criteria, Outcome(verdict.outcome.strip().lower()), verdict.reason.strip()


class ModelEvaluator:
    """Asks a model for a verdict with quotes, in one call with no tools, and has code verify them.

    `max_tokens` caps that one reply. `evaluate` raises `EvaluationError` for a reply with no verdict, and lets
    `ModelError` through. After a prompt that was too long, the next one for the same condition is a third of the size.
    """

    _plain = False

    def __init__(
        self,
        model: LanguageModel | str,
        *,
        max_tokens: int = 4096,
        prompt: str | None = None,
        max_evidence_bytes: int = MAX_EVIDENCE_BYTES,
    ) -> None:
        if isinstance(model, str):
            from goalagent.models.specs import resolve_model

            model = resolve_model(model)
        if not callable(getattr(model, "generate", None)):
            raise InvalidValueError(f"a judge is a LanguageModel or a model's spec, not {model!r:.80}")
        self.model: LanguageModel = model
        self._judge = Judge(
            max_tokens=max_tokens, prompt=prompt, max_evidence_bytes=max_evidence_bytes, plain=self._plain
        )
        self._refits: dict[str, int] = {}

    @property
    def judge(self) -> Judge:
        # A model may learn its window only when it is loaded or first called.
        if self._judge.profile is not self.model.profile:
            self._judge = replace(self._judge, profile=self.model.profile)
        return self._judge

    def request(self, evaluation: Evaluation) -> Request:
        return self.judge.request(evaluation)

    def verdict(self, evaluation: Evaluation, reply: Reply) -> EvaluationResult:
        return self.judge.verdict(evaluation, reply)

    async def evaluate(self, evaluation: Evaluation) -> EvaluationResult:
        judge, large = self.judge, is_large(evaluation.evidence)
        if refit := self._refits.get(evaluation.condition):
            judge = replace(judge, max_evidence_bytes=refit)
        hearing = await in_thread(judge.hear, evaluation) if large else judge.hear(evaluation)
        try:
            reply = await ask(self.model, hearing.request)
        except ModelError as error:
            if error.fault is Fault.CONTEXT:
                if len(self._refits) >= _MOST_REFITS_KEPT:
                    del self._refits[next(iter(self._refits))]
                self._refits[evaluation.condition] = len(hearing.layout.text.encode()) // 3
            raise
        return await in_thread(hearing.verdict, reply) if large else hearing.verdict(reply)


class BaselineEvaluator(ModelEvaluator):
    """For benchmarks only: asks for `{"reason", "outcome"}` with your `prompt`, and verifies nothing."""

    _plain = True

    def __init__(self, model: LanguageModel | str, *, prompt: str, **options: Any) -> None:
        super().__init__(model, prompt=prompt, **options)
