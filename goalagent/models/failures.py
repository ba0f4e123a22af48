"""Telling from a provider's error what can be done about it."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from goalagent.base.text import one_line, scrub
from goalagent.base.usage import Usage
from goalagent.base.values import Json
from goalagent.models.model import Fault, ModelError

_CONTEXT = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|prompt (is )?too long|maximum context length"
    r"|available context size|exceeds the maximum number of tokens|exceeds? (the )?context (window|limit|length)"
    r"|maximum prompt length|maximum model length",
    re.IGNORECASE,
)
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|credit_balance|spend_limit|usage_limit|billing_")
_RATE_LIMIT = re.compile(r"rate_limit|slow_down|ramp_limit")
# An error inside a reply has no status of its own. These are the kinds that asking again does not mend.
_REJECTED = re.compile(r"invalid_|authentication|permission|not_found|_policy|_mismatch")
_BAD_REASONING = re.compile(r"invalid_encrypted_content|thinking`? block|type 'reasoning'|required 'reasoning' item")
_PART_OF_A_KEY = re.compile(r"\bsk-[\w*.-]{6,}|[\w-]*\*{4,}[\w-]*")
_GATEWAY_TIMEOUTS = (504, 524)  # The model may have gone on working behind the gateway.
_ADVICE = {401: "check the API key", 404: "check the model's name and the server's address"}


def safe_line(text: str) -> str:
    """A server's words on one line, without a key or the part of one that a server echoes."""
    return one_line(_PART_OF_A_KEY.sub("[redacted]", scrub(text)[:4000]), 400)


def http_failure(name: str, status: int, body: Json, headers: Mapping[str, str]) -> ModelError:
    """The error for a reply whose status is not a success."""
    message, codes, _ = _read(body)
    fault = _fault(status, message, codes)
    wait = _retry_after(headers)
    if fault is not Fault.CONTEXT and (should_retry := headers.get("x-should-retry")) in ("true", "false"):
        fault = Fault.TRANSIENT if should_retry == "true" else Fault.PERMANENT
    advice = f"; {_ADVICE[status]}" if status in _ADVICE else ""
    return ModelError(
        f"{name} answered HTTP {status}{_cause(message, codes)}{advice}",
        fault,
        billed=status in _GATEWAY_TIMEOUTS or "tool_use_failed" in codes,
        retry_after_seconds=wait,
        about=_about(status, message, codes),
    )


def reply_failure(name: str, body: Json, usage: Usage | None, *, begun: bool) -> ModelError:
    """The error for one that came under a status of success. `begun` says that the model had produced something."""
    message, codes, status = _read(body)
    fault = _fault(status, message, codes)
    turned_away = fault is Fault.CONTEXT or status == 429 or _OUT_OF_CREDIT.search(codes) or _RATE_LIMIT.search(codes)
    billed = begun or usage is not None or not turned_away
    return ModelError(
        f"{name} failed{_cause(message, codes)}",
        fault,
        billed=billed,
        usage=usage,
        about=_about(status, message, codes),
    )


def rejects_reasoning(error: ModelError) -> bool:
    """Whether a request failed for the reasoning that it sent back, as it does under another account's key."""
    return error.fault is Fault.PERMANENT and bool(_BAD_REASONING.search(str(error)))


def _fault(status: int | None, message: str, codes: str) -> Fault:
    if _OUT_OF_CREDIT.search(codes):
        return Fault.PERMANENT
    # OpenAI words a request that is over a whole minute's allowance as a rate limit, but waiting never mends it.
    if status == 413 or _CONTEXT.search(f"{codes} {message}") or message.startswith("Request too large"):
        return Fault.CONTEXT
    if "tool_use_failed" in codes or _RATE_LIMIT.search(codes):  # The first is the model's slip, not the request's.
        return Fault.TRANSIENT
    if status is None:
        return Fault.PERMANENT if _REJECTED.search(codes) else Fault.TRANSIENT
    return Fault.TRANSIENT if status in (408, 409, 429) or status >= 500 else Fault.PERMANENT


def _about(status: int | None, message: str, codes: str) -> Literal["request", "access", "funds"]:
    if status == 402 or _OUT_OF_CREDIT.search(codes) or "credit balance" in message or "usage limits" in message:
        return "funds"
    return "access" if status in (401, 403, 404) else "request"


def _read(body: Json) -> tuple[str, str, int | None]:
    """The message, the codes and any status in an error, however the server wrapped it."""
    while (isinstance(body, list) and body) or (isinstance(body, dict) and isinstance(body.get("error"), dict)):
        body = body[0] if isinstance(body, list) else body["error"]
    if not isinstance(body, dict):
        return str(body or ""), "", None
    message = str(body.get("message") or body.get("error") or body.get("detail") or "")
    if upstream := _inside(body, "metadata", "raw"):
        message += f": {upstream}"
    labels = (body.get("type"), body.get("code"), _inside(body, "details", "error_code"), body.get("status_code"))
    codes = dict.fromkeys(label for label in labels if isinstance(label, str) and label not in ("", "error"))
    status = next((label for label in labels if isinstance(label, int) and 400 <= label < 600), None)
    return message, ", ".join(codes), status


def _inside(body: dict[str, Json], outer: str, inner: str) -> Json:
    return body[outer].get(inner) if isinstance(body.get(outer), dict) else None


def _cause(message: str, codes: str) -> str:
    return (f" ({safe_line(codes)})" if codes else "") + (f": {safe_line(message).rstrip('.')}" if message else "")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    for header, seconds_in in (
        ("retry-after-ms", lambda value: float(value) / 1000),
        ("retry-after", float),
        ("retry-after", lambda value: parsedate_to_datetime(value).timestamp() - time.time()),
    ):
        with suppress(KeyError, ValueError, OverflowError):
            if math.isfinite(seconds := seconds_in(headers[header])):
                return max(0.0, float(seconds))
    return None
