"""A goal's decision stage: gather the evidence, run the checks, ask the judge, and notice a stall."""

from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from hashlib import blake2b

from goalagent.agent.entries import Decided, Deferred, Examined, Judged, Unjudged
from goalagent.agent.events import Notice, Verdict
from goalagent.agent.loop import MAX_IDLE_TURNS, answer_problem, parse_output
from goalagent.base.errors import EvaluationError, LimitReachedError, describe
from goalagent.base.prompts import prompt
from goalagent.base.text import as_reason, clip, scrub
from goalagent.base.usage import NO_USAGE
from goalagent.base.values import Json, encode, json_copy
from goalagent.continuation.handlers import Action, Decision, DecisionRequest
from goalagent.continuation.records import Block
from goalagent.goal.checks import CheckResult
from goalagent.goal.controller import checked_result, decide_later, decision_for, evaluation_for
from goalagent.goal.evidence import CheckRecord, Evidence
from goalagent.goal.judge import ModelEvaluator
from goalagent.goal.state import State, WorkInput, decode_state
from goalagent.goal.verdicts import Criterion, Evaluation, EvaluationResult, NotYet, Outcome, evaluate_with
from goalagent.models.messages import AssistantMessage, Reply, Request
from goalagent.models.model import Fault, LanguageModel, ModelError
from goalagent.runtime import shifts
from goalagent.runtime.evidence import evidence_of, may_have_written
from goalagent.runtime.pursuit import Pursuit, digest_of
from goalagent.workspace.changes import PutBack

MAX_IDLE_ATTEMPTS = 3
JUDGE_TRIES = 3
NOT_YET_SECONDS = 3600
_CHANGES_KEPT = 1000
STALLED = "stalled"
UNVERIFIED = "unverified: no judge or check has looked at this answer"


class Deciding:
    def __init__(self, pursuit: Pursuit, request: DecisionRequest) -> None:
        assert request.stage is not None
        self._pursuit, self._request, self._stage = pursuit, request, request.stage
        self._tree, self._journal, self._talk = pursuit.tree, pursuit.journal, pursuit.journal.talk
        self._meter = pursuit.meter(request.stage)
        self._stalled = bool(request.work.value.get("stalled"))
        self._results: list[CheckResult] = []
        self._world = ""
        self._recorded = dict(self._talk.judged)

    async def decide(self) -> Decision:
        state = decode_state(self._request.controller_state)
        if self._talk.heard:  # The work cannot be finished before the agent has read what the user has said since.
            again = WorkInput(condition=state.condition, evaluation=state.evaluations, reason=prompt("unread_message"))
            return Decision(Action.CONTINUE, "the user has sent a message", next_input=json_copy(again))
        with self._pursuit.on(self._stage, self._metered):
            try:
                result = await self._evaluate(state)
            except NotYet as not_yet:
                return self._later(not_yet)
            except EvaluationError as error:
                if not self._stalled:
                    raise
                result = EvaluationResult(Outcome.CONTINUE, as_reason(str(error)), usage=error.usage)
        return decision_for(state, self._conclude(result))

    async def _evaluate(self, state: State) -> EvaluationResult:
        pursuit, settings, talk = self._pursuit, self._tree.settings, self._talk
        judged = pursuit.role.evaluator is not None
        if self._stalled and (pursuit.output or not (judged or pursuit.checks)):
            misfit = talk.last_words and answer_problem(talk.last_words, pursuit.output)
            reason = state.last.reason if state.last else "it gave no answer"
            return EvaluationResult(
                Outcome.CONTINUE, as_reason(f"its answer does not fit: {misfit}" if misfit else reason)
            )
        # A child that only read has no need of a look at the workspace. What an outside worker did is not all known.
        writes = bool(settings.shift) and (pursuit.depth == 0 or not pursuit.role.model or may_have_written(talk))
        before = await shifts.put_back_protected(settings, self._tree.notify) if writes or pursuit.checks else PutBack()
        if before.altered:
            advice = "Reach the goal without changing them. If a test run wrote them, answer without running it again."
            return _tampered(before.altered, "protected files were changed", advice)
        changes = await shifts.changes(settings) if writes else []
        evidence = evidence_of(talk, pursuit.task, state.condition, changes)
        evaluation = evaluation_for(self._request, state, evidence)
        if pursuit.checks:
            result = await self._check(evaluation, judged)
        else:
            result = await self._judge(evaluation) if judged else EvaluationResult(Outcome.COMPLETE, UNVERIFIED)
        self._world = digest_of(changes, self._results)
        records = (CheckRecord(name=each.name, passed=each.passed, output=each.output) for each in self._results)
        if (examined := Examined(tuple(records), tuple(evidence.get("changes", ())[:_CHANGES_KEPT]))) != talk.examined:
            self._journal.add(examined)
        # A check runs the agent's code, which may have altered a protected file in order to pass. So may another goal,
        # and a third may have put it back already.
        after = await shifts.put_back_protected(settings, self._tree.notify) if self._results else PutBack()
        if paths := sorted({*after.altered, *after.alarms[len(before.alarms) :]}):
            advice = "A check's pass does not count if it alters them. If it is your code that does, change that."
            tampered = _tampered(paths, "protected files were changed while the checks ran", advice)
            return replace(tampered, usage=result.usage)
        return result

    async def _check(self, evaluation: Evaluation, judged: bool) -> EvaluationResult:
        async with AsyncExitStack() as checking:

            async def judge(evaluation: Evaluation) -> EvaluationResult:
                await checking.aclose()  # What changes while the judge thinks is no check's doing.
                return await self._judge(evaluation)

            await checking.enter_async_context(shifts.watching(self._tree.settings, check=True))
            checked = self._pursuit.checked(judge if judged else None, self._results)
            return checked_result(await checked.evaluate(self._private(evaluation, self._pursuit.checks)))

    def _private(self, evaluation: Evaluation, readers: tuple[object, ...]) -> Evaluation:
        """Code of the user's gets a copy, so that it cannot alter what later verdicts are based on."""
        if all(isinstance(each, str | ModelEvaluator) for each in readers):
            return evaluation
        evidence: Evidence = evaluation.evidence.copy()
        evidence["observations"] = [
            {**each, "arguments": json_copy(each["arguments"])} for each in evidence["observations"]
        ]
        return replace(evaluation, evidence=evidence)

    async def _judge(self, evaluation: Evaluation) -> EvaluationResult:
        """Ask the evaluator, and again where its model gave no verdict or found the evidence too long."""
        evaluator = self._pursuit.role.evaluator
        assert evaluator is not None
        evaluate, evaluation = evaluate_with(evaluator), self._private(evaluation, (evaluator,))
        tries = 0
        while True:
            try:
                return checked_result(await evaluate(evaluation))
            except (EvaluationError, ModelError) as error:
                tries += 1
                if isinstance(error, EvaluationError) and error.reply is not None:
                    self._journal.add(Unjudged(as_reason(str(error))))
                curable = error.fault is Fault.CONTEXT if isinstance(error, ModelError) else error.reply is not None
                if not curable or tries == JUDGE_TRIES:
                    if isinstance(error, ModelError):
                        error.args = (f"the judge could not be asked: {error}",)
                    raise
                if self._tree.emit:
                    self._tree.emit(Notice(self._pursuit.id, f"{describe(error)}; asking again"))

    async def _metered(self, model: LanguageModel, request: Request) -> Reply:
        """A reply that was recorded before an interruption is used again, and not bought again."""
        asked = encode((model.name, request.system, request.tools, request.schema, request.messages)).encode()
        digest = blake2b(asked, digest_size=12).hexdigest()
        if known := self._recorded.pop(digest, None):
            return Reply(AssistantMessage(known.text), known.stop, NO_USAGE)

        def record(reply: Reply) -> None:
            if not reply.message.calls:
                self._journal.add(Judged(digest, scrub(reply.message.text), reply.stop))

        return await self._meter(model, request, input_bound=len(asked), record=record)

    def _later(self, not_yet: NotYet) -> Decision:
        now = self._tree.clock.now()
        if self._talk.deferred_since is None:
            self._journal.add(Deferred(now.timestamp()))
        waited = now.timestamp() - (self._talk.deferred_since or 0)
        if waited >= NOT_YET_SECONDS and self._tree.settings.max_time is None:
            self._journal.add(Deferred(None))
            raise LimitReachedError(f"max_time (an hour of waiting, by default) is used up: {not_yet}")
        decision = decide_later(not_yet, now + timedelta(seconds=min(max(waited / 4, 1), 60)))
        return replace(decision, usage=getattr(not_yet, "usage", NO_USAGE))

    def _conclude(self, result: EvaluationResult) -> EvaluationResult:
        """Turn a stall into a block, give a completed goal its output, and record the verdict with the decision."""
        talk, last = self._talk, self._talk.verdict
        before = last.world if last else digest_of([], list(talk.first_checks or ()))
        idle = 0 if talk.progressed or self._world != before else (last.idle if last else 0) + 1
        if result.outcome is Outcome.CONTINUE and (self._stalled or idle >= MAX_IDLE_ATTEMPTS):
            count = f"{MAX_IDLE_TURNS} turns" if self._stalled else f"{MAX_IDLE_ATTEMPTS} attempts"
            reason = as_reason(f"stalled: {count} in a row made no progress; the last verdict: {result.reason}")
            result = replace(result, outcome=Outcome.BLOCKED, reason=reason, block=Block(STALLED))
        if result.outcome is Outcome.COMPLETE and result.output is None:
            result = replace(result, output=self._output())
        result = replace(result, reason=as_reason(result.reason))
        decided = Decided(
            self._request.attempt,
            result.outcome,
            result.reason,
            result.criteria,
            bool(self._pursuit.role.evaluator or self._pursuit.checks),
            self._world,
            0 if result.outcome is Outcome.BLOCKED else idle,
            self._tree.clock.now().timestamp(),
        )
        self._journal.add(decided)
        if emit := self._tree.emit:
            event = Verdict(
                self._pursuit.id, decided.attempt, decided.outcome, decided.reason, decided.criteria, decided.verified
            )
            self._stage.last_words.append(lambda tx: tx.after_commit(partial(emit, event)))
        return result

    def _output(self) -> Json:
        answer = self._talk.answer or ""
        return parse_output(answer) if self._pursuit.output else clip(answer, 500_000)


def _tampered(paths: Iterable[str], what: str, advice: str) -> EvaluationResult:
    listed = clip(", ".join(paths), 2000)
    return EvaluationResult(
        Outcome.CONTINUE,
        as_reason(f"{what}, and have been put back: {listed}"),
        advice,
        criteria=(Criterion("protected files are unchanged", "absence", listed, False, "changes"),),
    )
