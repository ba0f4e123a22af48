"""Sending one request through a provider's SDK, from whichever event loop is running."""

import asyncio
import json
import os
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal
from urllib.parse import urlsplit

from goalagent.base.calls import in_thread
from goalagent.base.errors import describe
from goalagent.models.failures import http_failure, safe_line
from goalagent.models.model import Fault, ModelError
from goalagent.models.replies import Reader

_CONNECT_SECONDS = 15
_TIMEOUTS_PER_CALL = 6  # Bounds a reply that trickles, or that holds nothing but keep-alive comments.
_DRAIN_SECONDS = 1


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A server and the way in. Models with equal endpoints share connections."""

    sdk: Literal["openai", "anthropic"]
    base_url: str
    key: str = field(repr=False)
    timeout_seconds: float

    @property
    def address(self) -> str:
        """The host and port, without any password in the URL."""
        return urlsplit(self.base_url).netloc.rpartition("@")[2]


# A connection belongs to the loop that opened it. A loop only holds a generator weakly, so its closer is kept here.
_clients: dict[asyncio.AbstractEventLoop, dict[Endpoint, "asyncio.Future[Any]"]] = {}
_closers: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}
_importing = threading.Lock()


async def exchange(
    endpoint: Endpoint, path: str, body: bytes, reader: Reader, on_text: Callable[[str], None] | None, max_bytes: int
) -> None:
    """Post `body` once, and hand the reply to `reader`. Raises `ModelError`."""
    client = await _client(endpoint)
    sdk, httpx2 = import_module(endpoint.sdk), import_module("httpx2")
    deadline = asyncio.timeout(_TIMEOUTS_PER_CALL * endpoint.timeout_seconds)
    try:
        async with deadline:
            # `post` with bytes skips the SDK's walk over the whole history, and its object for every event.
            stream = await client.post(
                path, content=body, cast_to=object, stream=True, stream_cls=sdk.AsyncStream[object]
            )
            try:
                async with aclosing(_texts(stream.response, reader, max_bytes)) as texts:
                    async for text in texts:
                        if text and on_text:
                            on_text(text)
                        if reader.ended and not deadline.expired():
                            # Reading on to the end frees the connection for the next call.
                            deadline.reschedule(asyncio.get_running_loop().time() + _DRAIN_SECONDS)
                            await _drain(texts)
            finally:
                await stream.close()
    # The SDK's exceptions are not chained, because their text can hold a key.
    except sdk.APIStatusError as error:
        body_or_text = error.body if error.body is not None else error.response.text
        raise http_failure(reader.name, error.status_code, body_or_text, error.response.headers) from None
    except (sdk.APIConnectionError, httpx2.RequestError, TimeoutError) as error:
        if not reader.ended:
            raise broken_call(endpoint, reader, error.__cause__ if isinstance(error, sdk.APIError) else error) from None


async def _drain(texts: AsyncGenerator[str, None]) -> None:
    async for _ in texts:
        pass


async def _texts(response: Any, reader: Reader, max_bytes: int) -> AsyncGenerator[str, None]:
    """Feed the reader, yielding the answer text in each piece received."""
    streamed = "text/event-stream" in response.headers.get("content-type", "").lower()
    events, pending, received = Events(reader), bytearray(), 0
    async for chunk in response.aiter_bytes():
        received += len(chunk)
        if received > max_bytes:
            raise reader.failure(f"sent over {max_bytes:,} bytes, far beyond the output cap", Fault.PERMANENT)
        pending += chunk
        if streamed and b"\n" in chunk:
            end = pending.rindex(b"\n") + 1
            lines = pending[:end].splitlines()
            del pending[:end]
            yield "".join(map(events.read, lines))
    if streamed:
        yield "".join(map(events.read, [*pending.splitlines(), bytearray()]))
    else:
        yield reader.read_whole(decode_body(pending, reader))


class Events:
    """Server-sent events, with the `error:` field that some servers add and that the SDKs pass over."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._data: list[bytearray] = []

    def read(self, line: bytearray) -> str:
        if self._reader.ended:
            return ""
        if line.startswith(b"data:"):
            self._data.append(line[5:])
        elif line.startswith(b"error:"):
            error = line[6:].decode(errors="replace")
            with suppress(ValueError):
                error = json.loads(error)
            raise self._reader.reported(error)
        elif not line and self._data:
            data, self._data = b"\n".join(self._data).strip(), []
            if data == b"[DONE]":
                self._reader.ended = True
            elif data:
                return self._reader.read_event(decode_body(data, self._reader))
        return ""


def decode_body(data: bytes | bytearray, reader: Reader) -> Any:
    text = data.decode(errors="replace")
    try:
        # Unlike msgspec, this accepts half of a surrogate pair, whose other half may come in the next event.
        return json.loads(text)
    except (ValueError, RecursionError):
        raise reader.failure(f"sent a reply that is not JSON: {safe_line(text)[:120] or 'it is empty'}") from None


def broken_call(endpoint: Endpoint, reader: Reader, cause: BaseException | None) -> ModelError:
    import httpx2

    detail = safe_line(describe(cause)) if cause else "no reason given"
    if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        fault = Fault.PERMANENT if "CERTIFICATE_VERIFY_FAILED" in detail else Fault.TRANSIENT
        return ModelError(f"{reader.name} cannot be reached at {endpoint.address}: {detail}", fault)
    if isinstance(cause, httpx2.TimeoutException):
        return reader.failure(f"timed out: nothing came for {endpoint.timeout_seconds:g} seconds")
    if isinstance(cause, TimeoutError):
        return reader.failure(f"timed out: no end after {_TIMEOUTS_PER_CALL * endpoint.timeout_seconds:g} seconds")
    return reader.failure(f"lost the connection: {detail}")


async def _client(endpoint: Endpoint) -> Any:
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        for other in list(_clients):
            if other.is_closed():  # Without shutting its generators down, so the collector closes its sockets.
                _forget(other)
        _clients[loop], _closers[loop] = {}, _close_with(loop)
        await anext(_closers[loop])
    clients = _clients[loop]
    if endpoint not in clients:
        clients[endpoint] = in_thread(_open, endpoint)
    opening = clients[endpoint]
    try:
        return opening.result() if opening.done() else await asyncio.shield(opening)
    except Exception as error:
        clients.pop(endpoint, None)
        raise ModelError(f"cannot set up the {endpoint.sdk} client: {safe_line(describe(error))}") from None


async def _close_with(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
    """`asyncio.run` finishes open generators before it closes its loop, which is the only notice that it gives."""
    try:
        yield
    finally:
        for opening in _forget(loop).values():
            if opening.done() and not opening.exception():
                await opening.result().close()


def _forget(loop: asyncio.AbstractEventLoop) -> dict[Endpoint, "asyncio.Future[Any]"]:
    _closers.pop(loop, None)
    return _clients.pop(loop, {})


def _open(endpoint: Endpoint) -> Any:
    """Import the SDK and load the certificates, which takes seconds and so runs in a thread."""
    with _importing:  # The SDKs share modules with import cycles, which two threads must not enter at once.
        import httpx2

        sdk = import_module(endpoint.sdk)
    # Calls past half of the process's file limit wait for a connection, where opening one would fail.
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    limits = httpx2.Limits(max_connections=files // 2 if files > 0 else None, max_keepalive_connections=100)
    timeout = endpoint.timeout_seconds
    return (sdk.AsyncOpenAI if endpoint.sdk == "openai" else sdk.AsyncAnthropic)(
        api_key=endpoint.key,
        base_url=endpoint.base_url,
        max_retries=0,
        timeout=httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS), pool=None),
        http_client=sdk.DefaultAsyncHttpxClient(limits=limits, follow_redirects=False),
    )


def _forget_lock() -> None:
    global _importing
    _importing = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_lock)
