"""The rules for what may be stored: JSON payloads, ids, labels, reasons and amounts."""

import json
import math
import re
from typing import Any, TypeAlias

import msgspec

from goalagent.base.errors import InvalidValueError, TooLargeError
from goalagent.base.usage import Usage

Json: TypeAlias = Any
"""None, a bool, a finite number, a string, or a list or string-keyed dict of those."""

MAX_PAYLOAD_BYTES = 4 * 1024 * 1024
MAX_REASON_BYTES = 4096
MAX_LABEL_BYTES = 128
MAX_AMOUNT = 10**15  # Sums of amounts stay far inside a 64-bit column.
MAX_DOLLARS = 10**8

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_strict = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":"))


def encode(value: object) -> str:
    """Compact JSON for a payload or a dataclass."""
    return msgspec.json.encode(value).decode()


def json_copy(value: Json) -> Json:
    """A private copy of a value that is known to be JSON."""
    return msgspec.json.decode(msgspec.json.encode(value))


def copy_payload(value: Json, name: str) -> Json:
    """Return a private copy of a JSON value, or raise `InvalidValueError` or `TooLargeError`."""
    if value is None:
        return None
    try:
        encoded = _strict.encode(value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValueError(f"{name} must be a plain JSON value: {error}") from None
    if len(encoded) > MAX_PAYLOAD_BYTES:
        raise TooLargeError(f"{name} is {len(encoded):,} bytes as JSON; the limit is {MAX_PAYLOAD_BYTES:,}")
    return msgspec.json.decode(encoded)


def check_id(value: str) -> str:
    if not isinstance(value, str) or not _ID.fullmatch(value):
        raise InvalidValueError(
            f"{value!r:.140} is not a valid id: use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    return value


def check_label(value: str, name: str) -> None:
    if not isinstance(value, str) or not value.strip():
        raise InvalidValueError(f"{name} must be text that is not blank")
    _check_size(value, name, MAX_LABEL_BYTES)


def check_reason(value: str) -> None:
    if not isinstance(value, str):
        raise InvalidValueError(f"the reason must be text, not {type(value).__name__}")
    _check_size(value, "the reason", MAX_REASON_BYTES)


def _check_size(value: str, name: str, limit: int) -> None:
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise InvalidValueError(f"{name} is not valid Unicode") from None
    if size > limit:
        raise TooLargeError(f"{name} is {size:,} bytes; the limit is {limit:,}")


def check_count(value: int | None, name: str, *, least: int = 1) -> None:
    """Accept `None`, or a whole number from `least` up."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InvalidValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if value > MAX_AMOUNT:
        raise TooLargeError(f"{name} is {value:,}; the limit is {MAX_AMOUNT:,}")


def check_positive(value: float | None, name: str) -> None:
    """Accept `None`, or a finite number of dollars or seconds above zero."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InvalidValueError(f"{name} must be a number above zero, not {value!r}")
    if value > MAX_DOLLARS:
        raise TooLargeError(f"{name} is {value:,}; the limit is {MAX_DOLLARS:,}")


def check_usage(usage: Usage) -> None:
    if not isinstance(usage, Usage):
        raise InvalidValueError(f"usage must be a Usage, not {type(usage).__name__}")
    counts = (
        usage.input_tokens,
        usage.output_tokens,
        usage.reasoning_tokens,
        usage.cached_input_tokens,
        usage.cache_write_tokens,
    )
    if not all(type(count) is int and 0 <= count <= MAX_AMOUNT for count in counts) or not (
        0 <= (usage.cost or 0) <= MAX_DOLLARS
    ):
        raise InvalidValueError(f"usage must be whole tokens and a finite cost, none negative: {usage}")


def to_nanodollars(dollars: float) -> int:
    """Money is stored as whole numbers, so that sums never drift past a ceiling."""
    return round(dollars * 1e9)
