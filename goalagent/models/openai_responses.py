"""OpenAI's Responses API."""

import re

from goalagent.base.values import Json, encode
from goalagent.models.hosted import system_with_schema
from goalagent.models.messages import Request, Stop, ToolCall
from goalagent.models.model import Price
from goalagent.models.openai_common import OpenAIModel, cache_key, flag_error, function
from goalagent.models.replies import Part, Reader
from goalagent.models.schema_subsets import enforceable
from goalagent.models.transcripts import Transcript

_CHARGES_FOR_CACHE_WRITES = re.compile(r"gpt-(5\.[6-9]|[6-9]|\d\d\b)")
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_STOPS = {"completed": Stop.END, "max_output_tokens": Stop.LENGTH, "content_filter": Stop.REFUSAL}


class ResponsesReader(Reader):
    def __init__(self, name: str, price: Price | None = None) -> None:
        super().__init__(name, price)
        self._ending: str | None = None
        self._streamed_items: list[Json] = []

    def _event(self, event: Json) -> str:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            self._parts = self._parts or [Part("text")]  # The final event holds the text; this notes that it began.
            return str(event["delta"])
        if kind == "response.output_item.done":
            self._streamed_items.append(event["item"])
        elif kind in _FINAL_EVENTS:
            self._whole({"status": kind.removeprefix("response.")} | event["response"])
            self.ended = True
        elif kind == "error" or event.get("error"):
            raise self.reported(event)
        return ""

    def _whole(self, body: Json) -> None:
        if usage := body.get("usage"):
            cache = usage.get("input_tokens_details") or {}
            reasoning = (usage.get("output_tokens_details") or {}).get("reasoning_tokens")
            totals = usage.get("input_tokens"), usage.get("output_tokens")
            self._count(*totals, reasoning, cache.get("cached_tokens"), cache.get("cache_write_tokens"))
        if body.get("error"):
            raise self.reported(body["error"])
        self._ending = str((body.get("incomplete_details") or {}).get("reason") or body["status"])
        self._parts = []
        for item in body.get("output") or self._streamed_items:
            self._read_item(item)
        # Reasoning is accepted back only with the item that followed it, known by its id. Otherwise ids are idle.
        while self._parts and self._parts[-1].kind == "opaque":
            self._parts.pop()
        if not any(part.kind == "opaque" for part in self._parts):
            for part in self._parts:
                part.extra.pop("id", None)

    def _read_item(self, item: Json) -> None:
        extra = {key: item[key] for key in ("id", "phase") if item.get(key)}
        if item["type"] == "message":
            self._parts.append(part := Part("text", extra=extra))
            for content in item["content"]:
                if content["type"] == "output_text":
                    part.add(content["text"])
                elif content["type"] == "refusal":
                    self._detail += content["refusal"] or "refused"
        elif item["type"] == "function_call":
            self._parts.append(part := Part("call", name=item["name"], id=item.get("call_id"), extra=extra))
            part.add(item.get("arguments"))
        # Nothing is stored at the provider, so reasoning that is only an id could not be found again.
        elif item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content"):
            self._parts.append(Part("opaque", extra={key: value for key, value in item.items() if value is not None}))

    def _stop(self) -> Stop | str | None:
        if self._ending == "content_filter":
            self._detail = self._detail or "the provider's content filter stopped the reply"
        return Stop.REFUSAL if self._detail else self._ending and _STOPS.get(self._ending, self._ending)


class _ResponsesTranscript(Transcript):
    def _user(self, text: str) -> None:
        self._append({"role": "user", "content": text})

    def _assistant(self, parts: list[tuple[str | ToolCall | None, dict[str, Json]]]) -> None:
        for part, extra in parts:
            if isinstance(part, ToolCall):
                call = {"call_id": part.id, "name": part.name, "arguments": encode(part.arguments)}
                self._append({"type": "function_call"} | call | extra)
            elif part is None:
                self._append(extra)
            elif "id" in extra:
                content = [{"type": "output_text", "text": part, "annotations": []}]
                self._append(
                    {"type": "message", "role": "assistant", "status": "completed", "content": content} | extra
                )
            elif part:
                self._append({"role": "assistant", "content": part} | extra)

    def _result(self, call_id: str, content: str, is_error: bool) -> None:
        self._append({"type": "function_call_output", "call_id": call_id, "output": flag_error(content, is_error)})


class OpenAIResponsesModel(OpenAIModel):
    """An OpenAI model, `openai:NAME`. Nothing is stored at the provider. See `HostedModel` for the options."""

    provider = "openai"
    path = "/responses"
    list_field = "input"
    reader = ResponsesReader

    def _transcript(self) -> Transcript:
        return _ResponsesTranscript(self.name, r"\S{1,64}")

    def _fields(self, request: Request) -> dict[str, Json]:
        schema, whole = enforceable(request.schema, "openai") if request.schema else (None, False)
        effort = self._openai_effort(request)
        one_off = not request.conversation_id and _CHARGES_FOR_CACHE_WRITES.match(self.model)
        return {
            "store": False,
            "instructions": system_with_schema(request, enforced=whole) or None,
            # Left unsaid, a tool would be made strict, and its optional arguments required.
            "tools": [{"type": "function", **function(tool), "strict": False} for tool in request.tools] or None,
            "text": schema and {"format": {"type": "json_schema", "name": "reply", "schema": schema, "strict": True}},
            "reasoning": effort and {"effort": effort},
            "prompt_cache_key": cache_key(request),
            "prompt_cache_options": {"mode": "explicit"} if one_off else None,
            "service_tier": self._service_tier,
            "max_output_tokens": request.max_tokens,
        }
