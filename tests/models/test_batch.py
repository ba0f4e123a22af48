from dataclasses import replace

import pytest

from goalagent.base.errors import InvalidValueError
from goalagent.benchmark.judges import without_key
from goalagent.models.batch import batch_line, parse_batch_line
from goalagent.models.model import Fault
from tests.models.provider import HELLO, says

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


@pytest.mark.anyio
async def test_a_line_holds_the_live_body_without_streaming(provider, monkeypatch, api):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    provider.answer(says(api, "hi"))
    model, request = provider.model(api), replace(HELLO, system="Judge.", schema=SCHEMA, effort="low")
    await model.generate(request)
    live = {name: value for name, value in provider.sent.items() if not name.startswith("stream")}
    url = {"openai-responses": "/v1/responses", "openai-chat": "/v1/chat/completions"}.get(api)
    expected = {"method": "POST", "url": url, "body": live} if url else {"params": live}
    assert batch_line(without_key(model.name), "case-1", request) == {"custom_id": "case-1", **expected}


@pytest.mark.parametrize(
    ("line", "fault", "cause"),
    [
        ({"result": {"type": "expired"}}, Fault.TRANSIENT, "expired"),
        (
            {"result": {"type": "errored", "error": {"type": "error", "error": {"type": "invalid_request_error"}}}},
            Fault.PERMANENT,
            "invalid_request",
        ),
        ({"response": None, "error": {"code": "batch_expired", "message": "late"}}, Fault.TRANSIENT, "late"),
        (
            {"response": {"status_code": 400, "body": {"error": {"code": "context_length_exceeded"}}}, "error": None},
            Fault.CONTEXT,
            "400",
        ),
    ],
)
def test_a_failed_entry_is_returned_as_its_error(line, fault, cause):
    custom_id, error = parse_batch_line({"custom_id": "a", **line})
    assert (custom_id, error.fault, error.billed) == ("a", fault, False)
    assert cause in str(error)


@pytest.mark.parametrize("line", [[], {}, {"custom_id": "a", "params": {}}])
def test_other_lines_are_refused(line):
    with pytest.raises(InvalidValueError):
        parse_batch_line(line)


@pytest.mark.parametrize(("spec", "custom_id"), [("local:m", "a"), ("anthropic:m", "a.b"), ("m", "a")])
def test_a_line_that_no_provider_would_take_is_refused(spec, custom_id):
    with pytest.raises(InvalidValueError):
        batch_line(without_key(spec), custom_id, HELLO)
