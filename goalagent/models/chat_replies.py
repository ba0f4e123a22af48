"""Reading a Chat Completions reply, in each of the forms that compatible servers give it."""

from goalagent.base.values import Json
from goalagent.models.messages import Stop
from goalagent.models.model import Price
from goalagent.models.replies import Part, Reader, parse_arguments

_STOPS = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"), Stop.END),
    **dict.fromkeys(("length", "model_length", "max_tokens"), Stop.LENGTH),
    "content_filter": Stop.REFUSAL,
}


class ChatReader(Reader):
    def __init__(self, name: str, price: Price | None = None) -> None:
        super().__init__(name, price)
        self._ending: Stop | str | None = None
        self._has_choice = False
        self._answer = Part("text")
        self._open_calls: dict[Json, Part] = {}
        self._reasoning: list[str] = []
        self._kept: dict[str, Json] = {}

    def _whole(self, body: Json) -> None:
        self._read(body, "message")

    def _event(self, event: Json) -> str:
        return self._read(event, "delta")

    def _read(self, body: Json, field: str) -> str:
        if isinstance(body, list):  # Gemini wraps an error in one.
            raise self.reported(body)
        if usage := body.get("usage") or (body.get("x_groq") or {}).get("usage"):
            self._read_usage(usage)
        choice = (body.get("choices") or [{}])[0]
        if error := body.get("error") or choice.get("error") or (body.get("object") == "error" and body):
            raise self.reported(error)
        # A later "stop" must not hide that the reply was cut off.
        if (reason := choice.get("finish_reason")) and self._ending in (None, Stop.END):
            self._ending = _STOPS.get(reason.lower(), reason)
        if choice.get(field) is None:
            return ""
        self._has_choice = True
        return self._read_message(choice[field], whole=field == "message")

    def _read_usage(self, usage: Json) -> None:
        prompt, output, total = map(usage.get, ("prompt_tokens", "completion_tokens", "total_tokens"))
        if isinstance(total, int) and isinstance(prompt, int):
            output = max(output or 0, total - prompt)  # Gemini counts thinking in the total alone.
        cache = usage.get("prompt_tokens_details") or {}
        reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        self._count(prompt, output, reasoning, cache.get("cached_tokens"), cache.get("cache_write_tokens"))

    def _read_message(self, message: Json, *, whole: bool) -> str:
        text = message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        if text and not self._answer.pieces:
            self._parts.insert(0, self._answer)
        self._answer.add(text)
        self._detail += message.get("refusal") or ""
        if message.get("reasoning_content"):
            self._reasoning.append(message["reasoning_content"])
        if message.get("extra_content"):
            self._kept["extra_content"] = message["extra_content"]
        for detail in message.get("reasoning_details") or ():
            self._read_reasoning_detail(detail)
        legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
        for call in message.get("tool_calls") or legacy:
            self._read_call(call, whole=whole)
        return str(text)

    def _read_reasoning_detail(self, detail: Json) -> None:
        """OpenRouter streams a signed block of reasoning in pieces, and wants it back whole."""
        details = self._kept.setdefault("reasoning_details", [])
        last = details[-1] if details else {}
        if "data" in detail or not last or any(last.get(key) != detail.get(key) for key in ("type", "index")):
            details.append(dict(detail))
        else:
            joined = {key: (last.get(key) or "") + detail[key] for key in ("text", "summary") if detail.get(key)}
            last |= {key: value for key, value in detail.items() if value} | joined

    def _read_call(self, call: Json, *, whole: bool) -> None:
        function, index = call.get("function") or {}, call.get("index")
        name, arguments = function.get("name"), function.get("arguments")
        part = self._open_calls.get(index)
        if whole or part is None or _starts_another(part, call.get("id"), name, arguments):
            self._parts.append(part := Part("call"))
        self._open_calls[index] = self._open_calls[None] = part
        part.id, part.name = part.id or call.get("id"), part.name or name or ""
        part.add(arguments)
        if call.get("extra_content"):
            part.extra["extra_content"] = call["extra_content"]

    def _stop(self) -> Stop | str | None:
        # Some servers give no finish reason, and others no closing "[DONE]".
        ending = self._ending or (Stop.END if self.ended and self._has_choice else None)
        if ending is Stop.REFUSAL:
            self._detail = self._detail or "the provider's content filter stopped the reply"
        return Stop.REFUSAL if ending and self._detail else ending

    def _replay(self) -> dict[str, Json] | None:
        if kept := self._kept | ({"reasoning_content": "".join(self._reasoning)} if self._reasoning else {}):
            self._parts.append(Part("opaque", extra=kept))
        return super()._replay()


def _starts_another(part: Part, call_id: Json, name: Json, arguments: Json) -> bool:
    """Whether a piece opens a new call, where a server gives every call one index, or none, or one id."""
    if call_id and part.id and call_id != part.id:
        return bool(name) or _is_complete(part)
    if not name or not part.name:
        return False
    return bool(name != part.name or (arguments and _is_complete(part)))


def _is_complete(part: Part) -> bool:
    last = part.pieces[-1].rstrip() if part.pieces else ""
    return last.endswith("}") and isinstance(parse_arguments(part.text), dict)
