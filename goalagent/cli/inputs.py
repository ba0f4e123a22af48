"""Reading the files that options name."""

import json
import os
import sys
import tomllib
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from difflib import get_close_matches
from typing import Any

from goalagent.base.errors import InvalidValueError, TooLargeError

STDIN = "-"
MAX_FILE_BYTES = 4 * 1024 * 1024


def read_text(path: str) -> str:
    """A UTF-8 file, or standard input for `-`, without a byte order mark and with plain line ends."""
    name = "standard input" if path == STDIN else path
    if path == STDIN and sys.stdin is None:
        raise InvalidValueError("standard input is closed")
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidValueError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"{name} is over the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidValueError(f"{name} is not UTF-8 text: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{path} is not valid TOML: {error}") from None


def read_schema(path: str) -> dict[str, Any]:
    from goalagent.base.schemas import shape_of_schema

    text = read_text(path)
    try:
        schema = json.loads(text)
        if not isinstance(schema, dict):
            raise InvalidValueError('a JSON Schema is an object, such as {"type": "string"}')
        return shape_of_schema(schema).schema
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{path} cannot be used as a JSON Schema: {error}") from None


def by_name(table: dict[str, Any], known: Collection[str], where: str) -> dict[str, Any]:
    """A TOML table with `_` for `-` in its keys, all of which must be known."""
    found: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in known:
            raise InvalidValueError(f"{where}: there is no key {key!r:.80}; {_suggest(name, known)}")
        if name in found:
            raise InvalidValueError(f"{where}: {key} is given twice")
        found[name] = value
    return found


def _suggest(name: str, known: Iterable[str]) -> str:
    close = get_close_matches(name.lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
