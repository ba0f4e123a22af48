"""Retries, through a real adapter."""

import pytest

from goalagent.models.asking import Retry, ask, current_retry
from goalagent.models.model import ModelError
from tests.models.provider import HELLO, Answer, says, stream

pytestmark = pytest.mark.anyio


class Asker:
    def __init__(self):
        self.waits, self.billed = [], []

    async def sleep(self, seconds):
        self.waits.append(seconds)

    async def meter(self, model, request):
        try:
            reply = await model.generate(request)
        except ModelError as error:
            self.billed.append(error.billed)
            raise
        self.billed.append(True)
        return reply

    async def ask(self, model):
        token = current_retry.set(Retry(tries=4, sleep=self.sleep))
        try:
            return await ask(model, HELLO, meter=self.meter)
        finally:
            current_retry.reset(token)


async def test_each_try_passes_the_meter_and_waits_as_told(provider, api):
    provider.answer(Answer({}, 429, headers={"retry-after": "42"}), stream(then="cut"), says(api, "hi"))
    asker = Asker()
    assert (await asker.ask(provider.model(api))).message.text == "hi"
    assert asker.billed == [False, True, True]
    assert len(provider.bodies) == 3
    assert asker.waits[0] == 42
    assert 1 <= asker.waits[1] <= 1.5


@pytest.mark.parametrize(
    ("answer", "tries"),
    [
        (Answer({}, 503), 4),
        (Answer({}, 401), 1),
        (Answer({"error": {"code": "context_length_exceeded"}}, 400), 1),
        (Answer({"error": {"type": "insufficient_quota"}}, 429), 1),
        (Answer({}, 429, headers={"retry-after": "3600"}), 1),
    ],
)
async def test_asking_gives_up_with_the_cause(provider, api, answer, tries):
    provider.answer(answer)
    asker = Asker()
    with pytest.raises(ModelError, match=f"HTTP {answer.status}"):
        await asker.ask(provider.model(api))
    assert len(provider.bodies) == len(asker.billed) == len(asker.waits) + 1 == tries
