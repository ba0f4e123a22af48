"""What every model behind an HTTP API has in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar, Literal
from urllib.parse import urlsplit

import msgspec

from goalagent.base.errors import InvalidValueError
from goalagent.base.prompts import prompt
from goalagent.base.text import keep_secret
from goalagent.base.values import Json, check_count, check_positive, copy_payload, encode
from goalagent.models.catalog import look_up
from goalagent.models.connections import Endpoint, exchange
from goalagent.models.failures import rejects_reasoning
from goalagent.models.messages import AssistantMessage, Reply, Request
from goalagent.models.model import Fault, ModelError, Price, Profile
from goalagent.models.replies import Reader, valid_text
from goalagent.models.tool_schemas import acceptable
from goalagent.models.transcripts import Transcript

NO_KEY = "none"
"""Sent to a server that needs no key, because the SDKs insist on one."""

# The budget's hold is worked out from these, so `extra_body` must leave them alone.
_RESERVED = {"model", "messages", "input", "stream", "n", "max_tokens", "max_output_tokens", "max_completion_tokens"}
_SMALL_WINDOW = 8192
_SPARE_BYTES, _BYTES_PER_EVENT = 16 * 1024 * 1024, 2048


class HostedModel(ABC):
    """A `LanguageModel` that makes one HTTP request a call. One object serves any number of loops and threads.

    `api_key` and `base_url` default to the provider's environment variables, `price` and `context_window` to what is
    known of the model. `effort` is sent with every call. `timeout_seconds` is the longest silence; a whole call may
    take six times that. `extra_body` is merged into each request, where `None` removes a field. Raises
    `InvalidValueError` for a missing key or a bad setting.
    """

    provider: ClassVar[str]
    path: ClassVar[str]
    _sdk: ClassVar[Literal["openai", "anthropic"]]
    _key_variables: ClassVar[tuple[str, ...]]
    _url_variable: ClassVar[str]
    _default_url: ClassVar[str]
    list_field: ClassVar[str] = "messages"
    _stream_fields: ClassVar[dict[str, Json]] = {"stream": True}
    reader: ClassVar[type[Reader]]

    def __init__(
        self,
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        price: Price | None = None,
        context_window: int | None = None,
        effort: str | None = None,
        timeout_seconds: float = 600,
        stream: bool = True,
        extra_body: Mapping[str, Json] | None = None,
    ) -> None:
        if not isinstance(model, str) or not model.strip() or not model.isprintable():
            raise InvalidValueError(f"the name of a model is one line of text, not {model!r:.100}")
        if not isinstance(price, Price | None):
            raise InvalidValueError(f"price must be a Price, such as Price(input=2, output=10), not {price!r:.100}")
        check_count(context_window, "context_window")
        check_positive(timeout_seconds, "timeout_seconds")
        self.model = model.strip()
        self.name = f"{self.provider}:{self.model}"
        self._effort, self._stream = effort, stream
        self._extra_body = copy_payload(dict(extra_body or {}), "extra_body")
        if reserved := sorted(_RESERVED & self._extra_body.keys()):
            raise InvalidValueError(f"extra_body cannot set {', '.join(reserved)}, which each request sets itself")
        self._url = self._check_url(base_url or os.environ.get(self._url_variable, "").strip() or self._default_url)
        self._host = urlsplit(self._url).hostname or ""
        self._memo_key = HostedModel, self.name, self._url
        self._endpoint = Endpoint(self._sdk, self._url, self._check_key(api_key), timeout_seconds)
        known = self._look_up()
        window = context_window or known.context_window
        self.profile = replace(
            known,
            context_window=window,
            price=price or known.price,
            # Servers reject a cap that leaves the prompt no room in the window.
            max_output_tokens=min(known.max_output_tokens or window, max(1, window // 2)),
            compact=window <= _SMALL_WINDOW,
        )

    def __repr__(self) -> str:
        return f"<{self.name} at {self._endpoint.address}>"

    @abstractmethod
    def _fields(self, request: Request) -> dict[str, Json]:
        """The body, apart from the model, streaming and the conversation. Fields that are `None` are left out."""

    @abstractmethod
    def _transcript(self) -> Transcript: ...

    def _look_up(self) -> Profile:
        return look_up(self.model, self._url, self._extra_body)

    def _needs_key(self) -> bool:
        return True

    async def generate(self, request: Request) -> Reply:
        """Make exactly one request, with no retry. Raises `ModelError`."""
        try:
            return await self._send(request, self.body(request, stream=self._stream))
        except ModelError as error:
            if rejects_reasoning(error) and self._withhold_reasoning(request):
                error.fault = Fault.TRANSIENT
            raise

    def _withhold_reasoning(self, request: Request) -> bool:
        """Leave the reasoning so far out of the conversation's later requests. Returns whether this one held any."""
        if request.memo is None:
            return False
        sent = request.messages[request.memo[self._memo_key].replays_from :]
        if not any(isinstance(message, AssistantMessage) and message.replay for message in sent):
            return False
        request.memo[self._memo_key] = transcript = self._transcript()
        transcript.replays_from = len(request.messages)
        return True

    async def _send(self, request: Request, body: bytes) -> Reply:
        reader = self.reader(self.name, self.profile.price)
        max_bytes = _SPARE_BYTES + _BYTES_PER_EVENT * request.max_tokens
        await exchange(self._endpoint, self.path, body, reader, request.on_text, max_bytes)
        return reader.reply()

    def body(self, request: Request, *, stream: bool = False) -> bytes:
        """The JSON that is posted for `request`. The conversation comes last, so a later body extends this one."""
        if not request.messages:
            raise InvalidValueError("a request needs at least one message")
        cap = min(request.max_tokens, self.profile.max_output_tokens or request.max_tokens)
        memo = {} if request.memo is None else request.memo
        given, tools = memo.get(acceptable, ((), ()))
        if given != request.tools:
            _, tools = memo[acceptable] = request.tools, tuple(map(acceptable, request.tools))
        fields = self._fields(replace(request, system=valid_text(request.system), tools=tools, max_tokens=cap))
        fields = _merge({"model": self.model} | fields | (self._stream_fields if stream else {}), self._extra_body)
        # An adapter may open the list itself, as with a system message.
        fields[self.list_field] = opening = fields.pop(self.list_field, [])
        transcript = memo.pop(self._memo_key, None)  # It goes back only once it is whole.
        if transcript is None or not transcript.leads_to(request.messages):
            transcript = self._transcript()
        transcript.extend(request.messages)
        memo[self._memo_key] = transcript
        head = msgspec.json.encode(fields).removesuffix(b"]}")
        return b"".join((head, b"," if opening else b"", transcript.written, transcript.closing, b"]}"))

    def _effort_for(self, request: Request, *, understood: bool) -> str | None:
        """A request's effort is a wish, which a model not known to understand it would answer with an error."""
        return self._effort or (request.effort if understood else None)

    def _check_url(self, url: str) -> str:
        with suppress(ValueError):
            parts = urlsplit(url)
            keep_secret(parts.password)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
                return url.rstrip("/")
        shown = url.rpartition("@")[2]
        raise InvalidValueError(f"{self._url_variable} or base_url must be a URL like {self._default_url}: {shown!r}")

    def _check_key(self, given: str | None) -> str:
        candidates = (given, *map(os.environ.get, self._key_variables))
        key = next((key.strip() for key in candidates if key and key.strip()), "")
        keep_secret(key)
        if not key and self._needs_key():
            raise InvalidValueError(f"{self.name} needs a key: set {self._key_variables[0]}")
        if not (key.isascii() and key.isprintable()):
            raise InvalidValueError(f"the key for {self.name} holds a character that no key has: copy it again")
        return key or NO_KEY


def system_with_schema(request: Request, *, enforced: bool) -> str:
    """The system prompt, with the reply's schema spelled out unless the server enforces all of it."""
    if request.schema is None or enforced:
        return request.system.strip() and request.system
    return f"{request.system}\n\n{prompt('reply_schema', schema=encode(request.schema))}".lstrip()


def _merge(fields: dict[str, Json], extra: dict[str, Json]) -> dict[str, Json]:
    merged = fields | extra
    for name in fields.keys() & extra.keys():
        if isinstance(fields[name], dict) and isinstance(extra[name], dict):
            merged[name] = _merge(fields[name], extra[name])
    return {name: value for name, value in merged.items() if value is not None}
