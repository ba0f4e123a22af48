"""A keep-alive server on loopback that stands in for a provider, and replies in each API's form."""

import json
import socket
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from goalagent.models.anthropic_messages import AnthropicModel
from goalagent.models.messages import Request, UserMessage
from goalagent.models.openai_chat import OpenAIChatModel
from goalagent.models.openai_responses import OpenAIResponsesModel

KEY = "test-key-0123456789abcdef"
HELLO = Request([UserMessage("hello")])
APIS = {
    "openai-responses": (OpenAIResponsesModel, "gpt-6.2-sol"),
    "openai-chat": (OpenAIChatModel, "some-model"),
    "anthropic-messages": (AnthropicModel, "claude-sonnet-5-6"),
}


@dataclass
class Answer:
    """`then` is `end`, `cut` (drop the connection), `hang`, or `ping` (send comments for ever)."""

    body: object
    status: int = 200
    content_type: str = "application/json"
    headers: dict = field(default_factory=dict)
    then: str = "end"
    chunk_bytes: int = 1 << 20


def stream(*events, **options):
    body = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    return Answer(body, content_type="text/event-stream", **options)


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def chat_usage(prompt=10, completion=5):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}}


def response(*output, status="completed", **more):
    return {"status": status, "output": output, "usage": {"input_tokens": 10, "output_tokens": 5}} | more


def output_text(text, **more):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]} | more


def message(*content, stop="end_turn", **more):
    return {"content": content, "stop_reason": stop, "usage": {"input_tokens": 10, "output_tokens": 5}} | more


def text_events(api, *pieces):
    """The events of a plain answer that used 10 and 5 tokens."""
    if api == "openai-chat":
        return [*(chunk(content=piece) for piece in pieces), chunk("stop"), chat_usage(), "[DONE]"]
    if api == "openai-responses":
        deltas = [{"type": "response.output_text.delta", "delta": piece} for piece in pieces]
        return [*deltas, {"type": "response.completed", "response": response(output_text("".join(pieces)))}]
    return [
        {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": p}} for p in pieces),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    ]


def says(api, *pieces, **options):
    return stream(*text_events(api, *pieces), **options)


def calls(api, *made, cut=False):
    """A whole reply with a call for each `(id, name, arguments as JSON text)`."""
    if api == "openai-chat":
        wire = [{"id": id, "function": {"name": name, "arguments": text}} for id, name, text in made]
        choice = {"message": {"tool_calls": wire}, "finish_reason": "length" if cut else "tool_calls"}
        return chat_usage() | {"choices": [choice]}
    if api == "openai-responses":
        items = [{"type": "function_call", "call_id": id, "name": name, "arguments": text} for id, name, text in made]
        more = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if cut else {}
        return response(*items, **more)
    events = text_events(api)
    events[1:2] = [
        event
        for index, (id, name, text) in enumerate(made)
        for event in (
            {
                "type": "content_block_start",
                "index": index,
                "content_block": {"type": "tool_use", "id": id, "name": name, "input": {}},
            },
            {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": "input_json_delta", "partial_json": text},
            },
        )
    ]
    events[-2]["delta"]["stop_reason"] = "max_tokens" if cut else "tool_use"
    return stream(*events)


class Provider(ThreadingHTTPServer):
    """Gives the queued answers in order, and the last one again after that."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers, self.bodies, self.heads = deque(), [], []
        self.connections, self.closed, self.stopping = [], threading.Semaphore(0), threading.Event()
        self.gate = None
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def answer(self, *answers):
        self.answers = deque(answer if isinstance(answer, Answer) else Answer(answer) for answer in answers)

    def model(self, api, name=None, **options):
        adapter, usual = APIS[api]
        return adapter(name or usual, base_url=self.url, api_key=KEY, **options)

    @property
    def sent(self):
        return json.loads(self.bodies[-1])

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""

    def stop(self):
        self.stopping.set()
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            if connection.fileno() >= 0:
                try:
                    connection.shutdown(socket.SHUT_RDWR)
                except OSError:
                    continue


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def handle(self):
        self.server.connections.append(self.connection)
        try:
            super().handle()
        finally:
            self.server.closed.release()

    def do_POST(self):
        server = self.server
        server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
        server.heads.append((self.path, self.headers))
        answer = server.answers.popleft() if len(server.answers) > 1 else server.answers[0]
        if server.gate:
            server.gate.wait(60)
        self.send_response(answer.status)
        for name, value in {"content-type": answer.content_type, "transfer-encoding": "chunked"}.items():
            self.send_header(name, value)
        for name, value in answer.headers.items():
            self.send_header(name, value)
        self.end_headers()
        body = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        for start in range(0, len(body), answer.chunk_bytes):
            self._write(body[start : start + answer.chunk_bytes])
        if answer.then == "end":
            self._write(b"")
            return
        self.close_connection = True
        self.wfile.flush()
        while answer.then != "cut" and not server.stopping.wait(0.005):
            if answer.then == "ping":
                self._write(b": ping\n\n")
                self.wfile.flush()

    def _write(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass
