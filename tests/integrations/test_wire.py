"""Metering requests as they leave, shown on a pool outside any goal."""

import gzip
import json
import subprocess
import sys

import anthropic
import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from goalagent import Agent, Ledger, Store
from goalagent.base.calls import run_sync
from goalagent.base.errors import InvalidValueError, LimitReachedError, NotFoundError
from goalagent.integrations.bounds import Asked, Sizes
from goalagent.integrations.plain_loop import LoopWorker
from goalagent.integrations.wire import metered
from goalagent.models.model import Price, Profile
from tests.models.provider import calls, chat_usage, chunk, message, output_text, response, stream, text_events
from tests.support import accept

HELLO = [{"role": "user", "content": "hello"}]
ANSWER = chat_usage() | {"choices": [{"index": 0, "message": {"content": "hi"}, "finish_reason": "stop"}]}


class Bench:
    """A pool, and clients whose transport gives `answer`."""

    def __init__(self, **ceiling):
        self.ledger, self.sent, self.held, self.answer = Ledger(Store(":memory:")), [], [], ANSWER
        run_sync(self.ledger.create("pool", **ceiling))
        self.http = httpx2.Client(transport=httpx2.MockTransport(self._reply))
        options = {"api_key": "none", "base_url": "http://provider.invalid", "http_client": self.http}
        self.openai, self.anthropic = openai.OpenAI(**options), anthropic.Anthropic(**options)

    def _reply(self, request):
        self.sent.append(json.loads(request.content))
        self.held.append(self.pool.held.tokens)
        if isinstance(self.answer, Exception):
            raise self.answer
        if isinstance(self.answer, dict):
            return httpx2.Response(200, json=self.answer)
        body = gzip.compress(self.answer.body.replace("\n", "\r\n").encode(), 0)
        headers = {"content-type": "text/event-stream", "content-encoding": "gzip"}
        return httpx2.Response(200, headers=headers, content=(body[at : at + 7] for at in range(0, len(body), 7)))

    @property
    def pool(self):
        return run_sync(self.ledger.get("pool"))

    def metered(self, **options):
        return metered(self.ledger, "pool", **options)

    def chat(self, **options):
        return self.openai.chat.completions.create(**{"model": "mine", "messages": HELLO} | options)


@pytest.fixture
def bench():
    return Bench(max_tokens=5_000_000)


def test_only_model_calls_inside_the_block_are_touched(bench):
    with bench.metered():
        bench.chat()
        bench.http.post("http://provider.invalid/v1/messages", json={"text": "a chat app's message"})
    bench.chat()

    assert [body.get("max_tokens") for body in bench.sent] == [16_384, None, None]
    assert (bench.pool.spent.tokens, bench.pool.held.tokens) == (15, 0)


@pytest.mark.anyio
async def test_an_async_block_meters_async_clients(bench):
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda request: httpx2.Response(200, json=ANSWER)))
    client = openai.AsyncOpenAI(api_key="none", base_url="http://provider.invalid", http_client=http)
    async with bench.metered():
        await client.chat.completions.create(model="mine", messages=HELLO)

    assert bench.pool.spent.tokens == 15


def test_an_empty_list_of_tools_is_left_out(bench):
    with bench.metered():
        bench.chat(tools=[], tool_choice="auto")

    assert not bench.sent[0].keys() & {"tools", "tool_choice"}


def test_an_unknown_pool_is_named(bench):
    with pytest.raises(NotFoundError, match="other"), metered(bench.ledger, "other"):
        pass


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_a_call_that_does_not_fit_is_neither_sent_nor_retried(sdk):
    bench = Bench(max_tokens=1500)
    with bench.metered(), pytest.raises(LimitReachedError, match="max_tokens"):
        if sdk == "openai":
            bench.chat()
        else:
            bench.anthropic.messages.create(model="mine", max_tokens=2000, messages=HELLO)

    assert bench.sent == []


def test_a_stream_is_counted_without_showing_a_usage_chunk_that_nobody_asked_for(bench):
    bench.answer = stream(*text_events("openai-chat", "hé", "llo"))
    with bench.metered():
        text = "".join(each.choices[0].delta.content or "" for each in bench.chat(stream=True))
        asked = list(bench.chat(stream=True, stream_options={"include_usage": True}))

    assert (text, asked[-1].usage.prompt_tokens, bench.pool.spent.tokens) == ("héllo", 10, 30)


@pytest.mark.parametrize("ending", ["cut", "closed", "abandoned"])
def test_a_stream_whose_usage_never_comes_costs_its_hold(bench, ending):
    bench.answer = stream(chunk(content="a")) if ending == "cut" else stream(*text_events("openai-chat", "a", "b"))
    with bench.metered():
        events = bench.chat(stream=True)
        next(events)
        {"cut": lambda: list(events), "closed": events.close, "abandoned": lambda: None}[ending]()

    assert (bench.pool.spent.tokens, bench.pool.held.tokens) == (bench.held[0], 0)


@pytest.mark.parametrize(("error", "billed"), [(httpx2.ConnectError("no"), False), (httpx2.ReadTimeout("slow"), True)])
def test_a_request_that_never_arrived_is_free(bench, error, billed):
    bench.answer, bench.openai.max_retries = error, 0
    with bench.metered(), pytest.raises(openai.APIConnectionError):
        bench.chat()

    assert bench.pool.spent.tokens == bench.held[0] * billed


def test_the_cap_is_shared_among_choices_and_never_raised():
    bench = Bench(max_tokens=10_000)
    with bench.metered():
        bench.chat(n=4, max_completion_tokens=5000)
        bench.chat(max_tokens=7)

    assert 1000 < bench.sent[0]["max_completion_tokens"] * 4 < bench.held[0] <= 10_000
    assert bench.sent[1]["max_tokens"] == 7


def test_thinking_is_kept_below_a_lowered_cap():
    bench = Bench(max_tokens=6000)
    bench.answer = message({"type": "text", "text": "hi"})
    with bench.metered():
        thinking = {"type": "enabled", "budget_tokens": 8000}
        bench.anthropic.messages.create(model="mine", max_tokens=10_000, messages=HELLO, thinking=thinking)

    assert 1024 <= bench.sent[0]["thinking"]["budget_tokens"] < bench.sent[0]["max_tokens"] < 6000


def test_a_dollar_ceiling_needs_a_price():
    bench = Bench(max_cost=1)
    with bench.metered(), pytest.raises(InvalidValueError, match=r"prices=\{'mine'"):
        bench.chat()
    with bench.metered(prices={"mine": Price(1000, 100)}), pytest.raises(LimitReachedError, match="max_cost"):
        bench.chat()
    with bench.metered(prices={"mine": Price(2, 10)}):
        bench.chat()

    assert bench.pool.spent.cost == pytest.approx(70e-6)


def test_a_longer_conversation_is_held_at_its_reported_size_plus_what_is_new(bench):
    bench.answer, opening = calls("openai-chat", ("1", "f", "{}")), [{"role": "user", "content": "x" * 50_000}]
    with bench.metered():
        for messages in (opening, opening + HELLO, [{"role": "user", "content": "y" * 50_000}]):
            bench.chat(messages=messages, max_tokens=1)

    assert [tokens > 50_000 for tokens in bench.held] == [True, False, True]


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "A" * 10**6}]}]}, 48_169, 60_000),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, 128_000, 130_000),
        ({"input": "hi", "tools": [{"type": "web_search"}]}, 128_000, 130_000),
        ({"input": "hi", "previous_response_id": "resp_other"}, 128_000, 130_000),
        ({"previous_response_id": "resp_other"}, 128_000, 130_000),
        ({"conversation": "conv_1"}, 128_000, 130_000),
        ({"input": "hi", "previous_response_id": "resp_1"}, 9005, 11_000),
        ({"input": json.dumps({"type": "input_file"})}, 0, 2000),
    ],
)
def test_input_that_is_not_in_the_request_is_held_for(bench, options, least, most):
    bench.answer = response(output_text("hi"), id="resp_1", usage={"input_tokens": 9000, "output_tokens": 5})
    with bench.metered():
        bench.openai.responses.create(model="mine", input="first")
        bench.openai.responses.create(model="mine", max_output_tokens=16, **options)

    assert least <= bench.held[1] <= most


@given(st.lists(st.tuples(st.integers(0, 5), st.text())))
def test_a_bound_is_never_below_one_token_for_each_byte(edits):
    sizes, items = Sizes(), []
    for kept, text in edits:
        items = [*items[:kept], {"role": "user", "content": text}]
        asked, tokens = Asked(json.dumps(items).encode(), {}), sum(len(item["content"].encode()) for item in items)
        assert sizes.bound(asked, Profile()) >= tokens
        sizes.note(asked, None, tokens)


def test_an_error_outside_a_block_arrives_as_it_was_raised(bench):
    with bench.metered():
        bench.answer = NotFoundError("from a transport of the user's")
    with pytest.raises(NotFoundError) as raised:
        bench.http.post("http://provider.invalid/v1/messages", json={}, headers={"anthropic-version": "1"})

    assert raised.value is bench.answer


def test_a_client_that_is_imported_late_or_patched_for_a_while_is_metered():
    pytest.importorskip("httpx")
    program = f"""
import asyncio, httpx2
from unittest import mock
from goalagent import Ledger
from goalagent.integrations.wire import metered
ledger = Ledger(":memory:")
asyncio.run(ledger.create("pool", max_tokens=100_000))
with mock.patch.object(httpx2.Client, "send", lambda *_: None), metered(ledger, "pool"):
    pass
with metered(ledger, "pool"):
    import httpx
    for each in (httpx, httpx2):
        client = each.Client(transport=each.MockTransport(lambda _: each.Response(200, json={ANSWER})))
        client.post("http://provider.invalid/chat/completions", json=dict(model="mine", messages=[]))
print(asyncio.run(ledger.get("pool")).spent.tokens)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "30\n"


def test_a_request_that_passes_through_two_clients_is_paid_for_once(bench):
    relay = httpx2.Client(transport=httpx2.MockTransport(lambda request: bench.http.send(request)))
    with bench.metered():
        bench.openai.with_options(http_client=relay).chat.completions.create(model="mine", messages=HELLO)

    assert bench.pool.spent.tokens == 15


@pytest.mark.parametrize("streamed", [False, True])
def test_each_pool_of_nested_blocks_pays_once_and_the_lowest_cap_holds(bench, streamed):
    outer = Bench(max_tokens=5000)
    bench.answer = stream(*text_events("openai-chat", "hi")) if streamed else ANSWER
    with outer.metered(), bench.metered(), outer.metered():
        list(bench.chat(stream=streamed))

    assert (outer.pool.spent.tokens, bench.pool.spent.tokens) == (15, 15)
    assert bench.sent[0]["max_tokens"] < 5000


def test_a_call_that_an_outer_block_turns_away_is_free(bench):
    with Bench(max_tokens=10).metered(), bench.metered(), pytest.raises(LimitReachedError):
        bench.anthropic.messages.create(model="mine", max_tokens=2000, messages=HELLO)

    assert (bench.sent, bench.pool.spent.tokens, bench.pool.held.tokens) == ([], 0, 0)


@pytest.mark.parametrize(("ceiling", "status", "tokens"), [(50_000, "completed", 15), (10, "limited", 0)])
@pytest.mark.parametrize("block_is_outside", [True, False])
def test_a_goal_and_a_block_both_pay_whichever_is_inside(ceiling, status, tokens, block_is_outside):
    bench, spare = Bench(max_tokens=ceiling if block_is_outside else 50_000), Bench(max_tokens=10**6)
    outside, inside = (bench, spare) if block_is_outside else (spare, bench)

    def loop(messages, tools):
        with inside.metered():
            messages.append(bench.chat().choices[0].message)

    with outside.metered():
        agent = Agent(worker=LoopWorker(loop), evaluator=accept, store=":memory:")
        run = agent.pursue("G", max_tokens=50_000 if block_is_outside else ceiling)

    assert (run.status, run.usage.tokens, bench.pool.spent.tokens, spare.pool.spent.tokens) == (status, *[tokens] * 3)


@pytest.mark.parametrize(("given", "sent"), [(-1, 16_384), (0, 16_384), ("900", 900), (900.0, 900)])
def test_any_cap_that_a_server_might_take_is_held_for(bench, given, sent):
    with bench.metered():
        bench.chat(max_tokens=given)

    assert bench.sent[0]["max_tokens"] == sent < bench.held[0]


def test_a_deployment_that_needs_no_model_name_is_metered(bench):
    with bench.metered():
        bench.http.post("http://provider.invalid/openai/deployments/mine/chat/completions", json={"messages": HELLO})

    assert bench.pool.spent.tokens == 15


def test_a_loop_that_leaves_at_the_finish_reason_pays_what_it_used(bench):
    bench.answer = stream(*text_events("openai-chat", "a", "b"))
    with bench.metered():
        next(each for each in bench.chat(stream=True) if each.choices[0].finish_reason)
        assert (bench.pool.spent.tokens, bench.pool.held.tokens) == (15, 0)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("odd", [{}, {"user": "cut in an emoji: \ud83d"}, {"temperature": float("nan")}])
def test_a_request_that_was_encoded_by_hand_is_metered(bench, odd, indent):
    with bench.metered():
        for messages in (HELLO, [*HELLO, {"role": "user", "content": "é" * 3000}]):
            body = json.dumps({"model": "mine", "messages": messages} | odd, indent=indent)
            sent = bench.http.post("http://provider.invalid/chat/completions", content=body).request

    assert (bench.pool.spent.tokens, bench.sent[1]["messages"]) == (30, messages)
    assert 5900 < bench.held[1] - bench.held[0] < 6100
    assert int(sent.headers["content-length"]) == len(sent.content) != len(body)


@pytest.mark.parametrize("kind", ["file", "image"])
def test_a_tool_calls_arguments_are_text_whatever_their_type(bench, kind):
    call = {"type": "tool_use", "id": "c", "name": "save", "input": {"type": kind, "text": "x" * 80_000}}
    bench.answer = message()
    with bench.metered():
        bench.anthropic.messages.create(
            model="mine", max_tokens=10, messages=[{"role": "assistant", "content": [call]}]
        )

    assert 80_000 < bench.held[0] < 85_000
