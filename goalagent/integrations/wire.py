"""Metering model calls where they leave the process, so that retries and hidden calls are seen too.

The OpenAI and Anthropic SDKs, and the frameworks over them, send through httpx. Its `send` is wrapped, and does nothing
more unless a purse is in force. A request goes on under the enclosing purse, so each one pays for it once, however many
clients or wrappers it passes through.
"""

import sys
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractContextManager, aclosing, closing, contextmanager, suppress
from functools import cache, wraps
from importlib import import_module
from typing import Any, Self, cast

from goalagent.base.calls import run_sync
from goalagent.base.errors import GoalAgentError
from goalagent.integrations.purse import Purse, account_of, check_prices, paying, purse_in_force
from goalagent.integrations.threads import follow_threads
from goalagent.integrations.wire_calls import WireCall
from goalagent.models.model import Price
from goalagent.orchestration.ledger import Ledger
from goalagent.orchestration.meter import Meter

_SEEN_MODELS = {
    *("OpenAIChatModel", "OpenAIResponsesModel", "AnthropicModel", "OpenAIChatCompletionsModel"),
    *("BaseChatOpenAI", "ChatAnthropic"),
}
_OTHER_ROUTES = ("Bedrock", "Vertex", "WSModel", "WebSocket")
_wrapping = threading.Lock()


def is_on_the_wire(model: object) -> bool:
    """Whether a framework's model object makes requests that are metered here."""
    names = [kind.__name__ for kind in type(model).__mro__]
    route = f"{names} {type(getattr(model, 'client', None)).__name__}"
    return not _SEEN_MODELS.isdisjoint(names) and not any(word in route for word in _OTHER_ROUTES)


def watch(purse: Purse) -> AbstractContextManager[None]:
    """Have `purse` pay for the model requests made in this context, and in the threads that it sets to work."""
    with _wrapping:
        follow_threads()
        for httpx in _libraries():
            # Asked each time, since undoing a patch that was there before ours takes ours away too.
            for client, wrap in ((httpx.Client, _wrap_sync), (httpx.AsyncClient, _wrap_async)):
                if not getattr(client.send, "is_metered", False):
                    client.send = wrap(httpx, client.send)
                    client.send.is_metered = True
    return paying(purse)


@cache
def _libraries() -> list[Any]:
    """Both are imported here, as a tool may not import its client until it runs."""
    found = [import_module("httpx2")]
    with suppress(ImportError):
        found.append(import_module("httpx"))
    return found


class metered:
    """Within this block, sync or async, OpenAI and Anthropic requests are held against a pool, capped and settled.

    A request that does not fit raises `LimitReachedError`, and is not sent. A goal or a block around this one pays too.
    """

    def __init__(self, ledger: Ledger, pool: str, *, prices: Mapping[str, Price] | None = None) -> None:
        self._ledger, self._pool, self._prices = ledger, pool, check_prices(prices)

    async def _open(self) -> None:
        pool, spender = await self._ledger.get(self._pool), await self._ledger.spender(self._pool)
        meter, account = Meter(self._ledger, spender), account_of(self._ledger.store, self._pool)
        self._purse = Purse(meter, self._prices, pool.max_cost is not None, account)

    def _watch(self) -> Self:
        outer = self._purse.outer  # Twice in one pool, a call would wait for its own hold, or be charged double.
        self._watching = watch(outer if outer and outer.charges(self._purse.account) else self._purse)
        self._watching.__enter__()
        return self

    def __enter__(self) -> Self:
        run_sync(self._open())
        return self._watch()

    async def __aenter__(self) -> Self:
        await self._open()
        return self._watch()

    def __exit__(self, *_: object) -> None:
        self._watching.__exit__(None, None, None)
        run_sync(self._purse.close())

    async def __aexit__(self, *_: object) -> None:
        self._watching.__exit__(None, None, None)
        await self._purse.close()


@contextmanager
def _not_retried(request: Any) -> Iterator[None]:
    """Anthropic's SDK takes any error but its own for a lost connection, which it would hide and try again."""
    try:
        yield
    except GoalAgentError as error:
        if "anthropic-version" not in request.headers or "anthropic" not in sys.modules:
            raise
        both = _also_anthropic(cast(Any, type(error)))
        twin = both.__new__(both, *error.args)
        vars(twin).update(vars(error))
        raise twin from None


@cache
def _also_anthropic(kind: Any) -> type[GoalAgentError]:
    return type(kind.__name__, (kind, sys.modules["anthropic"].AnthropicError), {})


def _with_body(httpx: Any, request: Any, body: bytes | None) -> Any:
    if body is None:
        return request
    # Given a stream, httpx takes the headers as they are, which is much quicker.
    stream, extensions = httpx.ByteStream(body), request.extensions
    changed = httpx.Request(request.method, request.url, headers=request.headers, stream=stream, extensions=extensions)
    if "content-length" in changed.headers:
        changed.headers["content-length"] = str(len(body))
    changed.read()
    return changed


def _is_events(response: Any) -> bool:
    return bool(response.is_success and "text/event-stream" in response.headers.get("content-type", "").lower())


def _relay(httpx: Any, response: Any, stream: Any) -> Any:
    """The same response, over a stream that is already decoded."""
    headers = [pair for pair in response.headers.raw if pair[0].lower() not in (b"content-encoding", b"content-length")]
    return httpx.Response(
        response.status_code, headers=headers, stream=stream, request=response.request, extensions=response.extensions
    )


def _wrap_sync(httpx: Any, inner: Any) -> Any:
    def end(call: WireCall, error: BaseException | None = None) -> None:
        if call.purse.is_open(call.ticket):
            call.purse.wait(call.purse.settle(call.ticket, call.outcome(error)))

    class Events(httpx.SyncByteStream):  # type: ignore[misc]
        def __init__(self, call: WireCall, response: Any) -> None:
            self._call, self._response = call, response

        def __iter__(self) -> Iterator[bytes]:
            call = self._call
            try:
                with closing(self._response.iter_bytes()) as chunks:
                    for chunk in chunks:
                        events = call.read_chunk(chunk)
                        if call.is_over:  # Settled before the caller can act on the reply.
                            end(call)
                        yield events
            except Exception as error:
                end(call, error)
                raise
            events = call.read_chunk(None)
            end(call)
            yield events

        def close(self) -> None:
            self._response.close()
            self._call.purse.settle_soon(self._call.ticket, GeneratorExit())

    @wraps(inner)
    def send(client: Any, request: Any, *, stream: bool = False, **options: Any) -> Any:
        if (purse := purse_in_force()) is None or (call := WireCall.of(purse, request)) is None:
            return inner(client, request, stream=stream, **options)
        with _not_retried(request):
            body = purse.wait(call.begin())
            try:
                with paying(purse.outer):
                    response = send(client, _with_body(httpx, request, body), stream=True, **options)
                if _is_events(response):
                    response = _relay(httpx, response, Events(call, response))
                    if not stream:
                        response.read()
                    return response
                with closing(response):
                    call.read_whole(response.status_code, response.read(), response.headers)
            except BaseException as error:
                end(call, error)
                raise
            end(call)
            return response

    return send


def _wrap_async(httpx: Any, inner: Any) -> Any:
    async def end(call: WireCall, error: BaseException | None = None) -> None:
        if call.purse.is_open(call.ticket):
            await call.purse.on_loop(call.purse.settle(call.ticket, call.outcome(error)))

    class Events(httpx.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, call: WireCall, response: Any) -> None:
            self._call, self._response = call, response

        async def __aiter__(self) -> AsyncIterator[bytes]:
            call = self._call
            try:
                async with aclosing(self._response.aiter_bytes()) as chunks:
                    async for chunk in chunks:
                        events = call.read_chunk(chunk)
                        if call.is_over:
                            await end(call)
                        yield events
            except BaseException as error:
                await end(call, error)
                raise
            events = call.read_chunk(None)
            await end(call)
            yield events

        async def aclose(self) -> None:
            try:
                await self._response.aclose()
            finally:
                await end(self._call, GeneratorExit())

    @wraps(inner)
    async def send(client: Any, request: Any, *, stream: bool = False, **options: Any) -> Any:
        if (purse := purse_in_force()) is None or (call := WireCall.of(purse, request)) is None:
            return await inner(client, request, stream=stream, **options)
        with _not_retried(request):
            body = await purse.on_loop(call.begin())
            try:
                with paying(purse.outer):
                    response = await send(client, _with_body(httpx, request, body), stream=True, **options)
                if _is_events(response):
                    response = _relay(httpx, response, Events(call, response))
                    if not stream:
                        await response.aread()
                    return response
                async with aclosing(response):
                    call.read_whole(response.status_code, await response.aread(), response.headers)
            except BaseException as error:
                await end(call, error)
                raise
            await end(call)
            return response

    return send
