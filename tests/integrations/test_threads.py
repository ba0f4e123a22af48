"""Model calls from threads that a tool, a loop or a `metered` block sets to work."""

import asyncio
import gc
import inspect
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue

import openai
import pytest

from goalagent import Agent, AssistantMessage, Reply, ToolCall, Usage
from tests.integrations import stacks
from tests.integrations.stacks import GPT, STACKS
from tests.integrations.test_wire import Bench
from tests.support import accept, assert_at_rest

serve = stacks.serve


def asker():
    client = openai.OpenAI(max_retries=0)
    return lambda _=None: client.chat.completions.create(model=GPT, messages=[{"role": "user", "content": "Goal\nS"}])


def pursue(tool, stack="loop-chat", **options):
    run = Agent(worker=STACKS[stack]([tool]), evaluator=accept, store=":memory:").pursue("G", **options)
    assert_at_rest(run)
    return run


def in_a_new_pool(ask, _):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(ask, range(3)))


def in_an_older_pool(ask, pool):
    list(pool.map(ask, range(3)))


def in_threads(ask, _):
    threads = [threading.Thread(target=ask) for _ in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()


def in_multiprocessings_threads(ask, _):
    with ThreadPool(2) as pool:
        pool.map(ask, range(3))


def in_another_loops_executor(ask, _):
    async def main():
        await asyncio.gather(*(asyncio.get_running_loop().run_in_executor(None, ask) for _ in range(3)))

    asyncio.run(main())


@pytest.mark.parametrize(
    "spread", [in_a_new_pool, in_an_older_pool, in_threads, in_multiprocessings_threads, in_another_loops_executor]
)
def test_a_tools_threads_are_paid_for(serve, spread):
    def work() -> str:
        """Ask three times."""
        spread(ask, pool)
        return "asked"

    model, ask = serve({"G": [ToolCall("work"), "done"]}), asker()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        run = pursue(work)

    assert (run.status, run.turns, len(model.requests), run.usage.tokens) == ("completed", 2, 5, model.tokens)


@pytest.mark.parametrize("stack", ["loop-chat", "pydantic-responses", "langchain-openai", "agents-responses"])
def test_a_tools_thread_pool_cannot_pass_the_ceiling(serve, stack):
    def work() -> str:
        """Ask often."""
        with ThreadPoolExecutor(4) as pool:
            return str(len(list(pool.map(ask, range(30)))))

    def greedy(request):
        return Reply(AssistantMessage("so"), usage=Usage(10, min(request.max_tokens, 4000)))

    model, ask = serve({"G": [ToolCall("work"), "done"], "S": greedy}), asker()
    run = pursue(work, stack, max_tokens=30_000)

    assert run.status == "limited", run.reason
    assert 20_000 < run.usage.tokens == model.tokens <= 30_000


def test_threads_that_a_goal_leaves_behind_serve_others_for_nothing(serve):
    def answer():
        while jobs.get():
            try:
                answers.put(ask().choices[0].message.content)
            except Exception as error:
                answers.put(error)

    def work() -> str:
        """Start a service."""
        threading.Thread(target=answer, daemon=True).start()
        return str(pool.submit(int).result())

    jobs, answers = SimpleQueue(), SimpleQueue()
    serve({"G": [ToolCall("work"), "done"], "S": ["served"]})
    ask = asker()
    with ThreadPoolExecutor(1) as pool:
        pursue(work)
        jobs.put(True)
        jobs.put(False)

        assert answers.get(timeout=30) == pool.submit(ask).result().choices[0].message.content == "served"


def test_a_shared_pool_charges_only_the_jobs_of_the_block_and_gets_no_other_context():
    bench, mine = Bench(max_tokens=100_000), ContextVar("mine", default=None)
    inside, outside = threading.Event(), threading.Event()

    def neighbour():
        inside.wait(30)
        pool.submit(bench.chat).result()
        outside.set()

    mine.set("set")
    threading.Thread(target=neighbour).start()
    with ThreadPoolExecutor(1) as pool, bench.metered():
        pool.submit(bench.chat).result()
        inside.set()
        assert outside.wait(30)
        assert pool.submit(mine.get).result() is None

    assert (len(bench.sent), bench.pool.spent.tokens) == (2, 15)


def test_threads_still_run_where_an_error_reporter_has_wrapped_them_first(monkeypatch):
    def start(thread):
        """As Sentry's SDK does by default."""
        function = getattr(thread.run, "__func__", thread.run)
        thread.run = lambda: function(threading.current_thread())
        plain(thread)

    plain, bench = inspect.unwrap(threading.Thread.start), Bench(max_tokens=100_000)
    monkeypatch.setattr(threading.Thread, "start", start)
    with bench.metered():
        in_threads(bench.chat, None)

    assert (len(bench.sent), bench.pool.spent.tokens) == (3, 45)


def test_a_thread_that_has_ended_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        with Bench(max_tokens=100).metered():
            (thread := threading.Thread(target=int)).start()
            thread.join()
        gone = weakref.ref(thread)
        del thread
        assert gone() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("client", ["sync", "async"])
def test_async_code_that_blocks_on_its_threads_is_an_error_and_no_deadlock(serve, monkeypatch, client):
    def ask_async(_):
        asyncio.run(openai.AsyncOpenAI().chat.completions.create(model=GPT, messages=[]))

    async def work() -> str:
        """Hold the loop."""
        in_a_new_pool(asker() if client == "sync" else ask_async, None)
        return "asked"

    monkeypatch.setattr("goalagent.integrations.purse._BLOCKED_SECONDS", 0.05)
    model = serve({"G": [ToolCall("work"), "done"]})
    run = pursue(work)

    assert (run.status, len(model.requests)) == ("interrupted", 1)
    assert "await the thread" in run.reason


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_does_not_wait_for_the_goal(serve):
    def work() -> str:
        """Ask from another process."""
        (process := multiprocessing.get_context("fork").Process(target=asker())).start()
        process.join(20)
        ended.append(process.exitcode)
        process.kill()
        return "asked"

    ended = []
    serve({"G": [ToolCall("work"), "done"]})

    assert (pursue(work).status, ended) == ("completed", [0])
