"""A `ScriptedModel` behind the OpenAI and Anthropic APIs, for testing an agent of any framework with no key."""

import asyncio
import json
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from goalagent.base.errors import describe
from goalagent.base.usage import Usage
from goalagent.base.values import Json, encode
from goalagent.goal.evidence import as_text
from goalagent.models.messages import (
    AssistantMessage,
    Message,
    Reply,
    Request,
    Stop,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from goalagent.models.model import Fault, ModelError
from goalagent.models.replies import parse_arguments
from goalagent.models.scripted import Scripted, ScriptedModel

_CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class ScriptedServer(ThreadingHTTPServer):
    """Serves Chat Completions, Responses and Messages on 127.0.0.1, streamed or not, until it is closed.

    `replies` is a `ScriptedModel`, or what one takes. A `ModelError` in it becomes HTTP 400, 503 if it is transient,
    or 504 if it is billed. `environment` holds the variables that point both SDKs here.
    """

    request_queue_size = 256

    def __init__(self, replies: ScriptedModel | Iterable[Scripted] | Callable[[Request], Any]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = replies if isinstance(replies, ScriptedModel) else ScriptedModel(replies)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "none",
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "none",
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client may hang up at any moment."""


class _Handler(BaseHTTPRequestHandler):
    server: ScriptedServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        write = _WRITERS.get(self.path.partition("?")[0].rpartition("/")[2])
        try:
            if write is None:
                raise ModelError(f"{self.path} is not scripted")
            reply = asyncio.run(self.server.model.generate(_request(body)))
        except Exception as error:
            known = error if isinstance(error, ModelError) else ModelError(describe(error))
            status = 504 if known.billed else 503 if known.fault is Fault.TRANSIENT else 400
            self._send(status, "application/json", encode({"error": {"type": "scripted", "message": str(known)}}))
            return
        whole, events = write(reply, body)
        if not body.get("stream"):
            self._send(200, "application/json", encode(whole))
            return
        lines = [(f"event: {each['type']}\n" if "type" in each else "") + f"data: {encode(each)}" for each in events]
        self._send(200, "text/event-stream", "\n\n".join(lines + ["data: [DONE]"] * (write is _chat)) + "\n\n")

    def _send(self, status: int, kind: str, text: str) -> None:
        self.send_response(status)
        for name, value in {"content-type": kind, "content-length": len(text.encode()), "retry-after-ms": 1}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _text(content: Json) -> str:
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else as_text(content or "")


def _call(call: Json, id: str) -> ToolCall:
    return ToolCall(call["name"], call["input"] if "input" in call else parse_arguments(call["arguments"]), id)


def _messages(item: Json) -> Iterator[Message]:
    role, content = item.get("role"), item.get("content")
    blocks = content if isinstance(content, list) else []
    if item.get("type") == "function_call":
        yield AssistantMessage(calls=(_call(item, item["call_id"]),))
    elif role == "tool" or item.get("type") == "function_call_output":
        yield ToolResult(item.get("tool_call_id") or item["call_id"], "", _text(item.get("output", content)))
    elif role == "assistant":
        calls = [_call(each["function"], each["id"]) for each in item.get("tool_calls") or ()]
        calls += [_call(each, each["id"]) for each in blocks if each["type"] == "tool_use"]
        yield AssistantMessage(_text(content), tuple(calls))
    elif role == "user":
        for each in blocks:
            if each["type"] == "tool_result":
                failed = bool(each.get("is_error") or each.get("status") == "failed")
                yield ToolResult(each["tool_use_id"], "", _text(each.get("content")), failed)
        yield from map(UserMessage, [each["text"] for each in blocks if "text" in each] if blocks else [content])


def _request(body: Json) -> Request:
    items = body.get("messages") or body["input"]
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    messages: list[Message] = []
    for message in (message for item in items for message in _messages(item)):
        if isinstance(message, AssistantMessage) and messages and isinstance(last := messages[-1], AssistantMessage):
            messages[-1] = AssistantMessage(last.text + message.text, last.calls + message.calls)
        else:
            messages.append(message)
    system = [item["content"] for item in items if item.get("role") in ("system", "developer")]
    tools = [tool.get("function", tool) for tool in body.get("tools") or ()]
    wanted = body.get("text") or body.get("output_config") or body.get("response_format") or {}
    return Request(
        messages,
        "".join(map(_text, [body.get("system"), body.get("instructions"), *system])),
        tuple(
            ToolSpec(t.get("name") or t["type"], t.get("description", ""), t.get("parameters", t.get("input_schema")))
            for t in tools
        ),
        next((body[name] for name in _CAPS if body.get(name)), 128_000),
        (wanted.get("format") or wanted.get("json_schema") or {}).get("schema"),
    )


def _id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:20]}"


def _chat(reply: Reply, body: Json) -> tuple[Json, list[Json]]:
    used = reply.usage or Usage()
    usage = {"prompt_tokens": used.input_tokens, "completion_tokens": used.output_tokens, "total_tokens": used.tokens}
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": as_text(call.arguments)}}
        for call in reply.message.calls
    ]
    said = {"role": "assistant", "content": reply.message.text or None}
    choice = {"index": 0, "finish_reason": "length" if reply.stop is Stop.LENGTH else "tool_calls" if calls else "stop"}
    head = {"id": _id("chatcmpl"), "created": 1, "model": body["model"], "object": "chat.completion.chunk"}
    delta = said | ({"tool_calls": [call | {"index": n} for n, call in enumerate(calls)]} if calls else {})
    pieces: list[Json] = [{"index": 0, "delta": delta}, choice | {"delta": {}}]
    events: list[Json] = [head | {"choices": [each]} for each in pieces]
    if (body.get("stream_options") or {}).get("include_usage"):
        events.append(head | {"choices": [], "usage": usage})
    whole = choice | {"message": said | ({"tool_calls": calls} if calls else {})}
    return head | {"object": "chat.completion", "choices": [whole], "usage": usage}, events


def _response(reply: Reply, body: Json) -> tuple[Json, list[Json]]:
    used, text = reply.usage or Usage(), reply.message.text
    part = {"type": "output_text", "text": text, "annotations": []}
    items: list[Json] = [{"type": "message", "id": _id("msg"), "role": "assistant", "content": [part]}] if text else []
    items += [
        {"type": "function_call", "id": _id("fc"), "call_id": c.id, "name": c.name, "arguments": as_text(c.arguments)}
        for c in reply.message.calls
    ]
    items = [item | {"status": "completed"} for item in items]
    usage = {"input_tokens": used.input_tokens, "output_tokens": used.output_tokens, "total_tokens": used.tokens}
    details = {
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    head = {"id": _id("resp"), "object": "response", "created_at": 1, "model": body["model"], "output": []}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "status": "in_progress"}
    whole = head | {"status": "completed", "output": items, "usage": usage | details}
    if reply.stop is Stop.LENGTH:
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    events: list[Json] = [{"type": "response.created", "response": head}]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"]}
        blank: Json = {"content": []} if "content" in item else {"arguments": ""}
        events.append({"type": "response.output_item.added", "item": item | blank} | at)
        if "content" in item:
            at["content_index"] = 0
            events.append({"type": "response.content_part.added", "part": part | {"text": ""}} | at)
            events.append({"type": "response.output_text.delta", "delta": text, "logprobs": []} | at)
        else:
            events.append({"type": "response.function_call_arguments.delta", "delta": item["arguments"]} | at)
        events.append({"type": "response.output_item.done", "item": item, "output_index": index})
    events.append({"type": f"response.{whole['status']}", "response": whole})
    return whole, [event | {"sequence_number": number} for number, event in enumerate(events)]


def _message(reply: Reply, body: Json) -> tuple[Json, list[Json]]:
    used, calls = reply.usage or Usage(), reply.message.calls
    usage = {"input_tokens": used.input_tokens, "output_tokens": used.output_tokens}
    blocks: list[Json] = [{"type": "text", "text": reply.message.text}] if reply.message.text else []
    blocks += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in calls]
    ending = {"stop_reason": "max_tokens" if reply.stop is Stop.LENGTH else "tool_use" if calls else "end_turn"}
    head = {"id": _id("msg"), "type": "message", "role": "assistant", "model": body["model"], "content": []}
    events: list[Json] = [{"type": "message_start", "message": head | {"usage": usage | {"output_tokens": 0}}}]
    for index, block in enumerate(blocks):
        if "text" in block:
            blank, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            blank, delta = block | {"input": {}}, {"type": "input_json_delta", "partial_json": as_text(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": blank},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]
    return head | ending | {"content": blocks, "usage": usage}, events


_WRITERS = {"completions": _chat, "responses": _response, "messages": _message}
