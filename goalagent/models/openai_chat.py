"""The Chat Completions API, for OpenAI-compatible servers."""

import re
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

import msgspec

from goalagent.base.errors import InvalidValueError
from goalagent.base.values import Json, encode
from goalagent.models import ollama_window
from goalagent.models.chat_replies import ChatReader
from goalagent.models.hosted import system_with_schema
from goalagent.models.messages import Reply, Request, ToolCall, ToolResult, UserMessage
from goalagent.models.model import Profile
from goalagent.models.openai_common import OpenAIModel, cache_key, flag_error, function
from goalagent.models.schema_subsets import enforceable
from goalagent.models.transcripts import NOTHING, Transcript

_MISTRAL = re.compile(r"(mi[sx]|code|dev|magi|mini|pix)s?tral", re.IGNORECASE)
# Google's documented stand-in, for a call whose own signature went with compaction or came from another model.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class _ChatTranscript(Transcript):
    def __init__(self, adapter: str, host: str) -> None:
        self._mistral = bool(_MISTRAL.search(f"{adapter} {host}"))
        self._host = host
        super().__init__(adapter, r"[A-Za-z0-9]{9}" if self._mistral else r"\S{1,40}" if "openai" in host else r".+")

    def _user(self, text: str) -> None:
        # Many chat templates insist that roles alternate.
        if isinstance(self._last, UserMessage):
            self.written += msgspec.json.encode(f"\n\n{text}")[1:-1]
            return
        if self._mistral and isinstance(self._last, ToolResult):
            self._append({"role": "assistant", "content": NOTHING})
        self._append({"role": "user", "content": text}, left_open=b'"}')

    def _assistant(self, parts: list[tuple[str | ToolCall | None, dict[str, Json]]]) -> None:
        message: dict[str, Json] = {"role": "assistant", "content": ""}
        for part, extra in parts:
            if isinstance(part, ToolCall):
                call = {"name": part.name, "arguments": encode(part.arguments)}
                message.setdefault("tool_calls", []).append(
                    {"id": part.id, "type": "function", "function": call} | extra
                )
            elif part is None:
                message |= extra
            else:
                message["content"] += part
        message["content"] = message["content"] or None
        if "tool_calls" in message and self._host == "api.deepseek.com":
            message.setdefault("reasoning_content", "")
        if "tool_calls" in message and self._host.endswith(".googleapis.com") and "extra_content" not in message:
            message["tool_calls"][0].setdefault("extra_content", _UNSIGNED)
        self._append(message)

    def _result(self, call_id: str, content: str, is_error: bool) -> None:
        self._append({"role": "tool", "tool_call_id": call_id, "content": flag_error(content, is_error)})


class OpenAIChatModel(OpenAIModel):
    """A model on any OpenAI-compatible server, `openai-chat:NAME`. See `HostedModel` for the other options.

    `max_tokens_field` names the field that carries the output cap. By default it is `max_completion_tokens` for
    OpenAI, and `max_tokens` elsewhere.
    """

    provider = "openai-chat"
    path = "/chat/completions"
    _stream_fields: ClassVar[dict[str, Json]] = {"stream": True, "stream_options": {"include_usage": True}}
    reader = ChatReader

    def __init__(
        self,
        model: str,
        *,
        max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None,
        **options: Any,
    ) -> None:
        if max_tokens_field not in (None, "max_tokens", "max_completion_tokens"):
            raise InvalidValueError(
                f"max_tokens_field is max_tokens or max_completion_tokens, not {max_tokens_field!r}"
            )
        super().__init__(model, **options)
        at_openai = self._at_openai or self._reasons or self._host.endswith(".openai.azure.com")
        self._cap_field = max_tokens_field or ("max_completion_tokens" if at_openai else "max_tokens")
        self._cuts_silently = self._at_ollama and ollama_window.is_local(self.model, self._host)

    @property
    def _at_ollama(self) -> bool:
        return urlsplit(self._url).port == ollama_window.PORT

    def _needs_key(self) -> bool:
        return self._at_openai

    def _look_up(self) -> Profile:
        return ollama_window.profile(self.model, self._host) if self._at_ollama else super()._look_up()

    def _transcript(self) -> Transcript:
        return _ChatTranscript(self.name, self._host)

    async def _send(self, request: Request, body: bytes) -> Reply:
        if not self._cuts_silently:
            return await super()._send(request, body)
        watch = ollama_window.Watch(self.name, self.profile.context_window, request, body)
        watch.check_fit()
        reply = await super()._send(request, body)
        watch.check_read(reply.usage)
        return reply

    def _fields(self, request: Request) -> dict[str, Json]:
        schema, whole = enforceable(request.schema, "openai") if request.schema else (None, False)
        # Elsewhere a schema becomes a grammar that leaves no way to call a tool, and DeepSeek rejects one outright.
        if (request.tools and not self._at_openai) or self._host == "api.deepseek.com":
            schema = None
        # Some servers accept a schema and ignore it, so they are also told it in words.
        system = system_with_schema(request, enforced=whole and self._at_openai)
        opts_in = self._host == "openrouter.ai" and self.model.startswith("anthropic/") and request.conversation_id
        return {
            "tools": [{"type": "function", "function": function(tool)} for tool in request.tools] or None,
            "response_format": schema
            and {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}},
            "reasoning_effort": self._effort if request.tools else self._openai_effort(request),
            "prompt_cache_key": cache_key(request) if self._at_openai else None,
            "service_tier": self._service_tier,
            "cache_control": {"type": "ephemeral"} if opts_in else None,
            self._cap_field: request.max_tokens,
            "messages": [{"role": "system", "content": system}] if system else [],
        }
