"""Time a call as history grows: `python -m tests.models.speed`. The server runs in a process of its own."""

import asyncio
import multiprocessing
import os
import statistics
import time
from collections import deque

from goalagent.models.messages import AssistantMessage, Request, ToolCall, ToolResult, ToolSpec, UserMessage
from tests.models.provider import APIS, KEY, Provider, says

TURNS = (20, 200, 1000)
TOOL = ToolSpec("read", "Read a file.", {"type": "object", "properties": {"path": {"type": "string"}}})


def serve(api, pipe):
    provider = Provider()
    provider.bodies = deque(maxlen=1)
    provider.answer(says(api, *["word "] * 20))
    pipe.send(provider.url)
    pipe.recv()


async def measure(api, url):
    """The median wall and CPU milliseconds of the 19 calls up to each length of history."""
    adapter, name = APIS[api]
    model, memo, messages, times = adapter(name, base_url=url, api_key=KEY), {}, [UserMessage("Go.")], []
    for turn in range(max(TURNS)):
        messages.append(AssistantMessage(calls=(ToolCall("read", {"path": str(turn)}, f"call_{turn}"),)))
        messages.append(ToolResult(f"call_{turn}", "read", os.urandom(512).hex()))
        wall, cpu = time.perf_counter(), time.process_time()
        await model.generate(Request(messages, "Be brief.", (TOOL,), conversation_id="goal", memo=memo))
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return [[1000 * statistics.median(kind) for kind in zip(*times[n - 19 : n], strict=True)] for n in TURNS]


if __name__ == "__main__":
    print(f"ms a call, wall / CPU, at {TURNS} turns")
    for api in APIS:
        ours, theirs = multiprocessing.Pipe()
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(api, theirs), daemon=True)
        server.start()
        print(f"{api:20}", *(f"{wall:6.1f} / {cpu:.1f}" for wall, cpu in asyncio.run(measure(api, ours.recv()))))
        ours.send(None)
        server.join()
