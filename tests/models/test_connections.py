"""One model object, across loops and under load."""

import asyncio
import gc
import subprocess
import sys
import threading
import weakref

import pytest

from goalagent.base.calls import run_sync
from tests.models.provider import HELLO, says


def test_a_model_outlives_its_loops(provider, api):
    provider.answer(says(api, "hi"))
    model, loops = provider.model(api), []

    async def call():
        loops.append(weakref.ref(asyncio.get_running_loop()))
        return (await model.generate(HELLO)).message.text

    assert [run_sync(call()), run_sync(call())] == ["hi", "hi"]
    assert len(provider.connections) == 1
    for _ in range(2):
        assert asyncio.run(call()) == "hi"
        assert provider.closed.acquire(timeout=30)
    assert len(provider.bodies) == 4
    gc.collect()
    assert [loop() for loop in loops[2:]] == [None, None]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_loop_that_was_closed_by_hand_is_let_go(provider):
    provider.answer(says("openai-chat", "hi"))
    model, loop = provider.model("openai-chat"), asyncio.new_event_loop()
    loop.run_until_complete(model.generate(HELLO))
    loop.close()
    loop = weakref.ref(loop)
    assert asyncio.run(model.generate(HELLO)).message.text == "hi"
    gc.collect()
    assert loop() is None


@pytest.mark.anyio
async def test_500_calls_are_in_flight_at_once(provider):
    resource = pytest.importorskip("resource")
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2048:
        pytest.skip("both ends of 500 connections need more open files")
    provider.answer(says("openai-chat", "hi"))
    provider.gate = threading.Barrier(500)
    model = provider.model("openai-chat")
    replies = await asyncio.gather(*(model.generate(HELLO) for _ in range(500)))
    assert [reply.message.text for reply in replies] == ["hi"] * 500


@pytest.mark.anyio
async def test_cancelling_a_call_hangs_up(provider, api):
    provider.answer(says(api, "hi", then="ping"))
    provider.answers[0].body = ""
    call = asyncio.ensure_future(provider.model(api).generate(HELLO))
    while not provider.bodies:
        await asyncio.sleep(0.001)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert await asyncio.to_thread(provider.closed.acquire, timeout=30)


FIRST_USE = """
import asyncio, resource, sys, threading
from goalagent.models.messages import Request, UserMessage
from goalagent.models.openai_chat import OpenAIChatModel

class Spy:
    def find_spec(self, name, *_):
        if name in ("openai", "anthropic"):
            print(name, "on the loop" if threading.current_thread() is threading.main_thread() else "in a thread")

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
sys.meta_path.insert(0, Spy())
model = OpenAIChatModel("m", base_url=sys.argv[1])
print("built")

async def main():
    print(len(await asyncio.gather(*(model.generate(Request([UserMessage("hi")])) for _ in range(150)))))

asyncio.run(main())
"""


def test_first_calls_import_off_the_loop_and_queue_within_the_file_limit(provider):
    pytest.importorskip("resource")
    provider.answer(says("openai-chat", "hi"))
    done = subprocess.run([sys.executable, "-c", FIRST_USE, provider.url], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("built\nopenai in a thread\n150\n", "")
