from dataclasses import replace

import pytest

from goalagent.base.errors import InvalidValueError
from goalagent.models.messages import AssistantMessage, Request, Stop, ToolCall, UserMessage
from goalagent.models.model import Fault, LanguageModel, ModelError, Price
from goalagent.models.scripted import ScriptedModel
from tests.models.provider import HELLO

pytestmark = pytest.mark.anyio


async def test_a_list_is_played_in_order_and_then_runs_out():
    model = ScriptedModel(["hi", {"a": 1}, ToolCall("f"), [ToolCall("f"), ToolCall("g")]])
    assert isinstance(model, LanguageModel)
    text, data, one, two = [await model.generate(HELLO) for _ in range(4)]
    assert (text.message.text, data.message.text, text.stop) == ("hi", '{"a":1}', Stop.END)
    assert (one.stop, len({call.id for call in two.message.calls})) == (Stop.TOOL_CALLS, 2)
    assert model.requests == [HELLO] * 4
    with pytest.raises(ModelError, match="no reply for call 5"):
        await model.generate(HELLO)


async def test_a_function_sees_the_request():
    async def shout(request):
        return request.messages[-1].text.upper()

    heard = []
    await ScriptedModel(shout).generate(replace(HELLO, on_text=heard.append))
    assert heard == ["HELLO"]


async def test_usage_is_priced_and_stays_within_the_cap():
    reply = await ScriptedModel(["x" * 1000], price=Price(0, 1e5)).generate(replace(HELLO, max_tokens=10))
    assert (reply.usage.output_tokens, reply.usage.cost) == (10, 1.0)


async def test_the_memo_does_not_change_the_count():
    model, memo = ScriptedModel(lambda _: "ok"), {}
    await model.generate(replace(HELLO, memo=memo))
    longer = [*HELLO.messages, AssistantMessage("ok"), UserMessage("more" * 50)]
    assert await model.generate(Request(longer, memo=memo)) == await model.generate(Request(longer))


async def test_faults_can_be_scripted():
    model = ScriptedModel([ConnectionError("down"), 7])
    with pytest.raises(ModelError) as caught:
        await model.generate(HELLO)
    assert caught.value.fault is Fault.TRANSIENT
    with pytest.raises(InvalidValueError, match="not 7"):
        await model.generate(HELLO)
