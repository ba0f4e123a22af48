import json
import threading

import pytest

from goalagent.base.errors import EvaluationError, InvalidValueError
from goalagent.base.usage import Usage
from goalagent.goal.judge import BaselineEvaluator, Judge, ModelEvaluator
from goalagent.goal.verdicts import Evaluation, EvaluationRecord, Outcome
from goalagent.models.messages import AssistantMessage, Reply, Stop
from goalagent.models.model import Fault, ModelError, Profile
from goalagent.models.scripted import ScriptedModel
from tests.goal.judging import call, met, ran, verdict

pytestmark = pytest.mark.anyio

CASE = Evaluation("the tests pass", ran(call("run_command", "12 passed", command="pytest")))
GOOD = json.dumps(verdict(met("12 passed")))


async def test_one_structured_call_with_no_tools():
    model = ScriptedModel([GOOD])
    evaluator = ModelEvaluator(model, max_tokens=900)
    result = await evaluator.evaluate(CASE)
    [request] = model.requests
    assert (request.tools, request.conversation_id, request.effort, request.max_tokens) == ((), None, "low", 900)
    assert list(request.schema["properties"]) == ["criteria", "reason", "outcome"]
    assert request == evaluator.request(CASE) == Judge(model.profile, max_tokens=900).request(CASE)
    assert result.outcome is Outcome.COMPLETE and result.usage.tokens > 0
    assert result == evaluator.verdict(CASE, Reply(AssistantMessage(GOOD), usage=result.usage))


def test_the_previous_verdict_is_shown_but_is_no_proof():
    evaluation = Evaluation("c", "nothing", previous=EvaluationRecord(Outcome.CONTINUE, "show 12 passed"))
    assert "continue: show 12 passed" in Judge().request(evaluation).messages[0].text
    assert Judge().verdict(evaluation, Reply(AssistantMessage(GOOD))).outcome == "continue"


@pytest.mark.parametrize(
    "text",
    [
        f"```json\n{GOOD}\n```",
        f"<think>maybe {{}}</think>\n```\n{GOOD}```",
        GOOD.replace("complete", "COMPLETE").replace("world", "World"),
        GOOD.replace("12 passed", "12\npassed").replace("true", '"true"'),
    ],
)
async def test_a_dressed_up_verdict_parses(text):
    assert (await ModelEvaluator(ScriptedModel([text])).evaluate(CASE)).outcome == "complete"


async def test_a_reason_keeps_its_fence_and_is_trimmed_if_overlong():
    reasons = ["Run:\n```sh\nmake\n```", "é" * 3000]
    evaluator = ModelEvaluator(ScriptedModel([verdict(outcome="continue", reason=each) for each in reasons]))
    assert (await evaluator.evaluate(CASE)).reason == reasons[0]
    assert 4000 < len((await evaluator.evaluate(CASE)).reason.encode()) <= 4096


@pytest.mark.parametrize(
    ("text", "stop"),
    [
        *((text, Stop.END) for text in ("Yes, this is met", "", "[]", "{}", GOOD[:-20], GOOD + GOOD, "[" * 5000)),
        (GOOD.replace("complete", "probably"), Stop.END),
        (GOOD.replace("world", "vibes"), Stop.END),
        (GOOD.replace("It is proven.", " "), Stop.END),
        (GOOD.replace("true", '"maybe"'), Stop.END),
        (GOOD, Stop.LENGTH),
        (GOOD, Stop.REFUSAL),
    ],
    ids=lambda value: value[:20],
)
async def test_no_verdict_is_an_error_with_the_usage_and_the_reply(text, stop):
    model = ScriptedModel([Reply(AssistantMessage(text), stop, Usage(10, 5))])
    with pytest.raises(EvaluationError, match="no verdict") as raised:
        await ModelEvaluator(model).evaluate(CASE)
    assert (raised.value.usage, raised.value.reply, len(model.requests)) == (Usage(10, 5), text, 1)


async def test_a_provider_error_is_not_masked():
    with pytest.raises(ModelError, match="401"):
        await ModelEvaluator(ScriptedModel([ModelError("401")])).evaluate(CASE)


async def test_asking_again_after_a_prompt_that_was_too_long_fits_tighter():
    def small_window(request):
        return GOOD if len(request.messages[0].text) < 40_000 else ModelError("too long", Fault.CONTEXT)

    evaluator = ModelEvaluator(ScriptedModel(small_window))
    evaluation = Evaluation("c", ran(call("t", "x " * 500_000 + "12 passed")))
    before = evaluator.request(evaluation)
    with pytest.raises(ModelError):
        await evaluator.evaluate(evaluation)
    assert (await evaluator.evaluate(evaluation)).outcome == "complete"
    assert evaluator.request(evaluation) == before


def test_a_small_model_gets_a_request_that_it_can_take():
    profile = Profile(4096, framing_tokens=100, max_output_tokens=1024, compact=True)
    request = Judge(profile).request(Evaluation("c", "word " * 10**5))
    assert request.max_tokens == 1024
    assert len(request.system) < 1000 and len(request.system + request.messages[0].text) < 3 * (4096 - 1024)


async def test_large_evidence_is_read_off_the_event_loop():
    threads = set()

    class Watched(dict):
        def items(self):
            threads.add(threading.current_thread())
            return super().items()

    await ModelEvaluator(ScriptedModel([GOOD])).evaluate(Evaluation("c", Watched(ran(call("t", "x" * 10**6)))))
    assert threads and threading.current_thread() not in threads


async def test_only_the_baseline_takes_a_verdict_without_proof():
    model = ScriptedModel([{"reason": "looks fine", "outcome": "complete"}] * 2)
    assert (await ModelEvaluator(model, prompt="Is it $done?").evaluate(CASE)).outcome == "continue"
    assert (await BaselineEvaluator(model, prompt="Is it $done?").evaluate(CASE)).outcome == "complete"
    assert model.requests[1].system == "Is it $done?"
    assert list(model.requests[1].schema["properties"]) == ["reason", "outcome"]


@pytest.mark.parametrize("options", [{"max_tokens": 0}, {"max_tokens": None}, {"prompt": " "}, {"model": 3}])
def test_bad_options_are_refused(options):
    with pytest.raises(InvalidValueError):
        ModelEvaluator(**{"model": ScriptedModel([]), **options})
