"""Each way that a call fails, and what the caller is told to do about it."""

import socket
import time
import traceback
from dataclasses import replace
from email.utils import formatdate

import pytest

from goalagent.models.model import Fault, ModelError
from tests.models.provider import APIS, HELLO, KEY, Answer, chunk, response, says, stream, text_events

pytestmark = pytest.mark.anyio

TRANSIENT, PERMANENT, CONTEXT = Fault.TRANSIENT, Fault.PERMANENT, Fault.CONTEXT


async def failure(provider, api, answer, request=HELLO, **options):
    provider.answer(answer)
    provider.bodies.clear()
    with pytest.raises(ModelError) as caught:
        await provider.model(api, **options).generate(request)
    assert len(provider.bodies) == 1
    assert str(caught.value).isprintable()
    return caught.value


def error(message="no", **fields):
    return {"error": {"message": message, **fields}}


async def test_statuses_are_classified(provider, api):
    for status, body, fault, cause in [
        (529, error("Overloaded", type="overloaded_error"), TRANSIENT, "Overloaded"),
        (502, "<html>\n<h1>Bad\x1b[2J gateway</h1>", TRANSIENT, "gateway"),
        (500, "", TRANSIENT, "500"),
        (408, error(), TRANSIENT, "408"),
        (409, error(), TRANSIENT, "409"),
        (429, error(code="slow_down"), TRANSIENT, "slow_down"),
        (429, error(details={"error_code": "ramp_limit_exceeded"}), TRANSIENT, "ramp_limit"),
        (429, error(type="insufficient_quota", code="credit_balance_exhausted"), PERMANENT, "credit_balance"),
        (
            429,
            error(type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}),
            PERMANENT,
            "spend",
        ),
        (402, error(type="billing_error"), PERMANENT, "billing"),
        (404, {"error": "model 'x' not found"}, PERMANENT, "model 'x' not found"),
        (422, {"detail": [{"msg": "field required"}]}, PERMANENT, "field required"),
        (413, error(type="request_too_large"), CONTEXT, "too_large"),
        (400, {"object": "error", "message": "This model's maximum context length is 4096"}, CONTEXT, "4096"),
        (
            500,
            error("the request exceeds the available context size", type="exceed_context_size_error"),
            CONTEXT,
            "size",
        ),
        (400, [error("The input token count exceeds the maximum number of tokens", code=400)], CONTEXT, "input token"),
    ]:
        found = await failure(provider, api, Answer(body, status))
        assert (found.fault, found.billed) == (fault, False), body
        assert cause in str(found)


async def test_a_gateway_timeout_may_have_been_billed(provider, api):
    found = await failure(provider, api, Answer("timeout", 504))
    assert (found.fault, found.billed) == (TRANSIENT, True)


async def test_a_redirect_is_not_followed(provider, api):
    found = await failure(provider, api, Answer("", 307, headers={"location": f"{provider.url}/elsewhere"}))
    assert found.fault is PERMANENT


async def test_the_server_may_overrule_the_status(provider, api):
    assert (await failure(provider, api, Answer(error(), 500, headers={"x-should-retry": "false"}))).fault is PERMANENT
    assert (await failure(provider, api, Answer(error(), 400, headers={"x-should-retry": "true"}))).fault is TRANSIENT


async def test_wait_hints_are_read(provider, api):
    for headers, seconds in [
        ({"retry-after-ms": "250", "retry-after": "9"}, 0.25),
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": formatdate(time.time() + 3600, usegmt=True)}, pytest.approx(3600, abs=120)),
        ({"retry-after": "-3"}, 0),
        ({"retry-after": "nan"}, None),
        ({"retry-after": "soon"}, None),
    ]:
        assert (await failure(provider, api, Answer(error(), 429, headers=headers))).retry_after_seconds == seconds


async def test_no_part_of_a_key_is_in_an_error_or_its_traceback(provider, api):
    found = await failure(provider, api, Answer(error(f"Bad key {KEY} or sk-proj-abcd********wxyz."), 401))
    shown = "".join(traceback.format_exception(found))
    assert "check the API key" in shown
    assert not any(part in shown for part in (KEY, "abcd", "wxyz"))


async def test_a_refused_connection_costs_nothing(api):
    adapter, name = APIS[api]
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ModelError, match=f"cannot be reached at {address}") as caught:
            await adapter(name, api_key=KEY, base_url=f"http://me:pass@{address}").generate(HELLO)
    assert (caught.value.fault, caught.value.billed) == (TRANSIENT, False)


@pytest.mark.parametrize(
    ("then", "cause"),
    [("end", "before it was complete"), ("cut", "lost the connection"), ("hang", "timed out"), ("ping", "timed out")],
)
async def test_a_stream_that_stops_short_has_an_unknown_cost(provider, api, then, cause):
    begun = text_events(api, "a", "b", "c")[:3]
    found = await failure(provider, api, stream(*begun, then=then), timeout_seconds=0.2 if "timed" in cause else 60)
    assert (found.fault, found.billed, found.usage) == (TRANSIENT, True, None)
    assert cause in str(found)


@pytest.mark.parametrize("then", ["cut", "ping"])
async def test_trouble_after_the_last_event_does_not_lose_the_reply(provider, api, then):
    provider.answer(says(api, "whole", then=then))
    assert (await provider.model(api).generate(HELLO)).message.text == "whole"


async def test_a_success_that_is_no_reply_is_an_error(provider, api):
    for answer in [
        Answer("<html>Sign in</html>", content_type="text/html"),
        Answer('{"choices": ['),
        Answer(""),
        Answer({}),
        Answer([]),
        Answer(error("upstream died")),
        stream("{broken"),
        stream("7"),
        stream("[DONE]"),
    ]:
        found = await failure(provider, api, answer)
        assert (found.fault, found.billed) == (TRANSIENT, True), answer


@pytest.mark.parametrize(
    ("api", "event", "fault"),
    [
        ("anthropic-messages", {"type": "error", **error(type="overloaded_error")}, TRANSIENT),
        ("anthropic-messages", {"type": "error", **error(type="invalid_request_error")}, PERMANENT),
        ("openai-responses", {"type": "error", "code": "server_error", "message": "no"}, TRANSIENT),
        ("openai-responses", {"type": "error", **error(code="insufficient_quota")}, PERMANENT),
        ("openai-chat", error(code=502), TRANSIENT),
        ("openai-chat", {"object": "error", "message": "no", "code": 400}, PERMANENT),
    ],
)
async def test_an_error_in_a_stream_fails_the_call(provider, api, event, fault):
    found = await failure(provider, api, stream(*text_events(api, "a", "b", "c")[:3], event))
    assert (found.fault, found.billed, found.usage) == (fault, True, None)
    assert str(found).endswith(": no")


async def test_a_failed_response_keeps_its_usage(provider):
    failed = response(status="failed", **error(code="server_error"))
    found = await failure(provider, "openai-responses", stream({"type": "response.failed", "response": failed}))
    assert (found.fault, found.billed, found.usage.tokens) == (TRANSIENT, True, 15)


async def test_an_overflow_reported_as_an_event_costs_nothing(provider):
    found = await failure(provider, "openai-responses", stream({"type": "error", "code": "context_length_exceeded"}))
    assert (found.fault, found.billed) == (CONTEXT, False)


async def test_a_nonstandard_error_line_is_heard_even_after_the_finish(provider):
    answer = stream(chunk("stop", content="hi"))
    answer.body += 'error: {"code": 500, "message": "slot lost"}\n\n'
    assert "slot lost" in str(await failure(provider, "openai-chat", answer))


async def test_a_server_that_ignores_the_cap_is_cut_off(provider):
    answer = stream(*[chunk(content="x" * 1_000_000)] * 18, then="hang")
    found = await failure(provider, "openai-chat", answer, replace(HELLO, max_tokens=10))
    assert found.billed
    assert "beyond the output cap" in str(found)


async def test_a_permanent_fault_says_what_it_lies_in(provider, api):
    for status, body, about in [
        (400, error("Your credit balance is too low"), "funds"),
        (429, error(type="insufficient_quota"), "funds"),
        (401, error(), "access"),
        (400, error(code="content_policy_violation"), "request"),
    ]:
        assert (await failure(provider, api, Answer(body, status))).about == about
