import pytest

from goalagent import (
    MAX_CONDITION_CHARS,
    Block,
    Controller,
    Engine,
    EvaluationError,
    EvaluationRecord,
    EvaluationResult,
    InvalidValueError,
    NotYet,
    State,
    TooLargeError,
    Usage,
    WorkInput,
    WorkResult,
    decode_state,
    decode_work_input,
    prepare,
)
from tests.continuation.running import advance, answering, create

pytestmark = pytest.mark.anyio


@pytest.fixture
async def engine(clock):
    engine, setup = Engine(":memory:", clock=clock), prepare("it holds")
    await create(engine, controller_state=setup.controller_state, input=setup.work_input)
    return engine


def judging(evaluator):
    return Controller(evaluator if callable(evaluator) else answering(evaluator)).decide


def test_prepare_strips_and_counts_code_points():
    condition = "😀" * MAX_CONDITION_CHARS
    setup = prepare(f"\n {condition}\t")
    assert decode_state(setup.controller_state) == State(condition=condition)
    assert decode_work_input(setup.work_input) == WorkInput(condition=condition)
    with pytest.raises(TooLargeError, match="4,001"):
        prepare(condition + "!")


@pytest.mark.parametrize("condition", ["", " \n", "\ufeff", None, b"bytes"])
def test_prepare_needs_words(condition):
    with pytest.raises(InvalidValueError):
        prepare(condition)


@pytest.mark.parametrize(
    "changes",
    [
        {"version": 2},
        {"condition": " "},
        {"evaluations": -1},
        {"evaluations": 1},
        {"last": {"outcome": "continue", "reason": "why"}},
        {"evaluations": 1, "last": {"outcome": "maybe", "reason": "why"}},
        {"evaluations": 1, "last": {"outcome": "continue", "reason": " "}},
    ],
)
def test_a_bad_state_is_rejected(changes):
    with pytest.raises(InvalidValueError):
        decode_state(prepare("it holds").controller_state | changes)


@pytest.mark.parametrize("changes", [{"kind": "task"}, {"condition": ""}, {"evaluation": -1}, {"reason": 5}])
def test_a_bad_work_input_is_rejected(changes):
    with pytest.raises(InvalidValueError):
        decode_work_input(prepare("it holds").work_input | changes)


async def test_continue_tells_the_worker_why_and_the_judge_what_it_said(engine):
    work = answering(WorkResult({"tests": "fail"}))
    judge = answering(
        EvaluationResult("continue", "one fails", feedback=["test_a"], usage=Usage(3)),
        EvaluationResult("complete", "all pass", usage=Usage(4)),
    )
    for _ in range(2):
        run = await advance(engine, work=work, decide=judging(judge))
    told = WorkInput(condition="it holds", evaluation=1, reason="one fails", feedback=["test_a"])
    assert decode_work_input(work.requests[1].input) == told
    assert [(each.condition, each.evidence, each.attempt, each.previous) for each in judge.requests] == [
        ("it holds", {"tests": "fail"}, 1, None),
        ("it holds", {"tests": "fail"}, 2, EvaluationRecord("continue", "one fails")),
    ]
    assert (run.status, run.reason, run.accounting.usage) == ("completed", "all pass", Usage(7))
    assert run.output == {"condition": "it holds", "evaluations": 2, "outcome": "complete", "reason": "all pass"}
    assert decode_state(run.controller_state).last == EvaluationRecord("complete", "all pass")


@pytest.mark.parametrize("output", [0, False, "", {"total": 3}])
async def test_the_evaluators_output_is_the_goals(engine, output):
    run = await advance(engine, decide=judging(lambda _: EvaluationResult("complete", "shown", output=output)))
    assert run.output == output


@pytest.mark.parametrize("block", [None, Block("credentials", "the key")])
async def test_blocked_keeps_the_next_input(engine, block):
    run = await advance(engine, decide=judging(EvaluationResult("blocked", "no key", "ask", block=block)))
    summary = {"condition": "it holds", "evaluations": 1, "outcome": "blocked", "reason": "no key"}
    assert (run.status, run.block) == ("blocked", block or Block("goal", summary))
    assert decode_work_input(run.next_input).feedback == "ask"


@pytest.mark.parametrize(
    "fields",
    [
        {"outcome": "done"},
        {"reason": " "},
        {"reason": "x" * 4097},
        {"outcome": "continue", "output": 0},
        {"outcome": "continue", "block": Block("kind")},
        {"outcome": "continue", "feedback": {1}},
        {"feedback": ""},
        {"block": Block("kind")},
        {"output": float("nan")},
        {"outcome": "blocked", "output": 1},
        {"outcome": "blocked", "block": "a key"},
    ],
)
async def test_an_invalid_verdict_is_none_and_is_still_paid_for(engine, fields):
    verdict = EvaluationResult(**{"outcome": "complete", "reason": "shown", "usage": Usage(9)} | fields)
    run = await advance(engine, decide=judging(verdict))
    assert (run.status, run.phase, run.accounting.usage) == ("interrupted", "decision", Usage(9))
    assert run.reason.startswith("the evaluator's verdict is not valid")
    assert decode_state(run.controller_state).evaluations == 0


@pytest.mark.parametrize(
    ("answer", "tokens"),
    [(True, 0), (EvaluationResult("complete", "shown", usage=Usage(-1)), 0), (EvaluationError("cut off", Usage(9)), 9)],
)
async def test_a_judge_that_fails_has_given_no_verdict(engine, answer, tokens):
    run = await advance(engine, decide=judging(answer))
    assert (run.status, run.accounting.usage.tokens) == ("interrupted", tokens)


async def test_not_yet_decides_the_same_work_later(engine, clock):
    work, judge = answering(WorkResult()), answering(NotYet("deploying"), EvaluationResult("complete", "up"))
    run = await advance(engine, work=work, decide=judging(judge))
    assert (run.status, run.reason) == ("waiting", "deploying")
    clock.advance(60)
    await engine.resume_due("goal")
    run = await advance(engine, work=work, decide=judging(judge))
    assert (run.status, len(work.requests), run.output["evaluations"]) == ("completed", 1, 1)


def test_an_evaluator_must_be_callable():
    with pytest.raises(InvalidValueError, match="evaluate method"):
        Controller("anthropic:claude")
