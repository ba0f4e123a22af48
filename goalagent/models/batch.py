"""Lines of the providers' batch files, made and read by the code that makes and reads live calls."""

import json
import re

from goalagent.base.errors import InvalidValueError
from goalagent.base.values import Json
from goalagent.models.anthropic_messages import MessagesReader
from goalagent.models.chat_replies import ChatReader
from goalagent.models.failures import http_failure, safe_line
from goalagent.models.hosted import HostedModel
from goalagent.models.messages import Reply, Request
from goalagent.models.model import Fault, ModelError
from goalagent.models.openai_responses import ResponsesReader
from goalagent.models.replies import Reader

_ANTHROPIC_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


def batch_line(model: HostedModel, custom_id: str, request: Request) -> dict[str, Json]:
    """The batch entry that asks `model` what a live call would. Raises `InvalidValueError`."""
    if model.provider == "anthropic" and not _ANTHROPIC_ID.fullmatch(custom_id):
        raise InvalidValueError(
            f"an Anthropic batch id is up to 64 letters, digits, '_' and '-', not {custom_id!r:.100}"
        )
    body = json.loads(model.body(request))
    body.pop("service_tier", None)  # A batch is a tier of its own.
    if model.provider == "anthropic":
        return {"custom_id": custom_id, "params": body}
    return {"custom_id": custom_id, "method": "POST", "url": f"/v1{model.path}", "body": body}


def parse_batch_line(line: dict[str, Json]) -> tuple[str, Reply | ModelError]:
    """The id and the outcome in a line of OpenAI's or Anthropic's batch results.

    Usage carries no cost, as batches have their own prices. Raises `InvalidValueError` for any other kind of line.
    """
    if not isinstance(line, dict) or not isinstance(line.get("custom_id"), str):
        raise InvalidValueError("a line of batch results is a JSON object with a custom_id")
    try:
        if isinstance(line.get("result"), dict):
            return line["custom_id"], _from_anthropic(line["result"])
        if isinstance(line.get("response"), dict) or line.get("error"):
            return line["custom_id"], _from_openai(line)
    except ModelError as error:
        return line["custom_id"], error
    raise InvalidValueError(
        f"the line for {line['custom_id']!r:.100} has no response, result or error: give the batch's output"
    )


def _from_anthropic(result: dict[str, Json]) -> Reply:
    if result.get("type") == "succeeded":
        return _read(MessagesReader, "anthropic", result.get("message"))
    if result.get("type") == "errored":
        raise _not_run(MessagesReader("the batch request").reported(result.get("error")))
    raise ModelError(f"the batch request was not run ({safe_line(str(result.get('type')))})", Fault.TRANSIENT)


def _from_openai(line: dict[str, Json]) -> Reply:
    if line.get("error"):
        raise _not_run(ChatReader("the batch request").reported(line["error"]))
    status, body = line["response"].get("status_code"), line["response"].get("body")
    if isinstance(status, int) and status >= 300:
        raise http_failure("the batch request", status, body, {})
    if isinstance(body, dict) and "choices" in body:
        return _read(ChatReader, "openai-chat", body)
    return _read(ResponsesReader, "openai", body)


def _not_run(error: ModelError) -> ModelError:
    error.billed = False
    return error


def _read(reader_type: type[Reader], provider: str, body: Json) -> Reply:
    model = body.get("model") if isinstance(body, dict) else None
    reader = reader_type(f"{provider}:{safe_line(str(model or 'batch'))}")
    reader.read_whole(body)
    return reader.reply()
