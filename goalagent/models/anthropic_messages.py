"""Anthropic's Messages API."""

import re

import msgspec

from goalagent.base.values import Json
from goalagent.models.hosted import HostedModel, system_with_schema
from goalagent.models.messages import Request, Stop, ToolCall
from goalagent.models.model import Price
from goalagent.models.replies import Part, Reader
from goalagent.models.schema_subsets import enforceable
from goalagent.models.transcripts import Transcript

_TAKES_EFFORT = re.compile(r"claude-(opus-4-[5-9]\b|sonnet-4-[6-9]\b|[a-z]+-([5-9]|\d\d)\b)")
_TAKES_SCHEMA = re.compile(r"claude-[a-z]+-(4-[5-9]|[5-9]|\d\d)\b")
_STOPS = {
    "end_turn": Stop.END,
    "tool_use": Stop.END,
    "stop_sequence": Stop.END,
    "max_tokens": Stop.LENGTH,
    "model_context_window_exceeded": Stop.LENGTH,
    "refusal": Stop.REFUSAL,
}


class MessagesReader(Reader):
    def __init__(self, name: str, price: Price | None = None) -> None:
        super().__init__(name, price)
        self._ending: str | None = None
        self._counts: dict[str, Json] = {}
        self._blocks: dict[int, tuple[Part, dict[str, list[str]]]] = {}

    def _whole(self, body: Json) -> None:
        if body.get("error"):
            raise self.reported(body)
        self._read_ending(body, body.get("usage"))
        for block in body["content"]:
            self._read_block(block)

    def _event(self, event: Json) -> str:
        kind = event.get("type")
        if kind == "content_block_delta":
            return self._read_delta(event["delta"], *self._blocks[event["index"]])
        if kind == "content_block_start":
            self._blocks[event["index"]] = self._read_block(event["content_block"]), {}
            return str(event["content_block"].get("text") or "")
        if kind == "message_start":
            # Not yet the usage: a stream that breaks from here on has cost an unknown amount.
            self._counts = event["message"].get("usage") or {}
        elif kind == "message_delta":
            self._read_ending(event["delta"], event.get("usage"))
        elif kind == "message_stop":
            for part, deltas in self._blocks.values():
                if arguments := "".join(deltas.pop("partial_json", ())):
                    part.pieces = [arguments]
                part.extra |= {key: (part.extra.get(key) or "") + "".join(pieces) for key, pieces in deltas.items()}
            self.ended = True
        elif kind == "error" or event.get("error"):
            raise self.reported(event)
        return ""

    def _read_block(self, block: Json) -> Part:
        if block["type"] == "text":
            part = Part("text")
            part.add(block["text"])
        elif block["type"] == "tool_use":
            part = Part("call", name=block["name"], id=block.get("id"))
            part.add(block.get("input"))
        else:
            part = Part("opaque", extra=dict(block))
        self._parts.append(part)
        return part

    def _read_delta(self, delta: Json, part: Part, deltas: dict[str, list[str]]) -> str:
        if delta["type"] == "text_delta":
            part.add(delta["text"])
            return str(delta["text"])
        for key in ("partial_json", "thinking", "signature"):
            if key in delta:
                deltas.setdefault(key, []).append(delta[key])
        return ""

    def _read_ending(self, message: Json, usage: Json) -> None:
        if usage:
            counts = self._counts = self._counts | {key: value for key, value in usage.items() if value is not None}
            read, written = counts.get("cache_read_input_tokens") or 0, counts.get("cache_creation_input_tokens") or 0
            plain, thinking = counts.get("input_tokens"), counts.get("output_tokens_details") or {}
            total = plain + read + written if isinstance(plain, int) else None
            self._count(total, counts.get("output_tokens"), thinking.get("thinking_tokens"), read, written)
        if message.get("stop_reason"):
            self._ending = str(message["stop_reason"])
        if self._ending == "refusal":
            details = message.get("stop_details") or {}
            self._detail = ": ".join(filter(None, (details.get("category"), details.get("explanation"))))

    def _stop(self) -> Stop | str | None:
        return _STOPS.get(self._ending, self._ending) if self.ended and self._ending else None


class _MessagesTranscript(Transcript):
    _role = ""

    def _block(self, role: str, block: Json) -> None:
        """A turn's results, and any text after them, have to be blocks of one message."""
        if role == self._role:
            self.written += b"," + msgspec.json.encode(block)
        else:
            self._append({"role": role, "content": [block]}, left_open=b"]}")
            self._role = role

    def _user(self, text: str) -> None:
        self._block("user", {"type": "text", "text": text})

    def _assistant(self, parts: list[tuple[str | ToolCall | None, dict[str, Json]]]) -> None:
        for part, extra in parts:
            if isinstance(part, ToolCall):
                self._block(
                    "assistant", {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
                )
            elif part is None:
                self._block("assistant", extra)
            elif part.strip():
                self._block("assistant", {"type": "text", "text": part})

    def _result(self, call_id: str, content: str, is_error: bool) -> None:
        flag = {"is_error": True} if is_error else {}
        self._block("user", {"type": "tool_result", "tool_use_id": call_id, "content": content, **flag})


class AnthropicModel(HostedModel):
    """A Claude model, `anthropic:NAME`. See `HostedModel` for the options."""

    provider = "anthropic"
    path = "/v1/messages"
    _sdk = "anthropic"
    _key_variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    _url_variable = "ANTHROPIC_BASE_URL"
    _default_url = "https://api.anthropic.com"
    reader = MessagesReader

    def _transcript(self) -> Transcript:
        return _MessagesTranscript(self.name, r"[A-Za-z0-9_-]{1,128}")

    def _fields(self, request: Request) -> dict[str, Json]:
        schema, whole = None, False
        if request.schema and _TAKES_SCHEMA.search(self.model):
            schema, whole = enforceable(request.schema, "anthropic")
        output = {
            "effort": self._effort_for(request, understood=bool(_TAKES_EFFORT.search(self.model))),
            "format": schema and {"type": "json_schema", "schema": schema},
        }
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
        return {
            "system": system_with_schema(request, enforced=whole) or None,
            "tools": tools or None,
            "output_config": {key: value for key, value in output.items() if value} or None,
            "cache_control": {"type": "ephemeral"} if request.conversation_id else None,
            "max_tokens": request.max_tokens,
        }
