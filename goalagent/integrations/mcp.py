"""The tools of MCP servers, as an agent's tools."""

import asyncio
import logging
import os
import re
import tempfile
from collections import Counter
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack
from hashlib import blake2b
from typing import IO, TYPE_CHECKING, Any, TextIO, cast

from goalagent.agent.tool import Tool
from goalagent.agent.turn import ASK_USER
from goalagent.base.calls import finish, in_thread
from goalagent.base.errors import GoalAgentError, InvalidValueError, MissingExtraError, ToolError, describe
from goalagent.base.schemas import to_text
from goalagent.base.text import printable, scrub
from goalagent.base.values import check_positive
from goalagent.integrations.mcp_config import Config, ServerEntry, read_servers
from goalagent.orchestration.spawner import DELEGATE

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal
    from mcp import Client, types

_BUILT_IN = ("read_file", "list_files", "search_files", "write_file", "edit_file", "run_command", ASK_USER, DELEGATE)
_LONGEST_NAME = 64
_MOST_PAGES = 1000
_LOG_BYTES = 1500
_log = logging.getLogger("goalagent")


def require_mcp() -> None:
    try:
        from mcp import Client  # noqa: F401
    except ImportError as error:
        raise MissingExtraError("MCP", "mcp") from error


class mcp_tools:
    """A context manager, sync or async, that starts MCP servers and gives their tools. The servers end with it.

    Each argument is the path of an `mcpServers` JSON file, or the same as a mapping. Commands start in `cwd`, by
    default the current folder. A server has `start_seconds` to list its tools, and `call_seconds` for each call.
    The tools work from any thread or event loop. Raises `InvalidValueError` for a bad file or a server that fails.
    """

    def __init__(
        self,
        config: Config,
        /,
        *more: Config,
        cwd: str | os.PathLike[str] | None = None,
        start_seconds: float = 120,
        call_seconds: float = 600,
    ) -> None:
        require_mcp()
        check_positive(start_seconds or 0, "start_seconds")
        check_positive(call_seconds or 0, "call_seconds")
        self._entries = [entry for each in (config, *more) for entry in read_servers(each)]
        self._options = os.path.abspath(cwd or "."), start_seconds, call_seconds
        self._open: list[ExitStack] = []

    def __enter__(self) -> list[Tool]:
        from anyio.from_thread import start_blocking_portal

        with ExitStack() as stack:
            # A loop of their own, since the one that enters may then be blocked by a sync call to an agent.
            portal = stack.enter_context(start_blocking_portal())
            stack.callback(portal.call, portal.stop, True)
            servers = [_Server(entry, portal, *self._options) for entry in self._entries]
            for server in servers:
                portal.start_task_soon(server.keep)
            tools = _as_tools([(server, listed) for server in servers for listed in server.listing.result()])
            self._open.append(stack.pop_all())
        return tools

    def __exit__(self, *_: object) -> None:
        self._open.pop().close()

    async def __aenter__(self) -> list[Tool]:
        entering = in_thread(self.__enter__)
        try:
            return await finish(entering)
        except asyncio.CancelledError:
            if not entering.exception():
                await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        await finish(in_thread(self.__exit__))


class _Server:
    def __init__(
        self, entry: ServerEntry, portal: "BlockingPortal", cwd: str, start_seconds: float, call_seconds: float
    ) -> None:
        self.entry, self._portal, self._cwd = entry, portal, os.path.join(cwd, entry.cwd or "")
        self._start_seconds, self._call_seconds = start_seconds, call_seconds
        self._client: Client | None = None
        self._name = f"the MCP server {entry.name!r}"
        self.listing: Future[list[types.Tool]] = Future()

    async def keep(self) -> None:
        """Stay connected until cancelled. The SDK needs a connection to end in the task that made it."""
        import anyio

        with tempfile.TemporaryFile("a+b") as log:
            problem = f"it did not answer in {self._start_seconds:g} seconds"
            try:
                with anyio.move_on_after(self._start_seconds) as starting:
                    async with AsyncExitStack() as stack:
                        self._client = await self._connect(stack, log)
                        listed = await _list_tools(self._client)
                        starting.deadline = float("inf")
                        self.listing.set_result(listed)
                        await anyio.sleep_forever()
            except Exception as error:
                problem = _explain(error)
            finally:
                self._client = None
                if not self.listing.done():
                    log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
                    said = log.read().decode(errors="replace").strip()
                    message = f"{self._name} did not start: {problem}" + (f"; it said:\n{said}" if said else "")
                    self.listing.set_exception(InvalidValueError(printable(scrub(message))))

    async def _connect(self, stack: AsyncExitStack, log: IO[bytes]) -> "Client":
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.sse import sse_client
        from mcp.client.stdio import stdio_client
        from mcp.client.streamable_http import streamable_http_client

        entry = self.entry
        transport: Any
        if entry.command:
            arguments, environment = list(map(str, entry.args)), {name: str(each) for name, each in entry.env.items()}
            program = StdioServerParameters(command=entry.command, args=arguments, env=environment, cwd=self._cwd)
            transport = stdio_client(program, cast(TextIO, log))
        elif entry.type == "sse":
            transport = sse_client(entry.url, entry.headers, sse_read_timeout=24 * 3600)
        else:
            timeout = httpx2.Timeout(30, read=None)  # Starting and calling have limits of their own.
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=entry.headers, timeout=timeout))
            transport = streamable_http_client(entry.url, http_client=http, keep_open_on_network_error=True)
        return await stack.enter_async_context(Client(transport))

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        if (client := self._client) is None:
            raise ToolError(f"{self._name} has stopped, so {name} was not called")
        calling: Future[str] = self._portal.start_task_soon(self._call, client, name, arguments)
        try:
            await asyncio.wait([watched := asyncio.wrap_future(calling)])
        finally:
            calling.cancel()
        if watched.cancelled():
            raise ToolError(f"{self._name} was stopped during the call, whose outcome is unknown")
        return watched.result()

    async def _call(self, client: "Client", name: str, arguments: dict[str, Any]) -> str:
        import anyio

        try:
            with anyio.fail_after(self._call_seconds):
                result = await client.call_tool(name, arguments)
        except TimeoutError:
            raise ToolError(
                f"{self._name} did not answer in {self._call_seconds:g} seconds; the call may still have had its effect"
            ) from None
        except Exception as error:
            raise ToolError(f"the call to {self._name} failed: {_explain(error)}") from error
        text = "\n".join(map(_block_text, result.content))
        if not text and result.structured_content is not None:
            text = to_text(result.structured_content)
        if result.is_error:
            raise ToolError(text or f"{name} failed, and did not say why")
        return text


async def _list_tools(client: "Client") -> "list[types.Tool]":
    tools: list[types.Tool] = []
    cursor = None
    if client.server_capabilities.tools is None:
        return tools
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise GoalAgentError(f"its list of tools has more than {_MOST_PAGES:,} pages")


def _explain(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return describe(error)


def _block_text(block: Any) -> str:
    """Models are sent text only, so anything else is named."""
    body = getattr(block, "resource", block)
    if isinstance(text := getattr(body, "text", None), str):
        return text
    details = (getattr(body, name, None) for name in ("uri", "mime_type"))
    return f"[{block.type}: {', '.join(str(each) for each in details if each)}]"


def _as_tools(listed: "list[tuple[_Server, types.Tool]]") -> list[Tool]:
    """A tool keeps its name unless another has it too. Then the server's name goes in front."""
    plain = [_legal(each.name) for _, each in listed]
    uses, taken, tools = Counter([*plain, *_BUILT_IN]), set(_BUILT_IN), []
    for (server, each), name in zip(listed, plain, strict=True):
        if uses[name] > 1:
            name = _legal(f"{server.entry.name}_{each.name}")
            while name in taken or name in uses:
                name = _marked(name)
        taken.add(name)
        try:
            tools.append(_as_tool(server, each, name))
        except GoalAgentError as error:
            _log.warning("the tool %r of the MCP server %r is left out: %s", each.name, server.entry.name, error)
    return tools


def _legal(name: str) -> str:
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", name) or "tool"
    return legal if len(legal) <= _LONGEST_NAME else _marked(legal)


def _marked(name: str) -> str:
    return f"{name[: _LONGEST_NAME - 7]}_{blake2b(name.encode(), digest_size=3).hexdigest()}"


def _as_tool(server: _Server, listed: "types.Tool", name: str) -> Tool:
    async def function(**arguments: Any) -> str:
        return await server.call(listed.name, arguments)

    hints = listed.annotations
    read_only = bool(hints and hints.read_only_hint)
    return Tool(
        function,
        name=name,
        description=listed.description or listed.title,
        schema={"type": "object", "properties": {}, **listed.input_schema},
        # A wrong hint would repeat an effect after a crash, so the user must vouch for the server.
        repeatable=server.entry.trust_hints and (read_only or bool(hints and hints.idempotent_hint)),
        exclusive=not read_only,
        source=server.entry.source,
    )
