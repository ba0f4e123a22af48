"""Reading the `mcpServers` JSON that other MCP hosts use."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from goalagent.base.errors import InvalidValueError
from goalagent.base.text import keep_secret

Config: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_VARIABLE = re.compile(r"\$\{(?:env:)?([^}:]+(?::(?!-)[^}]*)?)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|AUTHORIZATION)$", re.IGNORECASE)
_URL_TYPES = ("", "http", "streamablehttp", "sse")


class ServerEntry(msgspec.Struct, rename="camel"):
    """One server. Keys that only other hosts know are passed over. `name` and `source` say where it stands."""

    name: str
    source: str | None
    type: str = ""
    command: str = ""
    args: list[str | int | float] = []
    env: dict[str, str | int | float | bool] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    trust_hints: bool = False


def read_servers(config: Config) -> list[ServerEntry]:
    """The enabled servers of a file or a mapping, with variables expanded. Raises `InvalidValueError`."""
    source, document = None, config
    if not isinstance(config, Mapping):
        source = str(Path(config).expanduser().absolute())
        try:
            document = json.loads(Path(source).read_bytes())
        except OSError as error:
            raise InvalidValueError(f"the MCP file {source} cannot be read: {error.strerror}") from None
        except ValueError as error:
            raise InvalidValueError(f"the MCP file {source} is not JSON: {error}") from None
    where = source or "the MCP configuration"
    servers = document.get("mcpServers", document.get("servers")) if isinstance(document, Mapping) else None
    if not isinstance(servers, Mapping) or not all(isinstance(each, Mapping) for each in servers.values()):
        raise InvalidValueError(f'{where} must have the form {{"mcpServers": {{"NAME": {{"command": ...}}}}}}')
    entries = []
    for name, given in servers.items():
        try:
            if given.get("disabled") is not True and given.get("enabled") is not False:
                entries.append(_expanded(msgspec.convert({**given, "name": name, "source": source}, ServerEntry)))
        except (msgspec.ValidationError, InvalidValueError) as error:
            raise InvalidValueError(f"the server {name!r} in {where}: {error}") from None
    if not entries:
        raise InvalidValueError(f"{where} has no server that is enabled")
    return entries


def _expanded(entry: ServerEntry) -> ServerEntry:
    entry.type = re.sub("[-_]", "", entry.type.lower())
    if bool(entry.command) == bool(entry.url):
        raise InvalidValueError('give either "command" or "url"')
    if entry.type not in (_URL_TYPES if entry.url else ("", "stdio")):
        raise InvalidValueError('"type" is "stdio" for a command, and "http" or "sse" for a URL')
    entry.command, entry.url = os.path.expanduser(_expand(entry.command)), _expand(entry.url)
    entry.cwd = entry.cwd and os.path.expanduser(_expand(entry.cwd))
    entry.args = [_expand(each) for each in entry.args]
    entry.env = {name: _expand(value, name) for name, value in entry.env.items()}
    entry.headers = {name: _expand(value, name) for name, value in entry.headers.items()}
    return entry


def _expand(value: str | float, name: str = "") -> str:
    """Fill in `${NAME}` and `${NAME:-default}`. What is named like a credential is kept out of all records."""

    def look_up(match: re.Match[str]) -> str:
        found = os.environ.get(match[1])
        if found is None and match[2] is None:
            raise InvalidValueError(f"it uses ${{{match[1]}}}, which is not set in the environment")
        if _SECRET_NAME.search(match[1]):
            keep_secret(found)
        return found or match[2] or ""

    text = _VARIABLE.sub(look_up, value) if isinstance(value, str) else json.dumps(value)
    if _SECRET_NAME.search(name):
        keep_secret(text.removeprefix("Bearer "))
    return text
