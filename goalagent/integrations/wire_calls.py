"""One HTTP request to a model: what to hold for it, how to cap it, and what its reply says was used."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from goalagent.agent.session import WorkStopped
from goalagent.base.errors import InvalidValueError, LimitReachedError
from goalagent.base.text import keep_secret
from goalagent.base.usage import NO_USAGE
from goalagent.base.values import Json
from goalagent.integrations.bounds import Asked
from goalagent.integrations.hearsay import listeners, tell
from goalagent.integrations.purse import Purse, Ticket
from goalagent.models.connections import Endpoint, Events, broken_call, decode_body
from goalagent.models.failures import http_failure
from goalagent.models.hosted import NO_KEY, HostedModel
from goalagent.models.messages import Reply, Request, UserMessage
from goalagent.models.model import ModelError
from goalagent.models.specs import hosted_adapter

_PROVIDERS = {"/chat/completions": "openai-chat", "/responses": "openai", "/v1/messages": "anthropic"}
_CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_ABOUT_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
_INPUTS = {"messages", "input", "prompt", "previous_response_id", "conversation"}
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_LEAST_THINKING = 1024
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_NO_CHOICES = re.compile(rb'"choices":\s*\[\s*\]')
_FINISH = re.compile(rb'"finish_reason":\s*"[^"]')


@lru_cache(maxsize=256)
def _adapter(provider: str, model: str, base_url: str) -> tuple[HostedModel, str]:
    """Our own adapter for the same model, which knows its profile and its replies, and the field for its cap."""
    adapter = hosted_adapter(provider)(model, base_url=base_url, api_key=NO_KEY)
    sample = msgspec.json.decode(adapter.body(Request([UserMessage("?")])))
    return adapter, next(name for name in _CAPS if name in sample)


def _fields(content: bytes) -> dict[str, msgspec.Raw]:
    try:
        return _FIELDS.decode(content)
    except msgspec.DecodeError:  # `json.dumps` writes NaN and half a surrogate pair, and some servers take them.
        lenient = json.loads(content, parse_constant=lambda _: None)
        return _FIELDS.decode(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))


def _count(value: Json) -> int | None:
    """Lenient servers take "900" for 900, and -1 for no limit."""
    try:
        return count if (count := int(value)) > 0 else None
    except (TypeError, ValueError):
        return None


class WireCall:
    """`begin` takes the hold. Feed it the reply, then settle its `outcome`."""

    ticket: Ticket

    def __init__(self, purse: Purse, request: Any, path: str, body: dict[str, Json]) -> None:
        self.purse, self._request, self._body = purse, request, body
        self._base_url = str(request.url).partition("?")[0].removesuffix(path)
        self._adapter, cap_field = _adapter(_PROVIDERS[path], body.get("model") or "unnamed", self._base_url)
        self._cap_fields = [name for name in _CAPS if body.get(name) is not None] or [cap_field]
        self._profile = purse.profile(self._adapter.name, self._adapter.profile)
        self._reader = self._adapter.reader(self._adapter.name, self._profile.price)
        self._events, self._pending = Events(self._reader), b""
        self._last_events: list[bytes] = []
        self._failure: ModelError | None = None
        self._response_id: str | None = None
        self._listeners = listeners.get()
        self._choices = _count(body.get("n")) or 1
        listed = self._adapter.list_field
        items = bytes(body.get(listed, b"[]"))
        setting = {name: value for name, value in body.items() if name != listed and name not in _CAPS}
        self._asked = Asked(items if items.startswith(b"[") else b"[%s]" % items, setting)
        options = body.get("stream_options") or {}
        self._adds_usage = body.get("stream") and path == "/chat/completions" and not options.get("include_usage")
        keep_secret(request.headers.get("x-api-key"), request.headers.get("authorization", "").partition(" ")[2])

    @classmethod
    def of(cls, purse: Purse, request: Any) -> "WireCall | None":
        """`None` for a request that is no call to a model."""
        path = next(filter(request.url.path.endswith, _PROVIDERS), None) if request.method == "POST" else None
        if path is None:
            return None
        try:
            fields = _fields(request.content)
            # The conversation is left as it was sent, so that a call costs about the same at any length.
            listed = hosted_adapter(_PROVIDERS[path]).list_field
            body = {name: raw if name == listed else msgspec.json.decode(raw) for name, raw in fields.items()}
        except (ValueError, RuntimeError):  # An upload, or not a JSON object.
            return None
        if not body.keys() & _INPUTS:
            return None
        # An Azure deployment, or a server with one model, needs no name.
        if isinstance(body.get("model", "" if path == "/chat/completions" else None), str):
            return cls(purse, request, path, body)
        if isinstance(body.get("prompt"), dict):
            raise InvalidValueError("a request with a stored prompt must also name its model, to be metered")
        return None

    async def begin(self) -> bytes | None:
        """Returns the body to send, or `None` if the request can go as it is."""
        body, choices = dict(self._body), self._choices
        wanted = min(filter(None, (_count(body.get(name)) for name in self._cap_fields)), default=None)
        bound = self.purse.sizes.bound(self._asked, self._profile)
        self.ticket = await self.purse.hold(self._adapter.name, self._profile, bound, wanted, choices)
        cap = self.ticket.hold.output_tokens // choices
        body |= dict.fromkeys(self._cap_fields, cap)
        thinking = body.get("thinking")
        if cap != wanted and isinstance(thinking, dict) and thinking.get("budget_tokens", 0) >= cap:
            # The provider rejects a cap that thinking could fill.
            room = max(cap // 2, _LEAST_THINKING)
            body["thinking"] = thinking | {"budget_tokens": room} if room < cap else {"type": "disabled"}
        if body.get("tools") == []:  # A goal may be granted nothing, and some servers reject an empty list.
            body = {name: value for name, value in body.items() if name not in _ABOUT_TOOLS}
        if self._adds_usage:
            body["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}
        return None if body == self._body else msgspec.json.encode(body)

    def read_whole(self, status: int, content: bytes, headers: Mapping[str, str]) -> None:
        if not 200 <= status < 300:
            said: Json = content.decode(errors="replace")
            with suppress(ValueError):
                said = json.loads(said)
            self._failure = http_failure(self._adapter.name, status, said, headers)
            return
        try:
            self._reader.read_whole(body := decode_body(content, self._reader))
            self._response_id = body.get("id")
        except ModelError as error:
            self._failure = error

    def read_chunk(self, chunk: bytes | None) -> bytes:
        """Take more of a stream, or `None` at its end. Returns the whole events to pass on."""
        *events, self._pending = _EVENT_END.split(self._pending + (b"\n\n" if chunk is None else chunk))
        passed: list[bytes] = []
        for event in filter(None, events):
            if self._failure is None:
                try:
                    for line in (*event.splitlines(), b""):
                        self._events.read(bytearray(line))
                except ModelError as error:
                    self._failure = error
            if self._response_id is None and (found := re.search(rb'"id":\s*"(resp_[^"]+)"', event)):
                self._response_id = found[1].decode()
            # A loop that did not ask for usage expects a choice in every chunk.
            if not (self._adds_usage and _NO_CHOICES.search(event) and b'"prompt_tokens"' in event):
                # Many loops leave at the finish reason, so that waits for the usage which follows it.
                is_last = self._last_events or (self._choices == 1 and _FINISH.search(event))
                (self._last_events if is_last else passed).append(event + b"\n\n")
        if self.is_over or chunk is None:
            passed += self._last_events
            self._last_events = []
        return b"".join(passed)

    @property
    def is_over(self) -> bool:
        return self._reader.ended or self._failure is not None

    def outcome(self, error: BaseException | None = None) -> Reply | BaseException:
        """How the call ended. `error` is what cut it short, if anything did."""
        if self._failure:
            return self._failure
        if isinstance(error, LimitReachedError | WorkStopped | InvalidValueError):  # An outer purse turned it away.
            self.ticket.usage = NO_USAGE
        if error is not None and not self._reader.ended:
            if not type(error).__module__.startswith("httpx"):
                return error
            seconds = self._request.extensions.get("timeout", {}).get("read") or 0
            return broken_call(Endpoint("openai", self._base_url, "", seconds), self._reader, error)
        try:
            reply = self._reader.reply()
        except ModelError as failure:
            return failure
        tell(self._listeners, reply.message)
        if reply.usage:
            self.purse.sizes.note(self._asked, self._response_id, reply.usage.tokens)
        return reply
